"""The calls behind JAX's persistent cache and `jax.experimental.serialize_executable`."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from typing import Any

from stream_executor.host import system
from xla_backend.pjrt.arena import read_bytes
from xla_backend.pjrt.compile_options import DevicePlacement, read_placement
from xla_backend.pjrt.device_set import DeviceSet
from xla_backend.pjrt.executable_calls import publish
from xla_backend.pjrt.loaded_program import LoadedProgram
from xla_backend.pjrt.table import Interrupted, object_at
from xla_backend.runtime.source import Source
from xla_backend.saved import container, executables, machine_code
from xla_backend.support.options import Options

_NAME = "the serialised executable"


def serialize(call: Any, interrupted: bool) -> None:
    """Answer with a saved executable, whose source jaxlib has sent as a portable artifact already."""
    loaded: LoadedProgram = object_at(call.executable)
    placement = loaded.device_set.placement
    source = Source(content=loaded.source, devices=(placement.replicas, placement.partitions))
    saved = executables.container_of(source, loaded.executable, loaded.owner.device)
    saved.manifest["pjrt"] = {"assignment": placement.assignment.hex()}
    image = container.pack(saved)
    memory = system.function("malloc")(len(image))
    if not memory:
        raise MemoryError(f"out of memory for {len(image)} bytes of {_NAME}")
    ctypes.memmove(memory, (ctypes.c_char * len(image)).from_buffer(image), len(image))
    call.data, call.size, call.owner = memory, len(image), memory
    call.deleter = ctypes.cast(system.free, ctypes.c_void_p).value


def deserialize(call: Any, interrupted: bool) -> None:
    if interrupted:
        raise Interrupted("the loading was interrupted")
    content = container.unpack(memoryview(read_bytes(call.data, call.size)), _NAME)
    source = executables.source_of(content)
    assignment = bytes.fromhex(content.manifest["pjrt"]["assignment"])
    if call.options:
        assignment = read_placement(read_bytes(call.options, call.options_size)).assignment or assignment
    replicas, partitions = source.devices
    placement = DevicePlacement(replicas=replicas, partitions=partitions, assignment=assignment)
    device_set = DeviceSet(object_at(call.client), placement)
    compiled = device_set.compile(functools.partial(executables.executable_of, content, _NAME))
    code = source.joined()
    assert isinstance(code, bytes)
    call.executable = publish(LoadedProgram(compiled, device_set, code))


def topology_fingerprint(call: Any, interrupted: bool) -> None:
    """Answer with a part of JAX's cache key, so that machines that share a folder find their own code."""
    facts = [
        machine_code.cache_key(owner.device, Options.from_environment())
        for owner in object_at(call.subject).own_devices
    ]
    call.answer = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])
