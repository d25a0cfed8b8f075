"""Finds the regions of a computation that are worth running tile by tile, and makes each a tiled call.

Each instruction gets a phase: its operands' latest, plus one unless it needs only the same tile of them.
The connected instructions of one phase are a region, and nothing outside lies between two of its members.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.tiling.cuts import Cut, Piece, cut_of, on_tile

_REMADE = frozenset({"broadcast_in_dim", "iota", "reshape"})
_COPIED = _REMADE | {"get_tuple_element"}
"""Ops that belong to no region: whoever needs one has a copy."""


def _largest_array(instruction: Instruction) -> int:
    return max(x.shape.byte_size for x in (instruction, *instruction.operands))


def _tile_counts(dimensions: Sequence[int]) -> Iterator[int]:
    """The numbers of equal boxes that an array splits into, ascending."""
    outer = 1
    for size in dimensions:
        small = [factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0]
        yield from (outer * factor for factor in sorted({*small, *(size // factor for factor in small)})[1:])
        outer *= size


class _Regions:
    """The regions of a computation for one count of tiles. Arrays of `large` bytes make one worthwhile."""

    def __init__(self, computation: Computation, count: int, large: int, costs: PassCosts) -> None:
        self.computation = computation
        self.count = count
        self.costs = costs
        self.cuts: dict[Instruction, Cut] = {}
        self.sources: dict[Instruction, Instruction | None] = {}
        """For each value that tiles compute, the member that it is or is a copied view of."""
        phases: dict[Instruction, int] = {}
        links: dict[Instruction, list[Instruction]] = collections.defaultdict(list)
        for x in computation.instructions:
            cut = self._cut(x)
            tiled = [
                (y, cut is not None and cut.pieces[number].count == count and y in self.sources)
                for number, y in enumerate(x.operands)
            ]
            phases[x] = max((phases[y] + (not is_tiled) for y, is_tiled in tiled), default=0)
            if cut is None:
                continue
            self.cuts[x] = cut
            feeding = [self.sources[y] for y, is_tiled in tiled if is_tiled]
            members = [y for y in feeding if y is not None and phases[y] == phases[x]]
            if x.opcode in _COPIED:
                self.sources[x] = members[0] if members else None
                continue
            if not cut.is_partial:
                self.sources[x] = x
            for member in members:
                links[x].append(member)
                links[member].append(x)
        self.regions = [x for x in self._components(links) if self._is_worthwhile(x, links, large)]

    def _cut(self, x: Instruction) -> Cut | None:
        if x.opcode != "get_tuple_element":
            return cut_of(x, self.count, self.costs)
        if x.operands[0] not in self.sources:
            return None
        shape = self.cuts[x.operands[0]].shape.tuple_shapes[x.attributes.index]
        return Cut(shape, [Piece((), self.count, 1)])

    def _components(self, links: dict[Instruction, list[Instruction]]) -> Iterator[list[Instruction]]:
        """The connected sets of linked instructions, each in the computation's order."""
        positions = {x: number for number, x in enumerate(self.computation.instructions)}
        seen: set[Instruction] = set()
        for first in links:
            if first not in seen:
                seen.add(first)
                region = [first]
                for member in region:
                    new = [x for x in dict.fromkeys(links[member]) if x not in seen]
                    seen.update(new)
                    region += new
                yield sorted(region, key=positions.__getitem__)

    def _is_worthwhile(
        self, region: list[Instruction], links: dict[Instruction, list[Instruction]], large: int
    ) -> bool:
        """Whether a large array would otherwise go through memory between two passes over it."""
        big = [x for x in region if _largest_array(x) >= large]
        passes = [x for x in big if x.opcode in ("argsort", "dft", "dot_general", "reduce")]
        order = {x: number for number, x in enumerate(region)}
        last = max((order[x] for x in big), default=0)
        feeds_a_pass = any(order[x] < last and any(order[y] > order[x] for y in links[x]) for x in passes)
        return (
            feeds_a_pass
            and (len(passes) > 1 or passes[0].opcode != "dot_general")
            and any(map(traits.is_hero, passes))
        )

    # Building the calls

    def _call(self, region: Sequence[Instruction], outputs: Sequence[Instruction]) -> Instruction:
        """The tiled call that computes a region's outputs."""
        members = set(region)
        inside: dict[Instruction, Instruction] = {}
        parameters: dict[tuple[Instruction, Piece], Instruction] = {}

        def take(value: Instruction, piece: Piece) -> Instruction:
            is_tiled = piece.count == self.count and value in self.sources
            if is_tiled and (value.opcode in _REMADE or self.sources[value] in members):
                return compute(value)
            if (constant := traits.splat_value(value)) is not None:
                return ops.full(Shape(value.element_type, piece.dimensions), constant)
            if (value, piece) not in parameters:
                parameters[value, piece] = ops.parameter(Shape(value.element_type, piece.dimensions))
            return parameters[value, piece]

        def compute(x: Instruction) -> Instruction:
            if x not in inside and x.opcode == "iota":
                axis = x.attributes.iota_dimension
                counts = ops.iota(Shape(x.element_type, (x.dimensions[axis],)), 0)
                spread = ops.broadcast(counts, x.dimensions, [axis])
                cut = cut_of(spread, self.count, self.costs) if spread is not counts else None
                tile = self.cuts[x].shape.dimensions
                if tile[axis] == x.dimensions[axis]:
                    inside[x] = on_tile(x, self.cuts[x], [])
                else:
                    piece = cut.pieces[0] if cut else Piece(tile, self.count, 1)
                    inside[x] = ops.broadcast(take(counts, piece), tile, [axis])
            elif x not in inside:
                inside[x] = on_tile(x, self.cuts[x], list(map(take, x.operands, self.cuts[x].pieces)))
            return inside[x]

        order = list(map(compute, region))
        results = [
            ops.get_tuple_element(inside[x.operands[0]], x.attributes.index)
            if x.opcode == "get_tuple_element"
            else inside[x]
            for x in outputs
        ]
        body = Computation(parameters.values(), results, order)
        operands = [value for value, _ in parameters]
        call = ops.tiled_call(body, self.count, operands, [piece.repeat for _, piece in parameters])
        return call.changed(location=next(filter(traits.is_hero, region)).location)

    def _outputs(
        self, region: Sequence[Instruction], users: dict[Instruction, list[Instruction]]
    ) -> list[Instruction]:
        """The values of a region that something outside it needs."""
        members, results = set(region), set(self.computation.results)

        def escapes(x: Instruction) -> bool:
            leaving = (escapes(y) if y.opcode in _COPIED else y not in members for y in users[x])
            return x in results or any(leaving)

        return [value for x in region for value in (users[x] if x.shape.is_tuple else [x]) if escapes(value)]

    def result(self) -> Computation:
        computation = self.computation
        users = self.computation.users()
        replaced: dict[Instruction, Instruction] = {}
        for region in self.regions:
            outputs = self._outputs(region, users)
            for value, tiles in zip(outputs, ops.unpack(self._call(region, outputs)), strict=True):
                source = value.operands[0] if value.opcode == "get_tuple_element" else value
                if self.cuts[source].is_partial:
                    (tiles,) = ops.unpack(ops.reduce([tiles], source.operands[1:], [0], *source.computations))
                replaced[value] = ops.reshape(tiles, value.dimensions)
        # A call takes the place of its region's last member.
        members = set(itertools.chain(*self.regions))
        places = {region[-1] for region in self.regions} & replaced.keys()
        staying = (x for x in computation.instructions if x not in members or x in places)
        roots = [x for x in staying if x.opcode not in _COPIED]
        return substitute(computation, replaced, order=roots)


