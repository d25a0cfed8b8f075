"""Finds the *planes* of a computation: large arrays over pairs that only folds along a side consume.

A plane starts at a *seed*, such as a short product. Its *members* are all that follows from seeds element by
element, in any arrangement. Those are the arrays that are never stored.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo.attributes import FoldKind, dot_sides
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.pairwise.digits import (
    COLUMNS,
    ROWS,
    SIDES,
    Digit,
    Layout,
    Unsuited,
    View,
    joined,
    layout_after,
    layout_before,
    runs_of,
    sides_of,
    volume,
)
from xla_backend.passes.pairwise.seeds import fold_kind, is_pointwise, is_short_product, seeds_of


@dataclass(frozen=True)
class ShortProduct:
    """A `dot_general` with few terms that has a side of the pairs in each operand."""

    dot: Instruction
    factors: tuple[View, ...]
    """That of the rows, and that of the columns."""
    depth: Layout


@dataclass(frozen=True)
class Consumer:
    """A reduction of a member, or a product that contracts it with a `matrix`."""

    op: Instruction
    member: Instruction
    kind: FoldKind
    folded: Layout
    result: Layout
    matrix: View | None = None
    width: Layout = ()
    """The matrix's own digits."""


def _seed_layout(seed: Instruction) -> Layout:
    """A product's operands give the two sides. Any other seed has them last."""
    if seed.opcode == "dot_general":
        left, right = dot_sides(seed)
        sides = [*[None] * len(left.batching), *[ROWS] * len(left.free), *[COLUMNS] * len(right.free)]
        return joined(map(Digit, seed.dimensions, sides))
    sizes = [size for size in seed.dimensions if size > 1]
    return joined(map(Digit, sizes, [*[None] * (len(sizes) - 2), *SIDES]))


