"""Calls from a program to Python functions and native code, on arrays in host memory."""
