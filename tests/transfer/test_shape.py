"""Equal shapes are one object, however they are made."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from transfer.element_type import F32, S8
from transfer.shape import Shape


def test_equal_shapes_stay_equal_after_many_others():
    first = Shape.tuple_of([Shape(F32, (3, 5)), Shape(S8)])
    others = {Shape(F32, (size,)) for size in range(5000)}
    again = Shape.tuple_of([Shape(F32, (3, 5)), Shape(S8)])
    assert len(others) == 5000 and first == again and {first: 1}[again] == 1
    assert (again.is_tuple, again.byte_size, again.tuple_shapes[0].element_count) == (True, 61, 15)


@pytest.mark.parametrize("sizes", [(np.int64(7001), np.uint8(2)), [7002, 2], (7003.0, 2)])
def test_sizes_of_other_types_become_ints(sizes):
    shape = Shape(F32, sizes)
    assert shape == Shape(F32, (int(sizes[0]), 2)) and {*map(type, shape.dimensions)} == {int}


def test_copies_are_equal_and_nothing_can_be_changed():
    shape = Shape(F32, (2, 3))
    assert copy.deepcopy(shape) == pickle.loads(pickle.dumps(shape)) == shape
    assert dataclasses.replace(shape, element_type=S8) == Shape(S8, (2, 3)) != shape
    with pytest.raises(dataclasses.FrozenInstanceError):
        shape.dimensions = ()
