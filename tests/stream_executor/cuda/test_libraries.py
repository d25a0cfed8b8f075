"""How NVIDIA's libraries are loaded and shared between threads. A few lines of C stand in for them."""

import contextlib
import ctypes
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.stream_executor.dnn.test_handle import FORWARD
from tests.support.c_compiler import needs_gcc

pytest.importorskip("cuda.bindings")
pytestmark = needs_gcc

from stream_executor.cuda import assembler  # noqa: E402
from stream_executor.cuda.blas import Blas  # noqa: E402
from stream_executor.cuda.dnn.cudnn import Cudnn  # noqa: E402
from stream_executor.cuda.dnn.engines import Engines  # noqa: E402
from stream_executor.cuda.driver import CudaError  # noqa: E402

HINT = r"install xla-backend\[cuda\]"
SOURCE = """
#include <unistd.h>
int major = 9, minor = 19, status, handles, destroyed, overlaps;
static int inside;
static int busy(void) {
    if (__atomic_fetch_add(&inside, 1, __ATOMIC_SEQ_CST)) overlaps = 1;
    usleep(200);
    __atomic_fetch_sub(&inside, 1, __ATOMIC_SEQ_CST);
    return status;
}
long cublasLtGetVersion(void) { return 120901; }
const char *cublasLtGetStatusName(void) { return "STATUS"; }
const char *cudnnGetErrorString(void) { return "STATUS"; }
int cudnnGetProperty(int number, int *value) { *value = (int[]){major, minor, 0}[number]; return 0; }
int cudnnCreate(long *handle) { *handle = ++handles; return 0; }
int cudnnDestroy(void) { destroyed = 1; return 0; }
int cudnnSetStream(void) { return 0; }
int cudnnBackendCreateDescriptor(void) { return 0; }
int cudnnBackendDestroyDescriptor(void) { return 0; }
int cudnnBackendSetAttribute(void) { return 0; }
int cudnnBackendGetAttribute(void *of, int name, int type, long most, long *count) {
    *count = most == 1;
    return 0;
}
int cudnnBackendFinalize(void) { return busy(); }
int cudnnBackendExecute(void) { return busy(); }
"""


class Context(contextlib.nullcontext):
    def release_with(self, owner, destroy, handle):
        weakref.finalize(owner, destroy, handle)


@pytest.fixture
def variable(tmp_path, monkeypatch):
    """Gives the stand-in's variables by name."""
    path = tmp_path / "library.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE, text=True, check=True)
    found = SimpleNamespace(abs_path=str(path))
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", lambda _: found)
    return lambda name: ctypes.c_int.in_dll(ctypes.CDLL(found.abs_path), name)


def _absent(*_):
    raise RuntimeError("not found\nin any of these folders")


@pytest.mark.parametrize(("library", "name"), [(Cudnn, "cudnn"), (Blas, "cublasLt")])
def test_a_missing_library(monkeypatch, library, name):
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", _absent)
    with pytest.raises(CudaError, match=rf"{name} cannot be loaded: {HINT} \(not found\)$"):
        library(Context())


def test_a_missing_assembler(monkeypatch):
    monkeypatch.setattr("cuda.bindings.nvjitlink.version", _absent)
    with pytest.raises(CudaError, match=f"nvJitLink cannot be loaded: {HINT}"):
        assembler._linker.__wrapped__()


def test_an_old_cublas(variable):
    with pytest.raises(CudaError, match=f"cuBLASLt 12 is loaded, and 13 is needed: {HINT}"):
        Blas(Context())


def test_cudnn_must_have_our_major_version_and_no_older_minor_one(variable):
    for version in (9, 18), (8, 20), (10, 19):
        variable("major").value, variable("minor").value = version
        with pytest.raises(CudaError, match=rf"9\.19 or a later 9\.x is needed: {HINT}"):
            Cudnn(Context())
    variable("major").value, variable("minor").value = 9, 30
    assert Cudnn(Context()).version == (9, 30, 0)


def test_a_refusal_leaves_an_engine_out_but_a_broken_installation_is_an_error(variable):
    engines = Engines(Cudnn(Context()), FORWARD, 1, 0)
    assert engines.runner("cudnn:1:")
    variable("status").value = 3000
    assert engines.runner("cudnn:1:") is None
    for status in 1002, 1008:
        variable("status").value = status
        with pytest.raises(CudaError, match=f"incomplete or of mixed releases: {HINT} again"):
            engines.runner("cudnn:1:")
    variable("status").value = 4004
    with pytest.raises(MemoryError):
        engines.runner("cudnn:1:")


def test_a_handle_outlives_its_thread_and_serves_the_next(variable):
    cudnn, handles = Cudnn(Context()), []
    for _ in range(3):
        thread = threading.Thread(target=lambda: handles.append(cudnn.handle))
        thread.start()
        thread.join()
    assert handles == [1, 1, 1] and not variable("destroyed")


def test_threads_have_a_handle_each_and_take_turns_with_graphs_and_plans(variable):
    cudnn, together = Cudnn(Context()), threading.Barrier(3)
    engines = Engines(cudnn, FORWARD, 1, 0)
    runner = engines.runner("cudnn:1:")

    def work(_):
        for _ in range(5):
            runner.launch(0, dict.fromkeys("xwy", 256), 0)
            assert engines.runner("cudnn:2:") and not list(engines.ranked_names())
        together.wait(60)
        return cudnn.handle

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(work, range(3))) == [2, 3, 4]
    assert not variable("overlaps")
