"""Cases of the DNN library's attention, and what NumPy makes of them in f64."""

import dataclasses
import math
import random

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from stream_executor import dnn
from tests.support.dnn import run_all

bf16 = ml_dtypes.bfloat16
_GRADIENTS = ("dq", "dk", "dv")


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    dtype: type = np.float32
    batch: int = 1
    key_heads: int = 1
    members: int = 1
    queries: int = 70
    keys: int = 70
    depth: int = 8
    width: int = 8
    mask: str = "none"
    window: int | None = None
    q_lengths: tuple | None = None
    kv_lengths: tuple | None = None
    bias: tuple | None = None
    """For each of its dimensions, whether it is whole."""
    is_strided: bool = False
    seed: int = 0

    @property
    def scale(self):
        return 1.25 / math.sqrt(self.depth)

    def _lengths(self):
        pairs = (self.q_lengths, self.queries), (self.kv_lengths, self.keys)
        return [np.clip(x or [full] * self.batch, 0, full).reshape(-1, 1, 1, 1) for x, full in pairs]

    def inputs(self):
        """Padding holds NaNs. A bias hides a few keys, and all keys from one query."""
        generator = np.random.default_rng(self.seed)
        heads = self.key_heads * self.members
        q_lengths, kv_lengths = self._lengths()

        def draw(heads, length, size, lengths):
            values = generator.standard_normal((self.batch, heads, length, size))
            return np.where(np.arange(length)[:, None] < lengths, values, np.nan).astype(self.dtype)

        arrays = {
            "q": draw(heads, self.queries, self.depth, q_lengths),
            "k": draw(self.key_heads, self.keys, self.depth, kv_lengths),
            "v": draw(self.key_heads, self.keys, self.width, kv_lengths),
            "do": draw(heads, self.queries, self.width, q_lengths),
        }
        if self.bias:
            shape = np.where(self.bias, (self.batch, heads, self.queries, self.keys), 1)
            bias = generator.standard_normal(shape)
            bias[..., 2::7] = bias[..., 3:4, :] = -np.inf
            arrays["bias"] = bias.astype([self.dtype, self._wide][self.seed % 2])
        for name in ("q_lengths", "kv_lengths"):
            if lengths := getattr(self, name):
                arrays[name] = np.array(lengths, np.int32).reshape(-1, 1, 1, 1)
        return arrays

    @property
    def _wide(self):
        return np.float64 if self.dtype is np.float64 else np.float32

    def _seen(self):
        q_lengths, kv_lengths = self._lengths()
        query, key = np.ogrid[: self.queries, : self.keys]
        seen = (query < q_lengths) & (key < kv_lengths)
        last = query + (kv_lengths - q_lengths if self.mask == "causal_bottom_right" else 0)
        if self.mask != "none":
            seen &= key <= last
        return seen & (key > last - self.window) if self.window else seen

    def expected(self, inputs):
        q, k, v, do = (np.nan_to_num(inputs[name].astype(np.float64)) for name in ("q", "k", "v", "do"))
        k, v = (np.repeat(x, self.members, 1) for x in (k, v))
        scores = self.scale * (q @ k.mT) + np.asarray(inputs.get("bias", 0), np.float64)
        weights = np.where(self._seen(), np.exp(scores), 0)
        mass = weights.sum(-1, keepdims=True)
        p = weights / np.where(mass == 0, 1, mass)
        dp = do @ v.mT
        ds = self.scale * p * (dp - (p * dp).sum(-1, keepdims=True))
        dk, dv = (
            x.reshape(self.batch, self.key_heads, -1, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ do)
        )
        with np.errstate(divide="ignore"):
            return {"o": p @ v, "statistics": np.log(mass), "dq": ds @ k, "dk": dk, "dv": dv}

    def _describe(self, name, shape, dtype):
        """With `is_strided`, each tensor has its dimensions in an order of its own, and gaps."""
        if not self.is_strided:
            return dnn.TensorDescriptor(dtype=dtype, dimensions=shape)
        dice, strides, step = random.Random(f"{self.seed}{name}"), [0] * 4, 1
        for axis in dice.sample(range(4), 4):
            strides[axis] = step
            step = step * shape[axis] + dice.choice([0, 0, 3])
        return dnn.TensorDescriptor(dtype=dtype, dimensions=shape, strides=strides)

    def operations(self):
        """The forward one and the backward one."""
        forms = {name: (x.shape, x.dtype) for name, x in self.inputs().items()}
        forms |= {"o": forms["do"], "statistics": ((*forms["q"][0][:3], 1), self._wide)}
        forms |= {name: forms[name[1]] for name in _GRADIENTS}
        tensors = {name: self._describe(name, *form) for name, form in forms.items()}
        attention = dnn.AttentionDescriptor(scale=self.scale, mask=self.mask, window=self.window)
        backward = dnn.Operation(kind="attention_backward", attention=attention, **tensors)
        unused = dict.fromkeys(("do", *_GRADIENTS))
        return dataclasses.replace(backward, kind="attention_forward", **unused), backward

    def results(self, handle, inputs):
        """Those of both operations, whose destinations start as NaNs."""
        results = {}
        for operation in self.operations():
            arrays = {name: (inputs | results).get(name, np.nan) for name in operation.tensors}
            results |= run_all(handle, operation, arrays)
        return results

    def check(self, handle):
        inputs = self.inputs()
        actual, expected = self.results(handle, inputs), self.expected(inputs)
        wide_error = 32 * float(np.finfo(self._wide).eps)
        error = max(2 * float(ml_dtypes.finfo(self.dtype).eps), wide_error)
        for name, wanted in expected.items():
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            tolerance = largest * (wide_error if name == "statistics" else error)
            assert_allclose(
                actual[name].astype(np.float64), wanted, 0, tolerance, err_msg=f"{name} of {self}"
            )
        is_blind = expected["statistics"][..., 0] == -np.inf
        for name in ("o", "dq"):
            assert_array_equal(actual[name][is_blind].astype(np.float64), 0)

    def check_forward(self, handle, names):
        """With some of `peaks` and `masses` in place of the statistics. It has no mask, lengths or bias."""
        forward, inputs = self.operations()[0], self.inputs()
        forward = dataclasses.replace(forward, statistics=None, **dict.fromkeys(names, forward.statistics))
        actual = run_all(handle, forward, {name: inputs.get(name, np.nan) for name in forward.tensors})
        q, k = (inputs[name].astype(np.float64) for name in "qk")
        expected = self.expected(inputs)
        expected["peaks"] = (self.scale * q @ np.repeat(k, self.members, 1).mT).max(-1, keepdims=True)
        expected["masses"] = np.exp(expected["statistics"] - expected["peaks"])
        for name, result in actual.items():
            error = (
                32 * np.finfo(np.float32).eps if result.itemsize > 2 else 2 * ml_dtypes.finfo(self.dtype).eps
            )
            tolerance = float(error) * np.abs(expected[name]).max()
            assert_allclose(result.astype(np.float64), expected[name], 0, tolerance, err_msg=name)


