"""The devices on which one program runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from stream_executor.host.system import available_threads
from xla_backend.pjrt.client import Client, ClientDevice
from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.options import Options
from xla_backend.support.protobuf import read_integers, read_message, read_messages

_BUILD_OPTIONS = 3
_REPLICAS, _PARTITIONS, _ASSIGNMENT = 4, 5, 9
_PARTITION_DEVICES, _DEVICE_IDS = 3, 1
_MOST_DEVICES = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class DevicePlacement:
    """How many devices a program is for, and which."""

    replicas: int
    partitions: int
    assignment: bytes
    """The serialised `DeviceAssignmentProto`, which may be empty."""

    @property
    def device_ids(self) -> list[int]:
        """The ids in the order in which the program numbers its devices: by replica, then by partition."""
        partitions = read_messages(self.assignment, _PARTITION_DEVICES)
        columns = [read_integers(partition, _DEVICE_IDS) for partition in partitions]
        if len(set(map(len, columns))) > 1:
            raise InvalidArgumentError("the partitions of the device assignment differ in their replicas")
        assigned = [device for replica in zip(*columns, strict=True) for device in replica]
        return assigned or list(range(self.replicas * self.partitions))


def read_placement(options: bytes) -> DevicePlacement:
    """The little that we need from XLA's serialised `CompileOptionsProto`."""
    build = read_message(options, _BUILD_OPTIONS)
    replicas, partitions = (max([1, *read_integers(build, field)]) for field in (_REPLICAS, _PARTITIONS))
    if replicas * partitions > _MOST_DEVICES:
        raise InvalidArgumentError(f"{replicas} replicas of {partitions} partitions are too many devices")
    assignment = read_message(build, _ASSIGNMENT)
    return DevicePlacement(replicas=replicas, partitions=partitions, assignment=assignment)


class DeviceSet:
    """The devices that a placement names, and which of them this process compiles for and runs."""

    def __init__(self, client: Client, placement: DevicePlacement) -> None:
        self.client = client
        self.placement = placement
        ids = placement.device_ids
        count = placement.replicas * placement.partitions
        if count > len(client.devices):
            raise InvalidArgumentError(
                f"the program is for {count} devices, and {client.name} has {len(client.devices)}"
            )
        if not len(set(ids)) == len(ids) == count:
            raise InvalidArgumentError(f"the program is for {count} different devices, not for {ids}")
        self.devices = [client.find_device(id) for id in ids]
        """The devices of all processes, in the order in which the program numbers them."""
        self.own_devices = [device for device in self.devices if isinstance(device, ClientDevice)]
        self.own_numbers = list(map(self.devices.index, self.own_devices))
        self.compiled_for = self.own_devices or client.own_devices[:1]
        """Its own devices, or else any one, as a process that takes no part still describes the program."""
        self.is_one_own_device = count == len(self.own_devices) == 1

    def compile(self, build: Callable[[Device, Options], Executable]) -> list[Executable]:
        """An executable for each of `compiled_for`. Host devices share one, and divide the threads."""
        options = Options.from_environment()
        first, *others = self.compiled_for
        if first.is_host and others:
            threads = (options.threads or available_threads()) // len(self.compiled_for)
            options = dataclasses.replace(options, threads=max(threads, 1))
            if not options.is_profiled:
                return [build(first.device, options)] * len(self.compiled_for)
        return [build(owner.device, options) for owner in self.compiled_for]
