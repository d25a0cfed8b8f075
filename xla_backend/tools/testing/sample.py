"""What the kit and the fuzzer run."""

from dataclasses import dataclass

import numpy as np

from xla_backend.hlo.ir import Module


@dataclass(frozen=True)
class Sample:
    """A program, with the arguments to run it on."""

    module: Module
    arguments: list[np.ndarray]
    exact: np.ndarray | None = None
    """If the program's one result depends on how a sum is grouped: its value in f64."""
