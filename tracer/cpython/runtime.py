"""Reads a CPython's interpreters, GILs, thread states and frames from memory. No method raises."""

from __future__ import annotations

import mmap
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import TypeVar

from ..process.glibc import COND_BYTES, MUTEX_BYTES
from ..process.memory import Memory, Unreadable
from .frames import Code, PythonFrame
from .interpreter import Interpreter
from .layout import ABSENT
from .objects import LimitedMemory, Objects, int32, word

MAX_FRAMES = 1024
_READ_LIMIT_BYTES = 128 << 20  # from 100,000 scattered frames to a million that lie together
_READ_LIMIT_BYTES_PER_THREAD = 128 << 10
_MAX_INTERPRETERS = 1024
_MAX_THREADS = 1 << 15
_MAX_SECTIONS = 64
_OWNED_BY_C = 3  # FRAME_OWNED_BY_CSTACK, and from 3.14 FRAME_OWNED_BY_INTERPRETER
_TAG_BITS = 3  # of a _PyStackRef, and of a link between critical sections
_INACTIVE, _TWO_MUTEXES = 1, 2
_ATTACHED = 1  # _Py_THREAD_ATTACHED
SUSPENDED = 2, 4  # _Py_THREAD_SUSPENDED, and from 3.15 _Py_THREAD_SUSPENDED_WAITING
_TRIES = 6
_READ_BELOW_BYTES = 1024  # so much is read along with a frame
_word, _int32 = struct.Struct("<Q").unpack_from, struct.Struct("<i").unpack_from
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Gil:
    address: int
    futexes: range  # its two conditions and two mutexes
    holder: int | None  # a native id
    switch_number: int
    interval: int  # in nanoseconds


def read_limit_for(threads: int) -> int:
    """Returns how many bytes a Runtime may read from a process with so many threads."""
    return _READ_LIMIT_BYTES + threads * _READ_LIMIT_BYTES_PER_THREAD


