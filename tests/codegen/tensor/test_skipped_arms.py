"""The long arms of selects are skipped, and that changes no bit."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from codegen.ir import BOOL, F32
from codegen.targets.costs import Costs
from codegen.targets.costs.simd import SimdCosts
from codegen.tensor.expression import Apply, Elementwise, Placeholder, specialize
from codegen.tensor.skipped_arms import Arm, with_long_arms
from tests.support.cpu import TARGETS, execute, optimize
from tests.support.lanewise import assert_same_bits
from tests.support.programs import module_of


def test_an_arm_holds_only_what_nothing_else_needs():
    condition, x = Placeholder(BOOL), Placeholder(F32)
    shared = Apply(F32, None, [x], cost=100)
    long, short = Apply(F32, None, [shared], cost=100), Apply(F32, None, [shared], cost=5)
    select = Elementwise("select", F32, None, [condition, short, long], 1)
    steps = specialize([select], {}, {condition: None, x: None})
    *before, arm, last = with_long_arms(steps, [select], _with_arms_of(50))
    assert [node for node, _, _ in before] == [shared, short]
    assert isinstance(arm, Arm) and not arm.is_true and [node for node, _, _ in arm.steps] == [long]
    assert last[0] is select


def _with_arms_of(cost):
    return dataclasses.replace(TARGETS["narrow"], costs=Costs(simd=SimdCosts(shortest_skipped_arm=cost)))


def _nested(x, table):
    inner = jnp.where(x < -2, table[(-x).astype(int)] * jnp.log(-x), jnp.sin(x))
    return jnp.where(x > 0, jnp.sqrt(x), inner * jnp.exp(x))


PROGRAMS = {
    "nested": _nested,
    "reduced": lambda x, table: _nested(x, table).max(-1),
    "padded": lambda x, table: jnp.where(x > 0, x, jnp.tanh(jnp.pad(x[:, 3:], ((0, 0), (2, 1))))),
    "uniform condition": lambda x, table: jnp.where(x[:, :1] > 0, jnp.tanh(x), jnp.exp(table[0])),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_skipping_changes_no_bit(name):
    random = np.random.default_rng(0)
    x = (random.uniform(-1, 1, (6, 61)) + np.array([[3], [-4], [-1], [0], [-2], [1]])).astype(np.float32)
    arguments = [x, random.standard_normal(40).astype(np.float32)]
    module = optimize(module_of(PROGRAMS[name], *arguments))
    plain, skipping = (execute(module, arguments, _with_arms_of(cost))[0] for cost in (10**6, 1))
    assert_same_bits(skipping, plain)
