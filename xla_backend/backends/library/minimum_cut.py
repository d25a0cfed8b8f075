"""Splits the nodes of a hypergraph in two, so that the nets with nodes on both sides cost least."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

_Room = dict[Hashable, dict[Hashable, float]]
"""How much more may flow from one vertex to another."""


@dataclass(frozen=True, eq=False)
class Net:
    """An edge that joins any number of nodes."""

    cost: int
    nodes: dict[Hashable, None]
    """An ordered set."""


def source_side(nets: Sequence[Net], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The fewest nodes, the source among them, whose separation from the sink costs least.

    A net becomes an edge of its cost that all of its nodes lead into and out of, and Dinic's algorithm
    finds the maximum flow. The result also holds some vertices that stand for nets.
    """
    room: _Room = collections.defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float) -> None:
        room[start][end], room[end][start] = capacity, 0

    for net in nets:
        entrance, exit_ = object(), object()
        connect(entrance, exit_, net.cost)
        for node in net.nodes:
            connect(node, entrance, math.inf)
            connect(exit_, node, math.inf)
    while sink in (distances := _distances(room, source)):
        _fill_shortest_paths(room, distances, source, sink)
    return set(distances)


def _distances(room: _Room, source: Hashable) -> dict[Hashable, int]:
    """How many edges with room lie between the source and each vertex that it can reach."""
    distances = {source: 0}
    reached = [source]
    for vertex in reached:
        for neighbour, capacity in room[vertex].items():
            if capacity and neighbour not in distances:
                distances[neighbour] = distances[vertex] + 1
                reached.append(neighbour)
    return distances


def _fill_shortest_paths(
    room: _Room, distances: dict[Hashable, int], source: Hashable, sink: Hashable
) -> None:
    untried = {
        vertex: [x for x in room[vertex] if distances.get(x) == distance + 1]
        for vertex, distance in distances.items()
    }
    path = [source]
    while path:
        vertex = path[-1]
        onward = untried[vertex]
        if vertex == sink:
            edges = list(itertools.pairwise(path))
            flow = min(room[start][end] for start, end in edges)
            for start, end in edges:
                room[start][end] -= flow
                room[end][start] += flow
            path = [source]
        elif not onward:
            path.pop()
        elif room[vertex][onward[-1]] and (onward[-1] == sink or untried[onward[-1]]):
            path.append(onward[-1])
        else:
            onward.pop()
