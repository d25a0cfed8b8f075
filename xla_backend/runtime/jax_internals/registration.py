"""Makes a PJRT table one of JAX's backends."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import array, compilation_cache, distributed, xla_bridge
from jax._src.lib import xla_client
from jaxlib.mlir.dialects import stablehlo

_BELOW_CPU = -100


def named_platforms() -> list[str]:
    """What JAX_PLATFORMS lists."""
    return [name for name in (jax.config.jax_platforms or "").split(",") if name]


def register_platform(name: str, start: Callable[[], Any]) -> None:
    """Offer JAX a platform. Failing to start is an error only if JAX_PLATFORMS names it."""
    xla_bridge.register_backend_factory(name, start, priority=_BELOW_CPU, fail_quietly=True)


def keep_cpu_available() -> None:
    """Add `cpu` last, so not as the default, since JAX and many libraries put host data on its device."""
    if "cpu" not in named_platforms():
        jax.config.update("jax_platforms", ",".join([*named_platforms(), "cpu"]))


@functools.cache
def use_persistent_cache(prefix: str) -> None:
    """Make JAX's cache, whose list of platforms is fixed, treat those with the prefix as it treats `cpu`."""
    is_cache_used = compilation_cache.is_cache_used

    @functools.wraps(is_cache_used)
    def is_used_as_on_cpu(backend: Any) -> bool:
        is_ours = backend.platform.startswith(prefix)
        return is_cache_used(types.SimpleNamespace(platform="cpu") if is_ours else backend)

    compilation_cache.is_cache_used = is_used_as_on_cpu


def process_place() -> tuple[int, int]:
    """This process's id and the count of all, as `jax.distributed.initialize` was told."""
    state = distributed.global_state
    return (0, 1) if state.client is None else (state.process_id, state.num_processes)


def create_client(name: str, capsule: object, options: Mapping[str, int]) -> Any:
    """JAX's client for the PJRT table in the capsule."""
    if not xla_client.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_with_c_api(name, capsule)
        xla_client.initialize_pjrt_plugin(name)
    return xla_client.make_c_api_client(name, dict(options))


def value_reader_globals() -> dict[str, Any]:
    """The globals of the code through which `np.asarray` and `copy_to_host_async` read an array."""
    return vars(array)


def stablehlo_version() -> list[int]:
    """The newest version that jaxlib reads, which is then also what it writes for us."""
    return [int(part) for part in stablehlo.get_current_version().split(".")]
