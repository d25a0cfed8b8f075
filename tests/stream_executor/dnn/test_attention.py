"""Attention on the CPU: its values, its workspace, and what is refused."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stream_executor import dnn
from stream_executor.dnn.cpu import HostDnnSupport
from tests.stream_executor.dnn.test_handle import OtherSupport, handle_on, tensor
from tests.support.dnn import download, run_all, upload
from tests.support.dnn_attention import (
    CASES,
    AttentionCase,
    check_hidden_blocks_are_skipped,
    random_attention,
)

PADDED = CASES["padded heads"]
FORWARD, BACKWARD = PADDED.operations()


@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_gradients(name):
    CASES[name].check(dnn.Handle())


@pytest.mark.parametrize("seed", range(4))
def test_random_attention(seed):
    random_attention(seed).check(dnn.Handle())


def test_hidden_blocks_are_skipped():
    check_hidden_blocks_are_skipped(dnn.Handle())


def test_peaks_and_masses():
    AttentionCase(members=2, queries=3, keys=2100).check_forward(dnn.Handle(), ("peaks", "masses"))


def test_attention_keeps_to_its_workspace_and_needs_no_statistics():
    handle, inputs = dnn.Handle(), PADDED.inputs()
    arrays = inputs | PADDED.results(handle, inputs)
    for operation in (dataclasses.replace(FORWARD, statistics=None), BACKWARD):
        (entry,) = handle.find_algorithms(operation)
        assert entry.time and entry.is_deterministic and not entry.notes
        larger = upload(handle, np.full(entry.workspace_bytes + 4096, 0xFF, np.uint8))
        workspace = dataclasses.replace(larger, size=entry.workspace_bytes)
        given = {
            name: np.nan if name in operation.destinations else arrays[name] for name in operation.tensors
        }
        for name, result in run_all(handle, operation, given, workspace=workspace).items():
            assert_array_equal(result, arrays[name])
        assert (download(handle, larger, np.uint8)[-4096:] == 0xFF).all()


def test_the_bits_do_not_depend_on_the_threads():
    """The gradient's one pass has two parts here."""
    case = AttentionCase(key_heads=4, members=2, queries=520, keys=70, mask="causal")
    inputs = case.inputs()
    handles = [handle_on(HostDnnSupport(count)) for count in (1, 5)]
    case.check(handles[0])
    alone, shared = (case.results(handle, inputs) for handle in handles)
    assert all(alone[name].tobytes() == shared[name].tobytes() for name in alone)


@pytest.mark.parametrize("heads", [1, 8])
def test_the_workspace_is_linear_in_the_length(heads):
    cases = (AttentionCase(key_heads=heads, queries=x, keys=x, mask="causal") for x in (4096, 16384))
    short, long = ([dnn.Handle().choose_algorithm(x).workspace_bytes for x in y.operations()] for y in cases)
    assert all(x < y <= 4.1 * x for x, y in zip(short, long, strict=True))


def test_a_library_gets_attention_only_if_it_asks():
    handle = handle_on(OtherSupport())
    for call in (handle.rank_algorithms, handle.find_algorithms, handle.choose_algorithm, handle.run):
        with pytest.raises(dnn.NotSupportedError, match=r"^operation: .* does not offer attention_forward$"):
            call(FORWARD)

    class Attending(OtherSupport):
        operation_kinds = OtherSupport.operation_kinds | {"attention_forward"}

        def run(self, stream, operation, algorithm, *, memories, **_):
            self.lengths = [download(handle, memories[x], np.int32)[0] for x in ("q_lengths", "kv_lengths")]

    support = Attending()
    handle = handle_on(support)
    assert len(handle.find_algorithms(FORWARD)) == 3
    assert support.lengths == [PADDED.queries, PADDED.keys]
    with pytest.raises(dnn.NotSupportedError, match="attention_backward"):
        handle.choose_algorithm(BACKWARD, "fallback")


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("scale", {"scale": None}),
        ("scale", {"scale": np.inf}),
        ("mask", {"mask": True}),
        ("window", {"window": 4}),
        ("window", {"mask": "causal", "window": 0}),
    ],
)
def test_a_malformed_descriptor_names_the_field(field, fields):
    with pytest.raises(dnn.BadParameterError, match=f"^{field}: "):
        dnn.AttentionDescriptor(**{"scale": 1} | fields)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("attention", None),
        ("statistics", None),
        ("x", tensor(4, 2, 40, 8)),
        ("bias", 0.0),
        ("q.dimensions", tensor(4, 40, 8)),
        ("q.dimensions", tensor(4, 2, 1 << 31, 8)),
        ("k.dimensions", tensor(4, 3, 90, 8)),
        ("k.dimensions", tensor(4, 1, 90, 7)),
        ("v.dimensions", tensor(4, 1, 89, 5)),
        ("o.dimensions", tensor(4, 2, 40, 8)),
        ("dk.dimensions", tensor(4, 2, 90, 8)),
        ("bias.dimensions", tensor(2, 2, 40, 90)),
        ("statistics.dimensions", tensor(4, 2, 40)),
        ("q_lengths.dimensions", tensor(1, 1, 1, 1, dtype=np.int32)),
        ("q.dtype", tensor(4, 2, 40, 8, dtype=np.int8)),
        ("q.dtype", tensor(4, 2, 40, 8, dtype=np.int32)),
        ("v.dtype", tensor(4, 1, 90, 5, dtype=np.float16)),
        ("statistics.dtype", tensor(4, 2, 40, 1, dtype=np.float16)),
        ("kv_lengths.dtype", tensor(4, 1, 1, 1)),
        ("dq.strides", tensor(4, 2, 40, 8, strides=(640, 0, 8, 1))),
    ],
)
def test_a_malformed_operation_names_the_field(field, value):
    with pytest.raises(dnn.BadParameterError, match=f"^{field}: "):
        dataclasses.replace(BACKWARD, **{field.partition(".")[0]: value})


def test_a_run_refuses_scaling_and_shared_destinations():
    handle = dnn.Handle()
    memories = {name: handle.stream.executor.allocate(1 << 16) for name in BACKWARD.tensors}
    for field, changes in [
        ("alpha", {"alpha": 2}),
        ("beta", {"beta": 1}),
        ("q", {"dq": memories["q"]}),
        ("dq", {"dk": memories["dq"]}),
        ("kv_lengths", {"kv_lengths": None}),
    ]:
        with pytest.raises(dnn.BadParameterError, match=f"^{field}: "):
            handle.run(BACKWARD, **memories | changes)
