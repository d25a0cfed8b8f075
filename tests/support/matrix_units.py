"""Every CPU's matrix unit on this machine: itself if the machine has it, or else a plain model of it.

A model stands in for the instruction alone, so the packing and the schedule are those of the hardware.
"""

import ctypes
import dataclasses
import functools
import re
import tempfile
from pathlib import Path

from codegen.targets.cpu_units import OFFERS
from tests.support.aot.machines import run_tool
from tests.support.cpu import HOST

UNITS = {offer.unit.name: offer for offer in OFFERS if offer.unit.columns > 1}
"""Those that make one sum at a time have their models in tests/codegen/simd/products/test_in_place.py."""
_ELEMENTS = {"s8": ("i8", "sext"), "u8": ("i8", "zext"), "s16": ("i16", "sext"), "bf16": ("i16", "zext")}


def _model_text(unit, formats):
    """The instruction as the record describes it: a multiply-add of vectors for each term."""
    lanes = unit.rows * unit.columns
    words = f"<{lanes} x i32>"
    total, multiply, add = (
        (f"<{lanes} x float>", "fmul", "fadd") if unit.sums == "f32" else (words, "mul", "add")
    )
    owners = int.__mod__ if unit.is_lanewise else int.__floordiv__, int.__mod__
    lines, sums = [], "%sums"
    for term in range(unit.terms):
        for side, format, owner in zip(("lhs", "rhs"), formats, owners, strict=True):
            element, extend = _ELEMENTS[format]
            codes, name = f"<{32 * lanes // int(element[1:])} x {element}>", f"%{side}{term}"
            picks = ", ".join(f"i32 {owner(lane, unit.columns) * unit.terms + term}" for lane in range(lanes))
            lines += [
                f"{name}a = bitcast {words} %{side} to {codes}",
                f"{name}b = shufflevector {codes} {name}a, {codes} poison, {words} <{picks}>",
                f"{name}c = {extend} <{lanes} x {element}> {name}b to {words}",
                f"{name}d = shl {words} {name}c, splat (i32 {16 if format == 'bf16' else 0})",
                f"{name} = bitcast {words} {name}d to {total}",
            ]
        lines += [f"%term{term} = {multiply} {total} %lhs{term}, %rhs{term}"]
        lines += [f"%sum{term} = {add} {total} {sums}, %term{term}"]
        sums = f"%sum{term}"
    return "\n".join([*lines, f"%result = bitcast {total} {sums} to {total}"])


@functools.cache
def _amx_model():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "amx.so")
        run_tool("gcc", "-O3", "-shared", "-fPIC", Path(__file__).with_name("amx_model.c"), "-o", library)
        return ctypes.CDLL(str(library))


def _calling_amx_model(text):
    def address(match):
        return f"inttoptr (i64 {ctypes.cast(_amx_model()[match[1]], ctypes.c_void_p).value} to ptr)"

    return re.sub(r"@llvm\.x86\.(\w+)", address, text) if isinstance(text, str) else text


def _modelled(unit):
    if unit.tiles is None:
        return unit._replace(instructions=tuple((x, _model_text(unit, x)) for x, _ in unit.instructions))
    instructions = tuple((formats, _calling_amx_model(text)) for formats, text in unit.instructions)
    return unit._replace(
        instructions=instructions, tiles=unit.tiles._make(map(_calling_amx_model, unit.tiles))
    )


def _runs_here(offer):
    if offer.unit.tiles:
        return offer.unit in HOST.matrix_units
    enabled = {feature[1:] for feature in HOST.features.split(",") if feature.startswith("+")}
    enabled |= {"sse4a", *(["avxvnni"] if "avx512vnni" in enabled else [])}  # Those change only the speed.
    fits = HOST.architecture.startswith(offer.architectures) and offer.vector_bytes <= HOST.vector_bytes
    return fits and set(offer.features.split()) <= enabled


@functools.cache
def target_with(name, is_small=False):
    """This machine with that unit alone, which looks so fast that all products it can take are given to it.

    With small caches, small arrays take the paths of large ones.
    """
    offer = UNITS[name]
    unit = offer.unit if _runs_here(offer) else _modelled(offer.unit)
    simd = HOST.costs.simd._replace(tile_set_up_cycles=0)
    target = dataclasses.replace(
        HOST,
        matrix_units=(unit._replace(cycles=unit.cycles / 1000),),
        vector_bytes=offer.vector_bytes,
        vector_registers=16 if offer.architectures == ("x86_64",) and offer.vector_bytes < 64 else 32,
        has_exponent_instructions=False,
        permuted_bits=(),
    )
    if is_small:
        simd = simd._replace(depth_bytes=128, task_work=256, tiny_product_results=0, tiny_product_terms=0)
        target = dataclasses.replace(target, l1_bytes=1 << 10, l2_bytes=16 << 10, thread_count=3)
    return dataclasses.replace(target, costs=dataclasses.replace(HOST.costs, simd=simd))
