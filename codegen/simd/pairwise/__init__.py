"""The schedules of pairwise folds, such as attention: in tiles on any matrix unit, or streamed."""
