"""The three bases of backends (`native`, `grid` and `library`), and the built-in backends on them."""
