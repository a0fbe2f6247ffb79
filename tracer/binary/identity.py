"""Reads what ties a binary to its separate debug file: its build id and its debuglink.

Every named frame has a build id, so that is read here: pyelftools is slow to open a file.
The debuglink is seldom needed, and pyelftools parses it. It trusts the sizes in a file, so it gets a stream
that ends after a few kilobytes.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar, cast

from .files import File
from .headers import PT_NOTE, ElfHeaders

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

_READ_LIMIT_BYTES = 4096  # for one run of notes, or one debuglink
_MAX_NOTE_AREAS = 16
_NOTE_HEAD, _NT_GNU_BUILD_ID = struct.Struct("<III"), 3
_MAX_BUILD_ID_DIGITS = 128
_T = TypeVar("_T")


class DebugLink(NamedTuple):
    """The name of a binary's debug file, without a folder, and the CRC-32 of that file."""

    name: str
    crc: int


def read_build_id(headers: ElfHeaders) -> str | None:
    """Returns the build id in hexadecimal, or None if there is none or it is malformed."""
    # Sections first: a separate debug file's program headers may give the offsets of its binary.
    areas = [(s.offset, s.size) for s in headers.sections if s.name == ".note.gnu.build-id"]
    areas += [(s.offset, s.file_size) for s in headers.program_headers if s.type == PT_NOTE]
    notes = (headers.file.read(at, min(size, _READ_LIMIT_BYTES)) for at, size in areas[:_MAX_NOTE_AREAS])
    return next(filter(None, map(_build_id_in, notes)), None)


def _build_id_in(notes: bytes) -> str | None:
    at = 0
    while at + _NOTE_HEAD.size <= len(notes):
        name_size, size, kind = _NOTE_HEAD.unpack_from(notes, at)
        name_at = at + _NOTE_HEAD.size
        body_at = name_at + (name_size + 3 & ~3)
        at = body_at + (size + 3 & ~3)
        is_whole = body_at + size <= len(notes)
        if (notes[name_at : name_at + name_size], kind) == (b"GNU\0", _NT_GNU_BUILD_ID) and is_whole:
            return notes[body_at : body_at + size].hex()[:_MAX_BUILD_ID_DIGITS]
    return None


def read_debug_link(headers: ElfHeaders) -> DebugLink | None:
    """Returns what .gnu_debuglink says, or None if there is no such section or it is malformed."""
    section = headers.section(".gnu_debuglink")
    return _parse(headers.file, partial(_debug_link_at, section.offset)) if section else None


def _debug_link_at(offset: int, elf: ELFFile) -> DebugLink | None:
    from elftools.common.utils import struct_parse

    link = struct_parse(elf.structs.Gnu_debuglink, elf.stream, offset)
    name = link["filename"].decode(errors="surrogateescape")
    return DebugLink(name, link["checksum"]) if name and "/" not in name else None


def _parse(file: File, read: Callable[[ELFFile], _T]) -> _T | None:
    """Returns what `read` gets from the file through pyelftools, or None if that fails or reads too much."""
    try:
        from elftools.elf.elffile import ELFFile  # raises OSError if no file descriptor is free

        return read(ELFFile(cast(BinaryIO, _LimitedStream(file))))
    except ImportError:
        raise
    except Exception:  # on a malformed file, pyelftools raises built-in errors as well as its own
        return None


class _LimitedStream:
    """The part of a file object that pyelftools uses. It raises EOFError once it is asked for too much."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._left = _READ_LIMIT_BYTES

    def read(self, size: int) -> bytes:
        self._left -= max(size, 1)
        if self._left < 0:
            raise EOFError
        data = self._file.read(self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._position = offset + {io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}.get(whence, 0)

    def tell(self) -> int:
        return self._position
