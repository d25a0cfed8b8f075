"""Handles, the choice of algorithms, refusals and the log."""

import dataclasses
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stream_executor import dnn
from stream_executor.cpu.executor import HostExecutor
from stream_executor.dnn.cpu import HostDnnExecutor
from stream_executor.stream import ThreadStream
from tests.support.cpu import whole_numbers
from tests.support.dnn import describe, download, run, upload
from tests.support.repository import ROOT

ARRAYS = {"x": whole_numbers(1, 8, 6, 6), "w": whole_numbers(16, 8, 3, 3), "y": whole_numbers(1, 16, 6, 6)}
FORWARD = dnn.Operation(
    kind="forward",
    convolution=dnn.ConvolutionDescriptor(padding=[1, 1]),
    **{name: describe(array) for name, array in ARRAYS.items()},
)


def tensor(*dimensions, dtype=np.float32, **fields):
    return dnn.TensorDescriptor(dtype=dtype, dimensions=dimensions, **fields)


def forward(**fields):
    return dataclasses.replace(FORWARD, **fields)


class OtherSupport(dnn.DnnSupport):
    """A device whose fastest algorithms have drawbacks, and which waits inside `run`."""

    version, newest_device = (2, 0, 0), "other"

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def algorithms(self, operation):
        return [
            dnn.AlgorithmResult(algorithm="atomic", is_deterministic=False, workspace_bytes=64),
            dnn.AlgorithmResult(algorithm="narrow", math_type="default", notes=frozenset({"tensor_core"})),
            dnn.AlgorithmResult(algorithm="fallback"),
        ]

    def run(self, stream, operation, algorithm, **arguments):
        self.entered.set()
        assert self.released.wait(30)


def handle_on(support):
    executor = HostExecutor(0)
    executor.dnn_support = lambda: support
    return dnn.Handle(executor.stream_class(executor))


def test_the_public_names_are_documented_and_the_manual_runs():
    for name in dnn.__all__:
        assert getattr(dnn, name).__doc__
        assert f"`{name}`" in (ROOT / "docs" / "api.md").read_text()
    convolution, attention = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "dnn.md").read_text(), re.DOTALL
    )
    exec(convolution, {})
    exec(attention, {})


