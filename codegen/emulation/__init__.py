"""Rewrites kernels for devices that lack 64-bit integers."""
