"""JAX functions with long reductions and scans, for every platform. Each comes with its exact result."""

import jax.numpy as jnp
import numpy as np
from jax import lax

F32 = np.float32


def _noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(F32)


def _moments(x):
    """Chan's merge of counts, means and squared deviations, which is NaN for two empty parts."""

    def merge(a, b):
        count, step = a[0] + b[0], b[1] - a[1]
        return count, a[1] + step * b[0] / count, a[2] + b[2] + step * step * a[0] * b[0] / count

    count, mean, squares = lax.reduce((jnp.ones_like(x), x, 0 * x), (F32(0),) * 3, merge, (0,))
    return jnp.stack([mean, squares / count])


def _recurrence(x):
    """`h = 0.999 h + x` from 5, as a composition of affine maps. It starts from no identity."""

    def compose(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    return lax.reduce((jnp.full_like(x, 0.999), x), (F32(0), F32(5)), compose, (0,))[1]


def _sum_of_signed(a, b):
    """Reads the bits of its narrow operand."""
    return a + jnp.where(jnp.signbit(b), -jnp.abs(b), jnp.abs(b))


def _folding(body, initial=0, axes=(0,)):
    return lambda x: lax.reduce(x, x.dtype.type(initial), body, axes)


_NOISE = _noise(5003)
_EXACT = _NOISE.astype(float)
_WITH_NANS = np.where(_NOISE < -1, np.nan, _NOISE + 2)
_POWERS = float(F32(0.999)) ** np.arange(5004)[::-1]
_TURNS = np.exp(1j * _NOISE[:1000]).astype(np.complex64)

CASES = {
    "narrow scan": (lax.cumlogsumexp, np.zeros(10_000, jnp.bfloat16), np.log(np.arange(1, 10_001))),
    "narrow scan backwards": (
        lambda x: lax.cumlogsumexp(x, 0, reverse=True),
        np.zeros((3000, 5), np.float16),
        np.log(np.arange(3000, 0, -1))[:, None].repeat(5, 1),
    ),
    "sums down columns": (
        lambda x: jnp.cumsum(x, 0),
        np.full((300_000, 3), 0.1, F32),
        np.arange(1, 300_001)[:, None].repeat(3, 1) / 10,
    ),
    "sums in many planes": (lambda x: x.sum(1), np.full((16, 30_000, 17), 0.1, F32), np.full((16, 17), 3000)),
    "logaddexp": (_folding(jnp.logaddexp, -np.inf), np.zeros(1_000_003, F32), np.log(1_000_003)),
    "a start that counts once": (_folding(jnp.logaddexp, 9), np.zeros(9000, F32), np.log(np.exp(9) + 9000)),
    "short and narrow": (_folding(jnp.logaddexp, -np.inf), np.zeros(250, jnp.bfloat16), np.log(250)),
    "two narrow sums": (
        lambda x: lax.reduce((x, x), (x.dtype.type(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))[
            1
        ],
        np.ones(4096, jnp.bfloat16),
        4096,
    ),
    "bits of narrow terms": (_folding(_sum_of_signed), np.full(4096, -1, jnp.bfloat16), -4096),
    "a branch in the body": (
        _folding(lambda a, b: lax.cond(a > b, lambda: a + b, lambda: b + a)),
        np.ones(1024, jnp.bfloat16),
        1024,
    ),
    "moments": (_moments, _NOISE + 3, [_EXACT.mean() + 3, _EXACT.var()]),
    "a recurrence": (_recurrence, _NOISE + 3, _POWERS @ np.append(5, _EXACT + 3)),
    "a complex product": (lambda x: x.prod(), _TURNS, _TURNS.astype(complex).prod()),
    "magnitudes": (_folding(lambda total, x: total + abs(x)), _NOISE, abs(_EXACT).sum()),
    "skipping NaN": (
        _folding(lambda a, b: jnp.where(b != b, a, a + b)),
        _WITH_NANS,
        np.nansum(_WITH_NANS, 0, float),
    ),
    "sliding windows": (
        lambda x: lax.reduce_window(x, F32(0), lambda total, x: total + abs(x), (2000,), (1,), "VALID"),
        _NOISE,
        np.convolve(abs(_EXACT), np.ones(2000), "valid"),
    ),
    "not associative": (_folding(lambda total, x: total + x * x), _NOISE, _EXACT @ _EXACT),
}


def assert_near(actual, exact):
    """Within one rounding to the result's type, and what a few short running sums lose in f32."""
    rtol = float(jnp.finfo(actual.dtype).eps) + 2e-5
    np.testing.assert_allclose(actual.astype(complex), exact, rtol=rtol, atol=0)
