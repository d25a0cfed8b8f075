"""From a program on whole arrays to the program that each of several devices runs.

`program` chooses how. `shardy` partitions it with Shardy's passes, which `shardy_passes` lists with our own.
In `gathering`, the fallback, every device computes on whole arrays, except inside a `shard_map`.
"""
