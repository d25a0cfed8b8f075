import numpy as np
import pytest
from jax import lax

from tests.support.expansion import run_expanded, run_jax, run_on_xla, traced
from transfer.element_type import U32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.support.errors import UnsupportedError

SHAPES = [(), (1,), (7,), (3, 4, 2), (3, 5, 5), (2, 0)]
TYPES = [np.uint8, np.uint16, np.uint32, np.uint64]


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
@pytest.mark.parametrize(
    "state", [np.array([1, 2, 3, 4], np.uint32), np.array([0x0123456789ABCDEF, 2**64 - 3], np.uint64)]
)
def test_bits_and_states_match_xla(algorithm, state):
    def generate(state):
        cases = [(shape, dtype) for shape in SHAPES for dtype in TYPES[2:]] + [((5, 3), x) for x in TYPES[:2]]
        return [lax.rng_bit_generator(state, shape, dtype, algorithm) for shape, dtype in cases]

    for actual, expected in zip(run_jax(generate, state), run_on_xla(generate, state), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def philox(state):
    return ops.unpack(ops.rng_bit_generator(state, Shape(U32, (4,)), "PHILOX"))


def test_a_three_word_state_gives_the_published_philox_block():
    state = np.full(3, 2**64 - 1, np.uint64)
    next_state, bits = run_expanded(traced(philox, state), state)
    assert bits.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    assert next_state.tolist() == [2**64 - 1, 0, 0]


def test_a_state_of_another_size_is_refused():
    state = np.zeros(5, np.uint64)
    with pytest.raises(UnsupportedError, match="two or three"):
        run_expanded(traced(philox, state), state)
