"""The kinds of kernel, stated without loop order, tiles or threads. No axis is empty."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from codegen.ir import Value
from codegen.tensor.expression import Buffer, Expression, Placeholder
from codegen.tensor.index import Axis, Index

if TYPE_CHECKING:
    from codegen.tensor.convolution import Convolution

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Joins earlier values with later ones, lane by lane."""

MOST_RUNNING_TERMS = 256
"""About the most terms that a float total takes one after another, which bounds its rounding error. It is a
power of two."""


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Expression


@dataclass(frozen=True, kw_only=True)
class Map:
    """Do the stores at every point, in any order. At each point all reads precede all stores."""

    axes: Sequence[Axis]
    stores: Sequence[Store]


@dataclass(frozen=True, kw_only=True)
class Reduce:
    """At each point of `axes`, fold `inputs` over `reduced`, and do the stores, which read `totals`."""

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
    """Done at every point of all the axes."""
    join_cost: int = 2
    """About the instructions that `accumulate` takes."""
    is_ordered: bool = False
    """Whether `combine` takes only neighbours, the earlier on its left. It is then `accumulate` too."""


@dataclass(frozen=True, kw_only=True)
class Product:
    """The stores read `total`, the sum of `lhs * rhs` over `reduced`.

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
    is_paired: bool = False
    """Whether `lhs` and `rhs` each hold the factors of two terms, as the signed halves of a word."""
    in_pairs: Product | None = None
    """The same product in that form, if it has one. A schedule may take either."""


@dataclass(frozen=True, kw_only=True)
class Scatter:
    """For each point of `ordered`, in row-major order: where `guard` holds, do the stores over `window`.

    The stores may read the elements that they replace.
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


@dataclass(frozen=True, kw_only=True)
class Scan:
    """The stores read `totals`, the fold of `inputs` along `scanned` up to and including that point."""

    axes: Sequence[Axis]
    scanned: Axis
    inputs: Sequence[Expression]
    combine: Combine
    totals: Sequence[Placeholder]
    stores: Sequence[Store]
    rounds: bool = False
    """Whether `combine` does, so that a long scan has to go in blocks."""


@dataclass(frozen=True, kw_only=True)
class Argsort:
    """At each point of `axes`, write a row of `output`: the first `count` positions along `sorted`, in the
    stable order of their `keys`.

    `precedes` compares two elements' keys. Without it keys are unsigned, and the first is most significant.
    """

    axes: Sequence[Axis]
    sorted: Axis
    keys: Sequence[Expression]
    precedes: Callable[[Sequence[Value], Sequence[Value]], Value] | None
    count: int
    output: Buffer


@dataclass(frozen=True, kw_only=True)
class Fourier:
    """At each point of `axes`, the stores read `totals`, the unscaled transform of `inputs` along `source`,
    at the frequency `result`. Both are a real and an imaginary part. The length has small factors only."""

    axes: Sequence[Axis]
    source: Axis
    result: Axis
    is_inverse: bool
    inputs: Sequence[Expression]
    totals: Sequence[Placeholder]
    stores: Sequence[Store]


Problem: TypeAlias = "Fourier | Map | Reduce | Product | Scatter | Scan | Argsort | Convolution"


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
