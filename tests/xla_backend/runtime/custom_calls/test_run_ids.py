"""The FFI's `RunId` is unique to one execution, whose devices and call sites all share it."""

from tests.support.ffi_library import require_cxx
from tests.support.process import run_python

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np
import xla_backend as xb
from tests.support.ffi_library import ffi_library
from xla_backend.pjrt import ensemble

xb.register_custom_call("Identify", ffi_library().Identify)
identify = jax.ffi.ffi_call("Identify", jax.ShapeDtypeStruct((3,), np.uint32))
seen = []

def twice(x):
    return jnp.stack([identify(x), identify(x + 1)])

def check(function, x, ordinals):
    for _ in range(3):
        rows = np.asarray(function(x))
        (run_id,) = {(low, high) for low, high, _ in rows.tolist()}
        assert rows[:, 2].tolist() == ordinals, rows
        seen.append(run_id)

def check_together(devices):
    with jax.set_mesh(jax.sharding.Mesh(devices, "d")):
        mapped = jax.shard_map(twice, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)
        check(jax.jit(mapped), jax.device_put(x, jax.P("d")), [0, 0, 1, 1])

x = np.zeros(2, np.float32)
for platform in ("cpu", "interpreter"):
    devices = jax.devices(f"xb_{platform}")
    check_together(devices)
    check(jax.jit(twice), jax.device_put(x, devices[1]), [1, 1])
    check(xb.compile(twice, x, platform=platform), x, [0, 0])
ensemble.shared_team = lambda _: None
check_together(jax.devices("xb_cpu"))
print(len(seen), len(set(seen)))
"""


def test_each_execution_has_one_id_of_its_own():
    require_cxx()
    process = run_python("-c", SCRIPT, JAX_PLATFORMS="xb_cpu,xb_interpreter", XLA_BACKEND_CPU_DEVICES="2")
    assert process.stdout == "21 21\n", process.stderr
