"""CUDA graphs: records launches, loops and branches once, and replays them without the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from codegen import ir
from codegen.ir import I32, I64, U8, U32, Value
from codegen.ir.grid import GridBuilder
from codegen.llvm.ptx import ptx_target
from stream_executor.cuda.driver import Context, CudaError, check, cu, new_stream
from stream_executor.cuda.kernels import LoadedKernel, compile_kernels

_Kind = cu.CUgraphConditionalNodeType
_ANY_CALL_MAY_RUN = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
"""While a stream is captured, other threads, libraries and destructors go on using the driver."""


class RecordingError(CudaError):
    """The driver cannot make a graph of the work. None of it has run."""


def _start_counting(builder: GridBuilder, counter: Value, count: Value) -> Value:
    builder.store(count, counter)
    return count > 0


def _count_down(builder: GridBuilder, counter: Value, _: Value) -> Value:
    return _start_counting(builder, counter, builder.load(I64, counter) - 1)


_DECISIONS: dict[str, Callable[[GridBuilder, Value, Value], Value]] = {
    "start_counting": _start_counting,
    "count_down": _count_down,
    "read_predicate": lambda builder, address, _: builder.load(U8, address).ne(0),
    "read_index": lambda builder, address, last: builder.minimum(
        builder.load(U32, address), last.convert(U32)
    ),
}
"""What a conditional node does next, from an address and a number."""


@functools.cache
def _deciders(context: Context) -> dict[str, LoadedKernel]:
    code = ir.KernelModule(ptx_target(context.architecture))
    # The driver supplies it when it loads the code.
    set_conditional = code.external("cudaGraphSetConditional", [I64, I32])
    for name, decide in _DECISIONS.items():
        builder = GridBuilder(code, name, 3, 1)
        condition, address, number = builder.parameters
        decision = decide(builder, address, number.convert(I64))
        builder.call(set_conditional, condition.convert(I64), decision.convert(I32))
    return compile_kernels(code, context)


class Recording:
    """A graph in the making. What is launched on the stream `handle` is added to it, and does not run."""

    def __init__(self, context: Context, graph: Any, handle: Any) -> None:
        self._context = context
        self._graph = graph
        self.handle = handle
        self.ends_with_kernel = False
        """Whether the latest node is a program's kernel. Whoever launches on the stream keeps it true."""

    def _new_condition(self) -> Any:
        return check(cu.cuGraphConditionalHandleCreate(self._graph, self._context.handle, 0, 0))

    def _decide(self, name: str, condition: Any, address: int, number: int = 0) -> None:
        _deciders(self._context)[name].launch(self.handle, 1, [int(condition), address, number])

    def _add_conditional(self, condition: Any, kind: Any, bodies: Sequence[Record]) -> None:
        parameters = cu.CUgraphNodeParams()
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        parameters.conditional.handle = condition
        parameters.conditional.type = kind
        parameters.conditional.size = len(bodies)
        parameters.conditional.ctx = self._context.handle
        information = cu.cuStreamGetCaptureInfo(self.handle)
        check(information)
        earlier = information[4]
        node = check(cu.cuGraphAddNode(self._graph, earlier, None, len(earlier), parameters))
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        check(cu.cuStreamUpdateCaptureDependencies(self.handle, [node], None, 1, replace))
        self.ends_with_kernel = False
        for graph, body in zip(list(parameters.conditional.phGraph_out), bodies, strict=True):
            with _recording(self._context, graph) as inner:
                body(inner)

    def _loop(self, condition: Any, body: Record, decision: str, address: int) -> None:
        def trip(inner: Recording) -> None:
            body(inner)
            inner._decide(decision, condition, address)

        self._add_conditional(condition, _Kind.CU_GRAPH_COND_TYPE_WHILE, [trip])

    def repeat(self, count: int, counter: int, body: Record) -> None:
        """Add a counted loop. `counter` is the address of 8 bytes that the body leaves alone."""
        condition = self._new_condition()
        self._decide("start_counting", condition, counter, count)
        self._loop(condition, body, "count_down", counter)

    def repeat_while(self, predicate: int, body: Record) -> None:
        """Add a loop that runs for as long as the byte at an address is not zero."""
        condition = self._new_condition()
        self._decide("read_predicate", condition, predicate)
        self._loop(condition, body, "read_predicate", predicate)

    def switch(self, index: int, branches: Sequence[Record]) -> None:
        """Add a choice by the 32 bits at an address. Any number out of range picks the last branch."""
        condition = self._new_condition()
        self._decide("read_index", condition, index, len(branches) - 1)
        self._add_conditional(condition, _Kind.CU_GRAPH_COND_TYPE_SWITCH, branches)


Record = Callable[[Recording], object]

_idle_streams: dict[Context, list[Any]] = {}


@contextmanager
def _recording(context: Context, graph: Any) -> Iterator[Recording]:
    idle = _idle_streams.setdefault(context, [])
    try:
        stream = idle.pop()
    except IndexError:
        stream = new_stream()
    check(cu.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, _ANY_CALL_MAY_RUN))
    try:
        yield Recording(context, graph, stream)
    finally:
        ended = cu.cuStreamEndCapture(stream)
        idle.append(stream)
    check(ended)


class Graph:
    """Recorded work that can be replayed. Use it inside the context, from one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._instance: _Instance | None = None

    def record(self, record: Record) -> None:
        """Replace the contents. Replays that are pending keep the old ones."""
        try:
            graph = check(cu.cuGraphCreate(0))
            with _recording(self._context, graph) as recording:
                record(recording)  # If this fails, ending the capture may already have destroyed the graph.
            try:
                if self._instance is None or cu.cuGraphExecUpdate(self._instance.handle, graph)[0]:
                    self._instance = _Instance(self._context, graph)
            finally:
                check(cu.cuGraphDestroy(graph))
        except CudaError as error:
            raise RecordingError(str(error)) from error

    def replay(self, stream: Any) -> None:
        assert self._instance
        check(cu.cuGraphLaunch(self._instance.handle, stream))


class _Instance:
    def __init__(self, context: Context, graph: Any) -> None:
        self.handle = check(cu.cuGraphInstantiate(graph, 0))
        context.release_with(self, cu.cuGraphExecDestroy, self.handle)
