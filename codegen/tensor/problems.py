"""Problems: what a kernel must compute, with no loop order, tiles or threads. No axis is empty.

Lowering makes one problem of each fusion. Its kind is that of the fusion's hero, the op with loops of its
own, and the hero's consumers are its stores. A schedule then chooses the loops for a target.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from codegen.ir import Value
from codegen.targets.units import WIDE, Formats
from codegen.tensor import factors
from codegen.tensor.expression import Buffer, Choose, Expression, Placeholder, zero
from codegen.tensor.index import Axis, Index

if TYPE_CHECKING:
    from codegen.tensor.convolution import Convolution
    from codegen.tensor.pairwise import PairwiseFold

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Joins earlier values with later ones, lane by lane."""

MOST_RUNNING_TERMS = 256
"""About the most terms that a float total takes one after another, which bounds its rounding error. It is a
power of two."""


def add(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
    """The `Combine` of sums."""
    return [x + y for x, y in zip(earlier, later, strict=True)]


def joining(op: str) -> Combine:
    """The `Combine` of any of the kernel IR's binary ops."""
    return lambda earlier, later: [x.builder.binary(op, x, y) for x, y in zip(earlier, later, strict=True)]


@dataclass(frozen=True)
class Store:
    """A write of one element."""

    buffer: Buffer
    offset: Index
    value: Expression


@dataclass(frozen=True, kw_only=True)
class Map:
    """Elementwise work: do the stores at every point, in any order. At each, all reads precede all stores."""

    axes: Sequence[Axis]
    stores: Sequence[Store]


@dataclass(frozen=True, kw_only=True)
class Reduce:
    """A reduction: at each point of `axes`, fold `inputs` over `reduced`. The stores read `totals`."""

    axes: Sequence[Axis]
    reduced: Sequence[Axis]
    inputs: Sequence[Expression]
    initial: Sequence[Expression]
    accumulate: Combine
    """Joins the totals so far with inputs that come later."""
    combine: Combine | None
    """Joins two partial totals, if the fold may be split. `initial` is then its identity."""
    totals: Sequence[Placeholder]
    stores: Sequence[Store]
    inner_stores: Sequence[Store] = ()
    """Stores that are done at every point of `axes` and `reduced`."""
    join_cost: int = 2
    """About the instructions that `accumulate` takes."""
    is_ordered: bool = False
    """Whether `combine` takes only neighbours, the earlier on its left. It is then `accumulate` too."""
    keeps_subnormals: bool = True
    """Whether the fold must not treat a subnormal input or total as zero."""


@dataclass(frozen=True, kw_only=True)
class Product:
    """A matrix product: the stores read `total`, the sum of `lhs * rhs` over `reduced`.

    `lhs` does not depend on `columns`, nor `rhs` on `rows`.
    """

    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Sequence[Axis]
    reduced: Sequence[Axis]
    lhs: Expression
    rhs: Expression
    total: Placeholder
    stores: Sequence[Store]
    formats: Formats = WIDE
    """How `lhs` and `rhs` are held."""
    keeps_subnormals: bool = False
    """Whether the sum must not treat a subnormal factor or total as zero."""

    @property
    def axes(self) -> list[Axis]:
        """The axes of the result."""
        return [*self.batch, *self.rows, *self.columns]

    def widened(self) -> Product:
        """The same product, with both operands in the type of the sums."""
        lhs = factors.widened(self.lhs, self.formats[0], self.total.type)
        rhs = factors.widened(self.rhs, self.formats[1], self.total.type)
        return replace(self, lhs=lhs, rhs=rhs, formats=WIDE)

    def as_reduction(self) -> Reduce:
        wide = self.widened()
        return Reduce(
            axes=self.axes,
            reduced=self.reduced,
            inputs=[wide.lhs, wide.rhs],
            initial=[zero(self.total.type)],
            accumulate=lambda totals, pair: [totals[0].builder.multiply_add(*pair, *totals)],
            combine=add,
            totals=[self.total],
            stores=self.stores,
            keeps_subnormals=self.keeps_subnormals,
        )

    def transposed(self) -> Product:
        """The same sums, with the two operands' roles exchanged."""
        formats = self.formats[1], self.formats[0]
        return replace(
            self, rows=self.columns, columns=self.rows, lhs=self.rhs, rhs=self.lhs, formats=formats
        )


@dataclass(frozen=True)
class Groups:
    """Runs of positions along the axis `ragged`: one for each point of `axis`, from `start` up to `stop`.

    Both are computed values in `0..ragged.extent`, which depend on `axis` and the batch. The first group
    starts at zero, and each other where the one before stops. Mostly they ascend, but a group that stops
    before it starts is empty, and later ones may then overlap earlier ones.
    """

    axis: Axis
    ragged: Axis
    start: Index
    stop: Index

    def masked(self, factor: Expression) -> Expression:
        """The factor inside the group, and zero outside."""
        position = self.ragged.index
        return Choose([position - self.start, self.stop - 1 - position], factor, zero(factor.type))


@dataclass(frozen=True)
class RaggedProduct:
    """A product in which a term counts only if it, or its row, lies in a group.

    `product` has one axis each of rows, columns and terms. If the terms are ragged, the groups' axis is its
    first batch axis. If the rows are, `rhs` depends on the groups' axis, which is none of the product's: a
    row's total is the sum over the groups that hold it, which is zero if none does. The stores are done at
    every point all the same. A factor outside a group must not reach its sums, even as a NaN.
    """

    product: Product
    groups: Groups

    @property
    def batch(self) -> list[Axis]:
        """The axes whose points each have groups of their own."""
        return [axis for axis in self.product.batch if axis is not self.groups.axis]

    @property
    def has_ragged_rows(self) -> bool:
        return self.groups.ragged not in self.product.reduced

    def as_reduction(self) -> Reduce:
        """The plain way, which does every group's work at every position."""
        product, groups = self.product, self.groups
        reduced = [groups.axis, *product.reduced] if self.has_ragged_rows else product.reduced
        lhs, rhs = groups.masked(product.lhs), groups.masked(product.rhs)
        return replace(product, reduced=reduced, lhs=lhs, rhs=rhs).as_reduction()


@dataclass(frozen=True)
class Joining:
    """How a scatter with an associative body makes its new elements: as `combine(old, updates)`."""

    updates: Sequence[Expression]
    combine: Combine
    ops: Sequence[str]
    """What joins each result: a commutative op such as `add` or `maximum`, or else `replace`."""
    is_exact: bool = False
    """Whether the updates give the same result in any order and grouping."""


@dataclass(frozen=True, kw_only=True)
class Scatter:
    """Updates at computed places, made for each point of `ordered` in row-major order.

    Where `guard` holds, do the stores over `window`. They may read the elements that they replace.
    """

    batch: Sequence[Axis]
    """Points that differ here write different elements."""
    ordered: Sequence[Axis]
    window: Sequence[Axis]
    guard: Expression
    owner: Index | None
    """Points at which this differs write different elements too. It does not depend on `window`."""
    stores: Sequence[Store]
    is_sorted: bool = False
    """Whether windows are equal or apart, and ascend along `ordered`, with those that `guard` skips last."""
    joining: Joining | None = None


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A prefix scan: the stores read `totals`, the fold of `inputs` along `scanned`, that point included."""

    axes: Sequence[Axis]
    scanned: Axis
    inputs: Sequence[Expression]
    combine: Combine
    totals: Sequence[Placeholder]
    stores: Sequence[Store]
    rounds: bool = False
    """Whether `combine` rounds, so that a long scan has to go in blocks."""


@dataclass(frozen=True, kw_only=True)
class Argsort:
    """A stable sort: at each point of `axes`, order the positions along `sorted` by their `keys`.

    The first `count` make a row of `output`. `precedes` compares two elements' keys. Without it keys are
    unsigned, and the first is most significant.
    """

    axes: Sequence[Axis]
    sorted: Axis
    keys: Sequence[Expression]
    precedes: Callable[[Sequence[Value], Sequence[Value]], Value] | None
    count: int
    output: Buffer


@dataclass(frozen=True, kw_only=True)
class Fourier:
    """An unscaled Fourier transform of `inputs` along `source`, whose length has small factors only.

    The stores read `totals`, its value at the frequency `result`. Both are a real and an imaginary part.
    """

    axes: Sequence[Axis]
    source: Axis
    result: Axis
    is_inverse: bool
    inputs: Sequence[Expression]
    totals: Sequence[Placeholder]
    stores: Sequence[Store]


Problem: TypeAlias = (
    "Fourier | Map | Reduce | Product | RaggedProduct | Scatter | Scan | Argsort | Convolution | PairwiseFold"
)


@dataclass(frozen=True, kw_only=True)
class RowChain:
    """Problems that run in order, each of which reads the earlier ones' results only in its own row.

    `codegen.grid.rows.can_run` says whether they do.
    """

    rows: int
    columns: int
    problems: Sequence[Problem]
    sources: Mapping[Buffer, Buffer]
    """For each operand that is an earlier result, that result."""
    outputs: Sequence[Buffer]
    """The results that are stored."""
