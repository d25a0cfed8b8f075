"""The calls behind JAX's persistent cache and `jax.experimental.serialize_executable`."""

from __future__ import annotations

import ctypes
import functools
import hashlib

from xla_backend.pjrt import api
from xla_backend.pjrt.answers import object_at
from xla_backend.pjrt.compile_options import DevicePlacement, read_placement
from xla_backend.pjrt.device_set import DeviceSet
from xla_backend.pjrt.executable_calls import publish, read_bytes
from xla_backend.pjrt.loaded_program import LoadedProgram
from xla_backend.pjrt.table import Interrupted
from xla_backend.runtime.source import Source
from xla_backend.saved import container, executables, machine_code
from xla_backend.support.options import Options

_NAME = "the serialised executable"


def serialize(address: int, interrupted: bool) -> None:
    """jaxlib sends programs as portable artifacts, so the answer is a saved executable as it stands."""
    call = api.SERIALIZE.structure.from_address(address)
    loaded: LoadedProgram = object_at(call.executable)
    placement = loaded.device_set.placement
    source = Source(content=loaded.source, devices=(placement.replicas, placement.partitions))
    saved = executables.container_of(source, loaded.executable, loaded.owner.device)
    saved.manifest["pjrt"] = {"assignment": placement.assignment.hex()}
    image = container.pack(saved)
    libc = ctypes.CDLL(None)
    memory = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", libc))(len(image))
    if not memory:
        raise MemoryError(f"out of memory for {len(image)} bytes of {_NAME}")
    ctypes.memmove(memory, (ctypes.c_char * len(image)).from_buffer(image), len(image))
    call.data, call.size, call.owner = memory, len(image), memory
    call.deleter = ctypes.cast(libc.free, ctypes.c_void_p).value


def deserialize(address: int, interrupted: bool) -> None:
    if interrupted:
        raise Interrupted("the loading was interrupted")
    call = api.DESERIALIZE.structure.from_address(address)
    client = object_at(call.client)
    content = container.unpack(memoryview(read_bytes(call.data, call.size)), _NAME)
    source, assignment = executables.source_of(content), bytes.fromhex(content.manifest["pjrt"]["assignment"])
    if call.options:
        assignment = read_placement(read_bytes(call.options, call.options_size)).assignment or assignment
    device_set = DeviceSet(
        client,
        DevicePlacement(replicas=source.devices[0], partitions=source.devices[1], assignment=assignment),
    )
    compiled = device_set.compile(functools.partial(executables.executable_of, content, _NAME))
    code = source.joined()
    assert isinstance(code, bytes)
    call.executable = publish(LoadedProgram(compiled, device_set, code))


def topology_fingerprint(address: int, interrupted: bool) -> None:
    """It is part of JAX's cache key, so machines that share a folder each find code of their own."""
    call = api.SUBJECT.structure.from_address(address)
    facts = [
        machine_code.cache_key(owner.device, Options.from_environment())
        for owner in object_at(call.subject).client.own_devices
    ]
    call.answer = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])
