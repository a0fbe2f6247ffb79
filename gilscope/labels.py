"""`gilscope.label`, which names a span of a thread's time. bpf/labels.h reads the messages that it sends."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .base.errors import GilscopeError

_MARK = b"\0gilscop"
_HEAD = struct.Struct("=8sqQ")  # the mark, a hash of the text, and how many labels the thread is in
_REPEAT_ORDERS, _TAKE_SNAPSHOTS = 0xFFFFFFFF, 0xFFFFFFFE  # requests, in place of that number
_MAX_TEXT_BYTES = 500

_send = ctypes.PyDLL(None).a64l  # PyDLL keeps the GIL, so a label doesn't change which thread runs


class _Open(threading.local):
    def __init__(self) -> None:
        self.texts: dict[object, bytes] = {}  # the innermost last. Tasks may leave theirs in any order.


_open = _Open()


@contextmanager
def label(name: str) -> Iterator[None]:
    """Names what the calling thread does in a `with` block, or in each call of a function that it decorates.

    A recording shows the name on the timeline, and in the evidence of findings from that time.
    """
    if not isinstance(name, str):
        raise GilscopeError(f"A label can't be {name!r}.", 'Give it a name: gilscope.label("load").')
    texts, token = _open.texts, object()
    texts[token] = name.encode(errors="backslashreplace")[:_MAX_TEXT_BYTES]
    announce()
    try:
        yield
    finally:
        del texts[token]
        announce()


def announce() -> None:
    """Tells a recorder, if there is one, which label the calling thread is in."""
    texts = _open.texts
    text = next(reversed(texts.values()), b"")
    _send(_HEAD.pack(_MARK, hash(text), len(texts)) + text)


def repeat_orders() -> None:
    """Has this process's lock orders recorded again from now on. Each is otherwise sent only while new."""
    _send(_HEAD.pack(_MARK, 0, _REPEAT_ORDERS))


def ask_for_snapshots() -> None:
    """Has the recorder take two rounds of snapshots. tracer/recording/event_reader.py looks out for this."""
    _send(_HEAD.pack(_MARK, 0, _TAKE_SNAPSHOTS))
