"""Packs the right operands of products for their matrix unit before they are needed.

A constant is packed at compile time, and what a loop or a tiled call reads again and again, once before it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from codegen.simd.products.schedule import suits_tiles
from codegen.simd.products.unit_choice import choose_unit
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor.integers import round_up
from transfer.element_type import ElementType
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.rewrite import rewrite
from xla_backend.lowering import products, types
from xla_backend.passes.base import HloPass, with_entry
from xla_backend.passes.loop_invariant_motion import computed_outside, without_unused_operands

_REARRANGEMENTS = ("convert", "pad", "reshape", "reverse", "slice", "transpose")
_PRODUCTS = ("convolution_call", "dot_general")


def _chain(value: Instruction) -> list[Instruction]:
    """The value, what it is a rearrangement of, and so on."""
    chain = [value]
    while chain[-1].opcode in _REARRANGEMENTS and all(x.opcode == "constant" for x in chain[-1].operands[1:]):
        chain.append(chain[-1].operands[0])
    return chain


def _folded(value: Instruction) -> Instruction:
    """The value as a constant, if it is a rearrangement of one."""
    is_known = _chain(value)[-1].opcode == "constant"
    return ops.constant(evaluate_constant(value)) if is_known else value


def _packed(
    weights: Instruction, groups: tuple[tuple[int, ...], ...], use: UnitUse, type: ElementType
) -> Instruction:
    """An array in the form that `ops.unpack_panels` reads. The groups are its batch, term and column axes."""
    unit = use.unit
    sizes = batch, terms, columns = [math.prod(weights.dimensions[axis] for axis in axes) for axes in groups]
    matrices = ops.reshape(ops.transpose(ops.convert(weights, type), sum(groups, ())), sizes)
    padded = ops.pad(matrices, 0, [0, 0, 0], [0, -terms % unit.terms, -columns % unit.columns])
    _, depth, width = padded.dimensions
    cells = ops.reshape(padded, [batch, depth // unit.group, unit.group, width // unit.columns, unit.columns])
    return _folded(ops.transpose(cells, [0, 3, 1, 4, 2]))


class _Packer:
    """Rewrites the products of one computation, whose `steady` parameters are the same in many runs."""

    def __init__(
        self, owner: WeightPacking, computation: Computation, steady: Collection[Instruction]
    ) -> None:
        self.owner = owner
        self.target = owner.target
        self.steady = set(steady)
        self._pack = functools.cache(_packed)  # Products that share weights go on sharing them.
        self._entered: set[Instruction] = set()
        weights = {_chain(x.operands[1])[-1] for x in computation.instructions if x.opcode in _PRODUCTS}
        self._steady_bytes = sum(x.shape.byte_size for x in weights if x in self.steady)
        users = computation.users()
        self._shared = {
            x for x in users if len(users[x]) > 1 and any(y.opcode not in _PRODUCTS for y in users[x])
        }
        self._shared.update(computation.results)

    def _pays(self, weights: Instruction, rows: int, packed_bytes: int) -> bool:
        costs = self.target.costs.simd
        is_large = weights.shape.element_count > costs.most_elements_for_fewer_rows
        if is_large and rows < costs.fewest_packing_rows:
            return False
        chain = _chain(weights)
        source_bytes = chain[-1].shape.byte_size
        is_compact = packed_bytes <= costs.most_packed_growth * source_bytes
        if chain[-1].opcode == "constant":
            return self.owner.packs_constants and is_compact and self._shared.isdisjoint(chain)
        # Weights that come from memory each time anyway only gain if many rows would pack them then.
        all_packed_bytes = self._steady_bytes * packed_bytes / source_bytes
        is_better_narrow = not is_compact and rows <= costs.few_product_rows
        caches = 1 if is_better_narrow else costs.cached_weight_l2s
        fits_cache = all_packed_bytes <= caches * self.target.l2_bytes
        return chain[-1] in self.steady and (fits_cache or (is_compact and rows > costs.few_product_rows))

    def _operand(
        self, product: Instruction, rows: int, groups: Sequence[Sequence[int]], run: int | None = None
    ) -> Instruction | None:
        """The right operand, with its axes in the groups' order, as it is read from its packed form.

        With a `run`, only so many terms at a time are neighbours in the left operand.
        """
        weights = product.operands[1]
        sums = product.result_shapes[0].element_type
        batch, terms, columns = (math.prod(weights.dimensions[axis] for axis in axes) for axes in groups)
        if not suits_tiles(rows, columns, terms, self.target):
            return None
        numerics = types.register_type(sums), products.formats_of(product), products.keeps_subnormals(product)
        use = choose_unit(rows, columns, [terms], *numerics, self.target)
        type = products.ELEMENT_TYPES.get(use.formats[1], sums)
        size = batch * round_up(terms, use.unit.terms) * round_up(columns, use.unit.columns) * type.byte_size
        if (run or 0) % use.unit.terms or not self._pays(weights, rows, size):
            return None
        packed = self._pack(weights, tuple(map(tuple, groups)), use, type)
        dimensions = [weights.dimensions[axis] for axes in groups for axis in axes]
        return ops.reshape(ops.unpack_panels(packed, terms, columns), dimensions)

    def _dot(self, dot: Instruction) -> Instruction | None:
        left, right = dot_sides(dot)
        lhs = dot.operands[0]
        rows = math.prod(lhs.dimensions[axis] for axis in left.free)
        rhs = self._operand(dot, rows, [right.batching, right.contracting, right.free])
        if rhs is None:
            return None
        axes = tuple(range(rhs.rank - len(right.free)))
        batching, contracting = axes[: len(right.batching)], axes[len(right.batching) :]
        return dot.changed(
            operands=[lhs, rhs], rhs_batching_dimensions=batching, rhs_contracting_dimensions=contracting
        )

    def _convolution(self, call: Instruction) -> Instruction | None:
        config = call.attributes.convolution
        is_plain = calls.roles(call) == "xwy" and config.groups == 1 and not config.is_flipped
        outputs, inputs, *taps = config.w_order
        size = calls.sizes(call)
        has_channels_last = config.algorithm == "padded_gemm" or math.prod(size["w"][2:]) == 1
        if not is_plain or not has_channels_last or config.algorithm not in ("implicit_gemm", "padded_gemm"):
            return None
        rows = math.prod(size["y"]) // size["y"][1]
        w = self._operand(call, rows, [(), (*taps, inputs), (outputs,)], run=size["w"][1])
        if w is None:
            return None
        x, _, *extras = call.operands
        return calls.changed(call, [x, w, *extras], w_order=(len(taps) + 1, len(taps), *range(len(taps))))

    def _enter(self, call: Instruction) -> Instruction:
        """Pack within a loop, branch or tiled call, and move the packing of steady operands before it."""
        *others, body = call.computations
        if call.opcode == "call":  # All calls must go on sharing their callee.
            if body not in self.owner.callees:
                self.owner.callees[body] = self.owner.run_on(body, ())
            return call.with_operands(call.operands, [self.owner.callees[body]])
        if call.opcode == "case":
            return call.with_operands(call.operands, [self.owner.run_on(x, ()) for x in call.computations])
        if call.opcode == "while":
            steady = list(body.parameters[len(body.results) :])
        else:
            pairs = zip(body.parameters, call.operands, strict=True)
            steady = [x for x, operand in pairs if x.shape.byte_size == operand.shape.byte_size]
        body = self.owner.run_on(body, steady)
        packed = (x.operands[0] for x in body.instructions if x.opcode == "unpack_panels")
        moved = [x for x in dict.fromkeys(packed) if x.opcode != "constant"]
        call = computed_outside(call.with_operands(call.operands, [*others, body]), moved)
        kept = len(call.operands) - len(moved)
        added = map(_folded, call.operands[kept:]) if self.owner.packs_constants else call.operands[kept:]
        call = call.with_operands([*call.operands[:kept], *added])
        return without_unused_operands(call) if moved else call

    def __call__(self, instruction: Instruction) -> Instruction | None:
        if instruction in self._entered:
            return None
        if instruction.opcode in ("call", "case", "tiled_call", "while"):
            self._entered.add(entered := self._enter(instruction))
            return entered
        if instruction.opcode not in _PRODUCTS:
            return None
        return (self._dot if instruction.opcode == "dot_general" else self._convolution)(instruction)


@dataclass(frozen=True)
class WeightPacking(HloPass):
    """Runs just before fusion, which takes each `unpack_panels` into its product."""

    target: Target
    packs_constants: bool = True
    """Whether it may, although other programs could then no longer share those constants."""
    callees: dict[Computation, Computation] = field(default_factory=dict, compare=False)
    """What each callee has become in the current run."""

    def run_on(self, computation: Computation, steady: Collection[Instruction]) -> Computation:
        if not computation.has_any(_PRODUCTS):
            return computation
        return rewrite(computation, _Packer(self, computation, steady))

    def run(self, module: Module) -> Module:
        return with_entry(module, replace(self, callees={}).run_on(module.entry, ()))
