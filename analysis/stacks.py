"""Turns stacks into what people read: a frame's label, the frame that matters, and the rest folded away.

*Plumbing* is a frame of the interpreter, the system or a language's runtime, which a user would not change.
The *culprit* is the innermost frame that is not plumbing, and a *place* is a stack in a few words.

Every stack here is innermost first. Labels hold names from the target, so print them with words.safe.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, takewhile

from ..tracefile.records import Frame, Owner
from .words import clip, counted, shorten

# The C++ and Rust standard libraries are compiled into their callers, so the owner doesn't show them.
_RUNTIME = re.compile(r"<?(std|core|alloc|__gnu_cxx)::|__gthread_|_start$|__pthread_")
_STDLIB = re.compile(r"<frozen |.*/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_DISPATCH = re.compile(
    r"(?i)PyEval_(Eval|Vector)|vectorcall|_call|^call_|^do_call|TpCall|^slot_|_import_|LevelObject"
)
_SLEEP = re.compile(r"sem_\w*wait|pthread_cond_|futex|pthread_mutex_unlock")
# Plumbing that tells what is going on, wherever it is in a stack.
_LANDMARK = re.compile(
    r"take_gil|PyGILState_(Ensure|Release)|Py_FinalizeEx|gc_collect_main|(__)?pthread_exit|exit|abort"
    r"|std::terminate|dlopen"
)
_THREAD_STARTERS = frozenset({"_bootstrap", "_bootstrap_inner", "run"})


@dataclass(frozen=True, slots=True)
class Folded:
    """A run of frames that is shown as one line."""

    frames: tuple[Frame, ...]

    def __str__(self) -> str:
        places = {"Python" if frame.python else frame.library or "?" for frame in self.frames}
        return counted(len(self.frames), "frame") + (f" in {places.pop()}" if len(places) == 1 else "")


def function(frame: Frame, *, full: bool = False) -> str:
    """Returns the frame's function, or its library and offset where it has no symbol."""
    if not frame.function:
        return (frame.library or "?") + ("" if frame.offset is None else f"+{frame.offset:#x}")
    if full:
        return frame.function
    return clip(frame.function, 80) if frame.python else shorten(frame.function)


def location(frame: Frame, *, full: bool = False) -> str:
    """Returns the frame's file and line if they are known, and else its library."""
    if not frame.file or (frame.owner == Owner.SYSTEM and frame.library and not full):
        return (frame.library or "") if frame.function else ""
    parts = frame.file.split("/")
    file = frame.file if full else "/".join(parts[-2 if parts[-1].startswith("__") else -1 :])
    return f"{file}:{frame.line}" if frame.line else file


def label(frame: Frame) -> str:
    """Returns one frame as a sentence names it, such as "emit (app.py:20)"."""
    where = location(frame)
    return f"{function(frame)} ({where})" if where else function(frame)


def in_import(frame: Frame) -> bool:
    return frame.python and "importlib._bootstrap" in (frame.file or "").replace("/", ".")


def in_threading(frame: Frame) -> bool:
    return frame.python and (frame.file or "").rpartition("/")[2] == "threading.py"


def is_plumbing(frame: Frame) -> bool:
    """Returns whether the frame is the interpreter's or the system's, which a user would not change."""
    if frame.python:
        return in_import(frame) or (
            in_threading(frame) and frame.function.rpartition(".")[2] in _THREAD_STARTERS
        )
    return frame.owner != Owner.PROGRAM or _is_runtime(frame.function) or in_ctypes(frame)


def in_ctypes(frame: Frame) -> bool:
    return (frame.library or "").startswith(("_ctypes.", "libffi"))


@lru_cache(maxsize=1 << 15)
def _is_runtime(name: str) -> bool:
    return bool(_RUNTIME.match(shorten(name, 1000)))


