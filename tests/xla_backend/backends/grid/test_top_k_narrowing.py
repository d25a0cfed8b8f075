import numpy as np
import pytest
from jax import lax

from codegen.targets.costs.grid import GridCosts
from tests.support.opencl_devices import check, device_with
from tests.support.opencl_devices import whole_numbers as numbers
from tests.support.programs import module_of, run
from xla_backend.backends.grid.top_k_narrowing import TopKNarrowing
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.sort_rewriter import SortRewriter


def _longest_sort(module):
    return max(x.operands[0].dimensions[-1] for x in module.entry.walk() if x.opcode == "argsort")


@pytest.mark.parametrize("seed", range(12))
def test_the_same_elements_come_first_however_many_are_equal(seed):
    rng = np.random.default_rng(seed)
    length, dtype = int(rng.integers(256, 3000)), [np.float32, np.int8, np.uint32][seed % 3]
    count = int(rng.integers(1, length // 16 + 1))
    x = numbers(*[(), (3,), (2, 2)][seed // 4], length, dtype=dtype, limit=[0, 2, 120, 9999][seed % 4])
    module = module_of(lambda x: lax.top_k(x, count), x)
    narrowed = TopKNarrowing(GridCosts()).run(SortRewriter().run(CallInliner().run(module)))
    assert _longest_sort(narrowed) <= (length + 1) // 2
    for actual, expected in zip(run(narrowed, x), run(module, x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_device_sorts_only_short_rows():
    x = numbers(2, 20_001, limit=999)
    x[0, -1], x[1, 77] = np.inf, np.nan
    assert _longest_sort(check(device_with(), lambda x: lax.top_k(x, 5), x).module) < 1000
