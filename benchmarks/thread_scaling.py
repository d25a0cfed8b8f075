"""A MODEL of the speed-up on more cores than this machine has. No figure here was timed on that many.

python thread_scaling.py [NAME...] [--threads 16 64] [--need SPEED_UP] [--show COUNT]

Each program is compiled for that many threads, and run on one, with a clock around every task. The pool is
then played through on those times: its ranges, its stealing, and the cost of a fork and join. That cost is
measured here, and taken to grow in proportion to the threads. The base is a compile for one thread.

It knows nothing of the bandwidth that real cores share, nor of data that moves between their caches.
"""

import argparse
import ctypes
import heapq
import itertools
import sys
import time

import jax
import numpy as np
from workloads import WORKLOADS

import xla_backend as xb
from codegen.ir import I64, POINTER, VOID, Builder, KernelModule
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target
from stream_executor.host import system
from stream_executor.host.launch import launcher
from stream_executor.host.thread_pool import shared_thread_pool

RUNS = 4
LOG_WORDS = 1 << 22
BUSY_NANOSECONDS = 1000
RESIZED = {
    "gpt_decode": lambda blocks, x: ([[np.tile(w, (4, 4)) for w in blocks[0]]], np.tile(x[:8], (1, 4))),
    "gpt_train": lambda params, tokens: (params, np.tile(tokens, (2, 1))),
    "heat_stencil": lambda u: (np.tile(u, (4, 4)),),
    "mlp_train": lambda params, x, y: (params, np.tile(x, (4, 1)), np.tile(y, 4)),
}
"""Other arguments for the programs whose kernels are too short for many threads."""


def build_tools():
    """`record` stands in for the pool, and logs a count and then a time before each task and after the last.

    Its pool is the log, whose first word counts those in use. `fork_often` times the real pool.
    """
    module = KernelModule(host_target())
    record = Builder(module, "record", [POINTER, POINTER, POINTER, I64], exported=True)
    log, task, closure, count = record.parameters
    start = record.load(I64, log) + 1
    record.store(count, log, start)
    record.store(system.monotonic_nanoseconds(record), log, start + 1)
    with record.loop(0, count) as number:
        record.call_indirect(task, VOID, closure, number, record.index(0))
        record.store(system.monotonic_nanoseconds(record), log, start + 2 + number)
    record.store(start + count + 1, log)

    busy = Builder(module, "busy", [POINTER, I64, I64])
    end = system.monotonic_nanoseconds(busy) + BUSY_NANOSECONDS
    with busy.forever():
        busy.break_if(system.monotonic_nanoseconds(busy) >= end)
    fork = Builder(module, "fork_often", [POINTER, POINTER, I64, I64], exported=True)
    parallel_for, pool, count, repeats = fork.parameters
    with fork.loop(0, repeats):
        fork.call_indirect(parallel_for, VOID, pool, fork.address_of(busy.function), pool, count)
    library = load_module(module)
    return library.address("record"), library.function(fork.function)


def fork_nanoseconds_per_thread(fork, repeats=20_000):
    pool = shared_thread_pool()
    if pool.thread_count == 1:
        sys.exit("the cost of a fork and join cannot be measured on one core")
    start = time.monotonic_ns()
    fork(pool.parallel_for, pool.address, pool.thread_count, repeats)
    return ((time.monotonic_ns() - start) / repeats - BUSY_NANOSECONDS) / pool.thread_count


def aligned(byte_count):
    memory = np.zeros(byte_count + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:byte_count]


