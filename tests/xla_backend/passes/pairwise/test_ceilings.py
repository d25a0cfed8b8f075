"""The blocks that a mask hides are found, and no block is given up that changes a value."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codegen.tensor.pairwise import PLAINLY_HIDDEN, UNDERFLOW
from tests.support.costs import folding_all_pairs
from tests.support.cpu import HOST
from tests.support.programs import module_of
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Computation
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pairwise import PairwiseFusion

BLOCK, LENGTH = 16, 120
COSTS = folding_all_pairs(HOST, pair_block=BLOCK).costs.passes
ROW, COLUMN = np.ogrid[:LENGTH, :LENGTH]
Q, K, V = np.random.default_rng(0).standard_normal((3, LENGTH, 4)).astype(np.float32)
SEGMENTS = (np.arange(LENGTH) // 37).astype(np.int32)
ARRAY = (ROW // 32 + COLUMN // 16) % 3 == 0


def hidden_blocks(function, *arguments):
    """The blocks whose ceilings are low, in the first fold, by rows and columns."""
    entry = PairwiseFusion(COSTS).run(CallInliner().run(module_of(function, *arguments))).entry
    fold = next(x for x in entry.instructions if x.opcode == "pairwise_fold")
    if not fold.attributes.pairwise.has_ceilings:
        return np.zeros((8, 8), bool)
    return evaluate(Computation(entry.parameters, fold.operands[-1:]), arguments)[0] < PLAINLY_HIDDEN


def any_in_block(pairs):
    starts = range(0, LENGTH, BLOCK)
    pairs = np.broadcast_to(pairs, (LENGTH, LENGTH))
    return np.logical_or.reduceat(np.logical_or.reduceat(pairs, starts, 0), starts, 1)


MASKS = {
    "causal": lambda row, column, *_: column <= row,
    "window": lambda row, column, *_: abs(row - column) < 20,
    "length": lambda row, column, segments, _: column < 30 * segments[-1],
    "segments": lambda row, column, segments, _: (segments[:, None] == segments) & ~(column > row),
    "array": lambda row, column, _, array: array,
}
APPLICATIONS = {
    "where": lambda scores, mask: jax.nn.softmax(jnp.where(mask, scores, -1e30)),
    "added": lambda scores, mask: jax.nn.softmax(scores + (1 - mask.astype(np.float32)) * -1e4),
    "multiplied": lambda scores, mask: jax.nn.sigmoid(scores) * mask,
}


@pytest.mark.parametrize("application", APPLICATIONS)
@pytest.mark.parametrize("mask", MASKS)
def test_exactly_the_hidden_blocks_are_found(mask, application):
    def attend(q, k, v, segments, array):
        visible = MASKS[mask](jnp.arange(LENGTH)[:, None], jnp.arange(LENGTH), segments, array)
        return APPLICATIONS[application](q @ k.T, visible) @ v

    expected = ~any_in_block(MASKS[mask](ROW, COLUMN, SEGMENTS, ARRAY))
    assert expected.any()
    np.testing.assert_array_equal(hidden_blocks(attend, Q, K, V, SEGMENTS, ARRAY), expected)
    poisoned = np.where(ROW == 100, np.inf, V)
    assert not hidden_blocks(attend, Q, K, poisoned, SEGMENTS, ARRAY).any()


_ODD_FLOATS = [np.nan, np.inf, -np.inf, 0, 3e38, -3e38, -200]
_INTEGER_OPS = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    jnp.minimum,
    lambda x, _: -x,
    lambda x, _: abs(x),
]
_FLOAT_OPS = [*_INTEGER_OPS, jnp.divide, lambda x, _: jnp.exp(x), lambda x, _: jnp.tanh(x)]
_COMPARISONS = [jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal]


def _vectors(generator):
    """Floats and integers that are constant within most blocks, some of them extreme."""
    floats = np.repeat(generator.integers(-3, 4, (4, 8)), BLOCK, 1)[:, :LENGTH].astype(np.float32)
    floats[generator.integers(0, 4, 9), generator.integers(0, LENGTH, 9)] = generator.choice(_ODD_FLOATS, 9)
    integers = np.repeat(generator.choice([-(2**31), -5, 0, 1, 70000, 2**31 - 1], (2, 8)), BLOCK, 1)
    return floats, integers[:, :LENGTH].astype(np.int32)


def _random_term(seed, product, floats, integers):
    dice = random.Random(seed)
    pools = {
        "f": [product, floats[0][:, None], floats[1], floats[2][:, None] + floats[3]],
        "i": [integers[0][:, None], integers[1], jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)],
    }

    def number(kind, depth):
        if not depth:
            return dice.choice(pools[kind])
        if dice.random() < 0.2:
            return jnp.where(condition(depth - 1), number(kind, depth - 1), dice.choice([0, 2]))
        if kind == "f" and dice.random() < 0.2:
            return number("i", depth - 1).astype(np.float32)
        op = dice.choice(_FLOAT_OPS if kind == "f" else _INTEGER_OPS)
        return op(number(kind, depth - 1), number(kind, dice.randrange(depth)))

    def condition(depth):
        kind = dice.choice("fi")
        compared = dice.choice(_COMPARISONS)(number(kind, depth), number(kind, 0))
        return (
            dice.choice([jnp.logical_and, jnp.logical_or])(~compared, condition(depth - 1))
            if depth > 1
            else compared
        )

    if dice.random() < 0.5:
        return jnp.where(condition(2), product, 0)
    return product * jnp.exp(number("f", 2) * -UNDERFLOW[32] if dice.random() < 0.5 else number("f", 3))


def check_random_term(seed):
    """Returns how many blocks were given up. A term is zero in all of them."""
    vectors = _vectors(np.random.default_rng(seed))

    def term(q, k, *vectors):
        return _random_term(seed, q @ k.T, *vectors)

    hidden = hidden_blocks(lambda *arguments: term(*arguments).sum(1), Q, K, *vectors)
    (values,) = evaluate(module_of(term, Q, K, *vectors).entry, [Q, K, *vectors])
    assert not (hidden & any_in_block(values != 0)).any(), seed
    return hidden.sum()


def test_a_block_that_is_given_up_is_zero_whatever_overflows_or_is_not_a_number():
    assert sum(map(check_random_term, range(40))) > 100
