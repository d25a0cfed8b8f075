"""Prints the straight-line instructions of a function as LLVM IR."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from codegen.ir.nodes import Data, Function, Value
from codegen.ir.types import F32, I32, Type
from codegen.llvm import spelling
from codegen.llvm.spelling import type_name, type_suffix
from codegen.targets.target import Target

_LOCAL_NAME = re.compile(r"%([a-z]\w*)")
_MOST_SEPARATE_LOADS = 64
"""How many scalar loads may replace gathers in one function. Its main loop comes first, and so gets them."""


class _Names(dict[Value, str]):
    """How each value is spelled. Looking up one that is there runs no Python."""

    def __init__(self, spell: Callable[[Value], str]) -> None:
        self._spell = spell

    def __missing__(self, value: Value) -> str:
        return self._spell(value)


class InstructionEmitter:
    """Prints instructions. `emit_OP` prints the op `OP` and returns its name; tables cover the rest."""

    def __init__(self, target: Target, is_quick: bool = False) -> None:
        self.target = target
        self._is_quick = is_quick
        self.lines: list[str] = []
        self.names = _Names(self._spell)
        self.name = self.names.__getitem__
        self.symbols: list[Function | Data] = []
        """What the instructions refer to."""
        self._separate_loads_left = _MOST_SEPARATE_LOADS

    def _spell(self, value: Value) -> str:
        """The name of a value that `names` lacks."""
        name = self.names[value] = self._leaf(value)
        return name

    def _symbol(self, symbol: Function | Data) -> str:
        self.symbols.append(symbol)
        return f"@{symbol.name}"

    def _leaf(self, value: Value) -> str:
        if value.op == "address":
            return self._symbol(value.attribute)
        scalar = type_name(value.type.scalar)
        if value.op == "constant":
            number = spelling.number(value.attribute, value.type)
            return number if value.type.lanes == 1 else f"splat ({scalar} {number})"
        if value.op == "constant_vector":
            return f"<{', '.join(f'{scalar} {spelling.number(x, value.type)}' for x in value.attribute)}>"
        raise TypeError(f"{value} is used outside the block or function that made it")

    def typed(self, value: Value) -> str:
        return f"{type_name(value.type)} {self.name(value)}"

    def typed_list(self, values: Iterable[Value]) -> str:
        return ", ".join([f"{type_name(value.type)} {self.name(value)}" for value in values])

    def define(self, text: str) -> str:
        """Print an instruction that has a result, and return the name that it gets."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def _alignment(self, type: Type) -> int:
        return type.element_bytes or self.target.pointer_bits // 8

    def emit_regular(self, value: Value) -> str:
        type = value.type
        operands = value.operands
        instruction = spelling.INSTRUCTIONS[type.kind].get(value.op)
        if instruction is not None:
            left, right = operands
            name = self.define(f"{instruction} {type_name(type)} {self.name(left)}, {self.name(right)}")
            if value.op in ("shift_left", "shift_right") and right.op != "constant":
                return self.define(f"freeze {type_name(type)} {name}")
            return name
        is_extreme = value.op in ("minimum", "maximum") and all(x.op != "constant" for x in operands)
        if is_extreme and type.is_float and self.target.architecture == "x86_64":
            return self._x86_extreme(value)
        intrinsic = spelling.INTRINSICS[type.kind][value.op]
        arguments = self.typed_list(operands) + (", i1 0" if intrinsic in ("abs", "ctlz") else "")
        return self._call_llvm(type, f"{intrinsic}.{type_suffix(type)}", arguments)

    def _call_llvm(self, type: Type, intrinsic: str, arguments: str) -> str:
        return self.define(f"call {type_name(type)} @llvm.{intrinsic}({arguments})")

    # Arithmetic

    def _x86_extreme(self, value: Value) -> str:
        """A float minimum or maximum. Scalars become vectors, whose bits join without integer registers."""
        type = value.type
        names = [self.name(operand) for operand in value.operands]
        if type.lanes > 1:
            return self._extreme_in_both_orders(value.op, type, names)
        vector = type.with_lanes(128 // type.bits)
        insertion = f"insertelement {type_name(vector)} poison, {type_name(type)}"
        names = [self.define(f"{insertion} {name}, i32 0") for name in names]
        result = self._extreme_in_both_orders(value.op, vector, names)
        return self.define(f"extractelement {type_name(vector)} {result}, i32 0")

    def _extreme_in_both_orders(self, op: str, type: Type, names: list[str]) -> str:
        """Join the bits of x86's minimum or maximum in both orders: half the work of LLVM's expansion.

        Those instructions return their second operand for a NaN or two zeros.
        """
        floats, bits = type_name(type), type_name(type.with_kind("signed"))
        relation = "olt" if op == "minimum" else "ogt"

        def pick(left: str, right: str) -> str:
            wins = self.define(f"fcmp {relation} {floats} {left}, {right}")
            winner = self.define(f"select <{type.lanes} x i1> {wins}, {floats} {left}, {floats} {right}")
            return self.define(f"bitcast {floats} {winner} to {bits}")

        both = f"{bits} {pick(*names)}, {pick(*reversed(names))}"
        joined = self.define(f"or {both}")
        if op == "maximum":
            sign = f"splat (i{type.bits} {-(1 << type.bits - 1)})"
            signs_differ = self.define(f"and {bits} {self.define(f'xor {both}')}, {sign}")
            joined = self.define(f"xor {bits} {joined}, {signs_differ}")
        return self.define(f"bitcast {bits} {joined} to {floats}")

    def emit_multiply_high(self, value: Value) -> str:
        """LLVM finds the one instruction only if all of these stand in the same block."""
        type = value.type
        wide = f"<{type.lanes} x i{2 * type.bits}>"
        left, right = (self.define(f"sext {self.typed(x)} to {wide}") for x in value.operands)
        product = self.define(f"mul {wide} {left}, {right}")
        high = self.define(f"lshr {wide} {product}, splat (i{2 * type.bits} {type.bits})")
        return self.define(f"trunc {wide} {high} to {type_name(type)}")

    def emit_negate(self, value: Value) -> str:
        return self.define(f"fneg {self.typed(value.operands[0])}")

    def emit_compare(self, value: Value) -> str:
        left, right = value.operands
        instruction = spelling.comparison(value.attribute, left.type)
        return self.define(f"{instruction} {self.typed(left)}, {self.name(right)}")

    def emit_select(self, value: Value) -> str:
        # LLVM's quick selector would blend a scalar float straight from memory, and read 16 bytes for it.
        is_blend = self._is_quick and value.type.is_float and value.type.lanes == 1
        if is_blend or (self.target.architecture != "x86_64" and self._resembles_extreme(value)):
            return self._select_bits(value)
        return self.define(f"select {self.typed_list(value.operands)}")

    def _resembles_extreme(self, select: Value) -> bool:
        """Whether it picks one of the floats that it compares, or a constant in place of one."""
        condition, *arms = select.operands
        while condition.op == "xor":
            condition = condition.operands[0]
        if not select.type.is_float or condition.op != "compare":
            return False
        picked = {self.name(arm) for arm in arms if arm.op != "constant"}
        return bool(picked) and picked <= {*map(self.name, condition.operands)}

    def _select_bits(self, select: Value) -> str:
        """Select in integers, lest LLVM use a minimum or maximum that treats zeros or NaNs in its own way."""
        condition, *arms = select.operands
        bits = type_name(select.type.with_kind("signed"))
        on_true, on_false = (self.define(f"bitcast {self.typed(arm)} to {bits}") for arm in arms)
        difference = self.define(f"xor {bits} {on_true}, {on_false}")
        change = self.define(f"select {self.typed(condition)}, {bits} {difference}, {bits} zeroinitializer")
        picked = self.define(f"xor {bits} {on_false}, {change}")
        return self.define(f"bitcast {bits} {picked} to {type_name(select.type)}")

    def emit_convert(self, value: Value) -> str:
        (source,) = value.operands
        is_small_integer = source.type.is_integer and source.type.bits <= 32
        if is_small_integer and value.type is F32 and self.target.architecture == "nvptx64":
            return self._word_to_float(source)
        instruction = spelling.conversion(source.type, value.type)
        if instruction is None:
            return self.name(source)
        name = self.define(f"{instruction} {self.typed(source)} to {type_name(value.type)}")
        may_be_poison = instruction.startswith("fpto")
        return self.define(f"freeze {type_name(value.type)} {name}") if may_be_poison else name

    def _word_to_float(self, source: Value) -> str:
        """Convert through 32 bits, unseen by LLVM. NVIDIA's GPUs take four times as long from fewer."""
        word = self.name(source)
        if extension := spelling.conversion(source.type, I32):
            word = self.define(f"{extension} {self.typed(source)} to i32")
        sign = "s" if source.type.kind == "signed" else "u"
        return self.define(f'call float asm "cvt.rn.f32.{sign}32 $0, $1;", "=f,r"(i32 {word}) memory(none)')

    def emit_bitcast(self, value: Value) -> str:
        return self.define(f"bitcast {self.typed(value.operands[0])} to {type_name(value.type)}")

    emit_regroup = emit_bitcast

    def emit_half_to_float(self, value: Value) -> str:
        half = type_name(value.type).replace("float", "half")
        name = self.define(f"bitcast {self.typed(value.operands[0])} to {half}")
        return self.define(f"fpext {half} {name} to {type_name(value.type)}")

    def emit_float_to_half(self, value: Value) -> str:
        half = type_name(value.type).replace("i16", "half")
        name = self.define(f"fptrunc {self.typed(value.operands[0])} to {half}")
        return self.define(f"bitcast {half} {name} to {type_name(value.type)}")

    def emit_round_to_bfloat(self, value: Value) -> str:
        """Round a scalar into the upper half of a word, on NVIDIA GPUs, and any second one into the lower."""
        pair = ", ".join([*map(self.typed, value.operands), "float 0.0"][:2])
        rounded = self.define(f"call <2 x bfloat> @llvm.nvvm.ff2bf16x2.rn({pair})")
        return self.define(f"bitcast <2 x bfloat> {rounded} to i32")

    def emit_exponent_instruction(self, value: Value) -> str:
        type = value.type
        width = type.bits * type.lanes
        names, immediates = spelling.EXPONENT_INSTRUCTIONS[value.attribute]
        unused = f"{type_name(type)} zeroinitializer"
        all_lanes = f"i{max(type.lanes, 8)} -1"
        arguments = [*map(self.typed, value.operands), *immediates, unused, all_lanes]
        if width == 512:
            arguments.append("i32 4")  # The current rounding mode.
        intrinsic = f"x86.avx512.mask.{names[type.bits]}.{width}"
        return self._call_llvm(type, intrinsic, ", ".join(arguments))

    def emit_spelled(self, value: Value) -> str:
        text, keys = value.attribute
        names = dict(zip(keys, map(self.name, value.operands), strict=True))
        prefix = f"%s{len(self.lines)}."
        self.lines.append(_LOCAL_NAME.sub(lambda match: names.get(match[1], prefix + match[1]), text))
        return f"{prefix}result"

    # Lanes

    def emit_splat(self, value: Value) -> str:
        type = type_name(value.type)
        name = self.define(f"insertelement {type} poison, {self.typed(value.operands[0])}, i32 0")
        first_lane = f"<{value.type.lanes} x i32> zeroinitializer"
        return self.define(f"shufflevector {type} {name}, {type} poison, {first_lane}")

    def emit_extract(self, value: Value) -> str:
        return self.define(f"extractelement {self.typed_list(value.operands)}")

    def emit_insert(self, value: Value) -> str:
        vector, lane, scalar = map(self.typed, value.operands)
        return self.define(f"insertelement {vector}, {scalar}, {lane}")

    def emit_shuffle(self, value: Value) -> str:
        first, second = map(self.typed, value.operands)
        lanes = ", ".join([f"i32 {lane}" for lane in value.attribute])
        return self.define(f"shufflevector {first}, {second}, <{value.type.lanes} x i32> <{lanes}>")

    def emit_permute(self, value: Value) -> str:
        intrinsic = f"x86.{spelling.PERMUTES[type_suffix(value.type)]}"
        return self._call_llvm(value.type, intrinsic, self.typed_list(value.operands))

    def emit_any(self, value: Value) -> str:
        (mask,) = value.operands
        return self.define(f"call i1 @llvm.vector.reduce.or.{type_suffix(mask.type)}({self.typed(mask)})")

    # Memory

    def emit_offset(self, value: Value) -> str:
        pointer, count = value.operands
        operands = f"ptr {self.name(pointer)}, {type_name(count.type)} {self.name(count)}"
        return self.define(f"getelementptr {type_name(value.attribute)}, {operands}")

    def emit_load(self, value: Value) -> str:
        type = type_name(value.type)
        address = self.name(value.operands[0])
        name = self.define(f"load {type}, ptr {address}, align {self._alignment(value.type)}")
        if self._is_quick and value.type.lanes > 1:
            # LLVM narrows a load once for each use of a lane, and a quick machine aborts on the repeats.
            return self.define(f"freeze {type} {name}")
        return name

    def emit_store(self, value: Value) -> None:
        address, stored = value.operands
        operands = f"{type_name(stored.type)} {self.name(stored)}, ptr {self.name(address)}"
        self.lines.append(f"store {operands}, align {self._alignment(stored.type)}")

    def emit_masked_load(self, value: Value) -> str:
        type = type_name(value.type)
        address, mask = map(self.typed, value.operands[:2])
        suffix = type_suffix(value.type)
        place = f"{address}, i32 {self._alignment(value.type)}"
        if value.type.lanes > 1:
            arguments = f"{place}, {mask}, {type} zeroinitializer"
            return self._call_llvm(value.type, f"masked.load.{suffix}.p0", arguments)
        lane = self.define(f"bitcast {mask} to <1 x i1>")
        arguments = f"{place}, <1 x i1> {lane}, <1 x {type}> zeroinitializer"
        vector = self.define(f"call <1 x {type}> @llvm.masked.load.v1{suffix}.p0({arguments})")
        return self.define(f"extractelement <1 x {type}> {vector}, i32 0")

    def _gather_lane_by_lane(self, value: Value) -> str:
        pointer, offsets = map(self.typed, value.operands[:2])
        element, offset_type = type_name(value.type.scalar), type_name(value.operands[1].type.scalar)
        insertion = f"insertelement {type_name(value.type)}"
        vector = "poison"
        for lane in range(value.type.lanes):
            offset = self.define(f"extractelement {offsets}, i32 {lane}")
            address = self.define(f"getelementptr {element}, {pointer}, {offset_type} {offset}")
            loaded = self.define(f"load {element}, ptr {address}, align {self._alignment(value.type)}")
            vector = self.define(f"{insertion} {vector}, {element} {loaded}, i32 {lane}")
        return vector

    def emit_gather(self, value: Value) -> str:
        if self.target.integer_vector_bytes:
            return self._gather_lane_by_lane(value)  # LLVM crashes on some of Helium's, and NEON has none.
        # Separate loads take longer to compile, which only a loop over whole vectors repays.
        type = value.type
        lanes = type.lanes
        is_hot = value.block.is_loop and lanes % self.target.lanes(8) == 0
        if self.target.has_slow_gather and is_hot and lanes <= self._separate_loads_left:
            self._separate_loads_left -= lanes
            return self._gather_lane_by_lane(value)
        pointer, offsets = map(self.typed, value.operands[:2])
        addresses = self.define(f"getelementptr {type_name(type.scalar)}, {pointer}, {offsets}")
        place = f"<{lanes} x ptr> {addresses}, i32 {self._alignment(type)}"
        arguments = f"{place}, <{lanes} x i1> splat (i1 1), {type_name(type)} poison"
        return self._call_llvm(type, f"masked.gather.{type_suffix(type)}.v{lanes}p0", arguments)

    def emit_copy(self, value: Value) -> None:
        arguments = self.typed_list(value.operands)
        self.lines.append(f"call void @llvm.memcpy.p0.p0.i{self.target.pointer_bits}({arguments}, i1 0)")

    def emit_prefetch(self, value: Value) -> None:
        address = self.typed(value.operands[0])
        self.lines.append(f"call void @llvm.prefetch.p0({address}, i32 0, i32 {4 - value.attribute}, i32 1)")

    # Atomics and calls

    def emit_atomic_load(self, value: Value) -> str:
        address = self.typed(value.operands[0])
        alignment = self._alignment(value.type)
        return self.define(f"load atomic {type_name(value.type)}, {address} seq_cst, align {alignment}")

    def emit_atomic_store(self, value: Value) -> None:
        address, stored = value.operands
        alignment = self._alignment(stored.type)
        self.lines.append(f"store atomic {self.typed_list((stored, address))} seq_cst, align {alignment}")

    def emit_atomic_update(self, value: Value) -> str:
        operands = self.typed_list(value.operands)
        return self.define(f"atomicrmw {spelling.ATOMIC_UPDATES[value.attribute]} {operands} seq_cst")

    def emit_compare_exchange(self, value: Value) -> str:
        pair = self.define(f"cmpxchg {self.typed_list(value.operands)} seq_cst seq_cst")
        return self.define(f"extractvalue {{{type_name(value.operands[1].type)}, i1}} {pair}, 1")

    def emit_pause(self, value: Value) -> None:
        if self.target.architecture in spelling.PAUSES:
            self.lines.append(spelling.PAUSES[self.target.architecture])

    def _call(self, callee: str, type: Type, arguments: tuple[Value, ...]) -> str | None:
        text = f"call {type_name(type)} {callee}({self.typed_list(arguments)})"
        if type.kind != "void":
            return self.define(text)
        self.lines.append(text)
        return None

    def emit_call(self, value: Value) -> str | None:
        return self._call(self._symbol(value.attribute), value.type, value.operands)

    def emit_call_indirect(self, value: Value) -> str | None:
        return self._call(self.name(value.operands[0]), value.type, value.operands[1:])
