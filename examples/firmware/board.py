"""Links a built model with a `main`, and runs it on this machine or on an emulated Cortex-M."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Board(NamedTuple):
    cpu: str
    triple: str
    machine: str
    """QEMU's name for it."""
    clock_hertz: int


CORTEX_M4 = Board("cortex-m4", "thumbv7em-none-eabihf", "mps2-an386", 25_000_000)
CORTEX_M55 = Board("cortex-m55", "thumbv8.1m.main-none-eabihf", "mps3-an547", 32_000_000)
HERE = Path(__file__).parent
RAM_BYTES = 32 << 10
MAIN_STACK_BYTES = 256
"""What `main` and its input and output need beside the model's own stack."""


def output_folder(description, default):
    """From the command line."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=default, help=f"by default {default}")
    return parser.parse_args().folder.absolute()


def tool(name):
    path = shutil.which(name) or shutil.which(f"{name}-19")
    return path or sys.exit(f"{name} is missing. On Debian: apt install gcc clang-19 lld-19 qemu-system-arm")


def _run(folder, data, *commands):
    (folder / "input.bin").write_bytes(data)
    for command in commands:
        subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL)
    return (folder / "output.bin").read_bytes()


def run_on_host(folder, name, data):
    sources = [HERE / "host.c", HERE / f"{name}_main.c", f"{name}.o"]
    return _run(folder, data, [tool("cc"), "-O2", "-I.", *sources, "-o", name], [folder / name])


def run_on_board(board, folder, name, data, stack_bytes):
    """The program's output, and the bytes of stack that it touched. Each instruction takes a nanosecond."""
    stack_bytes += MAIN_STACK_BYTES
    compiler = [
        tool("clang"),
        f"--target={board.triple}",
        f"-mcpu={board.cpu}",
        "-Os",
        "-ffreestanding",
        "-I.",
    ]
    linker = [tool("ld.lld"), f"--defsym=ram_bytes={RAM_BYTES}", f"--defsym=stack_bytes={stack_bytes}"]
    emulator = [
        tool("qemu-system-arm"),
        "-M",
        board.machine,
        "-icount",
        "shift=0",
        "-nographic",
        "-semihosting",
    ]
    objects = ["cortex_m.o", f"{name}_main.o", f"{name}.o"]
    output = _run(
        folder,
        data,
        [*compiler, "-c", HERE / "cortex_m.c", HERE / f"{name}_main.c"],
        [*linker, "-T", HERE / "cortex_m.ld", *objects, "-o", f"{name}.elf"],
        [*emulator, "-kernel", f"{name}.elf"],
    )
    return output, int.from_bytes((folder / "stack.bin").read_bytes(), "little")
