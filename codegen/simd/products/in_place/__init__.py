"""Products for targets that save memory: register tiles on operands in place, or on tiny copies of them."""
