"""The base of backends whose devices run generated kernels on grids of work items."""
