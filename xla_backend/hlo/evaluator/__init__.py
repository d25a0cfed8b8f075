"""The meaning of each op, in NumPy. It is the reference for compiled code, and uses no code generator.

To add an op, write a function under `@rule("opcode")` in the module of its family, or put a
short one straight into `RULES`.
"""

from xla_backend.hlo.evaluator import (
    elementwise,
    indexing,
    movement,
    pairwise,
    products,
    random_bits,
    reductions,
)
from xla_backend.hlo.evaluator.interpreter import evaluate, evaluate_constant

__all__ = [
    "elementwise",
    "evaluate",
    "evaluate_constant",
    "indexing",
    "movement",
    "pairwise",
    "products",
    "random_bits",
    "reductions",
]