@dataclass(frozen=True)
class RowTiling(ComputationPass):
    """Picks counts of tiles that suit the large products and reductions, and makes regions tiled calls."""

    costs: PassCosts
    cache_bytes: int
    """The size of the cache that is private to a core."""

    def enters(self, instruction: Instruction) -> bool:
        return instruction.opcode in ("call", "case", "while")

    def _tile_count(self, hero: Instruction) -> int | None:
        """The fewest tiles that fit the cache several times over, or else the most that the op allows."""
        best = None
        for count in _tile_counts(hero.result_dimensions):
            cut = cut_of(hero, count, self.costs) if count >= self.costs.fewest_tiles else None
            if cut is not None and not cut.is_partial:
                best = count
                if _largest_array(hero) <= count * self.cache_bytes // self.costs.tiles_per_cache:
                    break
        smallest = self.cache_bytes // self.costs.most_tiles_per_cache
        return best if best and smallest <= _largest_array(hero) // best <= self.cache_bytes else None

    def run_on(self, computation: Computation) -> Computation:
        large = self.costs.caches_per_tiled_array * self.cache_bytes
        candidates = (x for x in computation.instructions if x.opcode in ("dft", "dot_general", "reduce"))
        heroes = [x for x in candidates if _largest_array(x) >= large]
        # Products come first, since their tiles suit reductions too but not the other way round.
        heroes.sort(key=lambda hero: (hero.opcode != "dot_general", -_largest_array(hero)))
        distinct = {(hero.opcode, hero.shape, hero.operands[0].shape): hero for hero in heroes}
        counts = dict.fromkeys(filter(None, map(self._tile_count, distinct.values())))
        for count in list(counts)[: self.costs.most_tile_counts]:
            regions = _Regions(computation, count, large, self.costs)
            computation = regions.result() if regions.regions else computation
        return computation
