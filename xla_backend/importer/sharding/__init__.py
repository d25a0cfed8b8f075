"""From a program on whole arrays to the program that each of several devices runs.

program    chooses between the last two of these
mesh       how an array is spread over the devices
exchanges  StableHLO's collectives, and the ways between a whole array and a shard, as our instructions
shardy     partitions a module with Shardy's passes; `shardy_passes` lists them, and what we do between them
gathering  the fallback: every device computes on whole arrays, except inside a `shard_map`
"""
