"""Products whose rows or terms fall into groups that are known only at run time."""
