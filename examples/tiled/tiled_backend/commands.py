"""Which HLO ops the driver can do, and how. To it, a vector or a scalar is a matrix of one row."""

from collections.abc import Callable
from typing import NamedTuple

import xla_backend as xb
from tiled_backend.driver import Op
from transfer import Shape


class Command(NamedTuple):
    op: Op
    transposed: tuple[bool, ...] = ()
    """For the result and then each operand, whether the driver is to see its transpose. By default not."""


def result_shape(op: xb.Instruction) -> Shape:
    return op.shape.tuple_shapes[0] if op.shape.is_tuple else op.shape


def _product(op: xb.Instruction) -> Command | None:
    left, right = (op.attributes[f"{side}_contracting_dimensions"] for side in ("lhs", "rhs"))
    if len(left) != 1 or op.attributes["lhs_batching_dimensions"]:
        return None
    has_rows, has_columns = (operand.shape.rank == 2 for operand in op.operands[:2])
    # A vector is stored as a row, so it is transposed wherever the product needs a column.
    transposed = (
        has_rows and not has_columns,
        has_rows and left == (0,),
        not has_columns or right == (1,),
    )
    return Command(Op.DENSE if op.opcode == "tiled.dense" else Op.MATMUL, transposed)


def _broadcast(op: xb.Instruction) -> Command:
    is_transposed = op.shape.rank == 2 and op.attributes["broadcast_dimensions"][-1:] == (0,)
    return Command(Op.BROADCAST, (False, is_transposed))


def _sum(op: xb.Instruction) -> Command | None:
    (body,) = op.computations
    if [(x.opcode, set(x.operands)) for x in body.results] != [("add", set(body.parameters))]:
        return None
    return Command(Op.SUM, (op.attributes["dimensions"] == (1,),))


_RULES: dict[str, Callable[[xb.Instruction], Command | None]] = {
    "add": lambda op: Command(Op.ADD),
    "subtract": lambda op: Command(Op.SUBTRACT),
    "multiply": lambda op: Command(Op.MULTIPLY),
    "divide": lambda op: Command(Op.DIVIDE),
    "maximum": lambda op: Command(Op.MAXIMUM),
    "dot_general": _product,
    "tiled.dense": _product,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda op: Command(Op.BROADCAST, (False, op.attributes["permutation"] == (1, 0))),
    "reshape": lambda op: Command(Op.RESHAPE),
    "reduce": _sum,
}


def command_for(op: xb.Instruction) -> Command | None:
    if op.opcode not in _RULES:
        return None
    shapes = [result_shape(op), *(operand.shape for operand in op.operands)]
    are_matrices = all(x.element_type.name == "f32" and x.rank <= 2 and x.element_count for x in shapes)
    return _RULES[op.opcode](op) if are_matrices else None


def fuse_bias(op: xb.Instruction) -> xb.Instruction | None:
    """A pass that makes `x @ weights + bias` one op of the device's own."""
    if [x.opcode for x in (op, *op.operands)] != ["add", "dot_general", "broadcast_in_dim"]:
        return None
    product, bias = op.operands
    is_row = bias.attributes["broadcast_dimensions"] == (1,)
    if not (is_row and command_for(product) and bias.operands[0].shape.dimensions == op.shape.dimensions[1:]):
        return None
    operands = [*product.operands, *bias.operands]
    return product.replace(opcode="tiled.dense", operands=operands, attributes=product.attributes)
