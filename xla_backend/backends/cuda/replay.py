"""Puts steps into the GPU's queue at once, loops and branches included."""

from __future__ import annotations

import collections
import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from codegen.targets.costs.libraries import LibraryCosts
from codegen.tensor.integers import round_up
from stream_executor.cuda.driver import ALIGNMENT, Context
from stream_executor.cuda.graphs import Graph, Recording
from stream_executor.cuda.kernels import LoadedKernel, places_in
from stream_executor.cuda.solver import Routine
from xla_backend.backends.cuda.library_calls import LibraryCall, library_call_of
from xla_backend.backends.cuda.plans import LibraryPlan
from xla_backend.backends.grid.program import Branch, Call, DeviceStep, Launch, Loop, nested_steps

Action = Callable[[Any], object]
"""Launches on the `handle` of a `Recording` or, where there is no control flow, of a `_Direct` stream."""


@dataclass
class _Direct:
    handle: Any
    ends_with_kernel: bool = False


def has_control_flow(steps: Sequence[DeviceStep]) -> bool:
    return any(isinstance(step, Loop | Branch) for step in steps)


def _node_count(steps: Sequence[DeviceStep], costs: LibraryCosts) -> int:
    """About how many nodes a graph of the steps has."""

    def of(step: DeviceStep) -> int:
        if isinstance(step, Loop):
            _, group, rest = _unrolling(step, costs)
            return _node_count(step.condition, costs) + _node_count(step.body, costs) * (group + rest) + 1
        if isinstance(step, Branch):
            return sum(_node_count(branch, costs) for branch in step.branches) + 1
        return len(step.kernels) if isinstance(step, Launch) else 1

    return sum(map(of, steps))


