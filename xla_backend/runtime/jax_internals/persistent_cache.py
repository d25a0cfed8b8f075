"""Lets JAX's persistent compilation cache serve our platforms, which are not on its fixed list."""

from __future__ import annotations

import functools
import types
from typing import Any

from jax._src import compilation_cache


@functools.cache
def install(prefix: str) -> None:
    """Make the cache treat the platforms whose names have the prefix as it treats `cpu`."""
    is_cache_used = compilation_cache.is_cache_used

    @functools.wraps(is_cache_used)
    def is_used_as_on_cpu(backend: Any) -> bool:
        is_ours = backend.platform.startswith(prefix)
        return is_cache_used(types.SimpleNamespace(platform="cpu") if is_ours else backend)

    compilation_cache.is_cache_used = is_used_as_on_cpu
