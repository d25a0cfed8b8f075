"""Matrix units: the instructions that multiply small matrices, described as data for the schedules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

Format = Literal["s8", "u8", "s16", "bf16", "f16", "tf32", "wide"]
"""How the elements of a product's operand are held. `wide` is the type of the sums. Units round to `tf32`."""
Formats = tuple[Format, Format]
"""Those of the left and the right operand."""
WIDE: Formats = ("wide", "wide")

_HELD_BY: dict[Format, tuple[Format, ...]] = {"s8": ("s16",), "u8": ("s16",)}
"""The other narrow formats that hold every value of a format."""
_OTHER_SIGN: dict[Format, Format] = {"s8": "u8", "u8": "s8"}


class TileRegisters(NamedTuple):
    """A unit's own numbered registers, which go to and from memory and are no values of a kernel.

    The texts are LLVM instructions, with `%tile` for a register's number and `%pitch` for the bytes between
    the rows at `%address`.
    """

    registers: int
    configuration: bytes
    set_up: str
    """It runs on a thread before the others, with the configuration at `%address`."""
    release: str
    clear: str
    load: str
    stream: str
    """A load of what will not be needed again soon."""
    store: str
    permission: str = ""
    """The name of what the process must first get from the operating system."""


class FragmentLayout(NamedTuple):
    """Where the elements of a matrix lie among the items of a subgroup. An item's share is a fragment.

    Each bit of an item's number, and of an element's number in its fragment, adds a step to the element's two
    coordinates. The lowest bit comes first. A step is a power of two in one coordinate, or is none.
    """

    items: tuple[tuple[int, int], ...]
    elements: tuple[tuple[int, int], ...] = ()


class FragmentLayouts(NamedTuple):
    """Those of a unit that the items of a subgroup drive together."""

    lhs: FragmentLayout
    """By row and term."""
    rhs: FragmentLayout
    """By column and term."""
    sums: FragmentLayout
    """By row and column."""


class MatrixUnit(NamedTuple):
    """An instruction that adds a `rows` by `terms` matrix times a `terms` by `columns` one to their sums."""

    name: str
    sums: str
    """Their type, such as `i32` or `f32`."""
    instructions: tuple[tuple[Formats, str], ...]
    """The formats that it takes, each with LLVM instructions that make `%result` from `%sums`, `%lhs` and
    `%rhs`. Narrow operands come as 32-bit words. With no text it is the kernel IR's own multiply-add."""
    rows: int
    columns: int
    terms: int
    group: int
    """How many terms of one column are neighbours in the right operand, before the next column's."""
    cycles: float
    """The time between two such instructions on one core."""
    keeps_subnormals: bool = True
    is_lanewise: bool = False
    """Whether it has one row, and each column meets its own lane of `%lhs`, so that those may differ."""
    tiles: TileRegisters | None = None
    """Where operands and sums are, unless in ordinary registers."""
    fragments: FragmentLayouts | None = None
    """On a grid, which elements each item gives to the instruction and gets from it."""

    @property
    def speed(self) -> float:
        """The multiply-adds in a cycle."""
        return self.rows * self.columns * self.terms / self.cycles


class AsyncUnit(NamedTuple):
    """A grid's unit that works while its items go on, and reads its right operand from shared memory.

    That operand lies in *panels*, which are aligned to 1,024 bytes. A panel has rows of 128 bytes, and the
    n-th 16 bytes of row r are at place `n ^ r % 8` in it. The texts are LLVM instructions, in which `%tiles`
    is the address of the first panel.
    """

    unit: MatrixUnit
    """What each subgroup holds and gets. Its instruction gives the same bits."""
    subgroups: int
    """How many neighbouring subgroups drive it together."""
    shared_bytes: int
    """The shared memory that a kernel which uses it may have."""
    multiply: Callable[[Format, int, bool, bool], str]
    """Starts a product. It takes the format, the number of columns, whether the panel's rows are terms and
    not columns, and whether to add to `%sums`. The right operand is at `%tiles + 16 * %place`."""
    begin: str
    """Precedes products whose registers other instructions have written."""
    commit: str
    """Makes a batch of the products since the last one."""
    waits: tuple[str, ...]
    """The n-th waits until no more than the latest n batches are under way."""
    settle: Callable[[int], str]
    """For so many `%sums` that have been waited for, gives a `%result` that other instructions may use."""
    copy: str
    """Starts to fill 16 bytes at `%offset` in the tiles: from `%source` if `%is_read`, else with zeros."""
    finish_copies: str
    """Waits for the item's copies. After a barrier, the unit then sees them."""


class UnitUse(NamedTuple):
    """A unit, and the formats to which a product's operands are brought for it."""

    unit: MatrixUnit
    formats: Formats
    flips_sign: bool = False
    """Whether the left operand's bytes are moved by 128 into the other signedness. The sums then start from
    minus the product of what zeros become."""

    @property
    def instruction(self) -> str:
        return dict(self.unit.instructions)[self.formats]


def _use(unit: MatrixUnit, formats: Formats) -> UnitUse | None:
    """The cheapest exact way to multiply these formats on a unit, if there is one."""
    taken: Mapping[Formats, str] = dict(unit.instructions)
    lefts, rights = ((format, *_HELD_BY.get(format, ())) for format in formats)
    for pair in ((left, right) for left in lefts for right in rights):
        if pair in taken:
            return UnitUse(unit, pair)
    flipped = _OTHER_SIGN.get(formats[0], formats[0]), formats[1]
    return UnitUse(unit, flipped, flips_sign=True) if flipped in taken and not unit.tiles else None


def uses_of(
    units: Sequence[MatrixUnit], sums: str, formats: Formats, keeps_subnormals: bool = False
) -> list[UnitUse]:
    """The ways in which any of the units can compute a product, in the units' order."""
    fitting = (x for x in units if x.sums == sums and (x.keeps_subnormals or not keeps_subnormals))
    return [use for unit in fitting if (use := _use(unit, formats))]
