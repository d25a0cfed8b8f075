"""The calls about clients and devices that Python serves."""

from __future__ import annotations

import ctypes

from xla_backend.pjrt import api
from xla_backend.pjrt.answers import object_at
from xla_backend.pjrt.client import AnyDevice, Client
from xla_backend.support.errors import InvalidArgumentError


def create(address: int, interrupted: bool) -> None:
    """The client exists already, and its address is the one option."""
    call = api.CLIENT_CREATE.structure.from_address(address)
    if call.option_count != 1:
        raise InvalidArgumentError("a client of xla-backend can only be made by JAX's start-up")
    call.client = api.NAMED_VALUE.structure.from_address(call.options).value


def find_device(client: Client, number: int) -> AnyDevice:
    if not 0 <= number < len(client.devices):
        raise InvalidArgumentError(f"{client.name} has {len(client.devices)} devices, so no device {number}")
    return client.devices[number]


def lookup_device(address: int, interrupted: bool) -> None:
    call = api.LOOKUP_DEVICE.structure.from_address(address)
    call.device = find_device(object_at(call.client), call.id).address


def lookup_own_device(address: int, interrupted: bool) -> None:
    """By its number within this process."""
    call = api.LOOKUP_DEVICE.structure.from_address(address)
    client = object_at(call.client)
    if not 0 <= call.id < len(client.own_devices):
        raise InvalidArgumentError(f"{client.name} has no device {call.id} in this process")
    call.device = client.own_devices[call.id].address


def default_assignment(address: int, interrupted: bool) -> None:
    call = api.DEFAULT_ASSIGNMENT.structure.from_address(address)
    count = min(call.replicas * call.partitions, call.size)
    find_device(object_at(call.client), count - 1)
    (ctypes.c_int32 * count).from_address(call.assignment)[:] = range(count)


def memory_stats(address: int, interrupted: bool) -> None:
    call = api.DEVICE_MEMORY_STATS.structure.from_address(address)
    stats = object_at(call.device).device.executor.memory_stats()
    # The structure has grown over the API's versions, and callers leave its flags uninitialised.
    start = api.DEVICE_MEMORY_STATS.structure.bytes_in_use.offset
    ctypes.memset(address + start, 0, call.struct_size - start)
    call.bytes_in_use = stats.bytes_in_use
    optional = {
        "peak_bytes_in_use": stats.peak_bytes_in_use,
        "allocation_count": stats.allocation_count,
        "pool_bytes": stats.bytes_in_use + stats.cached_bytes,
    }
    for name, value in optional.items():
        setattr(call, name, value)
        setattr(call, f"{name}_is_set", True)
