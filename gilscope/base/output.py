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
from dataclasses import dataclass, field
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
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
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
        self._spare = _hidden_name()
        super().__init__(fd, path)

    def successor(self) -> Output:
        """Returns an empty file for `replace`."""
        with writing(self.name):
            fd = _open_spare(self._folder, self._spare)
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
            _name_spare(successor.fileno(), folder, self._spare)
            _rename(folder, self._spare, self._entry)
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
    with writing(path), _walk(path) as (folder, entry, _):
        if stream := _stream_at(folder, entry, path):
            return stream
        if _check_replaceable(folder, entry, path, overwrite):
            os.unlink(entry, dir_fd=folder)  # truncating would reach through a hard link
        fd = os.open(entry, _NEW, 0o600, dir_fd=folder)
        _hand_over(fd, mode)
        return RegularOutput(fd, path, folder, entry)


def make_folder(path: StrPath) -> None:
    """Makes a folder and its parents, where they are missing, with the same care as `create`."""
    with writing(path), _walk(f"{os.fspath(path) or '.'}/.", make=True):
        pass


def _hidden_name() -> str:
    return f".gilscope-{os.urandom(8).hex()}"


@dataclass
class _Draft:
    """A new file that waits, under a hidden name in the same folder, to take the name at `path`."""

    path: str
    overwrite: bool
    folder: str  # with `entry`, where the path led at the start
    entry: str
    spare: str = field(default_factory=_hidden_name)
    earlier: str = field(default_factory=_hidden_name)  # keeps the file that it replaces
    written: os.stat_result | None = None

    @contextmanager
    def place(self) -> Iterator[tuple[int, str]]:
        """Yields the folder and the name in it. A link that has appeared under that name is not followed."""
        with _walk(f"{self.folder}/.") as (folder, _, _):
            yield folder, self.entry

    def put_in_place(self, *, keep_earlier: bool) -> None:
        with writing(self.path), self.place() as (folder, entry):
            if _check_replaceable(folder, entry, self.path, self.overwrite) and keep_earlier:
                _rename(folder, entry, self.earlier)
            if not self.overwrite:
                # Unlike a rename, a link can't replace a file that has just appeared. FAT has no links.
                with suppress(OSError):
                    os.link(self.spare, entry, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
                    return
                _check_replaceable(folder, entry, self.path, self.overwrite)
            _rename(folder, self.spare, entry)

    def is_in_place(self) -> bool:
        with suppress(OSError, TraceFileError), self.place() as (folder, entry):
            there = _look(folder, entry)
            return bool(there and self.written and os.path.samestat(there, self.written))
        return False

    def clean_up(self, *, undo: bool) -> None:
        """Removes the hidden names. With `undo`, the path is again what it was before."""
        with suppress(OSError, TraceFileError), self.place() as (folder, entry):
            if _look(folder, self.spare):
                os.unlink(self.spare, dir_fd=folder)
            if not undo:
                os.unlink(self.earlier, dir_fd=folder)
            elif _look(folder, self.earlier):
                _rename(folder, self.earlier, entry)
            elif self.is_in_place():
                os.unlink(entry, dir_fd=folder)


class Transaction:
    """New files that all take their names when the `with` block ends. If it fails, nothing has changed.

    A finished file holds no descriptor, so there may be thousands.
    """

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._new_folders: list[Path] = []

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        # The last rename decides: before it every step can be undone, and after it none needs to be.
        try:
            if failure is None:
                for draft in self._drafts:
                    draft.put_in_place(keep_earlier=draft is not self._drafts[-1])
        finally:
            undo = failure is not None or not all(last.is_in_place() for last in self._drafts[-1:])
            for draft in reversed(self._drafts):
                draft.clean_up(undo=undo)
            for path in reversed(self._new_folders if undo else []):
                with suppress(OSError, TraceFileError), _walk(os.fspath(path)) as (folder, entry, _):
                    os.rmdir(entry, dir_fd=folder)  # refused if another program has put files there

    def make_folder(self, path: Path) -> None:
        """Makes a folder and its missing parents, which a failure removes again."""
        self._new_folders += [each for each in (*reversed(path.parents), path) if not os.path.lexists(each)]
        make_folder(path)

    @contextmanager
    def create(self, path: StrPath, *, overwrite: bool = False) -> Iterator[Output]:
        """Yields a new file, under the rules of `create`. What goes to a device or a pipe can't be undone."""
        path = os.fspath(path)
        with writing(path), _walk(path) as (folder, entry, folder_path):
            draft = _Draft(path=path, overwrite=overwrite, folder=folder_path, entry=entry)
            file = stream = _stream_at(folder, entry, path)
            if file is None:
                _check_replaceable(folder, entry, path, overwrite)
                self._drafts.append(draft)
                file = Output(_open_spare(folder, draft.spare), path)
        with writing(path), file:  # NFS reports a full disk only at the close
            if not stream:
                _hand_over(file.fileno(), 0o600)
            yield file
            if not stream:
                with draft.place() as (folder, _):
                    _name_spare(file.fileno(), folder, draft.spare)
                draft.written = os.fstat(file.fileno())


def _stream_at(folder: int, entry: str, path: str) -> Output | None:
    """Opens the device, pipe or descriptor of ours that has this name. Returns None for anything else."""
    there = _look(folder, entry)
    if there and _is_own_descriptors(folder) and entry.isdigit():
        return Output(os.dup(int(entry)), path)
    if there and not stat.S_ISREG(there.st_mode) and not stat.S_ISDIR(there.st_mode):
        return Output(_open_stream(folder, entry, there, path), path)
    return None


def _check_replaceable(folder: int, entry: str, path: str, overwrite: bool) -> bool:
    """Returns whether the name is taken, and raises TraceFileError if what has it must stay."""
    there = _look(folder, entry)
    if there and stat.S_ISDIR(there.st_mode):
        raise TraceFileError(f"{path} is a folder.", "Give the name of a file.")
    if there and not overwrite:
        raise TraceFileError(f"{path} already exists.", "Remove it, or choose another path.")
    return there is not None


def _open_spare(folder: int, name: str) -> int:
    """Opens a new file. Where it can be, it is nameless until `_name_spare`, so SIGKILL leaves no litter."""
    if Path("/proc/self/fd").exists():
        with suppress(OSError):  # NFS has no O_TMPFILE
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder)
    return os.open(name, _NEW, 0o600, dir_fd=folder)


def _name_spare(fd: int, folder: int, name: str) -> None:
    if os.fstat(fd).st_nlink == 0:
        os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)


def _rename(folder: int, old: str, new: str) -> None:
    os.rename(old, new, src_dir_fd=folder, dst_dir_fd=folder)


@contextmanager
def _walk(path: str, *, make: bool = False) -> Iterator[tuple[int, str, str]]:
    """Yields the folder that the path ends in, the name within it, and a path to that folder."""
    if not path or "\0" in path:
        raise TraceFileError(f"{path!r} is not a path.", _ELSEWHERE)
    names = _names(path)
    folder_path = Path(path).parent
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
                    if not names:
                        folder_path = (folder_path / target).parent
                    names += _names(target)
                    step = os.open("/", os.O_PATH) if target.startswith("/") else os.dup(parent)
                os.close(folder)
                folder = step
            finally:
                os.close(parent)
        yield folder, name, os.fspath(folder_path)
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
