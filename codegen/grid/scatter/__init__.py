"""The schedules of scatters. Each gives the same bits on every run."""
