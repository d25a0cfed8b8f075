"""A product skips the blocks whose results a mask hides, and no others."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from codegen.simd.products import tiled
from tests.support.cpu import TARGETS, check, whole_numbers

A, B = whole_numbers(2, 130, 70), whole_numbers(2, 70, 75)
SPECKS = np.random.default_rng(0).random((2, 130, 75)) < 0.001

CASES = {
    "lower triangle": (True, lambda z, _: jnp.tril(z)),
    "transposed upper triangle": (True, lambda z, _: jnp.triu(z + 1).swapaxes(1, 2)),
    "specks": (True, lambda z, mask: 2 * jnp.where(mask, z, 5)),
    "all but specks": (True, lambda z, mask: jnp.where(~mask, 5, z)),
    "a choice by the sum": (False, lambda z, _: jnp.where(z > 0, z, 5)),
    "the sum on both sides": (False, lambda z, mask: jnp.where(mask, z, -z)),
    "the sum beside the choice": (False, lambda z, mask: jnp.where(mask, z, 0) + z),
    "the sum as a result too": (False, lambda z, mask: (jnp.where(mask, z, 0), z)),
}


@pytest.mark.parametrize("name", CASES)
def test_masks(name, monkeypatch):
    is_masked, epilogue = CASES[name]
    masks, mask_of = [], tiled.mask_of
    monkeypatch.setattr(tiled, "mask_of", lambda problem: masks.append(mask_of(problem)) or masks[-1])
    target = TARGETS["small caches"]
    simd = target.costs.simd._replace(fewest_masked_terms=1, depth_bytes=64, most_splits=1)
    passes = target.costs.passes._replace(caches_per_tiled_array=1000)
    target = dataclasses.replace(target, costs=dataclasses.replace(target.costs, simd=simd, passes=passes))
    check(lambda a, b, mask: epilogue(a @ b, mask), A, B, SPECKS, target=target)
    assert masks and any(masks) == is_masked


@pytest.mark.parametrize("shape", [(3, 40, 1), (3, 40, 24), (40, 1)])
def test_a_mask_over_rows_of_several_axes(shape):
    def function(x, w, is_kept):
        return jnp.where(is_kept, x @ w, 7)

    is_kept = whole_numbers(*shape) > 3
    check(function, whole_numbers(3, 40, 256), whole_numbers(256, 24), is_kept)


def test_a_mask_over_columns_that_are_split():
    def function(x, w):
        return jnp.tril((x @ w).reshape(40, 4, 8).transpose(1, 0, 2))

    check(function, whole_numbers(40, 256), whole_numbers(256, 32))
