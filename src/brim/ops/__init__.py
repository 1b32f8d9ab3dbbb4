"""The op set, its recorder and its placement in memory. `cpu` and `cuda` implement it."""
