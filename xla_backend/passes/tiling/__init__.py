"""Runs chains of kernels on large arrays tile by tile, so that what passes between them stays in cache."""
