import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import check, whole_numbers


def innermost_opcodes(module):
    loops = (x for x in module.entry.walk() if x.opcode == "while")
    (body,) = (x.computations[1] for x in loops if "while" not in x.computations[1].opcodes)
    return body.opcodes


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("trips", [64, 128, 300])
def test_a_function_of_the_inputs_leaves_the_inner_loop(trips, reverse):
    def function(xs, divisor):
        def step(total, x):
            total = (3 * total + (x // divisor).sum()) % 1000
            return total, total

        return lax.scan(step, 0, xs, reverse=reverse)

    module = check(function, 50 * whole_numbers(trips, 2, dtype=np.int32), np.int32(7))
    assert "divide" not in innermost_opcodes(module)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_last_stretch_reads_nothing_beyond_an_array(reverse):
    def function(xs, divisor):
        def step(state, _):
            i, total = state
            row = jnp.take(xs, i[None], axis=0, mode="clip")
            return (i + (-1 if reverse else 1), (3 * total + (row // divisor).sum()) % 1000), None

        return lax.scan(step, (np.int32(129 * reverse), 0), length=130)[0]

    module = check(function, 50 * whole_numbers(130, 2, dtype=np.int32), np.int32(7))
    assert "divide" not in innermost_opcodes(module)


def test_random_numbers_are_drawn_ahead_with_the_same_bits():
    def function(key):
        def step(i, total):
            return total[::-1] + jax.random.bits(jax.random.fold_in(key, i), (3,))

        return lax.fori_loop(5, 205, step, jnp.zeros(3, np.uint32))

    assert "xor" not in innermost_opcodes(check(function, np.uint32([1, 2])))


def test_a_narrow_counter_wraps_as_it_did():
    def function(divisor):
        def step(state, _):
            return (state[0] + np.int8(3), state[1] * 3 + state[0] // divisor % divisor), None

        return lax.scan(step, (np.int8(100), np.int8(1)), length=200)[0]

    assert "divide" not in innermost_opcodes(check(function, np.int8(-7)))


def test_what_depends_on_the_state_stays():
    module = check(lambda x: lax.fori_loop(1, 200, lambda i, x: x // i + 1000 * i, x), np.int32(5))
    assert sum(x.opcode == "while" for x in module.entry.walk()) == 1
