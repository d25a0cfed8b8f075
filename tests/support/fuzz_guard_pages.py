"""Runs random programs against guard pages. The last seed printed before a crash is the one at fault.

python -m tests.support.fuzz_guard_pages FIRST_SEED COUNT [ELEMENTS]    with ELEMENTS, nearly equal layers
"""

import faulthandler
import sys
from unittest import mock

from tests.support.cpu import TARGETS, execute, optimize
from tests.support.guard_pages import SplitWorkspace, WholeWorkspace
from xla_backend.backends.native import compiler
from xla_backend.tools.testing.comparison import mismatch
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs import generate
from xla_backend.tools.testing.random_programs.twins import generate_twins


def check_guarded(program, target):
    module = optimize(program.module, target)
    # The reference takes approximate ops from the backend, and their last bit depends on the target.
    with mock.patch.object(compiler, "usable_target", lambda: target):
        expected = Checker("cpu").reference(program.module.entry, program.arguments)
    for workspace in (WholeWorkspace, SplitWorkspace):
        results = execute(module, program.arguments, target, workspace)
        faults = [mismatch(*pair) for pair in zip(results, expected, strict=True)]
        assert not any(faults), (workspace.__name__, faults)


def target_of(seed):
    return list(TARGETS.values())[seed % len(TARGETS)]


def main(first, count, element_count=None):
    faulthandler.enable()
    for seed in range(first, first + count):
        print(seed, flush=True)
        check_guarded(
            generate_twins(seed, element_count) if element_count else generate(seed), target_of(seed)
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
