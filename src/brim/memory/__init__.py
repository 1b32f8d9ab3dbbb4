"""The budget, the plan that divides it, and admission within it."""
