"""Reads how much an object file holds and what it needs, in ELF, Mach-O, COFF and WebAssembly."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass

from codegen.targets.table import TargetError


@dataclass(frozen=True)
class ObjectSummary:
    """What an object file adds to a program, and what it needs from others."""

    format: str
    loaded_bytes: int
    """Code and data, without the tables that only the linker reads."""
    undefined_symbols: list[str]


def _name_at(image: bytes, start: int) -> str:
    return image[start : image.index(0, start)].decode()


def _read_elf(image: bytes) -> ObjectSummary:
    allocated, symbol_table = 2, 2
    is_wide = image[4] == 2
    order = "<>"[image[5] - 1]
    start, count = struct.unpack_from(order + ("40xQ12xH" if is_wide else "32xI12xH"), image)
    section = struct.Struct(order + ("4xIQ8xQQI20x" if is_wide else "4xII4xIII12x"))
    symbol = struct.Struct(order + ("I2xH16x" if is_wide else "I10xH"))
    sections = list(section.iter_unpack(image[start : start + count * section.size]))
    undefined = [
        _name_at(image, sections[link][2] + name)
        for type, _, offset, size, link in sections
        if type == symbol_table
        for name, home in symbol.iter_unpack(image[offset : offset + size])
        if name and not home
    ]
    loaded_bytes = sum(size for _, flags, _, size, _ in sections if flags & allocated)
    return ObjectSummary("elf", loaded_bytes, undefined)


def _read_mach_o(image: bytes) -> ObjectSummary:
    segment, symbol_table, undefined_external = 0x19, 0x2, 0x1
    position = 32
    loaded_bytes = 0
    undefined = []
    for _ in range(struct.unpack_from("<16xI", image)[0]):
        command, size = struct.unpack_from("<II", image, position)
        if command == segment:
            loaded_bytes += struct.unpack_from("<32xQ", image, position)[0]
        elif command == symbol_table:
            start, count, names = struct.unpack_from("<8xIII", image, position)
            symbols = struct.iter_unpack("<IB11x", image[start : start + 16 * count])
            # Each name has an underscore more than in C.
            undefined = [_name_at(image, names + name + 1) for name, x in symbols if x == undefined_external]
        position += size
    return ObjectSummary("mach-o", loaded_bytes, undefined)


def _read_coff(image: bytes) -> ObjectSummary:
    section_count, position, symbol_count = struct.unpack_from("<2xH4xII", image)
    sizes = struct.iter_unpack("<16xI20x", image[20 : 20 + 40 * section_count])
    names = position + 18 * symbol_count
    undefined = []
    while position < names:
        name, home, extra_records = struct.unpack_from("<8s4xh3xB", image, position)
        if not home:
            is_long = name.startswith(bytes(4))
            offset = int.from_bytes(name[4:], "little")
            undefined.append(_name_at(image, names + offset) if is_long else name.rstrip(b"\0").decode())
        position += 18 * (1 + extra_records)
    return ObjectSummary("coff", sum(size for (size,) in sizes), undefined)


class _WasmReader(io.BytesIO):
    def number(self) -> int:
        """An unsigned LEB128 number."""
        (byte,) = self.read(1)
        return byte if byte < 0x80 else byte & 0x7F | self.number() << 7

    def text(self) -> str:
        return self.read(self.number()).decode()

    def imported_functions(self) -> list[str]:
        """Read the section of imports. The linker itself makes the memory, table and stack pointer."""
        function, table, global_ = 0, 1, 3
        names = []
        for _ in range(self.number()):
            _, name, kind = self.text(), self.text(), self.number()
            if kind == function:
                names.append(name)
            if kind == table:
                self.number()
            first = self.number()
            if kind != function:
                for _ in range(1 if kind == global_ else 1 + (first & 1)):
                    self.number()
        return names


def _read_wasm(image: bytes) -> ObjectSummary:
    imports, code, data = 2, 10, 11
    reader = _WasmReader(image)
    loaded_bytes = 0
    undefined = []
    end = 8
    while reader.seek(end) < len(image):
        section, size = reader.number(), reader.number()
        end = reader.tell() + size
        if section == imports:
            undefined = reader.imported_functions()
        elif section in (code, data):
            loaded_bytes += size
    return ObjectSummary("wasm", loaded_bytes, undefined)


_READERS = {
    b"\x7fELF": _read_elf,
    b"\xcf\xfa\xed\xfe": _read_mach_o,
    b"\x64\x86": _read_coff,
    b"\x64\xaa": _read_coff,
    b"\0asm": _read_wasm,
}


def summarize_object(image: bytes) -> ObjectSummary:
    for magic, read in _READERS.items():
        if image.startswith(magic):
            return read(image)
    raise TargetError("the target's objects are not ELF, 64-bit Mach-O, 64-bit COFF or WebAssembly")
