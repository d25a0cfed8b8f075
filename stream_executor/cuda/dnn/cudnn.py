"""cuDNN's graph API, in which everything is a descriptor with numbered attributes."""

from __future__ import annotations

import ctypes
import enum
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

from stream_executor.cuda.driver import INSTALL_HINT, Context, CudaError
from stream_executor.cuda.library import NvidiaLibrary

WRITTEN_FOR = 9, 19
"""The release whose cudnn_graph.h the numbers in this package are from."""


class DescriptorKind(enum.IntEnum):
    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIGURATION = 3
    HEURISTIC = 4
    PLAN = 5
    KNOB = 7
    FORWARD_OPERATION = 10
    BACKWARD_FILTER_OPERATION = 11
    BACKWARD_DATA_OPERATION = 12
    POINTWISE_OPERATION = 13
    GRAPH = 15
    ARGUMENTS = 16
    TENSOR = 17


class AttributeType(NamedTuple):
    number: int
    c_type: Any = c_int


HANDLE, POINTER, DESCRIPTOR = (
    AttributeType(0, c_void_p),
    AttributeType(6, c_void_p),
    AttributeType(15, c_void_p),
)
BOOLEAN, INTEGER = AttributeType(2, ctypes.c_bool), AttributeType(3, c_int64)
FLOAT, DOUBLE = AttributeType(4, ctypes.c_float), AttributeType(5, ctypes.c_double)
DATA_TYPE, CONVOLUTION_MODE, HEURISTIC_MODE, KNOB_TYPE, NAN_RULE = map(AttributeType, (1, 7, 8, 9, 10))
NUMERICAL_NOTE, POINTWISE_MODE, BEHAVIOUR_NOTE = map(AttributeType, (11, 14, 19))


class Attribute(enum.Enum):
    """Each with its number and the type of its values."""

    POINTWISE_MODE = 0, POINTWISE_MODE
    POINTWISE_TYPE = 1, DATA_TYPE
    POINTWISE_NAN_RULE = 2, NAN_RULE
    CONVOLUTION_TYPE = 100, DATA_TYPE
    CONVOLUTION_MODE = 101, CONVOLUTION_MODE
    CONVOLUTION_DILATIONS = 102, INTEGER
    CONVOLUTION_STRIDES = 103, INTEGER
    CONVOLUTION_HIGH_PADDING = 104, INTEGER
    CONVOLUTION_LOW_PADDING = 105, INTEGER
    CONVOLUTION_RANK = 106, INTEGER
    HEURISTIC_MODE = 200, HEURISTIC_MODE
    HEURISTIC_GRAPH = 201, DESCRIPTOR
    HEURISTIC_RESULTS = 202, DESCRIPTOR
    CONFIGURATION_ENGINE = 300, DESCRIPTOR
    CONFIGURATION_KNOBS = 302, DESCRIPTOR
    PLAN_HANDLE = 400, HANDLE
    PLAN_CONFIGURATION = 401, DESCRIPTOR
    PLAN_WORKSPACE_BYTES = 402, INTEGER
    KNOB_TYPE = 600, KNOB_TYPE
    KNOB_VALUE = 601, INTEGER
    OPERATION_POINTWISE = 750, DESCRIPTOR
    OPERATION_FIRST = 751, DESCRIPTOR
    OPERATION_SECOND = 752, DESCRIPTOR
    OPERATION_RESULT = 753, DESCRIPTOR
    GRAPH_HANDLE = 800, HANDLE
    GRAPH_OPERATIONS = 801, DESCRIPTOR
    TENSOR_ALIGNMENT = 900, INTEGER
    TENSOR_TYPE = 901, DATA_TYPE
    TENSOR_DIMENSIONS = 902, INTEGER
    TENSOR_STRIDES = 903, INTEGER
    TENSOR_NUMBER = 906, INTEGER
    TENSOR_IS_VIRTUAL = 907, BOOLEAN
    ARGUMENTS_NUMBERS = 1000, INTEGER
    ARGUMENTS_ADDRESSES = 1001, POINTER
    ARGUMENTS_WORKSPACE = 1003, POINTER
    ENGINE_GRAPH = 1300, DESCRIPTOR
    ENGINE_NUMBER = 1301, INTEGER
    ENGINE_NUMERICAL_NOTES = 1303, NUMERICAL_NOTE
    ENGINE_BEHAVIOUR_NOTES = 1305, BEHAVIOUR_NOTE


