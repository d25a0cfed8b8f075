"""Gets the runtime and the compiler ready, in a process whose default platform is one of ours.

The caller's thread imports them, while another builds the runtime's native code, which is mostly LLVM's work
and needs no GIL. This may happen in the middle of `import jax`. So nothing that is listed here may import a
module of `jax`, or read a setting that the program may yet change.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pkgutil
import threading
from collections.abc import Callable, Sequence

from xla_backend.runtime.jax_internals.platform_names import PREFIX
from xla_backend.support.name_clashes import check_package_names
from xla_backend.support.operating_system import check_operating_system

_CODE = ("xla_backend.pjrt.table:api_table", "xla_backend.pjrt.core:core")
_DIALECTS = ("jaxlib.mlir.dialects.sdy", "jaxlib.mlir.dialects.stablehlo")
"""These come first, as in JAX. A dialect may end up incomplete if its extension is imported before it."""
_MODULES = ("xla_backend.saved.executables", "xla_backend.importer.module", "xla_backend.passes.pipeline")
_CPU_CODE = ("stream_executor.host.thread_pool:_library",)
_CPU_MODULES = (
    "xla_backend.backends.cpu",
    "xla_backend.backends.native.pipeline",
    "xla_backend.backends.native.program",
    "xla_backend.backends.native.watcher",
    # Passes import these at need, and nearly every process that works on large arrays has it.
    "xla_backend.passes.indexing.columns",
    "xla_backend.passes.indexing.ordering",
    "xla_backend.passes.indexing.sums",
    "xla_backend.passes.indexing.updates",
    "xla_backend.passes.pairwise.planes",
)

_builder: threading.Thread | None = None


def _build(steps: Sequence[Callable[[], object]]) -> None:
    # Whoever needs a step that failed does it again, and reports the cause.
    with contextlib.suppress(Exception):
        for step in steps:
            if threading.main_thread().is_alive():
                step()


def prepare(platforms: Sequence[str]) -> None:
    """Begin, if the first of JAX's platforms is one of ours."""
    global _builder
    if _builder is not None or not platforms or not platforms[0].startswith(PREFIX):
        return
    check_operating_system()
    check_package_names()
    for name in _DIALECTS:
        importlib.import_module(name)
    is_cpu = platforms[0] == f"{PREFIX}cpu"
    steps = [pkgutil.resolve_name(name) for name in (*_CODE, *(_CPU_CODE if is_cpu else ()))]
    _builder = threading.Thread(target=_build, args=(steps,), name="xla-backend start-up", daemon=False)
    # A child would inherit the thread's locks, and nobody to release them.
    os.register_at_fork(before=await_preparation)
    with contextlib.suppress(RuntimeError):
        _builder.start()
    for name in (*_MODULES, *(_CPU_MODULES if is_cpu else ())):
        importlib.import_module(name)


def await_preparation() -> None:
    if _builder is not None and _builder.is_alive():
        _builder.join()
