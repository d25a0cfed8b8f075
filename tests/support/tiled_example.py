"""The backend of examples/tiled as pip would install it, but in a temporary folder and with no network."""

import atexit
import functools
import importlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.support.c_compiler import STRICT
from tests.support.repository import ROOT

EXAMPLE = ROOT / "examples" / "tiled"


@functools.cache
def installed_folder() -> str:
    """With it on the path, the platform `tiled` is installed."""
    if shutil.which("gcc") is None:
        pytest.skip("gcc is not installed")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    package = shutil.copytree(EXAMPLE / "tiled_backend", folder / "tiled_backend")
    sources = [EXAMPLE / "driver" / "tiled.c"]
    subprocess.run(["gcc", *STRICT, "-shared", "-fPIC", *sources, "-o", package / "libtiled.so"], check=True)
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    metadata = folder / "xla_backend_tiled-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\ntiled = {points['tiled']}\n")
    return str(folder)


def tiled_backend():
    """The package, installed for this process."""
    if installed_folder() not in sys.path:
        sys.path.append(installed_folder())
    return importlib.import_module("tiled_backend")
