"""The schedule of pairwise folds, such as attention."""
