"""Writes a failure as a Python script that shows it again, in the script's own process."""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import textwrap
from pathlib import Path

import numpy as np

from xla_backend.hlo.evaluator.numbers import is_native, native
from xla_backend.support.options import Options
from xla_backend.tools.kit import probes
from xla_backend.tools.kit.investigation import Outcome
from xla_backend.tools.kit.report import headline
from xla_backend.tools.testing.sample import Sample

_WIDTH = 110
_PROGRAMS = """\
from math import inf, nan

import ml_dtypes
import numpy as np

import xla_backend as xb
from xla_backend.tools.kit import replay

PROGRAMS = [
{programs}]
OPTIONS = xb.Options({switches})

replay.programs(PLATFORM, PROGRAMS, OPTIONS, is_approximate={is_approximate}, timeout={timeout!r})
"""
_PROBE = """\
from xla_backend.tools.kit import replay
from {module} import *


{source}

replay.probe(PLATFORM, {name}, {settings!r}, timeout={timeout!r})
"""


def _array(array: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        numbers = native(array).ravel().tolist()
    words = (f"complex({x.real!r},{x.imag!r})" if isinstance(x, complex) else repr(x) for x in numbers)
    dtype = f"{'np' if is_native(array.dtype) else 'ml_dtypes'}.{array.dtype.name}"
    text = f"np.array([{', '.join(words)}], {dtype}).reshape({list(array.shape)}),"
    return textwrap.fill(
        text, _WIDTH, initial_indent=" " * 8, subsequent_indent=" " * 12, break_on_hyphens=False
    )


def _program(sample: Sample) -> str:
    from xla_backend.tools.kit.stablehlo_text import print_stablehlo  # It loads MLIR, which is slow.

    text = textwrap.indent(print_stablehlo(sample.module), " " * 8)
    arguments = map(_array, sample.arguments)
    return "\n".join(["    (", "        '''", text, "        ''',", *arguments, "    ),\n"])


def _path_lines(platform: str) -> list[str]:
    """What lets the script find a backend that is not installed."""
    if ":" not in platform:
        return []
    package = re.split("[.:]", platform)[0]
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        spec = None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return ["import sys", f"sys.path.append({os.path.dirname(places[0]) if places else os.getcwd()!r})"]


def write_reproducer(folder: Path, outcome: Outcome, platform: str, options: Options, timeout: float) -> Path:
    probe = outcome.case.probe
    if probe is not None:
        source = inspect.getsource(probe.function)
        body = _PROBE.format(
            module=probes.__name__,
            source=source[source.index("def ") :],
            name=probe.function.__name__,
            settings=outcome.settings,
            timeout=timeout,
        )
    else:
        body = _PROGRAMS.format(
            programs="".join(map(_program, outcome.samples)),
            switches=", ".join(f"{name}=True" for name, value in vars(options).items() if value is True),
            is_approximate=outcome.samples[0].is_approximate,
            timeout=timeout,
        )
    # The backend's own words stay a comment, whatever characters they hold.
    comment = textwrap.wrap(ascii(headline(outcome))[1:-1], _WIDTH - 2)
    lines = ["#!/usr/bin/env python3", "# Exits with status 0 once this is fixed:"]
    lines += [f"# {line}" for line in comment]
    lines += [*_path_lines(platform), "", f"PLATFORM = {platform!a}", "", body]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{outcome.case.part}-{outcome.case.name.replace(' ', '-')}.py"
    path.write_text("\n".join(lines), "utf-8")
    return path
