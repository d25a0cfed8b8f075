import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from stream_executor.opencl import executor
from tests.support.opencl_devices import check, device_with, whole_numbers
from tests.support.opencl_driver import require_opencl
from tests.support.process import run_python
from tests.support.public_interface import internal_uses
from xla_backend.backends import opencl
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs import generate

SOURCES = [Path(module.__file__).read_text() for module in (opencl, executor)]


@pytest.mark.parametrize("source", SOURCES, ids=["backend", "executor"])
def test_it_uses_only_the_public_interface(source):
    assert internal_uses(source, own_modules=(executor.__name__,), is_built_in=True) == []


@pytest.mark.parametrize(
    "source",
    [
        "import codegen.ir",
        "from xla_backend.backends.grid.program import Loop",
        "from stream_executor import stream",
        "xb.registry.get_devices",
        "program.temporaries",
        "def print_kernels(self): ...",
    ],
)
def test_a_private_door_would_be_noticed(source):
    assert len(internal_uses(source)) == 1


def test_it_is_small():
    assert sum(len(source.splitlines()) for source in SOURCES) <= 500


@pytest.mark.parametrize("seed", range(40, 46))
def test_random_programs(seed):
    assert Checker("opencl").check(generate(seed)) is None


@pytest.mark.parametrize(("limits", "size"), [((48, 16), 16), ((1, 1), 1)])
def test_kernels_that_allow_only_smaller_groups_are_compiled_for_those(monkeypatch, limits, size):
    """The driver allows one limit to kernels built for over 32 items, and another to the rest."""

    class Limited:
        def __init__(self, built, name):
            self.kernel = kernel_class(built, name)

        def get_work_group_info(self, name, device):
            assert name == names.WORK_GROUP_SIZE
            built_for = self.kernel.get_work_group_info(names.COMPILE_WORK_GROUP_SIZE, device)[0]
            return limits[built_for <= 32]

    def program(x):
        rows = x - x.max(1, keepdims=True)
        return rows / 2 + rows.sum(1, keepdims=True), x[:, :64].T @ x[:, :64]

    device, x = device_with(), whole_numbers(40, 256)
    kernel_class, names, launch = opencl.cl.Kernel, opencl.cl.kernel_work_group_info, device.executor.launch
    with monkeypatch.context() as patch:
        patch.setattr(opencl.cl, "Kernel", Limited)
        patch.setattr(device.executor, "launch", lambda limited, *rest: launch(limited.kernel, *rest))
        assert {kernel.group_size for kernel in check(device, program, x).program.kernels} == {size}
    assert device.compiler.capabilities(device.executor).max_group_size > 32


def test_exhausted_memory_is_an_error():
    huge = xb.compile(lambda x: jnp.full((1 << 20, 1 << 20), x), 1.0, platform="opencl")
    with pytest.raises(xb.ExecutionError, match="out of memory"):
        huge(1.0)


def test_a_driver_that_allocates_late_is_made_to_do_it_at_once(monkeypatch):
    class Full(opencl.cl.Error):
        code = opencl.cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE

        def __str__(self):
            return "the first use fails"

    def refuse(*_):
        raise Full

    executor = device_with().executor
    monkeypatch.setattr(opencl.cl, "enqueue_copy", refuse)
    with pytest.raises(MemoryError, match="the first use fails"):
        executor.allocate_raw(1024)


def test_pocl_is_told_to_keep_loads_before_their_barriers():
    """Without this, PoCL 7 sorts long rows wrongly."""
    device_with()
    assert os.environ["POCL_PREGION_VALUE_REMAT"] == "0"


def test_the_profiler_counts_kernels():
    profile = xb.profile(lambda x: x @ x, np.ones((64, 64), np.float32), platform="opencl", runs=3)
    (product,) = profile.kernels
    assert (product.calls, product.flops) == (3, 3 * 2 * 64**3)
    assert min(product.seconds, profile.peak_flops, profile.peak_bandwidth) > 0


def test_jax_trains_and_calls_back():
    require_opencl()
    program = """
import jax, jax.numpy as jnp
def step(w, _):
    loss, gradient = jax.value_and_grad(lambda w: jnp.sum((w - 3) ** 2))(w)
    jax.debug.print("{}", loss, ordered=True)
    return w - gradient / 4, None
w = jax.jit(lambda w: jax.lax.scan(step, w, length=3)[0], donate_argnums=0)(jnp.ones(2))
jax.effects_barrier()
print(w.tolist(), w.device.platform)
"""
    result = run_python("-c", program, JAX_PLATFORMS="xb_opencl")
    assert result.stdout.split("\n") == ["8.0", "2.0", "0.5", "[2.75, 2.75] xb_opencl", ""], result.stderr


def test_a_missing_driver_says_what_to_install(tmp_path):
    program = "from stream_executor.opencl.executor import OpenClExecutor; OpenClExecutor.device_count()"
    hidden = {"OCL_ICD_VENDORS": str(tmp_path / "none.icd"), "OCL_ICD_FILENAMES": ""}
    assert "install your device's, or PoCL" in run_python("-c", program, **hidden).stderr
