"""Finding a binary's separate debug file in the target's root, by build id or debuglink, as gdb does."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from .elf import BadBinary, Binary, Symbol
from .files import FileSystem

_DEBUG = "/usr/lib/debug"
_MAX_CHECKSUMMED = 256 << 20
_found: WeakKeyDictionary[Binary, Binary | None] = WeakKeyDictionary()


def debug_file(binary: Binary, root: FileSystem) -> Binary | None:
    if binary not in _found:
        _found[binary] = next(_matches(binary, root), None)
    return _found[binary]


def symbol_at(binary: Binary, root: FileSystem, address: int) -> Symbol | None:
    symbol = binary.symbol_at(address)
    if symbol is None and (debug := debug_file(binary, root)):
        return debug.symbol_at(address)
    return symbol


def _matches(binary: Binary, root: FileSystem) -> Iterator[Binary]:
    build_id = binary.build_id
    paths = [f"{_DEBUG}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"] if build_id else []
    section = binary.section(".gnu_debuglink")
    link = binary.headers.file.read(section.offset, min(section.size, 1024)) if section else b""
    name = link.partition(b"\0")[0].decode(errors="surrogateescape")
    if name and "/" not in name:
        folder = binary.path.rpartition("/")[0]
        # Where /lib is a link to /usr/lib, packages still file their debug files under the old name.
        folders = (folder, f"{folder}/.debug", _DEBUG + folder, _DEBUG + folder.removeprefix("/usr"))
        paths += [f"{place}/{name}" for place in folders]
    for path in paths:
        with suppress(OSError, BadBinary):
            debug = Binary.adopt(root.open(path), path)
            if debug is not binary and (debug.build_id == build_id if build_id else _crc(debug) == link[-4:]):
                yield debug


def _crc(binary: Binary) -> bytes | None:
    file, crc = binary.headers.file, 0
    if file.size > _MAX_CHECKSUMMED:
        return None
    for chunk in file.chunks(0, file.size, 1 << 20):
        crc = zlib.crc32(chunk, crc)
    return crc.to_bytes(4, "little")
