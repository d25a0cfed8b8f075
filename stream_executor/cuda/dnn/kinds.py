"""The kinds of cuDNN's descriptors, with the numbers that cudnn_graph.h gives them and their attributes."""

import ctypes
from typing import Any, NamedTuple

WRITTEN_FOR = 9, 19
"""The release that the numbers in this package are from."""


class AttributeType(NamedTuple):
    number: int
    c_type: Any = ctypes.c_int


_HANDLE, _POINTER, DESCRIPTOR = (AttributeType(number, ctypes.c_void_p) for number in (0, 6, 15))
_BOOLEAN = AttributeType(2, ctypes.c_bool)
_INTEGER = AttributeType(3, ctypes.c_int64)
_DATA_TYPE, _CONVOLUTION_MODE, _HEURISTIC_MODE, _KNOB_TYPE, _NAN_RULE = map(AttributeType, (1, 7, 8, 9, 10))
_NUMERICAL_NOTE, _POINTWISE_MODE, _REDUCTION_MODE, _BEHAVIOUR_NOTE = map(AttributeType, (11, 14, 18, 19))
SCALE = AttributeType(-1)
"""Stands for one of `SCALE_TYPES`, whichever the value has."""
SCALE_TYPES = {x.c_type: x for x in (AttributeType(4, ctypes.c_float), AttributeType(5, ctypes.c_double))}


class DescriptorKind:
    """A kind's number, and by name the number and type of each attribute that we use."""

    def __init__(self, number: int, /, **attributes: tuple[int, AttributeType]) -> None:
        self.number = number
        self.attributes = attributes


def _convolution_operation(number: int, first: int) -> DescriptorKind:
    """Its attributes count up from `first`."""
    types = {"alpha": SCALE, "beta": SCALE} | dict.fromkeys(("convolution", "w", "x", "y"), DESCRIPTOR)
    return DescriptorKind(number, **dict(zip(types, enumerate(types.values(), first), strict=True)))


POINTWISE = DescriptorKind(
    0, mode=(0, _POINTWISE_MODE), type=(1, _DATA_TYPE), nan_rule=(2, _NAN_RULE), axis=(9, _INTEGER)
)
CONVOLUTION = DescriptorKind(
    1,
    type=(100, _DATA_TYPE),
    mode=(101, _CONVOLUTION_MODE),
    dilations=(102, _INTEGER),
    strides=(103, _INTEGER),
    high_padding=(104, _INTEGER),
    low_padding=(105, _INTEGER),
    rank=(106, _INTEGER),
)
ENGINE = DescriptorKind(
    2,
    graph=(1300, DESCRIPTOR),
    number=(1301, _INTEGER),
    numerical_notes=(1303, _NUMERICAL_NOTE),
    behaviour_notes=(1305, _BEHAVIOUR_NOTE),
)
CONFIGURATION = DescriptorKind(3, engine=(300, DESCRIPTOR), knobs=(302, DESCRIPTOR))
HEURISTIC = DescriptorKind(4, mode=(200, _HEURISTIC_MODE), graph=(201, DESCRIPTOR), results=(202, DESCRIPTOR))
PLAN = DescriptorKind(5, handle=(400, _HANDLE), configuration=(401, DESCRIPTOR), workspace=(402, _INTEGER))
KNOB = DescriptorKind(7, type=(600, _KNOB_TYPE), value=(601, _INTEGER))
FORWARD = _convolution_operation(10, 700)
BACKWARD_FILTER = _convolution_operation(11, 712)
BACKWARD_DATA = _convolution_operation(12, 706)
POINTWISE_OPERATION = DescriptorKind(
    13,
    function=(750, DESCRIPTOR),
    first=(751, DESCRIPTOR),
    second=(752, DESCRIPTOR),
    result=(753, DESCRIPTOR),
    first_scale=(754, SCALE),
    second_scale=(755, SCALE),
    third=(758, DESCRIPTOR),
)
GRAPH = DescriptorKind(15, handle=(800, _HANDLE), operations=(801, DESCRIPTOR))
ARGUMENTS = DescriptorKind(16, ids=(1000, _INTEGER), addresses=(1001, _POINTER), workspace=(1003, _POINTER))
TENSOR = DescriptorKind(
    17,
    alignment=(900, _INTEGER),
    type=(901, _DATA_TYPE),
    dimensions=(902, _INTEGER),
    strides=(903, _INTEGER),
    id=(906, _INTEGER),
    is_virtual=(907, _BOOLEAN),
    is_on_host=(908, _BOOLEAN),
)
PRODUCT = DescriptorKind(18, type=(1500, _DATA_TYPE))
PRODUCT_OPERATION = DescriptorKind(
    19,
    left=(1520, DESCRIPTOR),
    right=(1521, DESCRIPTOR),
    result=(1522, DESCRIPTOR),
    product=(1523, DESCRIPTOR),
)
REDUCTION = DescriptorKind(21, mode=(1600, _REDUCTION_MODE), type=(1601, _DATA_TYPE))
REDUCTION_OPERATION = DescriptorKind(
    22, operand=(1610, DESCRIPTOR), result=(1611, DESCRIPTOR), reduction=(1612, DESCRIPTOR)
)
RESHAPE_OPERATION = DescriptorKind(31, operand=(2200, DESCRIPTOR), result=(2201, DESCRIPTOR))

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int32": 4, "bfloat16": 9, "bool": 11}
