"""Suppression files: one finding id, or one glob on a function or a library, on each line."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ...base.errors import GilscopeError
from ...tracefile.records import Frame
from ..stacks import function
from ..words import clip, safe
from .finding import Finding
from .registry import KINDS

MAX_BYTES = 1 << 20
_FIELDS = ("id", "function", "library")
_ID = re.compile(rf"(?<![\w-])(?:{'|'.join(KINDS)})-[0-9a-f]{{8}}(?![\w-])")
_QUOTED = re.compile(r"[\"'`\u2018\u201c](.+)[\"'`\u2019\u201d],?")
_MAX_LISTED = 10
# UTF-32's little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SYNTAX = "Write one on each line: a finding's id, function:GLOB or library:GLOB. A comment starts with #."


@dataclass(frozen=True, slots=True)
class SuppressionRule:
    """One id or glob of a suppression file."""

    field: str | None  # one of _FIELDS; None matches a function or a library
    pattern: str
    where: str = ""  # the file and the line

    def matches(self, finding: Finding) -> bool:
        if self.field == "id":
            return any(fnmatchcase(id, self.pattern) for id in (finding.id, *finding.merged_ids))
        frames = {frame for evidence in finding.evidence for frame in evidence.stack}
        # Equality too, since the brackets of operator[] would be read as a set of characters.
        return any(n == self.pattern or fnmatchcase(n, self.pattern) for f in frames for n in self._names(f))

    def _names(self, frame: Frame) -> Iterator[str]:
        if self.field != "library" and frame.function:
            yield from (frame.function, function(frame))
            if frame.python:
                yield frame.function.rpartition(".")[2]  # names are qualified only from Python 3.11
        if self.field != "function" and (path := frame.file if frame.python else frame.library):
            yield from (path, path.rpartition("/")[2])


@dataclass(frozen=True, slots=True)
class Suppressions:
    """The rules of a suppression file. A finding is left out if any of them matches it."""

    rules: tuple[SuppressionRule, ...] = ()

    def matches(self, finding: Finding) -> bool:
        return any(rule.matches(finding) for rule in self.rules)

    def unmatched(self, findings: Sequence[Finding]) -> Suppressions:
        """Returns the rules that match none of these findings."""
        return Suppressions(tuple(rule for rule in self.rules if not any(map(rule.matches, findings))))

    def as_warnings(self) -> list[str]:
        """Returns lines which say that these rules have matched nothing."""
        lines = [f"{rule.where} matched no finding: {clip(rule.pattern, 80)}" for rule in self.rules]
        more = len(lines) - _MAX_LISTED
        return lines if more <= 1 else [*lines[:_MAX_LISTED], f"{more:,} more rules matched no finding."]


def load(path: str | os.PathLike[str]) -> Suppressions:
    name = safe(os.fspath(path))
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GilscopeError(
            f"Can't read the suppression file {name}: {error.strerror}.", "Check the path after --suppress."
        ) from error
    if len(data) > MAX_BYTES:
        raise GilscopeError(
            f"{name} is over {MAX_BYTES >> 20} MB, too large for a suppression file.", _SYNTAX
        )
    try:
        text = data.decode(
            next((codec for mark, codec in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
        )
    except UnicodeDecodeError:
        # A comment in a legacy encoding does no harm. In a rule, such a byte is refused below.
        text = data.decode("utf-8-sig", "surrogateescape")
    rules = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        # A # starts a comment only after a blank: C++ has names such as {lambda()#1}.
        if rule := " ".join(re.sub(r"(^|\s)#.*", "", line.lstrip("\ufeff")).split()):
            rules += _parse(_unquoted(rule), f"{name}, line {number}")
    return Suppressions(tuple(rules))


def _unquoted(text: str) -> str:
    return quoted[1] if (quoted := _QUOTED.fullmatch(text)) else text


def _parse(text: str, where: str) -> list[SuppressionRule]:
    """Returns a line's rules. A line with ids in it stands for those, so a report's lines can be pasted."""
    if not text.isprintable():
        raise GilscopeError(f"{where} is not text: {clip(safe(text), 60)}", "Save the file as UTF-8.")
    if ids := _ID.findall(text.lower()):
        return [SuppressionRule("id", id, where) for id in dict.fromkeys(ids)]
    if prefixed := re.fullmatch(r"([A-Za-z_]+) ?:(?!:) ?(.*)", text):
        field, pattern = prefixed[1].lower(), _unquoted(prefixed[2])
        if field not in _FIELDS or not pattern:
            raise GilscopeError(f"{where}: can't read the rule {clip(text, 60)}", _SYNTAX)
        return [SuppressionRule(field, pattern, where)]
    if any(text.startswith((f"{kind}-", f"{kind}*")) or (text == kind and "-" in kind) for kind in KINDS):
        raise GilscopeError(
            f"{where}: {clip(text, 60)} is not a finding's id.",
            "Copy the id from the report. To suppress a whole kind, write for example id:gil-hog-*",
        )
    return [SuppressionRule(None, text, where)]
