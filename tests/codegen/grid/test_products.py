"""The schedules of products. NVIDIA's units run on a model of their instruction."""

import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from tests.support.c_compiler import needs_gcc
from tests.support.fiber_device import device_with_tensor_cores
from tests.support.grid_cases import SMALL_MACHINE
from tests.support.grid_products import (
    CASES,
    DEQUANTISING,
    numbers,
    ragged_product,
    random_product,
    wide_einsum,
)
from tests.support.opencl_devices import check, check_module, device_with, kernel_kinds
from tests.support.programs import module_of


def uses_unit(executable):
    return "call void @fiber_mma" in executable.program.source


@needs_gcc
@pytest.mark.parametrize("name", CASES)
def test_one_fusion_runs_on_the_unit(name):
    function, arguments = CASES[name]
    executable = check(device_with_tensor_cores(), function, *arguments)
    assert uses_unit(executable)
    assert set(kernel_kinds(executable)) == {"product"}


@needs_gcc
@pytest.mark.parametrize("seed", range(8))
def test_random_products_on_the_unit(seed):
    function, arguments = random_product(seed)
    device = device_with_tensor_cores(max_group_size=[256, 32, 256, 128, 64][seed % 5])
    assert uses_unit(check(device, function, *arguments))


@needs_gcc
def test_tiles_shrink_to_little_shared_memory_and_a_profile_names_their_unit(tmp_path):
    device = device_with_tensor_cores(shared_memory_bytes=4 << 10)
    arguments = numbers((100, 40), np.int8), numbers((40, 130), np.uint8)
    module = module_of(wide_einsum("ik,kj->ij"), *arguments)
    assert uses_unit(check_module(device, module, arguments))
    (site,) = device.compile(module, xb.Options(profile_dir=tmp_path)).program.sites
    assert site.unit.name == "mma.m16n8k32"


@needs_gcc
@pytest.mark.parametrize("columns", [4, 40])
def test_an_infinity_meets_no_padding(columns):
    x, y = (abs(numbers(shape, jnp.bfloat16)) + 1 for shape in [(130, 131), (131, columns)])
    x[-1, -1] = y[-1, -1] = np.inf
    assert uses_unit(check(device_with_tensor_cores(), jnp.matmul, x, y))


@needs_gcc
def test_the_highest_precision_takes_no_unit_that_may_lose_subnormals():
    x, y = numbers((48, 48), jnp.bfloat16) * jnp.bfloat16(2.0**-130), np.eye(48, dtype=jnp.bfloat16)
    executable = check(device_with_tensor_cores(), lambda x, y: jnp.dot(x, y, precision="highest"), x, y)
    assert not uses_unit(executable)


@needs_gcc
@pytest.mark.parametrize("seed", range(4))
def test_ragged_products_on_the_unit(seed):
    module, arguments = ragged_product(seed, [jnp.bfloat16, np.int8][seed % 2])
    assert uses_unit(check_module(device_with_tensor_cores(), module, arguments))


@needs_gcc
def test_an_activation_that_reads_a_product_twice_is_its_epilogue_and_not_part_of_a_reduction():
    def layer(x, w):
        y = jnp.dot(x, w, preferred_element_type=np.float32)
        y = y * jnp.sign(y + 1) + abs(y) // 2
        return y - y.max(1, keepdims=True)

    arguments = numbers((4, 128), jnp.bfloat16), numbers((128, 256), jnp.bfloat16)
    fusions = [
        x
        for x in check(device_with_tensor_cores(), layer, *arguments).module.entry.walk()
        if x.opcode == "fusion"
    ]
    bodies = [{x.opcode for x in fusion.computations[0].instructions} for fusion in fusions]
    assert ["dot_general" in body for body in bodies if "abs" in body] == [True]


@pytest.mark.parametrize("seed", range(6, 8))
def test_ragged_products_without_a_unit(seed):
    executable = check_module(device_with(**SMALL_MACHINE), *ragged_product(seed, np.float32))
    assert "barrier" in executable.text("kernel")


@pytest.mark.parametrize("name", ["scales by channel", "packed nibbles"])
def test_few_rows_without_a_unit(name):
    function, arguments = DEQUANTISING[name]
    assert set(kernel_kinds(check(device_with(**SMALL_MACHINE), function, *arguments))) == {"product"}
