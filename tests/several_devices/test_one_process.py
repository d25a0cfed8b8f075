"""The number of devices is fixed when a platform starts, so these tests get a process of their own."""

from pathlib import Path

import pytest

from tests.support.process import run_python


@pytest.mark.parametrize("count, names", [(4, ["programs.py", "runtime.py"]), (8, ["larger_meshes.py"])])
def test_on_several_devices(count, names):
    files = [Path(__file__).with_name(name) for name in names]
    options = "-q", "-p", "no:cacheprovider"
    process = run_python("-m", "pytest", *options, *files, XLA_BACKEND_CPU_DEVICES=str(count))
    assert process.returncode == 0 and " passed" in process.stdout, process.stdout + process.stderr
