"""Writes files so that nobody ever sees a part of one."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.validation import as_path, require

Content = bytes | memoryview

_LONGEST_STEM = 100


def file_stem(name: str) -> str:
    """A program's name as part of a file's."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:_LONGEST_STEM]


def _new_draft(path: Path) -> Path:
    return path.with_name(f".{os.urandom(8).hex()}.part")


def _mode_of(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, f"{path} is a folder")
    return mode


def write_atomically(files: Mapping[Path, Content]) -> None:
    """Write files under other names and then rename them, so that a full disk leaves what was there.

    A link is followed, a file keeps its permissions, and a pipe or a device is written to, not replaced.
    """
    modes = {path: _mode_of(path) for path in files}
    drafts: dict[Path, Path] = {}
    try:
        for path, mode in modes.items():
            if mode is not None and not stat.S_ISREG(mode):
                path.write_bytes(files[path])
                continue
            destination = path.resolve()
            draft = _new_draft(destination)
            with draft.open("xb") as file:
                drafts[draft] = destination
                if mode is not None:
                    with contextlib.suppress(OSError):  # Some file systems have no permissions.
                        draft.chmod(stat.S_IMODE(mode))
                file.write(files[path])
                file.flush()
                os.fsync(file.fileno())
        for draft, destination in drafts.items():
            os.replace(draft, destination)
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


def write_file(path: Any, content: Content) -> None:
    """Write to a path that a user gave."""
    checked = as_path("the output", path)
    require(not os.fsdecode(path).endswith(os.sep), "the output", "a file's path", path)
    try:
        write_atomically({checked: content})
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {checked}: {error.strerror}") from None


@contextlib.contextmanager
def private_folder(root: Path) -> Iterator[int]:
    """A descriptor for this user's part of a cache. It holds code that we run, so nobody else may enter."""
    path = root / f"user-{os.geteuid()}"
    path.mkdir(0o700, parents=True, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(f"{path} is not private to this user")
        yield folder
    finally:
        os.close(folder)


def write_privately(folder: int, name: str, content: Content) -> None:
    """Write in the folder of this descriptor, for this user alone, without waiting for the disk."""
    draft = _new_draft(Path(name))
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
