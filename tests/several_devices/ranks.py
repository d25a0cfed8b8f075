"""What each of two processes does in test_processes.py: `ranks.py SCENARIO --coordinator ADDRESS`."""

import os
import runpy
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "data_parallel.py")
FAILURES = (jax.errors.JaxRuntimeError, ValueError)


def on_all(devices, body, whole, out_specs=P("d")):  # noqa: B008
    mesh = Mesh(devices, "d")
    array = jax.make_array_from_callback(whole.shape, jax.NamedSharding(mesh, P("d")), whole.__getitem__)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=out_specs, check_vma=False)
    return jax.block_until_ready(jax.jit(mapped)(array))


def total(devices):
    return on_all(devices, lambda a: lax.psum(a, "d"), np.arange(len(devices), dtype=np.int32), P()).item()


def check_arrays(devices):
    assert [device.process_index for device in devices] == [0, 0, 1, 1]
    whole = np.arange(4 * 40001, dtype=np.float32).reshape(4, -1)
    crossed = [devices[number] for number in (2, 0, 3, 1)]
    np.testing.assert_array_equal(on_all(crossed, lambda a: lax.psum(a, "d"), whole, P())[0], whole.sum(0))
    shifted = on_all(crossed, lambda a: lax.ppermute(a, "d", [(0, 1), (1, 2), (2, 3), (3, 0)]), whole)
    assert len(shifted.addressable_shards) == 2
    for shard in shifted.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.roll(whole, 1, 0)[shard.index])
    assert jax.jit(lambda a: a.argmax())(shifted) == whole.shape[1] - 1
    assert total(devices[1:3]) == 1
    assert total([device for device in devices if device.process_index == jax.process_index()]) == 1


def check_errors(devices):
    """After each, the processes are still in step."""

    def refuse(a):
        if a == 3:
            raise OSError("the disk is full")
        return a

    def diverge(other):
        return lambda a: lax.cond(a[0] < 2, lambda: lax.psum(a, "d"), lambda: other(a))

    numbers = np.arange(4, dtype=np.int32)
    for body, message in (
        (lambda a: lax.psum(jax.pure_callback(refuse, a, a), "d"), "the disk is full"),
        (diverge(lambda a: lax.pmax(a, "d")), "mismatched collectives"),
    ):
        with pytest.raises(FAILURES, match=message):
            on_all(devices, body, numbers)
        assert total(devices) == 6


def features():
    assert multihost_utils.process_allgather(np.int32(jax.process_index() + 5)).tolist() == [5, 6]
    multihost_utils.sync_global_devices("features")
    for platform in ("xb_cpu", "xb_interpreter"):
        check_arrays(jax.devices(platform))
        check_errors(jax.devices(platform))
    print("passed", flush=True)


def _lose_second_rank(how, timeout="600"):
    assert total(jax.devices()) == 1
    print("running", flush=True)
    if jax.process_index() == 1:
        how()
    os.environ["XLA_BACKEND_COLLECTIVE_TIMEOUT"] = timeout
    total(jax.devices())
    print("survived", flush=True)


def killed():
    _lose_second_rank(lambda: os.kill(os.getpid(), signal.SIGKILL))


def exits():
    _lose_second_rank(sys.exit)


def raises():
    _lose_second_rank(lambda: 1 / 0)


def stalls():
    _lose_second_rank(signal.pause, timeout="1")


if __name__ == "__main__":
    EXAMPLE["join_processes"](sys.argv[-1])
    globals()[sys.argv[1]]()
