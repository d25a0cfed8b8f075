"""Kernels, library calls and graphs, against the evaluator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import xla_backend as xb
from tests.support import long_folds
from tests.support.cuda import library_calls
from tests.support.grid_cases import CASES, crowded_scatter, random_case, random_scatters
from tests.support.library_cases import (
    CONVOLUTIONS,
    INTEGER_PRODUCTS,
    NHWC,
    PRODUCTS,
    integer_product,
    operands,
    random_product,
)
from tests.support.opencl_devices import check, execute, whole_numbers
from tests.support.programs import module_of
from transfer import Literal, Shape
from transfer.element_type import F32
from xla_backend.hlo import collective_calls, ops
from xla_backend.hlo.ir import Module
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs.long_folds import generate_long_fold

LARGE = whole_numbers(300, 400)
"""Too large for a loop inside one kernel."""


@pytest.fixture(autouse=True)
def no_program_gives_up_its_graph(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "without a CUDA graph" in record.message]


@pytest.mark.parametrize("name", CASES)
def test_schedules(cuda, name):
    check(cuda, CASES[name][0], *CASES[name][1])


@pytest.mark.parametrize("seed", range(48))
def test_random_sizes(cuda, seed):
    function, arguments, _ = random_case(seed, most_elements=200_000)
    check(cuda, function, *arguments)


@pytest.mark.parametrize("seed", range(28))
def test_scatters_that_share_a_sort(cuda, seed):
    with jax.enable_x64():
        check(cuda, *random_scatters(seed))


@pytest.mark.parametrize("seed", range(48))
def test_scatters_with_crowded_targets(cuda, seed):
    with jax.enable_x64():
        check(cuda, *crowded_scatter(seed, counts=[900, 5000, 70_001]))


def test_a_long_sum_of_updates_repeats_its_bits_and_does_not_drift():
    rng = np.random.default_rng(0)
    values, ids = rng.random(5_000_000, np.float32), (rng.zipf(1.5, 5_000_000) % 9999).astype(np.int32)
    add_up = xb.compile(lambda x, ids: jax.ops.segment_sum(x, ids, 9999), values, ids, platform="cuda")
    sums = add_up(values, ids)
    np.testing.assert_allclose(sums, np.bincount(ids, values, 9999), rtol=2e-6)
    for _ in range(3):
        np.testing.assert_array_equal(add_up(values, ids), sums)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, np.float64])
@pytest.mark.parametrize("name", [*PRODUCTS, *CONVOLUTIONS])
def test_library_calls(cuda, name, dtype):
    function, shapes, *_ = (PRODUCTS | CONVOLUTIONS)[name]
    with jax.enable_x64(dtype is np.float64):
        executable = check(cuda, function, *operands(shapes, dtype))
    assert all(name.startswith("cudnn:") for name in executable.code.algorithms.values())


@pytest.mark.parametrize("name", INTEGER_PRODUCTS)
def test_integer_products(cuda, name):
    function, arguments = integer_product(name)
    assert library_calls(check(cuda, function, *arguments).module)


@pytest.mark.parametrize("seed", range(100))
def test_random_products(cuda, seed):
    function, arguments = random_product(seed)
    check(cuda, function, *arguments)


def test_more_matrices_than_a_grid_has_layers():
    x, y = operands([(70_000, 16, 16)] * 2)
    assert np.array_equal(xb.compile(jnp.matmul, x, y, platform="cuda")(x, y), x @ y)


@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.relu])
def test_activations_after_a_product_keep_nan(activation):
    x, y, bias = operands(PRODUCTS["bias"][1])
    x[0, 0, 0] = np.nan

    def layer(x, y, bias):
        return activation(x @ y + bias)

    actual = xb.compile(layer, x, y, bias, platform="cuda")(x, y, bias)
    assert_allclose(actual, layer(x, y, bias), atol=1e-4)


@pytest.mark.parametrize("is_convolution", [False, True])
def test_highest_precision_keeps_all_bits(is_convolution):
    def product(x, w):
        if is_convolution:
            return lax.conv_general_dilated(
                x, w[None, None], (1, 1), "SAME", None, None, NHWC, precision="highest"
            )
        return jnp.matmul(x, w, precision="highest")

    x, w = np.full((2, 16, 16, 64), 1 + 2**-20, np.float32), np.eye(64, dtype=np.float32)
    assert_array_equal(xb.compile(product, x, w, platform="cuda")(x, w), x)


def _step(x):
    """It cannot work in place."""
    return jnp.roll(x, 1, 0) - x[::-1].max(1, keepdims=True) % 3


@pytest.mark.parametrize("trips", [0, 1, 4, 7, 200, 333])
def test_counted_loops(cuda, trips):
    check(cuda, lambda x: lax.fori_loop(0, trips, lambda i, x: _step(x) + i % 2, x), LARGE)


@pytest.mark.parametrize("trips", [0, 1, 6])
def test_nested_open_loops_branches_and_library_calls(cuda, trips):
    def body(i, x):
        branches = [
            _step,
            lambda x: x,
            lambda x: lax.fori_loop(0, 131, lambda _, x: _step(x), x),
            lambda x: jnp.sign(jnp.sign(x) @ jnp.sign(x.T)[:, :1].repeat(400, 1)),
            lambda x: jnp.sign(lax.conv(x[None, None], jnp.ones((1, 1, 3, 3)), (1, 1), "SAME")[0, 0]),
        ]
        return lax.switch(i, branches, x)

    check(cuda, lambda x, n: lax.fori_loop(0, n, body, x), LARGE, np.int32(trips))


def test_a_graph_follows_new_addresses_while_replays_are_pending(cuda):
    """There are more sets of them than graphs are kept, so that some are updated."""

    def program(x, n):
        return lax.fori_loop(0, n, lambda _, x: _step(x), jnp.sign(jnp.sign(x @ x.T) @ x))

    executable = check(cuda, program, LARGE, np.int32(3))
    arguments = [[np.roll(LARGE, n), np.int32(n % 4)] for n in range(40)]
    held = [[cuda.put(Literal.of(x)) for x in pair] for pair in arguments]
    results = [cuda.run(executable, pair)[0][0] for pair in held]
    for pair, result in zip(arguments, results, strict=True):
        assert_array_equal(cuda.read(result).value, program(*pair))


@pytest.mark.parametrize("trips", [0, 3])
def test_loops_between_calls_of_the_host_stay_on_the_gpu(cuda, trips, monkeypatch):
    def program(x, n, on_host):
        def round(_, x):
            x = lax.fori_loop(0, n, lambda _, x: _step(x), on_host(x))
            return lax.fori_loop(0, 5, lambda _, x: jnp.sign(jnp.sign(_step(x) @ x.T) @ x), x)

        return lax.fori_loop(0, 3, round, x)

    def negate(x):
        return jax.ffi.ffi_call("negate_on_host", x)(x)

    xb.register_custom_call("negate_on_host", np.negative, platform="cuda")
    monkeypatch.delattr("xla_backend.backends.grid.executable._StepRunner._scalar")
    arguments = LARGE, np.int32(trips)
    executable = cuda.compile(module_of(lambda *x: program(*x, negate), *arguments), xb.Options())
    assert_array_equal(execute(cuda, executable, arguments)[0], program(*arguments, jnp.negative))


def test_linear_algebra_and_sorts_stay_on_the_gpu(cuda):
    def program(x):
        square = x @ x.T + 40 * jnp.eye(40)
        factor = jnp.linalg.cholesky(square)
        solved = lax.linalg.triangular_solve(factor, x, left_side=True, lower=True)
        return solved, lax.linalg.lu(square)[0], abs(jnp.linalg.qr(square)[1]), jnp.fft.fft(x), jnp.sort(x)

    x = whole_numbers(40, 24)
    with jax.default_matmul_precision("highest"):
        executable = cuda.compile(module_of(program, x), xb.Options())
    calls = [x for x in executable.module.entry.walk() if x.opcode in ("custom_call", "native_call")]
    assert len(calls) == len(library_calls(executable.module))
    for actual, expected in zip(execute(cuda, executable, [x]), program(x), strict=True):
        assert_allclose(actual, expected, atol=2e-3)


def test_nccl_with_one_rank(cuda):
    def program(x):
        x = ops.elementwise("add", x, 1)
        kinds = (
            getattr(collective_calls, x) for x in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
        )
        moved = [collective_calls.permute(x, pairs, device_count=1) for pairs in ([(0, 0)], [])]
        return [ops.elementwise("negate", y) for y in (*(kind(x, [[0]]) for kind in kinds), *moved)]

    x = whole_numbers(1, 5000)
    module = Module(name="collectives", entry=ops.trace(program, [Shape(F32, x.shape)]))
    *copies, unsent = execute(cuda, cuda.compile(module, xb.Options()), [x])
    for copy in copies:
        assert_array_equal(copy.ravel(), -x.ravel() - 1)
    assert not unsent.any()
    assert "libnccl" in open("/proc/self/maps").read()  # noqa: SIM115


def test_timing_keeps_a_narrow_fused_convolution_on_cudnn(cuda):
    def layer(x, w, bias):
        return jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC) + bias)

    arguments = operands([(16, 32, 32, 64), (3, 3, 64, 51), (51,)], jnp.bfloat16)
    executable = cuda.compile(module_of(layer, *arguments), xb.Options(time_convolutions=True))
    (algorithm,) = executable.code.algorithms.values()
    assert algorithm.startswith("cudnn:")
    assert_array_equal(execute(cuda, executable, arguments)[0], layer(*arguments))


def test_engines_picked_by_timing(cuda):
    function, shapes, count = CONVOLUTIONS["strided with uneven padding"]
    arguments, module = operands(shapes), module_of(function, *operands(shapes))
    executable = cuda.compile(module, xb.Options(time_convolutions=True))
    assert len(executable.code.algorithms) == count
    for actual, expected in zip(execute(cuda, executable, arguments), function(*arguments), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", long_folds.CASES)
def test_a_long_fold_is_near_its_exact_result(name):
    function, x, exact = long_folds.CASES[name]
    long_folds.assert_near(xb.compile(function, x, platform="cuda")(x), exact)


@pytest.mark.parametrize("seed", range(40))
def test_random_long_folds(seed):
    assert Checker("cuda").check(generate_long_fold(seed)) is None


def test_rng_draws_anew_in_each_trip_and_call():
    draws = xb.compile(
        lambda: lax.map(lambda _: lax.rng_uniform(0.0, 1.0, ()), jnp.arange(6)), platform="cuda"
    )
    assert len({*draws(), *draws()}) == 12
