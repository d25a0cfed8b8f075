"""`xla-backend check`. The kit itself loads only when the command runs."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from xla_backend.support.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("platform", metavar="PLATFORM", help="see the command `devices`; or module:BACKEND")
    parser.add_argument(
        "--only",
        **several,
        metavar="NAME",
        help="memory, streams, events, transfers (all four: runtime), ops, models, or rows of the table",
    )
    parser.add_argument("--types", **several, metavar="TYPE", help="columns of the table, such as f32 s32")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="worker processes (default: the cores, up to 8)"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="when a batch has hung (default: 120)"
    )
    parser.add_argument(
        "--reproducers", type=Path, metavar="DIR", help="gets a script per failure (default: check-PLATFORM)"
    )
    parser.set_defaults(command=run)


def run(arguments: argparse.Namespace) -> None:
    from xla_backend.tools.kit.running import check

    report = check(
        arguments.platform,
        only=arguments.only,
        types=arguments.types,
        jobs=arguments.jobs,
        timeout=arguments.timeout,
        reproducers=arguments.reproducers or "check-" + re.sub(r"\W", "-", arguments.platform),
        progress=True,
    )
    print(report, flush=True)
    if report.failures:
        raise Error(f"{arguments.platform} did not pass")
