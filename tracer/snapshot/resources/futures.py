"""Waits for the result of a task, and which thread is to give it: a pool's, or an event loop's.

A future doesn't know who has its task. So the pools and the loops are asked which futures they have.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from ....tracefile.kinds import Kind
from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ....tracefile.stdlib import is_threading
from ...cpython.bulk import MANY, BulkReader, column, distinct
from ...cpython.frames import PythonFrame, is_function
from ..threads import ThreadCopy
from .python_objects import FUTURE, POOL_RESULT, object_wait
from .waiter import Surroundings, Waiter

_MAX_RELEASERS = 128  # that every waiter lists. Of a larger pool, only the first waiter lists the workers.
_MAX_TASKS = 1_000_000  # of each pool or loop
_BEYOND_LIMIT = Need(
    Resource.FUTURE, f"a task that is not among the first {_MAX_TASKS:,} of any queue", beyond_limit=True
)
_THREAD_TASK = "a task of a ThreadPoolExecutor"
_LOOP_TYPES = ("BaseEventLoop", "Loop")  # asyncio's, and what others call theirs


def find(waiter: Waiter) -> Sequence[Need] | None:
    """Returns the need of a thread that waits for a future, or for a result of a multiprocessing pool."""
    wait = object_wait(waiter)
    if wait is None or wait.need.resource is not Resource.FUTURE:
        return None
    process = waiter.process
    owners = process.once(_Owners, lambda: _Owners(process, waiter.thread))
    if wait.need is POOL_RESULT:
        return (owners.of_pool_result(wait.receiver),)
    if wait.need is FUTURE and (need := owners.of_future(wait.receiver)):
        return (owners.listed_once(need, waiter.thread),)
    if wait.need is FUTURE and owners.has_unread_tasks:
        return (_BEYOND_LIMIT,)
    others = tuple(each for each in owners.busy if each.tid != waiter.thread.task.tid)
    return (replace(wait.need, releasers=others, inferred=bool(others)),)


class _Owners:
    """Knows which threads have which futures, for one snapshot. Each kind is read when first needed."""

    def __init__(self, process: Surroundings, first_waiter: ThreadCopy) -> None:
        self._process, self._references = process, process.references
        self._first_waiter, self._bulk = first_waiter, BulkReader(process.references)
        self._listed_by: dict[int, int] = {}  # a tid, by the id of the need that it has listed
        self.has_unread_tasks = False

    def of_future(self, future: int) -> Need | None:
        """Returns the need of a wait for this future, if its owner can be found."""
        return (
            self._running.get(future)
            or self._queued.get(future)
            or self._in_process_pools.get(future)
            or self._in_loops.get(future)
            or self._started_coroutine(future)
            or self._without_workers.get(future)
        )

    def listed_once(self, need: Need, thread: ThreadCopy) -> Need:
        """Returns the need, or for a large pool a reference to the first thread that had the same."""
        first = self._listed_by.setdefault(id(need), thread.task.tid)
        is_repeated = len(need.releasers) > _MAX_RELEASERS and first != thread.task.tid
        return Need(need.resource, need.name, same_as=first) if is_repeated else need

    def of_pool_result(self, result: int) -> Need:
        """Returns the need of a wait for a multiprocessing pool's ApplyResult or iterator."""
        handler = self._result_handlers.get(self._references.attribute(result, "_cache"))
        return self._need(POOL_RESULT.name, [handler]) if handler else POOL_RESULT

    @cached_property
    def busy(self) -> list[Releaser]:
        """Some of the pools' threads that have a task."""
        needs = chain(self._running.values(), self._in_process_pools.values())
        return list(dict.fromkeys(each for need in needs for each in need.releasers))[:_MAX_RELEASERS]

    def _need(self, name: str, threads: Sequence[ThreadCopy], resource: Resource = Resource.FUTURE) -> Need:
        releasers = tuple(Releaser(self._process.view.pid, thread.task.tid) for thread in threads)
        return Need(resource, name, Scope.NOBODY, releasers)

    def _frames_in(self, file: str, *functions: str) -> Iterator[tuple[ThreadCopy, PythonFrame]]:
        """Yields each thread that is in one of these functions, with its innermost such frame."""
        for thread in self._process.threads:
            if frame := thread.once((file, functions), partial(_innermost, thread, file, functions)):
                yield thread, frame

    def _first_items(self, queue: int) -> Sequence[int]:
        """Returns the items of a queue as far as the limit, and takes note if there are more."""
        self._references.runtime.memory.allow(32 * self._references.length(queue, _MAX_TASKS))
        self.has_unread_tasks |= self._references.length(queue, _MAX_TASKS + 1) > _MAX_TASKS
        return self._references.items(queue, _MAX_TASKS)

    def _futures_of(self, work_items: int) -> list[int]:
        """Returns the futures in an executor's queue or dict of work items."""
        items = self._bulk.only(self._first_items(work_items), "_WorkItem")[::-1]  # The first are soon gone.
        if len(items) < MANY:
            return [self._references.attribute(item, "future") for item in items]
        first = self._references.attribute(items[0], "future")
        futures: list[int] = self._bulk.attributes(column(items), "future", first).tolist()
        return futures

    @cached_property
    def _workers(self) -> list[tuple[ThreadCopy, int, int]]:
        """Each worker of a ThreadPoolExecutor, with its work queue and the future that it has, or 0."""
        references = self._references

        def read(thread: ThreadCopy, frame: PythonFrame) -> tuple[int, int]:
            def variables() -> tuple[int, int]:
                item = references.local(frame, "work_item")
                return references.local(frame, "work_queue"), item and references.attribute(item, "future")

            return thread.once("work_item", variables)

        frames = self._frames_in("concurrent/futures/thread.py", "_worker")
        return [(thread, *read(thread, frame)) for thread, frame in frames]

    @cached_property
    def _starting(self) -> list[ThreadCopy]:
        """The new threads that have yet to reach their own function. Each may be a worker of any pool."""
        return [
            thread
            for thread in self._process.threads
            if thread.states
            and (thread.call is None or thread.kind in (Kind.GIL, Kind.WORLD))
            and thread.task.tid != self._process.view.pid
            and all(is_threading(frame.code.file) for frame in thread.capture.frames if frame.code)
        ]

    @cached_property
    def _running(self) -> dict[int, Need]:
        return {future: self._need(_THREAD_TASK, [thread]) for thread, _, future in self._workers if future}

    @cached_property
    def _queued(self) -> dict[int, Need]:
        workers = defaultdict(list)
        for thread, queue, _ in self._workers:
            workers[queue].append(thread)
        found: dict[int, Need] = {}
        for queue, threads in workers.items():
            found |= dict.fromkeys(
                self._futures_of(queue), self._need(_THREAD_TASK, threads + self._starting)
            )
        return found

    @cached_property
    def _without_workers(self) -> dict[int, Need]:
        """The futures in work queues whose workers are all gone, as they are in a forked child."""
        references, view = self._references, self._process.view
        # A worker may have started since the threads were read.
        if not view.is_forked() or set(view.thread_ids()) - {each.task.tid for each in self._process.threads}:
            return {}
        registry = references.global_variable("concurrent.futures.thread", "_threads_queues")
        if not registry:
            return {}
        # Newer versions empty that registry in a forked child.
        executors = references.only(self._near_waiter, "ThreadPoolExecutor")
        queues = {
            *references.items(references.attribute(registry, "data")),
            *(references.attribute(executor, "_work_queue") for executor in executors),
        } - {queue for _, queue, _ in self._workers}
        need = self._need(_THREAD_TASK, self._starting)
        return {future: need for queue in queues for future in self._futures_of(queue)}

    @cached_property
    def _near_waiter(self) -> list[int]:
        """The executors and loops that the first waiter's variables lead to. One search is all we afford."""
        frames, wanted = self._first_waiter.capture.frames, ("ThreadPoolExecutor", *_LOOP_TYPES)
        return self._first_waiter.once("owners", lambda: list(self._references.search(frames, wanted)))

    @cached_property
    def _in_process_pools(self) -> dict[int, Need]:
        references, file = self._references, "concurrent/futures/process.py"
        found: dict[int, Need] = {}
        for thread, frame in self._frames_in(file, "run", "_queue_management_worker"):
            items = references.local(frame, "pending_work_items")  # on 3.8
            items = items or references.attribute(references.local(frame, "self"), "pending_work_items")
            need = self._need("a task of a ProcessPoolExecutor", [thread])
            found |= dict.fromkeys(self._futures_of(items), need)
        return found

    @cached_property
    def _result_handlers(self) -> dict[int, ThreadCopy]:
        """The thread that hands out each multiprocessing pool's results, by the pool's table of jobs."""
        frames = self._frames_in("multiprocessing/pool.py", "_handle_results")
        return {cache: thread for thread, f in frames if (cache := self._references.local(f, "cache"))}

    @cached_property
    def _loops(self) -> dict[int, ThreadCopy]:
        """The thread of each event loop that is running."""
        references, runtime = self._references, self._references.runtime
        frames = self._frames_in("asyncio/base_events.py", "run_forever")
        found = {references.local(frame, "self"): thread for thread, frame in frames}
        # A loop that is written in C has no frame, but it keeps the pthread_t of the thread that runs it.
        others = references.only(self._near_waiter, *_LOOP_TYPES)
        for _, frame in self._frames_in("asyncio/runners.py", "run"):
            others.append(references.local(frame, "loop"))
            others.append(references.attribute(references.local(frame, "self"), "_loop"))
        if others := [loop for loop in others if loop and not references.is_a(loop, "BaseEventLoop")]:
            threads = {
                runtime.pointer(state + runtime.layout.tstate_thread_id): thread
                for thread in self._process.threads
                for state in thread.states
            }
            for loop in others:
                if len(pthreads := (threads.keys() - {0}) & set(references.words_in(loop))) == 1:
                    found[loop] = threads[pthreads.pop()]
        return found

    @cached_property
    def _in_loops(self) -> dict[int, Need]:
        """The futures of run_coroutine_threadsafe whose callbacks are still in a loop's ready queue."""
        references = self._references
        found: dict[int, Need] = {}
        for loop, thread in self._loops.items():
            queues = references.only(references.fields(loop), "collections.deque")
            handles = column([handle for queue in queues for handle in self._first_items(queue)])
            callbacks = distinct(self._bulk.fields(handles)).tolist()
            futures = self._bulk.only(self._kept_by(callbacks, "asyncio/tasks.py", "callback"), "Future")
            found |= dict.fromkeys(futures, self._need("an event loop", [thread], Resource.EVENT_LOOP))
        return found

    def _started_coroutine(self, future: int) -> Need | None:
        """Returns the need for a future that asyncio has chained to one of a loop's own."""
        callbacks = self._references.items(self._references.attribute(future, "_done_callbacks"), _MAX_TASKS)
        # asyncio.wrap_future chains them the other way, and gives the future another callback.
        kept = self._kept_by(callbacks, "asyncio/futures.py", "_call_check_cancel")
        threads = [self._loops[each] for each in kept if each in self._loops]
        return self._need("a coroutine in an event loop", threads) if threads else None

    def _kept_by(self, callbacks: Sequence[int], file: str, name: str) -> list[int]:
        """Returns what the closures hold of the callbacks that are this function of the standard library."""
        references = self._references
        functions = column(self._bulk.only(callbacks, "function"))
        fields = self._bulk.fields(functions)
        codes = self._bulk.only(fields.tolist(), "code")
        wanted = [
            each for each in set(codes) if is_function(references.runtime.objects.code(each), file, name)
        ]
        rows = np.flatnonzero(np.isin(fields, wanted)) % max(1, len(functions))
        kept: list[int] = self._bulk.closures(functions[rows]).tolist()
        return kept


def _innermost(thread: ThreadCopy, file: str, functions: Sequence[str]) -> PythonFrame | None:
    return next((frame for frame in thread.capture.frames if is_function(frame.code, file, *functions)), None)
