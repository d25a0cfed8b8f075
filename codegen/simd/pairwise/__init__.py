"""The schedule of pairwise folds, such as attention, on any matrix unit."""
