"""The schedule of a pairwise fold with a few lines, such as one query against a long cache.

Its time goes into reading the folded side. So each element of that is loaded once, where it lies, by the item
that multiplies it, and only the values of pairs pass through shared memory.

`shares` divides a step's operands among a group, `plan` picks the sizes, `walk` skips blocks, and `kernel`
makes a group's code. `schedule` splits the folded side among enough groups, and joins their totals.
"""
