"""Builds functions into a header and one object or C file, with the JIT's passes and schedules."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from codegen.c import C_TARGET, emit_c
from codegen.ir import KernelModule
from codegen.llvm.object_file import summarize_object
from codegen.targets.costs import CPU_COSTS
from codegen.targets.cpu_units import offers_for
from codegen.targets.host import host_target
from codegen.targets.table import TargetDescription, TargetError, find_target
from codegen.targets.target import Target
from xla_backend.aot import entries, permissions
from xla_backend.aot.freestanding import freestanding_llvm, freestanding_object
from xla_backend.aot.functions import AotFunction
from xla_backend.aot.header import write_header
from xla_backend.aot.linking import link_library
from xla_backend.aot.memory import MemoryUse, TooLargeError, check_element_counts, deepest_stack
from xla_backend.aot.names import check_identifier
from xla_backend.aot.options import AotCompilationOptions
from xla_backend.aot.probe import probe_target
from xla_backend.aot.result import AotCompilationResult
from xla_backend.backends.cross_compiler import cross_compile
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.backends.native.program import ProgramEmitter
from xla_backend.frontend.programs import read_program
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.hlo.random_seeds import is_seed
from xla_backend.passes.result_accuracy import ResultAccuracy
from xla_backend.runtime.compiler import Compiler
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError
from xla_backend.support.options import Options
from xla_backend.support.validation import require

_MOST_WEIGHT_BYTES = 2**31 - 2**26
"""The most data in one object, whose code reaches it by 32-bit offsets."""
_LINKER_SYMBOLS = frozenset({".TOC.", "_GLOBAL_OFFSET_TABLE_"})


def _optimize(function: AotFunction, target: Target, is_alone: bool) -> Module:
    passes = cpu_passes(target, is_freestanding=True, shares_constants=not is_alone)
    passes.insert(0, ResultAccuracy(may_widen=True, stated_ulps={}))
    module = Compiler.run_pipeline(passes, function.module, Options.from_environment())
    check_element_counts(module, target)
    return module


def _check_freestanding(calls: Sequence[Instruction]) -> None:
    """Refuse a program with custom calls, which need a runtime."""
    if not calls:
        return
    call = calls[0]
    if is_seed(call):
        raise UnsupportedError(
            "the program cannot be freestanding: an object has no writable data for the state of rng "
            f"(lax.rng_uniform), as in {call!r}. Use jax.random, and pass its key as an argument"
        )
    name = call.attributes.call_target_name
    callee = "Python (a callback, a debug print or a check)" if "python" in name else "a library"
    raise UnsupportedError(f"the program cannot be freestanding: it calls {callee}, as {name} in {call!r}")


class _Build:
    """The kernels of all functions for one target, which have passed every check that needs no LLVM."""

    def __init__(
        self, functions: Sequence[AotFunction], target: Target, options: AotCompilationOptions
    ) -> None:
        target = dataclasses.replace(
            permissions.with_obtainable_units(target),
            thread_count=options.threads,
            saves_code=options.optimize_size,
            saves_memory=target.saves_memory or options.optimize_size,
        )
        self.functions = functions
        self.options = options
        modules = [_optimize(function, target, is_alone=len(functions) == 1) for function in functions]
        self.kernels = KernelModule(target)
        emitter = ProgramEmitter(self.kernels, is_freestanding=True)
        self.programs = []
        for function, module in zip(functions, modules, strict=True):
            program = emitter.program(module, target, "entry")
            if permissions.needs_permission(program):
                lesser = permissions.after_refusal(target)
                refused = emitter.program(_optimize(function, lesser, len(functions) == 1), lesser, "entry")
                program = permissions.asking_first(program, refused)
            self.programs.append(program)
        _check_freestanding([call for program in self.programs for call in program.custom_calls])
        self.entries = []
        self.uses = []
        self.weight_bytes = sum(memoryview(data.content).nbytes for data in self.kernels.data)
        for function, module, program in zip(functions, modules, self.programs, strict=True):
            self.entries.append(entries.export(self.kernels, function, program.entry))
            use = MemoryUse(function=function, optimized=module, workspace_bytes=program.workspace_bytes(1))
            use.check_address_space(target, self.weight_bytes)
            self.uses.append(use)
        if self.weight_bytes > _MOST_WEIGHT_BYTES:
            raise UnsupportedError(
                f"one object holds up to {_MOST_WEIGHT_BYTES} bytes of weights, not {self.weight_bytes}: "
                "pass some as arguments"
            )

    def _result(self, triple: str, described: str, files: dict[str, bytes]) -> AotCompilationResult:
        options = self.options
        for use in self.uses:
            use.check_ram(options.ram_limit)
        header = write_header(options.name, described, self.functions, self.programs, options.threads > 1)
        return AotCompilationResult(
            triple=triple,
            files={**files, f"{options.name}.h": header.encode()},
            code_bytes=None,
            weight_bytes=self.weight_bytes,
            workspace_bytes=max(use.workspace_bytes for use in self.uses),
            stack_bytes=None,
            ram_bytes=max(use.ram_bytes for use in self.uses),
            support_routines=(),
        )

    def as_c(self) -> AotCompilationResult:
        return self._result("c", "C99", {f"{self.options.name}.c": emit_c(self.kernels).encode()})

    def as_object(self, description: TargetDescription) -> AotCompilationResult:
        name = self.options.name
        extras = self.options.extras
        code = freestanding_object(self.kernels, description)
        summary = summarize_object(code.content)
        self.uses = [
            dataclasses.replace(use, stack_bytes=deepest_stack(entry, self.kernels, code.frame_bytes))
            for use, entry in zip(self.uses, self.entries, strict=True)
        ]
        files = {f"{name}.o": code.content}
        text = freestanding_llvm(self.kernels, description) if {"asm", "llvm"} & {*extras} else ""
        if "llvm" in extras:
            files[f"{name}.ll"] = text.encode()
        if "asm" in extras:
            files[f"{name}.s"] = cross_compile(description, text, "asm").content
        if "library" in extras:
            exports = [function.name for function in self.kernels.functions if function.exported]
            files.update([link_library(name, code.content, summary.format, description, exports)])
        return dataclasses.replace(
            self._result(description.triple, f"{description.triple}, CPU {description.cpu}", files),
            code_bytes=summary.loaded_bytes - self.weight_bytes,
            stack_bytes=max(use.stack_bytes for use in self.uses),
            support_routines=tuple(sorted(set(summary.undefined_symbols) - _LINKER_SYMBOLS)),
        )


def _build_c(functions: Sequence[AotFunction], options: AotCompilationOptions) -> AotCompilationResult:
    """Build C, with 32-bit indices if they suffice, since those suit any machine.

    Tasks take an `intptr_t`, though, whose size must be known.
    """
    if options.cpu or options.features or options.extras:
        raise InvalidArgumentError(
            "the target c takes no CPU, features or extras: those are up to a C compiler"
        )
    if options.threads == 1:
        try:
            return _Build(functions, dataclasses.replace(C_TARGET, pointer_bits=32), options).as_c()
        except TooLargeError:
            pass
    return _Build(functions, C_TARGET, options).as_c()


def _resolve(options: AotCompilationOptions) -> tuple[TargetDescription, Target]:
    """The target that the options name, as LLVM is told of it and as the schedules are."""
    host = host_target()
    is_host = options.triple == "host"
    description = find_target(host.triple if is_host else options.triple)
    if options.cpu == "native" and description.architecture != find_target(host.triple).architecture:
        raise InvalidArgumentError(
            f"the CPU native is this machine's, which is no {description.architecture}"
        )
    is_native = options.cpu == "native" or (is_host and options.cpu is None)
    cpu = host.cpu if is_native else options.cpu or description.cpu
    features = [host.features if is_native else description.features, options.features]
    description = dataclasses.replace(description, cpu=cpu, features=",".join(filter(None, features)))
    if is_native and not options.features:
        return description, dataclasses.replace(host, triple=description.triple)
    return description, probe_target(description)


def _build_object(functions: Sequence[AotFunction], options: AotCompilationOptions) -> AotCompilationResult:
    """LLVM aborts on a few rare vectors for Helium. Such a program is built again, as scalar code."""
    description, target = _resolve(options)
    try:
        return _Build(functions, target, options).as_object(description)
    except TargetError:
        if not target.integer_vector_bytes:
            raise
    scalar_units = tuple(x.unit for x in offers_for(target.architecture, 0) if x.unit in target.matrix_units)
    scalar = dataclasses.replace(target, integer_vector_bytes=0, matrix_units=scalar_units, costs=CPU_COSTS)
    return _Build(functions, scalar, options).as_object(description)


def build(functions: Sequence[AotFunction], options: AotCompilationOptions) -> AotCompilationResult:
    if options.triple == "c":
        return _build_c(functions, options)
    try:
        return _build_object(functions, options)
    except TargetError as error:
        raise InvalidArgumentError(str(error)) from None


def _by_prefix(functions: Mapping[str, Any], name: str) -> dict[str, tuple[Any, ...]]:
    """Each function with its example arguments, by the start of its symbols."""
    for key in functions:
        check_identifier(f"{name}_{key}" if isinstance(key, str) and key else key)
    if not functions or len({key.upper() for key in functions}) < len(functions):
        raise InvalidArgumentError(f"give functions whose names differ by more than case, not {[*functions]}")
    return {
        f"{name}_{key}": tuple(value) if isinstance(value, tuple | list) and value else (value,)
        for key, value in functions.items()
    }


def compile_ahead_of_time(
    function_or_module: Any, /, *example_args: Any, options: AotCompilationOptions | None = None
) -> AotCompilationResult:
    """Compile whatever `compile` takes into code that needs no runtime.

    For several functions in one object, give a mapping from each name to `(function, *example_args)`.
    """
    require(isinstance(options, AotCompilationOptions | None), "options", "AotCompilationOptions", options)
    options = options or AotCompilationOptions()
    if not isinstance(function_or_module, Mapping):
        requests = {options.name: (function_or_module, *example_args)}
    elif example_args:
        raise InvalidArgumentError("with several functions, each one's examples go beside it in the mapping")
    else:
        requests = _by_prefix(function_or_module, options.name)
    functions = [
        AotFunction.of_program(prefix, read_program(source, examples, "cpu"))
        for prefix, (source, *examples) in requests.items()
    ]
    return build(functions, options)
