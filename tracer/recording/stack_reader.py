"""Puts together the stacks that a source sends in pieces, and gives them names as time allows."""

from __future__ import annotations

import ctypes
import struct
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ...base.compression import zstd
from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ...tracefile.recording import Sink
from ...tracefile.records import Gap
from ..binary.cpu import CPU
from ..cpython.frames import Code, PythonFrame
from ..snapshot.recorded_waits import RecordedCall, describe_wait
from ..sources import abi
from ..sources.source import Source
from ..stacks.capture import Capture
from ..stacks.merge import name_unwound, native_frames
from .notes import NoteReader
from .tree import Tree

_Capture, _Code = abi.struct("capture"), abi.struct("code")
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the width of a character
_BLOB = struct.Struct("=IIQq")
_FRAME = struct.Struct("=QQiI")
_FILE_TYPE_SHIFT = 12  # in st_mode
_FRAMES_AT = _Capture.frames.offset
_PAGE, _CODE, _TABLE = (abi.CONSTANTS[f"WHAT_{name}"] for name in ("PAGE", "CODE", "TABLE"))
# By queue. With more bytes than that in all the queues, a stack is dropped, and is sent again when it recurs.
_MAX_QUEUED_BYTES = 48 << 20, 36 << 20, 24 << 20
# With so many waiting, only the inner part of a plain acquire's stack is kept: naming costs by the frame.
_FLOOD_STACKS, _SHORT_STACK_BYTES, _SHORT_FRAMES = 200, 6 << 10, 24
_IMPORT_FRAMES = 12  # so many of the innermost frames are searched for importlib's
# Twice what the kernel remembers having sent, so that it sends again what we have dropped.
_MAX_CODES = 1 << 18
_CODE_WAIT_NS = 50_000_000  # for a code object that lies behind another thread's unfinished record
_URGENT_BACKLOG_BYTES = 2 << 20
_SLICE_NS = 50_000_000
# For the stacks that are left at the end: so much CPU time, but at least so many stacks. Thus a busy host
# loses no more of them than an idle one, and a slow host names those of a small program.
_WHEN_HURRIED, _WHEN_UNHURRIED = (500_000_000, 100), (10_000_000_000, 3000)
_NO_TIME = "there was no time to name some stacks when the recording ended, so their events have none"


def _head(record: bytes) -> Any:
    """Returns the `struct capture` of a record that was queued without its unused frames."""
    return _Capture.from_buffer_copy(record.ljust(ctypes.sizeof(_Capture), b"\0"))


def _python_text(raw: Any) -> str | None:
    """Returns the string in a `struct text`, or None if the probes could not read one."""
    if raw.width not in _ENCODINGS:
        return None
    return bytes(raw.data)[: raw.size].decode(_ENCODINGS[raw.width], errors="replace")


def _utf8_text(raw: Any) -> str:
    return bytes(raw.data)[: raw.size].decode(errors="replace")


def _call(head: Any) -> RecordedCall:
    """Returns the system call in a WAIT's `struct capture`."""
    name = CPU.syscall_name(head.call) if head.call >= 0 else ""
    return RecordedCall(
        name="" if name == "futex" and head.flags & Flag.NO_FUTEX else name,
        arguments=tuple(head.arguments),
        file_types=frozenset(bit << _FILE_TYPE_SHIFT for bit in range(16) if head.files >> bit & 1),
        listens=bool(head.files & abi.CONSTANTS["FILE_LISTENS"]),
        is_main=bool(head.is_main),
        holds_gil=bool(head.flags & Flag.HOLDS_GIL),
    )