def culprit(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame that a person would know: the program's own, with a name if any has one."""
    own = (frame for frame in frames if not is_plumbing(frame) and not in_threading(frame))
    inlined = (frame for frame in frames if frame.owner == Owner.PROGRAM and "::" in frame.function)
    return next((f for f in chain(own, inlined, frames) if f.function), frames[0] if frames else None)


def python_caller(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost Python frame outside the standard library, or else the innermost inside it."""
    python = [f for f in frames if f.python and not in_import(f) and not in_threading(f)]
    return next((f for f in python if not _STDLIB.match(f.file or "")), python[0] if python else None)


def is_users(frame: Frame) -> bool:
    """Returns whether the frame is Python code that is neither the standard library's nor a package's."""
    return frame.python and not _STDLIB.match(frame.file or "") and not _INSTALLED.search(frame.file or "")


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame that a user can change: their own if there is one, or else a package's."""
    return next(filter(is_users, frames), None) or python_caller(frames) or culprit(frames)


def place(frames: Sequence[Frame]) -> str:
    """Returns a stack in a few words, such as "clear_cache, called from evaluate (app.py:9)"."""
    inner, caller = culprit(frames), python_caller(frames)
    if inner is None:
        return "an unknown place"
    if caller is None or caller is inner or inner.function == "<module>":
        return label(inner)
    return f"{function(inner)}, called from {label(caller)}"


def signature(frames: Sequence[Frame]) -> str:
    """Returns what stays the same about a stack in another run, after edits or on another machine."""
    frame = culprit(frames)
    if frame is None:
        return ""
    if frame.python:
        return f"{(frame.file or '').rpartition('/')[2]}:{frame.function}"
    return shorten(frame.function, 1000) or frame.library or ""


def fold(frames: Sequence[Frame], limit: int = 12, keep: Collection[int] = ()) -> list[Frame | Folded]:
    """Returns the frames worth reading: at most about `limit`, and always those whose indexes are in `keep`.

    The interpreter's frames between two of the program's are dropped without a trace, since every Python
    call has some. The program's own frames are only ever left out as a Folded.
    """
    own = [index for index, frame in enumerate(frames) if not is_plumbing(frame)]
    landmarks = [i for i, f in enumerate(frames) if not f.python and _LANDMARK.fullmatch(shorten(f.function))]
    # Nested imports of modules that have no frame of their own in between are one line.
    imports = [i for i, frame in enumerate(frames) if in_import(frame) and frame.function == "_find_and_load"]
    imports = list({bisect(own, index): index for index in imports}.values())
    inner = _plumbing_entries(frames[: own[0]]) if own else range(len(frames))
    candidates = sorted({*own, *inner, *landmarks, *imports, *keep})
    shown = _most_telling(frames, candidates, limit) | set(keep)
    lines: list[Frame | Folded] = []
    for visible, run in groupby(candidates, shown.__contains__):
        group = [frames[index] for index in run]
        lines += group if visible or len(group) == 1 else [Folded(tuple(group))]
    return lines


def callee(frames: Sequence[Frame]) -> Frame | None:
    """Returns the C function that the innermost Python frame called."""
    native = [frame for frame in takewhile(lambda frame: not frame.python, frames) if frame.function]
    return next((f for f in reversed(native) if f.owner != Owner.SYSTEM and not _is_dispatch(f)), None)


def _plumbing_entries(frames: Sequence[Frame]) -> list[int]:
    """Returns the indexes of the frames that enter each part of the plumbing, such as pthread_mutex_lock."""
    named = [i for i, frame in enumerate(frames) if frame.function and not _is_dispatch(frame)]
    runs = groupby(named, lambda i: (frames[i].owner, frames[i].python))
    entries = [list(run)[-1] for (_, python), run in runs if not python]
    # How the interpreter sleeps is its own business, and would pass for a wait of the program's.
    if len(entries) > 1 and frames[entries[1]].owner == Owner.INTERPRETER:
        return entries[bool(_SLEEP.search(frames[entries[0]].function)) :]
    return entries


def _is_dispatch(frame: Frame) -> bool:
    """Returns whether the frame only passes a call on, as the evaluation loop and the call protocol do."""
    return in_ctypes(frame) or (frame.owner == Owner.INTERPRETER and bool(_DISPATCH.search(frame.function)))


def _most_telling(frames: Sequence[Frame], candidates: list[int], limit: int) -> set[int]:
    """Returns the `limit` best frames: both ends of the innermost native run, then Python, then the rest."""
    runs = [list(run) for _, run in groupby(candidates, lambda i: (frames[i].python, frames[i].library))]
    # Frames without names say only which library they are in, and one line does that.
    named = [[i for i in run if frames[i].function] or run[: len(run) == 1] for run in runs]
    flat = [index for run in named for index in run]
    python = [index for index in flat if frames[index].python]
    entries = [run[-1] for run in named if run and not frames[run[-1]].python]
    first = flat.index(python[0]) if python else len(flat)
    user = python_caller(frames)
    caller = [index for index in python if frames[index] is user][:1]
    ranked = [*flat[:4], *python[:1], *caller, *flat[max(first - 2, 0) : first], *python[1:3], *flat[4:6]]
    ranked += [*python[-1:], *entries[:3], *python, *flat]
    return set(list(dict.fromkeys(ranked))[:limit])
