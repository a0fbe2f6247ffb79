"""Tells from a module's source which global variable a dotted name means, in words that suit any process.

The source is the target's, so it is only matched, never parsed. In doubt, a name is taken to be local.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import PurePosixPath

BLOCK = re.compile(r"(\s*)(class|def|async def)\s+(\w+)")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([\w\s,?]*\)|[\w., \t]+)", re.M)
_IMPORTED = re.compile(r"([\w.]+)(?:\s+as\s+(\w+))?")
_MAX_REEXPORTS = 4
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
        self._followed: dict[str, str] = {}
        self._module = path.parent if path.stem == "__init__" else path.with_suffix("")

    def resolve(self, expression: str, number: int, read: Reader) -> str | None:
        """Returns the full name of what an expression on a line refers to, if it starts at a global variable.

        That is "/srv/app/bank.ledger", or just "app.bank.ledger" if `read` finds no module of that name.
        """
        head, _, rest = expression.partition(".")
        blocks = self._blocks_around(number)
        if head in ("self", "cls"):
            return (
                self._attribute(rest, *blocks[0]) if rest and blocks and blocks[0][1][2] == "class" else None
            )
        function = next((index for index, block in blocks if block[2] != "class"), None)
        if function is not None and self._is_local(head, function):
            return None
        return self._global(expression, read, _MAX_REEXPORTS)

    def _global(self, expression: str, read: Reader, reexports: int) -> str | None:
        head, dot, rest = expression.partition(".")
        if head not in self._imports:
            return f"{self._module}.{expression}"
        if len(self._imports[head]) > 1:
            return None
        name = f"{min(self._imports[head])}{dot}{rest}"
        if reexports and name not in self._followed:
            self._followed[name] = self._follow(name, read, reexports - 1) or name
        return self._followed.get(name, name)

    def _follow(self, name: str, read: Reader, reexports: int) -> str | None:
        """Returns an imported name as the module that defines it has it, if that lies in a folder above."""
        folder, _, dotted = name.rpartition("/")
        words = dotted.split(".")
        for top in [PurePosixPath(folder)] if folder else self._path.parents:
            for count in range(len(words) - 1, 0, -1):
                module = top.joinpath(*words[:count])
                if source := read(f"{module}.py") or read(f"{module}/__init__.py"):
                    return source._global(".".join(words[count:]), read, reexports)
        return None

    def _attribute(self, name: str, start: int, block: re.Match[str]) -> str | None:
        """Returns the full name of `self.NAME`, if it is the class's own or the module has one instance."""
        if self._is_class_variable(name.partition(".")[0], start):
            return f"{self._module}.{block[3]}.{name}"
        made = re.compile(rf"(\w+)\s*(?::[^=]*)?=\s*{block[3]}\(")
        instances = [found[1] for found in map(made.match, self._lines) if found]
        return f"{self._module}.{instances[0]}.{name}" if len(instances) == 1 else None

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

    def _is_class_variable(self, name: str, start: int) -> bool:
        """Returns whether a class's own body sets a name, and no method sets it on an instance."""
        body = [line for line in self._block(start)[1:] if _starts_statement(line)]
        assigned = rf"{re.escape(name)}\s*(?::[^=]*)?=(?!=)"
        own = (line.lstrip() for line in body if _indent(line) == _indent(body[0]))
        return any(re.match(assigned + r"[\s\w.]*(?:Lock|Condition)\(", line) for line in own) and not any(
            re.search(rf"\bself\.{assigned}", line) for line in self._lines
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


Reader = Callable[[str], GlobalNames | None]  # is given the path of a module, which may not exist


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _starts_statement(line: str) -> bool:
    return line.strip()[:1] not in ("", ")", "]", "}", "?")