class Runtime:
    """Reads one process's _PyRuntime, for one snapshot only: it remembers what it has read."""

    def __init__(
        self,
        memory: Memory,
        interpreter: Interpreter,
        read_limit: int = _READ_LIMIT_BYTES,
        *,
        main_thread: int | None = None,
    ) -> None:
        """`main_thread` is the native id of the process's first thread."""
        self._main_thread = main_thread
        self.memory = LimitedMemory(memory, read_limit)
        self.interpreter = interpreter
        self.layout = layout = interpreter.layout
        self.objects = Objects(self.memory, layout)
        self._last_thread: tuple[int, list[tuple[int, int]]] = (0, [])
        self.stack_depths: dict[tuple[Code | None, int], int] = {}  # in use, by code and instruction
        head = interpreter.runtime + layout.runtime_interpreters
        self.interpreters = list(self._chain(head, layout.interp_next, _MAX_INTERPRETERS))

    def pointer(self, address: int) -> int:
        """Returns the word at an address, or 0 if it can't be read."""
        return int.from_bytes(self.memory.read_upto(address, 8), "little")

    def _chain(self, head: int, link: int, limit: int) -> Iterator[int]:
        seen: set[int] = set()
        while (node := self.pointer(head)) and node not in seen and len(seen) < limit:
            seen.add(node)
            yield node
            head = node + link

    @property
    def finalizing(self) -> bool:
        return bool(self.pointer(self.interpreter.runtime + self.layout.runtime_finalizing))

    def native_id(self, pthread: int) -> int | None:
        """Returns the native id of a pthread_t, or None once the thread has ended and that is cleared."""
        raw = self.memory.read_upto(pthread + self.interpreter.libc.tid_offset, 4) if pthread else b""
        return tid if (tid := int32(raw, 0)) > 0 else None

    def _thread_of(self, state: int) -> int | None:
        layout = self.layout
        may_be_borrowed = layout.cframe_frame != ABSENT and len(self.interpreters) > 1
        if may_be_borrowed and self.interpreters[-1] != self.pointer(state + layout.tstate_interp):
            # To 3.12, any thread that runs a subinterpreter borrows the state that its creator made. The
            # cframe lies on the borrower's stack, which ends at its struct pthread. The main thread's
            # stack lies above them all.
            cframe = self.pointer(state + layout.tstate_frame)
            if self.pointer(cframe + layout.cframe_frame):
                above = bisect_right(self._pthreads, cframe)
                if above < len(self._pthreads):
                    return self.native_id(self._pthreads[above])
                return self._main_thread
        return self.native_id(self.pointer(state + layout.tstate_thread_id))

    @cached_property
    def _states(self) -> list[int]:
        return _read_until_steady(self.walk_states)

    def walk_states(self) -> list[int]:
        """Reads the addresses of the thread states anew."""
        layout = self.layout
        lists = (
            self._chain(at + layout.interp_threads, layout.tstate_next, _MAX_THREADS)
            for at in self.interpreters
        )
        return list(islice(chain.from_iterable(lists), _MAX_THREADS))

    @cached_property
    def _pthreads(self) -> list[int]:
        return sorted(self.pointer(state + self.layout.tstate_thread_id) for state in self._states)

    def thread_states(self) -> dict[int, list[int]]:
        """Returns the thread states by native id. A thread has one per interpreter, the newest first."""
        found: dict[int, list[int]] = {}
        for state in self._states:
            if (thread := self._thread_of(state)) is not None:
                found.setdefault(thread, []).append(state)
        return found

    def gils(self) -> list[Gil]:
        """Returns the GILs that are in use, the main interpreter's first."""
        layout = self.layout
        if layout.runtime_gil != ABSENT:
            addresses = [self.interpreter.runtime + layout.runtime_gil]
        else:
            addresses = [self.pointer(at + layout.interp_gil_pointer) for at in reversed(self.interpreters)]
        found = []
        for address in dict.fromkeys(addresses):
            raw = self.memory.read_upto(address, layout.gil_cond)
            # A free-threaded build's starts with `enabled`. Then: interval, last_holder, locked, and
            # switch_number.
            if len(raw) < layout.gil_cond or (self.interpreter.free_threaded and not int32(raw, 0)):
                continue
            raw, cond = raw[-32:], address + layout.gil_cond
            holder = self._thread_of(word(raw, 8)) if int32(raw, 16) == 1 else None
            futexes = range(cond, cond + 2 * (COND_BYTES + MUTEX_BYTES))
            found.append(Gil(address, futexes, holder, word(raw, 24) % 2**63, word(raw, 0) % 2**40 * 1000))
        return found

    def thread_objects(self) -> Iterator[tuple[int, int]]:
        """Yields each native id with its threading.Thread's address. The main interpreter's come last."""
        return ((native, thread) for native, thread in self._active_threads() if native is not None)

    def _active_threads(self) -> Iterator[tuple[int | None, int]]:
        objects, layout = self.objects, self.layout
        for interpreter in self.interpreters:
            with suppress(Unreadable):
                modules = objects.items(self.pointer(interpreter + layout.interp_modules))
                namespace = self.pointer(objects.look_up(modules, "threading") + layout.module_dict)
                active = objects.look_up(objects.items(namespace), "_active")
                for ident, thread in _read_until_steady(partial(objects.items, active)):
                    with suppress(Unreadable):
                        yield self.native_id(objects.unsigned(ident)), thread

    def ended_thread_names(self) -> list[str]:
        """Returns the names of the threads that `threading` still lists, though they have ended."""
        names = (self.thread_name(thread) for native, thread in self._active_threads() if native is None)
        return sorted(filter(None, names))

    def thread_name(self, thread: int) -> str | None:
        """Returns the name of the threading.Thread at this address."""
        try:
            return self.objects.string(self._thread_attribute(thread, "_name"))
        except Unreadable:
            return None

    def is_daemon(self, thread: int) -> bool:
        """Whether the threading.Thread at this address is a daemon."""
        with suppress(Unreadable):
            flag = self._thread_attribute(thread, "_daemonic")
            # It is whatever the program gave: mostly a bool, which is an int, but perhaps None.
            return self.objects.unsigned(flag) != 0
        return False

    def _thread_attribute(self, thread: int, name: str) -> int:
        if self._last_thread[0] != thread:  # its name and its flag are asked for in a row
            self._last_thread = thread, self.objects.attributes(thread)
        return self.objects.look_up(self._last_thread[1], name)

    def is_attached(self, state: int) -> bool:
        """Whether a thread state of a free-threaded build is attached, so that a pause must wait for it."""
        return self._attachment(state) == _ATTACHED

    def is_suspended(self, state: int) -> bool:
        """Whether a stop-the-world pause keeps a thread state from attaching."""
        return self._attachment(state) in SUSPENDED

    def _attachment(self, state: int) -> int | None:
        offset = self.layout.tstate_state
        return None if offset == ABSENT else int32(self.memory.read_upto(state + offset, 4), 0)

    def code_of(self, frame: PythonFrame) -> int:
        """Returns the address of a frame's code object. From 3.14, the pointer's low two bits are flags."""
        return self.pointer(frame.address + self.layout.frame_code) & ~3

    def frames(self, state: int) -> tuple[list[PythonFrame], bool]:
        """Returns a thread state's frames, innermost first, and whether outer ones are missing."""
        layout = self.layout
        address = self.pointer(state + layout.tstate_frame)
        if layout.cframe_frame != ABSENT:
            address = self.pointer(address + layout.cframe_frame)
        found: dict[int, PythonFrame] = {}
        size, start, block = self._frame_size, 0, b""
        with suppress(Unreadable):
            while address and address not in found and len(found) < MAX_FRAMES:
                if not start <= address <= start + len(block) - size:
                    # Callers' frames mostly lie just below. No other page is touched for them.
                    start = max(address - _READ_BELOW_BYTES, address & -mmap.PAGESIZE)
                    block = self.memory.read(start, address + size - start)
                at = address - start
                found[address] = self.parse_frame(address, block, at)
                (address,) = _word(block, at + layout.frame_previous)
        return list(found.values()), bool(address)

    @cached_property
    def _frame_size(self) -> int:
        """How many bytes of a frame `parse_frame` reads, even if a damaged binary gave the offsets."""
        layout = self.layout
        words = layout.frame_previous, layout.frame_code, layout.frame_instruction
        return max(max(words) + 8, layout.frame_tlbc + 4, layout.frame_owner + 1, layout.frame_is_entry + 1)

    def parse_frame(self, address: int, block: bytes, at: int) -> PythonFrame:
        """Parses the frame that lies at `address`, and at offset `at` in the block."""
        layout = self.layout
        if layout.frame_owner != ABSENT and block[at + layout.frame_owner] >= _OWNED_BY_C:
            return PythonFrame(None, 0, address, entry=True)
        code = _word(block, at + layout.frame_code)[0] & ~_TAG_BITS
        if layout.code_bytecode == ABSENT:
            (instruction,) = _int32(block, at + layout.frame_instruction)
            return PythonFrame(self.objects.code(code), instruction, address, True)
        bytecode = code + layout.code_bytecode
        if layout.frame_tlbc != ABSENT and (copy := _int32(block, at + layout.frame_tlbc)[0]):
            # The thread runs a copy of its own. co_tlbc is a length, and then the copies' addresses.
            bytecode = self.pointer(self.pointer(code + layout.code_tlbc) + 8 + 8 * copy)
        entry = layout.frame_is_entry != ABSENT and bool(block[at + layout.frame_is_entry])
        instruction = _word(block, at + layout.frame_instruction)[0] - bytecode
        return PythonFrame(self.objects.code(code), instruction, address, entry)

    def section_mutexes(self, state: int) -> Iterator[int]:
        """Yields the PyMutexes of the critical sections that a thread is in and has not suspended."""
        link = 0 if self.layout.tstate_section == ABSENT else self.pointer(state + self.layout.tstate_section)
        for _ in range(_MAX_SECTIONS):
            if not link or link & _INACTIVE:
                return
            section = link & ~_TAG_BITS  # the previous link, a mutex, and perhaps a second
            yield self.pointer(section + 8)
            if link & _TWO_MUTEXES:
                yield self.pointer(section + 16)
            link = self.pointer(section)


def _read_until_steady(read: Callable[[], list[_T]]) -> list[_T]:
    """Reads until two readings agree. A thread that starts or ends frees what the reader is in."""
    last: list[_T] = []
    for _ in range(_TRIES):
        with suppress(Unreadable):
            before, last = last, read()
            if last and last == before:
                break
    return last
