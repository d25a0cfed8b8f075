"""A platform as jaxlib sees it: a client, its devices and their memories."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stream_executor.host.native import never_free
from xla_backend.backends.native.executable import NativeExecutable
from xla_backend.pjrt.answers import ApiObject, int32, words
from xla_backend.pjrt.native.records import MEMORY
from xla_backend.runtime.device import Device
from xla_backend.runtime.registry import get_backend, get_devices
from xla_backend.support.version import VERSION

if TYPE_CHECKING:
    from stream_executor.mpi import Link

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")
"""The kinds only label arrays: all three are the device's own memory."""


class Memory(ApiObject):
    kind = "memory"

    def __init__(self, owner: ClientDevice, name: str) -> None:
        super().__init__(MEMORY)
        self.device = owner.device
        self.record.device, self.record.is_host = owner.address, owner.is_host
        kind_id = MEMORY_KINDS.index(name)
        number = owner.id * len(MEMORY_KINDS) + kind_id
        description = words(*self.text(f"XbMemory(id={number}, kind={name})"))
        self.set_answers(
            Memory_Id=int32(number),
            Memory_Kind=words(*self.text(name)),
            Memory_Kind_Id=int32(kind_id),
            Memory_DebugString=description,
            Memory_ToString=description,
            Memory_AddressableByDevices=words(*self.array([owner.address])),
        )


class AnyDevice(ApiObject):
    """A device of any process. It serves as its own description."""

    kind = "device"

    def __init__(self, id: int, process: int) -> None:
        super().__init__()
        self.id, self.process = id, process
        self.memories: dict[str, Memory] = {}
        """Only this process's devices have any."""

    def describe(self, client: Client, ordinal: int, device_kind: str) -> None:
        class_name = client.name.title().replace("_", "")
        default_memory = self.memories["device"].address if self.memories else 0
        self.set_answers(
            Device_GetDescription=words(self.address),
            Device_GetAttributes=words(0, 0, 0, client.no_deleter),
            Device_IsAddressable=bytes([bool(self.memories)]),
            Device_LocalHardwareId=int32(ordinal),
            Device_AddressableMemories=words(
                *self.array(memory.address for memory in self.memories.values())
            ),
            Device_DefaultMemory=words(default_memory),
            DeviceDescription_Id=int32(self.id),
            DeviceDescription_ProcessIndex=int32(self.process),
            DeviceDescription_Attributes=words(0, 0),
            DeviceDescription_Kind=words(*self.text(device_kind)),
            DeviceDescription_DebugString=words(*self.text(f"{client.name}:{self.id}")),
            DeviceDescription_ToString=words(*self.text(f"{class_name}Device(id={self.id})")),
        )


class ClientDevice(AnyDevice):
    """A device of this process."""

    def __init__(self, id: int, process: int, device: Device) -> None:
        super().__init__(id, process)
        self.device = device
        self.is_host = issubclass(get_backend(device.platform).executable, NativeExecutable)
        self.memories = {name: Memory(self, name) for name in MEMORY_KINDS}


class Topology(ApiObject):
    kind = "topology"

    def __init__(self, client: Client, name: bytes, version: bytes) -> None:
        super().__init__()
        self.client = client
        self.set_answers(
            TopologyDescription_PlatformName=name,
            TopologyDescription_PlatformVersion=version,
            TopologyDescription_GetDeviceDescriptions=words(*self.array(x.address for x in client.devices)),
            TopologyDescription_Attributes=words(0, 0),
        )


class Client(ApiObject):
    """It is never freed, since arrays may outlive jaxlib's client and even the interpreter."""

    kind = "client"

    def __init__(self, platform: str, jax_name: str, no_deleter: int, link: Link | None) -> None:
        """With a link, whose facts are the kinds of each process's devices, it has them all."""
        super().__init__()
        self.name = jax_name
        self.no_deleter = no_deleter
        """The address of a function that does nothing, for answers that need no freeing."""
        self.link = link
        self.process = link.process if link else 0
        self.devices: list[AnyDevice] = []
        """By id."""
        own = get_devices(platform)
        for process, kinds in enumerate(link.facts if link else [[x.executor.device_kind for x in own]]):
            for ordinal, kind in enumerate(kinds):
                place = len(self.devices), process
                device = ClientDevice(*place, own[ordinal]) if process == self.process else AnyDevice(*place)
                device.describe(self, ordinal, kind)
                self.devices.append(device)
        self.own_devices = [device for device in self.devices if isinstance(device, ClientDevice)]
        memories = [memory.address for device in self.devices for memory in device.memories.values()]
        name, version = (words(*self.text(text)) for text in (jax_name, f"xla-backend {VERSION}"))
        self.topology = Topology(self, name, version)
        self.set_answers(
            Client_PlatformName=name,
            Client_PlatformVersion=version,
            Client_TopologyDescription=words(self.topology.address),
            Client_ProcessIndex=int32(self.process),
            Client_Devices=words(*self.array(device.address for device in self.devices)),
            Client_AddressableDevices=words(*self.array(device.address for device in self.own_devices)),
            Client_AddressableMemories=words(*self.array(memories)),
        )
        never_free(self)
