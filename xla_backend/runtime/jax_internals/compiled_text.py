"""Makes `compiled.as_text()` show our optimised program.

PJRT can only hand jaxlib a program that XLA parses, which our HLO is not.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from jax._src import stages

from xla_backend.runtime.executable import Executable

executables: weakref.WeakKeyDictionary[Executable, tuple[str, bytes]] = weakref.WeakKeyDictionary()
"""The executables that jaxlib has, each with the name of its JAX platform and its fingerprint."""


@functools.cache
def install() -> None:
    original = stages.Executable.as_text

    @functools.wraps(original)
    def as_text(self: Any) -> str:
        loaded = self.xla_extension_executable()
        platform = getattr(getattr(loaded, "client", None), "platform", "")
        identity = platform, getattr(loaded, "fingerprint", b"")
        for reference in executables.keyrefs():
            if (executable := reference()) and executables[executable] == identity:
                return executable.text("optimized")
        return original(self)

    stages.Executable.as_text = as_text
