"""The base of backends that compile a whole program into one function for this machine's CPU."""
