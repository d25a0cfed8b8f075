"""The half of the builder that makes pure values, folding constants and sharing equal values as it goes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

from codegen.ir import folding, integer_vectors
from codegen.ir.nodes import Block, Function, KernelModule, Operand, Value
from codegen.ir.types import BOOL, F32, I32, U16, Type

if TYPE_CHECKING:
    from codegen.ir.builder import Builder


def known(value: Value) -> Any:
    """The number that every lane holds, or None if that is not known."""
    return value.attribute if value.op == "constant" else None


class ArithmeticBuilder:
    """The base of `Builder`. Integers wrap, floats follow IEEE 754, and signedness comes from the type."""

    function: Function

    def __init__(self, module: KernelModule) -> None:
        self.module = module
        self.target = module.target
        self.index_type = module.index_type
        self.root = self.block = Block()
        self._self = cast("Builder", self)
        self._shared: dict[Hashable, Value] = {}
        self._integers: dict[tuple[Type, int], Value] = {}
        """The constants made from Python's integers, as most numbers are integers seen before."""

    def emit(self, op: str, type: Type, operands: tuple[Value, ...] = (), attribute: Any = None) -> Value:
        """Append an instruction that has an effect or depends on one."""
        value = Value(self._self, self.block, op, type, operands, attribute)
        self.block.instructions.append(value)
        self.function.size += 1
        return value

    def pure(self, op: str, type: Type, operands: tuple[Value, ...], attribute: Hashable = None) -> Value:
        """Make a value that has no effect, or find an equal one.

        It is placed outside the loops that it does not depend on, but never leaves a branch.
        """
        key = op, type, operands, attribute
        value = self._shared.get(key)
        if value is None:
            block = self.block
            if block.is_loop:
                depth = 0
                for operand in operands:
                    if operand.block.depth > depth:
                        depth = operand.block.depth
                while block.is_loop and block.depth > depth and block.parent:
                    block = block.parent
            value = self._shared[key] = Value(self._self, block, op, type, operands, attribute)
            block.instructions.append(value)
            block.shared.append(key)
            self.function.size += 1
        return value

    def forget_values(self) -> None:
        """Keep no value alive, once nothing more is to be built."""
        self._shared.clear()
        self._integers.clear()

    def _leaf(self, op: str, type: Type, attribute: Any, key: Hashable) -> Value:
        """A value that emitters spell where it is used; it is in no block's list."""
        value = self._shared.get((op, type, key))
        if value is None:
            value = self._shared[op, type, key] = Value(self._self, self.root, op, type, (), attribute)
        return value

    # Constants and lanes

    def constant(self, number: Any, type: Type) -> Value:
        """The number in every lane."""
        is_integer = number.__class__ is int
        if is_integer and (made := self._integers.get((type, number))) is not None:
            return made
        held = folding.normalize(number, type)
        # A zero is known by its text, which tells 0.0 from -0.0.
        made = self._leaf("constant", type, held, held or repr(held))
        if is_integer:
            self._integers[type, number] = made
        return made

    def constant_vector(self, numbers: Sequence[Any], type: Type) -> Value:
        """One number per lane."""
        type = type.with_lanes(len(numbers))
        lanes = tuple(folding.normalize(number, type) for number in numbers)
        if len(set(map(repr, lanes))) == 1:
            return self.constant(lanes[0], type)
        return self._leaf("constant_vector", type, lanes, repr(lanes))

    def coerce(self, operand: Operand, type: Type) -> Value:
        """A number or a scalar as a value of `type`."""
        if not isinstance(operand, Value):
            return self.constant(operand, type)
        if operand.type is type:
            return operand
        if operand.type is not type.scalar:
            raise TypeError(f"expected {type}, got {operand.type}")
        return self.splat(operand, type.lanes)

    def _unify(self, *operands: Operand) -> list[Value]:
        """The operands as values of one type, the one with the most lanes."""
        widest = None
        for operand in operands:
            if isinstance(operand, Value) and (widest is None or operand.type.lanes > widest.lanes):
                widest = operand.type
        if widest is None:
            raise TypeError("one operand must be a value, to give the type")
        return [x if isinstance(x, Value) and x.type is widest else self.coerce(x, widest) for x in operands]

    def splat(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        if value.type.lanes != 1:
            raise TypeError(f"cannot widen {value.type} to {lanes} lanes")
        if value.op == "constant":
            return self.constant(value.attribute, value.type.with_lanes(lanes))
        return self.pure("splat", value.type.with_lanes(lanes), (value,))

    def extract(self, vector: Value, lane: Value | int) -> Value:
        if vector.type.lanes == 1:
            return vector
        if vector.op == "constant":
            return self.constant(vector.attribute, vector.type.scalar)
        if vector.op == "splat":
            return vector.operands[0]
        lane = lane if isinstance(lane, Value) else self.constant(lane, I32)
        return self.pure("extract", vector.type.scalar, (vector, lane))

    def insert(self, vector: Value, lane: Value | int, scalar: Value) -> Value:
        if vector.type.lanes == 1:
            return scalar
        lane = lane if isinstance(lane, Value) else self.constant(lane, I32)
        return self.pure("insert", vector.type, (vector, lane, scalar))

    def pack(self, scalars: Sequence[Value]) -> Value:
        """The vector of the given scalars."""
        vector = self.splat(scalars[0], len(scalars))
        for lane, scalar in enumerate(scalars):
            if scalar is not scalars[0]:
                vector = self.insert(vector, lane, scalar)
        return vector

    def shuffle(self, first: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Pick lanes of `first` followed by `second`, which has the same type."""
        count = first.type.lanes
        lanes = tuple(lanes)
        second = first if second is None else second
        if lanes == tuple(range(count)):
            return first
        if count == 1 or len(lanes) == 1:
            return self.pack([self.extract((first, second)[lane // count], lane % count) for lane in lanes])
        return self.pure("shuffle", first.type.with_lanes(len(lanes)), (first, second), lanes)

    def permute(self, table: Value, numbers: Value) -> Value:
        """Pick lanes of a full register by the low bits of integers, for the target's `permuted_bits`."""
        integer = table.type.with_kind("signed")
        picked = self.pure("permute", integer, (table.bitcast(integer), numbers.convert(integer)))
        return picked.bitcast(table.type)

    def any(self, mask: Value) -> Value:
        """Whether any lane is true."""
        if mask.type.lanes == 1 or mask.op in ("constant", "splat"):
            return self.extract(mask, 0)
        return self.pure("any", BOOL, (mask,))

    # Elementwise ops

    def unary(self, op: str, value: Value) -> Value:
        """Apply an op of one operand.

        Floats: negate, abs, sqrt; and floor, ceil, truncate, round_even if the target `has_rounding`.
        Integers: abs, population_count, count_leading_zeros.
        """
        if op == "abs" and value.type.kind == "unsigned":
            return value
        return self.pure(op, value.type, (value,))

    def binary(self, op: str, left: Operand, right: Operand) -> Value:
        """Apply add, subtract, multiply, divide, minimum or maximum; to floats copy_sign; to integers
        remainder, shift_left or shift_right; and to integers and booleans `and`, `or` or `xor`.

        Integer division truncates, and must neither overflow nor divide by zero. A shift by the width or
        more gives an unspecified number. Float minimum and maximum propagate NaN and put -0 below +0.
        """
        if not isinstance(left, Value):
            left, right = self._unify(left, right)
        elif not isinstance(right, Value):
            if right.__class__ is int and left.type.is_integer and right == folding.RIGHT_IDENTITIES.get(op):
                return left
            right = self.constant(right, left.type)
        elif left.type is not right.type:
            left, right = self._unify(left, right)
        if not left.type.is_float:
            if left.op == "constant" and op in folding.COMMUTATIVE:
                left, right = right, left
            if right.op == "constant":
                folded = self._fold_integer(op, left, right)
                if folded is not None:
                    return folded
            if (
                self._is_integer_vector(left)
                and (other := integer_vectors.binary(op, left, right)) is not None
            ):
                return other
            if op in ("divide", "remainder") and right.op != "constant":
                # It may trap, so it must not be moved to where it would not have run.
                return self.emit(op, left.type, (left, right))
        elif op in ("minimum", "maximum") and not self.target.offers("minimum", left.type.bits):
            return self._extreme_by_comparing(op, left, right)
        elif op == "copy_sign" and self.target.architecture.startswith(("armv", "thumb")):
            return self._copy_sign_in_bits(left, right)
        return self.pure(op, left.type, (left, right))

    def _is_integer_vector(self, value: Value) -> bool:
        """Whether it is in one of the vectors that this target has for integers alone."""
        return bool(self.target.integer_vector_bytes) and value.type.is_integer and value.type.lanes > 1

    def _copy_sign_in_bits(self, magnitude: Value, sign: Value) -> Value:
        """For 32-bit Arm with half floats, LLVM aborts on copying the sign of one that was widened."""
        bits = magnitude.type.with_kind("unsigned")
        sign_bit = 1 << bits.bits - 1
        return ((magnitude.bitcast(bits) & (sign_bit - 1)) | (sign.bitcast(bits) & sign_bit)).bitcast(
            sign.type
        )

    def _extreme_by_comparing(self, op: str, left: Value, right: Value) -> Value:
        low, high = (left, right) if op == "minimum" else (right, left)
        is_negative = low.bitcast(low.type.with_kind("signed")) < 0
        return self.select(left.ne(left) | (low < high) | (low.eq(high) & is_negative), left, right)

    def _fold_integer(self, op: str, left: Value, right: Value) -> Value | None:
        number = right.attribute
        if left.op == "constant" and op in folding.INTEGER_OPS:
            return self.constant(folding.INTEGER_OPS[op](left.attribute, number), left.type)
        if number == folding.RIGHT_IDENTITIES.get(op):
            return left
        if number == 0 and op in ("multiply", "and"):
            return right
        if op in ("and", "or") and number == folding.normalize(-1, left.type):
            return left if op == "and" else right
        if op == "add" and left.op == "add" and left.operands[1].op == "constant":
            return left.operands[0] + (left.operands[1].attribute + number)
        return None

    def minimum(self, left: Operand, right: Operand) -> Value:
        return self.binary("minimum", left, right)

    def maximum(self, left: Operand, right: Operand) -> Value:
        return self.binary("maximum", left, right)

    def multiply_add(self, left: Operand, right: Operand, addend: Operand) -> Value:
        """`left * right + addend`, rounded once if the target `has_fma` and twice otherwise."""
        operands = self._unify(left, right, addend)
        if operands[0].type.is_float and self.target.offers("fma", operands[0].type.bits):
            return self.pure("fma", operands[0].type, tuple(operands))
        return operands[0] * operands[1] + operands[2]

    def multiply_high(self, left: Value, right: Value) -> Value:
        """The upper half of the full product of two vectors of signed integers."""
        return self.pure("multiply_high", left.type, (left, right))

    def compare(self, relation: str, left: Operand, right: Operand) -> Value:
        """Test the relation eq, ne, lt, le, gt or ge. With a NaN only `ne` holds."""
        left, right = self._unify(left, right)
        type = BOOL.with_lanes(left.type.lanes)
        if left.op == right.op == "constant":
            return self.constant(folding.COMPARISONS[relation](left.attribute, right.attribute), type)
        return self.pure("compare", type, (left, right), relation)

    def select(self, condition: Value, on_true: Operand, on_false: Operand) -> Value:
        on_true, on_false = self._unify(on_true, on_false)
        lanes = max(condition.type.lanes, on_true.type.lanes)
        if condition.op == "constant" or on_true is on_false:
            return self.splat(on_true if known(condition) else on_false, lanes)
        on_true, on_false = self.splat(on_true, lanes), self.splat(on_false, lanes)
        return self.pure("select", on_true.type, (self.splat(condition, lanes), on_true, on_false))

    def convert(self, value: Value, type: Type) -> Value:
        """The same number in the scalar type `type`, in as many lanes.

        Integers wrap; to a boolean means "is not zero"; float to integer truncates, and gives an
        unspecified number when out of range. Pointers convert to and from integers.
        """
        if type is value.type or (type := type.with_lanes(value.type.lanes)) is value.type:
            return value
        if type.kind == "bool":
            return value.ne(0)
        if value.op == "constant" and not value.type.is_float and not type.is_float:
            return self.constant(value.attribute, type)
        if self._is_integer_vector(value) and (other := integer_vectors.convert(value, type)) is not None:
            return other
        return self.pure("convert", type, (value,))

    def bitcast(self, value: Value, type: Type) -> Value:
        """The same bits in the scalar type `type`, which is as wide, in as many lanes."""
        type = type.with_lanes(value.type.lanes)
        if type.bits != value.type.bits:
            raise TypeError(f"cannot bitcast {value.type} to {type}")
        if value.op == "bitcast":
            value = value.operands[0]
        if type.is_integer and value.type.is_integer:
            return self.convert(value, type)
        return value if type is value.type else self.pure("bitcast", type, (value,))

    def regroup(self, vector: Value, type: Type) -> Value:
        """The bytes of a vector as lanes of the scalar type `type`, as if stored and loaded again."""
        lanes = vector.type.lanes * vector.type.bits // type.bits
        return self.pure("regroup", type.with_lanes(lanes), (vector,))

    def half_to_float(self, bits: Value) -> Value:
        """The f32 of an f16 held in a u16. The target must have `has_half_conversion`."""
        return self.pure("half_to_float", F32.with_lanes(bits.type.lanes), (bits,))

    def float_to_half(self, value: Value) -> Value:
        """The nearest f16 to an f32, as a u16. The target must have `has_half_conversion`."""
        return self.pure("float_to_half", U16.with_lanes(value.type.lanes), (value,))

    def exponent_instruction(self, name: str, *operands: Value) -> Value:
        """Work on the exponents of floats that exactly fill a register, if `has_exponent_instructions`.

        scale: x * 2^floor(y). exponent: floor(log2(|x|)). mantissa: x over the power of two that brings it
        into [3/4, 3/2); 1 for zeros and infinity, and NaN below zero. integer: the nearest signed integer
        of the same width, if there is one.
        """
        type = operands[0].type.with_kind("signed" if name == "integer" else "float")
        return self.pure("exponent_instruction", type, operands, name)

    def spelled(self, text: str, type: Type, **operands: Value) -> Value:
        """Run LLVM instructions that a target's record spells, and give their `%result` unless it is void.

        The text refers to each operand as `%name`, without its type. Its other names are its own.
        """
        return self.emit("spelled", type, tuple(operands.values()), (text, tuple(operands)))
