"""Opens every file that gilscope writes.

gilscope runs as root in folders that others can write to, so a path is walked one name at a time.
"""

from __future__ import annotations

import errno
import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import TraceFileError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath

_MAX_LINKS = 40  # the kernel's MAXSYMLINKS
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_ELSEWHERE = "Choose another path."
_REMEDIES = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or write to another disk.",
    errno.ENOENT: "Make its folder first, or choose another path.",
    errno.EPIPE: "The program that was reading it has ended.",
}


def invoking_user() -> tuple[int, int] | None:
    """The uid and gid of the user who called sudo, if that is how we came to be root."""
    try:
        uid, gid = int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
    except (KeyError, ValueError):
        return None
    valid = 0 < uid < 0xFFFFFFFF and 0 <= gid < 0xFFFFFFFF
    return (uid, gid) if valid and os.geteuid() == 0 else None


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Gives an OSError its cause and remedy."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, _ELSEWHERE)
        raise TraceFileError(f"Can't write {path}: {error.strerror or error}.", remedy) from error


class Output(io.FileIO):
    """An unbuffered file that writes all that it is given, or raises TraceFileError."""

    def __init__(self, fd: int, path: str) -> None:
        super().__init__(fd, "w")
        self.name = path

    def write(self, data: ReadableBuffer, /) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        with writing(self.name):
            while left:
                left = left[os.write(self.fileno(), left) :]
        return size


class RegularOutput(Output):
    """A file in a folder, whose whole content can be exchanged in one step."""

    def __init__(self, fd: int, path: str, folder: int, entry: str) -> None:
        self._folder = os.dup(folder)
        self._entry = entry
        self._spare = f".gilscope-{os.urandom(8).hex()}"
        super().__init__(fd, path)

    def successor(self) -> Output:
        """An empty file for `replace`. Where it can be, it is nameless, so SIGKILL leaves no litter."""
        with writing(self.name):
            try:
                fd = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=self._folder)
            except OSError:  # NFS has no O_TMPFILE
                fd = os.open(self._spare, _NEW, 0o600, dir_fd=self._folder)
            _hand_over(fd, stat.S_IMODE(os.fstat(self.fileno()).st_mode))
        return Output(fd, self.name)

    def replace(self, successor: Output) -> None:
        """Puts the successor under this file's name. This object then writes to it."""
        folder = self._folder
        with writing(self.name), successor:
            there = _look(folder, self._entry)
            if there and not os.path.samestat(there, os.fstat(self.fileno())):
                raise TraceFileError(
                    f"Another file has taken the place of {self.name}.", "Give each recording its own path."
                )
            if os.fstat(successor.fileno()).st_nlink == 0:
                os.link(f"/proc/self/fd/{successor.fileno()}", self._spare, dst_dir_fd=folder)
            os.rename(self._spare, self._entry, src_dir_fd=folder, dst_dir_fd=folder)
            old = os.dup(self.fileno())
            os.dup2(successor.fileno(), self.fileno(), inheritable=False)
        # The last close frees the old file's pages and blocks, which for gigabytes takes seconds.
        threading.Thread(target=os.close, args=(old,), daemon=True).start()

    def discard(self, successor: Output) -> None:
        successor.close()
        with suppress(OSError):
            os.unlink(self._spare, dir_fd=self._folder)

    def close(self) -> None:
        if not self.closed:
            os.close(self._folder)
        with writing(self.name):  # NFS reports a full disk only now
            super().close()


def create(path: StrPath, *, overwrite: bool = False, mode: int = 0o600) -> Output:
    """Makes a new file, which under sudo is the caller's. Devices, pipes and /dev/stdout are just opened."""
    path = os.fspath(path)
    with writing(path), _walk(path, make=False) as (folder, entry):
        there = _look(folder, entry)
        if there and _is_own_descriptors(folder) and entry.isdigit():
            return Output(os.dup(int(entry)), path)
        if there and stat.S_ISDIR(there.st_mode):
            raise TraceFileError(f"{path} is a folder.", "Give the name of a file.")
        if there and not stat.S_ISREG(there.st_mode):
            return Output(_open_stream(folder, entry, there, path), path)
        if there and not overwrite:
            raise TraceFileError(f"{path} already exists.", "Remove it, or choose another path.")
        if there:
            os.unlink(entry, dir_fd=folder)  # truncating would reach through a hard link
        fd = os.open(entry, _NEW, 0o600, dir_fd=folder)
        _hand_over(fd, mode)
        return RegularOutput(fd, path, folder, entry)


