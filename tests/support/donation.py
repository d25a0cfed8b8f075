"""What any platform owes a caller who donates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def check_donation_without_room(device, lack):
    """A call that has no room for its `result` or its `workspace` fails at once, and leaves its argument."""

    def step(x):
        huge = jax.lax.optimization_barrier(jnp.broadcast_to(x, (1 << 20, 1 << 18, 8)) + 1)
        return x + 1, huge if lack == "result" else huge[5, 7]

    values = np.arange(8, dtype=np.float32)
    array = jax.device_put(values, device)
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of memory"):
        jax.jit(step, donate_argnums=0)(array)
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(array), -values)
    assert array.is_deleted()
