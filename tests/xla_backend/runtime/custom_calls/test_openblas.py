"""OpenBLAS's threads stop spinning soon after our LAPACK calls."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from xla_backend.runtime.custom_calls import openblas


@pytest.mark.skipif(sys.platform != "linux", reason="only SciPy's wheels for Linux are known")
def test_a_lapack_call_shortens_the_spin():
    matrix = np.eye(200, dtype=np.float32) * 4
    factor = xb.compile(jnp.linalg.cholesky, matrix)(matrix)
    np.testing.assert_array_equal(factor, matrix / 2)
    limit = openblas.spin_limit()
    if limit is None:
        pytest.skip("this SciPy has another LAPACK, or the environment sets the spin")
    assert limit.value == openblas.SPIN_CYCLES


@pytest.mark.parametrize("content", [b"", b"text", b"\x7fELF\x02\x01" + bytes(100)])
def test_a_file_without_the_symbols_is_refused(tmp_path, content):
    (tmp_path / "library").write_bytes(content)
    with pytest.raises(ValueError):
        openblas._symbol_offsets(bytes(tmp_path / "library"), ["thread_timeout"])
