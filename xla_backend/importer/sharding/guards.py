"""Keeps from Shardy's later passes the cases that they partition wrongly, and checks that they obeyed.

Shardy gathers the factors that need replication before an op, and slices them after it, so a guard only
has to list more of them in the op's rule. Shardy would run an op without a rule on whatever shards it has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy, _stablehlo

from xla_backend.hlo import opcodes
from xla_backend.importer.bindings import items, operations_of
from xla_backend.importer.constants import read_constant
from xla_backend.importer.sharding import dimensions, values
from xla_backend.importer.sharding.mesh import Axes, Meshes
from xla_backend.importer.sharding.values import RULE, Factors, factors_of, rule_of
from xla_backend.importer.types import read_shape
from xla_backend.support.errors import UnsupportedError

Guard = Callable[[ir.Operation, Any], Iterable[int]]
"""From an op and its rule, the factors that it must not split."""

_NEED_NO_RULE = frozenset({"case", "constant", "iota", "optimization_barrier", "return", "while"})
_SPLIT_FREELY = opcodes.ELEMENTWISE | {
    "all_reduce",
    "broadcast_in_dim",
    "collective_permute",
    "dot_general",
    "exp2",
    "log2",
    "reshape",
    "transpose",
}


def _is_zero(value: ir.Value) -> bool:
    operation = None if isinstance(value, ir.BlockArgument) else value.owner.operation
    if operation is None or operation.name not in ("sdy.constant", "stablehlo.constant"):
        return False
    return not read_constant(operation.opview, read_shape(value.type)).any()


def _is_plain_reduction(operation: ir.Operation) -> bool:
    """Whether Shardy may split a reduction.

    Each device starts from the initial value, and Shardy knows three ways to join what they get.
    """
    block = operation.regions[0].blocks[0]
    if len(block.operations) != 2 or len(operation.results) != 1:
        return False
    combiner, terminator = block.operations
    if {*combiner.operands} != {*block.arguments} or terminator.operands[0] != combiner.results[0]:
        return False
    if combiner.operation.name == "stablehlo.add":
        return _is_zero(operation.operands[1])
    return combiner.operation.name in ("stablehlo.maximum", "stablehlo.minimum")


def _along(axes: Iterable[int], arrays: Iterable[Factors]) -> set[int]:
    return {factor for array in arrays if array for axis in axes for factor in array[axis]}


def _whole_along(find: dimensions.Finder, array_count: int | None = None) -> Guard:
    """The guard that keeps an op's first arrays whole where `find` says, and sums over no devices."""
    return lambda operation, rule: {
        *_along(list(find(operation)), factors_of(rule)[:array_count]),
        *rule.reduction_factors,
    }


def _whole_in_convolution(operation: ir.Operation, rule: Any) -> Iterable[int]:
    """Only the batch and the features are split, and neither where it is divided into groups."""
    numbers = _stablehlo.ConvDimensionNumbers(operation.attributes["dimension_numbers"])
    feature_groups = operation.attributes["feature_group_count"].value
    batch_groups = operation.attributes["batch_group_count"].value
    image, kernel, _ = factors_of(rule)
    split = [
        *(image[numbers.input_batch_dimension] if batch_groups == 1 else ()),
        *(image[numbers.input_feature_dimension] if feature_groups == 1 else ()),
        *(kernel[numbers.kernel_output_feature_dimension] if feature_groups == batch_groups == 1 else ()),
    ]
    return set(range(len(rule.factor_sizes))) - set(split)


def _whole_in_custom_call(operation: ir.Operation, rule: Any) -> Iterable[int]:
    """Only a batch is split, which is a dimension of every array. JAX's rules do not mark the others."""
    factors = range(len(rule.factor_sizes))
    arrays = factors_of(rule)
    working = set(rule.reduction_factors)
    if not rule.is_custom:
        find = dimensions.BY_TARGET.get(operation.attributes["call_target_name"].value)
        if find is None:
            return factors
        working |= _along(find(operation), arrays[:1])
    return [x for x in factors if x in working or not all([x] in array for array in arrays if array)]


