"""What reproducers call. The backend runs in this process, where a debugger can stop it."""

from __future__ import annotations

import faulthandler
import sys
from collections.abc import Callable, Sequence
from typing import Any

from xla_backend.importer import import_module
from xla_backend.support.options import Options
from xla_backend.tools.kit.serving import UNSUPPORTED, open_devices, run_probe, run_samples
from xla_backend.tools.testing.differential import Failure
from xla_backend.tools.testing.sample import Sample


def _replay(platform: str, timeout: float, function: Callable[..., Any], *arguments: Any) -> None:
    faulthandler.enable()
    devices = open_devices(platform)
    faulthandler.dump_traceback_later(timeout, exit=True)
    answer = function(devices, *arguments)
    failure: Failure | None = next(filter(None, answer), None) if isinstance(answer, list) else answer
    print(f"{failure.kind}: {failure.detail}" if failure else "passed", flush=True)
    sys.exit(failure is not None and failure.kind != UNSUPPORTED)


def probe(platform: str, function: Callable[..., None], settings: Sequence[Any], *, timeout: float) -> None:
    """Call `function(device, *settings)`, print the verdict, and exit."""
    _replay(platform, timeout, run_probe, function, settings)


def programs(
    platform: str, sources: Sequence[Sequence[Any]], options: Options, *, is_approximate: bool, timeout: float
) -> None:
    """Run the programs as one module, print the verdict, and exit. Each is StableHLO, then arguments."""
    samples = [
        Sample(import_module(text), arrays, is_approximate=is_approximate) for text, *arrays in sources
    ]
    _replay(platform, timeout, run_samples, samples, options)
