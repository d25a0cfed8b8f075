"""The PJRT plugin, through which JAX uses any registered backend. Internal.

plugin     registers the platforms with JAX
table      the C function table, and which of its slots Python serves (the `*_calls` modules)
native/    the slots that must not, or need not, run Python
answers    how clients, devices, memories (`client`) and executables (`loaded_program`) answer getters
device_set       where a program runs; `ensemble` runs it there, if that is on several devices
core       Python's side of native buffers and events
"""
