"""StableHLO's `rng` draws anew whenever it runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb


@jax.jit
def draw():
    return lax.rng_uniform(0.0, 1.0, ())


def draws():
    in_loop = lax.scan(lambda carry, _: (carry, draw()), 0, length=6)[1]
    return jnp.append(in_loop, jnp.stack([draw(), draw()]))


@pytest.mark.parametrize("platform", ["cpu", "interpreter", "opencl"])
def test_each_trip_use_and_call_draws_anew(platform, tmp_path):
    executable = xb.compile(draws, platform=platform)
    executable.save(tmp_path / "draws.xbx")
    values = [*executable(), *executable(), *xb.load(tmp_path / "draws.xbx")()]
    assert len(set(values)) == 24


def test_rejection_sampling_ends(device):
    def sample():
        return lax.while_loop(lambda trips: (draw() > 0.01) & (trips < 10_000), lambda trips: trips + 1, 0)

    assert jax.jit(sample)() < 10_000


def test_two_calls_are_independent(device):
    x, y = (lax.rng_uniform(0.0, 1.0, (100_000,)) for _ in range(2))
    np.testing.assert_allclose(4 * (x * x + y * y < 1).mean(), np.pi, atol=0.03)


@pytest.mark.parametrize("triple", ["host", "c"])
def test_an_object_cannot_keep_the_state(triple):
    with pytest.raises(xb.UnsupportedError, match=r"state of rng.*test_random_seeds\.py.*jax\.random"):
        xb.compile_ahead_of_time(draws, options=xb.AotCompilationOptions(triple=triple))
