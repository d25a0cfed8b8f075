"""A grid's cost record decides its kernels, and never their results."""

import pytest

from codegen.targets.costs import Costs
from codegen.targets.costs.grid import GridCosts
from tests.support.costs import scaled
from tests.support.grid_cases import CASES, SMALL_MACHINE
from tests.support.opencl_devices import check, device_with


@pytest.fixture
def checked_kernels(monkeypatch):
    def run(name, costs):
        # So small a machine is tuned as a CPU.
        monkeypatch.setattr("xla_backend.backends.grid.compiler.CPU_COSTS", Costs(grid=costs))
        function, arguments, _ = CASES[name]
        return check(device_with(**SMALL_MACHINE), function, *arguments).text("kernel")

    return run


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("wide stencil", {"most_wide_lanes": 2}),
        ("transpose", {"transposed_side": 16}),
        ("whole sum", {"team_radix": 4}),
        ("ragged row chain", {"most_chain_cost": 1}),
        ("batched product", {"largest_tile_depth": 16}),
        ("deep product", {"tile_depth": 1}),
        ("long scan", {"largest_scan_team": 8}),
        ("long sort", {"longest_bitonic_tile": 256}),
        ("long runs of updates", {"long_run": 50}),
    ],
)
def test_a_changed_cost_changes_the_kernels_but_no_result(checked_kernels, name, change):
    assert checked_kernels(name, GridCosts(**change)) != checked_kernels(name, GridCosts())


@pytest.mark.parametrize("name", ["narrow gather", "column argmax", "convolution", "greatest keys by digits"])
def test_very_different_records(checked_kernels, name):
    halved, doubled = (scaled(GridCosts(), x)._replace(product_group_sizes=(64,)) for x in (0.5, 2))
    assert checked_kernels(name, halved) != checked_kernels(name, doubled)
