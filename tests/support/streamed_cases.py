"""Checks of pairwise folds with a few lines, for any device."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xla_backend as xb
from tests.support.fold_cases import FoldCase, attention, bf16, check_fold, random_fold
from tests.support.opencl_devices import execute, kernel_kinds
from tests.support.programs import module_of, run
from transfer import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array
from xla_backend.hlo.ir import Module


def random_streamed_fold(seed, types, sums=np.float32, longest=300, widest=40):
    """A softmax's parts keep their peaks, without which they could not be compared."""
    dice, case = random.Random(-seed), random_fold(seed, types, sums, longest, widest)
    unused = tuple(x for x in case.unused if x or not case.has_softmax)
    return dataclasses.replace(
        case, kept=dice.randint(1, 8), covers_matrices=dice.random() < 0.5, unused=unused
    )


def check_transposed(device, case):
    """All operands lie in memory with their last two dimensions swapped, as some caches of keys do."""

    class Transposed(FoldCase):
        def module(self, arguments, magnitudes=False):
            entry = case.module([x.mT for x in arguments], magnitudes).entry

            def program(*given):
                return ops.unpack(ops.call(entry, [Array(x).transposed.instruction for x in given]))

            return Module(name="transposed", entry=ops.trace(program, map(Shape.of, arguments)))

    check_fold(device, Transposed(**vars(case)), [x.mT.copy() for x in case.arguments()])


def _windowed(dtype, **changes):
    """Only a few splits see any of it. The last step is cut short."""
    case = attention(dtype, 8, kept=3, folded=500, window=50, block=32, has_ceilings=True, hidden_score=-1e30)
    return dataclasses.replace(case, **changes)


def check_hidden_values_are_skipped(device, dtype):
    case = _windowed(dtype)
    poisoned = case.arguments()
    poisoned[2][:448] = np.nan
    assert kernel_kinds(check_fold(device, case, poisoned=poisoned)).count("pairwisefold") == 2


def check_hidden_values_are_only_searched(device, dtype):
    """A bias hides the pairs, so a hidden key that was read would spread its NaN."""
    case = _windowed(dtype, window=None, biases=("f",), covers_matrices=False)
    _, _, bias, values, ceilings = arguments = case.arguments()
    bias[:, 96:], ceilings[:, 3:] = -1e30, -1e30
    values[96, 1], values[300, 2], values[499, 7] = np.nan, np.inf, -np.inf
    poisoned = [x.copy() for x in arguments]
    poisoned[1][96:] = np.nan
    check_fold(device, case, arguments, poisoned)


def check_odd_lines(device, dtype):
    """Lines with a NaN score, an infinite one, no finite one, and only those that the ceilings call low."""
    case = _windowed(dtype, kept=6, window=None, biases=("kf",), folds=("add",))
    _, _, bias, values, ceilings = arguments = case.arguments()
    bias[:, 96:], ceilings[:, 3:] = -1e30, -1e30
    bias[1, 40], bias[2, 50], bias[3], bias[4] = np.nan, np.inf, -np.inf, -1e30
    values[70, 0] = np.inf
    check_fold(device, case, arguments)


def attend_to_cache(q, keys, values, filled):
    is_filled = jnp.arange(keys.shape[1]) < filled
    return jax.nn.dot_product_attention(q, keys, values, mask=is_filled[None, None, None])


def _generate(xs, keys, values, filled):
    def step(state, x):
        keys, values, position = state
        keys, values = keys.at[:, position].set(x[0, :, :1]), values.at[:, position].set(x[0, :, 1:2])
        return (keys, values, position + 1), attend_to_cache(x, keys, values, position + 1)

    return lax.scan(step, (keys, values, filled), xs)[1]


def check_growing_cache(device, length, head):
    """The steps cross the end of a block. A NaN in the unfilled part spreads, as in the program."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    shapes = (3, 1, 1, 4, head), *[(1, length, 1, head)] * 2
    arguments = [*(normal(shape).astype(bf16) for shape in shapes), np.int32(length // 4 - 2)]
    executable = device.compile(module_of(_generate, *arguments), xb.Options(verify=True))
    for hidden in 1, np.nan:
        arguments[2][0, -1, 0, 5] = hidden
        wide = [*(x.astype(np.float32) for x in arguments[:3]), arguments[3]]
        (wanted,), (actual,) = run(module_of(_generate, *wide), *wide), execute(device, executable, arguments)
        tolerance = 2.0**-7 * np.nanmax(abs(wanted))
        np.testing.assert_allclose(actual.astype(np.float32), wanted, rtol=0, atol=tolerance)
    return executable
