"""Keeps a copy of what libraries register with `jax.ffi`.

Registrations wait in a list until JAX makes a client for their platform. XLA then takes them, and gives back
neither the handlers that instantiate nor the deleters of state.
"""

from __future__ import annotations

import functools
from typing import Any

from jaxlib import xla_client

targets: dict[tuple[str, str], tuple[Any, bool]] = {}
"""By XLA's name for the platform and the target's name: the function or bundle, and whether it is typed."""

state_types: list[Any] = []
"""Mappings with the capsules `type_id` and, optionally, `type_info`."""


def _record(name: str | bytes, function: Any, platform: str, api_version: int) -> None:
    platform = xla_client.xla_platform_names.get(platform, platform)
    targets[platform, name.decode() if isinstance(name, bytes) else name] = function, api_version == 1


@functools.cache
def watch() -> None:
    """Start copying, from what is waiting now. Call before JAX makes its clients."""
    for platform, waiting in xla_client._custom_callback.items():
        for name, function, api_version, _ in waiting:
            _record(name, function, platform, api_version)
    for waiting in xla_client._custom_type_id.values():
        state_types.extend(registration for _, registration in waiting)
    register_target, register_type = xla_client.register_custom_call_target, xla_client.register_custom_type

    @functools.wraps(register_target)
    def register_custom_call_target(
        name: Any, fn: Any, platform: str = "cpu", api_version: int = 0, *rest: Any, **options: Any
    ) -> None:
        register_target(name, fn, platform, api_version, *rest, **options)
        _record(name, fn, platform, api_version)

    @functools.wraps(register_type)
    def register_custom_type(type_name: str, type_id: Any, platform: str = "cpu") -> None:
        register_type(type_name, type_id, platform)
        state_types.append(type_id)

    xla_client.register_custom_call_target = register_custom_call_target
    xla_client.register_custom_type = register_custom_type