class StackReader:
    """Reads the ring of stacks. One thread calls `drain`, and another all the rest."""

    def __init__(self, source: Source, tree: Tree, notes: NoteReader, sink: Sink) -> None:
        self.idle_sites: set[int] = set()  # of waits that only their stack shows to be idle
        self._source, self._tree, self._notes, self._sink = source, tree, notes, sink
        self._ring = source.ring("captures")
        self._pages: dict[tuple[int, int], list[bytes]] = {}
        self._tables: dict[int, bytes] = {}
        self._codes: OrderedDict[int, Code] = OrderedDict()
        self._keys: dict[int, set[int]] = {}  # by image: its entries in `_codes` and `idle_sites`
        # Records with their compressed stacks, in the order of naming: the rare, the routine, and imports'.
        self._queues = tuple(deque[tuple[bytes, bytes]]() for _ in _MAX_QUEUED_BYTES)
        self._queued = self._dequeued = 0  # bytes, each counted by one thread
        self._named = 0
        self._put_off = 0  # stacks that wait for a code object, or behind one that does
        self._last_queued = 0  # the time. All notes that the stacks so far need were there by then.
        self._compress = partial(zstd.ZstdCompressor(-1).compress, mode=zstd.ZstdCompressor.FLUSH_FRAME)

    @property
    def queued(self) -> int:
        """How many stacks wait to be named."""
        return sum(map(len, self._queues))

    @property
    def backlog(self) -> int:
        """The same, or else how many bytes are still in the ring."""
        return self.queued or self._ring.backlog()

    @property
    def busy(self) -> bool:
        """Whether `name_until` has something to do now."""
        return self.queued > self._put_off

    @property
    def has_more_coming(self) -> bool:
        return bool(self._ring.backlog())

    def oldest(self, now: int) -> int:
        """Returns the time of the oldest stack that waits to be named, or `now` if none does."""
        return min([now, *(_head(queue[0][0]).time for queue in self._queues if queue)])

    def forget_ended(self) -> None:
        """Drops the code objects and sites of the processes that the tree has forgotten. Each has its own."""
        for image in self._keys.keys() - self._tree.images.keys():
            for key in self._keys.pop(image):
                self._codes.pop(key, None)
                self.idle_sites.discard(key)

    def drain(self) -> None:
        """Empties the ring into a queue of stacks to name."""
        if not self._ring.backlog():
            return
        for raw in self._ring.drain():
            what, size, key, when = _BLOB.unpack_from(raw)
            if what == _PAGE:
                self._pages.setdefault((key, when), []).append(bytes(raw[_BLOB.size : _BLOB.size + size]))
            elif what == _TABLE:
                self._tables[key] = bytes(raw[_BLOB.size : _BLOB.size + size])
            elif what == _CODE:
                self._add_code(_Code.from_buffer_copy(raw))
            else:
                self._add_capture(raw)
        while len(self._pages) > 1024:  # their captures didn't fit in the ring
            del self._pages[next(iter(self._pages))]

    def _add_code(self, raw: Any) -> None:
        table = self._tables.pop(raw.key, None)
        name, file = _python_text(raw.name), _python_text(raw.file)
        if table is not None and name is not None:
            self._codes[raw.key] = Code(name, file or "", raw.first_line, table)
            self._codes.move_to_end(raw.key)
        if len(self._codes) > _MAX_CODES:
            self._codes.popitem(last=False)

    def _add_capture(self, raw: memoryview) -> None:
        head = _Capture.from_buffer_copy(raw)
        stack = b"".join(self._pages.pop((head.site, head.time), ()))
        routine = head.site != 0 and head.type in (Type.ACQUIRE, Type.RUNNING) and head.kind != Kind.GIL
        reads_file = head.type == Type.WAIT and bool(head.flags & Flag.NO_FUTEX)
        rank = 2 if (routine or reads_file) and self._is_importing(head) else int(routine)
        queue = self._queues[rank]
        if self._queued - self._dequeued > _MAX_QUEUED_BYTES[rank]:
            self._source.forget_site(head.site)
            return
        if routine and head.type == Type.ACQUIRE and len(queue) > _FLOOD_STACKS:
            stack = stack[:_SHORT_STACK_BYTES]
            head.depth, head.cut = min(head.depth, _SHORT_FRAMES), head.cut or head.depth > _SHORT_FRAMES
        record, stack = bytes(head)[: _FRAMES_AT + head.depth * _FRAME.size], self._compress(stack)
        self._queued += len(record) + len(stack)
        self._last_queued = time.monotonic_ns()
        queue.append((record, stack))

    def _is_importing(self, head: Any) -> bool:
        """Returns whether a stack is from an import, which may make thousands that no finding needs."""
        codes = (self._codes.get(frame.code) for frame in head.frames[: min(head.depth, _IMPORT_FRAMES)])
        return any(code is not None and "importlib._bootstrap" in code.file for code in codes)

    def name_until(self, deadline: int, *, finishing: bool = False) -> None:
        self._put_off = 0
        for queue in self._queues:
            while queue and (now := time.monotonic_ns()) < deadline:
                if self._ring.backlog() > _URGENT_BACKLOG_BYTES and not finishing:
                    return  # the thread that drains it needs the CPU more
                record, stack = queue[0]
                head = _head(record)
                if self._last_queued > self._notes.read_until:
                    self._notes.read()  # for its process, its thread and its libraries
                frames = list(_FRAME.iter_unpack(record[_FRAMES_AT:]))
                if now - head.time < _CODE_WAIT_NS and any(f[0] and f[0] not in self._codes for f in frames):
                    self._put_off += len(queue)
                    break
                queue.popleft()
                self._named += 1
                self._dequeued += len(record) + len(stack)
                self._name(head, frames, stack)

    def finish(self, is_hurried: Callable[[], bool], progress: Callable[[int], None] | None = None) -> None:
        """Names the stacks that are left, as far as time allows. A Gap records those that are dropped."""
        cpu_start, named_before = time.thread_time_ns(), self._named
        self.drain()
        while backlog := self.backlog:
            limit_ns, assured = _WHEN_HURRIED if is_hurried() else _WHEN_UNHURRIED
            if time.thread_time_ns() - cpu_start > limit_ns and self._named - named_before >= assured:
                self._drop_the_rest()
                return
            if progress:
                progress(backlog)
            self.name_until(time.monotonic_ns() + _SLICE_NS, finishing=True)
            self.drain()

    def _drop_the_rest(self) -> None:
        now = time.monotonic_ns()
        self._sink.add(Gap(None, _NO_TIME, self.oldest(now), now))
        for queue in self._queues:
            queue.clear()

    def _name(self, head: Any, frames: list[tuple[int, int, int, int]], stack: bytes) -> None:
        image = self._tree.image(head.image, head.time)
        keys = self._keys.setdefault(image.key, set())
        keys.update(key for key, *_ in frames)
        if len(keys) > _MAX_CODES * 2:  # a process that compiles code without end
            keys &= self._codes.keys() | self.idle_sites
        if frames and (tid := image.by_native_id.get(head.ns_tid)):
            thread = image.threads[tid]
            read = _python_text(head.thread_name)
            # A sample is read by another thread, from a thread state that may have changed hands meanwhile.
            name = (thread.name or read) if head.type == Type.SAMPLE and head.site else (read or thread.name)
            image.update_thread(thread, python=True, name=name)
        if not head.site:
            return
        waits = head.type == Type.WAIT
        on_futex = waits and not head.flags & Flag.NO_FUTEX
        capture = Capture(
            site=head.site,
            time=head.time,
            type=Type(head.type),
            kind=Kind(head.kind),
            registers=CPU.from_pt_regs(bytes(head.registers)) if head.sp else {},
            stack_start=head.sp,
            stack=zstd.decompress(stack),
            frames=[
                PythonFrame(self._codes.get(key), instruction, address, bool(entry))
                for key, address, instruction, entry in frames
            ],
            cut=bool(head.cut),
            futex_op=head.arguments[1] & 0xFFFFFFFF if on_futex else None,
            futex_value=head.arguments[2] & 0xFFFFFFFF if on_futex else 0,
            sections=tuple(filter(None, head.sections)),
            text=_utf8_text(head.text) if head.type == Type.LABEL else _python_text(head.text),
        )
        natives, cut = native_frames(capture, image.space)
        site = name_unwound(capture, natives, cut, image.space, image.interpreter)
        if waits and image.interpreter:
            site = describe_wait(site, capture, natives, _call(head), image.space, image.interpreter)
        if site.primitive == Kind.IDLE:
            self.idle_sites.add(site.id)
            keys.add(site.id)
        self._sink.add(site)
