"""Opening and reading a target's files, which are hostile input to a program that runs as root.

Files are read with pread: a mapping would count against our memory, and raise SIGBUS once truncated.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from ...base.errors import TargetError
from ...base.linux import O_PATH
from .cpu import CPU

MAX_READ_BYTES = 64 << 20
MAX_NAME_BYTES = 16 << 10
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10
_MFD_CLOEXEC = ctypes.c_long(1)
_libc = ctypes.CDLL(None, use_errno=True)


class BadBinary(TargetError):
    """A binary can't be opened, or a part of it is malformed."""


class FileSystem(Protocol):
    """The files of whoever uses a binary, among which its debug files are looked for."""

    def open(self, path: str) -> int:
        """Returns a descriptor of a regular file, for the caller to close. Raises OSError."""


class Descriptor:
    """A file descriptor that is closed when nothing refers to this object any more."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        with suppress(AttributeError, TypeError):  # `os` may be gone when the interpreter exits
            self.close()


class File(Descriptor):
    """A regular file, read within the size that it had when it was opened."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        status = os.fstat(fd)
        self.size = status.st_size
        self.inode = status.st_ino
        self.identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)

    def read(self, offset: int, size: int) -> bytes:
        """Returns the bytes at an offset: fewer, or none, where the file ends or can't be read."""
        if not 0 <= offset < self.size or size <= 0:
            return b""
        try:
            return os.pread(self.fd, min(size, self.size - offset, MAX_READ_BYTES), offset)
        except OSError:
            return b""

    def chunks(self, offset: int, size: int, step: int) -> Iterator[bytes]:
        end = min(offset + size, self.size)
        for start in range(offset, end, step):
            yield self.read(start, min(step, end - start))

    def string(self, offset: int) -> str:
        """Returns the NUL-terminated string at an offset."""
        for size in (256, MAX_NAME_BYTES):
            text, ended, _ = self.read(offset, size).partition(b"\0")
            if ended:
                break
        return text.decode(errors="replace")


def memory_file(content: bytes) -> int:
    """Returns the descriptor of a new file that is only in memory. Some builds lack `os.memfd_create`."""
    fd: int = _libc.syscall(ctypes.c_long(CPU.syscalls["memfd_create"]), b"gilscope", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(fd, "wb") as file:
        file.write(content)
        return os.dup(fd)


def open_regular(path: str, folder: int | None = None) -> int:
    """Opens a regular file. It follows links, so it is only for paths from the kernel or the user."""
    return _reopen(Descriptor(os.open(path, O_PATH, dir_fd=folder)))


def open_within(root: int, path: str) -> int:
    """Opens `path` as a process whose root is the folder `root` would: no link or `..` leads out."""
    if "\0" in path:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    how = struct.pack("QQQ", O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
    call, size = ctypes.c_long(CPU.syscalls["openat2"]), ctypes.c_size_t(len(how))
    fd = _libc.syscall(call, ctypes.c_long(root), os.fsencode(path), how, size)
    if fd >= 0:
        return _reopen(Descriptor(fd))
    error = ctypes.get_errno()
    # Before Linux 5.6, under a seccomp filter as old, or when a rename or mount raced with a `..`.
    if error in (errno.ENOSYS, errno.EPERM, errno.EAGAIN):
        return _reopen(_walk(root, path))
    raise OSError(error, os.strerror(error), path)


def _walk(root: int, path: str) -> Descriptor:
    """Does by hand what RESOLVE_IN_ROOT does, so that the kernel follows no link and no `..`."""
    trail = [Descriptor(os.dup(root))]
    parts = path.split("/")[::-1]
    for _ in range(256):
        if not parts:
            return trail[-1]
        part = parts.pop()
        if part == "..":
            trail = trail[:-1] or trail
        elif part not in ("", "."):
            step = Descriptor(os.open(part, O_PATH | os.O_NOFOLLOW, dir_fd=trail[-1].fd))
            if stat.S_ISLNK(os.fstat(step.fd).st_mode):
                target = os.readlink("", dir_fd=step.fd)
                parts += target.split("/")[::-1]
                trail = trail[:1] if target.startswith("/") else trail
            else:
                trail.append(step)
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)


def _reopen(handle: Descriptor) -> int:
    # Merely opening a device or a FIFO can block or have effects, which O_PATH does not.
    if not stat.S_ISREG(os.fstat(handle.fd).st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    return os.open(f"/proc/self/fd/{handle.fd}", os.O_RDONLY | os.O_NONBLOCK)  # not held up by a lease
