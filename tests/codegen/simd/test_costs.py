"""A target's cost record decides its kernels, and never their results."""

import dataclasses

import pytest

from codegen.llvm.emitter import emit_llvm
from codegen.targets.costs import Costs
from codegen.targets.costs.simd import SimdCosts
from tests.codegen.simd.test_schedules import CASES
from tests.support.costs import scaled
from tests.support.cpu import TARGETS, check, whole_numbers
from tests.xla_backend.passes.convolutions.test_algorithms import same, with_gradients
from xla_backend.backends.native.program import emit_program

W = whole_numbers
PROGRAMS = CASES | {"convolution": (with_gradients(same), W(2, 9, 9, 20), W(3, 3, 20, 24), W(2, 9, 9, 24))}


def checked_kernels(name, costs):
    target = dataclasses.replace(TARGETS["small caches"], costs=Costs(simd=costs))
    return emit_llvm(emit_program(check(*PROGRAMS[name], target=target), target).kernels)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ragged map", {"task_work": 1 << 30}),
        ("stencil", {"cut_budget": 1, "cut_growth": 1, "least_interior_share": 1}),
        ("transposes", {"transpose_cost": 1000}),
        ("column sums", {"streamed_rows": 3}),
        ("scatter of rows", {"owned_window_work": 1000}),
        ("radix sort", {"shortest_radix_row": 1000}),
        ("product", {"most_tile_rows": 3}),
        ("split product", {"most_splits": 1}),
        ("convolution", {"direct_block_terms": 50}),
    ],
)
def test_a_changed_cost_changes_the_kernels_but_no_result(name, change):
    assert checked_kernels(name, SimdCosts(**change)) != checked_kernels(name, SimdCosts())


@pytest.mark.parametrize("factor", [0.25, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_under_a_very_different_record(name, factor):
    costs = Costs(simd=scaled(SimdCosts(), factor))
    check(*PROGRAMS[name], target=dataclasses.replace(TARGETS["small caches"], costs=costs))
