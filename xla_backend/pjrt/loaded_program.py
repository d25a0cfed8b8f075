"""An executable as jaxlib sees it."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from transfer import Shape
from xla_backend.backends.native.executable import NativeExecutable
from xla_backend.pjrt import layouts
from xla_backend.pjrt.arena import int32, words
from xla_backend.pjrt.core import describe, optional_entry
from xla_backend.pjrt.device_set import DeviceSet
from xla_backend.pjrt.long_calls import plan_calls
from xla_backend.pjrt.native.basics import row_major
from xla_backend.pjrt.native.execute import load_execute_donating
from xla_backend.pjrt.native.records import EXECUTABLE, SLOT
from xla_backend.pjrt.table import ApiObject, api_table
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.jax_internals import compiled_text
from xla_backend.support.errors import UnsupportedError

if TYPE_CHECKING:
    from xla_backend.pjrt.ensemble import Ensemble


class LoadedProgram(ApiObject):
    """A compiled program on its devices, with an executable for each of the set's `compiled_for`."""

    def __init__(self, executables: Sequence[Executable], device_set: DeviceSet, source: bytes) -> None:
        super().__init__(EXECUTABLE)
        self.executables = executables
        self.executable = executable = executables[0]
        self.device_set = device_set
        self.source = source
        self.owner = device_set.compiled_for[0]
        placement = device_set.placement
        fingerprint = hashlib.sha256(source).hexdigest()
        compiled_text.executables[executable] = device_set.client.name, fingerprint.encode()
        module, record = executable.module, self.record
        parameters = [parameter.shape for parameter in module.entry.parameters]
        results = [result.shape for result in module.entry.results]
        parameter_kinds = self._memory_kinds(module.parameter_memory_kinds, len(parameters))
        result_kinds = self._memory_kinds(module.result_memory_kinds, len(results))

        record.references = 1
        record.parameter_count, record.result_count = len(parameters), len(results)
        record.parameters = self._slots(parameters, parameter_kinds, module.parameter_layouts, {})
        record.results = self._slots(results, result_kinds, module.result_layouts, module.aliases)
        if module.aliases:
            record.own_execute = optional_entry(load_execute_donating)
        if isinstance(executable, NativeExecutable):
            record.out_of_memory_message = self.text(executable.out_of_memory_message)[0]
        self.ensemble: Ensemble | None = None
        if not device_set.is_one_own_device:
            from xla_backend.pjrt import ensemble  # Lazy, as most programs run on one device.

            self.ensemble = ensemble.Ensemble(device_set, executables, record)
        elif isinstance(executable, NativeExecutable):
            record.program = ctypes.addressof(executable.program)
            plan_calls(record, executable)
        elif start := self.owner.device.quick_call(executable):
            from xla_backend.pjrt.quick_calls import quick_entry  # Lazy, as no CPU has such calls.

            record.execute_quickly, self.quick_call = quick_entry(start)

        owners = device_set.own_devices
        assignment = self.keep(placement.assignment), len(placement.assignment)
        logical_ids = [x for number in device_set.own_numbers for x in divmod(number, placement.partitions)]
        types = [SLOT.structure.from_address(self.result_slot(number)).type for number in range(len(results))]
        whole = [layouts.logical(x, module.result_layouts.get(number)) for number, x in enumerate(results)]
        dimensions = self.array(size for shape in whole for size in shape.dimensions)[0]
        ranks = self.array(shape.rank for shape in results)[0]
        self.set_answers(
            Executable_Name=self.text(module.name),
            Executable_NumReplicas=words(placement.replicas),
            Executable_NumPartitions=words(placement.partitions),
            Executable_NumOutputs=words(len(results)),
            Executable_SizeOfGeneratedCodeInBytes=words(executable.code_bytes),
            Executable_Fingerprint=self.text(fingerprint),
            Executable_OutputElementTypes=words(self.keep(int32(*types)), len(results)),
            Executable_OutputDimensions=words(len(results), dimensions, ranks),
            Executable_OutputMemoryKinds=self._strings([kind.encode() for kind in result_kinds]),
            Executable_ParameterMemoryKinds=self._strings([kind.encode() for kind in parameter_kinds]),
            Executable_GetOutputLayouts=self._layouts(results, module.result_layouts),
            Executable_GetParameterLayouts=self._layouts(parameters, module.parameter_layouts),
            Executable_OutputShardings=self._shardings(module.result_shardings),
            Executable_ParameterShardings=self._shardings(module.parameter_shardings),
            LoadedExecutable_AddressableDevices=self.array(owner.address for owner in owners),
            LoadedExecutable_AddressableDeviceLogicalIds=(self.keep(int32(*logical_ids)), len(owners)),
            LoadedExecutable_GetDeviceAssignment=(*assignment, 0, api_table().do_nothing),
            LoadedExecutable_IsDeleted=b"\0",
        )

    def result_slot(self, number: int) -> int:
        """The address of a result's `SLOT`. The numbers run on from each device's results to the next's."""
        return self.record.results + number * SLOT.byte_size

    def _memory_kinds(self, named: Mapping[int, str], count: int) -> list[str]:
        for kind in named.values():
            if kind not in self.owner.memories:
                raise UnsupportedError(f"there is no memory kind {kind!r}")
        return [named.get(number, "device") for number in range(count)]

    def _slots(
        self,
        shapes: Sequence[Shape],
        kinds: Sequence[str],
        named_layouts: Mapping[int, str],
        aliases: Mapping[int, int],
    ) -> int:
        slots = []
        for place, owner in enumerate(self.device_set.compiled_for):
            for number, (shape, kind) in enumerate(zip(shapes, kinds, strict=True)):
                alias = place * self.record.parameter_count + aliases[number] if number in aliases else -1
                slots.append(describe(self, shape, owner.memories[kind], alias, named_layouts.get(number)))
        return self.keep(b"".join(slots))

    def _strings(self, strings: Sequence[bytes]) -> bytes:
        kept = {string: self.keep(string) for string in set(strings)}
        addresses = self.array(kept[string] for string in strings)[0]
        return words(len(strings), addresses, self.array(map(len, strings))[0])

    def _shardings(self, shardings: Sequence[bytes]) -> bytes:
        return self._strings(shardings) if shardings else words(0, 0, 0)

    def _layouts(self, shapes: Sequence[Shape], named: Mapping[int, str]) -> bytes:
        handles = [
            layouts.handle_of(named.get(number)) or row_major(x.rank) for number, x in enumerate(shapes)
        ]
        return words(len(shapes), self.array(handles)[0])
