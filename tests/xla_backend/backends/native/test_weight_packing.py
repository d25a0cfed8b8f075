"""Weights are packed at compile time or before their loop, where that pays, and results stay exact."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import HOST, check, whole_numbers
from tests.support.matrix_units import target_with
from xla_backend.backends.native.program import emit_program

W = whole_numbers
WEIGHTS = W(64, 96)


def unpacked(computation):
    return [x for x in computation.walk() if x.opcode == "unpack_panels"]


def packs_at_run_time(module, target):
    """Whether the kernels need room for a block of packed weights."""
    return emit_program(module, target).private_bytes > 0


@pytest.mark.parametrize("shape", [(64, 96), (61, 90)])
def test_a_constant_is_stored_packed_and_read_where_it_lies(shape):
    w = W(*shape)
    module = check(lambda x: x @ jnp.asarray(w.T).T, W(40, shape[0]))
    assert len(unpacked(module.entry)) == 1
    assert [x.rank for x in module.entry.instructions if x.opcode == "constant"] == [5]
    assert not packs_at_run_time(module, HOST)


def test_a_filter_is_stored_packed():
    w = W(32, 8, 3, 3, dtype=np.int8)
    module = check(
        lambda x: lax.conv_general_dilated(x, w, (1, 1), "SAME", preferred_element_type=np.int32),
        W(2, 8, 9, 9, dtype=np.int8),
        target=target_with("avx512-vnni"),
    )
    assert len(unpacked(module.entry)) == 1


def test_an_invariant_is_packed_once_before_its_loop():
    module = check(lambda xs, w: lax.map(lambda x: x @ w, xs), W(3, 20, 64), WEIGHTS)
    (loop,) = (x for x in module.entry.instructions if x.opcode == "while")
    assert len(unpacked(loop.computations[1])) == 1
    assert WEIGHTS.shape not in [operand.dimensions for operand in loop.operands]
    assert not packs_at_run_time(module, HOST)


def test_weights_that_change_in_a_loop_are_not():
    def steps(x, w):
        return lax.scan(lambda w, _: (w + 1, x @ w), w, length=3)[1]

    assert not unpacked(check(steps, W(20, 64), WEIGHTS).entry)


def test_all_tiles_share_one_packing():
    target = dataclasses.replace(HOST, l2_bytes=512 << 10)
    module = check(lambda x, w: jax.nn.softmax(x @ w), W(8192, 64), WEIGHTS / 8, target=target, rtol=1e-5)
    (call,) = (x for x in module.entry.instructions if x.opcode == "tiled_call")
    assert len(unpacked(call.computations[0])) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ WEIGHTS, jnp.asarray(WEIGHTS)[x[0].astype(int)]),
        lambda x: x @ jnp.asarray(WEIGHTS.astype(np.int8)).astype(np.float32),
        lambda x: x @ WEIGHTS[:, :3].copy(),
    ],
    ids=["also a table", "would widen", "would be mostly padding"],
)
def test_constants_do_not_grow(function):
    assert not unpacked(check(function, W(40, 64)).entry)