def timed_runs(function, arguments, threads, record):
    """The nanoseconds outside the pool, and those of each task of each fork: the least over several runs."""
    executable = xb.compile(function, *arguments, options=xb.Options(threads=threads))._executable
    values = [np.ravel(x).view(np.uint8) for x in jax.tree.leaves(arguments)]
    inputs = [aligned(x.size) for x in values]
    for memory, value in zip(inputs, values, strict=True):
        memory[:] = value
    outputs = [aligned(x.shape.byte_size) for x in executable.module.entry.results]
    tables = [(ctypes.c_void_p * len(x))(*(y.ctypes.data for y in x)) for x in (inputs, outputs)]
    log, workspace = np.zeros(LOG_WORDS, np.int64), aligned(executable.workspace_bytes)
    program = type(executable.program).from_buffer_copy(executable.program)
    program.parallel_for, program.pool, program.workspace = record, log.ctypes.data, workspace.ctypes.data
    outside, runs = [], []
    for _ in range(RUNS):
        log[0] = 0
        start = time.monotonic_ns()
        launcher().launch(ctypes.addressof(program), *tables, ctypes.byref(ctypes.c_char_p()))
        total = time.monotonic_ns() - start
        forks, position = [], 1
        while position <= log[0]:
            forks.append(np.diff(log[position + 1 : position + log[position] + 2]))
            position += log[position] + 2
        runs.append(forks)
        outside.append(total - sum(tasks.sum() for tasks in forks))
    return min(outside), [np.min(repeats, 0) for repeats in zip(*runs, strict=True)]


def played(tasks, threads):
    """When the last task ends. Each thread takes from its own range, and then from those that follow."""
    bounds = [(len(tasks) * worker + threads - 1) // threads for worker in range(threads + 1)]
    ranges = [list(tasks[start:stop][::-1]) for start, stop in itertools.pairwise(bounds)]
    idle = sorted((0, not ranges[worker], worker) for worker in range(threads))
    for _ in tasks:
        now, _, worker = heapq.heappop(idle)
        taken = next(filter(None, ranges[worker:] + ranges[:worker])).pop()
        heapq.heappush(idle, (now + taken, False, worker))
    return max(idle)[0]


def speed_ups(name, options, record, fork_cost):
    function, arguments = WORKLOADS[name][1](False)
    arguments = RESIZED[name](*arguments) if name in RESIZED else arguments
    outside, forks = timed_runs(function, arguments, 1, record)
    base = outside + sum(tasks.sum() for tasks in forks)
    for threads in options.threads:
        outside, forks = timed_runs(function, arguments, threads, record)
        durations = [played(tasks, threads) + fork_cost * threads for tasks in forks]
        total = outside + sum(durations)
        work = outside + sum(tasks.sum() for tasks in forks)
        print(
            f"{name:18}{threads:8}{base / 1e6:10.2f}{work / base:8.2f}{outside / total:8.0%}"
            f"{len(forks):8}{base / total:10.1f}",
            flush=True,
        )
        idle = [duration - tasks.sum() / threads for duration, tasks in zip(durations, forks, strict=True)]
        for number in np.argsort(idle)[::-1][: options.show]:
            tasks = forks[number]
            lost = idle[number] / total
            print(
                f"    fork {number} loses {lost:.1%}: {len(tasks)} tasks of up to {tasks.max() / 1e3:.0f} us"
            )
        yield base / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name, (group, _) in WORKLOADS.items() if group in ("dense", "memory")]
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--need", type=float, default=0, help="the least speed-up on the fewest threads")
    parser.add_argument("--show", type=int, default=0, help="how many of the least even forks to list")
    options = parser.parse_args()
    record, fork = build_tools()
    fork_cost = fork_nanoseconds_per_thread(fork)
    print(f"A model, not a measurement. A fork and join is taken to cost {fork_cost:.0f} ns a thread.")
    print(f"{'':18}{'threads':>8}{'base ms':>10}{'work':>8}{'serial':>8}{'forks':>8}{'speed-up':>10}")
    table = np.array([list(speed_ups(name, options, record, fork_cost)) for name in options.names])
    for threads, column in zip(options.threads, table.T, strict=True):
        mean = np.exp(np.log(column).mean())
        print(f"modelled on {threads} threads: mean={mean:.1f} worst={column.min():.1f}")
    sys.exit(bool(table[:, np.argmin(options.threads)].min() < options.need))


if __name__ == "__main__":
    main()
