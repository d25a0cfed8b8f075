"""Chooses the matrix unit for a product, by its sizes and the target alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from codegen.ir import Type
from codegen.ir.types import make_type
from codegen.targets.target import Target
from codegen.targets.units import WIDE, Formats, MatrixUnit, UnitUse, uses_of
from codegen.tensor.factors import held_as, sums_name
from codegen.tensor.integers import round_up


def multiply_add(sums: Type, target: Target) -> UnitUse:
    """The plainest unit, which every target has for every type."""
    costs = target.costs.simd
    unit = MatrixUnit(
        name=f"{sums_name(sums)} multiply-add",
        sums=sums_name(sums),
        instructions=((WIDE, ""),),
        rows=1,
        columns=target.lanes(sums.element_bytes),
        terms=1,
        group=1,
        cycles=1 / costs.multiply_adds_per_cycle if sums.is_float else costs.integer_multiply_add_cycles,
    )
    return UnitUse(unit, WIDE)


def cell_type(use: UnitUse, sums: Type) -> Type:
    """The type of a cell: one group of terms, which packing moves as a whole."""
    if use.formats == WIDE:
        return sums
    return make_type("unsigned", held_as(use.formats[1], sums).bits * use.unit.group)


def cycles_on(unit: MatrixUnit, rows: int, columns: int, terms: int) -> float:
    """How long the instructions take that cover a product, part of the last ones being idle."""
    padded = round_up(rows, unit.rows) * round_up(columns, unit.columns) * round_up(terms, unit.terms)
    return padded / unit.speed


def choose_unit(
    rows: int,
    columns: int,
    terms: Sequence[int],
    sums: Type,
    formats: Formats,
    keeps_subnormals: bool,
    target: Target,
) -> UnitUse:
    """The fastest way to multiply. `terms` are the extents of the reduced axes, whose last is padded."""
    uses = uses_of(target.matrix_units, sums_name(sums), formats, keeps_subnormals)
    narrow = [use for use in uses if cell_type(use, sums).bits <= 64]  # Packing moves a cell as one integer.
    costs = target.costs.simd

    def cycles(use: UnitUse) -> float:
        unit = use.unit
        extra_rows = costs.sign_flip_rows if use.flips_sign else 0
        set_up = costs.tile_set_up_cycles if unit.tiles else 0
        return math.prod(terms[:-1]) * cycles_on(unit, rows + extra_rows, columns, terms[-1]) + set_up

    return min([*narrow, multiply_add(sums, target)], key=cycles)
