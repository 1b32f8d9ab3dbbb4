"""The op set on NVIDIA cards. `layout` and `card` serve the planner, and import no torch."""