def random_attention(seed, longest=150):
    dice = random.Random(seed)
    batch, mask = dice.randint(1, 3), ["none", "causal", "causal_bottom_right"][seed % 3]
    queries, keys = (dice.choice([1, 5, 64, *dice.choices(range(9, longest), k=4)]) for _ in range(2))

    def lengths(extent):
        return dice.choice([None, tuple(dice.randint(-1, extent + 2) for _ in range(batch))])

    return AttentionCase(
        dtype=[np.float32, bf16, np.float16, np.float64][seed % 4],
        batch=batch,
        key_heads=dice.randint(1, 2),
        members=dice.randint(1, 3),
        queries=queries,
        keys=keys,
        depth=dice.choice([1, 7, 16, 40]),
        width=dice.choice([1, 5, 16, 33]),
        mask=mask,
        window=None if mask == "none" else dice.choice([None, 1, 20, 65, 1 << 40]),
        q_lengths=lengths(queries),
        kv_lengths=lengths(keys),
        bias=dice.choice([None, tuple(dice.random() < 0.7 for _ in range(4))]),
        is_strided=dice.random() < 0.5,
        seed=seed,
    )


CASES = {
    "window": AttentionCase(
        dtype=bf16, members=2, queries=200, keys=140, mask="causal", window=66, is_strided=True
    ),
    "padded heads": AttentionCase(
        batch=4,
        members=2,
        queries=40,
        keys=90,
        width=5,
        mask="causal_bottom_right",
        q_lengths=(40, 33, -1, 99),
        kv_lengths=(20, 65, 50, 1 << 30),
        bias=(False, True, True, True),
    ),
    "decoding": AttentionCase(
        dtype=np.float16, batch=3, members=3, queries=1, keys=2100, kv_lengths=(2070, 30, 0)
    ),
}
"""Between them they skip blocks, take one pass and two for the gradient, and share a side among parts."""


def check_hidden_blocks_are_skipped(handle):
    """NaNs in the first and last blocks reach no block whose sight ends before them."""
    case = AttentionCase(queries=320, keys=320, mask="causal", window=10)
    inputs = case.inputs()
    expected = case.expected(inputs)
    for array in inputs.values():
        array[:, :, [0, -1]] = np.nan
    for name, actual in case.results(handle, inputs).items():
        assert_allclose(actual[:, :, 128:192], expected[name][:, :, 128:192], atol=1e-5, err_msg=name)
        assert np.isnan(actual[:, :, [0, -1]]).all()
