"""Makes a PJRT table one of JAX's backends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import array, distributed, xla_bridge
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
    """Add `cpu` as the last platform, since JAX and libraries put host data on `jax.devices("cpu")`."""
    if "cpu" not in named_platforms():
        jax.config.update("jax_platforms", ",".join([*named_platforms(), "cpu"]))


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
