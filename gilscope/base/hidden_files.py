"""Files that are written out of sight, in the folder where they will later get their real name."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from .linux import O_TMPFILE

CREATE_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def hidden_name() -> str:
    return f".gilscope-{os.urandom(8).hex()}"


def open_hidden(folder: int, name: str) -> int:
    """Opens a new file. Where possible it has no name until `link_hidden`, so SIGKILL leaves nothing."""
    if Path("/proc/self/fd").exists():
        with suppress(OSError):  # NFS has no O_TMPFILE
            return os.open(".", os.O_WRONLY | O_TMPFILE, 0o600, dir_fd=folder)
    return os.open(name, CREATE_NEW, 0o600, dir_fd=folder)


def link_hidden(fd: int, folder: int, name: str) -> None:
    """Gives a file from `open_hidden` its hidden name, unless it has had that from the start."""
    if os.fstat(fd).st_nlink == 0:
        os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)


def rename(folder: int, old: str, new: str) -> None:
    os.rename(old, new, src_dir_fd=folder, dst_dir_fd=folder)
