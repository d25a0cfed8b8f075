"""The base of backends whose devices have only some ops. On request, the CPU runs the others."""