class Plane:
    """The members that are connected to one seed, each with its layout, and their consumers."""

    def __init__(
        self, seed: Instruction, users: Mapping[Instruction, Sequence[Instruction]], costs: PassCosts
    ):
        self.costs = costs
        self.layout = _seed_layout(seed)
        self.members: dict[Instruction, Layout] = {seed: self.layout}
        self.products: dict[Instruction, ShortProduct] = {}
        self.consumers: list[Consumer] = []
        self._users = users
        self._searched: set[Instruction] = set()
        self._inner_digit = functools.cache(lambda number, size: Digit(size))
        """Equal depths and widths share digits, so that two products' views of one matrix are equal."""

    @property
    def is_large(self) -> bool:
        """Whether its sides are long enough for either to be folded."""
        lengths = [volume(digit for digit in self.layout if digit.side == side) for side in SIDES]
        return (
            min(lengths) >= self.costs.fewest_pair_lines and max(lengths) >= self.costs.shortest_folded_side
        )

    def explore(self, results: Sequence[Instruction]) -> None:
        """Find all members and consumers. It raises `Unsuited` if a member is needed whole."""
        pending = list(self.members)
        while pending:
            member = pending.pop()
            if member in results:
                raise Unsuited
            layout = self.members[member]
            if member.opcode == "dot_general":
                self.products[member] = self._short_product(member, layout)
            for found, own in [*self._products_behind(member, layout), *self._followers(member, layout)]:
                if found not in self.members:
                    pending.append(found)
                if joined(self.members.setdefault(found, own)) != joined(own):
                    raise Unsuited
        matrices = [x.matrix for x in self.consumers if x.matrix]
        factors = [view for x in self.products.values() for view in x.factors]
        if any(view.value in self.members for view in (*matrices, *factors)):
            raise Unsuited

    def _followers(self, member: Instruction, layout: Layout) -> Iterator[View]:
        for user in self._users[member]:
            if is_pointwise(user):
                yield View(user, layout_after(user, layout))
            elif user.opcode == "dot_general":
                self.consumers.append(self._mix(user, member, layout))
            elif user.opcode == "reduce" and (kind := fold_kind(user)):
                runs = runs_of(layout, member.dimensions)
                folded = joined(*(runs[axis] for axis in user.attributes.dimensions))
                result = tuple(digit for digit in joined(layout) if digit not in folded)
                if folded:
                    self.consumers.append(Consumer(user, member, kind, folded, result))
                elif kind == "add":  # Of one element, as the gradient of a broadcast along a size of one is.
                    yield View(self._users[user][0], result)
                else:
                    raise Unsuited
            else:
                raise Unsuited

    def _products_behind(self, member: Instruction, layout: Layout) -> Iterator[View]:
        """The other short products that flow into a member, as that of a gradient does."""
        pending = [View(member, layout)]
        while pending:
            value, layout = pending.pop()
            if value is not member and is_short_product(value, self.costs):
                yield View(value, layout)
            elif is_pointwise(value) and value not in self._searched:
                self._searched.add(value)
                pending += [View(operand, layout_before(value, layout)) for operand in value.operands]

    def _inner(self, operand: Instruction, axes: Sequence[int]) -> dict[int, Layout]:
        """Digits for the dimensions of a product's operand that the pairs lack."""
        sized = [axis for axis in axes if operand.dimensions[axis] > 1]
        return {axis: (self._inner_digit(n, operand.dimensions[axis]),) for n, axis in enumerate(sized)}

    def _short_product(self, dot: Instruction, layout: Layout) -> ShortProduct:
        runs = runs_of(layout, dot.dimensions)
        batch_rank = len(dot.attributes.lhs_batching_dimensions)
        free = iter(runs[batch_rank:])
        factors, sides = [], []
        for operand, roles in zip(dot.operands, dot_sides(dot), strict=True):
            depth = self._inner(operand, roles.contracting)
            own = {axis: next(free) for axis in roles.free}
            placed = dict(zip(roles.batching, runs, strict=False)) | depth | own
            factors.append(_placed(operand, placed))
            sides.append(sides_of(joined(*own.values())))
        for left, right in (0, 1), (1, 0):
            if sides[left] <= {ROWS} and sides[right] <= {COLUMNS}:
                return ShortProduct(dot, (factors[left], factors[right]), joined(*depth.values()))
        raise Unsuited

    def _mix(self, dot: Instruction, member: Instruction, layout: Layout) -> Consumer:
        number = dot.operands.index(member)
        matrix = dot.operands[1 - number]
        roles, other = dot_sides(dot)[:: 1 - 2 * number]
        runs = runs_of(layout, member.dimensions)
        batch, folded, free = ([runs[axis] for axis in axes] for axes in roles)
        width = self._inner(matrix, other.free)
        is_narrow = 0 < math.prod(matrix.dimensions[x] for x in other.free) <= self.costs.deepest_pair_product
        if not is_narrow or not all(x.element_type.is_float for x in (dot, *dot.operands)):
            raise Unsuited
        placed = dict(zip(other.batching + other.contracting, batch + folded, strict=True)) | width
        own = joined(*width.values())
        result = joined(*batch, own, *free) if number else joined(*batch, *free, own)
        return Consumer(dot, member, "mix", joined(*folded), result, _placed(matrix, placed), own)


def _placed(value: Instruction, runs: Mapping[int, Layout]) -> View:
    return View(value, joined(*(runs[axis] for axis in sorted(runs))))


def find_planes(computation: Computation, costs: PassCosts) -> Iterator[Plane]:
    """Planes that share no member or consumer, and that need none of one another's members."""
    seeds = seeds_of(computation, costs)
    users = computation.users() if seeds else {}
    tried: set[Instruction] = set()
    taken: set[Instruction] = set()
    for seed in seeds:
        plane = Plane(seed, users, costs)
        if seed in tried or seed in taken or not plane.is_large:
            continue
        try:
            plane.explore(computation.results)
        except Unsuited:
            continue
        finally:
            tried.update(plane.members)
        own = [*plane.members, *(x.op for x in plane.consumers)]
        # Without any product, an ordinary fusion remakes the pairs as well.
        if taken.isdisjoint(own) and (plane.products or any(x.matrix for x in plane.consumers)):
            taken.update(own)
            yield plane
