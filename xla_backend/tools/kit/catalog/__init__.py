"""The cases of every op that a backend can be given. To add one, call `add` in the module of its family."""

from xla_backend.tools.kit.catalog import control_flow, elementwise, movement, products, reductions
from xla_backend.tools.kit.catalog.operands import VARIANTS

__all__ = ["VARIANTS", "control_flow", "elementwise", "movement", "products", "reductions"]
