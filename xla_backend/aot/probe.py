"""Finds what a CPU with some features can do, by looking at the code that LLVM makes for it.

LLVM has no interface that lists the features which a CPU implies.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence

from codegen.targets.arm32_units import HELIUM_8
from codegen.targets.costs import HELIUM_COSTS
from codegen.targets.cpu_units import Offer, offers_for
from codegen.targets.table import TargetDescription, TargetError
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit
from xla_backend.backends.cross_compiler import cross_compile, module_header

_INTRINSICS = {
    "fma": {"fma": 3},
    "minimum": {"minimum": 2, "maximum": 2},
    "rounding": {"floor": 1, "ceil": 1, "trunc": 1, "roundeven": 1},
    "sqrt": {"sqrt": 1},
}
"""For each op of `Target.offers`, its intrinsics and how many operands they take."""
_FLOATS = {32: "float", 64: "double"}
_CHAINS = {"float": (4, "fmul", "fadd"), "i16": (2, "xor", "add")}
"""Types with their sizes, and two ops that LLVM cannot merge."""
_CHAIN_LENGTH = 32
_HAS_HALF = ("x86_64", "aarch64", "arm", "thumb")
"""The architectures on which to try `half`. Elsewhere some versions of LLVM abort on it."""
_HALF = "%h = load half, ptr %p\n%x = fpext half %h to float\n%y = fadd float %x, %x\n"
_HALF += "%z = fptrunc float %y to half\nstore half %z, ptr %p"
_NEEDS_FEATURES = """
define internal void @needs_{number}_(ptr %p) "target-features"="{features}" {{
store volatile i8 0, ptr %p
ret void
}}
define void @caller_{number}(ptr %p) {{
call void @needs_{number}_(ptr %p)
ret void
}}"""
_LAYOUT = """@layout = constant <{ [3 x i8], i16, ptr, [3 x i8] }>
    <{ [3 x i8] c"xb<", i16 1, ptr null, [3 x i8] c">xb" }>"""
_LAYOUT_BYTES = re.compile(rb"xb<(\x01\x00|\x00\x01)(\x00+)>xb")

_LABEL = re.compile(r"^_?probe_(\w+):", re.MULTILINE)
_OPERANDS = re.compile(r"^\s+[a-z]\S*(.*)", re.MULTILINE)
_LIBRARY_CALL = re.compile(
    r"(?<![\w.])(_*|__hexagon_)(fma|fm(in|ax)(imum)?|floor|ceil|trunc|roundeven|sqrt)(f|df2)?\b"
    r"|__(\w+hf\w*2|\w+_[hf]2[hf]\w*)"
)


def _intrinsics(op: str, bits: int) -> str:
    """A function body that uses each intrinsic of an op."""
    type = _FLOATS[bits]
    lines = [f"%x{number} = load volatile {type}, ptr %p" for number in range(3)]
    for name, count in _INTRINSICS[op].items():
        operands = ", ".join(f"{type} %x{number}" for number in range(count))
        lines += [f"%{name} = call {type} @llvm.{name}.f{bits}({operands})"]
        lines += [f"store volatile {type} %{name}, ptr %p"]
    return "\n".join(lines)


def _chain(scalar: str, vector_bytes: int) -> str:
    """A body of dependent ops, whose code is longer if a vector of this size takes several registers."""
    size, *ops = _CHAINS[scalar]
    type = f"<{vector_bytes // size} x {scalar}>" if vector_bytes else scalar
    lines = [f"%x{number} = load volatile {type}, ptr %p" for number in range(2)]
    lines += [f"%x{n} = {ops[n % 2]} {type} %x{n - 1}, %x{n - 2}" for n in range(2, _CHAIN_LENGTH + 1)]
    return "\n".join([*lines, f"store {type} %x{_CHAIN_LENGTH}, ptr %p"])


def _assembly(description: TargetDescription, bodies: dict[str, str]) -> dict[str, list[str]]:
    """The operands of each instruction of a function with each body."""
    functions = [
        f"define void @probe_{name}(ptr %p) nounwind {{\n{body}\nret void\n}}"
        for name, body in bodies.items()
    ]
    output = cross_compile(description, "\n".join([module_header(description), *functions]), "asm")
    _, *pieces = _LABEL.split(output.content.decode(errors="replace"))
    return {name: _OPERANDS.findall(text) for name, text in zip(pieces[::2], pieces[1::2], strict=True)}


def _check_layout(description: TargetDescription) -> None:
    """Check the byte order and the size of pointers. Code for wrong ones compiles, and computes nonsense."""
    image = cross_compile(description, f"{module_header(description)}\n{_LAYOUT}", "obj").content
    for one, pointer in _LAYOUT_BYTES.findall(image):
        facts = {"pointer_bits": 8 * len(pointer), "byte_order": "little" if one[0] else "big"}
        for key, value in facts.items():
            if value != getattr(description, key):
                raise TargetError(
                    f"{description.triple} has {key} = {value!r}, "
                    f"but its target file gives or defaults to {getattr(description, key)!r}"
                )


def _units(description: TargetDescription, offers: Sequence[Offer]) -> tuple[MatrixUnit, ...]:
    """The units whose features the CPU has. LLVM inlines a function only if its caller has all of its own."""
    functions = [module_header(description)]
    for number, offer in enumerate(offers):
        features = ",".join(filter(None, [description.features, *(f"+{x}" for x in offer.features.split())]))
        functions.append(_NEEDS_FEATURES.format(number=number, features=features))
    text = cross_compile(description, "\n".join(functions), "asm", optimize=True).content if offers else b""
    return tuple(
        offer.unit
        for number, offer in enumerate(offers)
        if not offer.features or b"needs_%d_" % number not in text
    )


@functools.lru_cache(64)
def probe_target(description: TargetDescription) -> Target:
    """What the described CPU can do. It raises `TargetError` if LLVM refuses the CPU or its features."""
    _check_layout(description)
    widths = [width for width in (16, 32, 64) if width <= description.vector_bytes]
    bodies = {f"{op}{bits}": _intrinsics(op, bits) for op in _INTRINSICS for bits in _FLOATS}
    bodies |= {f"{type}_{width}": _chain(type, width) for type in _CHAINS for width in [0, *widths]}
    if description.architecture.startswith(_HAS_HALF):
        bodies["half"] = _HALF
    is_arm32 = description.architecture.startswith(("arm", "thumb")) and description.pointer_bits == 32
    if is_arm32:
        bodies["i16_16"] = _chain("i16", 16)
        del bodies["minimum32"], bodies["minimum64"]  # LLVM aborts on them.
    code = _assembly(description, bodies)

    def calls_library(name: str) -> bool:
        return name not in code or any(map(_LIBRARY_CALL.search, code[name]))

    def is_one_register(width: int, types: Iterable[str] = _CHAINS) -> bool:
        return all(len(code[f"{type}_{width}"]) < 1.5 * len(code[f"{type}_0"]) for type in types)

    target = Target(
        triple=description.triple,
        cpu=description.cpu,
        features=description.features,
        pointer_bits=description.pointer_bits,
        byte_order=description.byte_order,
        vector_bytes=max(filter(is_one_register, widths), default=0),
        integer_vector_bytes=16 if is_arm32 and is_one_register(16, ["i16"]) else 0,
        vector_registers=description.vector_registers,
        has_fma=not calls_library("fma32"),
        has_rounding=not calls_library("rounding32"),
        has_half_conversion=not calls_library("half"),
        library_calls=frozenset(
            (op, bits) for op in _INTRINSICS for bits in _FLOATS if calls_library(f"{op}{bits}")
        ),
        saves_memory=description.firmware,
    )
    offers = offers_for(target.architecture, target.for_integers().vector_bytes)
    units = _units(description, offers)
    target = dataclasses.replace(target, matrix_units=units)
    if HELIUM_8 in units:
        return dataclasses.replace(target, costs=HELIUM_COSTS)
    if target.architecture == "x86_64" and target.vector_bytes == 64:
        return dataclasses.replace(target, vector_registers=32, has_exponent_instructions=True)
    return target
