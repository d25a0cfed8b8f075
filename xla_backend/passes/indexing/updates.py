"""Moves updates past the ops that follow them, where those leave the rest of the array as it is.

`where(guard, x.at[i].set(v), x)` and `total + zeros.at[i].add(v)` would each pass over a whole array. JAX
writes the first for each carry of a vmapped `while`, and the second for the gradient of each read. Without
their updates they are just `x` and `total`, so both become updates of those, which can be made in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.indexing.patches import Patch, patch_of
from xla_backend.passes.indexing.replacement import replace_values
from xla_backend.passes.indexing.shares import Shares
from xla_backend.passes.indexing.windows import BatchAxis, Windows

_LIFTS_PER_INSTRUCTION = 4
"""An op that is passed gets its own copy of the updates, so without a limit they could grow quadratically."""


class _Version:
    """An array, in any dimensions, as an earlier version of it and one more patch."""

    def __init__(
        self, value: Instruction, before: _Version | None = None, patch: Patch | None = None
    ) -> None:
        self.value = value
        self.before = before
        self.patch = patch
        self.root: _Version = before.root if before else self
        self.depth: int = before.depth + 1 if before else 0
        self.is_stored: bool = bool(before and before.is_stored)
        """Whether the program makes any of the patches in memory. Any kernel can pad for nothing."""

    @property
    def is_sparse(self) -> bool:
        return self.depth > 0 and traits.is_zero(self.root.value)

    def since(self, ancestor: _Version) -> list[_Version]:
        versions: list[_Version] = []
        version: _Version | None = self
        while version and version is not ancestor:
            versions.append(version)
            version = version.before
        return versions[::-1]

    def common_ancestor(self, other: _Version) -> _Version:
        pair = [self, other]
        while pair[0] is not pair[1]:
            deeper = int(pair[1].depth > pair[0].depth)
            pair[deeper] = pair[deeper].before or self.root
        return pair[0]


Lift = Callable[[Patch, Instruction], Patch | None]
"""Gives what a patch of an operand does to the result, given the array that it goes into."""


def _unshaped(value: Instruction) -> Instruction:
    return value.operands[0] if value.opcode == "reshape" else value


class _Lifter:
    """Follows the versions of each array, and gathers in `replaced` the values that are better as patches."""

    def __init__(self, computation: Computation, costs: PassCosts) -> None:
        self.costs = costs
        self.versions: dict[Instruction, _Version] = {}
        self.replaced: dict[Instruction, Instruction] = {}
        self.shares = Shares()
        self.lifts_left = _LIFTS_PER_INSTRUCTION * len(computation.instructions)
        self.in_memory = set(map(_unshaped, computation.results))
        for x in computation.instructions:
            self.in_memory.update(map(_unshaped, traits.updated_operands(x)))
        for x in computation.instructions:
            if x.operands and not x.shape.is_tuple and x.shape.element_count < 2**31:
                self._visit(x)

    def _version(self, value: Instruction) -> _Version:
        value = _unshaped(value)
        return self.versions.get(value) or self.versions.setdefault(value, _Version(value))

    def _visit(self, x: Instruction) -> None:
        if update := patch_of(x):
            self.versions[x] = _Version(x, self._version(update[0]), update[1])
            self.versions[x].is_stored = True
            return
        patched = [y for y in map(self.versions.get, map(_unshaped, x.operands)) if y and y.depth]
        is_join = x.opcode == "add" and not traits.is_small(x) and all(map(self._may_be_share, x.operands))
        if (patched or is_join) and (version := self._past(x)):
            self.versions[x] = version
            if self._is_gain(x, version, len(patched)):
                self.replaced[x] = ops.reshape(version.value, x.dimensions)
        elif x.opcode == "select" and not traits.is_small(x):
            self.shares.learn(x)
        elif traits.pads_little_with_zeros(x, self.costs.sparse_divisor, self.costs.least_spared_elements):
            window = Windows(x.dimensions, x.attributes.edge_padding_low, x.operands[0].dimensions)
            zeros = _Version(ops.broadcast(x.operands[1], x.dimensions, ()))
            self.versions[x] = _Version(x, zeros, Patch(window, x.operands[0]))

    def _may_be_share(self, value: Instruction) -> bool:
        return value.opcode == "select" or value in self.versions

    def _is_gain(self, x: Instruction, version: _Version, patched_count: int) -> bool:
        """Whether a value is better made in place, and not only known as patches for its users' sake."""
        if x in self.in_memory or not patched_count:
            return True
        root = version.root.value
        is_at_hand = traits.splat_value(root) is None and not self.shares.is_select(root)
        spares_a_pass = patched_count > 1 or is_at_hand
        return spares_a_pass and (version.is_stored or version.depth > self.costs.most_inlined_pieces)

    def _past(self, x: Instruction) -> _Version | None:
        """An op's result as patches of an array that is at hand, if it is that."""
        if x.opcode in opcodes.ELEMENTWISE:
            return self._past_elementwise(x)
        if x.opcode not in _MOVES:
            return None
        version = self._version(x.operands[0])
        root = _moved_root(x, version.root.value)
        if root is None:
            return None

        def lift(patch: Patch, _: Instruction) -> Patch | None:
            return (
                _MOVES[x.opcode](x, patch) if patch.windows.dimensions == x.operands[0].dimensions else None
            )

        return self._extend(self._version(root), version.since(version.root), lift)

    def _past_elementwise(self, x: Instruction) -> _Version | None:
        versions = list(map(self._version, x.operands))
        start = self._unpatched(x, versions)
        if start is None:
            return None
        result, bases = start
        operands = [base.value for base in bases]
        for number, (version, base) in enumerate(zip(versions, bases, strict=True)):
            lift = _ElementwiseLift(x, number, operands, 2 * x.shape.element_count)
            extended = self._extend(result, version.since(base), lift)
            if extended is None:
                return None
            result = extended
            operands[number] = x.operands[number]
        return result

    def _unpatched(self, x: Instruction, versions: list[_Version]) -> tuple[_Version, list[_Version]] | None:
        """The op's result on earlier versions of its operands, if that takes no work; and those versions."""
        roots = [version.root for version in versions]
        if x.opcode == "select" and roots[1] is roots[2]:
            shared = versions[1].common_ancestor(versions[2])
            return shared, [versions[0], shared, shared]
        if x.opcode in ("add", "subtract"):
            zeros = [n for n in (1, 0)[: 1 + (x.opcode == "add")] if versions[n].is_sparse]
            if zeros:
                number = min(zeros, key=lambda n: versions[n].depth)
                return versions[1 - number], [roots[n] if n == number else versions[n] for n in (0, 1)]
        values = [root.value for root in roots]
        value = _evident_result(x, values)
        if value is None and x.opcode == "add":
            value = self.shares.joined(*values)
        elif value is None and x.opcode == "select" and any(map(self.shares.is_select, values[1:])):
            # A mapped `cond` masks the share of a branch again, after that branch has updated it.
            select = x.with_operands(ops.reshape(y, x.dimensions) for y in values)
            self.shares.learn(select)
            value = select if self.shares.is_select(select) else None
        return None if value is None else (self._version(value), roots)

    def _extend(self, result: _Version, versions: Sequence[_Version], lift: Lift) -> _Version | None:
        """A version with what the patches of others do to it, if together they write less than all of it."""
        self.lifts_left -= len(versions)
        room = result.value.shape.element_count
        for version in versions:
            assert version.patch and version.before
            room -= version.patch.windows.element_count
            patch = lift(version.patch, version.before.value) if room > 0 and self.lifts_left >= 0 else None
            if patch is None:
                return None
            result = _Version(patch.write(result.value), result, patch)
            result.is_stored |= version.is_stored
        return result


