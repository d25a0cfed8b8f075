"""The problem of folding an array over pairs, such as attention's scores, without ever storing it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from codegen.ir import Type, Value
from codegen.math.primitives import clamp
from codegen.targets.costs.passes import PassCosts
from codegen.targets.units import Format
from codegen.tensor.expression import Expression, Placeholder
from codegen.tensor.index import Axis
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Store

UNDERFLOW = {32: -110.0, 64: -750.0}
"""For each width of float, a number below which the exponential is zero."""
PLAINLY_HIDDEN = -1000.0
"""Lower scores come from a mask. Blocks with such ceilings are best left until the peaks are known."""
IDENTITIES = {"add": 0.0, "maximum": -math.inf}
"""What each kind of fold starts from."""


def nearest_finite(peak: Value) -> Value:
    """A peak as a weight takes it."""
    largest = float(np.finfo(f"f{peak.type.element_bytes}").max)
    return clamp(peak, -largest, largest)


@dataclass(frozen=True, kw_only=True, eq=False)
class PairProduct:
    """A short product: at each pair, `value` is the sum of `kept * folded` over `depth`.

    Its bits must not depend on which factor is on the kept side, since a gradient compares them.
    """

    depth: Axis
    kept: Expression
    folded: Expression
    format: Format
    """How both factors are held."""
    value: Placeholder


@dataclass(frozen=True, kw_only=True, eq=False)
class Fold:
    """A sum or a maximum of `term` along the folded side. The stores read `total`."""

    kind: Literal["add", "maximum"]
    term: Expression
    total: Placeholder
    stores: Sequence[Store]


@dataclass(frozen=True, kw_only=True, eq=False)
class Mix:
    """A product that contracts the folded side: at each point of `width`, the sum of `term * matrix`.

    The term has the type of the sums, and may be rounded to the matrix's format. The stores read `total`.
    """

    term: Expression
    width: Axis
    matrix: Expression
    format: Format
    total: Placeholder
    stores: Sequence[Store]


@dataclass(frozen=True, kw_only=True, eq=False)
class Softmax:
    """Gives the terms a `weight`, `exp(score - peak)`. A line's peak is its highest score, or NaN if any is.

    In that difference, an infinite peak counts as the nearest finite number. Every term is proportional to
    the weight, and is summed. So a schedule may use the peak so far, and rescale its totals when that rises.
    The stores read `peak` and `mass`, the sum of the weights.
    """

    score: Expression
    weight: Placeholder
    peak: Placeholder
    mass: Placeholder
    stores: Sequence[Store]


@dataclass(frozen=True, kw_only=True, eq=False)
class Ceilings:
    """Tells which blocks of pairs may be skipped. `value` depends on the batch and on the blocks' numbers.

    A block changes no total if `value - peak < UNDERFLOW` for each of its lines, where the peak may be that
    of any scores of the line. Without a softmax, the peak is zero.
    """

    kept_block: Axis
    folded_block: Axis
    value: Expression
    covers_matrices: bool = True
    """If not, that holds only for a block in which the matrices are finite."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PairwiseFold:
    """At each point of `part`, `batch` and `kept`, which is a *line*, some totals along `folded`.

    Terms and scores are functions of the products' values and of other arrays. The pairs are cut into square
    blocks. A part takes every `part.extent`-th block of the folded side, from its own number on.
    """

    part: Axis
    batch: Sequence[Axis]
    kept: Axis
    folded: Axis
    block: int
    """The side of a block: a power of two, and at least 16. Blocks at the ends are cut short."""
    type: Type
    """That of all products, terms and totals."""
    products: Sequence[PairProduct]
    softmax: Softmax | None
    folds: Sequence[Fold]
    mixes: Sequence[Mix]
    crosses: Sequence[Mix] = ()
    """Mixes that contract the kept side, which only CPUs take. With any, there is no softmax, and the parts
    take blocks of the kept side. Only the crosses' stores then depend on the part."""
    ceilings: Ceilings | None
    keeps_subnormals: bool
    """Whether products must not treat a subnormal as zero."""

    @property
    def may_flush_terms(self) -> bool:
        """Whether the terms' arithmetic may do so. A plain fold could consist of nothing but subnormals."""
        return not self.keeps_subnormals and (self.softmax is not None or not self.folds)


def part_count(extents: Sequence[int], block: int, has_crosses: bool, costs: PassCosts) -> int:
    """Enough parts for many threads or groups. The extents are the batch's, the kept and the folded one."""
    *batch, kept, folded = extents
    if has_crosses:
        tasks, most = math.prod(batch), ceil_divide(kept, block) // costs.fewest_crossed_blocks
    else:
        tasks = math.prod(batch) * ceil_divide(kept, costs.pair_block)
        most = ceil_divide(folded, block) // costs.fewest_part_blocks
    return max(1, min(costs.wanted_pair_tasks // tasks, most))
