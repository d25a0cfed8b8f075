"""Builds programs ahead of time, as an object and a header that need no runtime."""
