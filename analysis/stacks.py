"""Turns stacks into what people read: a frame's label, the frame that matters, and the rest folded away.

*Plumbing* is a frame of the interpreter, the system or a language's runtime, which a user would not change.
The *culprit* is the innermost frame that is not plumbing, and a *place* is a stack in a few words.
A *trampoline* is native code that only passes a call on, as a binding's does. It may be a culprit, on which
finding ids and lock names rest, but no sentence names it.

Every stack here is innermost first. Labels hold names from the target, so print them with words.safe.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, groupby, takewhile, zip_longest

from ..tracefile.records import Frame, Owner
from ..tracefile.stdlib import is_threading
from .words import clip, counted, shorten

# The C++ and Rust standard libraries are compiled into their callers, so the owner doesn't show them.
_RUNTIME = re.compile(r"<?(std|core|alloc|__gnu_cxx)::|__gthread_|_start$|__pthread_")
_STDLIB = re.compile(r"<frozen |.*/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_IMPORT_ROOT = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/")
_ENTRY_SCRIPT = re.compile(r"/bin/[^/.]+$")  # an installer writes one for each command of a package
_DEPENDENCY_SOURCE = re.compile(r"^/usr/(local/)?include/|/(site|dist)-packages/|/\.cargo/|^/rustc/")
# C reserves names that start with "__" for generated code. Cython's "f" and "pf" hold the user's own body.
_GENERATED = re.compile(r"(^|::)__(?!pyx_p?f_)[^:]*(::\{.*)?$|::_FUN$")
# What forwarding code is called by convention: by its job, by a private namespace, or as a template's lambda.
_FORWARDING = re.compile(
    r"(?i)trampoline|dispatcher|thunk|(^|::|_)(wrapper|invoke|(vector)?call(_impl)?)(<…>)?$|^_?c?ffi_"
    r"|::(detail|impl_)::|<…>::[{']lambda"
)
# A wrapper around a lock, by its own name or its class's: uv_mutex_lock, Mutex::Lock, Guard::Guard.
_LOCKING = re.compile(
    r"(?i)(^|::)\w*(mutex|(?<![bc])lock|locker|guard)(<…>)?::[^:]*$"
    r"|(^|::|_|(?-i:(?<=[a-z])(?=[A-Z])))(try_?|rd|wr)?lock(_?(shared|exclusive|slow))?$|mutex_?(enter|acquire)$"
)
_MAX_REPEATS = 3  # of one line in a stack, beyond which it is a recursion
_DISPATCH = re.compile(
    r"(?i)PyEval_(Eval|Vector)|vectorcall|_call|^call_|^do_call|TpCall|^slot_|_import_|LevelObject"
)
_SLEEP = re.compile(r"sem_\w*wait|pthread_cond_|futex|pthread_mutex_unlock")
# Plumbing that tells what is going on, wherever it is in a stack.
_LANDMARK = re.compile(
    r"take_gil|PyGILState_(Ensure|Release)|Py_FinalizeEx|gc_collect_main|(__)?pthread_exit|exit|abort"
    r"|std::terminate|dlopen"
)
_COMPREHENSION = re.compile(r"<(genexpr|(list|set|dict)comp)>$")
_EVENT_LOOP = re.compile(r"/asyncio/(events|runners)\.py$")
_THREAD_STARTERS = frozenset({"_bootstrap", "_bootstrap_inner", "run"})


@dataclass(frozen=True, slots=True)
class Folded:
    """A run of frames that is shown as one line."""

    frames: tuple[Frame, ...]

    def __str__(self) -> str:
        if any(map(is_users, self.frames)):
            return f"{counted(len(self.frames), 'frame')} that repeat in a recursion"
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
    """Returns the frame's file and line, or else its library. A package's file is as in "flask/app.py:9"."""
    if frame.python and frame.file and not full and (root := _IMPORT_ROOT.match(frame.file)):
        return short_location(replace(frame, file=frame.file[root.end() :]), full=True)
    return short_location(frame, full=full)


def short_location(frame: Frame, *, full: bool = False) -> str:
    """Returns the frame's file, without its folders unless `full`, and line. Locks are named by this."""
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
    return frame.python and is_threading(frame.file or "")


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


def taker(frames: Sequence[Frame]) -> Frame | None:
    """Returns the native function that wants a lock, past those that only take it for their caller."""
    natives = takewhile(lambda frame: not frame.python, frames)
    own = [frame for frame in natives if not is_plumbing(frame)]
    return next((f for f in own if not _LOCKING.search(shorten(f.function, 1000))), own[0] if own else None)


