"""Turns a Capture into a Site: its native and Python frames, named and merged in call order.

Only files are read, so the process may be long dead.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ...tracefile.records import Frame, Owner, Site
from ..binary.demangle import demangle_type
from ..binary.elf import Binary
from ..binary.references import jumps_out
from ..cpython.code_tables import line_of
from ..cpython.frames import Code, PythonFrame
from ..cpython.interpreter import Interpreter
from ..cpython.layout import ABSENT
from ..cpython.lock_names import LockNamer
from ..process.space import AddressSpace
from .capture import Capture
from .primitives import classify, is_in, libc_function
from .symbolize import describe, expand
from .unwind import NativeFrame, unwind, without_wrappers

_SYSTEM = re.compile(
    r"(lib(c|pthread|dl|rt|m|stdc\+\+|gcc_s|c\+\+|c\+\+abi|unwind)|ld-linux[\w-]*|linux-vdso)(-[0-9a-f]+)?\.so.*"
)
_EVAL = "_PyEval_EvalFrameDefault"
# A tail-calling eval loop has a function for each opcode. They are left out, since specializing an opcode
# would otherwise make two places of one.
_OPCODE = "_TAIL_CALL_"
_GIL_PROBE = re.compile(r"pthread_(mutex_unlock|cond_signal)")  # our own probe's frame, which is left out

_in_eval_loop: WeakKeyDictionary[Binary, dict[int, bool]] = WeakKeyDictionary()
_lock_namers: WeakKeyDictionary[Interpreter, LockNamer] = WeakKeyDictionary()


def name_unwound(
    capture: Capture,
    natives: list[NativeFrame],
    cut: bool,
    space: AddressSpace,
    interpreter: Interpreter | None,
) -> Site:
    """Returns the Site of a capture, given what `native_frames` made of it."""
    takes_gil = capture.type is Type.TEARDOWN or (capture.type, capture.kind) == (Type.ACQUIRE, Kind.GIL)
    if takes_gil and natives and _GIL_PROBE.search(describe(natives[0], Owner.SYSTEM, False).function):
        natives = natives[1:]
    waits = capture.type is Type.WAIT
    primitive = classify(capture, natives, interpreter) if waits else Kind.NONE
    is_end = capture.type in (Type.SIGNAL, Type.TEARDOWN)
    return merge(capture, natives, cut, primitive, space, interpreter, with_runtime_lines=is_end)


def native_frames(capture: Capture, space: AddressSpace) -> tuple[list[NativeFrame], bool]:
    """Returns a capture's native frames, and whether outer ones are missing."""
    if not capture.registers:
        return [], False
    frames, cut = unwind(space, capture.registers, capture.stack_start, capture.stack, capture.time)
    return without_wrappers(frames), cut


def merge(
    capture: Capture,
    natives: Sequence[NativeFrame],
    cut: bool,
    primitive: Kind,
    space: AddressSpace,
    interpreter: Interpreter | None,
    *,
    with_runtime_lines: bool,
) -> Site:
    """Returns the Site of an unwound capture, with each run in the place of its eval loop's frame.

    Reading libpython's and libc's source lines takes half a second, and reports fold those frames.
    """
    frames: list[Frame] = []
    section_frames: dict[int, int] = {}
    runs = _runs(capture.frames, interpreter) if interpreter else []
    had_python = bool(runs)
    for native in natives:
        first = len(frames)
        if interpreter and (count := _runs_within(native, runs, interpreter)):
            frames += [frame for _, run in runs[:count] for frame in run]
            del runs[:count]
        elif interpreter and had_python and not runs and not capture.cut and _is_eval(native, interpreter):
            # A greenlet's Python frames end at its own function, but its C stack goes on into what its
            # parent's once was.
            cut = True
            break
        if len(frames) == first:
            named = _native_frames(native, interpreter, with_runtime_lines)
            if not (runs and named[-1].function.startswith(_OPCODE)):
                frames += named
                first = len(frames) - 1
        section_frames |= {section: first for section in capture.sections if _frame_holds(native, section)}
    frames += [frame for _, run in runs for frame in run]

    variable = None
    text = demangle_type(capture.text) if capture.text and capture.type is Type.THROW else capture.text
    if interpreter and (primitive or capture.kind).traits.threading_object:
        variable = lock_namer(interpreter).name(capture.frames, space)
        text = text or lock_namer(interpreter).global_name(capture.frames, space)
    return Site(
        id=capture.site,
        frames=tuple(frames),
        cut=cut or capture.cut,
        primitive=primitive,
        variable=variable,
        text=text,
        sections=tuple(section_frames[section] for section in capture.sections if section in section_frames),
    )


