"""The CPU's schedules of matrix products, and the microkernels that convolutions share."""
