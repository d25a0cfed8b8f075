"""Random convolutions and their gradients, through every pass and every algorithm, against the evaluator."""

import dataclasses
import random

import jax
import numpy as np
import pytest
from jax import lax

from codegen.ir import F32
from codegen.simd.convolution.algorithms import rank_algorithms
from codegen.simd.products.unit_choice import multiply_add
from tests.support.aot.machines import MACHINES
from tests.support.cpu import HOST, TARGETS, check, execute, optimize, whole_numbers
from tests.support.programs import module_of, run
from xla_backend.aot.build import build
from xla_backend.aot.functions import AotFunction
from xla_backend.backends.native.algorithm_picker import AlgorithmPicker
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.backends.native.program import emit_program
from xla_backend.frontend.programs import read_program
from xla_backend.hlo import convolution_calls as calls
from xla_backend.lowering.convolution import geometry_of
from xla_backend.passes.pipeline import Pipeline


@dataclasses.dataclass(frozen=True)
class Forced(AlgorithmPicker):
    """Takes one algorithm wherever it applies."""

    algorithm: str = ""

    def rewrite(self, instruction):
        is_open = (
            instruction.opcode == "convolution_call" and not instruction.attributes.convolution.algorithm
        )
        use = multiply_add(F32, self.target)
        if is_open and self.algorithm in rank_algorithms(
            geometry_of(instruction), F32, use, True, self.target
        ):
            return calls.changed(instruction, algorithm=self.algorithm)
        return super().rewrite(instruction)


def forced(module, algorithm, target):
    passes = cpu_passes(target, picker=Forced(target, algorithm=algorithm))
    optimized = Pipeline(passes, verify=True).run(module)
    assert algorithm in [
        x.attributes.convolution.algorithm for x in optimized.entry.walk() if x.opcode == "convolution_call"
    ]
    return optimized


def with_gradients(convolve):
    def all_three(x, w, dy):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(dy)

    return all_three


