"""Compiles LLVM IR for any target, as LLVM's `llc` does, but with llvmlite's LLVM.

It also moves small stack arrays into registers, and optimises on request, which `llc` leaves to `opt`.
LLVM aborts on what it cannot compile, so this is meant for a child process, and imports little.
"""

from __future__ import annotations

import llvmlite.binding as llvm

from codegen.llvm.machine_code import initialize_targets, parsed


def run_llc(text: str, options: dict[str, str], optimize: bool) -> bytes:
    """An object or assembly, given `llc`'s options by name. LLVM's warnings go to standard error."""
    initialize_targets()
    machine = llvm.Target.from_triple(options["mtriple"]).create_target_machine(
        cpu=options["mcpu"],
        features=options["mattr"],
        opt=int(options["O"]),
        reloc=options["relocation-model"],
        codemodel="small",
        abiname=options.get("target-abi", ""),
    )
    with parsed(text, machine, promote_locals=True, optimize=optimize) as module:
        if options["filetype"] == "obj":
            return machine.emit_object(module)
        return machine.emit_assembly(module).encode()
