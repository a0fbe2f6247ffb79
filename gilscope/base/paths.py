"""Follows a path without being misled by a symbolic link that another user has made.

gilscope runs as root in folders that others can write to, so a path is walked one name at a time. A `folder`
here is an open descriptor of a folder, and an `entry` is a name within it.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import TraceFileError
from .linux import O_PATH
from .sudo import give_to_invoking_user, has_trusted_owner

CHOOSE_ANOTHER_PATH = "Choose another path."
_MAX_LINKS = 40  # the kernel's MAXSYMLINKS


@contextmanager
def walk(path: str, *, make: bool = False) -> Iterator[tuple[int, str, str]]:
    """Yields the folder that the path ends in, the name within it, and a path to that folder.

    With `make`, missing folders on the way are made.
    """
    if not path or "\0" in path:
        raise TraceFileError(f"{path!r} is not a path.", CHOOSE_ANOTHER_PATH)
    names = _names_in_reverse(path)
    folder_path = Path(path).parent
    links = 0
    folder = os.open("/" if path.startswith("/") else ".", O_PATH)
    try:
        while True:
            name = names.pop()
            if not names and (is_own_descriptors(folder) or not _is_link(look_up(folder, name))):
                break
            if make and not look_up(folder, name):
                _make_one_folder(folder, name)
            # The link is checked and read through one descriptor, so it can't be swapped in between.
            parent, folder = folder, os.open(name, O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            try:
                found = os.fstat(folder)
                if not _is_link(found):
                    continue
                if not has_trusted_owner(found) or found.st_nlink > 1:
                    raise TraceFileError(
                        f"{path} leads through {name!r}, a symbolic link that another user may have made.",
                        "Give the path that it points to, if that is what you mean.",
                    )
                links += 1
                if links > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if names and _is_on_proc(found):  # the text of /proc/PID/root is not where it leads
                    step = os.open(name, O_PATH, dir_fd=parent)
                else:
                    target = os.readlink("", dir_fd=folder)
                    if not names:
                        folder_path = (folder_path / target).parent
                    names += _names_in_reverse(target)
                    step = os.open("/", O_PATH) if target.startswith("/") else os.dup(parent)
                os.close(folder)
                folder = step
            finally:
                os.close(parent)
        yield folder, name, os.fspath(folder_path)
    finally:
        os.close(folder)


def _names_in_reverse(path: str) -> list[str]:
    return [name or "." for name in reversed(path.split("/"))]


def look_up(folder: int, name: str) -> os.stat_result | None:
    """Returns the status of what has this name, without following a link, or None if nothing has."""
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _is_link(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISLNK(found.st_mode)


def _is_on_proc(found: os.stat_result) -> bool:
    own = Path("/proc/self")
    return own.exists() and own.stat().st_dev == found.st_dev


def is_own_descriptors(folder: int) -> bool:
    """Returns whether the folder is /proc/self/fd, which is where /dev/stdout leads."""
    own = Path("/proc/self/fd")
    return own.exists() and os.path.samestat(own.stat(), os.fstat(folder))


def _make_one_folder(folder: int, name: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=folder)
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if not list(os.scandir(fd)):  # else it is not the folder that was just made
                give_to_invoking_user(fd, None)
        finally:
            os.close(fd)