def make_folder(path: StrPath) -> None:
    """Makes a folder and its parents, where they are missing, with the same care as `create`."""
    with writing(path), _walk(f"{os.fspath(path) or '.'}/.", make=True):
        pass


@contextmanager
def _walk(path: str, *, make: bool) -> Iterator[tuple[int, str]]:
    """Yields the folder that the path ends in, and the name within it."""
    if not path or "\0" in path:
        raise TraceFileError(f"{path!r} is not a path.", _ELSEWHERE)
    names = _names(path)
    links = 0
    folder = os.open("/" if path.startswith("/") else ".", os.O_PATH)
    try:
        while True:
            name = names.pop()
            if not names and (_is_own_descriptors(folder) or not _is_link(_look(folder, name))):
                break
            if make and not _look(folder, name):
                _make(folder, name)
            # The link is checked and read through one descriptor, so it can't be swapped in between.
            parent, folder = folder, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            try:
                found = os.fstat(folder)
                if not _is_link(found):
                    continue
                if not _trusted(found) or found.st_nlink > 1:
                    raise TraceFileError(
                        f"{path} leads through {name!r}, a symbolic link that another user may have made.",
                        "Give the path that it points to, if that is what you mean.",
                    )
                links += 1
                if links > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if names and _is_on_proc(found):  # the text of /proc/PID/root is not where it leads
                    step = os.open(name, os.O_PATH, dir_fd=parent)
                else:
                    target = os.readlink("", dir_fd=folder)
                    names += _names(target)
                    step = os.open("/", os.O_PATH) if target.startswith("/") else os.dup(parent)
                os.close(folder)
                folder = step
            finally:
                os.close(parent)
        yield folder, name
    finally:
        os.close(folder)


def _names(path: str) -> list[str]:
    return [name or "." for name in reversed(path.split("/"))]


def _look(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _is_link(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISLNK(found.st_mode)


def _is_on_proc(found: os.stat_result) -> bool:
    own = Path("/proc/self")
    return own.exists() and own.stat().st_dev == found.st_dev


def _is_own_descriptors(folder: int) -> bool:
    own = Path("/proc/self/fd")
    return own.exists() and os.path.samestat(own.stat(), os.fstat(folder))


def _trusted(found: os.stat_result) -> bool:
    user = invoking_user()
    return found.st_uid in (0, os.geteuid()) or (user is not None and found.st_uid == user[0])


def _open_stream(folder: int, entry: str, there: os.stat_result, path: str) -> int:
    if stat.S_ISCHR(there.st_mode) or (stat.S_ISFIFO(there.st_mode) and _trusted(there)):
        fd = os.open(entry, os.O_WRONLY | os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=folder)
        opened = os.fstat(fd)
        if os.path.samestat(opened, there) and (opened.st_mode, opened.st_uid) == (
            there.st_mode,
            there.st_uid,
        ):
            return fd
        os.close(fd)
    raise TraceFileError(f"{path} is a disk, a socket or another user's pipe.", _ELSEWHERE)


def _make(folder: int, name: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=folder)
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if not list(os.scandir(fd)):  # else it is not the folder that was just made
                _hand_over(fd, None)
        finally:
            os.close(fd)


def _hand_over(fd: int, mode: int | None) -> None:
    # FAT and some network file systems have no owners or modes to set.
    if mode is not None:
        with suppress(OSError):
            os.fchmod(fd, mode)
    if user := invoking_user():
        with suppress(OSError):
            os.fchown(fd, *user)
