"""Runs an ahead-of-time build for this machine inside the test's process."""

import ctypes

import numpy as np

from tests.support.aot.machines import run_tool

_ALIGNMENT = 64


def call_object(built, folder, arguments, examples):
    """The results of the function `model`, which are shaped like the examples."""
    (path,) = [path for path in built.write(folder) if path.suffix == ".o"]
    run_tool("gcc", "-shared", path, "-o", "model.so", cwd=folder)
    results = [np.empty_like(example) for example in examples]
    tables = [(ctypes.c_void_p * len(x))(*(array.ctypes.data for array in x)) for x in (arguments, results)]
    storage = np.empty(built.workspace_bytes + _ALIGNMENT, np.uint8)
    workspace = ctypes.c_void_p(storage.ctypes.data + -storage.ctypes.data % _ALIGNMENT)
    assert ctypes.CDLL(str(folder / "model.so")).model_run(*tables, workspace) == 0
    return results
