"""The LAPACK calls of older versions of JAX, as calls of the targets that jaxlib has today.

In JAX 0.4 and 0.5 a call leads with scalars, its options and sizes, and also returns its scratch memory.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.call_layouts import call_on_stored, from_stored, layouts_of
from xla_backend.importer.lapack_shapes import check_lapack_shapes
from xla_backend.importer.scope import Op, Rule, Value, flatten_shapes, known_value, unflatten
from xla_backend.support.errors import InvalidArgumentError

Scalar = Callable[[int], int]
"""Gives the value of the operand at a position."""
Option = Callable[[Scalar], Any]
"""Works out an attribute of today's target from the old call's scalars."""


def _letter(position: int, letters: str) -> Option:
    """The option for an operand that counted through the choices, which are now letters."""
    return lambda scalar: np.uint8(ord(letters[scalar(position)]))


def _as_given(position: int, kind: type[np.integer[Any]] = np.uint8) -> Option:
    return lambda scalar: kind(scalar(position))


def _svd_mode(scalar: Scalar) -> np.uint8:
    has_full_matrices, has_vectors = scalar(0), scalar(1)
    return np.uint8(ord("SA"[has_full_matrices] if has_vectors else "N"))


@dataclass(frozen=True)
class _Routine:
    """How an old call of one routine maps to today's."""

    scalar_count: int
    results: Sequence[int]
    """The old results that today's target gives, in its order. The others are zeros, as a good status is."""
    options: Mapping[str, Option] = field(default_factory=dict)


_EIGH = _Routine(3, (0, 1, 2), {"mode": lambda _: np.uint8(ord("V")), "uplo": _letter(0, "UL")})
_EIG_OPTIONS = {"compute_left": _as_given(2), "compute_right": _as_given(3)}
_SCHUR_OPTIONS = {"mode": _as_given(2), "sort": _as_given(3)}
_TRIDIAGONAL = _Routine(5, range(5), {"uplo": _letter(1, "UL")})
_TRSM_OPTIONS = {
    "diag": _letter(3, "NU"),
    "side": _letter(0, "RL"),
    "trans_x": _letter(2, "NTC"),
    "uplo": _letter(1, "UL"),
}
_TRSM = _Routine(8, (0,), _TRSM_OPTIONS)
_ROUTINES = {
    ("sd", "gees"): _Routine(4, (0, 3, 1, 2, 4, 5), _SCHUR_OPTIONS),
    ("cz", "gees"): _Routine(4, (0, 3, 2, 4, 5), _SCHUR_OPTIONS),
    ("sd", "geev"): _Routine(4, range(3, 8), _EIG_OPTIONS),
    ("cz", "geev"): _Routine(4, range(2, 6), _EIG_OPTIONS),
    ("sdcz", "gehrd"): _Routine(6, range(3), {"high": _as_given(2, np.int32), "low": _as_given(1, np.int32)}),
    ("sdcz", "geqrf"): _Routine(4, (0, 1)),
    ("sdcz", "gesdd"): _Routine(6, range(5), {"mode": _svd_mode}),
    ("sdcz", "getrf"): _Routine(3, range(3)),
    ("cz", "heevd"): _EIGH,
    ("cz", "hetrd"): _TRIDIAGONAL,
    ("sd", "orgqr"): _Routine(5, (0,)),
    ("sdcz", "potrf"): _Routine(3, (0, 1), {"uplo": _letter(0, "UL")}),
    ("sd", "syevd"): _EIGH,
    ("sd", "sytrd"): _TRIDIAGONAL,
    ("sdcz", "trsm"): _TRSM,
    ("cz", "ungqr"): _Routine(5, (0,)),
}
"""By the letters of their types and their name. Options are sorted by name."""
_BY_NAME = {letter + name: routine for (letters, name), routine in _ROUTINES.items() for letter in letters}

_TRIANGULAR_SOLVE = re.compile(r"lapack_[sdcz]trsm_ffi")
_NEEDING_OPTIONS = frozenset(f"lapack_{name}_ffi" for name, routine in _BY_NAME.items() if routine.options)
"""Today's targets that cannot do without their attributes."""


def _require_one(alpha: Instruction) -> None:
    """`trsm` once took a factor for its solution, which JAX always set to 1."""
    value = known_value(alpha)
    if value is None or alpha.rank or value != 1:
        raise InvalidArgumentError("its factor alpha must be the constant 1")


def current_operands(target: str, operands: list[Instruction], has_options: bool) -> list[Instruction]:
    """The operands that a target takes today, from a call of it that an older JAX may have written."""
    if target in _NEEDING_OPTIONS and not has_options:
        raise InvalidArgumentError(
            f"the module was printed without the backend_config of {target}, as older versions of JAX print "
            "HLO: save it as StableHLO or as a proto"
        )
    if len(operands) == 3 and _TRIANGULAR_SOLVE.fullmatch(target):
        _require_one(operands[2])
        return operands[:2]
    return operands


def _old_call(op: Op) -> list[Value]:
    name = op.value("call_target_name").partition("_")[2]
    routine = _BY_NAME[name]
    shapes = flatten_shapes(op.shapes)
    operand_layouts, result_layouts = layouts_of(op)
    first = routine.scalar_count
    arrays = op.operands[first:]
    if not arrays:
        raise InvalidArgumentError(f"it should take {first} scalars, and then its arrays")
    if routine is _TRSM:
        _require_one(op.operands[first - 1])
    config = {key: read(lambda at: op.known_integers(at)[0]) for key, read in routine.options.items()}
    target = f"lapack_{name}_ffi"
    results = [shapes[number] for number in routine.results]
    check_lapack_shapes(target, config, [array.shape for array in arrays], results)
    layouts = tuple(result_layouts[number] for number in routine.results)
    call = call_on_stored(
        target, arrays, results, (operand_layouts[first:], layouts), config=tuple(config.items())
    )
    given = dict(zip(routine.results, from_stored(op.scope.unpack(call), layouts), strict=True))
    return unflatten([given.get(number) or ops.full(x, 0) for number, x in enumerate(shapes)], op.shapes)


TARGETS: dict[str, Rule] = {
    f"{'blas' if routine is _TRSM else 'lapack'}_{name}": _old_call for name, routine in _BY_NAME.items()
}
