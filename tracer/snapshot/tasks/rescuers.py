"""Finds the code that can still run beside a cycle of tasks, and that could break it.

Any task, callback or thread may cancel a task, or release a lock or a semaphore that it never acquired.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Hashable, Iterator

from ....tracefile.records import Frame
from ...cpython.frames import Code
from ...cpython.loans import Sources
from ...cpython.mentions import MentionReader, Mentions
from ...cpython.tasks import TaskReader
from .timeouts import Timers, stuck_among
from .waits import Waiter, is_standard, is_users

_MAX_CANCELLERS = 4  # in a snapshot
_MAX_AT_ONE_PLACE = 16  # frames or callbacks that are read. They differ only in their variables.


def find_rescuers(
    waiters: list[Waiter], reader: TaskReader, sources: Sources, timers: Timers, states: list[int]
) -> Generator[None, None, tuple[Frame, ...]]:
    """Opens the inferred waits that such code may end, and returns the functions that call `cancel`."""
    stuck = stuck_among(waiters)
    tasks = {each.task.address for each in stuck}
    unproven = {each.primitive for each in stuck if each.wants_hold and each.inferred}
    cancellers: dict[Code, None] = {}
    released: set[int] = set()
    for code, names, objects in _living_code(waiters, tasks, reader, timers, states) if stuck else ():
        # Libraries cancel their own timers and tasks all the time.
        if "cancel" in names and (is_users(code) or not tasks.isdisjoint(objects)):
            cancellers[code] = None
        if "release" in names and not sources.only_gives_back(code):
            released |= unproven & objects
        yield
    for waiter in stuck:
        waiter.open |= waiter.primitive in released
    found = (Frame(code.name, code.file, code.first_line, python=True) for code in cancellers)
    return tuple(found)[:_MAX_CANCELLERS]


def _living_code(
    waiters: list[Waiter], stuck: set[int], reader: TaskReader, timers: Timers, states: list[int]
) -> Iterator[Mentions]:
    references, runtime, counts = reader.references, reader.references.runtime, Counter[Hashable]()
    mentions = MentionReader(references, is_users)

    def is_worth_reading(code: Code | None, place: Hashable) -> bool:
        counts[place] += 1
        return code is not None and counts[place] <= _MAX_AT_ONE_PLACE and not is_standard(code)

    living = [each.task for each in waiters if each.task.address not in stuck]
    frames = [frame for task in living for frame in task.frames]
    loop_threads = {reader.thread_of(each.task.loop) for each in waiters if each.task.address in stuck}
    for state in set(states) - {thread[1] for thread in loop_threads if thread}:
        frames += runtime.frames(state)[0]
    for frame in frames:
        if is_worth_reading(frame.code, frame[:2]):
            yield from mentions.of_frame(frame)
    callbacks = reader.callbacks(each for task in living for each in (task.address, task.future))
    for function, receiver in [*timers.calls, *callbacks]:
        for address in references.only(references.words_in(function), "code"):
            if is_worth_reading(runtime.objects.code(address), address):
                yield from mentions.of_function(function, receiver)
