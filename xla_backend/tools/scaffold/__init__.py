"""`xla-backend new`: writes the package of a new backend, which is `template` under another name."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from xla_backend.runtime.registry import is_built_in
from xla_backend.support.errors import InvalidArgumentError

_TEMPLATE = Path(__file__).with_name("template")
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
"""The names that suit both a platform and a Python distribution."""
_LONGEST_NAME = 40


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise InvalidArgumentError(
            f"cannot name a backend {name!r}: start with a letter, and use up to {_LONGEST_NAME} "
            "lower-case letters and digits, with _ between words, as in acme or acme_npu2"
        )
    if is_built_in(name):
        raise InvalidArgumentError(f"cannot name a backend {name!r}: that platform is built in")


def _files(name: str) -> dict[str, str]:
    """The package's texts by relative path. The suffix `.in` hides a template's file from our own tools."""
    words = {"acme": name, "Acme": "".join(map(str.capitalize, name.split("_")))}

    def renamed(text: str) -> str:
        return re.sub("|".join(words), lambda word: words[word[0]], text)

    paths = sorted(path for path in _TEMPLATE.rglob("*") if path.suffix in (".py", ".in"))
    return {
        renamed(str(path.relative_to(_TEMPLATE)).removesuffix(".in")): renamed(path.read_text("utf-8"))
        for path in paths
    }


def write_package(name: str) -> None:
    """Make the folder `name` here, whole or not at all. Whatever exists is left alone."""
    _check_name(name)
    folder = Path(name)
    files = _files(name)
    try:
        folder.mkdir()
    except FileExistsError:
        raise InvalidArgumentError(f"{name} exists already; move it away, or choose another name") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot make the folder {name}: {error.strerror}") from None
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise InvalidArgumentError(f"cannot write in the folder {name}: {error.strerror}") from None
