"""Reads from a function's source what it takes, and is to give back.

The source is the target's, so it is only matched, never parsed, and only identifiers come out of it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from ..process.space import AddressSpace
from .code_tables import line_of
from .frames import Code, PythonFrame
from .lock_names import read_source
from .loops import SourceShapes

_MAX_CACHED_FILES = 64
_MAX_CACHED_PLACES = 4096
_MAX_SEARCHED_LINES = 200  # on each side
_MAX_LINE_CHARS = 400
_MAX_NAMES = 8
_DOTTED = r"(?<![\w.])[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_NAME = re.compile(rf"({_DOTTED}?)(?:\.(?:acquire|get|put|join|wait|wait_for)\(|(?![\w.(]))")
_ACQUIRE = re.compile(rf"({_DOTTED})\.acquire\(")
_GET = re.compile(rf"(\w+) = await .*?({_DOTTED})\.get\(")
_KEYWORDS = frozenset({"async", "await", "with", "as", "return", "if", "not", "while"})


class LineSource(NamedTuple):
    """What the source shows around the line that a frame is at."""

    names: tuple[str, ...] = ()  # the dotted names on the line
    holds: tuple[str, ...] = ()  # what the function takes above the line, and has yet to give back
    borrows: bool = False  # the line takes something that the function gives back


class Sources:
    """Reads the source files of one process, and remembers what it found in them."""

    def __init__(self, space: AddressSpace, minor: int) -> None:
        self._space, self._minor, self._shapes = space, minor, SourceShapes(minor)
        self._lines = lru_cache(_MAX_CACHED_FILES)(partial(_read_lines, space))
        self._places: dict[tuple[Code | None, int], LineSource] = {}

    def in_endless_loop(self, frame: PythonFrame) -> bool:
        """Returns whether a frame's line is in an endless loop, which sends no request before that line."""
        loop = self._shapes.place(frame, self._space).loop
        return loop is not None and loop.endless and not loop.asks_first

    def at(self, frame: PythonFrame) -> LineSource:
        if (key := frame[:2]) not in self._places:
            if len(self._places) >= _MAX_CACHED_PLACES:
                self._places.clear()
            self._places[key] = self._read(*key)
        return self._places[key]

    def only_gives_back(self, code: Code) -> bool:
        """Returns whether a function's source shows that it releases only what it has acquired itself."""
        lines = _trimmed(self._lines(code.file)[max(0, code.first_line - 1) :][: 2 * _MAX_SEARCHED_LINES])
        start = next((n for n, line in enumerate(lines) if not line.lstrip().startswith("@")), 0)
        lines = lines[: _function_end(lines, start)]
        releases = {number for number, line in enumerate(lines) if ".release" in line}
        return bool(releases) and releases <= {stop for _, _, stop in _loans(lines)}

    def _read(self, code: Code | None, instruction: int) -> LineSource:
        if code is None:
            return LineSource()
        source, number = self._lines(code.file), line_of(code, instruction, self._minor)
        if number is None or not 0 < code.first_line <= number <= len(source):
            return LineSource()
        first = max(code.first_line - 1, number - _MAX_SEARCHED_LINES)
        lines, at = _trimmed(source[first : number + _MAX_SEARCHED_LINES]), number - 1 - first
        loans = list(_loans(lines[: _function_end(lines, at)]))
        names = (name for name in _NAME.findall(lines[at]) if name not in _KEYWORDS)
        return LineSource(
            names=tuple(names)[:_MAX_NAMES],
            holds=tuple(dict.fromkeys(name for name, start, stop in loans if start < at <= stop))[
                :_MAX_NAMES
            ],
            borrows=any(start == at for _, start, _ in loans),
        )


def _read_lines(space: AddressSpace, path: str) -> list[str]:
    return (read_source(path, space) or "").split("\n")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _trimmed(lines: list[str]) -> list[str]:
    return [line[:_MAX_LINE_CHARS].partition("#")[0] for line in lines]


def _function_end(lines: list[str], inside: int) -> int:
    """Returns the index after the function that begins with the first line, and has the line `inside`."""
    for index in range(inside + 1, len(lines)):
        if lines[index].lstrip()[:1] not in ("", ")") and _indent(lines[index]) <= _indent(lines[0]):
            return index
    return len(lines)


def _loans(lines: list[str]) -> Iterator[tuple[str, int, int]]:
    """Yields each thing that a function takes and gives back, with the indexes of the two lines.

    What is given back only in some branch, as a failed job is put back in its queue, was not borrowed. Nor
    was a lock that is acquired again first: the function expects another task to release it.
    """
    for start, line in enumerate(lines):
        if ".acquire(" not in line and ".get(" not in line:
            continue
        if taken := _ACQUIRE.search(line):
            name, giving = taken[1], rf"{re.escape(taken[1])}\.release\(\)"
        elif taken := _GET.search(line):
            name, giving = taken[2], rf"(await )?{re.escape(taken[2])}\.put(_nowait)?\({taken[1]}\)"
        else:
            continue
        for stop in range(start + 1, len(lines)):
            if (again := _ACQUIRE.search(lines[stop])) and again[1] == name:
                break
            if re.fullmatch(giving, lines[stop].strip()):
                indent = _indent(lines[stop])
                outer = (
                    each.strip() for each in reversed(lines[:stop]) if each.strip() and _indent(each) < indent
                )
                if indent <= _indent(line) or next(outer, "") == "finally:":
                    yield name, start, stop
                break
