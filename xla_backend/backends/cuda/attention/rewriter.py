"""The pass. It puts a guarded call of cuDNN in place of each fold that suits one."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codegen.targets.costs.libraries import LibraryCosts
from stream_executor import dnn
from stream_executor.cuda.dnn.attention_graph import is_expressible
from transfer.element_type import BF16, F16, F32
from transfer.shape import Shape
from xla_backend.backends.cuda.attention.guard import is_unusual, refolded_if
from xla_backend.backends.cuda.attention.outputs import PEAK, TOTALS, Users, find_output
from xla_backend.backends.cuda.attention.scores import Band, find_band
from xla_backend.backends.cuda.attention.strides import Groups, StridedArray, as_strided, as_transposed
from xla_backend.backends.cuda.library_calls import DnnCall, call_library
from xla_backend.hlo import ops
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.pairwise import split_operands
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.pairwise.digits import Unsuited

_TARGET = "__cudnn$fmhaSoftmax"
_SMOOTH = frozenset(
    {"add", "convert", "divide", "exponential", "logistic", "maximum", "minimum", "multiply", "negate"}
    | {"select", "subtract", "tanh"}
)


def has_steps(fold: Instruction) -> bool:
    """Whether it may tell floats apart by their last bits, as the gradient of a maximum does."""
    terms = (x for body in fold.computations for x in body.instructions)
    of_floats = (x for x in terms if any(operand.element_type.is_float for operand in x.operands))
    return any(x.opcode not in _SMOOTH or not x.element_type.is_float for x in of_floats)


def _factors(fold: Instruction) -> list[Instruction]:
    """The queries, keys and values, if it is a softmax over one product of 16-bit floats, and one mix."""
    form = fold.attributes.pairwise
    terms, *scores = fold.computations
    is_attention = scores and form.product_count == 1 and form.folds == ("mix",) and form.parts == 1
    is_exact = fold.attributes.precision == "HIGHEST"
    if not is_attention or is_exact or terms.results[0] is not terms.parameters[-1]:
        raise Unsuited
    ((q, k),), _, (v,), _ = split_operands(form, fold.operands)
    is_narrow = {x.element_type for x in (q, k, v)} in ({BF16}, {F16})
    if not is_narrow or q.dimensions[:-1] != form.extents[:-1] or k.dimensions[:-1] != v.dimensions[:-1]:
        raise Unsuited
    return [q, k, v]


def _descriptor(band: Band, queries: int, keys: int) -> dnn.AttentionDescriptor:
    window = band.last - band.first + 1 if band.first > 1 - queries else None
    if window is None and band.last == keys - 1:
        return dnn.AttentionDescriptor(scale=band.scale)
    mask = {keys - queries: "causal_bottom_right", 0: "causal"}.get(band.last)
    if mask is None:
        raise Unsuited
    return dnn.AttentionDescriptor(scale=band.scale, mask=mask, window=window)


def _visible_pairs(band: Band, queries: int, keys: int) -> int:
    return sum(min(queries, keys - x) - max(0, -x) for x in range(band.first, band.last + 1))


def _grouping(factors: Sequence[Instruction]) -> Groups:
    """The way to make cuDNN's batch and heads of the fold's batch that needs the fewest copies."""
    *batch, length, size = range(factors[1].rank)
    shared = [axis for axis in batch if factors[1].dimensions[axis] > 1]
    members = [axis for axis in batch if axis not in shared]
    # Heads usually come last.
    counts = [*reversed(range(len(shared))), len(shared)]
    choices = ([shared[:count], [*shared[count:], *members], [length], [size]] for count in counts)
    return min(choices, key=lambda groups: sum(as_strided(x, groups).is_copy for x in factors))


class _Attention:
    """A fold that cuDNN can take. Making one raises `Unsuited` for any other."""

    def __init__(self, fold: Instruction, users: Users, costs: LibraryCosts) -> None:
        self.fold = fold
        self.factors = q, _, v = _factors(fold)
        self._users = users
        *batch, queries, keys = fold.attributes.pairwise.extents
        terms_per_pair = math.prod(batch) * (q.dimensions[-1] + v.dimensions[-1])
        fewest_pairs = costs.fewest_attention_terms // terms_per_pair
        if queries < costs.fewest_attention_queries or queries * keys < fewest_pairs:
            raise Unsuited
        self.output = find_output(fold, q.element_type, users)
        self.band = find_band(fold)
        if _visible_pairs(self.band, queries, keys) < fewest_pairs:
            raise Unsuited
        self._groups = groups = _grouping(self.factors)
        self._inputs = {name: as_strided(x, groups) for name, x in zip("qkv", self.factors, strict=True)}
        self._order, self._o = self._placed_output()
        dimensions = [*self._o.descriptor.dimensions[:-1], 1]
        rows = dnn.TensorDescriptor(dtype=F32.dtype, dimensions=dimensions)
        tensors: dict[str, Any] = {name: x.descriptor for name, x in {**self._inputs, "o": self._o}.items()}
        attention = _descriptor(self.band, queries, keys)
        self._operation = dnn.Operation(
            kind="attention_forward", attention=attention, peaks=rows, masses=rows, **tensors
        )
        if not is_expressible(self._operation):
            raise Unsuited

    def _placed_output(self) -> tuple[list[int], StridedArray]:
        """An order of the output's axes, and the fold's output in it. That is the program's if it can be."""
        array = self.output.as_totals().instruction
        for order in (self.output.order, list(itertools.chain(*self._groups))):
            if found := as_transposed(array, order, self._groups):
                return order, found
        raise Unsuited

    def shares_peaks(self) -> bool:
        """Whether anything but the output reads the peaks or the masses."""
        value = self.output.views[-1].value
        steps = {self.fold: None}
        for x in post_order([value], steps):
            if any(operand in steps for operand in x.operands):
                steps[x] = None
        return any(user not in steps for x in steps if x is not value for user in self._users[x])

    def _call(self) -> list[Instruction]:
        """cuDNN's peaks, masses and output. The first two are shaped as the fold's."""
        offsets = tuple(x.byte_offset for x in self._inputs.values())
        call = DnnCall(operation=self._operation, names=(*"qkv", "peaks", "masses", "o"), offsets=offsets)
        order = [*self._groups[0], *self._groups[1], *self._groups[2]]
        rows = Shape(F32, tuple(self.factors[0].dimensions[axis] for axis in order))
        operands = [x.array for x in self._inputs.values()]
        shapes = [rows, rows, self._o.array.shape]
        flops, location = flops_of(self.fold), self.fold.location
        *lines, o = call_library(_TARGET, call, operands, shapes, flops, location=location)
        dimensions = self.fold.result_shapes[PEAK].dimensions
        return [*(ops.reshape(_untransposed(x, order), dimensions) for x in lines), o]

    def replacements(self) -> dict[Instruction, Instruction]:
        """For the output, and for the peaks and masses."""
        fold, given = self.fold, self._call()
        own = [*ops.unpack(fold)[:TOTALS], self._o.array]
        *lines, o = refolded_if(is_unusual(fold, self.band, self.output, given), fold, own, given)
        readers = (x for x in self._users[fold] if x and x.attributes.index != TOTALS)
        replaced = {x: lines[x.attributes.index] for x in readers}
        return replaced | self.output.replaced_by(_untransposed(o, self._order))


def _untransposed(array: Instruction, order: Sequence[int]) -> Instruction:
    return ops.transpose(array, map(order.index, range(array.rank)))


@dataclass(frozen=True)
class AttentionRewriter(ComputationPass):
    """Replaces each fold that cuDNN can take, and is large enough to repay its plan and its guard."""

    costs: LibraryCosts
    has_steps: bool
    """Whether that holds for any fold of the module."""

    def run_on(self, computation: Computation) -> Computation:
        folds = [x for x in computation.instructions if x.opcode == "pairwise_fold"]
        if not folds:
            return computation
        users: dict[Instruction, list[Instruction | None]] = {x: [*y] for x, y in computation.users().items()}
        for result in computation.results:
            users[result].append(None)
        replaced: dict[Instruction, Instruction] = {}
        for fold in folds:
            with contextlib.suppress(Unsuited):
                attention = _Attention(fold, users, self.costs)
                # Another fold may remake the scores. Unlike cuDNN it would round them, and sum in our order.
                if not ((self.has_steps or attention.band.is_rounded) and attention.shares_peaks()):
                    replaced |= attention.replacements()
        return substitute(computation, replaced) if replaced else computation
