"""Names a Python lock by the source line that takes it: `with self.lock:` gives "Handler.lock".

The source is the target's, so it is only matched, never parsed, and only identifiers come out of it.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable
from functools import cached_property
from pathlib import PurePosixPath

from ...tracefile.stdlib import is_threading
from ..process.space import AddressSpace
from .code_tables import line_of, locations_back_from
from .frames import PythonFrame
from .global_names import BLOCK, GlobalNames

_MAX_FILE_BYTES = 2 << 20
_MAX_LINE_CHARS = 400
_MAX_CACHED_FILES = 64

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_TEXT = re.compile(r"""#.*|"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?""")
_CALL = re.compile(rf"(?<![\w.])({_DOTTED})\.(?:acquire|acquire_lock|__enter__)\(")
_WAITING_CALL = re.compile(rf"(?<![\w.])({_DOTTED})\.(?:get|wait|wait_for|result|acquire)\(")
_WITH = re.compile(r"\s*with\b\s*\(?(.*?)\)?\s*:")
_ITEM = re.compile(rf"\s*({_DOTTED})(?:\s+as\s+\w+)?\s*")
_GLOBAL = re.compile(r"^(\w[\w, ]*)(?::[^=\n]*)?=(?!=)", re.M)

# What threading.py puts between a program and its lock: Condition's methods, and the Python RLock.
_WRAPPERS = {"__enter__", "_acquire_restore", "_is_owned", "acquire"}


class _SourceFile:
    def __init__(self, path: PurePosixPath, text: str) -> None:
        self._path, self.lines = path, text.split("\n")
        self.globals = {name.strip() for names in _GLOBAL.findall(text) for name in names.split(",")}
        module = path.parent.name if path.stem == "__init__" else path.stem
        self.prefix = f"{module}." if module.isidentifier() else ""

    @cached_property
    def global_names(self) -> GlobalNames:
        return GlobalNames(self._path, [_TEXT.sub("?", line[:_MAX_LINE_CHARS]) for line in self.lines])

    def qualify(self, expression: str, number: int) -> str:
        head, _, rest = expression.partition(".")
        if head in ("self", "cls") and (owner := self._class_around(number)):
            return f"{owner}.{rest}" if rest else owner
        return self.prefix + expression if head in self.globals else expression

    def _class_around(self, number: int) -> str | None:
        line = self.lines[number - 1]
        indent = len(line) - len(line.lstrip())
        for line in reversed(self.lines[: number - 1]):
            if (block := BLOCK.match(line)) and len(block[1]) < indent:
                if block[2] == "class":
                    return block[3]
                indent = len(block[1])
        return None


class LockNamer:
    """Names the locks of one process. Source files are read through its root, even after it has ended."""

    def __init__(self, minor: int) -> None:
        self._minor = minor
        self._sources: dict[str, _SourceFile | None] = {}

    def name(self, frames: Iterable[PythonFrame], space: AddressSpace) -> str | None:
        """Returns the name of the lock that the innermost of these frames takes, if its line shows one."""
        source, number, expressions = self._taken(frames, space)
        return source.qualify(expressions[0], number) if source and len(expressions) == 1 else None

    def global_name(self, frames: Iterable[PythonFrame], space: AddressSpace) -> str | None:
        """Returns that lock's full name, if the line reaches it through a global variable.

        Where it is one of several on its line, this is all their names, in order, each on a line of its own.
        """

        def read(path: str) -> GlobalNames | None:
            exists = (
                path in self._sources or read_source(path, space) is not None
            )  # misses would fill the cache
            module = self._source(path, space) if exists else None
            return module.global_names if module else None

        source, number, expressions = self._taken(frames, space)
        names = [source.global_names.resolve(each, number, read) or "" for each in expressions if source]
        return "\n".join(names) if any(names) else None

    def _taken(
        self, frames: Iterable[PythonFrame], space: AddressSpace
    ) -> tuple[_SourceFile | None, int, list[str]]:
        """Returns the file and the line at which the innermost frame takes a lock, and what that may be."""
        for frame in frames:
            code = frame.code
            if code is None:
                continue
            if is_threading(code.file) and code.name.rpartition(".")[2] in _WRAPPERS:
                continue
            number = line_of(code, frame.instruction, self._minor)
            source = self._source(code.file, space)
            if source is None or number is None or number > len(source.lines):
                break
            return source, number, self._expressions(source.lines[number - 1], number, frame)
        return None, 0, []

    def receiver(self, frame: PythonFrame, space: AddressSpace) -> str | None:
        """Returns the name of the queue or the like that a frame's line waits on, if it shows just one."""
        number = frame.code and line_of(frame.code, frame.instruction, self._minor)
        source = frame.code and self._source(frame.code.file, space)
        if not source or not number or number > len(source.lines):
            return None
        line = _TEXT.sub("?", source.lines[number - 1][:_MAX_LINE_CHARS])
        names = {*_WAITING_CALL.findall(line)} or {*_candidates(line).values()}
        name = names.pop() if len(names) == 1 else None
        return name and source.qualify(name, number).removeprefix(source.prefix)

    def _expressions(self, line: str, number: int, frame: PythonFrame) -> list[str]:
        if len(line) > _MAX_LINE_CHARS:
            return []
        candidates = _candidates(_TEXT.sub(lambda text: "?" * len(text[0]), line))
        names = list(dict.fromkeys(candidates[span] for span in sorted(candidates)))
        if len(names) > 1 and frame.code is not None:
            # `with a, b:` takes the one that was evaluated last, which only columns can tell.
            spans = {(len(line[:a].encode()), len(line[:b].encode())): n for (a, b), n in candidates.items()}
            for location in locations_back_from(frame.code, frame.instruction, self._minor):
                if location.line == number and location.columns in spans:
                    names = [spans[location.columns]]
                    break
        return [name for name in names if name] if all(names) else []

    def _source(self, path: str, space: AddressSpace) -> _SourceFile | None:
        if path not in self._sources:
            if len(self._sources) >= _MAX_CACHED_FILES:
                del self._sources[next(iter(self._sources))]
            text = read_source(path, space)
            self._sources[path] = None if text is None else _SourceFile(PurePosixPath(path), text)
        return self._sources[path]


def _candidates(line: str) -> dict[tuple[int, int], str | None]:
    """Returns the expressions on a line that may be locks being taken, by columns. None has no name."""
    found: dict[tuple[int, int], str | None] = {call.span(1): call[1] for call in _CALL.finditer(line)}
    if statement := _WITH.match(line):
        depth, start = 0, statement.start(1)
        for position, character in enumerate(line[start : statement.end(1)] + ",", start):
            depth += (character in "([{") - (character in ")]}")
            if character == "," and depth == 0:
                if item := _ITEM.fullmatch(line, start, position):
                    found[item.span(1)] = item[1]
                elif text := line[start:position].strip():
                    first = line.index(text, start)
                    found[first, first + len(text.partition(" as ")[0])] = None
                start = position + 1
    return found


def read_source(path: str, space: AddressSpace) -> str | None:
    """Returns the text of a process's source file, if that is a regular file of a sensible size."""
    if not (path.startswith("/") and path.endswith(".py")):
        return None
    try:
        with os.fdopen(space.open(path), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
                return None
            return file.read(_MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
    except (OSError, ValueError):  # ValueError: a path with a NUL in it
        return None
