"""Waits on the standard library's queues, events and conditions, which any Python thread could end.

They all sleep on a bare Lock, so only the waiter's frames tell them apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....tracefile.kinds import Kind
from ....tracefile.records import Need
from ....tracefile.resources import Resource, Scope
from ...cpython.frames import PythonFrame, is_function
from ...stacks.primitives import in_simple_queue
from .waiter import Waiter


def _need(resource: Resource, name: str, scope: Scope = Scope.PYTHON_THREADS) -> Need:
    return Need(resource, name, scope)


FUTURE = _need(Resource.FUTURE, "a future")
POOL_RESULT = _need(Resource.FUTURE, "a task of a multiprocessing pool")
_SEVERAL_FUTURES = _need(Resource.FUTURE, "one of several futures")
_SIMPLE_QUEUE = _need(Resource.QUEUE_ITEM, "a queue.SimpleQueue")

# By file and function: the class that `self` must have, if the name alone doesn't tell, and the need.
_FUNCTIONS: dict[tuple[str, str], dict[str | None, Need]] = {
    ("threading.py", "wait"): {
        "Condition": _need(Resource.CONDITION, "a threading.Condition"),
        "Event": _need(Resource.EVENT, "a threading.Event"),
        "Barrier": _need(Resource.CONDITION, "a threading.Barrier"),
    },
    ("threading.py", "acquire"): {"Semaphore": _need(Resource.CONDITION, "a threading.Semaphore")},
    # The new thread may not be running Python yet.
    ("threading.py", "start"): {None: _need(Resource.CONDITION, "a new thread to start", Scope.THREADS)},
    ("queue.py", "get"): {
        "Queue": _need(Resource.QUEUE_ITEM, "a queue.Queue"),
        "_PySimpleQueue": _SIMPLE_QUEUE,
    },
    ("queue.py", "put"): {None: _need(Resource.QUEUE_ROOM, "a queue.Queue")},
    ("queue.py", "join"): {None: _need(Resource.QUEUE_DONE, "a queue.Queue")},
    ("multiprocessing/queues.py", "_feed"): {
        None: _need(Resource.QUEUE_ITEM, "the buffer of a multiprocessing queue")
    },
    ("concurrent/futures/_base.py", "result"): {None: FUTURE},
    ("concurrent/futures/_base.py", "exception"): {None: FUTURE},
    ("concurrent/futures/_base.py", "wait"): {None: _SEVERAL_FUTURES},
    ("concurrent/futures/_base.py", "as_completed"): {None: _SEVERAL_FUTURES},
    ("multiprocessing/pool.py", "wait"): {"ApplyResult": POOL_RESULT},
    ("multiprocessing/pool.py", "next"): {"IMapIterator": POOL_RESULT},
}
_MAX_DEPTH_FRAMES = 6  # the deepest are Condition.wait, wait_for, Barrier._wait and Barrier.wait


class ObjectWait(NamedTuple):
    """A wait on one of the standard library's objects."""

    need: Need  # as far as the waiter's frames tell
    receiver: int = 0  # the address of the object


def find(waiter: Waiter) -> Sequence[Need] | None:
    """Returns the need of a thread that waits on one of the standard library's objects."""
    wait = object_wait(waiter)
    return (wait.need,) if wait else None


def object_wait(waiter: Waiter) -> ObjectWait | None:
    """Returns the outermost of the standard library's objects that a thread is asleep in."""
    lock = waiter.lock
    if lock is None or lock.kind is not Kind.IDLE or lock.holder or waiter.process.runtime is None:
        return None
    return waiter.thread.once(object_wait, lambda: _read(waiter))


def _read(waiter: Waiter) -> ObjectWait | None:
    references, thread = waiter.process.references, waiter.thread
    if in_simple_queue(thread.top, references.runtime.interpreter):
        return ObjectWait(_SIMPLE_QUEUE)
    found = None
    for frame, _, classes in _waiting_frames(thread.capture.frames):
        receiver = references.local(frame, "self")
        types = references.runtime.objects.type_names(receiver) if receiver else []
        for name, need in classes.items():
            if name is None or name in types:
                found = ObjectWait(need, receiver)
    return found


def need_in_frames(frames: Sequence[PythonFrame], is_in_simple_queue: bool) -> Need | None:
    """Returns the need of a wait whose objects are gone. The depths of its frames tell the classes."""
    found = _SIMPLE_QUEUE if is_in_simple_queue else None
    for _, depth, classes in _waiting_frames(frames):
        needs = list(classes.values())
        # Event.wait calls Condition.wait, and Barrier.wait reaches it through two more frames.
        found = needs[min(depth, len(needs) - 1)] if "Condition" in classes else needs[0]
    return found


def _waiting_frames(
    frames: Sequence[PythonFrame],
) -> Iterator[tuple[PythonFrame, int, dict[str | None, Need]]]:
    """Yields each of the innermost frames that _FUNCTIONS has, with its depth and its entry."""
    inner = [(frame, frame.code) for frame in frames if frame.code][:_MAX_DEPTH_FRAMES]
    if not inner or not is_function(inner[0][1], "threading.py", "wait"):
        return
    library = inner[0][1].file.removesuffix("threading.py")
    for depth, (frame, code) in enumerate(inner):
        file = code.file.removeprefix(library)
        if classes := _FUNCTIONS.get((file, code.name.rpartition(".")[2])):
            yield frame, depth, classes
        elif file != "threading.py":
            return
