"""Runs random programs with each matrix unit, between guard pages. The last seed printed is the one at fault.

python -m tests.support.fuzz_matrix_units FIRST_SEED COUNT
"""

import faulthandler
import random
import sys

import numpy as np

from tests.support.cpu import execute, optimize
from tests.support.fuzz_guard_pages import check_guarded
from tests.support.guard_pages import SplitWorkspace
from tests.support.matrix_units import UNITS, target_with
from tests.support.narrow_products import operand_types, random_convolution, random_product
from tests.support.programs import module_of, run
from xla_backend.tools.testing.random_programs import generate


def check_narrow(generator, name, seed):
    types = random.Random(seed).choice(operand_types(UNITS[name].unit))
    function, *arguments = generator(f"{name} {seed}", types)
    target = target_with(name, is_small=seed % 2)
    module = module_of(function, *arguments)
    results = execute(optimize(module, target), arguments, target, SplitWorkspace)
    for result, expected in zip(results, run(module, *arguments), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def main(first, count):
    faulthandler.enable()
    for seed in range(first, first + count):
        name = random.Random(f"unit {seed}").choice(list(UNITS))
        print(seed, name, flush=True)
        check_narrow(random_product, name, seed)
        check_narrow(random_convolution, name, seed)
        check_guarded(generate(seed), target_with(name, is_small=True))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
