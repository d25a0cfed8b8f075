"""The calls about executables that Python serves."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from stream_executor import Event
from stream_executor.host.native import add_reference
from stream_executor.runs import new_run_id
from xla_backend.hlo.ir import Module
from xla_backend.pjrt import api
from xla_backend.pjrt.abandoned_work import ended_at_exit
from xla_backend.pjrt.answers import object_at, read_words, words
from xla_backend.pjrt.client import ClientDevice
from xla_backend.pjrt.compile_options import read_placement
from xla_backend.pjrt.core import Uses, core
from xla_backend.pjrt.device_set import DeviceSet
from xla_backend.pjrt.loaded_program import LoadedProgram
from xla_backend.pjrt.table import Interrupted
from xla_backend.runtime.device import DeviceArray, Outcome, PreparedCall, check_arguments
from xla_backend.runtime.source import Source
from xla_backend.saved.cache import compile_cached
from xla_backend.support.errors import InternalError, InvalidArgumentError


def read_bytes(address: int, size: int) -> bytes:
    return bytes((ctypes.c_char * size).from_address(address)) if size else b""


class _ReadOnce(Source):
    """It is imported once, for however many devices it is compiled."""

    @functools.cached_property
    def _module(self) -> Module:
        return super().read()

    def read(self) -> Module:
        return self._module


def compile_program(address: int, interrupted: bool) -> None:
    if interrupted:
        raise Interrupted("the compilation was interrupted")
    call = api.COMPILE.structure.from_address(address)
    client, program = object_at(call.client), api.PROGRAM.structure.from_address(call.program)
    device_set = DeviceSet(client, read_placement(read_bytes(call.options, call.options_size)))
    code = read_bytes(program.code, program.code_size)
    source = _ReadOnce(content=code, devices=(device_set.placement.replicas, device_set.placement.partitions))
    with ended_at_exit():
        call.executable = publish(
            LoadedProgram(device_set.compile(functools.partial(compile_cached, source)), device_set, code)
        )


def publish(loaded: LoadedProgram) -> int:
    """The pointer to hand to jaxlib."""
    core()  # fills the slots that jaxlib is about to call
    add_reference(loaded)  # which destroying the executable releases
    return loaded.address


def _donatable(loaded: LoadedProgram, call: Any, buffers: Sequence[int]) -> list[int]:
    aliased = loaded.executable.module.aliases.values()
    if not aliased:
        return []
    kept: set[int] = set()
    if call.options:
        options = api.EXECUTE_OPTIONS.structure.from_address(call.options)
        kept.update(read_words(options.non_donatable, options.non_donatable_count))
    parameters = [parameter for parameter in aliased if parameter not in kept]
    if len(set(buffers)) < len(buffers):
        for parameter in parameters:
            if buffers.count(buffers[parameter]) > 1:
                raise InvalidArgumentError(
                    f"argument {parameter} is donated, so the same array cannot be another argument too"
                )
    return parameters


def _accept(
    loaded: LoadedProgram,
    call: Any,
    owner: ClientDevice,
    buffers: Sequence[int],
    uses: Uses,
) -> list[int]:
    """Check one device's arguments, and return those that may be donated."""
    module, arguments = loaded.executable.module, uses.arrays
    check_arguments(module, [argument.buffer.shape for argument in arguments])
    donatable = _donatable(loaded, call, buffers)
    if owner.is_host:
        # The native call comes here only to have its refusal put into words.
        for argument in arguments:
            argument.ready.wait()
    for device in set(uses.devices) - {owner.address}:
        if object_at(device).device is not owner.device:
            number = uses.devices.index(device)
            raise InvalidArgumentError(f"argument {number} of {module.name} is on another device")
    return donatable


def _prepare(
    loaded: LoadedProgram, call: Any, lists: Sequence[Sequence[int]], uses: Sequence[Uses]
) -> list[PreparedCall]:
    """Nothing is donated, and no device starts, unless all have the right arguments and enough memory."""
    owners = loaded.device_set.owners
    donatable = [_accept(loaded, call, *x) for x in zip(owners, lists, uses, strict=True)]
    if loaded.owner.is_host:
        name = loaded.executable.module.name
        raise InternalError(f"the arguments of {name} were refused for no known reason")
    taken: list[int] = []
    prepared = []
    try:
        for number, parameters in enumerate(donatable):
            buffers = core().try_donations([lists[number][x] for x in parameters]) if parameters else []
            taken += buffers
            donated = set(itertools.compress(parameters, buffers))
            prepared.append(
                owners[number].device.prepare(loaded.executables[number], uses[number].arrays, donated)
            )
    except BaseException:
        core().undo_donations([buffer for buffer in taken if buffer])
        raise
    return prepared


