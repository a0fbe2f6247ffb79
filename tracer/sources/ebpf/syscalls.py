"""Calls bpf(2) and perf_event_open(2). The engines only load the probes, and all use this for the rest."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import struct
import time
from typing import Any

from ...binary.cpu import CPU

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long

# enum bpf_cmd
_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD, _TEST_RUN = 0, 1, 2, 3, 4, 5, 10
_RAW_TRACEPOINT_OPEN, _LINK_CREATE, _ITER_CREATE = 17, 28, 33
# enum bpf_attach_type
TRACE_ITER, PERF_EVENT, UPROBE_MULTI = 28, 41, 48
# enum bpf_prog_type
KPROBE_PROGRAM, PERF_EVENT_PROGRAM, RAW_TRACEPOINT_PROGRAM, TRACING_PROGRAM = 2, 7, 17, 26

_LOAD_RETRIES = 4
_LOG_BYTES = 16 << 20
_PERF_FLAG_FD_CLOEXEC = 8
_PERF_ATTR_BYTES = 112
_PERF_SAMPLE_TIME = 4


def _call(name: str, *arguments: Any) -> int:
    result: int = _LIBC.syscall(ctypes.c_long(CPU.syscalls[name]), *arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _bpf(command: int, layout: str, *fields: int | bytes) -> int:
    attributes = ctypes.create_string_buffer(struct.pack(f"={layout}", *fields), 128)
    return _call("bpf", ctypes.c_long(command), attributes, ctypes.c_long(len(attributes)))


class Map:
    """A BPF map whose values are a ctypes struct. A key is a u32, or a struct."""

    def __init__(self, fd: int, value: Any) -> None:
        self.fd = fd
        self.value = value

    def _command(self, command: int, key: Any, value: Any = None) -> bool:
        key = ctypes.c_uint32(key) if isinstance(key, int) else key
        address = 0 if value is None else ctypes.addressof(value)
        try:
            _bpf(command, "I4xQQ", self.fd, ctypes.addressof(key), address)
        except FileNotFoundError:
            return False
        return True

    def get(self, key: Any) -> Any:
        value = self.value()
        return value if self._command(_LOOKUP, key, value) else None

    def put(self, key: Any, value: Any) -> None:
        self._command(_UPDATE, key, value)

    def delete(self, key: Any) -> None:
        self._command(_DELETE, key)

    def numbers(self) -> set[int]:
        """Returns the keys, which must be u32s. The kernel starts over after a missing key, such as 0."""
        found, key = set(), ctypes.c_uint32(0)
        while self._command(_NEXT_KEY, key.value, key):
            found.add(key.value)
        return found


class VerifierError(OSError):
    """The kernel refused a program."""

    log: list[str]


def create_map(name: str, kind: int, key_bytes: int, value_bytes: int, entries: int) -> int:
    return _bpf(_MAP_CREATE, "IIII12x15s", kind, key_bytes, value_bytes, entries, name.encode())


def load_program(name: str, kind: int, code: bytes, attach_type: int = 0, attach_to: int = 0) -> int:
    """Loads a program. `attach_to` is the type id of the kernel function that it is for, if any."""
    try:
        return _load_program(name, kind, code, attach_type, attach_to)
    except OSError as error:
        refusal, log = VerifierError(*error.args), ctypes.create_string_buffer(_LOG_BYTES)
        with contextlib.suppress(OSError):  # Keeping a log is slow, so only this second try does.
            return _load_program(name, kind, code, attach_type, attach_to, log)
        refusal.log = log.value.decode(errors="replace").splitlines()
        raise refusal from None


def _load_program(
    name: str, kind: int, code: bytes, attach_type: int, attach_to: int = 0, log: Any = None
) -> int:
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Dual MIT/GPL")
    program = kind, len(code) // 8, ctypes.addressof(instructions), ctypes.addressof(licence)
    logging = (1, len(log), ctypes.addressof(log)) if log else (0, 0, 0)
    fields = *program, *logging, name.encode(), attach_type, attach_to
    load = functools.partial(_bpf, _PROG_LOAD, "IIQQIIQ8x15s5xI36xI", *fields)
    for _ in range(_LOAD_RETRIES):
        with contextlib.suppress(BlockingIOError):  # The verifier gives up when a signal comes.
            return load()
    return load()


def load_empty_program(kind: int, attach_type: int = 0, helper: int | None = None) -> int:
    """Loads a program that only calls `helper` with its context, to find out what the kernel supports."""
    code = b"" if helper is None else struct.pack("=BBhi", 0x85, 0, 0, helper)
    code += struct.pack("=BBhi", 0xB7, 0, 0, 0) + struct.pack("=BBhi", 0x95, 0, 0, 0)
    return _load_program("", kind, code, attach_type)


def run_once(program: int) -> None:
    _bpf(_TEST_RUN, "I", program)


def attach_tracepoint(program: int, name: str) -> int:
    text = ctypes.create_string_buffer(name.encode())
    return _bpf(_RAW_TRACEPOINT_OPEN, "QI", ctypes.addressof(text), program)


def attach_uprobes(program: int, path: str, pid: int, offsets: list[int], cookies: list[int]) -> int:
    """Sets uprobes in one process, and returns their one uprobe_multi link."""
    text = ctypes.create_string_buffer(os.fsencode(path))
    array = ctypes.c_uint64 * len(offsets)
    offset_array, cookie_array = array(*offsets), array(*cookies)
    addresses = ctypes.addressof(text), ctypes.addressof(offset_array), 0, ctypes.addressof(cookie_array)
    return _bpf(_LINK_CREATE, "I4xI4xQQQQI4xi", program, UPROBE_MULTI, *addresses, len(offsets), pid)


def has_uprobe_multi() -> bool:
    """Returns whether the kernel has uprobe_multi links whose filter takes in all of a process's threads.

    Up to Linux 6.9 it took in only the first. The fix (46ba0e49b642) came with one that makes a negative
    pid EINVAL (04d939a2ab22), where a path that is no regular file is otherwise EBADF.
    """
    try:
        program = load_empty_program(KPROBE_PROGRAM, UPROBE_MULTI)
    except OSError:
        return False
    errors = []
    for pid in (0, -1):  # "/" can't be probed, so neither attaches
        try:
            os.close(attach_uprobes(program, "/", pid, [0], [0]))
        except OSError as error:
            errors.append(error.errno)
    os.close(program)
    return errors == [errno.EBADF, errno.EINVAL]


def open_perf_event(
    kind: int, pid: int, cpu: int, *, period: int = 0, flags: int = 0, path: str = "", offset: int = 0
) -> int:
    """Opens a perf event. `flags` are the bits of perf_event_attr. Each record has its time, and wakes us."""
    text = ctypes.create_string_buffer(os.fsencode(path))
    address = ctypes.addressof(text) if path else 0
    head = kind, _PERF_ATTR_BYTES, 0, period, _PERF_SAMPLE_TIME * bool(flags)
    fields = struct.pack(
        "=IIQQQ8xQI4xQQ20xi", *head, flags, bool(flags), address, offset, time.CLOCK_MONOTONIC
    )
    attributes = ctypes.create_string_buffer(fields, _PERF_ATTR_BYTES)
    numbers = map(ctypes.c_long, (pid, cpu, -1, _PERF_FLAG_FD_CLOEXEC))
    return _call("perf_event_open", attributes, *numbers)


def attach_to_perf_event(program: int, event: int, cookie: int = 0) -> int:
    return _bpf(_LINK_CREATE, "III4xQ", program, event, PERF_EVENT, cookie)


def read_iterator(program: int) -> bytes:
    link = _bpf(_LINK_CREATE, "I4xI", program, TRACE_ITER)
    try:
        with os.fdopen(_bpf(_ITER_CREATE, "I", link), "rb") as output:
            return output.read()
    finally:
        os.close(link)