def python_caller(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost Python frame outside the standard library, or else the innermost inside it."""
    python = [f for f in frames if f.python and not in_import(f) and not in_threading(f)]
    return next((f for f in python if not _STDLIB.match(f.file or "")), python[0] if python else None)


def in_stdlib(frame: Frame) -> bool:
    return frame.python and bool(_STDLIB.match(frame.file or ""))


def is_users(frame: Frame) -> bool:
    """Returns whether the frame is Python code that is neither the standard library's nor a package's."""
    return frame.python and _is_users_file(frame.file or "")


@lru_cache(maxsize=1 << 12)
def _is_users_file(file: str) -> bool:
    return not (_STDLIB.match(file) or _INSTALLED.search(file) or _ENTRY_SCRIPT.search(file))


def is_trampoline(frame: Frame) -> bool:
    """Returns whether a native frame only passes a call on, by where its source is or else by its name."""
    if frame.python or frame.owner != Owner.PROGRAM:
        return False
    name = shorten(frame.function, 1000)
    if _GENERATED.search(name):
        return True
    return bool(_DEPENDENCY_SOURCE.search(frame.file) if frame.file else _FORWARDING.search(name))


def actor(frames: Sequence[Frame]) -> Frame | None:
    """Returns the frame that a sentence names: the culprit, or the next one out if that is a trampoline."""
    frame = culprit(frames)
    if frame is None or not is_trampoline(frame):
        return frame
    outer = (f for f in frames if f.function and not (is_plumbing(f) or in_threading(f) or is_trampoline(f)))
    return next(outer, frame)


def _caller_to_change(frames: Sequence[Frame]) -> Frame | None:
    """Returns the user's innermost Python frame, or else a package's. It is never the standard library's."""
    frame = user_frame(frames)
    return frame if frame and frame.python and not in_stdlib(frame) else None


def _native_code(frames: Sequence[Frame]) -> str | None:
    """Names the extension that runs inside the innermost Python frame, by its library."""
    native = takewhile(lambda frame: not frame.python, frames)
    return next((f"native code in {f.library}" for f in native if f.library and not is_plumbing(f)), None)


def to_change(frames: Sequence[Frame]) -> str:
    """Returns what advice calls the code of a stack: a function that someone wrote, and can change."""
    inner, caller = actor(frames), _caller_to_change(frames)
    if inner and inner.function and not inner.python and not is_trampoline(inner):
        return _native_name(inner)
    if native := _native_code(frames):
        return f"the {native}" + (f" that {label(caller)} calls" if caller else "")
    return label(caller) if caller else "the code that this thread runs"


def _native_name(frame: Frame) -> str:
    is_lambda = frame.file and re.search(r"[{']lambda|^operator\(\)", shorten(frame.function, 1000))
    return f"the lambda at {location(frame)}" if is_lambda else function(frame)


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Returns the frames of a stack without those that a forked worker has from its parent."""

    def starts_worker(frame: Frame) -> bool:
        return frame.function.endswith("_bootstrap") and (frame.file or "").endswith(
            "multiprocessing/process.py"
        )

    return list(takewhile(lambda frame: not starts_worker(frame), frames))


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """Returns the thread's own frame that a user can change. A comprehension is part of its function."""
    own = own_frames(frames)
    frame = user_frame(own)
    while frame and _COMPREHENSION.search(frame.function):
        own = own[own.index(frame) + 1 :]
        if (outer := user_frame(own)) is None or outer.file != frame.file:
            break
        frame = outer
    return frame


def callback_frame(frames: Sequence[Frame]) -> Frame | None:
    """Returns the function that a user can change, of those that an event loop's callback runs."""
    return own_frame(_callback(frames) or frames)


def is_cell(frames: Sequence[Frame]) -> bool:
    """Whether an event loop's callback runs top-level code that is no import, as a notebook's cell is."""
    callback = [frame for frame in _callback(frames) if frame.python]
    has_loop = len(callback) < sum(frame.python for frame in frames)
    return has_loop and any(
        frame.function == "<module>" and not (caller and in_import(caller))
        for frame, caller in zip_longest(callback, callback[1:])
    )


def _callback(frames: Sequence[Frame]) -> list[Frame]:
    return list(takewhile(lambda frame: not _EVENT_LOOP.search(frame.file or ""), frames))


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame that a user can change: their own if there is one, or else a package's."""
    own = (frame for frame in frames if is_users(frame) and not in_threading(frame) and not in_import(frame))
    frame = next(own, None) or python_caller(frames)
    if frame and not in_stdlib(frame):
        return frame
    if (inner := culprit(frames)) and is_trampoline(inner):  # as where a pool's worker calls an extension
        inner = actor(frames)
        return None if inner is None or inner.python or is_trampoline(inner) else inner
    return frame or inner


def place(frames: Sequence[Frame]) -> str:
    """Returns a stack in a few words, such as "clear_cache, called from evaluate (app.py:9)"."""
    inner, caller = actor(frames), _caller_to_change(frames)
    if inner is None:
        return "an unknown place"
    if caller is None and (inner.python or is_trampoline(inner)) and (native := _native_code(frames)):
        return native  # what is left only started it, as a pool's worker does
    if caller is None or caller is inner or inner.function == "<module>":
        return label(inner)
    return f"{function(inner) if inner.python else _native_name(inner)}, called from {label(caller)}"


def signature(frames: Sequence[Frame]) -> str:
    """Returns what stays the same about a stack in another run, after edits or on another machine.

    Inlined frames play no part, since they come and go with the debug information.
    """
    frame = culprit([frame for frame in frames if not frame.inlined] or frames)
    if frame is None:
        return ""
    if frame.python:
        return f"{(frame.file or '').rpartition('/')[2]}:{frame.function}"
    return shorten(frame.function, 1000) or frame.library or ""


def fold(frames: Sequence[Frame], limit: int = 12, keep: Collection[int] = ()) -> list[Frame | Folded]:
    """Returns the frames worth reading: at most about `limit`, and always those whose indexes are in `keep`.

    The interpreter's frames between two of the program's are dropped without a trace, since every Python
    call has some. A library's frames are only ever left out as a Folded. The user's own are all shown,
    whatever the limit, except for the repeats of a recursion.
    """
    own = [index for index, frame in enumerate(frames) if not is_plumbing(frame)]
    landmarks = [i for i, f in enumerate(frames) if not f.python and _LANDMARK.fullmatch(shorten(f.function))]
    # Nested imports of modules that have no frame of their own in between are one line.
    imports = [i for i, frame in enumerate(frames) if in_import(frame) and frame.function == "_find_and_load"]
    imports = list({bisect(own, index): index for index in imports}.values())
    inner = _plumbing_entries(frames[: own[0]]) if own else range(len(frames))
    candidates = sorted({*own, *inner, *landmarks, *imports, *keep})
    users, repeats = _users_frames(frames, own)
    shown = _most_telling(frames, [i for i in candidates if i not in repeats], limit) | users | set(keep)
    lines: list[Frame | Folded] = []
    for visible, run in groupby(candidates, shown.__contains__):
        group = [frames[index] for index in run]
        lines += group if visible or len(group) == 1 else [Folded(tuple(group))]
    return lines


def _users_frames(frames: Sequence[Frame], own: Sequence[int]) -> tuple[set[int], set[int]]:
    """Returns the indexes of the user's frames to show, and of all frames that a recursion repeats."""
    by_line: dict[Frame, list[int]] = defaultdict(list)
    for index in own:
        by_line[frames[index]].append(index)
    repeats = {index for same in by_line.values() if len(same) > _MAX_REPEATS for index in same[1:-1]}
    return {index for index in own if is_users(frames[index])} - repeats, repeats


def callee(frames: Sequence[Frame]) -> Frame | None:
    """Returns the C function that the innermost Python frame called, past any trampolines."""
    native = [frame for frame in takewhile(lambda frame: not frame.python, frames) if frame.function]
    called = (frame for frame in reversed(native) if frame.owner != Owner.SYSTEM and not _is_dispatch(frame))
    first = next(called, None)
    if first is None or not is_trampoline(first):
        return first
    return next((frame for frame in called if not is_trampoline(frame) and not is_plumbing(frame)), None)


def call_made(frames: Sequence[Frame]) -> str | None:
    """Returns the library function that the user's own code called, as in "json.dumps", if that is Python."""
    python = [frame for frame in frames if frame.python]
    called = [*takewhile(lambda frame: not is_users(frame), python)]
    root = _IMPORT_ROOT.match(called[-1].file or "") if 0 < len(called) < len(python) else None
    if root is None:
        return None
    module = root.string[root.end() :].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return f"{module}.{called[-1].function}"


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
