"""The devices on which one program runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from xla_backend.pjrt.client import Client, ClientDevice
from xla_backend.pjrt.client_calls import find_device
from xla_backend.pjrt.compile_options import DevicePlacement
from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.options import Options


class DeviceSet:
    def __init__(self, client: Client, placement: DevicePlacement) -> None:
        self.client, self.placement = client, placement
        ids, count = placement.device_ids, placement.replicas * placement.partitions
        if count > len(client.devices):
            raise InvalidArgumentError(
                f"the program is for {count} devices, and {client.name} has {len(client.devices)}"
            )
        if not len(set(ids)) == len(ids) == count:
            raise InvalidArgumentError(f"the program is for {count} different devices, not for {ids}")
        self.devices = [find_device(client, id) for id in ids]
        """Those of all processes, in the order in which the program numbers them."""
        self.owners = [device for device in self.devices if isinstance(device, ClientDevice)]
        """Those of this process."""
        self.numbers = list(map(self.devices.index, self.owners))
        self.compilers = self.owners or client.own_devices[:1]
        """A process that takes no part still has to describe the program."""
        self.is_one_own_device = count == len(self.owners) == 1

    def compile(self, build: Callable[[Device, Options], Executable]) -> list[Executable]:
        """An executable for each of `compilers`. Host devices share one, and divide the threads."""
        options, (first, *others) = Options.from_environment(), self.compilers
        if first.is_host and others:
            from stream_executor.host.system import available_threads

            threads = (options.threads or available_threads()) // len(self.compilers)
            options = dataclasses.replace(options, threads=max(threads, 1))
            if not options.is_profiled:
                return [build(first.device, options)] * len(self.compilers)
        return [build(owner.device, options) for owner in self.compilers]
