"""Describes a thread's Python stack: whose frames it has, and in what loops they are."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import dropwhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..cpython.frames import PythonFrame
from ..cpython.interpreter import Interpreter
from ..cpython.loops import Place, SourceShapes
from ..process.space import AddressSpace
from .resources.waiter import Waiter

_MAX_FRAMES = 64  # from the innermost. A stack so deep is no idle loop's.
_INSTALLED = re.compile(r"/(?:site|dist)-packages/|/bin/[^/.]+$")
_STANDARD = re.compile(r"/lib(?:64)?/python3\.\d+t?/(.*)|<frozen (.*)>")
# The modules whose functions only carry out their caller's wait.
_PRIMITIVES = re.compile(
    r"(?:threading|queue|selectors|socket|ssl|signal|subprocess|codecs|contextlib"
    r"|multiprocessing/(?:connection|queues|synchronize))(?:\.py)?"
)

_sources: WeakKeyDictionary[Interpreter, SourceShapes] = WeakKeyDictionary()


class Author(Enum):
    """Whose code a Python frame runs."""

    STANDARD = auto()  # the standard library's
    PACKAGE = auto()  # an installed package's
    USER = auto()


class Call(NamedTuple):
    """One Python frame of a stack."""

    depth: int  # its index in the thread's frames
    author: Author
    module: str  # its path within the standard library, or ""
    function: str
    place: Place


class StackShape:
    """A thread's Python frames, innermost first. Threads that are at the same lines share one."""

    def __init__(self, calls: list[Call]) -> None:
        self.innermost_module = calls[0].module if calls else ""
        # Left out are the primitives that carry out the wait, and the frames inherited through a fork.
        self.calls = list(dropwhile(lambda call: _PRIMITIVES.fullmatch(call.module), calls))
        if forked := next((n for n, call in enumerate(self.calls, 1) if call.place.after_fork), None):
            del self.calls[forked:]

    @cached_property
    def outside_standard(self) -> list[Call]:
        """The frames that aren't the standard library's."""
        return [call for call in self.calls if call.author is not Author.STANDARD]

    @cached_property
    def has_user_code(self) -> bool:
        return any(call.author is Author.USER for call in self.calls)

    @cached_property
    def in_pool_task(self) -> bool:
        """Whether the thread is a worker of one of the standard library's pools, and is running a task."""
        workers = ("concurrent/futures/process.py", "_process_worker"), ("multiprocessing/pool.py", "worker")
        return any(
            (call.module, call.function) == ("concurrent/futures/thread.py", "run")
            or (number > 0 and (call.module, call.function) in workers)
            for number, call in enumerate(self.calls)
        )


def shape_of(waiter: Waiter) -> StackShape:
    """Returns the shape of a thread's Python stack."""
    process, frames = waiter.process, waiter.thread.capture.frames[:_MAX_FRAMES]
    key = StackShape, *((frame.code, frame.instruction) for frame in frames)
    if (runtime := process.runtime) is None:
        return StackShape([])
    return process.once(key, lambda: read_shape(frames, process.view.space, runtime.interpreter))


def read_shape(frames: Sequence[PythonFrame], space: AddressSpace, interpreter: Interpreter) -> StackShape:
    """Returns the shape of these frames, from their source files."""
    sources = _sources.setdefault(interpreter, SourceShapes(interpreter.version[1]))
    calls = [
        Call(depth, *_origin(code.file), code.name.rpartition(".")[2], sources.place(frame, space))
        for depth, frame in enumerate(frames[:_MAX_FRAMES])
        if (code := frame.code)
    ]
    # multiprocessing starts its helpers, and the children that it spawns, with a line of `python -c`.
    is_helper = len(calls) > 1 and calls[-2].module.startswith("multiprocessing/")
    return StackShape(calls[:-1] if is_helper and not calls[-1].place.has_source else calls)


@lru_cache(maxsize=4096)
def _origin(file: str) -> tuple[Author, str]:
    if _INSTALLED.search(file):
        return Author.PACKAGE, ""
    if match := _STANDARD.search(file):
        return Author.STANDARD, match[1] or match[2] or ""
    return Author.USER, ""
