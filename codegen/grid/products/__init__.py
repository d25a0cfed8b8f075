"""The schedules of matrix products on a grid. `choice` picks among them."""
