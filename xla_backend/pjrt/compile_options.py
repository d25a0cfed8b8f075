"""Reads the little that we need from XLA's serialised `CompileOptionsProto`."""

from __future__ import annotations

from dataclasses import dataclass

from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.protobuf import read_integers, read_message, read_messages

_BUILD_OPTIONS = 3
_REPLICAS, _PARTITIONS, _ASSIGNMENT = 4, 5, 9
_PARTITION_DEVICES, _DEVICE_IDS = 3, 1
_MOST_DEVICES = 1 << 20


@dataclass(frozen=True, kw_only=True)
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
    build = read_message(options, _BUILD_OPTIONS)
    replicas, partitions = (max([1, *read_integers(build, field)]) for field in (_REPLICAS, _PARTITIONS))
    if replicas * partitions > _MOST_DEVICES:
        raise InvalidArgumentError(f"{replicas} replicas of {partitions} partitions are too many devices")
    assignment = read_message(build, _ASSIGNMENT)
    return DevicePlacement(replicas=replicas, partitions=partitions, assignment=assignment)
