"""Which attentions become calls of cuDNN, and what they then give. NumPy stands in for the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from tests.support.cuda import absent_gpu, library_calls, optimized
from tests.support.cudnn_attention import (
    CAUSAL,
    HEADS_FIRST,
    ROUTED,
    UNUSUAL,
    added,
    assert_as_stored,
    by_hand,
    distances,
    normal,
    routing_all_attention,
    selected,
    spoilt,
)
from tests.support.dnn import view
from tests.support.programs import module_of
from tests.xla_backend.backends.cuda.test_without_gpu import library_calls_of
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Computation
from xla_backend.saved.codec import Codec


@pytest.fixture(autouse=True)
def eagerly():
    absent_gpu()
    with routing_all_attention():
        yield


def _attend(instruction, arrays):
    """As cuDNN does, it never reads a hidden value, and passes over NaNs in search of the peak."""
    call = instruction.attributes["library_call"]
    tensors, attention = call.operation.tensors, call.operation.attention
    flats = (x.ravel()[offset // x.itemsize :] for x, offset in zip(arrays, call.offsets, strict=True))
    q, k, v = (view(x, tensors[name]).astype(np.float32) for name, x in zip("qkv", flats, strict=True))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = attention.scale * q @ k.mT
    behind = np.asarray(distances(scores)) + (k.shape[2] - q.shape[2]) * ("right" in attention.mask)
    is_seen = (attention.mask == "none") | (behind >= 0) & (behind < (attention.window or np.inf))
    scores = np.where(is_seen, scores, -np.inf)
    peaks = np.fmax.reduce(scores, -1, keepdims=True)
    weights = np.exp(scores - peaks)
    masses = weights.sum(-1, keepdims=True)
    o = weights / masses @ np.nan_to_num(v, posinf=0)
    results = [np.empty(x.element_count, x.element_type.dtype) for x in instruction.result_shapes]
    for flat, name, value in zip(results, call.names[3:], (peaks, masses, o), strict=True):
        view(flat, tensors[name])[...] = value
    return [x.reshape(shape.dimensions) for x, shape in zip(results, instruction.result_shapes, strict=True)]


def check(function, arguments):
    module = optimized(function, *arguments)
    with np.errstate(all="ignore"):
        assert_as_stored(evaluate(module.entry, arguments, _attend), function, arguments)
    return module


@pytest.mark.parametrize("name", ROUTED)
def test_spellings(name):
    function, arguments, mask, window = ROUTED[name]
    (call,) = library_calls(check(function, arguments))
    assert (call.operation.attention.mask, call.operation.attention.window) == (mask, window)


def test_an_attention_may_read_a_view_of_another():
    attend = by_hand(CAUSAL)
    module = check(lambda q, k, v: attend(attend(q, k, v).swapaxes(0, 1), k, v), normal(*HEADS_FIRST))
    assert len(library_calls(module)) == 2
    assert all(x.opcode != "pairwise_fold" for x in module.entry.instructions)


@pytest.mark.parametrize("name", ["grouped", "one array", "narrow scores"])
def test_usual_operands_are_neither_copied_nor_folded_again(name):
    function, arguments, *_ = ROUTED[name]
    entry = optimized(function, *arguments).entry
    assert all(x.shape.byte_size <= 4 for x in entry.instructions if x.opcode == "fusion")
    (branch,) = (x for x in entry.instructions if x.opcode == "case")
    guard = Computation(entry.parameters, branch.operands[:1])
    assert evaluate(guard, arguments, _attend) == [0]


@pytest.mark.parametrize("hide", [selected(lambda x: x >= 0, -1e9), added], ids=["selected", "added"])
def test_unusual_operands_give_what_the_program_says(hide):
    function = by_hand(hide)
    module = optimized(function, *spoilt("a huge key"))
    assert library_calls(module)
    for arguments in map(spoilt, UNUSUAL):
        with np.errstate(all="ignore"):
            assert_as_stored(evaluate(module.entry, arguments, _attend), function, arguments)


def _with_its_peaks(q, k, v):
    scores = CAUSAL(q @ k.mT)
    return jax.nn.softmax(scores) @ v, scores.max(-1)


def _counting_peaks(q, k, v):
    scores = jnp.einsum("bhtd,bhsd->bhts", q, k, preferred_element_type=np.float32)
    return jax.nn.softmax(scores).astype(v.dtype) @ v, (scores == scores.max(-1, keepdims=True)).sum(
        -1, np.float32
    )


KEPT = {
    "a shifted mask": by_hand(selected(lambda x: x >= 1)),
    "a window on both sides": by_hand(selected(lambda x: abs(x) < 9)),
    "a mask with gaps": by_hand(selected(lambda x: (x >= 0) & (x % 2 == 0))),
    "a mask of blocks": by_hand(
        lambda x: jnp.where(jnp.arange(136)[:, None] // 8 >= jnp.arange(136) // 8, x, -np.inf)
    ),
    "a prefix": by_hand(lambda x: jnp.where((distances(x) >= 0) | (jnp.arange(136) < 9), x, -np.inf)),
    "a mask that hides little": by_hand(selected(lambda x: x >= 0, -5)),
    "a bias": by_hand(lambda x: x - 0.01 * abs(distances(x))),
    "a soft cap": by_hand(jnp.tanh),
    "a negative scale": by_hand(jnp.negative),
    "weights that sum to more": by_hand(weigh=lambda x: jax.nn.softmax(x) * 1.002),
    "a wide result": lambda q, k, v: jnp.matmul(
        jax.nn.softmax(q @ k.mT), v, preferred_element_type=np.float32
    ),
    "a gradient that reads the totals": lambda q, k, v: jax.vjp(by_hand(), q, k, v)[1](q),
    "the peaks of rounded scores": _with_its_peaks,
    "scores that meet their peak": _counting_peaks,
}


@pytest.mark.parametrize("name", KEPT)
def test_other_folds_stay(name):
    module = optimized(KEPT[name], *normal(*HEADS_FIRST))
    assert any(x.opcode == "pairwise_fold" for x in module.entry.walk()) and not library_calls(module)


def test_the_code_for_an_absent_gpu_can_be_saved():
    function, arguments, *_ = ROUTED["one array"]
    device = absent_gpu()
    code = device.compile(module_of(function, *arguments), xb.Options()).machine_code()
    codec, constants = Codec(device.compiler.code_records), []
    restored = codec.decode(codec.encode(code, constants), constants)
    (call,) = library_calls_of(restored)
    assert [call] == library_calls_of(code) and call.offsets == (0, 64, 128)
