"""Compiles the benchmark's programs, at their GPU sizes, down to machine code for NVIDIA GPUs.

It needs no GPU, and fails if LLVM or the assembler rejects any kernel.
"""

import argparse

from program_sets import BENCHMARKS, add_case_options, benchmark_sources, case_sources

import xla_backend as xb
from xla_backend.runtime.registry import absent_device

ARCHITECTURES = "sm_80", "sm_90"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, every=11)
    arguments = parser.parse_args()
    devices = {architecture: absent_device("cuda", architecture) for architecture in ARCHITECTURES}
    sources = [
        *benchmark_sources(BENCHMARKS / "workloads.py", "cuda"),
        *case_sources(arguments.cases, arguments.every),
    ]
    modules = [(name, source.read()) for name, source in sources]
    for architecture, device in devices.items():
        kernel_count = 0
        for name, module in modules:
            try:
                code = device.compile(module, xb.Options()).code
            except xb.Error as error:
                raise SystemExit(f"{name} for {architecture}: {error}") from None
            assembled = {
                x for binary in code.binaries for x in binary.names if x.encode() in binary.machine_code
            }
            if assembled != {kernel.name for kernel in code.program.kernels}:
                raise SystemExit(f"{name} for {architecture}: a kernel is missing from the machine code")
            kernel_count += len(assembled)
        print(f"{architecture}: {kernel_count} kernels of {len(modules)} programs")


if __name__ == "__main__":
    main()