def _run(loaded: LoadedProgram, call: Any, buffers: Sequence[int]) -> Outcome:
    device = loaded.owner.device
    device.throttle()
    with core().using(buffers) as uses:
        return device.start(_prepare(loaded, call, [buffers], [uses])[0], new_run_id())


def _run_together(loaded: LoadedProgram, call: Any, lists: Sequence[Sequence[int]]) -> list[Outcome]:
    assert loaded.ensemble is not None
    for owner in loaded.device_set.owners:
        owner.device.throttle()
    with contextlib.ExitStack() as stack:
        uses = [stack.enter_context(core().using(buffers)) for buffers in lists]
        return loaded.ensemble.run(functools.partial(_prepare, loaded, call, lists, uses))


def _abandon(loaded: LoadedProgram, owner: ClientDevice) -> Outcome:
    """The outcome of a call that may or may not have started: as on the host, only tokens are usable."""
    succeeded, failed = Event(), Event()
    succeeded.complete()
    failed.complete(Interrupted("the call that made this array was interrupted"))
    shapes = [result.shape for result in loaded.executable.module.entry.results]
    allocate = owner.device.allocate
    return [
        DeviceArray(allocate(shape), failed if shape.byte_size else succeeded) for shape in shapes
    ], succeeded


def execute(address: int, interrupted: bool) -> None:
    call = api.EXECUTE.structure.from_address(address)
    loaded: LoadedProgram = object_at(call.executable)
    owners = loaded.device_set.owners
    if call.device_count != len(owners):
        raise InvalidArgumentError(
            f"{loaded.executable.module.name} runs on {len(owners)} of this process's devices, "
            f"not {call.device_count}"
        )
    lists = [read_words(x, call.argument_count) for x in read_words(call.argument_lists, len(owners))]
    if interrupted and not loaded.owner.is_host:
        outcomes = [_abandon(loaded, owner) for owner in owners]
    else:
        outcomes = (
            [_run(loaded, call, *lists)] if loaded.ensemble is None else _run_together(loaded, call, lists)
        )
    destinations = read_words(call.result_lists, len(owners))
    for index, (results, done) in enumerate(outcomes):
        core().wrap(results, loaded.result_slot(index * len(results)), destinations[index])
        if call.events:
            ctypes.c_void_p.from_address(call.events + 8 * index).value = core().event(done)


def abandon_execution(address: int, interrupted: bool) -> None:
    execute(address, interrupted=True)


def program_text(address: int, interrupted: bool) -> None:
    """jaxlib must be able to parse the answer, which rules out our HLO, so it gets the program it gave."""
    call = api.OPTIMIZED_PROGRAM.structure.from_address(address)
    loaded, program = object_at(call.executable), api.PROGRAM.structure.from_address(call.program)
    program.format, program.format_size = loaded.text("mlir")
    if program.code:
        ctypes.memmove(program.code, loaded.source, min(program.code_size, len(loaded.source)))
    else:
        program.code_size = len(loaded.source)


def cost_analysis(address: int, interrupted: bool) -> None:
    from xla_backend.hlo.cost_analysis import estimate_cost

    call = api.COST_ANALYSIS.structure.from_address(address)
    loaded = object_at(call.executable)
    call.properties, call.count = loaded.named_values(estimate_cost(loaded.executable.whole_module().entry))


def memory_analysis(address: int, interrupted: bool) -> None:
    call = api.SUBJECT.structure.from_address(address)
    executable = object_at(call.subject).executable
    entry, aliases = executable.module.entry, executable.module.aliases
    arguments = sum(parameter.shape.byte_size for parameter in entry.parameters)
    results = sum(result.shape.byte_size for result in entry.results)
    aliased = sum(entry.results[number].shape.byte_size for number in aliases)
    total = arguments + results - aliased + executable.workspace_bytes
    on_device = words(executable.code_bytes, arguments, results, aliased, executable.workspace_bytes)
    answer = on_device + bytes(len(on_device)) + words(total, total, total, 0, executable.workspace_bytes)
    # Older versions of the API end the structure earlier.
    start = api.SUBJECT.structure.answer.offset
    ctypes.memmove(address + start, answer, min(len(answer), call.struct_size - start))
