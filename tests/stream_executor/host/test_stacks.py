"""Custom calls get a large stack, whatever `ulimit -s` says and whichever thread calls the program."""

import pytest

from tests.support.process import run_python

SCRIPT = """
import ctypes, threading

# As glibc does when the limit is `unlimited`, which only root may be allowed to set.
libc, attributes = ctypes.CDLL(None), (ctypes.c_int64 * 16)()
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2 << 20))
libc.pthread_setattr_default_np(attributes)

import jax, jax.numpy as jnp, numpy as np, scipy.linalg

jax.config.update("jax_enable_x64", True)
matrices = np.random.default_rng(0).random((2, 300, 300))
expected = np.linalg.slogdet(matrices)[1]

def by_lapack(a):
    return jnp.linalg.slogdet(a)[1]

def in_callback(a):
    def by_scipy(a):
        return np.log(abs(scipy.linalg.lu_factor(a[0])[0].diagonal())).sum()[None]

    return jax.pure_callback(by_scipy, jax.ShapeDtypeStruct((1,), a.dtype), a)

def on_an_earlier_thread():
    print(np.allclose(by_lapack(matrices), expected))

thread = threading.Thread(target=on_an_earlier_thread)
thread.start()
thread.join()
with jax.set_mesh(jax.make_mesh((2,), ("d",))):
    for body in (by_lapack, in_callback):
        logs = jax.shard_map(body, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)
        print(np.allclose(jax.jit(logs)(jax.device_put(matrices, jax.P("d"))), expected))
"""


@pytest.mark.parametrize("platform", ["xb_cpu", "xb_interpreter"])
def test_lapack_survives_small_default_stacks(platform):
    process = run_python("-c", SCRIPT, JAX_PLATFORMS=platform, XLA_BACKEND_CPU_DEVICES="2")
    assert (process.returncode, process.stdout.split()) == (0, ["True"] * 3), process.stderr
