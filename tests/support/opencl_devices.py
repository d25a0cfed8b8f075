"""The OpenCL device under other capabilities than its own, and programs run on it."""

import dataclasses

import jax
import numpy as np

import xla_backend as xb
from tests.support.programs import module_of, run
from transfer import Literal, TransferManager
from xla_backend.backends.opencl import OpenClCompiler
from xla_backend.runtime.device import Device
from xla_backend.runtime.registry import get_devices


def device_with(compiler_class=OpenClCompiler, **changes) -> Device:
    class Changed(compiler_class):
        def capabilities(self, executor):
            return dataclasses.replace(super().capabilities(executor), **changes)

    usual = get_devices("opencl")[0]
    device = Device("opencl", usual.executor, Changed(), TransferManager())
    device.stream = usual.stream
    return device


def whole_numbers(*shape, dtype=np.float32, limit=4, seed=0):
    """Small enough that sums of them are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-limit, limit + 1, shape).astype(dtype)


def execute(device, executable, arguments):
    results, done = device.run(executable, [device.put(Literal.of(x)) for x in jax.tree.leaves(arguments)])
    done.wait()
    return [device.read(result).value for result in results]


def check(device, function, *arguments):
    """Compare with the evaluator, exactly. Returns the executable."""
    return check_module(device, module_of(function, *arguments), arguments)


def check_module(device, module, arguments):
    executable = device.compile(module, xb.Options(verify=True))
    expected = run(module, *map(np.asarray, jax.tree.leaves(arguments)))
    for actual, wanted in zip(execute(device, executable, arguments), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    return executable


def kernel_kinds(executable):
    return [kernel.name.rpartition("_")[0] for kernel in executable.program.kernels]
