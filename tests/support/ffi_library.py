"""Builds the handlers of ffi_handlers.cc against the installed jaxlib's headers."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import pytest


def require_cxx():
    if shutil.which("g++") is None:
        pytest.skip("g++ is missing")


@functools.cache
def ffi_library():
    require_cxx()
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_name("ffi_handlers.cc"), f"{folder}/handlers.so"
        flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-w", f"-I{jax.ffi.include_dir()}"]
        subprocess.run(["g++", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.CounterId.restype = library.CounterInfo.restype = ctypes.c_void_p
    capsules = {"type_id": library.CounterId(), "type_info": library.CounterInfo()}
    jax.ffi.register_ffi_type("counter", {key: jax.ffi.pycapsule(value) for key, value in capsules.items()})
    return library
