"""Finds the loop around a line of Python from the source's indentation, and tells what shape it has.

The source is the target's, so it is only matched, never parsed, and none of its text comes out.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ..process.space import AddressSpace
from .code_tables import line_of
from .frames import PythonFrame
from .lock_names import read_source

_MAX_CACHED_FILES = 128
_MAX_CACHED_PLACES = 16384
_MAX_LINE_CHARS = 200
_MAX_SEARCHED_LINES = 1000

_HEADER = re.compile(r"(?:async )?(while|for|try|except|finally|if|elif|else|with|def|class)\b")
_ENDLESS = re.compile(r"while\b|for .* in (?:itertools\.)?(?:count|cycle|repeat)\(")
_EXIT = re.compile(r"(?:.*: )?(?:return|break)\b")
_ASSIGNMENT = re.compile(r"\w[\w, ]*[-+*/|]?=(?!=)|for\b|.*:=")
_NAME = re.compile(r"\w+")
_REQUEST = re.compile(r"\.(?:send\w*|put|submit|request)\(")
_FORK = re.compile(r"\bfork(?:pty)?\(\)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Loop:
    """The innermost loop around a line, within the line's function."""

    endless: bool  # it is a `while`, or a `for` over a counter without an end
    in_header: bool  # the line is the loop's own first line
    is_last: bool  # its function has nothing to do after it
    catches: bool  # the line is in an `except`, or follows a `try` that leaves the loop when it succeeds
    checks: bool  # the loop has a condition or a way out, and the line's result may decide that
    can_end: bool  # it has a condition or a way out
    asks_first: bool  # it sends something before the line, which may thus wait for the answer
    leaves_trace: bool  # each turn changes an iterator or a local variable


class Place(NamedTuple):
    """What the source shows around the line that a frame is at."""

    has_source: bool = False
    loop: Loop | None = None
    enters_with: bool = False  # the line is a `with` statement
    after_fork: bool = False  # its function calls fork() further up


class _Line(NamedTuple):
    indent: int
    text: str


class SourceShapes:
    """Reads the source files of one process, and remembers what it found in them."""

    def __init__(self, minor: int) -> None:
        self._minor = minor
        self._files: dict[str, list[str] | None] = {}
        self._places: dict[object, Place] = {}

    def place(self, frame: PythonFrame, space: AddressSpace) -> Place:
        """Returns what the source shows around a frame's line."""
        if (code := frame.code) is None:
            return Place()
        if (key := (code, frame.instruction)) not in self._places:
            if len(self._places) >= _MAX_CACHED_PLACES:
                self._places.clear()
            lines, number = self._lines(code.file, space), line_of(code, frame.instruction, self._minor)
            fits = lines and number and 0 < code.first_line <= number <= len(lines)
            self._places[key] = place_in(lines, number) if fits and lines and number else Place()
        return self._places[key]

    def _lines(self, path: str, space: AddressSpace) -> list[str] | None:
        if path not in self._files:
            if len(self._files) >= _MAX_CACHED_FILES:
                del self._files[next(iter(self._files))]
            text = read_source(path, space)
            self._files[path] = None if text is None else text.split("\n")
        return self._files[path]


def place_in(source: list[str], number: int) -> Place:
    """Returns what these lines of source show around the one with this number, counted from 1."""
    above = list(_statements(source[max(0, number - _MAX_SEARCHED_LINES) : number]))
    if not above:
        return Place()
    lines, at = [*above, *_statements(source[number : number + _MAX_SEARCHED_LINES])], len(above) - 1
    headers = list(_headers_around(lines, at))
    start = next((index for word, index in headers if word in ("def", "class")), None)
    first_loop = next((n for n, (word, _) in enumerate(headers) if word in ("while", "for")), None)
    own_lines = lines[start or 0 : at]
    return Place(
        has_source=True,
        loop=None if first_loop is None else _loop(lines, at, headers[: first_loop + 1], start),
        enters_with=lines[at].text.startswith("with "),
        after_fork=start is not None and any(_FORK.search(line.text) for line in own_lines),
    )


def _statements(source: list[str]) -> Iterator[_Line]:
    """Yields the lines, without those whose indentation says nothing."""
    for line in source:
        text = (line := line[:_MAX_LINE_CHARS]).lstrip()
        if text and text[0] not in "#)]}":
            yield _Line(len(line) - len(text), text)


def _headers_around(lines: list[_Line], at: int) -> Iterator[tuple[str, int]]:
    """Yields the keyword and index of each block around a line, from the innermost to its function."""
    indent = lines[at].indent + 1
    for index in range(at, -1, -1):
        if lines[index].indent < indent:
            indent = lines[index].indent
            if header := _HEADER.match(lines[index].text):
                yield header[1], index
                if header[1] in ("def", "class"):
                    return


def _block(lines: list[_Line], header: int) -> list[_Line]:
    return list(takewhile(lambda line: line.indent > lines[header].indent, lines[header + 1 :]))


def _is_tested(line: _Line, loop: list[_Line]) -> bool:
    """Whether a line sets a variable that one of the loop's conditions reads."""
    if not (assignment := _ASSIGNMENT.match(line.text)):
        return False
    conditions = " ".join(each.text for each in loop if each.text.startswith(("if ", "elif ", "while ")))
    return not set(_NAME.findall(assignment[0])).isdisjoint(_NAME.findall(conditions))


def _loop(lines: list[_Line], at: int, headers: list[tuple[str, int]], function: int | None) -> Loop:
    """Describes the loop that is the last of `headers`."""
    start = headers[-1][1]
    head, body = lines[start], _block(lines, start)
    end = start + 1 + len(body)
    function_end = len(lines) if function is None else function + 1 + len(_block(lines, function))
    # Handlers and other branches may follow the loop, but they aren't what it is waiting to get on with.
    following = lines[end] if end < function_end else None
    is_last = following is None or (
        following.indent < head.indent and following.text.startswith(("except", "finally", "else", "elif"))
    )
    tries = [index for index in range(start + 1, end) if lines[index].text.startswith("try:")]
    leaves_on_success = any(
        any(_EXIT.match(line.text) and line.indent == block[0].indent for line in block)
        for index in tries
        if (block := _block(lines, index)) and not index < at <= index + len(block)
    )
    has_exit = any(_EXIT.match(line.text) for line in body)
    can_end = has_exit or not head.text.startswith(("while True", "while 1"))
    others = lines[start:at] + lines[at + 1 : end]
    return Loop(
        endless=bool(_ENDLESS.match(head.text)),
        in_header=at == start,
        is_last=is_last,
        catches=leaves_on_success or (can_end and any(word == "except" for word, _ in headers)),
        checks=can_end and (at == start or (has_exit and _is_tested(lines[at], [head, *body]))),
        can_end=can_end,
        asks_first=any(_REQUEST.search(line.text) for line in lines[start:at]),
        leaves_trace=headers[-1][0] == "for"
        or (function is not None and any(_ASSIGNMENT.match(line.text) for line in others)),
    )
