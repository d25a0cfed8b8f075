"""What the codec gives back, and what it refuses."""

import dataclasses
import json
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from transfer import Shape
from transfer.element_type import F32
from xla_backend.hlo.ir import ArrayAttribute
from xla_backend.saved.codec import Codec


class StoredPair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredBox:
    content: object


codec = Codec([StoredPair, StoredBox])


def stored_and_read(value):
    sections = []
    text = json.dumps(codec.encode(value, sections), allow_nan=False)
    return codec.decode(json.loads(text), [memoryview(bytes(section)) for section in sections])


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, "text", b"", b"\xff", frozenset({1, 2})],
        (0.1, -0.0, math.inf, math.nan),
        (np.float64(0.1), np.int8(-3), np.bool_(True), np.dtype(ml_dtypes.bfloat16)),
        {StoredBox(content=(1, 2)): StoredPair([1], (2,))},
        [Shape.tuple_of([Shape(F32, (2, 3))]), ArrayAttribute(F32, b"1234")],
    ],
)
def test_values_come_back_with_their_types(value):
    assert repr(stored_and_read(value)) == repr(value)


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.int4, ml_dtypes.bfloat16, np.complex128])
def test_arrays_of_any_shape_and_strides(dtype):
    whole = np.arange(6).reshape(2, 3).astype(dtype)
    for array in (
        whole,
        whole.T,
        whole[0, ::2],
        whole[:0],
        whole[1, 1, ...],
        np.broadcast_to(whole[1, 1], 4),
    ):
        np.testing.assert_array_equal(stored_and_read(array), array, strict=True)


def test_only_declared_records_are_stored_or_made():
    namesake = dataclasses.make_dataclass("StoredBox", ["content"], frozen=True)
    with pytest.raises(TypeError, match="cannot store a StoredBox"):
        codec.encode(namesake(1), [])
    with pytest.raises(KeyError):
        Codec([]).decode(codec.encode(StoredBox(content=1), []), [])
