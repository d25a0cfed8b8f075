"""Takes from Shardy the permutes that it would send across manual axes."""

from __future__ import annotations

from jaxlib.mlir import ir

from xla_backend.importer.parsing import operations_of
from xla_backend.importer.sharding.values import gathered, resharded


def _is_under_manual_axes(operation: ir.Operation) -> bool:
    while (operation := operation.parent) is not None:
        if operation.name == "sdy.manual_computation":
            return True
    return False


def gather_for_permutes(module: ir.Module) -> None:
    """In a `shard_map`, each of Shardy's permutes becomes two reshards, which gather and then slice.

    It takes a shard from any device that differs only along axes that do not split the array, as if those
    held copies. Along a manual axis they hold other arrays.
    """
    for operation in operations_of(module):
        if operation.name == "sdy.collective_permute" and _is_under_manual_axes(operation):
            place = ir.InsertionPoint(operation)
            whole = gathered(operation.operands[0], place)
            operation.result.replace_all_uses_with(
                resharded(whole, operation.attributes["out_sharding"], place)
            )
            operation.erase()
