"""Runs a sharded program without partitioning it: gather the arguments, compute, and slice the results.

The body of a `shard_map` is a program on shards already. A shard that is gathered only to be sliced out
again stays where it is, so a program made of such bodies gathers nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from jaxlib.mlir import ir

from xla_backend.hlo import opcodes
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.importer.scope import Importer, ValueScope, flatten, items, only_block
from xla_backend.importer.sharding import exchanges
from xla_backend.importer.sharding.mesh import Meshes, Sharding, declared_shardings, per_value
from xla_backend.support.errors import UnsupportedError

Known: TypeAlias = "ir.Attribute | None"
"""A value's sharding, if the program says or suggests one."""

_KEEP_SHARDING = frozenset(f"stablehlo.{name}" for name in opcodes.ELEMENTWISE)
_ONE_FOR_EACH = frozenset({"stablehlo.optimization_barrier", "stablehlo.while"})


class Gathering:
    def __init__(self, module: ir.Module, device_count: int) -> None:
        self.meshes = Meshes(module, device_count)
        self._origins: dict[Instruction, tuple[Sharding, Instruction]] = {}
        """The shard of which each whole array was made."""
        self._sliced: set[Instruction] = set()

    def gather(self, shard: Instruction, sharding: Sharding) -> Instruction:
        if sharding.is_replicated:
            return shard
        whole = exchanges.whole_of(shard, sharding)
        self._origins[whole] = sharding, shard
        return whole

    def slice(self, whole: Instruction, sharding: Sharding) -> Instruction:
        if sharding.is_replicated:
            return whole
        if whole in self._origins and self._origins[whole][0] == sharding:
            return self._origins[whole][1]
        shard = exchanges.shard_of(whole, sharding)
        if whole.opcode not in ("parameter", "constant"):
            self._sliced.add(shard)
        return shard

    def is_wasteful(self, entry: Computation) -> bool:
        """Whether devices make whole arrays of which the program asks them to hold only shards."""
        return any(x.shape.byte_size and (x in self._origins or x in self._sliced) for x in entry.walk())

    def import_entry(
        self, importer: Importer, function: ir.OpView
    ) -> tuple[Computation, list[Sharding], list[Sharding]]:
        """The entry on shards, and the shardings of its parameters and results."""
        block, scope = only_block(function.regions[0]), ValueScope(importer)
        pairs = zip(declared_shardings(function, "arg_attrs"), items(block.arguments), strict=True)
        given = [_wanted_by_user(argument) if known is None else known for known, argument in pairs]
        shapes = [importer.shapes[type] for type in (*function.type.inputs, *function.type.results)]
        if any(shape.is_tuple for shape in shapes):
            raise UnsupportedError("a program for several devices cannot take or return tuples")
        inputs = [self.meshes.read(known, shape.rank) for known, shape in zip(given, shapes, strict=False)]
        arguments = [
            self.gather(scope.parameter(sharding.shard_shape(shape)), sharding)
            for sharding, shape in zip(inputs, shapes, strict=False)
        ]
        results, outputs = flatten(scope.run(block, arguments)), []
        declared, suggested = declared_shardings(function, "res_attrs"), _follow(importer, block, given)
        for result, known, hint in zip(results, declared, suggested, strict=True):
            sharding = self.meshes.read(hint if known is None else known, result.rank)
            is_usable = known is not None or sharding.divides(result.shape)
            outputs.append(sharding if is_usable else self.meshes.read(None, result.rank))
        shards = list(map(self.slice, results, outputs))
        return Computation(scope.parameters, shards, scope.order), inputs, outputs


def _wanted_by_user(argument: ir.Value) -> Known:
    """For an argument that may have any sharding."""
    for use in argument.uses:
        if use.owner.operation.name == "sdy.manual_computation":
            return per_value(use.owner.attributes["in_shardings"])[use.operand_number]
    return None


def _follow(importer: Importer, block: ir.Block, arguments: Sequence[Known]) -> list[Known]:
    """Shardings for a block's results, so that an elementwise update of a sharded array stays sharded."""
    known: dict[ir.Value, Known] = dict(zip(items(block.arguments), arguments, strict=True))
    operands: list[Known] = []
    for operation in block.operations:
        name, attributes = operation.operation.name, operation.attributes
        operands = [known.get(value) for value in items(operation.operands)]
        results: Sequence[Known] = ()
        if name in ("sdy.sharding_constraint", "sdy.reshard"):
            results = [attributes["sharding"]]
        elif name == "sdy.manual_computation":
            results = per_value(attributes["out_shardings"])
        elif name == "func.call":
            callee = importer.functions[attributes["callee"].value]
            results = _follow(importer, only_block(callee.regions[0]), operands)
        elif name in _KEEP_SHARDING:
            results = [sharding for sharding in operands if sharding is not None]
        elif name in _ONE_FOR_EACH:
            results = operands
        known.update(zip(items(operation.results), results, strict=False))
    return operands
