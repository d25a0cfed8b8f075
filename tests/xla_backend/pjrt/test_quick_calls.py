"""The short ways of calls and uploads, on a driver that computes nothing."""

import subprocess
from pathlib import Path

import pytest

from tests.support import c_compiler
from tests.support.process import run_python
from tests.xla_backend.pjrt import quick_situations


@c_compiler.needs_gcc
def test_situations(tmp_path):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("nvidia")
    source, driver = Path(c_compiler.__file__).with_name("idle_cuda.c"), tmp_path / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", source, "-o", driver]
    subprocess.run(command, check=True)
    process = run_python(quick_situations.__file__, driver, JAX_PLATFORMS="xb_cuda")
    assert process.stdout.split() == [x.__name__ for x in quick_situations.CHECKS], process.stderr
