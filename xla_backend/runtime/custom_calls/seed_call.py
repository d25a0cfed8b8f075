"""Serves the custom call that gives StableHLO's `rng` its seeds. They count up from 0 in each process."""

from __future__ import annotations

import ctypes

from codegen.ir import I64, POINTER
from stream_executor.host.native import never_free, once
from xla_backend.runtime.custom_calls import native
from xla_backend.runtime.custom_calls.bound_call import BoundCall

_next_seed = never_free(ctypes.c_int64())


class SeedCall(BoundCall):
    """A call that takes the next seed."""

    data = ctypes.addressof(_next_seed)

    @staticmethod
    @once
    def function() -> int:
        builder = native.start_trampoline()
        counter, _, results, _ = builder.parameters
        seed = builder.atomic_update("add", counter, builder.constant(1, I64))
        builder.store(seed, builder.load(POINTER, results))
        builder.return_(0)
        return native.load_for_good(builder.module).address("call")
