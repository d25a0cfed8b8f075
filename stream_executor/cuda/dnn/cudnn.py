"""cuDNN's graph API, in which everything is a descriptor with numbered attributes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Any

from stream_executor.cuda.dnn import kinds
from stream_executor.cuda.dnn.kinds import AttributeType, DescriptorKind
from stream_executor.cuda.driver import INSTALL_HINT, Context, CudaError
from stream_executor.cuda.library import NvidiaLibrary, created


class Cudnn(NvidiaLibrary):
    """The library on one GPU. Use it inside the context, and with the `lock`."""

    name = "cudnn"
    status_text = "cudnnGetErrorString"
    out_of_memory = 4003, 4004
    badly_installed = 1002, 1008
    signatures = {  # noqa: RUF012
        "cudnnBackendCreateDescriptor": "ip",
        "cudnnBackendDestroyDescriptor": "p",
        "cudnnBackendExecute": "ppp",
        "cudnnBackendFinalize": "p",
        "cudnnBackendGetAttribute": "piilpp",
        "cudnnBackendSetAttribute": "piilp",
        "cudnnCreate": "p",
        "cudnnGetProperty": "ip",
        "cudnnSetStream": "pp",
    }

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        parts = [c_int() for _ in range(3)]
        for number, part in enumerate(parts):
            self.cudnnGetProperty(number, byref(part))
        self.version = parts[0].value, parts[1].value, parts[2].value
        major, minor = kinds.WRITTEN_FOR
        # cuDNN's rule: the same major version, and a minor one that is no older.
        if self.version[0] != major or self.version[1] < minor:
            found = ".".join(map(str, self.version))
            raise CudaError(
                f"cuDNN {found} is loaded, and {major}.{minor} or a later {major}.x is needed: {INSTALL_HINT}"
            )
        self.lock = threading.Lock()
        """Threads share graphs and plans, which are not thread-safe and refer to their maker's handle."""
        self._threads = threading.local()
        self._idle_handles: list[int] = []

    @property
    def handle(self) -> int:
        """This thread's. Plans outlive their thread, so a handle passes to another and is never destroyed."""
        if not hasattr(self._threads, "lease"):
            idle = self._idle_handles
            self._threads.lease = _Lease(idle.pop() if idle else created(self.cudnnCreate).value, idle)
        return self._threads.lease.handle


class _Lease:
    """A thread's use of a handle, which is idle again when the thread ends."""

    def __init__(self, handle: Any, idle: list[int]) -> None:
        self.handle = handle
        weakref.finalize(self, idle.append, handle)


class Descriptor:
    """One of cuDNN's objects. With settings it is finished; without, it is for cuDNN to fill."""

    def __init__(self, cudnn: Cudnn, kind: DescriptorKind, **settings: Any) -> None:
        """A setting is a value or a list of them. An empty list leaves its attribute alone."""
        self._cudnn = cudnn
        self._kind = kind
        self._referenced = tuple(settings.values())
        """Keeps the descriptors alive that this one refers to."""
        self.handle = c_void_p()
        cudnn.cudnnBackendCreateDescriptor(kind.number, byref(self.handle))
        cudnn.context.release_with(self, cudnn.raw.cudnnBackendDestroyDescriptor, self.handle)
        for attribute, given in settings.items():
            number, value_type = kind.attributes[attribute]
            if value_type is kinds.SCALE:
                value_type = kinds.SCALE_TYPES[type(given)]
            values = _array(value_type, given if isinstance(given, list | tuple) else [given])
            if len(values):
                cudnn.cudnnBackendSetAttribute(self.handle, number, value_type.number, len(values), values)
        if settings:
            cudnn.cudnnBackendFinalize(self.handle)

    def _get(self, attribute: str, values: Any) -> int:
        """Fill `values`, and return how many the attribute has."""
        number, type = self._kind.attributes[attribute]
        count = c_int64()
        self._cudnn.cudnnBackendGetAttribute(
            self.handle, number, type.number, len(values), byref(count), values if len(values) else None
        )
        return count.value

    def numbers(self, attribute: str, most: int = 1) -> list[int]:
        values = _array(self._kind.attributes[attribute][1], [0] * most)
        count = self._get(attribute, values)
        return values[: min(count, most)]

    def descriptors(self, attribute: str, kind: DescriptorKind, most: int | None = None) -> list[Descriptor]:
        most = self._get(attribute, ()) if most is None else most
        found = [Descriptor(self._cudnn, kind) for _ in range(most)]
        return found[: self._get(attribute, _array(kinds.DESCRIPTOR, found))] if found else []


def _array(type: AttributeType, values: Sequence[Any]) -> Any:
    return (type.c_type * len(values))(*[x.handle if type is kinds.DESCRIPTOR else x for x in values])
