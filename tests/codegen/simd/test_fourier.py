import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cpu import TARGETS, check


def signal(*shape):
    return np.random.default_rng(0).standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


CASES = {
    "rows": (jnp.fft.fft, signal(21, 128)),
    "odd radices": (jnp.fft.ifft, signal(9, 3 * 7 * 13)),
    "columns": (lambda x: jnp.fft.fft(x, axis=1), signal(7, 40, 3)),
    "plane": (lambda x: jnp.fft.ifft2(x * 2).real, signal(50, 36)),
    "one long row": (jnp.fft.fft, signal(6000)),
    "real and padded": (lambda x: jnp.fft.irfft(jnp.fft.rfft(x.real, 110) * 2), signal(10, 75)),
    "large prime": (jnp.fft.fft, signal(2, 131)),
}


@pytest.mark.parametrize("target", ["host", "scalar"])
@pytest.mark.parametrize("name", CASES)
def test_values(name, target):
    function, x = CASES[name]
    # Each result is a sum of all inputs, so all share one error, which follows their root mean square.
    typical = np.sqrt(np.mean(abs(np.asarray(function(x))) ** 2))
    module = check(function, x, target=TARGETS[target], atol=1e-6 * typical)
    assert any(instruction.opcode == "dft" for instruction in module.entry.walk())
