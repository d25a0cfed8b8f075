"""Random sharded programs against one device of the interpreter.

    XLA_BACKEND_CPU_DEVICES=8 JAX_PLATFORMS=xb_cpu,xb_interpreter python -m tests.support.fuzz_sharding 0 200

Shardy's passes run only on the newest JAX, so run it there before trusting another of their rules. A program
on which they give up is gathered, which is no fault, and its warning gives the cause.
"""

import argparse
import math
import random
import sys

import jax
import numpy as np
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

from tests.support.sharded_steps import STEPS, Draw, in_any_type

_MESH_SHAPES = ((2, 2), (4, 1), (2, 3), (4, 2), (2, 2, 2), (1, 6), (8,))
_STEP_COUNT, _MANUAL_STEP_COUNT = 5, 2
_MOST_ELEMENTS = 3000


def _random_mesh(source, devices):
    shape = source.choice([shape for shape in _MESH_SHAPES if math.prod(shape) <= len(devices)])
    return Mesh(np.reshape(source.sample(devices, math.prod(shape)), shape), tuple("xyz"[: len(shape)]))


def _random_spec(source, sizes, shape, must_divide):
    """`sizes` has the mesh axes to choose from."""
    dimensions = [() for _ in shape]
    for name in source.sample(list(sizes), len(sizes)) if shape else ():
        axis = source.randrange(len(shape))
        names = (*dimensions[axis], name)
        divides = shape[axis] % math.prod(sizes[x] for x in names) == 0
        if source.random() < 0.8 and (divides or not must_divide):
            dimensions[axis] = names
    return P(*[names or None for names in dimensions])


def _is_workable(array):
    return 0 < array.size <= _MOST_ELEMENTS


def _collectives(name, count, array, draw):
    """Those that suit the array. Each keeps small whole numbers whole."""
    pairs = list(enumerate(draw.source.sample(range(count), count)))
    other, is_tiled = draw.source.randrange(array.ndim), array.ndim > 2 or draw.pick(True, False)
    choices = {
        "psum": lambda x: lax.psum(x.astype(draw.pick(np.float32, np.int32, np.int16)), name),
        "pmax": lambda x: in_any_type(lambda y: lax.pmax(y, name), x, draw, is_ordered=True),
        "pmin": lambda x: in_any_type(lambda y: lax.pmin(y, name), x, draw, is_ordered=True),
        "all_gather": lambda x: in_any_type(
            lambda y: lax.all_gather(y, name, axis=draw.axis, tiled=is_tiled), x, draw
        ),
        "ppermute": lambda x: in_any_type(lambda y: lax.ppermute(y, name, pairs), x, draw),
    }
    if draw.size % count == 0:
        choices["psum_scatter"] = lambda x: lax.psum_scatter(x, name, scatter_dimension=draw.axis, tiled=True)
        choices["all_to_all"] = lambda x: in_any_type(
            lambda y: lax.all_to_all(y, name, draw.axis, other, tiled=True), x, draw
        )
    return choices


