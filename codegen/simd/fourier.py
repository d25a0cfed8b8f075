"""The schedule of Fourier transforms: one transform in each lane, by Stockham passes in cache.

In scratch, each term is a vector of real parts followed by a vector of imaginary parts.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence

import numpy as np

from codegen.ir import POINTER, Builder, Data, Function, KernelModule, Type, Value
from codegen.simd.loops import Blocking, MovingView, share
from codegen.simd.map import MapLoops
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Read, scratch_for
from codegen.tensor.index import flatten, volume
from codegen.tensor.problems import Fourier, Store
from codegen.tensor.scope import Scope

Complex = tuple[Value, Value]


def _radices(length: int) -> list[int]:
    radices = []
    for radix in (4, 2, *range(3, length + 1, 2)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices


def _sum_and_difference(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


def _turned(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    """a - ib and a + ib."""
    return (a[0] + b[1], a[1] - b[0]), (a[0] - b[1], a[1] + b[0])


def _weighted(terms: Sequence[Complex], weights: Sequence[float], start: Complex | None = None) -> Complex:
    """`start`, if there is one, plus the sum of the terms times their weights."""
    for term, weight in zip(terms, weights, strict=True):
        add = term[0].builder.multiply_add
        if start is None:
            start = term[0] * weight, term[1] * weight
        else:
            start = add(term[0], weight, start[0]), add(term[1], weight, start[1])
    assert start is not None
    return start


def _butterfly(terms: Sequence[Complex]) -> list[Complex]:
    """The forward transform of 2 or 4 terms, or of an odd number."""
    radix = len(terms)
    if radix == 2:
        return list(_sum_and_difference(*terms))
    if radix == 4:
        even, odd = _sum_and_difference(*terms[0::2]), _sum_and_difference(*terms[1::2])
        first, third = _sum_and_difference(even[0], odd[0])
        second, fourth = _turned(even[1], odd[1])
        return [first, second, third, fourth]
    half = range(1, radix // 2 + 1)
    sums, differences = zip(*(_sum_and_difference(terms[k], terms[-k]) for k in half), strict=True)
    results = [_weighted(sums, [1.0] * len(sums), terms[0])] * radix
    for j in half:
        roots = [cmath.exp(2j * cmath.pi * (j * k % radix) / radix) for k in half]
        cosines = _weighted(sums, [root.real for root in roots], terms[0])
        results[j], results[-j] = _turned(cosines, _weighted(differences, [root.imag for root in roots]))
    return results


def _pass(module: KernelModule, vector: Type, radix: int, is_last: bool) -> Function:
    """`f(source, destination, twiddles, groups, run)` is one pass. `run` elements share each twiddle.

    Those of the last pass are all 1.
    """
    builder = Builder(module, "fourier_pass", [*[POINTER] * 3, *[module.index_type] * 2])
    source, destination, twiddles, groups, run = builder.parameters
    lanes = vector.lanes
    with builder.loop(0, groups, runs=True) as group:
        own = builder.offset(twiddles, group * (2 * radix - 2), vector)
        parts = range(0 if is_last else 2 * radix - 2)
        factors = [builder.splat(builder.load(vector.scalar, own, part), lanes) for part in parts]
        inputs = [builder.offset(source, (group + groups * k) * run, vector) for k in range(radix)]
        outputs = [builder.offset(destination, (group * radix + k) * run, vector) for k in range(radix)]
        with builder.loop(0, run, 2 * lanes, runs=True) as place:
            terms = [(builder.load(vector, x, place), builder.load(vector, x, place + lanes)) for x in inputs]
            for k, (real, imag) in enumerate(_butterfly(terms)):
                if k and factors:
                    cosine, sine = factors[2 * k - 2 : 2 * k]
                    real, imag = (
                        builder.multiply_add(real, cosine, -(imag * sine)),
                        builder.multiply_add(imag, cosine, real * sine),
                    )
                builder.store(real, outputs[k], place)
                builder.store(imag, outputs[k], place + lanes)
    return builder.function


def _twiddles(module: KernelModule, type: Type, length: int, radix: int) -> Data:
    roots = np.exp(-2j * np.pi * np.outer(np.arange(length // radix), np.arange(1, radix)) / length)
    return module.add_data(roots.view(np.float64).astype(f"f{type.element_bytes}").ravel())


def schedule_fourier(problem: Fourier, target: Target) -> SimdSchedule:
    """An inverse transform is a forward one with the real and imaginary parts exchanged, before and after."""
    costs = target.costs.simd
    type = problem.totals[0].type
    lanes = target.lanes(type.element_bytes)
    length = problem.source.extent
    radices = _radices(length)
    (axes,), at = simplify_axes([problem.axes], Body(problem.stores, problem.inputs).indices({}))
    blocks = Blocking(axes, lanes, dict.fromkeys(axes[-1:], lanes))
    halves = [scratch_for(type, 2 * lanes * (length + 1)) for _ in range(2)]
    first, last = MovingView(halves[0]), MovingView(halves[len(radices) % 2])
    parts = [flatten(axes) + lanes * (part ^ problem.is_inverse) for part in range(2)]
    stores = [
        Store(first, problem.source.index * (2 * lanes) + part, x)
        for part, x in zip(parts, problem.inputs, strict=True)
    ]
    for part, total in zip(parts, problem.totals, strict=True):
        total.define(Read(last, problem.result.index * (2 * lanes) + part))
    load = MapLoops([problem.source, *axes], stores, target, at, blocks.granules)
    store = MapLoops([problem.result, *axes], problem.stores, target, at, blocks.granules)
    term_work = costs.fourier_copy_work + costs.fourier_pass_work * len(radices)
    tasks = min(blocks.count, tasks_for(blocks.count * length * term_work, target))

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        pointers = [scope.pointers[half] for half in halves]
        with builder.loop(*share(scope, task, tasks, blocks.count), runs=True) as block:
            box, start, size = blocks.span(scope, block)
            first.move(scope, start)
            last.move(scope, start)
            if volume(axes) != blocks.count * lanes:
                # Unused lanes would hold stale numbers, and subnormal ones are slow.
                with builder.if_(size < lanes), builder.loop(0, 2 * lanes * length, lanes) as place:
                    builder.store(builder.constant(0, type.with_lanes(lanes)), pointers[0], place)
            load.emit(scope, box)
            remaining = length
            for number, radix in enumerate(radices):
                function = builder.module.once(_pass, type.with_lanes(lanes), radix, remaining == radix)
                twiddles = builder.address_of(builder.module.once(_twiddles, type, remaining, radix))
                source, destination = pointers[number % 2], pointers[1 - number % 2]
                run = length // remaining * 2 * lanes
                builder.call(function, source, destination, twiddles, remaining // radix, run)
                remaining //= radix
            store.emit(scope, box)

    return SimdSchedule([TaskSweep(tasks, emit)], private=halves)
