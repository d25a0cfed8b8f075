"""Keeps subnormals from slowing down a product that evaluates its operands where it multiplies them.

Such a product may take them for zeros, but the elementwise work fused into it may not. So the thread flushes
only if the operands need no float arithmetic. Otherwise the finished factors are flushed one by one.
"""

from __future__ import annotations

from collections.abc import Sequence

from codegen.ir import Builder, KernelModule, Type, Value
from codegen.math.primitives import layout, to_bits
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Expression

_MOVING = frozenset({"bitcast", "select", "shuffle", "splat"})
"""The ops that keep a float's bits in any mode."""


def is_at_risk(sums: Type, target: Target) -> bool:
    """Whether subnormals would slow a product down."""
    return sums.is_float and target.has_slow_subnormals


def computes_on_floats(body: Body, target: Target) -> bool:
    """Whether the thread's mode could change what the body computes. It builds each node once, to see."""
    for node, _, operands in body.steps({}):
        if isinstance(node, Apply):
            builder = Builder(KernelModule(target), "trial", [operand.type for operand in operands])
            node.function(builder, builder.parameters)
            working = (value for value in builder.root.walk() if value.op not in _MOVING)
            if any(operand.type.is_float for value in working for operand in value.operands):
                return True
    return False


def flushed(factor: Expression) -> Expression:
    """The same float, or zero in place of a subnormal."""

    def flush(builder: Builder, values: Sequence[Value]) -> Value:
        (x,) = values
        fields = layout(x)
        exponent = to_bits(x) & (2 * fields.bias + 1 << fields.mantissa_bits)
        return builder.select(exponent.ne(0), x, 0)

    return Apply(factor.type, flush, [factor], cost=2)
