"""Writes the optimised HLO and the kernels of many programs to a folder, for several kinds of device.

To see what a change does to generated code, record before and after it, and compare with `diff -r`.
It runs nothing, and needs no device.
"""

import argparse
import dataclasses
import functools
import re
from pathlib import Path

from program_sets import BENCHMARKS, add_case_options, benchmark_sources, case_sources

import xla_backend as xb
from codegen.c import C_TARGET, emit_c
from codegen.ir import KernelModule
from codegen.llvm.emitter import emit_llvm
from codegen.targets.host import describe_cpu
from codegen.targets.table import find_target
from xla_backend.aot.probe import probe_target
from xla_backend.backends.interpreter import BACKEND as INTERPRETER
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.backends.native.program import ProgramEmitter, emit_program
from xla_backend.hlo.printer import print_module
from xla_backend.runtime.registry import absent_device

_AVX2 = "+sse4.1,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_SOURCE_LINE = re.compile(r', source=".*"')
"""It names the checkout's folder, so it would differ between two."""
_OPTIONS = xb.Options(demote_f64=True)


def _hosted(triple, cpu, features, module):
    target = dataclasses.replace(describe_cpu(triple, cpu, features), thread_count=4)
    module = xb.Compiler.run_pipeline(cpu_passes(target), module, _OPTIONS)
    program = emit_program(module, target)
    return module, f"{program.shared_bytes} {program.private_bytes}\n{emit_llvm(program.kernels)}"


def _freestanding(find, emit, module):
    module = xb.Compiler.run_pipeline(cpu_passes(find(), is_freestanding=True), module, _OPTIONS)
    program = ProgramEmitter(KernelModule(find()), is_freestanding=True).program(module, find(), "entry")
    return module, f"{program.workspace_bytes(1)}\n{emit(program.kernels)}"


@functools.cache
def _cortex_m4():
    return probe_target(find_target("thumbv7em-none-eabihf"))


def _on_grid(compiler, executor, module):
    module = compiler.optimized_module(module, executor, _OPTIONS)
    program = compiler.emit_program(module, executor, _OPTIONS)
    launches = "".join(f"{x.name} {x.group_count} {x.group_size}\n" for x in program.kernels)
    return module, f"{launches}{dict(program.temporaries)}\n{program.source}"


def _cuda(module):
    device = absent_device("cuda", "sm_90")
    return _on_grid(device.compiler, device.executor, module)


def _opencl(capabilities, module):
    class Described(xb.KernelCompiler):
        def capabilities(self, executor):
            return capabilities

        def build(self, program, executor):
            raise xb.UnsupportedError("this device is only described")

    return _on_grid(Described(), INTERPRETER.executor(0), module)


_SERIAL_GRID = xb.Capabilities(has_cheap_barriers=False, max_group_size=64, parallel_items=4096)
_SMALL_GRID = xb.Capabilities(has_f64=False, has_64_bit_integers=False, max_kernel_arguments=16)
DEVICES = {
    "avx512": functools.partial(_hosted, "x86_64-unknown-linux-gnu", "icelake-server", _AVX512),
    "avx2": functools.partial(_hosted, "x86_64-unknown-linux-gnu", "znver3", _AVX2),
    "neon": functools.partial(_hosted, "aarch64-unknown-linux-gnu", "generic", ""),
    "cortex_m4": functools.partial(_freestanding, _cortex_m4, emit_llvm),
    "c": functools.partial(_freestanding, lambda: C_TARGET, emit_c),
    "cuda": _cuda,
    "serial_grid": functools.partial(_opencl, _SERIAL_GRID),
    "small_grid": functools.partial(_opencl, _SMALL_GRID),
}
"""Each takes a module, and gives it optimised, with its kernels as text."""


def _record(folder, name, source, devices):
    stem = re.sub(r"\W+", "_", name)
    module = source.read()
    for device in devices:
        try:
            optimized, kernels = DEVICES[device](module)
        except xb.UnsupportedError as error:
            (folder / device / f"{stem}.refused").write_text(f"{error}\n")
            continue
        (folder / device / f"{stem}.hlo").write_text(_SOURCE_LINE.sub("", print_module(optimized)))
        (folder / device / f"{stem}.kernels").write_text(kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=list(DEVICES))
    parser.add_argument(
        "--benchmarks", nargs="*", type=Path, default=sorted(BENCHMARKS.glob("*workloads.py"))
    )
    add_case_options(parser, every=1)
    arguments = parser.parse_args()
    for device in arguments.devices:
        (arguments.folder / device).mkdir(parents=True, exist_ok=True)
    for path in arguments.benchmarks:
        for platform in ("cpu", "cuda"):
            devices = [x for x in arguments.devices if (x == "cuda") == (platform == "cuda")]
            for name, source in benchmark_sources(path, platform) if devices else ():
                _record(arguments.folder, f"{path.stem}_{name}", source, devices)
    for name, source in case_sources(arguments.cases, arguments.every):
        _record(arguments.folder, name, source, arguments.devices)


if __name__ == "__main__":
    main()
