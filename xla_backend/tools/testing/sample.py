"""What the kit and the fuzzer run: a module with its arguments."""

from __future__ import annotations

import dataclasses

import numpy as np

from xla_backend.hlo.ir import Module


@dataclasses.dataclass(frozen=True)
class Sample:
    """A program, with the arguments to run it on."""

    module: Module
    arguments: list[np.ndarray]
    exact: np.ndarray | None = None
    """If the program's one result depends on how a sum is grouped: its value in f64."""
    is_approximate: bool = False
    """Whether it is a model, whose floats need only be close. Else its one op decides, if it has one."""
