"""Links objects for other processors, and runs them under an emulator.

A run lays all buffers out in one block of memory with guard bytes between them. The program reads that block,
calls each function and writes the block back.
"""

import dataclasses
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import xla_backend as xb
from xla_backend.aot.linking import find_tool

HERE = Path(__file__).parent
FIRMWARE = HERE.parents[2] / "examples" / "firmware"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Werror"]
_GUARD = 0xA5
_DRIVER = """\
#include "board.h"
#include "{name}.h"
static unsigned char memory[{size}] __attribute__((aligned(64)));
{tables}
int main(void) {{
    if (!board_read(memory, sizeof memory) || {calls}) return 1;
    board_write(memory, sizeof memory);
    return 0;
}}
"""


def tool(name):
    return find_tool(name) or pytest.skip(f"{name} is not installed")


def run_tool(name, *arguments, **options):
    command = [name if isinstance(name, Path) else tool(name), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, timeout=300, **{"input": b"", **options})
    assert finished.returncode == 0, f"{command} gave {finished.returncode}: {finished.stderr.decode()}"
    return finished.stdout


@dataclass(frozen=True)
class Machine:
    options: xb.AotCompilationOptions
    emulator: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    """What clang needs beside the triple."""

    def with_options(self, **changes):
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def run(self, built, calls, folder):
        """For each `(function, arguments)` the results, having checked that nothing else was written."""
        built.write(folder)
        memory = _Memory(">" if built.triple.startswith("s390x") else "<")
        places = [memory.lay_out(*call) for call in calls]
        workspace = memory.reserve(built.workspace_bytes, 64, is_writable=True)
        memory.reserve(0, 64)
        symbols = [f"{function.prefix}_run" for function, _ in calls]
        execute = self._run_wasm if built.triple.startswith("wasm") else self._run_program
        after = execute(
            built, bytes(memory.content), dict(zip(symbols, places, strict=True)), workspace, folder
        )
        memory.check_unwritten(after)
        return [
            [memory.read(after, *pair) for pair in zip(results, function.module.entry.results, strict=True)]
            for (function, _), (_, results) in zip(calls, places, strict=True)
        ]

    def _run_program(self, built, content, places, workspace, folder):
        name, tables, calls = self.options.name, [], []
        for symbol, (arguments, results) in places.items():
            for type, kind, offsets in (("const void", "args", arguments), ("void", "results", results)):
                pointers = "".join(f"memory + {offset}, " for offset in offsets)
                tables.append(f"static {type} *const {symbol}_{kind}[] = {{{pointers}0}};")
            calls.append(f"{symbol}({symbol}_args, {symbol}_results, memory + {workspace})")
        driver = _DRIVER.format(
            name=name, size=len(content), tables="\n".join(tables), calls=" || ".join(calls)
        )
        (folder / "driver.c").write_text(driver)
        (folder / "input.bin").write_bytes(content)
        if built.triple == "c":
            sources = ["driver.c", f"{name}.c", FIRMWARE / "host.c"]
            run_tool("gcc", *STRICT, "-O1", "-I", FIRMWARE, *sources, "-lm", "-o", "program", cwd=folder)
            run_tool(folder / "program", cwd=folder)
            return (folder / "output.bin").read_bytes()
        lacking = [x for x in built.support_routines if f" {x}(" not in (HERE / "division.c").read_text()]
        assert not lacking, f"only libgcc or compiler-rt has {lacking}, and this link has neither"
        is_firmware = "-none-" in built.triple
        sources = [Path("driver.c"), FIRMWARE / "cortex_m.c" if is_firmware else HERE / "linux.c"]
        sources += [HERE / "division.c"] if built.support_routines else []
        flags = [f"--target={built.triple}", *self.flags, "-O1", "-ffreestanding", "-fno-pic", "-I", FIRMWARE]
        run_tool("clang", *flags, "-Wall", "-Werror", "-c", *sources, cwd=folder)
        sizes = ["--defsym=ram_bytes=4M", "--defsym=stack_bytes=64K"]
        script = [*sizes, "-T", FIRMWARE / "cortex_m.ld"] if is_firmware else []
        objects = [f"{name}.o", *(f"{source.stem}.o" for source in sources)]
        run_tool("ld.lld", *script, *objects, "-o", "program", cwd=folder)
        output = run_tool(*self.emulator, "program", cwd=folder, input=b"" if is_firmware else content)
        return (folder / "output.bin").read_bytes() if is_firmware else output

    def _run_wasm(self, built, content, places, workspace, folder):
        wasmtime = pytest.importorskip("wasmtime")
        store = wasmtime.Store()
        module = wasmtime.Module(store.engine, built.files[f"{self.options.name}.wasm"])
        exports = wasmtime.Instance(store, module, []).exports(store)
        memory, page = exports["memory"], 1 << 16
        start = page * memory.grow(store, len(content) // page + 2)
        memory.write(store, content, start)
        for symbol, (arguments, results) in places.items():
            table = start + len(content)
            memory.write(store, (np.array([*arguments, *results, 0]) + start).astype("<u4").tobytes(), table)
            assert exports[symbol](store, table, table + 4 * len(arguments), start + workspace) == 0
        return bytes(memory.read(store, start, start + len(content)))


class _Memory:
    def __init__(self, byte_order):
        self.byte_order, self.content, self.writable = byte_order, bytearray(), []

    def reserve(self, size, alignment, is_writable=False):
        """Only as aligned as asked for, so that code which assumes more fails."""
        start = (len(self.content) + 127) // 64 * 64 + alignment % 64
        self.content += bytes([_GUARD]) * (start + size - len(self.content))
        self.writable += [slice(start, start + size)] * is_writable
        return start

    def _bits(self, value):
        return np.dtype(f"{self.byte_order}u{max(1, value.element_type.real_type.byte_size)}")

    def lay_out(self, function, arrays):
        entry, aliases, arguments = function.module.entry, function.module.aliases, []
        for number, (parameter, array) in enumerate(zip(entry.parameters, arrays, strict=True)):
            bits, is_donated = self._bits(parameter), number in aliases.values()
            data = np.ravel(array).view(bits.newbyteorder("=")).astype(bits).tobytes()
            arguments.append(self.reserve(len(data), bits.itemsize, is_donated))
            self.content[arguments[-1] :] = data
        results = [
            arguments[aliases[number]]
            if number in aliases
            else self.reserve(result.shape.byte_size, self._bits(result).itemsize, is_writable=True)
            for number, result in enumerate(entry.results)
        ]
        return arguments, results

    def read(self, content, start, value):
        bits = np.frombuffer(content[start : start + value.shape.byte_size], self._bits(value))
        return (
            bits.astype(bits.dtype.newbyteorder("=")).view(value.element_type.dtype).reshape(value.dimensions)
        )

    def check_unwritten(self, after):
        changed = np.frombuffer(after, np.uint8) != np.frombuffer(self.content, np.uint8)
        for part in self.writable:
            changed[part] = False
        assert not changed.any(), f"the program wrote outside its buffers, at {np.flatnonzero(changed)[:5]}"


def _machine(triple, *emulator, flags=(), **options):
    return Machine(xb.AotCompilationOptions(triple=triple, **options), emulator, flags)


def _board(name):
    return "qemu-system-arm", "-M", name, "-nographic", "-semihosting", "-kernel"


MACHINES = {
    "x86-64": _machine("x86_64-linux-gnu", "qemu-x86_64", "-cpu", "qemu64"),
    "avx2": _machine("x86_64-linux-gnu", "qemu-x86_64", "-cpu", "max", cpu="x86-64-v3"),
    "aarch64": _machine("aarch64-linux-gnu", "qemu-aarch64", "-cpu", "cortex-a53"),
    "armv7": _machine("armv7-linux-gnueabihf", "qemu-arm", "-cpu", "cortex-a9"),
    "armv7-neon": _machine("armv7-linux-gnueabihf", "qemu-arm", "-cpu", "cortex-a9", features="+neon"),
    "riscv64": _machine("riscv64-linux-gnu", "qemu-riscv64"),
    "riscv64-v": _machine(
        "riscv64-linux-gnu", "qemu-riscv64", "-cpu", "rv64,v=true,vlen=128,vext_spec=v1.0", features="+v"
    ),
    "ppc64le": _machine("ppc64le-linux-gnu", "qemu-ppc64le", "-cpu", "power8"),
    "s390x": _machine("s390x-linux-gnu", "qemu-s390x"),
    "hexagon": _machine("hexagon-linux-musl", "qemu-hexagon", flags=("-mv67", "-G0")),
    "cortex-m4": _machine("thumbv7em-none-eabihf", *_board("mps2-an386"), flags=("-mcpu=cortex-m4",)),
    "cortex-m55": _machine("thumbv8.1m.main-none-eabihf", *_board("mps3-an547"), flags=("-mcpu=cortex-m55",)),
    "wasm32": _machine("wasm32", extras=["library"]),
    "c": _machine("c"),
}
