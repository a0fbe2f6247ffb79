"""Finds what a function could do next: the names in its code, and the objects that those names lead to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..process.memory import Unreadable
from .frames import Code, PythonFrame
from .references import References

_MAX_STEPS = 4  # from a variable to an object, through attributes and containers
_MAX_ITEMS = 256  # of a container
_MAX_OBJECTS = 2000  # of one function
_MAX_CALLS = 64  # that are followed from one frame
_MAX_BASES = 8
_PLAIN_TYPES = "str", "int", "float", "bytes", "NoneType", "type"


class Mentions(NamedTuple):
    """What one function names."""

    code: Code
    names: frozenset[str]
    objects: set[int]


class MentionReader:
    """`is_followed` says which of the functions that a function names are read too."""

    def __init__(self, references: References, is_followed: Callable[[Code], bool]) -> None:
        self._references, self._runtime, self._is_followed = references, references.runtime, is_followed
        self._names: dict[int, frozenset[str]] = {}  # by the address of the code
        self._entries: dict[int, dict[str, int]] = {}  # by the address of the object
        self._texts: dict[int, str] = {}

    def of_frame(self, frame: PythonFrame) -> Iterator[Mentions]:
        """Yields what a frame's function names, and then what those that it may call do."""
        namespace = self._runtime.pointer(frame.address + self._runtime.layout.frame_globals)
        return self._follow(
            self._references.runtime.code_of(frame), namespace, self._references.locals(frame)
        )

    def of_function(self, function: int, receiver: int) -> Iterator[Mentions]:
        """The same for a function that has yet to be called, on `receiver` if that is not 0."""
        return self._follow(*self._parts(function, [receiver]))

    def _parts(self, function: int, arguments: Iterable[int]) -> tuple[int, int, list[int]]:
        """Returns a function's code, its globals, and the values that it may start with."""
        references, fields = self._references, self._references.words_in(function)
        code, namespace = (next(iter(references.only(fields, kind)), 0) for kind in ("code", "dict"))
        return code, namespace, [*arguments, *references.closure(function)]

    def _follow(self, code: int, namespace: int, values: list[int]) -> Iterator[Mentions]:
        calls, seen = [(code, namespace, values)], {code}
        for address, its_globals, roots in calls:
            if (found := self._runtime.objects.code(address)) is None:
                continue
            names = self.names(address)
            objects = self._reach([*roots, *self._named(self._dict(its_globals), names)], names)
            yield Mentions(found, names, objects)
            for function in self._references.only(objects, "function"):
                call = self._parts(function, objects)
                callee = self._runtime.objects.code(call[0])
                if callee and call[0] not in seen and len(seen) < _MAX_CALLS and self._is_followed(callee):
                    seen.add(call[0])
                    calls.append(call)

    def names(self, code: int) -> frozenset[str]:
        """Returns the names and the constant strings of a code object, and of those nested in it."""
        if code not in self._names:
            references, self._names[code] = self._references, frozenset()
            tuples = references.only(references.words_in(code), "tuple")
            items = [item for each in tuples for item in references.items(each, _MAX_OBJECTS)]
            nested = references.only(items, "code") if len(self._names) < _MAX_OBJECTS // 4 else []
            self._names[code] = frozenset(map(self._text, items)).union(*map(self.names, nested))
        return self._names[code]

    def _reach(self, roots: list[int], names: frozenset[str]) -> set[int]:
        references, found, latest = self._references, set(roots), roots
        for _ in range(_MAX_STEPS):
            following: set[int] = set()
            for address in latest:
                if len(found) + len(following) < _MAX_OBJECTS and not references.is_a(address, *_PLAIN_TYPES):
                    following.update(references.members(address, _MAX_ITEMS))
                    following.update(self._named(self._attributes(address), names))
            latest = list(following - found)
            found |= following
        return found - {0}

    def _attributes(self, address: int) -> dict[str, int]:
        """Returns an object's attributes, with its methods."""
        if address not in self._entries:
            layout, pointer, entries = self._runtime.layout, self._runtime.pointer, dict[str, int]()
            kind = pointer(address + layout.object_type)
            for _ in range(_MAX_BASES):  # tp_dict comes after tp_base
                entries = self._dict(pointer(kind + layout.type_base + 8)) | entries
                kind = pointer(kind + layout.type_base)
            if self._references.is_a(address, "module"):
                entries = dict(self._dict(pointer(address + layout.module_dict)))
            with suppress(Unreadable):
                entries |= {
                    self._text(key): value for key, value in self._runtime.objects.attributes(address)
                }
            self._entries[address] = entries
        return self._entries[address]

    def _dict(self, address: int) -> dict[str, int]:
        if -address not in self._entries:
            self._entries[-address] = {}
            with suppress(Unreadable):
                items = self._runtime.objects.items(address)
                self._entries[-address] = {self._text(key): value for key, value in items}
        return self._entries[-address]

    def _named(self, entries: dict[str, int], names: frozenset[str]) -> list[int]:
        return [entries[name] for name in names if name in entries]

    def _text(self, address: int) -> str:
        if address not in self._texts:
            self._texts[address] = self._references.text(address)
        return self._texts[address]
