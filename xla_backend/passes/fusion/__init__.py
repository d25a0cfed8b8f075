"""Groups instructions into kernels. `planner` decides, by the estimates of `work`."""
