"""Follows references from frames and objects to other objects. No method raises.

An object is given by its address, and 0 stands for one that is missing or can't be read.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from ..process.memory import Unreadable
from .frames import PythonFrame
from .layout import ABSENT
from .objects import HIGHEST_ADDRESS, LOWEST_ADDRESS, MAX_ITEMS, REMOVED_HASH, words
from .runtime import Runtime

_MAX_LOCALS = 256
_MAX_OBJECT_BYTES = 2048
_MAX_NAME_CHARS = 80
_MAX_SEARCHED_OBJECTS = 3000
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCHED_ITEMS = 32  # of each container: a long one holds data
_DEQUE_BLOCK_ITEMS = 64  # they lie between a block's two links
_NOT_SEARCHED = {"", "str", "int", "float", "bytes", "NoneType", "type", "module", "function", "code"}


class References:
    """Reads what frames and objects refer to, for one snapshot only."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._objects, self._layout, self._pointer = runtime.objects, runtime.layout, runtime.pointer
        self._local_names: dict[int, list[str]] = {}  # by the address of the code

    def is_a(self, address: int, *type_names: str) -> bool:
        """Whether an object's type, or one of its bases, has one of these names."""
        return bool(address) and any(name in type_names for name in self._objects.type_names(address))

    def only(self, addresses: Iterable[int], *type_names: str) -> list[int]:
        """Returns those of the objects that are of one of these types."""
        return [address for address in addresses if self.is_a(address, *type_names)]

    def text(self, address: int) -> str:
        """Returns the start of a str, or "" for any other object."""
        with suppress(Unreadable):
            return self._objects.string(address)[:_MAX_NAME_CHARS]
        return ""

    def local(self, frame: PythonFrame, name: str) -> int:
        """Returns the value of one of a frame's local variables."""
        offset = self.local_offset(frame, name)
        return self._unwrapped(self._pointer(frame.address + offset)) if offset else 0

    def local_offset(self, frame: PythonFrame, name: str) -> int:
        """Returns where in a frame a local variable or its cell is, or 0."""
        code = self.runtime.code_of(frame)
        if code not in self._local_names:
            names = self.items(self._pointer(code + self._layout.code_local_names), _MAX_LOCALS)
            self._local_names[code] = [self.text(each) for each in names]
            if self._layout.frame_values != ABSENT:
                # To 3.10, cells have slots of their own, and co_freevars and co_cellvars follow co_varnames.
                for offset in (16, 8):
                    names = self.items(
                        self._pointer(code + self._layout.code_local_names + offset), _MAX_LOCALS
                    )
                    self._local_names[code] += map(self.text, names)
        known = self._local_names[code]
        if name not in known:
            return 0
        index = len(known) - 1 - known[::-1].index(name)  # an argument may have moved to a cell
        return self._layout.frame_locals + 8 * index

    def locals(self, frame: PythonFrame) -> list[int]:
        """Returns the values of all of a frame's variables, those of its closure too."""
        layout, start = self._layout, frame.address + self._layout.frame_locals
        if layout.frame_values != ABSENT:
            count = (self._pointer(frame.address + layout.frame_values) - start) // 8
        else:
            count = self._pointer(self.runtime.code_of(frame) + layout.code_locals_count) & 0xFFFFFFFF
        return [self._unwrapped(slot) for slot in self.array(start, min(count, _MAX_LOCALS)) if slot]

    def _unwrapped(self, slot: int) -> int:
        value = slot & ~1  # the tag of a borrowed reference
        return self._pointer(value + self._layout.var_size) if self.is_a(value, "cell") else value

    def attribute(self, address: int, *path: str) -> int:
        """Returns an instance's attribute, or with several names, an attribute of that one."""
        with suppress(Unreadable):
            for name in path:
                address = self._objects.look_up(self._objects.attributes(address), name)
            return address
        return 0

    def global_variable(self, module: str, name: str) -> int:
        """Returns a global variable of one of the main interpreter's modules."""
        objects, layout = self._objects, self._layout
        for interpreter in self.runtime.interpreters[-1:]:
            with suppress(Unreadable):
                modules = objects.items(self._pointer(interpreter + layout.interp_modules))
                namespace = self._pointer(objects.look_up(modules, module) + layout.module_dict)
                return objects.look_up(objects.items(namespace), name)
        return 0

    def globals_with(self, address: int) -> list[tuple[int, int]]:
        """Returns the namespace and the name of each global variable of a module that has this value."""
        found = []
        for interpreter in self.runtime.interpreters[-1:]:
            for module in self.only(
                self.items(self._pointer(interpreter + self._layout.interp_modules)), "module"
            ):
                with suppress(Unreadable):
                    at = self._pointer(module + self._layout.module_dict)
                    found += [(at, name) for name, value in self._objects.items(at) if value == address]
        return found

    def words_in(self, address: int) -> tuple[int, ...]:
        """Returns the words of an object's C struct, after its header."""
        layout = self._layout
        # tp_basicsize comes after tp_name.
        size = self._pointer(self._pointer(address + layout.object_type) + layout.type_name + 8)
        return self.array(address + layout.var_size, (min(size, _MAX_OBJECT_BYTES) - layout.var_size) // 8)

    def fields(self, address: int) -> list[int]:
        """Returns an object's attributes, and the words of its C struct that may point to objects."""
        found = [w for w in self.words_in(address) if LOWEST_ADDRESS < w < HIGHEST_ADDRESS and w % 8 == 0]
        return self._attribute_values(address) + found

    def _attribute_values(self, address: int) -> list[int]:
        with suppress(Unreadable):
            return [value for _, value in self._objects.attributes(address)]
        return []

    def closure(self, function: int) -> list[int]:
        """Returns the values that a function keeps from the functions around it."""
        tuples = self.only(self.words_in(function), "tuple") if self.is_a(function, "function") else []
        cells = self.only((item for each in tuples for item in self.items(each, _MAX_LOCALS)), "cell")
        return [self._unwrapped(cell) for cell in cells]

    def items(self, address: int, limit: int = MAX_ITEMS) -> Sequence[int]:
        """Returns the first items of a tuple, list, deque or SimpleQueue, or the first values of a dict."""
        layout, pointer, names = self._layout, self._pointer, self._objects.type_names(address)
        body = address + layout.var_size
        if "tuple" in names:
            return self.array(address + layout.tuple_items, min(pointer(body), limit))
        if "list" in names:
            return self.array(pointer(body + 8), min(pointer(body), limit))
        if "collections.deque" in names:
            return self._deque_items(body, min(pointer(body), limit))
        if "_queue.SimpleQueue" in names:
            return self._queue_items(body, limit)
        if "dict" in names:
            with suppress(Unreadable):
                return [value for _, value in self._objects.items(address, max(2 * limit, MAX_ITEMS))[:limit]]
        return ()

    def members(self, address: int, limit: int = MAX_ITEMS) -> Sequence[int]:
        """Returns the first members of a set, or else what `items` does."""
        if not self.is_a(address, "set", "frozenset"):
            return self.items(address, limit)
        body = address + self._layout.var_size  # two counts, the mask, and the table of keys and hashes
        slots = min(self._pointer(body + 16) + 1, 4 * limit)
        raw = self.runtime.memory.read_upto(self._pointer(body + 24), 16 * slots)
        keys, hashes = np.frombuffer(raw, np.uint64, len(raw) // 16 * 2).reshape(-1, 2).T
        found: list[int] = keys[(keys != 0) & (hashes != REMOVED_HASH)][:limit].tolist()
        return found

    def length(self, address: int, limit: int) -> int:
        """Returns the length of a container that `members` can read, but no more than `limit`."""
        body = address + self._layout.var_size
        if self.is_a(address, "_queue.SimpleQueue"):
            if self.runtime.interpreter.version >= (3, 13):
                return min(self._pointer(body + 40), limit)
            stored = self._pointer(self._pointer(body + 16) + self._layout.var_size)
            return max(0, min(stored - self._pointer(body + 24), limit))
        return min(self._pointer(body + 8 * self.is_a(address, "set", "frozenset")), limit)

    def departures(self, queue: int) -> int:
        """Returns a number that changes when an item leaves a deque, and not when one is appended."""
        body = self.array(queue + self._layout.var_size, 6)  # its length first, its count of changes last
        return body[-1] - body[0] if body else 0

    def variable(self, frame: PythonFrame, dotted: str) -> int:
        """Returns the value that a name such as "self.lock" has in a frame."""
        head, *path = dotted.split(".")
        if not (value := self.local(frame, head)):
            value = self.in_namespace(self._pointer(frame.address + self._layout.frame_globals), head)
        for name in path:
            if self.is_a(value, "module"):
                value = self.in_namespace(self._pointer(value + self._layout.module_dict), name)
            else:
                value = self.attribute(value, name)
        return value

    def in_namespace(self, namespace: int, name: str) -> int:
        """Returns the value that a dict has for this name."""
        with suppress(Unreadable):
            return self._objects.look_up(self._objects.items(namespace), name)
        return 0

    def _queue_items(self, body: int, limit: int) -> Sequence[int]:
        pointer = self._pointer
        if self.runtime.interpreter.version < (3, 13):  # a lock, a flag, a list, and where that begins
            held, first = pointer(body + 16) + self._layout.var_size, pointer(body + 24)
            return self.array(pointer(held + 8) + 8 * first, min(pointer(held) - first, limit))
        # A flag, and a ring: where to put and to get, its array, that array's length, and how many it has.
        first, ring, size, count = (pointer(body + offset) for offset in (16, 24, 32, 40))
        items = self.array(ring + 8 * first, min(size - first, count, limit))
        return items + self.array(ring, min(count, limit) - len(items))

    def _deque_items(self, body: int, count: int) -> list[int]:
        """Returns just the slots that are in use. The others still point to where past items were."""
        block, first = self._pointer(body + 8), self._pointer(body + 24) % _DEQUE_BLOCK_ITEMS
        found: list[int] = []
        while len(found) < count and len(slots := self.array(block + 8, _DEQUE_BLOCK_ITEMS + 1)) > first + 1:
            found += slots[first:-1]
            block, first = slots[-1], 0
        return found[:count]

    def array(self, address: int, count: int) -> tuple[int, ...]:
        """Returns so many words, or as many of them as can be read."""
        return words(self.runtime.memory.read_upto(address, 8 * count)) if count > 0 else ()

    def search(self, frames: Iterable[PythonFrame], type_names: Collection[str]) -> Iterator[int]:
        """Yields objects of these types that the frames' variables lead to in a few steps, nearest first.

        The search is bounded, so it may miss some.
        """
        depths: dict[int, int] = {}
        namespaces: dict[int, None] = {}
        for frame in frames:
            if frame.code and len(depths) < _MAX_SEARCHED_OBJECTS:
                depths.update(dict.fromkeys(self.locals(frame), 0))
                namespaces[self._pointer(frame.address + self._layout.frame_globals)] = None
        for namespace in namespaces:
            if len(depths) < _MAX_SEARCHED_OBJECTS:
                depths.update(dict.fromkeys(self.items(namespace, _MAX_LOCALS), 0))
        unvisited = deque(depths)
        while unvisited:
            address = unvisited.popleft()
            names = self._objects.type_names(address)
            if any(name in type_names for name in names):
                yield address
            elif (
                depths[address] < _MAX_SEARCH_DEPTH
                and len(depths) < _MAX_SEARCHED_OBJECTS
                and not _NOT_SEARCHED.intersection(names or [""])
            ):
                for each in self.items(address, _MAX_SEARCHED_ITEMS) or self._attribute_values(address):
                    if each not in depths:
                        depths[each] = depths[address] + 1
                        unvisited.append(each)