_GUARDS: dict[str, Guard] = {
    **dict.fromkeys(_SPLIT_FREELY, lambda operation, rule: ()),
    **{name: _whole_along(find) for name, find in dimensions.ALONG_ALL_ARRAYS.items()},
    **{name: _whole_along(find, 1) for name, find in dimensions.ALONG_FIRST_OPERAND.items()},
    "convolution": _whole_in_convolution,
    "custom_call": _whole_in_custom_call,
    "reduce": lambda operation, rule: () if _is_plain_reduction(operation) else rule.reduction_factors,
}
"""Any other op runs on whole arrays. By its rule, `rng_bit_generator` gives every shard the same bits."""


def _restrict_rule(operation: ir.Operation, guard: Guard) -> None:
    """Add the guard's factors to the op's rule. It is not marked custom, which Shardy would not enforce."""
    rule = rule_of(operation)
    whole = {*guard(operation, rule), *rule.need_replication_factors, *rule.permutation_factors}
    operation.attributes[RULE] = _sdy.OpShardingRuleAttr.get(
        rule.factor_sizes,
        rule.operand_mappings,
        rule.result_mappings,
        reduction_factors=[x for x in rule.reduction_factors if x not in whole],
        need_replication_factors=sorted(whole),
        blocked_propagation_factors=rule.blocked_propagation_factors,
    )


def restrict_rules(module: ir.Module) -> None:
    """Guard each op of a module whose shardings are propagated, and whose ops have their rules."""
    for operation in operations_of(module):
        dialect, _, name = operation.name.partition(".")
        if dialect in ("builtin", "func", "sdy") or name in _NEED_NO_RULE:
            continue
        if RULE in operation.attributes and name in _GUARDS:
            _restrict_rule(operation, _GUARDS[name])
        else:
            values.run_on_whole_arrays(operation)


def _splits(operation: ir.Operation, meshes: Meshes) -> dict[int, Axes] | None:
    """The axes of each factor that is split, or None unless that is a whole dimension, split alike in all."""
    rule = rule_of(operation)
    sizes = rule.factor_sizes
    seen: set[tuple[int, Axes]] = set()
    for value, array in zip(values.arrays_of(operation), factors_of(rule), strict=True):
        if not array:
            continue
        pairs = zip(array, values.read_sharding(value, meshes).dimensions, value.type.shape, strict=True)
        for factors, axes, size in pairs:
            if axes and [sizes[x] for x in factors] != [size]:
                return None
            seen.update((x, axes) for x in factors)
    splits = dict(seen)
    return {x: axes for x, axes in splits.items() if axes} if len(splits) == len(seen) else None


def _is_sound(operation: ir.Operation, meshes: Meshes) -> bool:
    """Whether the op's shards are ones that its rule allows, and any partial sums are then added up."""
    splits = _splits(operation, meshes)
    rule = rule_of(operation)
    if splits is None or splits.keys() & rule.need_replication_factors:
        return False
    if splits.keys() & rule.reduction_factors:
        return all(use.owner.operation.name == "sdy.all_reduce" for use in operation.result.uses)
    return True


def check_splits(module: ir.Module, meshes: Meshes) -> None:
    """Refuse a module, once it has its reshards, in which an op has shards that its guarded rule forbids.

    The last of Shardy's passes only shrinks the types, so a missing reshard could give a wrong value.
    A reshape's dimensions do not correspond: see `repairs`.
    """
    for operation in operations_of(module):
        if any(values.read_sharding(value, meshes).unreduced for value in items(operation.results)):
            # Any op would be applied to each term, linear or not.
            raise UnsupportedError("the program has unreduced axes")
        has_rule = RULE in operation.attributes and operation.name != "stablehlo.reshape"
        if has_rule and not _is_sound(operation, meshes):
            raise UnsupportedError(f"its passes split {operation.name} in a way that its rule forbids")
