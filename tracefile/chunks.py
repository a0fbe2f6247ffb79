"""The framing of a trace: a preamble, then numbered and checksummed chunks of compressed parts.

A chunk's first part is a JSON object. docs/format.md gives the bytes and the limits.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from ..base.compression import zstd
from ..base.output import writing

MAGIC = b"\x89gilscope\r\n\x1a"
VERSION = 2
PREAMBLE = struct.Struct("<12sI")
MARK = b"\xf7GS\xc1"
HEAD = struct.Struct("<4s4s8sIQIII")  # mark, type, trace, number, events, losses, size, payload's CRC
HEAD_SIZE = HEAD.size + 4  # and the head's own CRC
PART = struct.Struct("<II")  # stored size, inflated size

HEADER, RECORDS, SITES, EVENTS, ORDERS = b"HEAD", b"RECS", b"SITE", b"EVTS", b"ORDR"

MAX_PAYLOAD_BYTES = 16 << 20
MAX_PART_BYTES = 8 << 20
MAX_PARTS = 256
MAX_CHUNKS = 1 << 22
MAX_DAMAGED_PLACES = 256

# Byte planes are close to noise, where short matches cost more than Huffman codes do.
_PLANE_COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 12,
    zstd.CompressionParameter.window_log: 18,
}


class Malformed(Exception):
    """A chunk or a record says something that no writer would."""


class TooLarge(Exception):
    """The content doesn't fit one chunk, or the file is beyond a limit."""


class Payload(NamedTuple):
    """A chunk's content, which is the same in whichever file and at whichever place it is put."""

    type: bytes
    data: bytes
    events: int = 0
    losses: int = 0  # Gap records with `lost`


class Chunk(NamedTuple):
    """A sound chunk in a file. `events` and `losses` count those of all the chunks before it."""

    type: bytes
    trace: bytes
    number: int
    events: int
    losses: int
    size: int
    crc: int
    offset: int  # of the payload
    inflated: int = 0


def pack(summary: dict[str, Any], planes: Iterable[bytes] = ()) -> bytes:
    """Returns a payload's bytes: the summary as JSON, and then the planes, each compressed alone."""
    text = json.dumps(summary, separators=(",", ":")).encode()
    if len(text) > MAX_PART_BYTES:
        raise TooLarge
    compressor = zstd.ZstdCompressor(options=_PLANE_COMPRESSION)
    parts = [(zstd.compress(text, 3), len(text))]
    parts += [(compressor.compress(plane, compressor.FLUSH_FRAME), len(plane)) for plane in planes]
    return b"".join(PART.pack(len(stored), size) + stored for stored, size in parts)


class Parts:
    """Inflates a payload's parts one by one, never to more than they declare."""

    def __init__(self, data: bytes) -> None:
        self._parts = _split(data)

    def summary(self) -> dict[str, Any]:
        """Returns the first part, which is a JSON object."""
        try:
            summary = json.loads(self.take().decode())
        except (ValueError, RecursionError):
            raise Malformed("bad JSON") from None
        if not isinstance(summary, dict):
            raise Malformed("no JSON object")
        return summary

    def take(self, expected: int | None = None) -> bytes:
        """Returns the next part, which must have `expected` bytes if that is given."""
        stored, size = next(self._parts, (None, 0))
        if stored is None or size > MAX_PART_BYTES or expected not in (None, size):
            raise Malformed("a part is missing or has the wrong size")
        try:
            # libzstd allocates no more than the frame declares, and refuses a frame that has more or less.
            if zstd.get_frame_info(stored).decompressed_size == size:
                decompressor = zstd.ZstdDecompressor()
                data = decompressor.decompress(stored, size + 1)
                if decompressor.eof:
                    return data
        except zstd.ZstdError:
            pass
        raise Malformed("a part doesn't inflate")


def _split(data: bytes) -> Iterator[tuple[memoryview, int]]:
    left = memoryview(data)
    for _ in range(MAX_PARTS):
        if len(left) < PART.size:
            return
        stored, size = PART.unpack_from(left)
        yield left[PART.size : PART.size + stored], size
        left = left[PART.size + stored :]


class Appender:
    """Starts a file, and appends chunks to it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._trace = os.urandom(8)
        self._number = self._events = self._losses = 0
        self._write(PREAMBLE.pack(MAGIC, VERSION))

    def append(self, payload: Payload) -> None:
        counts = self._number, self._events, self._losses
        head = HEAD.pack(
            MARK, payload.type, self._trace, *counts, len(payload.data), zlib.crc32(payload.data)
        )
        self._write(head + zlib.crc32(head).to_bytes(4, "little") + payload.data)
        self._number += 1
        self._events += payload.events
        self._losses += payload.losses

    def _write(self, data: bytes) -> None:
        with writing(getattr(self.file, "name", "the trace")):
            self.file.write(data)
            self.file.flush()


def load(fd: int, chunk: Chunk) -> bytes:
    """Returns a chunk's payload, once its checksum is verified."""
    data = os.pread(fd, chunk.size, chunk.offset)
    if len(data) != chunk.size or zlib.crc32(data) != chunk.crc:
        raise Malformed("wrong checksum")
    return data


def scan(fd: int, size: int) -> tuple[list[Chunk], list[range]]:
    """Returns the sound chunks in the file's order, and the stretches of bytes that are in none."""
    chunks: list[Chunk] = []
    damage: list[range] = []
    sound = offset = PREAMBLE.size
    misses = 0
    while offset < size and misses < MAX_DAMAGED_PLACES:
        try:
            chunk = _chunk_at(fd, offset)
        except Malformed:
            misses += 1
            offset = _next_mark(fd, offset + 1, size)
            continue
        if offset > sound:
            damage.append(range(sound, offset))
        chunks.append(chunk)
        if len(chunks) > MAX_CHUNKS:
            raise TooLarge(f"more than {MAX_CHUNKS:,} chunks")
        sound = offset = chunk.offset + chunk.size
    if sound < size:
        damage.append(range(sound, size))
    return chunks, damage


def _chunk_at(fd: int, offset: int) -> Chunk:
    head = os.pread(fd, HEAD_SIZE, offset)
    if len(head) < HEAD_SIZE or zlib.crc32(head[:-4]) != int.from_bytes(head[-4:], "little"):
        raise Malformed("wrong checksum")
    mark, *fields = HEAD.unpack_from(head)
    chunk = Chunk._make([*fields, offset + HEAD_SIZE, 0])
    if mark != MARK or chunk.size > MAX_PAYLOAD_BYTES:
        raise Malformed("no chunk")
    sizes = [size for _, size in _split(load(fd, chunk))]
    # Events are streamed, so only their summary counts as kept in memory.
    kept = {HEADER: 1, RECORDS: 1, SITES: 1, EVENTS: 1, ORDERS: MAX_PARTS}.get(chunk.type, 0)
    return chunk._replace(inflated=sum(sizes[:kept]))


def _next_mark(fd: int, offset: int, size: int) -> int:
    step = 1 << 18
    for start in range(offset, size, step):
        found = os.pread(fd, step + len(MARK) - 1, start).find(MARK)
        if found >= 0:
            return start + found
    return size