def _evident_result(x: Instruction, operands: Sequence[Instruction]) -> Instruction | None:
    """An elementwise op's result on other operands, if that is a constant or an array at hand."""
    values = list(map(traits.splat_value, operands))
    if x.opcode == "select" and values[1] is not None and values[2] is not None:
        return operands[1] if values[1].tobytes() == values[2].tobytes() else None
    if x.opcode not in APPROXIMATE_OPCODES and all(value is not None for value in values):
        scalar = x.changed(Shape(x.element_type), map(ops.constant, values))
        return ops.full(x.shape, evaluate_constant(scalar))
    return None


class _ElementwiseLift:
    """Lifts the patches of one operand of an op. The others are read from `operands`."""

    def __init__(self, op: Instruction, number: int, operands: Sequence[Instruction], budget: int) -> None:
        self.op = op
        self.number = number
        self.operands = operands
        self.budget = budget

    def __call__(self, patch: Patch, array: Instruction) -> Patch | None:
        op = self.op
        if op.opcode == "select" and self.number and _skips_where_false(patch, op.operands[0]):
            guard = self.operands[0]
            return patch.only_where(guard if self.number == 1 else ops.elementwise("not", guard))
        is_term = patch.body is None and patch.windows.rivals == 1 and traits.is_zero(array)
        if op.opcode in ("add", "subtract") and (patch.adds or is_term) and self._is_sum():
            is_negated = op.opcode == "subtract" and self.number == 1
            values = ops.elementwise("negate", patch.values) if is_negated else patch.values
            return replace(patch, values=values, body=ops.combiner("add", op.element_type))
        replacing = patch.as_replacement(array, self.budget)
        if replacing is None:
            return None
        values_of = [patch.windows.read(operand) for operand in self.operands]
        values_of[self.number] = replacing.values
        return replace(replacing, values=op.changed(Shape(op.element_type, patch.windows.shape), values_of))

    def _is_sum(self) -> bool:
        """Whether terms may be added in another order, as only those of an array that was zero may."""
        root = self.operands[self.number]
        choices = root.operands[1:] if root.opcode == "select" else [root]
        return any(map(traits.is_zero, choices))


