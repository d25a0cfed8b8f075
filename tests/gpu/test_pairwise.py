"""Pairwise folds in our own kernels, on tensor cores and off them, against the evaluator."""

import functools

import jax
import numpy as np
import pytest

import xla_backend as xb
from tests.support import attention_variants, fold_epilogues, opencl_devices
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
from tests.support.opencl_devices import execute
from tests.support.programs import module_of, run

TYPES = [bf16, np.float16, np.float32]


@pytest.mark.parametrize("seed", range(60))
def test_random_folds(cuda, seed):
    sums = np.float64 if seed % 10 == 9 else np.float32
    check_fold(cuda, random_fold(seed, [TYPES[seed % 3], *TYPES], sums, longest=300, widest=256))


@pytest.mark.parametrize("seed", range(40))
def test_random_folds_of_aligned_halves(cuda, seed):
    check_fold(cuda, random_aligned_fold(seed, longest=300, widest=256))


@pytest.mark.parametrize("head", [64, 80, 128, 256])
def test_attention_that_fills_the_machine_gives_the_same_bits_each_time(cuda, head):
    case = attention(bf16, head, batch=(64,), kept=500, folded=520, window=300, has_ceilings=True)
    executable = check_fold(cuda, case)
    assert "mma" in executable.text("asm")
    first, second = (execute(cuda, executable, case.arguments()) for _ in range(2))
    assert all(map(np.array_equal, first, second))


@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("mix_count", [1, 2])
def test_the_shapes_of_a_gradient(cuda, head, mix_count):
    operand = ((head, bf16),)
    shape = {
        "batch": (64,),
        "kept": 512,
        "folded": 512,
        "products": operand * 2,
        "mixes": operand * mix_count,
    }
    check_fold(cuda, FoldCase(**shape, biases=("k", "f"), has_softmax=False, window=512, has_ceilings=True))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("hidden_score", [-np.inf, -1e30])
def test_hidden_blocks_are_skipped(cuda, dtype, hidden_score):
    check_skipping(cuda, dtype, hidden_score)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("check", [check_non_finite, check_remade_scores])
def test_exact_properties(cuda, check, dtype):
    check(cuda, dtype)


@pytest.mark.parametrize("dtype", [bf16, np.float16])
@pytest.mark.parametrize("depth", [40, 128])
def test_both_instructions_of_tensor_cores_give_the_same_scores(cuda, dtype, depth):
    """On Hopper, the first kernel uses `wgmma`. The second has a matrix of f32, and so uses `mma.sync`."""
    check_remade_scores(cuda, dtype, lines=250, depth=depth)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sizes", [(16387, 300, 64), (3, 40000, 64)])
def test_the_work_after_a_lone_mix(cuda, sizes, dtype):
    executable = opencl_devices.check(cuda, fold_epilogues.mixed, *fold_epilogues.operands(*sizes, dtype))
    fold_epilogues.assert_epilogue(executable.module)


def test_functions_of_products(cuda):
    check_functions_of_products(cuda)


@pytest.mark.parametrize("seed", range(24))
def test_attention_variants_are_no_worse_than_stored(cuda, seed):
    drawn = attention_variants.variant(seed)
    if drawn.needs_flax:
        pytest.importorskip("flax")
    assert not attention_variants.faults_on(cuda, drawn), drawn.description


@pytest.mark.parametrize("mask", POSITION_MASKS)
def test_steps_that_no_mask_touches(cuda, mask):
    check_position_mask(cuda, mask, 700)


def test_the_gradient_of_a_long_causal_attention_takes_linear_memory(cuda):
    """A gradient that reaches only the first queries is that of the first tokens alone."""
    length, seen = 1 << 16, 200

    def gradients(q, k, v, cotangent):
        return jax.vjp(functools.partial(jax.nn.dot_product_attention, is_causal=True), q, k, v)[1](cotangent)

    generator = np.random.default_rng(0)
    short = [generator.standard_normal((1, 256, 16, 64)).astype(bf16) for _ in range(4)]
    arguments = [np.tile(x, (1, length // 256, 1, 1)) for x in short]
    arguments[3][:, seen:] = 0
    executable = cuda.compile(module_of(gradients, *arguments), xb.Options())
    assert executable.workspace_bytes + 7 * arguments[0].nbytes < 2 << 30
    wide = [x[:, :seen].astype(np.float32) for x in short]
    expected = run(module_of(gradients, *wide), *wide)
    for actual, wanted in zip(execute(cuda, executable, arguments), expected, strict=True):
        assert np.linalg.norm(actual[:, :seen].astype(np.float32) - wanted) < 2.0**-7 * np.linalg.norm(wanted)
        assert not actual[:, seen:].astype(np.float32).any()
