import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.cpu import whole_numbers
from tests.support.indexing import simplified

X = whole_numbers(5)


def test_a_carry_goes_unless_a_live_one_is_made_of_it():
    def function(x, limit):
        def trip(state):
            i, used, feeding, idle = state
            return i + 1, used + feeding, -feeding, jnp.floor(idle + used)

        first = lax.while_loop(lambda state: state[0] < limit, trip, (0, x, x, x))
        return lax.while_loop(lambda state: state[0] < limit, trip, (0, first[1], x, first[3]))[1]

    entry = simplified(function, X, np.int32(3))
    assert "floor" not in entry.opcodes
    assert [len(x.result_shapes) for x in entry.instructions if x.opcode == "while"] == [3, 3]


def test_a_branch_in_a_loop_loses_what_only_a_dead_carry_needed():
    def function(x, limit):
        def trip(i, state):
            return lax.cond(i % 2, lambda a, b: (a + 1, jnp.floor(b)), lambda a, b: (-a, a), *state)

        return lax.fori_loop(0, limit, trip, (x, x))[0]

    entry = simplified(function, X, np.int32(3))
    assert "case" in entry.opcodes
