"""Calls, loops, branches, tuples and tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from transfer.element_type import S32
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import clone
from xla_backend.importer.bindings import items
from xla_backend.importer.rules import ragged_dot
from xla_backend.importer.scope import (
    Op,
    Rule,
    Value,
    ValueScope,
    checked,
    flatten,
    flatten_shapes,
    unflatten,
)
from xla_backend.support.errors import InvalidArgumentError

_DEEPEST_KEPT_CALL = 64
"""Deeper calls are inlined at once. JAX nests `jit` more deeply than passes, which recurse, can follow."""
_LARGEST_INLINED = 1 << 14
"""Calls that double at each level stay calls from this size on, so that they are refused and not built."""
_MOST_UNUSED_PARAMETERS = 1 << 11
_GROUPED_BRANCHES = 4
"""A case whose branches would have more than those together becomes a tree of cases, with so many in each."""

_Region = tuple[ValueScope, list[Value]]
"""An imported block, with its results."""


def _call_function(op: Op, name: str) -> list[Value]:
    computation = op.scope.importer.function(name)
    operands = flatten(op.operands)
    takes_operands = [x.shape for x in computation.parameters] == [x.shape for x in operands]
    if not takes_operands or [x.shape for x in computation.results] != flatten_shapes(op.shapes):
        raise InvalidArgumentError(f"@{name} has another signature")
    if op.scope.importer.depth > _DEEPEST_KEPT_CALL and len(computation.instructions) <= _LARGEST_INLINED:
        copies = clone(computation, operands)
        op.scope.order += list(copies.values())[len(operands) :]
        return unflatten((copies[result] for result in computation.results), op.shapes)
    return unflatten(op.scope.unpack(ops.call(computation, operands)), op.shapes)


@checked
def top_k(op: Op) -> list[Value]:
    k = flatten_shapes(op.shapes)[0].dimensions[-1]
    return unflatten(ops.unpack(ops.top_k(op.operands[0], k)), op.shapes)


@checked
def erf(op: Op) -> Instruction:
    return ops.elementwise("erf", *op.operands)


def _composite(op: Op) -> Instruction | Sequence[Value]:
    name = op.value("name")
    if name == "chlo.top_k":
        return top_k(op)
    if name == "chlo.erf":
        return erf(op)
    if name in ragged_dot.COMPOSITES:
        return ragged_dot.COMPOSITES[name](op)
    return _call_function(op, op.value("decomposition"))


def inline_region(op: Op) -> list[Value]:
    return op.scope.run(op.block(), op.operands)


def _close(regions: Sequence[_Region]) -> tuple[list[Computation], list[Instruction]]:
    """Computations that each take, after their own parameters, all that any captures; and those values."""
    captured = list(dict.fromkeys(outer for scope, _ in regions for outer in scope.captures))
    computations = [
        Computation(scope.parameters + flatten(map(scope.capture, captured)), flatten(results), scope.order)
        for scope, results in regions
    ]
    return computations, captured


def _while(op: Op) -> list[Instruction]:
    """Import a loop. An operand that the body returns unchanged becomes an invariant, not a carry."""
    body = op.block(1)
    returned = items(body.operations[len(body.operations) - 1].operands)
    changes = [result != argument for result, argument in zip(returned, items(body.arguments), strict=True)]
    operands = list(zip(op.operands, changes, strict=True))
    regions = []
    for block in (op.block(0), body):
        scope = ValueScope(op.scope.importer, op.scope)
        arguments = [scope.parameter(x.shape) if is_carry else scope.capture(x) for x, is_carry in operands]
        results = scope.run(block, arguments)
        if block is body:
            results = [result for result, is_carry in zip(results, changes, strict=True) if is_carry]
        regions.append((scope, results))
    computations, invariants = _close(regions)
    carries = [x for x, is_carry in operands if is_carry]
    finals = iter(op.scope.unpack(ops.while_(computations[0], computations[1], carries + invariants)))
    return [next(finals) if is_carry else x for x, is_carry in operands]


def _is_literal(selector: Instruction) -> bool:
    """Whether it is a scalar that conversions and clamps make of constants."""
    values = [selector]
    for value in values:
        if value.rank or value.opcode not in ("constant", "convert", "clamp"):
            return False
        values += (operand for operand in value.operands if operand not in values)
    return True


def _branch(op: Op, selector: Instruction, regions: Sequence[int]) -> Instruction | list[Value]:
    """Import `if` or `case`, whose branches are these regions. A constant selector picks one at once."""
    if _is_literal(selector):
        # The other branches may be for other platforms, and hold ops that we lack.
        index = op.known_integers(0)[0]
        return op.scope.run(op.block(regions[index if 0 <= index < len(regions) else -1]), [])
    scopes = [ValueScope(op.scope.importer, op.scope) for _ in regions]
    imported = [
        (scope, scope.run(op.block(region), [])) for scope, region in zip(scopes, regions, strict=True)
    ]
    position = ops.convert(selector, S32)
    if _is_too_wide(imported):
        is_negative = ops.compare(position, "LT", 0)
        last = len(regions) - 1
        position = ops.select(is_negative, last, ops.elementwise("minimum", position, last))
    while _is_too_wide(imported):
        within = ops.elementwise("remainder", position, _GROUPED_BRANCHES)
        position = ops.elementwise("divide", position, _GROUPED_BRANCHES)
        starts = range(0, len(imported), _GROUPED_BRANCHES)
        imported = [_group(op, within, imported[start : start + _GROUPED_BRANCHES]) for start in starts]
    return ops.case(position, *_close(imported))


def _is_too_wide(branches: Sequence[_Region]) -> bool:
    """Whether many branches read values of their own, of which each would have to take all the others'."""
    captured = {outer for scope, _ in branches for outer in scope.captures}
    unused_count = sum(len(captured) - len(scope.captures) for scope, _ in branches)
    return len(branches) > _GROUPED_BRANCHES and unused_count > _MOST_UNUSED_PARAMETERS


def _group(op: Op, index: Instruction, branches: Sequence[_Region]) -> _Region:
    """One branch that chooses among several."""
    scope = ValueScope(op.scope.importer, op.scope)
    computations, captured = _close(branches)
    inner_index, *operands = flatten(map(scope.capture, [index, *captured]))
    return scope, [*scope.unpack(ops.case(inner_index, computations, operands))]


def _after_all(op: Op) -> Instruction:
    if len(op.operands) < 2:
        return op.operands[0] if op.operands else ops.token()
    return ops.get_tuple_element(ops.optimization_barrier(op.operands), 0)


def _optimization_barrier(op: Op) -> list[Value]:
    return unflatten(op.scope.unpack(ops.optimization_barrier(flatten(op.operands))), op.shapes)


RULES: dict[str, Rule] = {
    "after_all": _after_all,
    "case": lambda op: _branch(op, op.operands[0], range(len(op.mlir.regions))),
    "composite": _composite,
    "create_token": _after_all,
    "get_tuple_element": lambda op: [cast(tuple, op.operands[0])[op.value("index")]],
    "if": lambda op: _branch(op, op.operands[0], (1, 0)),
    "optimization_barrier": _optimization_barrier,
    "tuple": lambda op: [tuple(op.operands)],
    "while": _while,
    "chlo.top_k": top_k,
    "func.call": lambda op: _call_function(op, op.value("callee")),
    "sdy.named_computation": inline_region,
}
