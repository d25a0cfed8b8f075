"""Finds the custom-call targets that were registered with JAX, and those that come with jaxlib."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping
from typing import Any

from jaxlib import xla_client

from xla_backend.runtime.custom_calls.bound_call import Target
from xla_backend.runtime.custom_calls.targets import address_of, is_native, native_target
from xla_backend.runtime.jax_internals import callbacks, ffi_registrations

_type_ids = itertools.count(1 << 40)
"""Far from the small ids that XLA gives out."""


def _deleters() -> dict[int, int]:
    """Each state type's deleter by the address of its id. Handlers insist on an id, so a type gets one."""
    from xla_backend.runtime.custom_calls.ffi_records import TYPE_INFO

    deleters = {}
    for registration in ffi_registrations.state_types:
        capsules = registration if isinstance(registration, Mapping) else {"type_id": registration}
        address = address_of(capsules["type_id"])
        type_id = ctypes.c_int64.from_address(address)
        type_id.value = type_id.value or next(_type_ids)
        if "type_info" in capsules:
            deleters[address] = TYPE_INFO.structure.from_address(address_of(capsules["type_info"])).deleter
    return deleters


def _registered_function(name: str, platform: str) -> tuple[Any, bool] | None:
    """The native function or bundle that JAX knows by this name, and whether it uses the typed FFI."""
    found = ffi_registrations.targets.get((f"xb_{platform}", name))
    if found or platform != "cpu":
        return found
    found = ffi_registrations.targets.get(("Host", name)) or _jaxlib_function(name)
    if found:
        return found
    # Native code may have registered it with XLA directly.
    function = xla_client._xla.custom_call_targets("cpu").get(name)
    return None if function is None else (function, isinstance(function, Mapping))


def _jaxlib_function(name: str) -> tuple[Any, bool] | None:
    """One of jaxlib's own targets. A module may come from a file, so JAX need not have registered it."""
    if name.startswith("lapack_"):
        from jaxlib import lapack as library
    elif name.startswith("cpu_csr_"):
        from jaxlib import cpu_sparse as library
    else:
        return None
    matches = [entry for entry in library.registrations()["cpu"] if entry[0] == name]
    return (matches[0][1], matches[0][2] == 1) if matches else None


def _is_lapack(name: str, function: Any) -> bool:
    """Whether this is one of jaxlib's LAPACK routines, and not a user's function under such a name."""
    own = _jaxlib_function(name) if name.startswith("lapack_") else None
    return own is not None and is_native(function) and address_of(function) == address_of(own[0])


def find_target(name: str, platform: str) -> Target | None:
    """What JAX has under this name for one of our platforms."""
    # XLA's own handlers of these names reach into its runtime.
    if name in callbacks.TARGETS:
        return callbacks.TARGETS[name]
    ffi_registrations.watch()
    if name.startswith("lapack_"):
        from jaxlib.cpu import _lapack

        # JAX does this when it lowers a call, but the module may have come from a file.
        _lapack.initialize()
    found = _registered_function(name, platform)
    if found is None:
        return None
    return native_target(*found, _deleters(), flushes_subnormals=_is_lapack(name, found[0]))
