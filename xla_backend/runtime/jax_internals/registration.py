"""Makes a PJRT table one of JAX's backends."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import array, compilation_cache, distributed, xla_bridge
from jax._src.lib import xla_client

from xla_backend.runtime.jax_internals import platform_names
from xla_backend.runtime.jax_internals.platform_names import PREFIX
from xla_backend.support.capsules import pjrt_api_capsule

_BELOW_CPU = -100


def _split(platforms: str | None) -> list[str]:
    return [name for name in (platforms or "").split(",") if name]


def named_platforms() -> list[str]:
    """What JAX_PLATFORMS lists, unless the program has chosen otherwise."""
    return _split(jax.config.jax_platforms)


def settle_platforms() -> dict[str, str]:
    """Decide which platforms JAX starts, and return those of ours that stand in, with the names they take."""
    named = platform_names.as_the_user_meant(named_platforms(), _split(os.environ.get("JAX_PLATFORMS")))
    stand_ins = platform_names.stand_ins(named)
    # JAX and many libraries put host data on `cpu`. It comes last, so that it is not the default.
    if any(name.startswith(PREFIX) for name in named) and "cpu" not in (*named, *stand_ins.values()):
        named.append("cpu")
    if named != named_platforms():
        jax.config.update("jax_platforms", ",".join(named))
    return stand_ins


def register_platform(name: str, start: Callable[[], Any]) -> None:
    """Offer JAX a platform. Failing to start is an error only if JAX_PLATFORMS names it."""
    xla_bridge.register_backend_factory(name, start, priority=_BELOW_CPU, fail_quietly=True)


def started_client(name: str) -> Any:
    """While JAX starts its backends: the client that answers to a name already, or None."""
    return xla_bridge._backends.get(name)


def answer_to(client: Any, *names: str) -> None:
    """While JAX starts its backends: have a client answer to some names, whatever JAX has under them."""
    xla_bridge._backends.update(dict.fromkeys(names, client))


@functools.cache
def use_persistent_cache() -> None:
    """Make JAX's cache, whose list of platforms is fixed, treat ours as it treats `cpu`.

    Its keys include a client's version, so those of ours and of XLA's never meet.
    """
    is_cache_used = compilation_cache.is_cache_used

    @functools.wraps(is_cache_used)
    def is_used_as_on_cpu(backend: Any) -> bool:
        is_ours = backend.platform.startswith(PREFIX)
        return is_cache_used(types.SimpleNamespace(platform="cpu") if is_ours else backend)

    compilation_cache.is_cache_used = is_used_as_on_cpu


def process_place() -> tuple[int, int]:
    """This process's id and the count of all, as `jax.distributed.initialize` was told."""
    state = distributed.global_state
    return (0, 1) if state.client is None else (state.process_id, state.num_processes)


def create_client(name: str, table: int, options: Mapping[str, int]) -> Any:
    """JAX's client for the PJRT table at an address."""
    if not xla_client.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_with_c_api(name, pjrt_api_capsule(table))
        xla_client.initialize_pjrt_plugin(name)
    client = xla_client.make_c_api_client(name, dict(options))
    if not platform_names.is_ours(client):
        _drop_version_heading()
    return client


def _drop_version_heading() -> None:
    """Make our clients' version start with our name, before which jaxlib 0.10 puts a line of its own."""
    read = xla_client.Client.platform_version.fget
    ours = platform_names.VERSION_PREFIX
    xla_client.Client.platform_version = property(lambda x: read(x).replace(f"PJRT C API\n{ours}", ours))


def value_reader_globals() -> dict[str, Any]:
    """The globals of the code through which `np.asarray` and `copy_to_host_async` read an array."""
    return vars(array)
