import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.targets.host import host_target
from codegen.targets.target import Target
from tests.support.cpu import execute, optimize
from tests.support.expansion import lowered
from tests.support.lanewise import assert_same_bits
from tests.support.programs import run
from xla_backend.hlo.verifier import verify
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.tiny_operand_marking import TinyOperandMarking


def _weights(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


def _through_loops(x):
    _, saved = lax.scan(lambda _, row: (None, _weights(row)), None, x)
    return lax.scan(lambda total, row: (total * row, None), x[0], saved)[0]


MARKS = {
    "softmax": (jax.nn.softmax, [("divide", (0,))]),
    "chain": (lambda x: x * -_weights(x).T.T / 3, [("multiply", (1,)), ("divide", (0,))]),
    "square": (lambda x: (w := _weights(x)) * w, [("multiply", (0, 1))]),
    "both_terms": (lambda x: ((w := _weights(x)) - w[::-1]) * x, [("multiply", (0,))]),
    "barrier": (lambda x: jnp.multiply(*lax.optimization_barrier((x, _weights(x)))), [("multiply", (1,))]),
    "loops": (_through_loops, [("multiply", (1,))]),
    "branch": (lambda x: lax.cond(x[0, 0] > 0, jnp.multiply, jnp.add, x, _weights(x)), [("multiply", (1,))]),
    "plain_exponential": (lambda x: x * jnp.exp(x), []),
    "one_term": (lambda x: x * (_weights(x) + 1), []),
    "divisor": (lambda x: x / _weights(x), []),
    "sum": (lambda x: _weights(x).sum() * x, []),
    "decay_in_a_loop": (
        lambda x: lax.scan(lambda y, row: (0.9 * y + row, None), x[0], x)[0],
        [("multiply", (1,))],
    ),
    "small_decay": (lambda x: 0.9 * x + 1, []),
    "half": (lambda x: jax.nn.softmax(x.astype(np.float16)), []),
}


@pytest.mark.parametrize("name", MARKS)
def test_what_is_marked(name):
    function, expected = MARKS[name]
    module = CallInliner().run(lowered(function, np.ones((4, 6), np.float32)))
    marked = TinyOperandMarking().run(module)
    verify(marked)
    marks = [(x.opcode, x.attributes.tiny_operands) for x in marked.entry.walk()]
    assert [mark for mark in marks if mark[1]] == expected
    assert (marked is module) == (not expected)


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="only x86-64 has marks")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(9, 203), (70, 3)])
def test_a_sharp_softmax_and_its_gradient_keep_their_bits(shape, dtype, monkeypatch):
    def function(x, cotangent):
        y, pull_back = jax.vjp(jax.nn.softmax, x)
        return y, *pull_back(cotangent)

    random = np.random.default_rng(0)
    x, cotangent = random.uniform(-110, 0, shape), random.standard_normal(shape)
    x[:, 0] = 0
    x[1, 1], x[2, 2] = np.nan, -np.inf
    arguments = x.astype(dtype), cotangent.astype(dtype)
    results = []
    for is_slow in (False, True):
        monkeypatch.setattr(Target, "has_slow_subnormals", is_slow)
        compiled = xb.compile(function, *arguments)
        assert ("tiny_operands" in compiled.text()) == is_slow
        results.append(compiled(*arguments))
    for plain, marked in zip(*results, strict=True):
        assert ((plain != 0) & (abs(plain.astype(np.float32)) < 2.0**-126)).any()
        assert_same_bits(marked, plain)


def _adam(m, v, g, beta=0.9):
    m, v = beta * m + (1 - beta) * g, 0.999 * v + 0.001 * g * g
    return m / (jnp.sqrt(v) + 1e-8), m, v


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_adam, ["divide", "multiply", "multiply", "sqrt"]),
        (lambda m, v, g: _adam(m, v, g, beta=g[0]), ["divide", "multiply", "multiply", "sqrt"]),
        (lambda m, v, g: (0.5 * m + g, 1.5 * v + g), []),
        (lambda m, v, g: g[0] * m + v, []),
    ],
)
def test_decaying_state_is_marked(function, expected):
    module = CallInliner().run(lowered(function, *[np.ones(2048, np.float32)] * 3))
    marked = TinyOperandMarking().run(module)
    assert sorted(x.opcode for x in marked.entry.walk() if x.attributes.tiny_operands) == expected


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="only x86-64 has marks")
def test_decayed_state_keeps_its_bits(monkeypatch):
    monkeypatch.setattr(Target, "has_slow_subnormals", True)
    random = np.random.default_rng(0)
    m, v, g = (2 ** random.uniform(-150, -80, (3, 2051))).astype(np.float32)
    g[::2] = 0
    module = TinyOperandMarking().run(lowered(_adam, m, v, g))
    optimized = optimize(module)
    assert any(x.attributes.tiny_operands for x in optimized.entry.walk())
    for actual, expected in zip(execute(optimized, [m, v, g]), run(module, m, v, g), strict=True):
        assert_same_bits(actual, expected)
