"""Lays arbitrary bytes out in this process's memory, and runs every reader of CPython's memory on them."""

import ctypes
import functools
import os
import struct
from contextlib import suppress
from dataclasses import replace

from gilscope.tracer.cpython import locks
from gilscope.tracer.cpython.code_tables import handler_depth, line_of
from gilscope.tracer.cpython.frames import Code, PythonFrame
from gilscope.tracer.cpython.objects import MAX_STRING_CHARS
from gilscope.tracer.cpython.runtime import MAX_FRAMES, Runtime
from gilscope.tracer.cpython.versions import layout_for
from gilscope.tracer.process.live import LiveMemory
from gilscope.tracer.process.memory import Unreadable
from gilscope.tracer.snapshot.lock_blocks import LockBlocks

from tests.snapshot.stuck import target_of

BUILDS = [(minor, False) for minor in range(8, 16)] + [(13, True), (14, True), (15, True)]
TYPES = [b"str", b"bytes", b"int", b"dict", b"code", b"_thread.lock", b"_thread.RLock", b"_io.BufferedWriter"]
TYPES += [b"builtin_function_or_method", b"method_descriptor"]
WORDS = 2048
READ_LIMIT_BYTES = 1 << 17


@functools.cache
def _own():
    with target_of(os.getpid()) as target:
        names = [ctypes.create_string_buffer(name) for name in TYPES]
        # Every word of such a type points to its name, so it serves for any layout.
        types = [(ctypes.c_uint64 * 8)(*[ctypes.addressof(name)] * 8) for name in names]
        return target.interpreter, LiveMemory(os.getpid()), types, names


def exercise(data):
    """Raises if a reader lets an exception out or passes a bound.

    Each pair of bytes becomes a word: a pointer into the arena, a type, or a small or a huge number. Bytes
    as they come would hardly ever make a pointer that can be followed.
    """
    own, memory, types, _ = _own()
    data = data.ljust(4, b"\0")
    minor, free_threaded = BUILDS[data[0] % len(BUILDS)]
    layout = layout_for((3, minor, 1), free_threaded)
    arena = ctypes.create_string_buffer(8 * WORDS)
    base = ctypes.addressof(arena)

    def word(tag, n):
        pointer = base + 8 * n
        return [pointer, pointer, pointer, ctypes.addressof(types[n % len(types)]), n, n << 8, 2**64 - 1 - n][
            tag % 7
        ]

    pattern = [word(tag, n) for tag, n in zip(data[1::2], data[2::2], strict=False)]
    struct.pack_into(f"<{WORDS}Q", arena, 0, *(pattern * WORDS)[:WORDS])
    interpreter = replace(
        own, version=(3, minor, 1), free_threaded=free_threaded, layout=layout, runtime=base
    )

    runtime = Runtime(memory, interpreter, READ_LIMIT_BYTES)
    runtime.thread_states(), runtime.gils(), list(runtime.thread_objects())
    code = Code("wait", "threading.py", 1, data)
    for address in range(base, base + 32, 8):
        runtime = Runtime(memory, interpreter, READ_LIMIT_BYTES)
        objects = runtime.objects
        frames, _ = runtime.frames(address)
        assert len(frames) <= MAX_FRAMES
        frame = PythonFrame(code, data[1], address, False)
        blocks = LockBlocks(runtime, None)  # "threading.py" is no full path, so no source is read
        blocks.entered([frame, *frames]), blocks.enters_with(frame)
        locks.find_lock(runtime, address, frame, arena.raw[:64])
        runtime.thread_name(address)
        locks.parked_on(runtime, address)
        list(runtime.section_mutexes(address))
        for read in (objects.data, objects.unsigned, objects.items, objects.attributes):
            with suppress(Unreadable):
                read(address)
        with suppress(Unreadable):
            text = objects.string(address)
            assert len(text) <= MAX_STRING_CHARS
            text.encode()  # no lone surrogates
    for instruction in (-1, data[1], 2**63):
        line = line_of(code, instruction, minor)
        assert line is None or 0 < line < 2**31
        assert handler_depth(data, instruction) >= 0
