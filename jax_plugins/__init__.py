"""JAX's namespace for plugins, which `import jax` imports. We have a file here only to run that early.

JAX starts its plugins in a random order. Its CUDA plugin takes all that was registered for CUDA until then,
and gives none of it back, so we have to start copying the registrations before any plugin starts.
And if the user has chosen our platform, its native code is built while the rest of JAX is imported.
"""

import contextlib
import os
import pkgutil

# Other plugins' folders of this name stay part of the package, wherever they are installed.
__path__ = pkgutil.extend_path(__path__, __name__)

# JAX would find no plugin at all if this failed. Our own start reports the cause.
with contextlib.suppress(Exception):
    from xla_backend.runtime.jax_internals import ffi_registrations

    ffi_registrations.watch()
    if os.environ.get("JAX_PLATFORMS", "").startswith("xb_"):
        from xla_backend.pjrt.preparation import prepare

        prepare(os.environ["JAX_PLATFORMS"].split(","))
