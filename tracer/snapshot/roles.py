"""Reads what a process is for in its job: the name that multiprocessing has for it, and its rank."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile

from ..cpython.frames import PythonFrame, is_function
from ..cpython.references import References
from ..process.memory import Unreadable
from ..process.procfs import RANK_VARIABLES

_PROCESS_FILE = "multiprocessing/process.py"
_SHIM_FILE = "__init__"  # from 3.13, of the frame that the interpreter puts under a specialized __init__
_DEFAULT_NAME = re.compile(r"(Fork|Spawn|ForkServer)?Process-[\d:]+")
_INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")


def role_of(references: References, main_frames: Sequence[PythonFrame]) -> str | None:
    """Returns the role of a process that multiprocessing started, given its main thread's frames."""
    frames = [frame for frame in main_frames if frame.code and frame.code.file != _SHIM_FILE]
    frames = list(dropwhile(lambda frame: not is_function(frame.code, _PROCESS_FILE, "_bootstrap"), frames))
    if not frames or frames[0].code is None:
        return None
    name = references.text(references.attribute(references.local(frames[0], "self"), "_name"))
    if _DEFAULT_NAME.fullmatch(name):
        library = frames[0].code.file.removesuffix(_PROCESS_FILE)
        if owner := _starting_class(references, frames, library):
            return f"{owner} worker"
    return name or None


def _starting_class(references: References, frames: Sequence[PythonFrame], library: str) -> str | None:
    """Returns the class through which the package that forked this process was entered.

    A forked child still has its parent's frames. `library` is the folder of the standard library.
    """

    def package(frame: PythonFrame) -> str | None:
        file = frame.code.file if frame.code else ""
        if installed := _INSTALLED_PACKAGE.match(file):
            return installed[1]
        return file.removeprefix(library).partition("/")[0] if file.startswith(library) else None

    callers = list(dropwhile(lambda frame: package(frame) == "multiprocessing", frames))
    if not callers or (starter := package(callers[0])) is None:
        return None
    for frame in reversed(list(takewhile(lambda frame: package(frame) == starter, callers))):
        receiver = references.local(frame, "self")
        if receiver and not references.is_a(receiver, "BaseProcess"):
            name = references.runtime.objects.type_name(receiver)
            return name if name.isidentifier() else None
    return None


def rank_of(references: References) -> int | None:
    """Returns the rank in os.environ, which /proc lacks if the program set it. No other value is read."""
    objects = references.runtime.objects
    with suppress(Unreadable):
        environment = references.attribute(references.global_variable("os", "environ"), "_data")
        values = {objects.data(key): value for key, value in objects.items(environment)}
        for name in RANK_VARIABLES:
            if name in values and re.fullmatch(rb"\d{1,9}", text := objects.data(values[name])):
                return int(text)
    return None
