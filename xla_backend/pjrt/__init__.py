"""The PJRT plugin, through which JAX uses any registered backend.

plugin          registers the platforms with JAX; `preparation` gets the default one ready
api, table      the C API and its function table; the `*_calls` modules serve the slots that Python does
native/         the slots that must not, or need not, run Python; `core` is Python's side of them
client          a platform, its devices and their memories, as jaxlib sees them
interchange     shares arrays with other libraries
loaded_program  the same for an executable, which runs on a `device_set`, and on several as an `ensemble`
"""
