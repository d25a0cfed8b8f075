"""cuDNN's fused attention: through the DNN library, in compiled programs, and when JAX asks for it."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xla_backend as xb
from stream_executor import dnn
from tests.gpu.test_runtime import STRICT, run_jax
from tests.support.cudnn_attention import (
    ROUTED,
    UNUSUAL,
    added,
    assert_as_stored,
    bf16,
    by_hand,
    routing_all_attention,
    selected,
    spoilt,
)
from tests.support.dnn_attention import AttentionCase
from tests.support.opencl_devices import execute
from tests.support.programs import module_of

USUAL = AttentionCase(dtype=bf16, batch=2, key_heads=2, queries=300, keys=300, depth=64, width=64)
CASES = {
    "plain": {},
    "causal groups": {"dtype": np.float16, "members": 3, "depth": 128, "width": 128, "mask": "causal"},
    "window": {"mask": "causal", "window": 70, "depth": 40, "width": 24},
    "bottom right": {"mask": "causal_bottom_right", "window": 200, "queries": 77},
    "bias": {"keys": 256, "mask": "causal", "bias": (False, True, True, True)},
}


class EngineHandle(dnn.Handle):
    """Runs the first algorithm, which must be cuDNN's."""

    def run(self, operation, **memories):
        engine, fallback = self.rank_algorithms(operation)
        assert engine.algorithm.startswith("cudnn:") and fallback.is_deterministic
        assert engine.is_deterministic == (operation.kind == "attention_forward")
        super().run(operation, algorithm=engine.algorithm, **memories)


@pytest.mark.parametrize("name", CASES)
def test_engines_in_both_directions(cuda, name):
    dataclasses.replace(USUAL, **CASES[name]).check(EngineHandle(cuda.stream))


@pytest.mark.parametrize("names", [(), ("peaks",), ("peaks", "masses")])
def test_engines_without_statistics(cuda, names):
    USUAL.check_forward(EngineHandle(cuda.stream), names)


@pytest.mark.parametrize("fields", [{"dtype": np.float32}, {"depth": 20}, {"kv_lengths": (0, 99)}])
def test_the_rest_has_only_the_fallback(cuda, fields):
    for operation in dataclasses.replace(USUAL, **fields).operations():
        assert [x.algorithm for x in dnn.Handle(cuda.stream).rank_algorithms(operation)] == ["implicit_gemm"]


@pytest.mark.parametrize("direction", [0, 1])
@pytest.mark.parametrize("window", [70, 71])
def test_a_trial_finds_a_window_that_is_off_by_one(cuda, direction, window):
    from stream_executor.cuda.dnn.own_kernels import OwnRunner
    from stream_executor.cuda.dnn.trial import EngineTrial

    case = dataclasses.replace(USUAL, mask="causal", is_strided=True, depth=16, width=16)
    tried, actual = (dataclasses.replace(case, window=x).operations()[direction] for x in (70, window))
    with cuda.executor.context:
        runner = OwnRunner(cuda.executor.context, actual, 1, 0)
        assert EngineTrial(cuda.executor, tried).passes(runner) == (window == 70)


def compiled(cuda, function, arguments):
    with routing_all_attention():
        executable = cuda.compile(module_of(function, *arguments), xb.Options(verify=True))
    (algorithm,) = executable.code.algorithms.values()
    return executable, algorithm


@pytest.mark.parametrize("name", ROUTED)
def test_programs(cuda, name):
    function, arguments, *_ = ROUTED[name]
    executable, algorithm = compiled(cuda, function, arguments)
    assert algorithm.startswith("cudnn:")
    first, second = (execute(cuda, executable, arguments) for _ in range(2))
    assert_as_stored(first, function, arguments)
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@pytest.mark.parametrize("hide", [selected(lambda x: x >= 0, -1e9), added], ids=["selected", "added"])
def test_unusual_operands_give_what_the_program_says(cuda, hide):
    function = by_hand(hide)
    executable, _ = compiled(cuda, function, spoilt("a huge key"))
    for arguments in map(spoilt, UNUSUAL):
        assert_as_stored(execute(cuda, executable, arguments), function, arguments)


def test_the_fallback_serves_if_cudnn_refuses(cuda, monkeypatch):
    from stream_executor.cuda.dnn.engines import Engines

    monkeypatch.setattr(Engines, "ranked_names", lambda _: iter(()))
    function, arguments, *_ = ROUTED["one array"]
    executable, algorithm = compiled(cuda, function, arguments)
    assert algorithm == "implicit_gemm"
    assert_as_stored(execute(cuda, executable, arguments), function, arguments)


def test_a_saved_program_keeps_its_engine(tmp_path):
    function, arguments, *_ = ROUTED["one array"]
    with routing_all_attention():
        program = xb.compile(function, *arguments, platform="cuda")
    program.save(tmp_path / "program.xbx")
    loaded = xb.load(tmp_path / "program.xbx", options=STRICT)
    assert loaded._executable.code.algorithms == program._executable.code.algorithms != {}
    assert_array_equal(loaded(*arguments), program(*arguments))


@pytest.mark.parametrize("platforms", ["xb_cuda", "xb_cuda,cuda"])
def test_jax_may_ask_for_cudnn(platforms):
    if platforms != "xb_cuda":
        pytest.importorskip("jax_cuda13_plugin")
    script = """
        from tests.jax_features.test_cudnn_attention import assert_close, attend, normal, on
        from tests.jax_features.test_cudnn_attention import reference, with_gradients

        arguments = [normal(2, 256, heads, 64, seed=seed) for seed, heads in enumerate((4, 2, 2))]
        causal = lambda function: with_gradients(lambda *x: function(*x, is_causal=True))
        assert_close(*(on("xb_cuda", causal(function), *arguments) for function in (attend, reference)))
    """
    run_jax(script, JAX_PLATFORMS=platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false")
