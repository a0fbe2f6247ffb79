"""Opens every file that gilscope writes, under the rules of "Output paths" in docs/format.md."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from .errors import TraceFileError
from .hidden_files import CREATE_NEW, hidden_name, link_hidden, open_hidden, rename
from .paths import CHOOSE_ANOTHER_PATH, is_own_descriptors, look_up, walk
from .sudo import give_to_invoking_user, has_trusted_owner

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath

_REMEDIES = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or write to another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENOENT: "Make its folder first, or choose another path.",
    errno.EPIPE: "The program that was reading it has ended.",
}


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns an OSError from writing to this path into a TraceFileError, with a cause and a remedy."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, CHOOSE_ANOTHER_PATH)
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


class ReplaceableOutput(Output):
    """A file in a folder, whose whole content can be exchanged in one step."""

    def __init__(self, fd: int, path: str, folder: int, entry: str) -> None:
        self._folder = os.dup(folder)
        self._entry = entry
        self._successor_name = hidden_name()
        super().__init__(fd, path)

    def successor(self) -> Output:
        """Returns an empty file for `replace`."""
        with writing(self.name):
            fd = open_hidden(self._folder, self._successor_name)
            give_to_invoking_user(fd, stat.S_IMODE(os.fstat(self.fileno()).st_mode))
        return Output(fd, self.name)

    def replace(self, successor: Output) -> None:
        """Puts the successor under this file's name. This object then writes to it."""
        folder = self._folder
        with writing(self.name), successor:
            there = look_up(folder, self._entry)
            if there and not os.path.samestat(there, os.fstat(self.fileno())):
                raise TraceFileError(
                    f"Another file has taken the place of {self.name}.", "Give each recording its own path."
                )
            link_hidden(successor.fileno(), folder, self._successor_name)
            rename(folder, self._successor_name, self._entry)
            old = os.dup(self.fileno())
            os.dup2(successor.fileno(), self.fileno(), inheritable=False)
        # The last close frees the old file's pages and blocks, which for gigabytes takes seconds.
        threading.Thread(target=os.close, args=(old,), daemon=True).start()

    def create_again(self, *, with_content: bool) -> None:
        """Makes a new file wherever the path now leads. This object then writes to it."""
        with writing(self.name), walk(self.name) as (folder, entry, _):
            own, there = os.fstat(self.fileno()), look_up(folder, entry)
            check_replaceable(folder, entry, self.name, bool(there and os.path.samestat(there, own)))
            if there:
                os.unlink(entry, dir_fd=folder)
            with (
                Output(os.open(entry, CREATE_NEW, 0o600, dir_fd=folder), self.name) as new,
                open_for_reading(self) as old,
            ):
                give_to_invoking_user(new.fileno(), stat.S_IMODE(own.st_mode))
                os.dup2(new.fileno(), self.fileno(), inheritable=False)
                os.dup2(folder, self._folder, inheritable=False)
                self._entry = entry
                if with_content:
                    shutil.copyfileobj(old, new)

    def discard(self, successor: Output) -> None:
        """Closes and removes a successor that will not be used."""
        successor.close()
        with suppress(OSError):
            os.unlink(self._successor_name, dir_fd=self._folder)

    def close(self) -> None:
        if not self.closed:
            os.close(self._folder)
        with writing(self.name):  # NFS reports a full disk only now
            super().close()


def create(path: StrPath, *, overwrite: bool = False, mode: int = 0o600) -> Output:
    """Makes a new file, which under sudo is the caller's. Devices, pipes and /dev/stdout are just opened."""
    path = os.fspath(path)
    with writing(path), walk(path) as (folder, entry, _):
        if stream := open_if_stream(folder, entry, path):
            return stream
        if check_replaceable(folder, entry, path, overwrite):
            os.unlink(entry, dir_fd=folder)  # truncating would reach through a hard link
        fd = os.open(entry, CREATE_NEW, 0o600, dir_fd=folder)
        give_to_invoking_user(fd, mode)
        return ReplaceableOutput(fd, path, folder, entry)


def open_for_reading(file: BinaryIO) -> BinaryIO:
    """Opens a file that is being written. Not by its path, which another user may be able to change."""
    return Path(f"/proc/self/fd/{file.fileno()}").open("rb")


def make_folder(path: StrPath) -> None:
    """Makes a folder and its parents, where they are missing, with the same care as `create`."""
    with writing(path), walk(f"{os.fspath(path) or '.'}/.", make=True):
        pass


def open_if_stream(folder: int, entry: str, path: str) -> Output | None:
    """Opens the device, pipe or descriptor of ours that has this name. Returns None for anything else."""
    there = look_up(folder, entry)
    if there and is_own_descriptors(folder) and entry.isdigit():
        return Output(os.dup(int(entry)), path)
    if there and not stat.S_ISREG(there.st_mode) and not stat.S_ISDIR(there.st_mode):
        return Output(_open_stream(folder, entry, there, path), path)
    return None


def check_replaceable(folder: int, entry: str, path: str, overwrite: bool) -> bool:
    """Returns whether the name is taken, and raises TraceFileError if what has it must stay."""
    there = look_up(folder, entry)
    if there and stat.S_ISDIR(there.st_mode):
        raise TraceFileError(f"{path} is a folder.", "Give the name of a file.")
    if there and not overwrite:
        raise TraceFileError(f"{path} already exists.", "Remove it, or choose another path.")
    return there is not None


def _open_stream(folder: int, entry: str, there: os.stat_result, path: str) -> int:
    if stat.S_ISCHR(there.st_mode) or (stat.S_ISFIFO(there.st_mode) and has_trusted_owner(there)):
        fd = os.open(entry, os.O_WRONLY | os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=folder)
        opened = os.fstat(fd)
        if os.path.samestat(opened, there) and (opened.st_mode, opened.st_uid) == (
            there.st_mode,
            there.st_uid,
        ):
            return fd
        os.close(fd)
    raise TraceFileError(f"{path} is a disk, a socket or another user's pipe.", CHOOSE_ANOTHER_PATH)
