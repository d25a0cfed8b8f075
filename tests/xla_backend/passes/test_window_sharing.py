import math

import numpy as np
import pytest

from codegen.targets.costs import CPU_COSTS
from tests.support.cpu import execute, optimize
from tests.support.expansion import traced
from transfer.element_type import F32, S32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.verifier import verify
from xla_backend.passes.window_sharing import WindowSharing

SCALARS = [Shape(S32)] * 2
BODIES = {
    "sum": (ops.combiner("add", S32), 0),
    "sum from three": (ops.combiner("add", S32), 3),
    "maximum": (ops.combiner("maximum", S32), 40),
    "xor": (ops.combiner("xor", S32), 5),
    "last but zeros": (ops.trace(lambda a, b: ops.select(ops.compare(b, "EQ", 0), a, b), SCALARS), 0),
}


def windows(x, body, initial, sizes, strides=None, padding=None, base_dilations=None, dilations=None):
    ones = [1] * x.ndim
    options = {
        "window_dimensions": sizes,
        "window_strides": strides or ones,
        "padding": padding or [(0, 0)] * x.ndim,
        "base_dilations": base_dilations or ones,
        "window_dilations": dilations or ones,
    }
    return traced(
        lambda x: ops.unpack(
            ops.reduce_window([x], [ops.constant(initial, x.element_type)], body, **options)
        ),
        x,
    )


def shared(module):
    module = WindowSharing(CPU_COSTS.passes).run(module)
    verify(module)
    return module


def work(module):
    stages = [x for x in module.entry.instructions if x.opcode == "reduce_window"]
    return sum(math.prod((*x.result_dimensions, *x.attributes.window_dimensions)) for x in stages)


def random_case(seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))
    shape = random.integers(*[(300, 700), (40, 70), (16, 24)][rank - 1], rank)
    sizes = random.integers(1, shape // 2).tolist()
    strides, base_dilations, dilations = (
        random.choice(x, rank).tolist() for x in ([1, 1, 2, 3, 7], *[[1, 1, 1, 2]] * 2)
    )
    padding = [tuple(pair) for pair in random.integers(-1, 9, (rank, 2)).tolist()]
    x = (random.integers(-50, 50, shape) * (random.random(shape) < 0.1)).astype(np.int32)
    body = list(BODIES.values())[seed % len(BODIES)]
    return windows(x, *body, sizes, strides, padding, base_dilations, dilations), x


def test_random_windows_keep_their_values():
    changed = 0
    for seed in range(60):
        module, x = random_case(seed)
        staged = shared(module)
        changed += staged is not module
        np.testing.assert_array_equal(
            evaluate(staged.entry, [x])[0], evaluate(module.entry, [x])[0], f"{seed}"
        )
    assert changed > 30


@pytest.mark.parametrize("seed", [1, 4, 5])
def test_the_stages_compile(seed):
    module, x = random_case(seed)
    np.testing.assert_array_equal(execute(optimize(shared(module)), [x])[0], evaluate(module.entry, [x])[0])


@pytest.mark.parametrize("stride", [1, 2, 7, 100])
@pytest.mark.parametrize("size", [26, 101, 1000, 4099, 50_000])
def test_the_work_grows_as_the_logarithm_of_the_window(size, stride):
    x = np.zeros(200_000, np.int32)
    assert work(shared(windows(x, *BODIES["sum"], [size], [stride]))) < 5 * math.log2(size) * x.size


@pytest.mark.parametrize(
    ("body", "initial", "sizes", "strides"),
    [
        (*BODIES["sum"], [5, 5], [1, 1]),
        (*BODIES["sum"], [10, 10], [10, 10]),
        (*BODIES["sum"], [100, 100], [1, 1]),
        (BODIES["last but zeros"][0], 5, [1, 50], [1, 1]),
        (ops.combiner("subtract", S32), 0, [1, 50], [1, 1]),
    ],
    ids=["short", "apart", "only one", "no identity", "not associative"],
)
def test_other_windows_stay(body, initial, sizes, strides):
    module = windows(np.zeros((100, 100), np.int32), body, initial, sizes, strides)
    assert shared(module) is module


def test_a_large_value_leaves_no_trace_once_the_window_has_passed():
    x = np.ones(3000, np.float32)
    x[[10, 1500]] = 1e30, np.inf
    (sums,) = execute(optimize(shared(windows(x, ops.combiner("add", F32), 0, [301]))), [x])
    assert (sums[11:1200] == 301).all() and (sums[1501:] == 301).all()
