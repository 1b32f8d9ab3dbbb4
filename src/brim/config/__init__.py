"""Options, and every way of giving them."""
