"""Tells from a module's source which global variable a dotted name means, in words that suit any process.

The source is the target's, so it is only matched, never parsed. In doubt, a name is taken to be local.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath

BLOCK = re.compile(r"(\s*)(class|def|async def)\s+(\w+)")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([\w\s,?]*\)|[\w., \t]+)", re.M)
_IMPORTED = re.compile(r"([\w.]+)(?:\s+as\s+(\w+))?")
# Each line that may give NAME a value matches one of these.
_BINDINGS = (
    r"^(?!\s*(?:with|if|elif|while|assert|return)\b).*NAME[^=]*=(?!=)",
    r"NAME\s*:=",
    r"\bfor\b.*NAME.*\bin\b",
    r"\bas\b\s*(?:[(\[].*)?NAME",
    r"\b(?:lambda|case)\b.*NAME",
)


class GlobalNames:
    def __init__(self, path: PurePosixPath, lines: Sequence[str]) -> None:
        """`lines` are the module's, with a "?" for each string and comment."""
        self._path, self._lines = path, lines
        self._module = path.parent if path.stem == "__init__" else path.with_suffix("")

    def resolve(self, expression: str, number: int) -> str | None:
        """Returns the full name of what an expression on a line refers to, if it starts at a global variable.

        That is "/srv/app/bank.ledger", or just "app.bank.ledger" where the module is imported by that name.
        """
        head, dot, rest = expression.partition(".")
        blocks = self._blocks_around(number)
        if head in ("self", "cls"):
            is_shared = rest and blocks and self._is_class_variable(rest.partition(".")[0], *blocks[0])
            return f"{self._module}.{blocks[0][1][3]}.{rest}" if is_shared else None
        function = next((index for index, block in blocks if block[2] != "class"), None)
        if function is not None and self._is_local(head, function):
            return None
        origins = self._imports.get(head, {f"{self._module}.{head}"})
        return f"{min(origins)}{dot}{rest}" if len(origins) == 1 else None

    def _blocks_around(self, number: int) -> list[tuple[int, re.Match[str]]]:
        """Returns the index and the start of each class and function around a line, the outermost first."""
        blocks, indent = [], _indent(self._lines[number - 1]) + 1
        for index in reversed(range(number)):
            if _starts_statement(line := self._lines[index]) and _indent(line) < indent:
                indent = _indent(line)
                if block := BLOCK.match(line):
                    blocks.append((index, block))
                if not indent:
                    break
        return blocks[::-1]

    def _block(self, start: int) -> Sequence[str]:
        """Returns the lines of the class or function that starts at an index."""
        lines, indent = self._lines, _indent(self._lines[start])
        ends = (
            i
            for i in range(start + 1, len(lines))
            if _starts_statement(lines[i]) and _indent(lines[i]) <= indent
        )
        return lines[start : next(ends, None)]

    def _is_local(self, name: str, function: int) -> bool:
        """Returns whether a function, or one inside it, may have a variable of this name."""
        word = rf"(?<![\w.]){re.escape(name)}(?![\w.])"
        binding = re.compile("|".join(_BINDINGS).replace("NAME", word))
        is_bound, is_global, open_brackets = False, False, 0
        for line in self._block(function):
            is_header = open_brackets > 0 or bool(BLOCK.match(line))
            open_brackets += is_header * (line.count("(") - line.count(")"))
            if re.search(word, line):
                if is_header:
                    return True
                is_global |= line.split()[0] == "global"
                is_bound |= bool(binding.search(line))
        return is_bound and not is_global

    def _is_class_variable(self, name: str, start: int, block: re.Match[str]) -> bool:
        """Returns whether a class's own body sets a name, and no method sets it on an instance."""
        body = [line for line in self._block(start)[1:] if _starts_statement(line)]
        assigned = rf"{re.escape(name)}\s*(?::[^=]*)?=(?!=)"
        own = (line.lstrip() for line in body if _indent(line) == _indent(body[0]))
        return (
            block[2] == "class"
            and any(re.match(assigned + r"[\s\w.]*(?:Lock|Condition)\(", line) for line in own)
            and not any(re.search(rf"\bself\.{assigned}", line) for line in self._lines)
        )

    @cached_property
    def _imports(self) -> dict[str, set[str]]:
        """What each name is imported as, anywhere in the module."""
        found = defaultdict(set)
        for package, names in _IMPORT.findall("\n".join(self._lines)):
            if levels := len(package) - len(package.lstrip(".")):
                folder = PurePosixPath(*self._path.parts[:-levels])
                package = f"{folder}{'.' + package[levels:] if package[levels:] else ''}"
            for name, alias in _IMPORTED.findall(names):
                head = name.partition(".")[0]
                found[alias or head].add(f"{package}.{name}" if package else name if alias else head)
        return dict(found)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _starts_statement(line: str) -> bool:
    return line.strip()[:1] not in ("", ")", "]", "}", "?")