class _Program:
    """The same seed gives the same arithmetic, whether sharded or not."""

    def __init__(self, seed, mesh, steps, is_sharded):
        self.source, self.steps, self.is_sharded = random.Random(seed), steps, is_sharded
        self.free_axes = dict(mesh.shape)
        """Those that are not manual here."""
        self.trace = []

    def __call__(self, array):
        results = []
        for _ in range(_STEP_COUNT):
            kinds = [self._plain, self._manual, self._callback, self._hardware_bits]
            array = self.source.choices(kinds, [40, 8, 1, 1])[0](array)
            if not _is_workable(array):
                break
            array = self._place(array)
            if self.source.random() < 0.3:
                results.append(array)
        return [*results, array]

    def _draw(self, array):
        axis = self.source.randrange(array.ndim)
        return Draw(self.source, axis, array.shape[axis], array.ndim, self._place)

    def _plain(self, array):
        self.trace.append(self.source.choice(self.steps))
        return STEPS[self.trace[-1]](array, self._draw(array))

    def _place(self, array):
        if self.source.random() < 0.5 or not self.free_axes:
            return array
        spec = _random_spec(self.source, self.free_axes, array.shape, must_divide=self.source.random() < 0.7)
        self.trace.append(str(spec))
        return lax.with_sharding_constraint(array, spec) if self.is_sharded else array

    def _callback(self, array):
        self.trace.append("callback")
        return jax.pure_callback(np.flip, jax.ShapeDtypeStruct(array.shape, array.dtype), array)

    def _hardware_bits(self, array):
        """Not a plain step, since these bits change under `vmap`."""
        self.trace.append("rbg")
        return array + jax.random.randint(jax.random.key(3, impl="rbg"), array.shape, 0, 5)

    def _manual(self, array):
        """Steps and a collective under some manual axes, for which one device has `vmap`."""
        outer = self.free_axes
        names = tuple(sorted(self.source.sample(list(outer), self.source.randint(1, len(outer)))))
        count, name = math.prod(outer[x] for x in names), names if self.is_sharded else "".join(names)
        if len(array) % count:
            return array

        def body(shard):
            for _ in range(_MANUAL_STEP_COUNT):
                is_nested = self.free_axes and self.source.random() < 0.15
                if _is_workable(shard):
                    shard = self._manual(shard) if is_nested else self._plain(shard)
            if not _is_workable(shard):
                return shard
            choices = _collectives(name, count, shard, self._draw(shard))
            self.trace.append(self.source.choice(list(choices)))
            return choices[self.trace[-1]](shard + lax.axis_index(name)).astype(np.float32) % 16

        self.trace.append(f"manual {names}")
        self.free_axes = {x: size for x, size in outer.items() if x not in names}
        if self.is_sharded:
            specs = {"in_specs": P(names), "out_specs": P(names)}
            array = jax.shard_map(body, axis_names=set(names), check_vma=False, **specs)(array)
        else:
            stack = array.reshape(count, -1, *array.shape[1:])
            array = lax.collapse(jax.vmap(body, axis_name=name)(stack), 0, 2)
        self.free_axes = outer
        return array


def find_fault(seed, steps=tuple(STEPS), platform="xb_cpu"):
    """What is wrong with that seed's program, or None."""
    source = random.Random(seed)
    mesh = _random_mesh(source, jax.devices(platform))
    shape = [source.choice([2, 4, 6, 8, 8, 12, 24]) for _ in range(source.choice([2, 2, 3]))]
    array = np.random.default_rng(seed).integers(-5, 6, shape).astype(np.float32)
    spec = _random_spec(source, mesh.shape, shape, must_divide=True)
    reference, sharded = (_Program(seed + 1, mesh, steps, is_sharded) for is_sharded in (False, True))
    expected = jax.jit(reference)(jax.device_put(array, jax.devices("xb_interpreter")[0]))
    description = f"{shape} as {spec} on {dict(mesh.shape)}: {', '.join(reference.trace)}"
    out_specs = [_random_spec(source, mesh.shape, x.shape, must_divide=True) for x in expected]
    out_shardings = [source.choice([None, NamedSharding(mesh, x)]) for x in out_specs]
    try:
        with jax.set_mesh(mesh):
            results = jax.jit(sharded, out_shardings=out_shardings)(jax.device_put(array, spec))
    except jax.errors.JaxRuntimeError as error:
        return f"{description} fails: {error}"
    for number, (result, wanted) in enumerate(zip(results, map(np.asarray, expected), strict=True)):
        if not all(np.array_equal(shard.data, wanted[shard.index]) for shard in result.addressable_shards):
            return f"{description} is wrong in result {number}"
    return None


def main():
    parser = argparse.ArgumentParser(description="Random sharded programs against one device.")
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP")
    parser.add_argument("--platform", default="xb_cpu", help="that of the sharded program")
    arguments = parser.parse_args()
    seeds, fault_count = range(arguments.start, arguments.stop), 0
    for seed in seeds:
        if fault := find_fault(seed, arguments.steps, arguments.platform):
            print(f"seed {seed}: {fault}", flush=True)
            fault_count += 1
    print(f"{fault_count} of {len(seeds)} programs are faulty")
    return bool(fault_count)


if __name__ == "__main__":
    sys.exit(main())
