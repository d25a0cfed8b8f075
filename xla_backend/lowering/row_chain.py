"""States several fusions as one chain of row-wise problems."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.tensor.expression import Buffer
from codegen.tensor.index import volume
from codegen.tensor.problems import Reduce, RowChain
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering.fusion import FusionLowering


def origin(value: Instruction) -> tuple[Instruction, int]:
    """The instruction that makes a value's elements, in the same order, and the number of its result."""
    while value.opcode == "reshape":
        value = value.operands[0]
    if value.opcode == "get_tuple_element":
        return value.operands[0], value.attributes.index
    return value, 0


def row_chain(lowerings: Sequence[FusionLowering], outputs: Sequence[Instruction] = ()) -> RowChain:
    """The fusions as one problem. The first is a reduction, which says what the rows are."""
    first = lowerings[0].problem
    assert isinstance(first, Reduce)
    results = {(x.fusion, number): buffer for x in lowerings for number, buffer in enumerate(x.results)}
    sources: dict[Buffer, Buffer] = {}
    for lowering in lowerings:
        for buffer, operand in zip(lowering.operands, lowering.fusion.operands, strict=True):
            if origin(operand) in results:
                sources[buffer] = results[origin(operand)]
    return RowChain(
        rows=volume(first.axes),
        columns=volume(first.reduced),
        problems=[lowering.problem for lowering in lowerings],
        sources=sources,
        outputs=[results[origin(output)] for output in outputs],
    )
