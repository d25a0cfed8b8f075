"""The cost model, which weighs the passes over a plane against storing it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from transfer.element_type import F64, Kind
from xla_backend.hlo import opcodes
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering.elementwise import elementwise_cost
from xla_backend.passes.pairwise.digits import Layout, Unsuited, View, joined, layout_before, volume
from xla_backend.passes.pairwise.passes import FoldPasses, Group, roots_of
from xla_backend.passes.pairwise.seeds import VIEWS
from xla_backend.passes.pairwise.terms import BOTH_SIDES, HALVES, Terms


def _work(terms: Terms, roots: Iterable[Instruction], widths: Iterable[Layout]) -> float:
    """The work for each pair of computing some terms, and of mixes of such widths."""
    cone = list(terms.cone(roots))
    lengths = [*(terms.products[x].depth for x in cone if x in terms.products), *widths]
    computed = [x for x in cone if x.opcode in opcodes.ELEMENTWISE and not terms.is_input(x)]
    return sum(map(elementwise_cost, computed)) + sum(map(volume, lengths)) * terms.plane.costs.pair_term_work


def _pass_work(terms: Terms, group: Group) -> float:
    costs, roots = terms.plane.costs, roots_of(group)
    staged = [x for x in terms.cone(roots) if x in terms.views and terms.sides[x] == BOTH_SIDES]
    extra = costs.pair_input_work * len(staged) + (costs.online_softmax_work if group[0].score else 0)
    widths = [x.matrix.width for x in group if x.matrix]
    depths = [terms.products[x].depth for x in terms.cone(roots) if x in terms.products]
    held = sum(map(volume, depths)) + max(map(volume, widths), default=0)
    is_precise = terms.type is F64 or terms.precision == "HIGHEST"
    is_slow = is_precise or held > costs.widest_quick_pass
    return (_work(terms, roots, widths) + extra) * (costs.slow_pair_overhead if is_slow else 1)


def _compares_integers(term: Instruction) -> bool:
    """Whether it may compare positions or segments. Random bits are unsigned."""
    return term.opcode == "compare" and term.operands[0].element_type.kind is Kind.SIGNED


def _visible_share(passes: FoldPasses) -> float:
    """A guess at the blocks that count. Comparing the two sides, as a causal mask does, hides about half."""
    terms = passes.terms
    comparisons = (x for x in terms.cone(terms.consumed.values()) if _compares_integers(x))
    if any(terms.sides[x] == BOTH_SIDES for x in comparisons):
        return min(1.0, 0.5 + 0.5 * passes.block / min(terms.extents(0)[-2:]))
    return 1.0


def _lies_in_rows(view: View, inner: Layout) -> bool:
    """Whether a matrix is stored, rather than computed or dequantised, and has its inner digits last."""
    value, layout = view
    try:
        while value.opcode in VIEWS or value.opcode == "convert":
            value, layout = value.operands[0], layout_before(value, layout)
    except Unsuited:
        return False
    inner = joined(inner)
    return value.opcode not in opcodes.ELEMENTWISE and layout[len(layout) - len(inner) :] == inner


def _is_worth_streaming(passes: FoldPasses, groups: Sequence[Group]) -> bool:
    """A few lines store little. They gain from one pass over a long side that a mask may cut short.

    On a grid, a softmax gains without a mask too, since it takes no pass of its own.
    """
    terms, costs = passes.terms, passes.costs
    if len(groups) > 1 or not (passes.ceilings.masks or (passes.is_for_grid and groups[0][0].score)):
        return False
    kept = groups[0][0].kept
    matrices = [(x.factors[1 - kept], x.depth) for x in terms.products.values()]
    matrices += [(x.matrix.view, x.matrix.width) for x in groups[0] if x.matrix]
    *batch, lines, folded = terms.extents(kept)
    types = {x.element_type for dot in terms.dots for x in dot.operands}
    if lines > costs.most_plain_streamed_lines and (types - {*HALVES} or terms.precision == "HIGHEST"):
        return False
    row_bytes = sum(volume(inner) * view.value.element_type.byte_size for view, inner in matrices)
    is_long = folded >= costs.shortest_streamed_side and row_bytes >= costs.fewest_streamed_row_bytes
    is_long &= math.prod(batch) * folded * row_bytes >= costs.fewest_streamed_bytes
    return is_long and all(_lies_in_rows(View(x, joined(layout)), inner) for (x, layout), inner in matrices)


def _allowance(terms: Terms, sparing: float) -> float:
    """The more memory a plane spares, the more time it may take. One that reads as much spares none."""
    costs = terms.plane.costs
    if any(x.value.shape.element_count >= volume(terms.plane.layout) for x in terms.views.values()):
        return 1
    return 1 + max(sparing - costs.negligible_sparing, 0) / costs.sparing_worth_twice_the_time


def is_worthwhile(passes: FoldPasses, groups: Sequence[Group]) -> bool:
    terms, costs = passes.terms, passes.costs
    if not terms.products and any(terms.sides[x] == BOTH_SIDES for x in terms.views):
        return False  # It is a stored array in another form, which a product decodes better itself.
    if passes.is_streamed:
        return _is_worth_streaming(passes, groups)
    shorter = min(terms.extents(0)[-2:])
    widths = [x.width for x in terms.consumed if x.matrix]
    inner = [*widths, *(x.depth for x in terms.products.values())]
    stored = _work(terms, terms.consumed.values(), widths) + costs.pair_storing * len(terms.consumed)
    share = _visible_share(passes) * costs.pair_tile_overhead + costs.pair_line_work / shorter
    remade = sum(_pass_work(terms, x) for x in groups) * share
    return remade <= stored * _allowance(terms, shorter / max(map(volume, inner)))
