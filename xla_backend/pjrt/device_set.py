"""The devices on which one program runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from stream_executor.host.system import available_threads
from xla_backend.pjrt.client import Client, ClientDevice
from xla_backend.pjrt.client_calls import find_device
from xla_backend.pjrt.compile_options import DevicePlacement
from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.options import Options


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
        self.devices = [find_device(client, id) for id in ids]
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
