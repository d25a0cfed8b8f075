"""The situations of interruptions.py, in one process for each platform."""

import pytest

from tests.support.opencl_driver import require_opencl
from tests.support.process import run_python
from tests.xla_backend.pjrt import interruptions


@pytest.mark.parametrize("platform", ["cpu", "interpreter", "opencl"])
def test_no_signal_costs_the_donated_arrays(platform):
    if platform == "opencl":
        require_opencl()
    process = run_python(interruptions.__file__, JAX_PLATFORMS=f"xb_{platform}", POCL_KERNEL_CACHE="0")
    assert process.stdout.split() == [x.__name__ for x in interruptions.SITUATIONS], process.stderr
    assert process.returncode == 0
    assert ("Press it again" in process.stderr) == (platform == "cpu")
