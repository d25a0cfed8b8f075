"""States a `pairwise_fold` as a problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from codegen.tensor.expression import Expression, Placeholder
from codegen.tensor.index import ZERO, Axis, Index, flatten
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import Ceilings, Fold, Mix, PairProduct, PairwiseFold, Softmax
from codegen.tensor.problems import Store
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.pairwise import split_operands
from xla_backend.lowering import elements, products, types

ResultStores = Callable[[int, Index, Expression], list[Store]]
"""Takes the number of a result, a row-major position and a value. A result that nothing uses has no store."""


def pairwise_problem(hero: Instruction, values: elements.Elements, stores_of: ResultStores) -> PairwiseFold:
    form = hero.attributes.pairwise
    operands = split_operands(form, hero.operands)
    type = types.register_type(hero.result_shapes[0].element_type)
    part = Axis(form.parts)
    *batch, kept, folded = map(Axis, form.extents)

    def at(operand: Instruction, *last: Axis) -> Expression:
        pairs = zip((*batch, *last), operand.dimensions, strict=True)
        return values.at(operand, [axis.index if size > 1 else ZERO for axis, size in pairs])

    def stores(number: int, total: Expression, width: Sequence[Axis] = (), side: Axis = kept) -> list[Store]:
        is_divided = side is folded or "cross" not in form.folds
        return stores_of(number, flatten([*[part] * is_divided, *batch, side, *width]), total)

    def short_product(left: Instruction, right: Instruction) -> PairProduct:
        depth = Axis(left.dimensions[-1])
        return PairProduct(
            depth=depth,
            kept=at(left, kept, depth),
            folded=at(right, folded, depth),
            format=products.format_of(left),
            value=Placeholder(type),
        )

    short_products = [short_product(*pair) for pair in operands.factors]
    scalars = [*(x.value for x in short_products), *(at(x, kept, folded) for x in operands.inputs)]
    terms, *scoring = hero.computations
    softmax = None
    if scoring:
        weight, peak, mass = (Placeholder(type) for _ in range(3))
        (score,) = elements.call(scoring[0], scalars)
        softmax = Softmax(
            score=score, weight=weight, peak=peak, mass=mass, stores=stores(0, peak) + stores(1, mass)
        )
        scalars.append(weight)
    folds = []
    mixes: dict[str, list[Mix]] = {"mix": [], "cross": []}
    matrices = iter(operands.matrices)
    pairs = zip(form.folds, elements.call(terms, scalars), strict=True)
    for number, (kind, term) in enumerate(pairs, 2 * len(scoring)):
        total = Placeholder(type)
        if kind == "add" or kind == "maximum":
            folds.append(Fold(kind=kind, term=term, total=total, stores=stores(number, total)))
            continue
        matrix = next(matrices)
        width = Axis(matrix.dimensions[-1])
        contracted, side = (folded, kept) if kind == "mix" else (kept, folded)
        mixes[kind].append(
            Mix(
                term=term,
                width=width,
                matrix=at(matrix, contracted, width),
                format=products.format_of(matrix),
                total=total,
                stores=stores(number, total, [width], side),
            )
        )
    ceilings = None
    if operands.ceilings is not None:
        blocks = [Axis(ceil_divide(axis.extent, form.block)) for axis in (kept, folded)]
        ceilings = Ceilings(
            kept_block=blocks[0],
            folded_block=blocks[1],
            value=at(operands.ceilings, *blocks),
            covers_matrices=form.covers_matrices,
        )
    return PairwiseFold(
        part=part,
        batch=batch,
        kept=kept,
        folded=folded,
        block=form.block,
        type=type,
        products=short_products,
        softmax=softmax,
        folds=folds,
        mixes=mixes["mix"],
        crosses=mixes["cross"],
        ceilings=ceilings,
        keeps_subnormals=products.keeps_subnormals(hero),
    )
