"""Turns the timings of a profiled executable into a report."""
