"""Opcodes by family. Names are StableHLO's wherever it has the op."""

UNARY = frozenset(
    {
        "abs",
        "cbrt",
        "ceil",
        "cosine",
        "count_leading_zeros",
        "erf",
        "exponential",
        "exponential_minus_one",
        "floor",
        "imag",
        "is_finite",
        "log",
        "log_plus_one",
        "logistic",
        "negate",
        "not",
        "popcnt",
        "real",
        "round_nearest_afz",
        "round_nearest_even",
        "rsqrt",
        "sign",
        "sine",
        "sqrt",
        "tan",
        "tanh",
    }
)

BINARY = frozenset(
    {
        "add",
        "and",
        "atan2",
        "complex",
        "divide",
        "maximum",
        "minimum",
        "multiply",
        "or",
        "power",
        "remainder",
        "shift_left",
        "shift_right_arithmetic",
        "shift_right_logical",
        "subtract",
        "xor",
    }
)

TERNARY = frozenset({"clamp", "fma"})

ELEMENTWISE = (
    UNARY | BINARY | TERNARY | {"bitcast_convert", "compare", "convert", "reduce_precision", "select"}
)
"""Ops whose operands all have the result's dimensions."""

MOVEMENT = frozenset(
    {"broadcast_in_dim", "concatenate", "pad", "reshape", "reverse", "slice", "transpose"}
    | {"dynamic_slice", "dynamic_update_slice", "gather", "unpack_panels"}
)
"""Ops whose elements are all copies of their operands', from places that are fixed or else computed."""

PRODUCTS = frozenset({"convolution", "convolution_call", "dot_general", "ragged_dot"})
"""Ops that sum products of the elements of their first two operands."""

CONTROL_FLOW = frozenset({"call", "case", "tiled_call", "while"})
"""Ops whose computations run on whole arrays; those of other ops combine or compare scalars."""

OPAQUE_CALLS = frozenset({"custom_call", "native_call"})
"""Ops that something other than our kernels runs. No pass looks into one, or changes its arrays' types."""


def arity(opcode: str) -> int:
    """How many operands a unary, binary or ternary op takes."""
    return 3 if opcode in TERNARY else 2 if opcode in BINARY else 1


def is_own(opcode: str) -> bool:
    """Whether a backend made this op up, as in `acme.dense`. Only that backend knows what it means."""
    return "." in opcode
