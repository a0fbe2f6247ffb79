"""Checks that a file is a trace that can be read, and otherwise says what it is and what to do."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import stat
from pathlib import Path

from ..base.errors import TraceFileError
from . import chunks
from .chunks import Malformed

# Compressors: the bytes that their files start with, and the program whose -dc writes out the content.
_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # as pzstd writes it
    b"\xfd7zXZ\0": "xz",
    b"BZh": "bzip2",
    b"\x04\x22\x4d\x18": "lz4",
}
# Archives: where their mark is, the mark, what they are called, and the command that unpacks them.
_ARCHIVES = (
    (0, b"PK\x03\x04", "zip", "unzip"),
    (0, b"7z\xbc\xaf\x27\x1c", "7z", "7z x"),
    (257, b"ustar", "tar", "tar -xf"),
)
_TAR_NAME = re.compile(r"\.(tar\.\w+|tgz|tzst|txz|tbz2?)$", re.IGNORECASE)


def check_preamble(path: str, fd: int) -> int:
    """Returns the file's size in bytes. Raises an error unless it starts as a trace of a known version."""
    found = os.fstat(fd)
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe or a device"
        raise TraceFileError(f"{path} is {what}, not a trace.", "Give the path of a trace file.")
    preamble = os.pread(fd, chunks.PREAMBLE.size, 0)
    if len(preamble) < chunks.PREAMBLE.size or not preamble.startswith(chunks.MAGIC):
        _refuse_packed(path, os.pread(fd, 512, 0))
        what = "not a gilscope trace" if preamble else "empty"
        raise TraceFileError(f"{path} is {what}.", "Make a trace with `gilscope record -o FILE`.")
    _, version = chunks.PREAMBLE.unpack(preamble)
    if version > chunks.VERSION:
        raise TraceFileError(
            f"{path} has a newer format (version {version}; this gilscope reads up to {chunks.VERSION}).",
            "Upgrade gilscope.",
        )
    if version == 0:
        raise Malformed("it has no version")
    return found.st_size


def _refuse_packed(path: str, head: bytes) -> None:
    """Raises an error with the command that unpacks the file, if it is compressed or an archive."""
    quoted = shlex.quote(f"./{path}" if path.startswith("-") else path)
    for offset, mark, name, command in _ARCHIVES:
        if head.startswith(mark, offset):
            raise TraceFileError(
                f"{path} is a {name} archive, not a trace.", f"Unpack it first: {command} {quoted}"
            )
    for mark, program in _COMPRESSORS.items():
        if not head.startswith(mark):
            continue
        if _TAR_NAME.search(path):
            remedy = f"Unpack it first: {program} -dc {quoted} | tar -xf -"
        else:
            remedy = f"Unzip it first: {program} -dc {quoted} > {shlex.quote(_unpacked_name(path))}"
        raise TraceFileError(f"{path} is compressed with {program}.", remedy)


def _unpacked_name(path: str) -> str:
    """Returns a name beside the compressed file that is not taken, since the shell's `>` would empty it."""
    stem = os.fspath(Path(path).with_suffix("")).removesuffix(".gilscope")
    names = (f"{stem}-{number}.gilscope" if number else f"{stem}.gilscope" for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))
