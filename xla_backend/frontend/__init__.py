"""The Python interface: `compile`, `load`, and how a call's values become a module's arrays."""
