"""Many threads each get work, and the results stay the same."""

import dataclasses

import numpy as np
import pytest

from codegen.simd.schedule import schedule
from tests.support.cpu import HOST, execute, kernels_of, optimize
from tests.support.programs import module_of
from xla_backend.backends.kernel_cache import lower

MANY = dataclasses.replace(HOST, thread_count=64)


@pytest.mark.parametrize("function", [lambda x: x + x, lambda x: x.sum(1), lambda x: x.sum()])
def test_each_of_many_threads_gets_a_task(function):
    (kernel,) = kernels_of(optimize(module_of(function, np.zeros((16, 1 << 19), np.float32)), MANY).entry)
    assert schedule(lower(kernel, MANY.costs.passes).problem, MANY).sweeps[0].task_count >= MANY.thread_count


def test_sums_of_long_rows_have_the_same_bits_for_any_number_of_threads():
    x = np.random.default_rng(0).standard_normal((17, 300_001), np.float32)
    module = optimize(module_of(lambda x: (x * x).sum(1), x))
    results = [execute(module, [x], dataclasses.replace(HOST, thread_count=count))[0] for count in (1, 2, 9)]
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], (x.astype(np.float64) ** 2).sum(1), rtol=1e-6)