def lock_namer(interpreter: Interpreter) -> LockNamer:
    """Returns the one LockNamer of an interpreter."""
    return _lock_namers.setdefault(interpreter, LockNamer(interpreter.version[1]))


def _runs(frames: Sequence[PythonFrame], interpreter: Interpreter) -> list[tuple[int, list[Frame]]]:
    """Returns the Python frames of each call of the eval loop, with the address of its entry frame."""
    has_entry_frames = interpreter.layout.frame_owner != ABSENT
    runs: list[tuple[int, list[Frame]]] = []
    run: list[Frame] = []
    for frame in frames:
        if not (has_entry_frames and frame.entry):
            run += _python_frames(frame.code, frame.instruction, interpreter.version[1])
        if frame.entry and (run or not has_entry_frames):
            runs.append((frame.address, run))
            run = []
    return [*runs, (0, run)] if run else runs


def _runs_within(native: NativeFrame, runs: list[tuple[int, list[Frame]]], interpreter: Interpreter) -> int:
    """Returns how many of the innermost runs belong at this native frame."""
    if not runs or not is_in(native, interpreter):
        return 0
    if interpreter.layout.frame_owner != ABSENT and runs[0][0]:
        # From 3.12 the entry frame is a local of the eval loop, so its address says exactly where.
        return next((count for count, (at, _) in enumerate(runs, 1) if _frame_holds(native, at)), 0)
    return int(_is_eval(native, interpreter))


def _frame_holds(native: NativeFrame, address: int) -> bool:
    return native.sp <= address < native.cfa


def _is_eval(native: NativeFrame, interpreter: Interpreter) -> bool:
    """Whether a frame is in the eval loop or in a cold fragment of it, which jumps into its middle."""
    if native.function is None or not is_in(native, interpreter):
        return False
    binary, start = interpreter.module.binary, native.function.start
    known = _in_eval_loop.setdefault(binary, {})
    if start not in known:
        loop = binary.function_at(binary.address_of(_EVAL) or 0) or range(0)
        known[start] = start in loop or any(target in loop[1:] for target in jumps_out(binary, start))
    return known[start]


@lru_cache(maxsize=16384)
def _python_frames(code: Code | None, instruction: int, minor: int) -> tuple[Frame, ...]:
    if code is None:
        return (Frame("", python=True),)
    if (code.name, code.file) == ("__init__", "__init__"):  # from 3.13, a shim that checks its result
        return ()
    return (Frame(code.name, code.file, line_of(code, instruction, minor), python=True),)


def _native_frames(
    native: NativeFrame, interpreter: Interpreter | None, with_runtime_lines: bool
) -> tuple[Frame, ...]:
    """Returns a native frame, after those that are inlined in it."""
    if interpreter and is_in(native, interpreter):
        frame = describe(native, Owner.INTERPRETER, with_runtime_lines)
        # CPython is C. This is a program that has linked it in.
        return (replace(frame, owner=Owner.PROGRAM) if "::" in frame.function else frame,)
    if native.module is None or not _SYSTEM.fullmatch(native.module.binary.soname or ""):
        return expand(native, Owner.PROGRAM)
    frame = describe(native, Owner.SYSTEM, with_runtime_lines)
    if not frame.function and (known := libc_function(native)):
        return (replace(frame, function=known.name),)
    return (frame,)
