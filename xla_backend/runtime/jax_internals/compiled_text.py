"""Makes `compiled.as_text()` show our optimised program.

PJRT can only hand jaxlib a program that XLA parses, which our HLO is not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax._src import stages


@functools.cache
def install(find_text: Callable[[str, bytes], str | None]) -> None:
    """Ask `find_text` first, with a JAX platform's name and a fingerprint. None leaves it to JAX."""
    original = stages.Executable.as_text

    @functools.wraps(original)
    def as_text(self: Any) -> str:
        executable = self.xla_extension_executable()
        platform = getattr(getattr(executable, "client", None), "platform", "")
        return find_text(platform, getattr(executable, "fingerprint", b"")) or original(self)

    stages.Executable.as_text = as_text
