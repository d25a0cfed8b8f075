"""The processors that code is generated for, as data."""
