"""Makes an executable's profile, and at exit writes those of the programs compiled with a `profile_dir`."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from pathlib import Path

from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.profiling import ceilings
from xla_backend.runtime.profiling.profile import Profile
from xla_backend.support.errors import Error, UnsupportedError
from xla_backend.support.files import file_stem
from xla_backend.support.options import Options

_watched: list[tuple[Device, Executable, Options]] = []


def profile_of(device: Device, executable: Executable, options: Options) -> Profile:
    """The report on the runs so far of an executable that times its kernels."""
    timings = executable.timings()
    if timings is None:
        raise UnsupportedError(f"platform {device.platform} does not time its kernels")
    return Profile(executable, timings, ceilings.measure(device, options.threads, timings.sites))


@functools.cache
def _report_at_exit() -> None:
    atexit.register(_write_reports, os.getpid())


def watch(device: Device, executable: Executable, options: Options) -> None:
    """Keep the executable, and report on it when the process ends."""
    # Threads cannot be started at exit, and so nothing can be compiled then.
    if (timings := executable.timings()) is not None:
        ceilings.measure(device, options.threads, timings.sites)
    _watched.append((device, executable, options))
    _report_at_exit()


def _write_reports(process: int) -> None:
    if process != os.getpid():
        return  # A forked child leaves the reports to its parent.
    for number, (device, executable, options) in enumerate(_watched):
        folder = Path(options.profile_dir or "")
        name = file_stem(executable.module.name)
        try:
            report = profile_of(device, executable, options)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{process}.{number:04}.{name}.txt").write_text(f"{report}\n", "utf-8")
            report.write_trace(folder / f"{process}.{number:04}.{name}.json")
        except (Error, OSError) as error:
            print(f"xla-backend: no profile of {name}: {error}", file=sys.stderr)