Setting = tuple[Attribute | tuple[int, AttributeType], Any]
"""An attribute, and its value or a list of them."""


def check_version(version: tuple[int, int, int]) -> None:
    """cuDNN's rule: the same major version, and a minor one that is no older."""
    major, minor = WRITTEN_FOR
    if version[0] != major or version[1] < minor:
        found = ".".join(map(str, version))
        raise CudaError(
            f"cuDNN {found} is loaded, and {major}.{minor} or a later {major}.x is needed: {INSTALL_HINT}"
        )


class Cudnn(NvidiaLibrary):
    """The library on one GPU. Use it inside the context, and with the `lock`."""

    name, status_text = "cudnn", "cudnnGetErrorString"
    out_of_memory, badly_installed = (4003, 4004), (1002, 1008)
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
        major, minor, patch = parts = [c_int() for _ in range(3)]
        for number, part in enumerate(parts):
            self.cudnnGetProperty(number, byref(part))
        self.version = major.value, minor.value, patch.value
        check_version(self.version)
        self.lock = threading.Lock()
        """Threads share graphs and plans, which are not thread-safe and refer to their maker's handle."""
        self._threads = threading.local()
        self._idle_handles: list[int] = []

    @property
    def handle(self) -> int:
        """This thread's. Plans outlive their thread, so a handle passes to another and is never destroyed."""
        if not hasattr(self._threads, "lease"):
            idle = self._idle_handles
            self._threads.lease = _Lease(idle.pop() if idle else self._new_handle(), idle)
        return self._threads.lease.handle

    def _new_handle(self) -> int:
        handle = c_void_p()
        self.cudnnCreate(byref(handle))
        assert handle.value
        return handle.value


class _Lease:
    def __init__(self, handle: int, idle: list[int]) -> None:
        self.handle = handle
        weakref.finalize(self, idle.append, handle)


class Descriptor:
    """With settings it is finished; without, it is for cuDNN to fill."""

    def __init__(self, cudnn: Cudnn, kind: DescriptorKind, *settings: Setting) -> None:
        self._cudnn, self._settings = cudnn, settings
        """They keep the descriptors alive that this one refers to."""
        self.handle = c_void_p()
        cudnn.cudnnBackendCreateDescriptor(kind, byref(self.handle))
        cudnn.context.release_with(self, cudnn.raw.cudnnBackendDestroyDescriptor, self.handle)
        for attribute, given in settings:
            number, type = attribute.value if isinstance(attribute, Attribute) else attribute
            values = _array(type, given if isinstance(given, list | tuple) else [given])
            cudnn.cudnnBackendSetAttribute(self.handle, number, type.number, len(values), values)
        if settings:
            cudnn.cudnnBackendFinalize(self.handle)

    def _get(self, attribute: Attribute, values: Any) -> int:
        (number, type), count = attribute.value, c_int64()
        self._cudnn.cudnnBackendGetAttribute(
            self.handle, number, type.number, len(values), byref(count), values if len(values) else None
        )
        return count.value

    def numbers(self, attribute: Attribute, most: int = 1) -> list[int]:
        values = _array(attribute.value[1], [0] * most)
        count = self._get(attribute, values)
        return values[: min(count, most)]

    def descriptors(
        self, attribute: Attribute, kind: DescriptorKind, most: int | None = None
    ) -> list[Descriptor]:
        most = self._get(attribute, ()) if most is None else most
        found = [Descriptor(self._cudnn, kind) for _ in range(most)]
        return found[: self._get(attribute, _array(DESCRIPTOR, found))] if found else []


def _array(type: AttributeType, values: Sequence[Any]) -> Any:
    return (type.c_type * len(values))(*[x.handle if type is DESCRIPTOR else x for x in values])
