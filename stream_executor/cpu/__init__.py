"""The CPU as a device, alone (`executor`) and as one of several (`team`)."""