def _skips_where_false(patch: Patch, guard: Instruction) -> bool:
    """A scatter can skip only whole windows, so the guard must be the same throughout each."""
    is_broadcast = guard.opcode == "broadcast_in_dim"
    varying = guard.attributes.broadcast_dimensions if is_broadcast else range(guard.rank)
    if not patch.skips or (varying and patch.windows.dimensions != guard.dimensions):
        return False
    return all(patch.windows.sizes[axis] == 1 for axis in varying)


# Data movement


def _moved_root(x: Instruction, root: Instruction) -> Instruction | None:
    """What an op that moves data gives on another operand, if that takes no work."""
    value = traits.splat_value(root)
    if value is not None:
        fill = traits.splat_value(x.operands[1]) if x.opcode == "pad" else value
        return ops.full(x.shape, value) if fill is not None and fill.tobytes() == value.tobytes() else None
    if x.opcode == root.opcode == "transpose" and root.dimensions == x.operands[0].dimensions:
        combined = [root.attributes.permutation[axis] for axis in x.attributes.permutation]
        return root.operands[0] if combined == sorted(combined) else None
    return None


def _reversed(x: Instruction, patch: Patch) -> Patch:
    for axis in x.attributes.dimensions:
        patch = patch.moved(axis, patch.windows.highest(axis), x.dimensions[axis], direction=-1)
    axes = (len(patch.windows.batch) + axis for axis in x.attributes.dimensions)
    return replace(patch, values=ops.reverse(patch.values, axes))


def _padded(x: Instruction, patch: Patch) -> Patch | None:
    low, high, interior = x.attributes.pad_amounts
    if any(interior) or min(*low, *high) < 0:
        return None
    for axis in range(x.rank):
        patch = patch.moved(axis, low[axis], x.dimensions[axis]) if low[axis] or high[axis] else patch
    return patch


def _sliced(x: Instruction, patch: Patch) -> Patch | None:
    """A window of one element along each axis that is cut lies wholly inside the slice, or wholly outside."""
    starts, _, strides = x.attributes.slice_bounds
    windows = patch.windows
    cut = [axis for axis in range(x.rank) if x.dimensions[axis] != windows.dimensions[axis]]
    if any(
        strides[n] > 1 or windows.sizes[n] > 1 or isinstance(windows.starts[n], int | BatchAxis) for n in cut
    ):
        return None
    patch = patch.skipping()
    for axis in cut:
        patch = patch.moved(axis, -starts[axis], x.dimensions[axis])
    return patch


_MOVES: dict[str, Callable[[Instruction, Patch], Patch | None]] = {
    "pad": _padded,
    "reverse": _reversed,
    "slice": _sliced,
    "transpose": lambda x, patch: patch.transposed(x.attributes.permutation),
}


def lift_updates(computation: Computation, costs: PassCosts) -> Computation:
    return replace_values(computation, _Lifter(computation, costs).replaced)
