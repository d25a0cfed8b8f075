import random

import ml_dtypes
import numpy as np
import pytest

from stream_executor import Event
from stream_executor.cpu.executor import HostExecutor
from tests.support.tiled_example import tiled_backend
from transfer import Layout, Literal, Shape, TransferManager

MATRIX = np.arange(1, 16, dtype=np.int32).reshape(3, 5)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(), [1, 2, 3, 4, 5, 6]),
        (Layout(dimension_order=(1, 0)), [1, 4, 2, 5, 3, 6]),
        (Layout(padding=(1,)), [1, 2, 3, 0, 4, 5, 6, 0]),
        (Layout(tile=(2, 2)), [1, 2, 4, 5, 3, 0, 6, 0]),
        (Layout(dimension_order=(1, 0), tile=(2, 1)), [1, 2, 4, 5, 3, 0, 6, 0]),
    ],
)
def test_where_a_layout_puts_each_element(layout, expected):
    assert layout.pack(np.arange(1, 7, dtype=np.uint8).reshape(2, 3)).tolist() == expected


def test_unpack_inverts_pack():
    generator = random.Random(0)

    def numbers(low, high, count):
        return tuple(generator.randint(low, high) for _ in range(count))

    for _ in range(300):
        dimensions = numbers(0, 5, generator.randint(0, 4))
        layout = Layout(
            dimension_order=tuple(generator.sample(range(len(dimensions)), len(dimensions))),
            padding=numbers(0, 2, generator.randint(0, 2)),
            tile=numbers(1, 4, generator.randint(0, 3)),
        )
        array = np.arange(np.prod(dimensions), dtype=np.float32).reshape(dimensions)
        data = layout.pack(array)
        assert data.size == layout.byte_size(Shape.of(array))
        np.testing.assert_array_equal(layout.unpack(data, Shape.of(array)), array, strict=True)


@pytest.mark.parametrize("fields", [{"dimension_order": (0, 0)}, {"tile": (0,)}, {"padding": (-1,)}])
def test_a_bad_layout_is_refused(fields):
    with pytest.raises(ValueError):
        Layout(**fields)


def test_unused_bits_of_narrow_elements_are_cleared():
    extended = np.array([-1, -8, 7], np.int8).view(ml_dtypes.int4)
    assert Literal.of(extended).value.tobytes() == np.array([-1, -8, 7], ml_dtypes.int4).tobytes()


@pytest.fixture(params=["host", "tiled"])
def channel(request):
    if request.param == "host":
        executor, manager = HostExecutor(0), TransferManager()
    else:
        executor, manager = tiled_backend().TiledExecutor(0), tiled_backend().TiledTransfers()
    return executor.stream_class(executor), manager


def read(stream, manager, buffer):
    finish = manager.transfer_from_device(stream, buffer)
    stream.record_event().wait()
    return finish()


def test_nested_tuples_of_awkward_arrays(channel):
    stream, manager = channel
    unaligned = np.frombuffer(b"\0" + MATRIX.tobytes(), np.int32, offset=1)
    value = (MATRIX[::-1, ::2], (MATRIX.astype(">i4"), (), unaligned), np.float16(2), np.zeros((0, 3)))
    literal = Literal.of(value)
    assert repr(literal.shape) == "(s32[3,3], (s32[3,5], (), s32[15]), f16[], f64[0,3])"
    buffer = manager.allocate(stream.executor, literal.shape)
    manager.transfer_to_device(stream, buffer, literal)
    np.testing.assert_equal(read(stream, manager, buffer).value, value)


def test_the_host_array_may_change_while_its_copy_is_pending():
    executor = tiled_backend().TiledExecutor(0)
    manager, gate, array = TransferManager(), Event(), MATRIX.copy()
    stream, buffer = executor.stream_class(executor), manager.allocate(executor, Shape.of(array))
    stream.wait_for(gate)
    manager.transfer_to_device(stream, buffer, Literal.of(array))
    array[:] = 0
    gate.complete()
    np.testing.assert_array_equal(read(stream, manager, buffer).value, MATRIX)


def test_a_value_of_another_shape_is_refused(channel):
    stream, manager = channel
    buffer = manager.allocate(stream.executor, Shape.of(MATRIX))
    with pytest.raises(ValueError, match=r"s32\[5,3\] does not fit a buffer of s32\[3,5\]"):
        manager.transfer_to_device(stream, buffer, Literal.of(MATRIX.T))