def random_case(algorithm, seed):
    """A convolution with both gradients, and its arguments."""
    dice = random.Random(f"{algorithm} {seed}")
    rank = 2 if algorithm == "winograd" else dice.choice([1, 2, 2, 3])
    groups, channels, features = (
        dice.choice([1, 1, 2]),
        dice.choice([1, 3, 9, 20]),
        dice.choice([1, 5, 16, 70]),
    )
    taps, strides, dilations = (
        [dice.choice(choices) for _ in range(rank)] for choices in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 2])
    )
    if rank == 3:
        strides[:2] = 1, 1
    if algorithm == "winograd":
        taps, strides, dilations = [3, 3], [1, 1], [1, 1]
    if algorithm == "depthwise":
        groups, channels, features = dice.choice([1, 3, 19]), 1, dice.choice([1, 1, 2])
    padding = [(dice.randint(-1, 3), dice.randint(-1, 3)) for _ in range(rank)]
    sizes = [(t - 1) * d + 3 + dice.randrange(90 // rank**3) for t, d in zip(taps, dilations, strict=True)]
    places = "DHW"[:rank]
    layouts = [
        dice.choice([f"{first}{second}{places}", f"{first}{places}{second}", f"{places}{second}{first}"])
        for first, second in ("NC", "OI", "NC")
    ]
    size = dict(zip(places, sizes, strict=True), N=dice.choice([1, 2]), C=groups * channels)
    filter_size = dict(zip(places, taps, strict=True), O=groups * features, I=channels)

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, None, dilations, tuple(layouts), groups)

    x, w = whole_numbers(*map(size.get, layouts[0])), whole_numbers(*map(filter_size.get, layouts[1]))
    return with_gradients(convolve), (x, w, whole_numbers(*jax.eval_shape(convolve, x, w).shape, seed=1))


def check_case(algorithm, seed):
    function, arguments = random_case(algorithm, seed)
    target = list(TARGETS.values())[seed % len(TARGETS)]
    module = module_of(function, *arguments)
    optimized = forced(module, algorithm, target)
    results = execute(optimized, arguments, target), run(optimized, *arguments), run(module, *arguments)
    for compiled, evaluated, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(evaluated, expected)
        error = 2e-5 * np.abs(expected).max() if algorithm == "winograd" else 0
        np.testing.assert_allclose(compiled, expected, rtol=0, atol=error)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct", "depthwise", "winograd"])
def test_random_convolutions(algorithm, seed):
    check_case(algorithm, seed)


def same(x, w, stride=1, groups=1):
    return lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups
    )


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct", "depthwise", "winograd"])
def test_thread_count_changes_no_bit(algorithm):
    groups = 48 if algorithm == "depthwise" else 1
    shapes = (4, 30, 30, 48), (3, 3, 48 // groups, 48), (4, 30, 30, 48)
    arguments = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    module = module_of(with_gradients(lambda x, w: same(x, w, groups=groups)), *arguments)
    targets = [dataclasses.replace(HOST, thread_count=count) for count in (1, 5)]
    one, five = (execute(forced(module, algorithm, target), arguments, target) for target in targets)
    for first, second, expected in zip(one, five, run(module, *arguments), strict=True):
        np.testing.assert_array_equal(first, second)
        error = 2e-5 if algorithm == "winograd" else 2e-6
        np.testing.assert_allclose(first, expected, rtol=0, atol=error * np.abs(expected).max())


def test_by_default_whole_numbers_are_exact_and_infinities_stay():
    x, w = whole_numbers(2, 24, 24, 64), np.abs(whole_numbers(3, 3, 64, 64)) + 1
    x[0, 5, 5, 0], x[1, 9, 9, 3] = np.inf, np.nan
    check(same, x, w)


def test_a_strided_gradient_spreads_an_infinity_only_within_its_window():
    x, w, dy = whole_numbers(1, 9, 9, 16), np.ones((3, 3, 16, 8), np.float32), whole_numbers(1, 5, 5, 8)
    dy[0, 2, 2, 0] = np.inf
    check(lambda x, w, dy: jax.vjp(lambda x: same(x, w, 2), x)[1](dy), x, w, dy)


@pytest.mark.parametrize(("taps", "stride"), [(1, 2), (8, 8), (4, 2), (2, 5)])
def test_transposed_convolutions(taps, stride):
    x, w = whole_numbers(1, 5, 4, 6), whole_numbers(taps, taps, 6, 9)
    check(lambda x, w: lax.conv_transpose(x, w, (stride, stride), "SAME"), x, w)


@pytest.mark.parametrize(("channels", "features", "size"), [(400, 130, 5), (3, 20, 70), (40, 3, 9)])
@pytest.mark.parametrize("target", ["host", "small caches"])
def test_several_blocks_of_terms_rows_and_columns(channels, features, size, target):
    x, w = whole_numbers(2, size, size, channels), whole_numbers(3, 3, channels, features)
    check(with_gradients(same), x, w, whole_numbers(2, size, size, features), target=TARGETS[target])


def test_a_huge_dilation_takes_no_huge_workspace():
    def dilated(x, w):
        return lax.conv_general_dilated(
            x, w, (1, 1), "SAME", None, (50_000, 50_000), ("NHWC", "HWIO", "NHWC")
        )

    x, w = whole_numbers(1, 4, 4, 16), whole_numbers(3, 3, 16, 16)
    module = optimize(module_of(dilated, x, w))
    assert emit_program(module, HOST).workspace_bytes(2) < 1 << 20
    np.testing.assert_array_equal(execute(module, [x, w])[0], x @ w[1, 1])


@pytest.mark.parametrize("machine", ["aarch64", "cortex-m4", "s390x"])
def test_ahead_of_time(machine, tmp_path):
    def layers(x, w, depthwise):
        return same(jax.nn.relu(same(x, w, 2)), depthwise, groups=20).sum((1, 2)) @ whole_numbers(20)

    x, w, depthwise = whole_numbers(1, 7, 6, 5), whole_numbers(3, 3, 5, 20), whole_numbers(3, 3, 1, 20)
    gradients = jax.grad(lambda x, w: layers(x, w, depthwise).sum(), (0, 1))
    function = AotFunction.of_program("gradients", read_program(gradients, [x, w], "cpu"))
    built = build([function], MACHINES[machine].options)
    (results,) = MACHINES[machine].run(built, [(function, [x, w])], tmp_path)
    for actual, expected in zip(results, run(function.module, x, w), strict=True):
        np.testing.assert_array_equal(actual, expected)
