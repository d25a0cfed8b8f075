"""How a kernel that computes an op reaches each of that op's operands."""

from __future__ import annotations

import math

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import convolution_calls, opcodes, traits
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.fusion.groups import FusionGroup, Use

_SCALAR = ("scalar",)
"""The path to an array of one element, which is the same from every point."""


def _regroups(reshape: Instruction) -> bool:
    """Whether it does more than add and drop dimensions of size one."""
    old, new = ([size for size in x.dimensions if size != 1] for x in (reshape.operands[0], reshape))
    return old != new


def _reads_once(gather: Instruction, costs: PassCosts) -> bool:
    """Whether it reads fewer elements than there are, or as many in rows that fill whole lines of memory."""
    read, present = gather.shape.element_count, gather.operands[0].shape.element_count
    row = math.prod(gather.attributes.slice_sizes[-1:])
    return read < present or (read == present and row >= costs.shortest_gathered_row)


def operand_use(user: Instruction, number: int, use: Use, costs: PassCosts) -> Use:
    """How a kernel that computes `user` for `use` reaches one of its operands."""
    operand = user.operands[number]
    opcode = user.opcode
    if opcode == "reshape" and use.path and _regroups(user):
        return use._replace(regroupings=use.regroupings + 1)
    if opcode in opcodes.ELEMENTWISE or opcode == "reshape":
        return use
    if operand.shape.element_count == 1:
        return Use(use.space, _SCALAR)
    step = user if opcode == "transpose" else (user, number)
    use = use._replace(path=(*use.path, step))
    if opcode == "reduce":
        return use._replace(copies=use.copies * traits.reduced_count(user))
    if opcode == "gather":
        # Indices are computed once per window, since that work leaves the loop over the window.
        is_load = number == 0 and (use.is_load or not costs.storing or not _reads_once(user, costs))
        return use._replace(is_load=is_load, is_repeated=use.is_repeated and number == 0)
    return use._replace(is_repeated=use.is_repeated or opcode == "broadcast_in_dim")


def hero_operand_use(hero: Instruction, number: int, group: FusionGroup) -> Use:
    """How the kernel around a hero reaches one of that hero's operands."""
    operand = hero.operands[number]
    path = ((hero, number),)
    if operand.shape.element_count == 1:
        return Use(group.space, _SCALAR)
    if hero.opcode == "reduce":
        return Use(group.inner_space)
    if hero.opcode == "dot_general":
        contracting = hero.attributes.lhs_contracting_dimensions
        depth = math.prod(hero.operands[0].dimensions[axis] for axis in contracting)
        return Use(group.space, path, is_load=operand.shape.element_count < hero.shape.element_count * depth)
    if hero.opcode == "convolution":
        spatial = hero.attributes.kernel_spatial_dimensions
        is_windowed = any(hero.operands[1].dimensions[axis] > 1 for axis in spatial)
        return Use(group.space, path, is_repeated=is_windowed and number == 0, is_load=True)
    if hero.opcode == "convolution_call":
        # The side input is read once, and so is x by algorithms that copy it. The bias is broadcast.
        is_copied = hero.attributes.convolution.algorithm in ("direct", "winograd")
        is_windowed = math.prod(convolution_calls.sizes(hero)["w"][2:]) > 1 and not is_copied
        is_repeated = operand.rank == 1 or (number == 0 and is_windowed)
        return Use(group.space, path, is_repeated=is_repeated, is_load=number < 2)
    if hero.opcode == "reduce_window":
        sizes = zip(hero.attributes.window_dimensions, hero.attributes.window_strides, strict=True)
        return Use(group.space, path, is_repeated=any(window > stride for window, stride in sizes))
    return Use(group.space, path)
