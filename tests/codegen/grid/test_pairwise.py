"""The schedule of pairwise folds, on ops that are built by hand. NVIDIA's unit runs on a model."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import xla_backend as xb
from codegen.targets.costs import Costs
from codegen.targets.costs.passes import PassCosts
from tests.support.c_compiler import needs_gcc
from tests.support.cuda import absent_gpu
from tests.support.fiber_device import device_with_tensor_cores, device_with_warpgroups
from tests.support.fold_cases import (
    POSITION_MASKS,
    FoldCase,
    attention,
    bf16,
    check_fold,
    check_functions_of_products,
    check_non_finite,
    check_position_mask,
    check_remade_scores,
    check_skipping,
    random_aligned_fold,
    random_fold,
)
from tests.support.opencl_devices import device_with, execute, kernel_kinds
from tests.support.programs import module_of, run


def uses_unit(executable):
    return "call void @fiber_mma" in executable.program.source


@needs_gcc
@pytest.mark.parametrize("seed", range(8))
def test_random_folds_on_any_grid(seed):
    device = device_with_tensor_cores(
        max_group_size=[256, 1, 64, 8][seed % 4],
        subgroup_size=[1, 8, 32][seed % 3],
        shared_memory_bytes=[48 << 10, 4 << 10, 1 << 10][seed // 3],
    )
    sums = np.float64 if seed % 5 == 1 else np.float32
    check_fold(device, random_fold(seed, [sums], sums, longest=80, widest=40))


@pytest.mark.parametrize("seed", range(8, 10))
def test_random_folds_on_opencl(seed):
    check_fold(device_with(), random_fold(seed, [bf16, np.float32], longest=80, widest=40))


def test_tiles_smaller_than_the_group_on_opencl():
    products = ((8, np.float32),) * 2
    case = FoldCase(
        kept=6, folded=56, products=products, folds=("add",), window=40, has_ceilings=True, block=16
    )
    check_fold(device_with(max_group_size=256), case)


@needs_gcc
@pytest.mark.parametrize("seed", range(10, 18))
def test_random_folds_on_the_unit(seed):
    device = device_with_tensor_cores(
        max_group_size=[256, 256, 32][seed % 3],
        parallel_items=[16, 8192][seed % 2],
        shared_memory_bytes=4 << 10 if seed % 4 == 1 else 48 << 10,
    )
    case = random_fold(seed, [[bf16], [np.float16, bf16, np.float32]][seed // 2 % 2])
    assert uses_unit(check_fold(device, case)) or not case.mixes


@needs_gcc
@pytest.mark.parametrize("seed", [0, 2, 5, 9, 13])
def test_random_folds_on_the_asynchronous_unit(seed):
    executable = check_fold(device_with_warpgroups(), random_aligned_fold(seed))
    assert "call void @fiber_wgmma" in executable.program.source


@needs_gcc
def test_two_crews_that_take_turns_on_the_asynchronous_unit():
    """There are more steps than stages, a vector to copy, a second round of blocks and a second tile."""
    case = attention(bf16, 128, kept=130, folded=392, biases=("f",), window=330, has_ceilings=True)
    check_fold(device_with_warpgroups(), dataclasses.replace(case, hidden_score=-1e30))


@needs_gcc
@pytest.mark.parametrize("mask", POSITION_MASKS)
def test_steps_that_no_mask_touches(mask):
    check_position_mask(device_with_warpgroups(), mask, 300)


@needs_gcc
def test_mixes_that_overflow_the_registers_get_kernels_of_their_own():
    """They also have more operands than a kernel has arguments, and more tiles than shared memory holds."""
    products, mixes = ((128, bf16), *[(3, bf16)] * 3), ((256, bf16), (130, bf16), (1, bf16))
    case = FoldCase(kept=9, folded=20, products=products, mixes=mixes, folds=("add",), biases=("k", "f"))
    device = device_with_tensor_cores(shared_memory_bytes=8 << 10)
    kinds = kernel_kinds(check_fold(device, case))
    assert kinds.count("pairwisefold") > 1 and "pack" in kinds


@needs_gcc
def test_a_profile_names_the_unit_unless_the_precision_forbids_it(tmp_path):
    def units(case):
        options = xb.Options(profile_dir=tmp_path)
        sites = device_with_tensor_cores().compile(case.module(case.arguments()), options).program.sites
        return [site.unit.name for site in sites if site.unit]

    case = attention(bf16, head=8, kept=8, folded=8)
    assert units(case) == ["mma.m16n8k16"]
    assert units(dataclasses.replace(case, precision="HIGHEST")) == []


@needs_gcc
@pytest.mark.parametrize(
    ("dtype", "hidden_score", "has_softmax"),
    [(bf16, -1e30, True), (np.float32, -np.inf, True), (np.float16, -np.inf, False)],
)
def test_hidden_blocks_are_skipped(dtype, hidden_score, has_softmax):
    check_skipping(device_with_tensor_cores(), dtype, hidden_score, has_softmax)


@needs_gcc
def test_a_hidden_nan_spreads_if_the_ceilings_do_not_cover_the_matrices():
    case = attention(np.float32, 4, kept=3, folded=64, window=5, block=16, has_ceilings=True)
    arguments = case.arguments()
    arguments[2][0, 0] = np.nan
    check_fold(device_with_tensor_cores(), dataclasses.replace(case, covers_matrices=False), arguments)


@needs_gcc
@pytest.mark.parametrize("dtype", [bf16, np.float32])
@pytest.mark.parametrize("check", [check_non_finite, check_remade_scores])
def test_exact_properties(check, dtype):
    check(device_with_tensor_cores(), dtype)


@needs_gcc
def test_functions_of_products():
    check_functions_of_products(device_with_tensor_cores())


@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [("sm_80", bf16, "mma.sync"), ("sm_90", bf16, "wgmma"), ("sm_90", np.float32, "tf32")],
)
def test_attention_assembles_for_tensor_cores(architecture, dtype, instruction):
    case = attention(dtype, kept=100, folded=100, window=100, has_ceilings=True)
    executable = absent_gpu(architecture).compile(case.module(case.arguments()), xb.Options())
    assert all(x in executable.text("asm") for x in (instruction, "ex2.approx"))


@needs_gcc
def test_a_jax_gradient_runs_on_the_unit(monkeypatch):
    def gradients(q, k, v, cotangent):
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        return jax.vjp(attend, q, k, v)[1](cotangent)

    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal((1, 90, heads, 24)).astype(bf16) for heads in (2, 1, 1, 2)]
    monkeypatch.setattr(
        "xla_backend.backends.grid.compiler.GPU_COSTS",
        Costs(passes=PassCosts(pair_block=16, pair_storing=10_000)),
    )
    device = device_with_tensor_cores()
    executable = device.compile(module_of(gradients, *arguments), xb.Options(verify=True))
    assert kernel_kinds(executable).count("pairwisefold") == 3 and uses_unit(executable)
    wide = [x.astype(np.float32) for x in arguments]
    expected = run(module_of(gradients, *wide), *wide)
    for actual, wanted in zip(execute(device, executable, arguments), expected, strict=True):
        assert np.linalg.norm(actual.astype(np.float32) - wanted) < 2.0**-7 * np.linalg.norm(wanted)
