"""Turns what users and libraries register into targets."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

from xla_backend.runtime.custom_calls.bound_call import BoundCall, Target
from xla_backend.support.capsules import capsule_address
from xla_backend.support.errors import InvalidArgumentError


def is_native(function: Any) -> bool:
    return type(function).__name__ == "PyCapsule" or isinstance(function, ctypes._CFuncPtr)  # type: ignore[attr-defined]


def address_of(pointer: Any) -> int:
    """The address in a capsule or a ctypes function pointer."""
    if not is_native(pointer):
        raise InvalidArgumentError(f"expected a capsule or a ctypes function pointer, got {pointer!r}")
    if not callable(pointer):
        return capsule_address(pointer)
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    if address is None:
        raise InvalidArgumentError("a custom call's target cannot be a null pointer")
    return address


def native_target(function: Any, typed: bool, deleters: Mapping[int, int], is_lapack: bool = False) -> Target:
    """The target on the host for a native function, or for a mapping from the FFI's stage names to functions.

    One that `is_lapack` is typed, and runs with subnormals flushed.
    """
    from xla_backend.runtime.custom_calls.packed_call import bind_packed

    if is_lapack:
        from xla_backend.runtime.custom_calls.openblas import shorten_spinning

        shorten_spinning()
    return functools.partial(bind_packed, _binder(function, typed, deleters, is_lapack, traits=0))


def device_target(function: Any, typed: bool, deleters: Mapping[int, int], traits: int) -> Target:
    """As `native_target`, for a function that takes a GPU's memory and stream."""
    from xla_backend.runtime.custom_calls.device_call import DeviceCall

    return functools.partial(DeviceCall, _binder(function, typed, deleters, False, traits))


def _binder(
    function: Any, typed: bool, deleters: Mapping[int, int], flushes_subnormals: bool, traits: int
) -> Callable[..., BoundCall]:
    # Lazy, as most programs call no native target.
    from xla_backend.runtime.custom_calls.ffi_call import FfiCall
    from xla_backend.runtime.custom_calls.ffi_records import FfiStage
    from xla_backend.runtime.custom_calls.untyped_call import UntypedCall

    if not typed:
        return functools.partial(UntypedCall, address_of(function))
    bundle = function if isinstance(function, Mapping) else {"execute": function}
    stages = {stage.name.lower(): stage for stage in FfiStage}
    # A graph records what `execute` launches, so `record` goes unused.
    if "execute" not in bundle or not bundle.keys() <= {*stages, "record"}:
        raise InvalidArgumentError(
            f"a bundle of handlers needs 'execute' and may have {list(stages)[:-1]}, but has {list(bundle)}"
        )
    handlers = {stage: address_of(bundle[name]) for name, stage in stages.items() if name in bundle}
    return functools.partial(
        FfiCall, handlers, deleters, flushes_subnormals=flushes_subnormals, traits=traits
    )