def test_threads_with_a_handle_and_an_asynchronous_stream_each():
    expected = run(dnn.Handle(), FORWARD, ARRAYS)

    def work(scale):
        with dnn.Handle(ThreadStream(HostDnnExecutor(0))) as handle:
            for _ in range(20):
                assert_array_equal(run(handle, FORWARD, ARRAYS, alpha=scale), scale * expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_second_thread_and_a_closed_handle_are_refused():
    support = OtherSupport()
    handle = handle_on(support)
    with ThreadPoolExecutor(1) as pool:
        inside = pool.submit(run, handle, FORWARD, ARRAYS)
        assert support.entered.wait(30)
        for use in (handle.close, lambda: handle.rank_algorithms(FORWARD)):
            with pytest.raises(dnn.DnnError, match="another call is inside"):
                use()
        support.released.set()
        inside.result()
    assert (handle.version, handle.newest_device) == ((2, 0, 0), "other")
    handle.close()
    handle.close()
    with pytest.raises(dnn.DnnError, match="after close"):
        run(handle, FORWARD, ARRAYS)
    with pytest.raises(dnn.NotSupportedError, match="no DNN library"):
        handle_on(None)


def test_filters_and_stored_choices(caplog):
    handle = handle_on(OtherSupport())

    def names(operation=FORWARD, **limits):
        return [entry.algorithm for entry in handle.rank_algorithms(operation, **limits)]

    assert names(deterministic=True) == names(workspace_limit=63) == ["narrow", "fallback"]
    exact = forward(convolution=dnn.ConvolutionDescriptor(padding=[1, 1], math_type="fma"))
    assert names(excluded_notes=["tensor_core"]) == names(exact) == ["atomic", "fallback"]
    assert handle.choose_algorithm(FORWARD, "narrow").algorithm == "narrow"
    assert handle.choose_algorithm(FORWARD, "winograd").algorithm == "atomic"
    assert handle.choose_algorithm(exact, "atomic", workspace_limit=0).algorithm == "fallback"
    assert "winograd no longer fits" in caplog.text


def test_the_search_times_what_the_heuristic_ranks():
    handle = dnn.Handle()
    ranked, found = handle.rank_algorithms(FORWARD), handle.find_algorithms(FORWARD)
    assert {entry.algorithm for entry in ranked} == {"direct", "implicit_gemm", "winograd"}
    assert {dataclasses.replace(entry, time=None) for entry in found} == set(ranked)
    assert [entry.time for entry in found] == sorted(entry.time for entry in found)


MALFORMED = [
    ("dimensions", lambda: tensor(1, 0, 3)),
    ("dimensions", lambda: tensor(4, 4)),
    ("dimensions", lambda: tensor(1, 2.5, 3)),
    ("dtype", lambda: tensor(1, 1, 1, dtype=np.int64)),
    ("dtype", lambda: tensor(1, 1, 1, dtype="real")),
    ("strides", lambda: tensor(1, 1, 1, strides=[1, 1])),
    ("strides", lambda: tensor(1, 1, 1, strides=[1, 1, -1])),
    ("layout", lambda: tensor(1, 1, 1, layout="HWCN")),
    ("padding", lambda: dnn.ConvolutionDescriptor(padding=[-1])),
    ("padding", lambda: dnn.ConvolutionDescriptor(padding=1)),
    ("dilations", lambda: dnn.ConvolutionDescriptor(padding=[0], dilations=[1, 1])),
    ("groups", lambda: dnn.ConvolutionDescriptor(padding=[0], groups=0)),
    ("mode", lambda: dnn.ActivationDescriptor(mode="gelu")),
    ("kind", lambda: forward(kind="sideways")),
    ("w", lambda: forward(w=None)),
    ("bias", lambda: forward(bias=tensor(1, 16, 1, 1))),
    ("w.dimensions", lambda: forward(w=tensor(16, 7, 3, 3))),
    ("w.dimensions", lambda: forward(w=tensor(16, 8, 9, 3))),
    ("y.dimensions", lambda: forward(y=tensor(1, 16, 4, 4))),
    ("y.strides", lambda: forward(y=tensor(1, 16, 6, 6, strides=[0, 1, 6, 1]))),
    ("w.dtype", lambda: forward(w=tensor(16, 8, 3, 3, dtype=np.float64))),
    ("x.dtype", lambda: forward(x=tensor(1, 8, 6, 6, dtype=np.int32))),
    ("bias.dimensions", lambda: dnn.Operation(kind="backward_bias", y=FORWARD.y, bias=tensor(16, 1, 1, 1))),
    ("x.dimensions", lambda: dnn.Operation(kind="add", x=tensor(16, 1, 1, 1), y=FORWARD.y)),
    ("excluded_notes", lambda: dnn.Handle().rank_algorithms(FORWARD, excluded_notes=["vinograd"])),
    ("workspace_limit", lambda: dnn.Handle().rank_algorithms(FORWARD, workspace_limit=-1)),
]


@pytest.mark.parametrize(("field", "make"), MALFORMED)
def test_malformed_descriptors_name_the_field(field, make):
    with pytest.raises(dnn.BadParameterError, match=f"^{field}: "):
        make()


def test_a_refused_run_writes_nothing():
    handle = dnn.Handle()
    memories = {name: upload(handle, array) for name, array in ARRAYS.items()}
    small = handle.stream.executor.allocate(64)
    for field, changes in [
        ("x", {"x": small}),
        ("x", {"x": ARRAYS["x"]}),
        ("x", {"x": memories["y"]}),
        ("bias", {"bias": small}),
        ("alpha", {"alpha": "1"}),
        ("workspace", {"workspace": small, "algorithm": "winograd"}),
        ("workspace", {"workspace": memories["y"]}),
        ("algorithm", {"algorithm": "depthwise"}),
    ]:
        with pytest.raises(dnn.DnnError, match=f"^{field}: "):
            handle.run(FORWARD, **memories | changes)
    assert_array_equal(download(handle, memories["y"], np.float32), ARRAYS["y"].ravel())


def test_a_run_needs_no_more_workspace_than_it_says():
    handle = dnn.Handle()
    for entry in handle.rank_algorithms(FORWARD):
        larger = upload(handle, np.full(entry.workspace_bytes + 4096, 7, np.uint8))
        workspace = dataclasses.replace(larger, size=entry.workspace_bytes)
        run(handle, FORWARD, ARRAYS, algorithm=entry.algorithm, workspace=workspace)
        assert (download(handle, larger, np.uint8)[-4096:] == 7).all()


def test_variables_send_the_log_to_a_file(tmp_path):
    variables = {
        "XLA_BACKEND_DNN_LOG_LEVEL": "info",
        "XLA_BACKEND_DNN_LOG_DESTINATION": str(tmp_path / "log"),
    }
    script = "from stream_executor import dnn; dnn.Handle().rank_algorithms(None)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, cwd=ROOT, capture_output=True)
    call, refusal = (tmp_path / "log").read_text().splitlines()
    assert "INFO rank_algorithms" in call
    assert "ERROR BadParameterError: operation: expected Operation" in refusal
