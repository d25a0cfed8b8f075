"""What JAX finds through its `jax_plugins` entry point. It loads nothing until a platform starts."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from xla_backend.pjrt.preparation import await_preparation, prepare
from xla_backend.runtime.jax_internals import ffi_registrations, registration
from xla_backend.runtime.jax_internals.platform_names import PREFIX
from xla_backend.support.name_clashes import check_package_names
from xla_backend.support.operating_system import check_operating_system

_ALWAYS_STARTED = "xb_cpu"


def initialize() -> None:
    """JAX calls this once, just before it starts its backends."""
    ffi_registrations.watch()
    stand_ins = registration.settle_platforms()
    named = [name for name in registration.named_platforms() if name.startswith(PREFIX)]
    for name in dict.fromkeys([_ALWAYS_STARTED, "xb_interpreter", *named]):
        registration.register_platform(name, functools.partial(_start, name, stand_ins))


def _join_processes(name: str) -> Any:
    """The link to the other processes of `jax.distributed`. A platform that is not named stays alone."""
    process, process_count = registration.process_place()
    if process_count == 1 or name not in registration.named_platforms():
        return None
    from xla_backend.pjrt.client import describe_devices
    from xla_backend.support.options import Options

    try:
        from stream_executor.mpi import Link
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"{name} needs MPI for several processes: install xla-backend[mpi] and an MPI library ({error})"
        ) from None
    facts = describe_devices(name.removeprefix(PREFIX))
    return Link(process, process_count, facts, Options.from_environment().collective_timeout)


def _start(name: str, stand_ins: Mapping[str, str]) -> Any:
    """JAX's client for a platform. Those that stand in start together, as not all of them need be named."""
    if name != _ALWAYS_STARTED and name not in registration.named_platforms():
        raise RuntimeError(f"{name} starts only when JAX_PLATFORMS names it")
    check_operating_system()
    if name not in stand_ins:
        return _new_client(name, name)
    if registration.started_client(name) is None:
        clients = {ours: _new_client(ours, taken) for ours, taken in stand_ins.items()}
        for ours, client in clients.items():
            registration.answer_to(client, stand_ins[ours], ours)
    return registration.started_client(name)


def _register_profiler() -> None:
    from xla_backend.pjrt import profiler

    profiler.register()


def _exchange(client: Any, device_id: int) -> Any:
    from xla_backend.pjrt.interchange import DeviceExchange

    return DeviceExchange(client.find_device(device_id).device)


def _new_client(name: str, jax_name: str) -> Any:
    check_package_names()
    prepare(registration.named_platforms())
    await_preparation()
    from xla_backend.pjrt.client import Client
    from xla_backend.pjrt.native.records import VALUE_READER_GLOBALS
    from xla_backend.pjrt.table import api_table
    from xla_backend.runtime.jax_internals import compiled_text, dlpack, lowerings, profiling

    table = api_table()
    VALUE_READER_GLOBALS.value = id(registration.value_reader_globals())
    client = Client(name.removeprefix(PREFIX), jax_name, _join_processes(name))
    lowerings.install(jax_name)
    compiled_text.install()
    profiling.install(_register_profiler)
    registration.use_persistent_cache()
    jax_client = registration.create_client(name, table.address, {"client": client.address})
    place = client.own_devices[0].device.executor.dlpack_device()
    dlpack.install(jax_client, jax_name, place and place[0], functools.partial(_exchange, client))
    return jax_client