def _unrolling(loop: Loop, costs: LibraryCosts) -> tuple[int, int, int]:
    """How often a group of trips repeats, the trips in a group, and those that follow the last group."""
    if loop.trip_count is None:
        return 0, 1, 0
    nodes = max(_node_count(loop.body, costs), 1)
    if loop.trip_count * nodes <= costs.most_unrolled_nodes:
        return 0, 0, loop.trip_count
    group = max(costs.nodes_per_trip // nodes, 1)
    if loop.swaps:
        group = round_up(group, 2)  # After an even number, all memories are back in their places.
    repeats, rest = divmod(loop.trip_count, group)
    return repeats, group, rest


def own_workspace_bytes(steps: Sequence[DeviceStep], plans: Mapping[LibraryCall, LibraryPlan]) -> int:
    """Enough for any library call among the steps, and for a `Replay` of some that has no temporaries."""
    library_bytes = max((plan.workspace_bytes for plan in plans.values()), default=0)
    counters = sum(isinstance(step, Loop) for step in nested_steps(steps))
    return round_up(library_bytes, ALIGNMENT) + counters * ALIGNMENT


class Replay:
    """Steps that launch as one graph, or one by one if they are few or no graph can hold them.

    Launches read their arguments from one table of addresses, which a call fills in first.
    The temporaries, the libraries' workspace and the loops' counters all lie in one workspace.
    """

    def __init__(
        self,
        functions: Mapping[str, LoadedKernel],
        plans: Mapping[LibraryCall, LibraryPlan],
        context: Context,
        costs: LibraryCosts,
        overlaps: bool,
        entry_count: int,
        steps: Sequence[DeviceStep],
        constants: Mapping[int, int],
        temporaries: Mapping[int, int],
    ) -> None:
        """Of the table's first `entry_count` memories, constants have an address and temporaries a size.

        With `overlaps` each kernel waits by itself for the one before, so a graph may start it early.
        """
        self._functions = functions
        self._plans = plans
        self._context = context
        self._costs = costs
        self._entry_count = entry_count
        loops = [x for x in nested_steps(steps) if isinstance(x, Loop)]
        self._table = (ctypes.c_uint64 * (self._entry_count + 1 + len(loops)))()
        for number, address in constants.items():
            self._table[number] = address
        self._offsets: dict[int, int] = {}
        self.workspace_bytes = 0
        for number, size in temporaries.items():
            self._reserve(number, size)
        self._library_workspace = self._new_entry(max((x.workspace_bytes for x in plans.values()), default=0))
        calls = [library_call_of(step.instruction) for step in steps if isinstance(step, Call)]
        may_record = all(call.suits_graphs for call in calls if isinstance(call, Routine))
        is_long = _node_count(steps, costs) >= costs.fewest_graph_nodes
        self._needs_graph = has_control_flow(steps)
        self._uses_graphs = self._needs_graph or (is_long and may_record)
        self._overlaps = overlaps
        self._run = self._sequence(steps)
        self._graphs: dict[tuple[int, ...], Graph] = {}
        """By the addresses that they hold, the one used longest ago first."""
        self._unrecorded = collections.deque[tuple[int, ...]](maxlen=costs.most_graphs)
        self._lock = threading.Lock()

    def _reserve(self, number: int, size: int) -> None:
        self._offsets[number] = self.workspace_bytes
        self.workspace_bytes += round_up(size, ALIGNMENT)

    def _new_entry(self, size: int) -> int:
        self._reserve(self._entry_count, size)
        self._entry_count += 1
        return self._entry_count - 1

    def launch(self, stream: Any, addresses: list[Any], workspace: int) -> None:
        """Call it inside the context. The addresses are those of the table's first entries."""
        with self._lock:
            key = (workspace, *addresses) if self._uses_graphs else ()
            if not self._uses_graphs or self._is_not_worth_recording(key):
                self._fill_table(addresses, workspace)
                self._run(_Direct(stream))
                return
            graph = self._graphs.pop(key, None)
            if graph is None:
                is_full = len(self._graphs) == self._costs.most_graphs
                graph = self._graphs.pop(next(iter(self._graphs))) if is_full else Graph(self._context)
                self._fill_table(addresses, workspace)
                graph.record(self._run)
            self._graphs[key] = graph
            graph.replay(stream)

    def _is_not_worth_recording(self, key: tuple[int, ...]) -> bool:
        """Once the graphs are too many to keep, as when a caller keeps every result, addresses must recur."""
        has_room = len(self._graphs) < self._costs.most_graphs
        if has_room or self._needs_graph or key in self._graphs or key in self._unrecorded:
            return False
        self._unrecorded.append(key)
        return True

    def _fill_table(self, addresses: list[Any], workspace: int) -> None:
        table = self._table
        table[: len(addresses)] = addresses
        for number, offset in self._offsets.items():
            table[number] = workspace + offset

    # Steps as actions. These refer to the table and not to `self`, so that no cycle delays freeing a program.

    def _sequence(self, steps: Sequence[DeviceStep]) -> Action:
        makers: dict[type, Callable[[Any], Action]] = {
            Launch: self._kernels,
            Call: self._library_call,
            Loop: self._loop,
            Branch: self._branch,
        }
        actions = [makers[type(step)](step) for step in steps]

        def run(queue: Any) -> None:
            for action in actions:
                action(queue)

        return actions[0] if len(actions) == 1 else run

    def _kernels(self, step: Launch) -> Action:
        places = places_in(self._table, step.memories)
        launches = [(self._functions[kernel.name], kernel.group_count) for kernel in step.kernels]
        overlaps = self._overlaps

        def run(queue: Any) -> None:
            for function, group_count in launches:
                launch = (
                    function.launch_early if overlaps and queue.ends_with_kernel else function.launch_from
                )
                launch(queue.handle, group_count, ctypes.addressof(places))
                queue.ends_with_kernel = not isinstance(queue, _Direct)  # Only a graph gains by early starts.

        return run

    def _library_call(self, step: Call) -> Action:
        plan = self._plans[library_call_of(step.instruction)]
        numbers = [*step.operands, *step.results]
        table, workspace = self._table, self._library_workspace

        def run(queue: Any) -> None:
            plan.launch(queue.handle, [table[x] for x in numbers], table[workspace])
            queue.ends_with_kernel = False

        return run

    def _branch(self, step: Branch) -> Action:
        table = self._table
        branches = list(map(self._sequence, step.branches))
        return lambda recording: recording.switch(table[step.index], branches)

    def _loop(self, step: Loop) -> Action:
        return self._open_loop(step) if step.trip_count is None else self._counted_loop(step, step.trip_count)

    def _open_loop(self, step: Loop) -> Action:
        """A loop with a condition. A graph's addresses are fixed, so each trip copies its spares back."""
        table = self._table
        condition = self._sequence(step.condition)
        body = self._sequence([*step.body, *(swap.copy_back for swap in step.swaps)])

        def run(recording: Recording) -> None:
            condition(recording)
            recording.repeat_while(table[step.predicate], lambda inner: (body(inner), condition(inner)))

        return run

    def _counted_loop(self, step: Loop, trip_count: int) -> Action:
        table = self._table
        counter = self._new_entry(8)
        body = self._sequence(step.body)
        copy_back = self._sequence([swap.copy_back for swap in step.swaps])
        repeats, group, rest = _unrolling(step, self._costs)

        def trips(recording: Recording, count: int) -> None:
            for _ in range(count):
                body(recording)
                step.swap_in(table)

        def run(recording: Recording) -> None:
            if repeats:
                recording.repeat(repeats, table[counter], lambda inner: trips(inner, group))
            trips(recording, rest)
            if trip_count % 2:
                step.swap_in(table)
                copy_back(recording)

        return run
