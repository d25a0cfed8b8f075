"""Products with a few rows, which are bound by reading their other operand."""
