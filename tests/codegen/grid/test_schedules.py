import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.grid_cases import CASES, SMALL_MACHINE, random_case
from tests.support.opencl_devices import check, device_with, kernel_kinds, whole_numbers
from tests.support.programs import module_of


@pytest.mark.parametrize("name", CASES)
def test_schedule_matches_the_evaluator(name):
    function, arguments, kinds = CASES[name]
    executable = check(device_with(**SMALL_MACHINE), function, *arguments)
    if kinds is None:
        assert {"argsort", "scatter"} & set(kernel_kinds(executable))
    else:
        assert kernel_kinds(executable) == kinds


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes_and_machines(seed):
    function, arguments, capabilities = random_case(seed, most_elements=50_000)
    check(device_with(**capabilities), function, *arguments)


def test_groups_of_one_item_need_no_barrier():
    def program(x):
        return (x @ x.T).sum(0), lax.cumsum(x, 1), jnp.argsort(x)

    executable = check(device_with(max_group_size=1), program, whole_numbers(50, 90))
    assert "barrier" not in executable.text("kernel")


@pytest.mark.parametrize("dtype", [np.int16, np.float64])
def test_sorts_by_digits_of_other_widths_in_little_shared_memory(dtype):
    x = (whole_numbers(5000, dtype=np.float64, limit=9999) / 3).astype(dtype)
    with jax.enable_x64():
        executable = check(device_with(max_group_size=8, shared_memory_bytes=1024), jnp.argsort, x)
    assert max(len(step.kernels) for step in executable.program.steps) > len(executable.program.kernels)


def test_partial_totals_do_not_grow_with_the_square_of_the_arrays():
    x = jax.ShapeDtypeStruct((1 << 23,), np.float32)
    module = module_of(lambda x: jnp.abs(x[:, None] - x).sum(0), x)
    assert device_with().compile(module, xb.Options()).workspace_bytes <= 1 << 28


def test_a_scatter_whose_updates_outnumber_32_bit_ranks_is_refused():
    module = module_of(
        lambda i: jnp.zeros(9).at[i].add(1), jax.ShapeDtypeStruct((1 << 16, 1 << 15), np.uint8)
    )
    with pytest.raises(xb.UnsupportedError, match=r"2\^31 updates"):
        device_with().compile(module, xb.Options())
