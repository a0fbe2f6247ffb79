"""Finds a binary's separate debug file in the target's root, by build id or debuglink, as gdb does.

Failing that, it unpacks the symbols that Fedora and its relatives keep in the section .gnu_debugdata.
"""

from __future__ import annotations

import lzma
import zlib
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from .elf import BadBinary, Binary, Symbol
from .files import MAX_READ_BYTES, FileSystem, memory_file
from .identity import read_debug_link

_DEBUG_FOLDER = "/usr/lib/debug"
_MAX_CHECKSUMMED_BYTES = 256 << 20
_found: WeakKeyDictionary[Binary, Binary | None] = WeakKeyDictionary()


def debug_file(binary: Binary, root: FileSystem) -> Binary | None:
    """Returns the debug file that was made from this very binary, if there is one."""
    if binary not in _found:
        _found[binary] = next(_matches(binary, root), None) or _embedded(binary)
    return _found[binary]


def symbol_at(binary: Binary, root: FileSystem, address: int) -> Symbol | None:
    """Returns the symbol around an address, from the binary or else from its debug file."""
    symbol = binary.symbol_at(address)
    if symbol is None and (debug := debug_file(binary, root)):
        return debug.symbol_at(address)
    return symbol


def _matches(binary: Binary, root: FileSystem) -> Iterator[Binary]:
    build_id = binary.build_id
    paths = [f"{_DEBUG_FOLDER}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"] if build_id else []
    link = read_debug_link(binary.headers)
    if link:
        folder = binary.path.rpartition("/")[0]
        # Where /lib is a link to /usr/lib, packages still file their debug files under the old name.
        folders = (
            folder,
            f"{folder}/.debug",
            _DEBUG_FOLDER + folder,
            _DEBUG_FOLDER + folder.removeprefix("/usr"),
        )
        paths += [f"{place}/{link.name}" for place in folders]
    for path in paths:
        with suppress(OSError, BadBinary):
            debug = Binary.adopt(root.open(path), path)
            fits = debug.build_id == build_id if build_id else link and _crc(debug) == link.crc
            if fits and debug is not binary:
                yield debug


def _embedded(binary: Binary) -> Binary | None:
    if (section := binary.section(".gnu_debugdata")) is None:
        return None
    packed = binary.headers.file.read(section.offset, section.size)
    with suppress(OSError, BadBinary, lzma.LZMAError):
        data = lzma.LZMADecompressor(memlimit=2 * MAX_READ_BYTES).decompress(packed, MAX_READ_BYTES)
        return Binary.adopt(memory_file(data), binary.path)
    return None


def _crc(binary: Binary) -> int | None:
    file, crc = binary.headers.file, 0
    if file.size > _MAX_CHECKSUMMED_BYTES:
        return None
    for chunk in file.chunks(0, file.size, 1 << 20):
        crc = zlib.crc32(chunk, crc)
    return crc
