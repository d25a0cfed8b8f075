import ctypes

import numpy as np
import pytest

from tests.support.custom_calls import call_of
from transfer.element_type import F32
from transfer.shape import TOKEN_SHAPE
from xla_backend.hlo.ir import ArrayAttribute
from xla_backend.runtime.call_registry import bind, register_custom_call
from xla_backend.runtime.custom_calls.bound_call import BoundCall
from xla_backend.support.errors import ExecutionError, InvalidArgumentError, UnsupportedError

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture(params=["on arrays", "from native code"])
def run(request):
    def run(function, operands, results, shapes=None, **options):
        register_custom_call("python_target", function)
        call = bind(call_of("python_target", shapes or operands, results, **options), "cpu")
        return call(operands) if request.param == "on arrays" else BoundCall.__call__(call, operands)

    return run


def test_attributes_are_keywords(run):
    def function(x, *, nested, weights, word):
        return x * nested["factor"] + weights, np.int64(len(word.upper()))

    weights = ArrayAttribute(F32, X[0, 0].tobytes())
    config = (("nested", (("factor", np.float32(2)),)), ("weights", weights), ("word", b"abc"))
    result, length = run(function, [X], [X, np.int64(0)], config=config)
    np.testing.assert_array_equal(result, X * 2 + X[0, 0])
    assert length == 3


def test_layouts_are_invisible(run):
    layouts = {"operand_layouts": ((0, 2, 1),), "result_layouts": ((1, 0, 2),)}
    stored, expected = X.transpose(1, 2, 0).copy(), np.cumsum(X, 1).transpose(2, 0, 1)
    (result,) = run(lambda x: np.cumsum(x, 1), [stored], [expected], layouts=layouts)
    np.testing.assert_array_equal(result, expected)


def test_a_target_owns_its_arguments_and_sees_no_tokens(run):
    kept, x = [], X.copy()
    run(kept.append, [np.empty(0, bool), x], [TOKEN_SHAPE], shapes=[TOKEN_SHAPE, x])
    x[...] = 0
    np.testing.assert_array_equal(kept, [X])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: {}["clé"], "KeyError: 'clé'"),
        (lambda x: x[0], r"returned float32\[3, 4\] where the program expects float32\[2, 3, 4\]"),
        (lambda x: x.astype(np.int8), "returned int8"),
        (lambda x: (x, x), "returned 2 arrays, and the program expects 1"),
    ],
)
def test_failures_reach_the_caller(run, function, message):
    with pytest.raises(ExecutionError, match=f"'python_target'.*{message}"):
        run(function, [X], [X])
    np.testing.assert_array_equal(run(np.negative, [X], [X])[0], -X)


def test_a_platform_prefers_its_own_target_to_that_of_cpu():
    register_custom_call("by_platform", lambda: np.int8(1))
    register_custom_call("by_platform", lambda: np.int8(2), platform="other")
    call = call_of("by_platform", [], [np.int8(0)])
    assert [bind(call, platform)([])[0] for platform in ("cpu", "interpreter", "other")] == [1, 1, 2]


def test_an_unknown_target_is_named():
    with pytest.raises(UnsupportedError, match=r"'nobody_has_this'.*f32\[2,3,4\].*register"):
        bind(call_of("nobody_has_this", [X], [X]), "cpu")


@pytest.mark.parametrize("target", [3, {"prepare": ctypes.CDLL(None).free}, {"execute": print}])
def test_a_bad_target_is_refused(target):
    with pytest.raises(InvalidArgumentError):
        register_custom_call("bad", target)
