"""The things that a thread can wait on, other than the locks of kinds.py, with one row of traits for each.

The numbers are part of the file format: add to them, and never renumber.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

DEFAULT_STALL_S = 5.0  # how long one wait or one call may last before it is a stall


class Resource(IntEnum):
    """What a thread waits for."""

    OTHER = 0  # a terminal, a disk, a device, or a system call that we don't know
    TIME = 1  # a sleep
    SIGNAL = 2
    PIPE_DATA = 3
    PIPE_ROOM = 4  # the pipe is full
    SOCKET_DATA = 5
    SOCKET_ROOM = 6  # the socket's buffers are full
    CLIENT = 7  # a connection to a socket that it listens on
    SERVER = 8  # its own connect() to succeed, or the other end of a FIFO to be opened
    CHILD = 9  # the end of a child process
    FILE_LOCK = 10
    SHARED_LOCK = 11  # a semaphore that processes share and use as a lock
    SHARED_SIGNAL = 12  # any other semaphore or futex that processes share
    NATIVE = 13  # a condition or a futex of a native library, whose holder can't be read
    SPIN = 14  # the same, in a loop on the CPU
    FUTURE = 15  # the result of a task that a pool of threads or processes is to run
    EVENT_LOOP = 16  # the result of a coroutine that an event loop has yet to start
    QUEUE_ITEM = 17
    QUEUE_ROOM = 18  # the queue is full
    QUEUE_DONE = 19  # all of a queue's tasks to be done
    EVENT = 20
    CONDITION = 21  # also a threading.Semaphore or a Barrier
    WORLD_STOP = 22  # without a GIL: the other threads to stop
    WORLD_START = 23  # and the thread that stopped them to let them go on
    TASK_LOCK = 24  # an asyncio.Lock
    SLOT = 25  # one of a pool's places, which its holder gives back: of an asyncio.Semaphore, say
    TASK = 26  # the end of one or several asyncio tasks

    @property
    def traits(self) -> ResourceTraits:
        return TRAITS[self]


class Scope(IntEnum):
    """Who could end a wait, besides the releasers that it lists."""

    OUTSIDE = 0  # something that we don't watch: another host, a user, a timer, a process outside the job
    NOBODY = 1
    PYTHON_THREADS = 2  # any other thread of the process that runs Python
    THREADS = 3  # any other thread of the process


class Purpose(IntEnum):
    """Why a thread waits, as far as the shape of its stack shows."""

    WORKING = 0  # it is in the middle of its work
    IDLE = 1  # it waits for work, or for the order to stop
    HOUSEKEEPING = 2  # it goes round one timed sleep, and has nothing to do after that loop


@dataclass(frozen=True, slots=True, kw_only=True)
class ResourceTraits:
    """What is true of every wait for one resource."""

    goal: str  # completes "waits for ...". {} stands for the name of the thing.
    brings_work: bool = False  # an idle thread may wait on it for its next task
    owed: bool = False  # its releaser has taken or promised it, so the wait is meant to be short
    held_by_task: bool = False  # an asyncio task takes it, and is to give it back


TRAITS = {
    Resource.OTHER: ResourceTraits(goal="{}", brings_work=True),
    Resource.TIME: ResourceTraits(goal="a sleep to end", brings_work=True),
    Resource.SIGNAL: ResourceTraits(goal="a signal", brings_work=True),
    Resource.PIPE_DATA: ResourceTraits(goal="data on {}", brings_work=True),
    Resource.PIPE_ROOM: ResourceTraits(goal="room in {}, which is full", owed=True),
    Resource.SOCKET_DATA: ResourceTraits(goal="data on {}", brings_work=True),
    Resource.SOCKET_ROOM: ResourceTraits(goal="room in {}, which is full", owed=True),
    Resource.CLIENT: ResourceTraits(goal="a client on {}", brings_work=True),
    Resource.SERVER: ResourceTraits(goal="the other end of {}"),
    Resource.CHILD: ResourceTraits(goal="the end of {}"),
    Resource.FILE_LOCK: ResourceTraits(goal="the lock on {}", owed=True),
    Resource.SHARED_LOCK: ResourceTraits(goal="{}", brings_work=True, owed=True),
    Resource.SHARED_SIGNAL: ResourceTraits(goal="{}", brings_work=True),
    Resource.NATIVE: ResourceTraits(goal="{}", brings_work=True),
    Resource.SPIN: ResourceTraits(goal="{}", brings_work=True),
    Resource.FUTURE: ResourceTraits(goal="the result of {}", owed=True),
    Resource.EVENT_LOOP: ResourceTraits(goal="a coroutine that {} has yet to run", owed=True),
    Resource.QUEUE_ITEM: ResourceTraits(goal="an item from {}", brings_work=True),
    Resource.QUEUE_ROOM: ResourceTraits(goal="room in {}, which is full", owed=True),
    Resource.QUEUE_DONE: ResourceTraits(goal="all tasks of {} to be done", owed=True),
    Resource.EVENT: ResourceTraits(goal="{} to be set", brings_work=True),
    Resource.CONDITION: ResourceTraits(goal="{}", brings_work=True),
    Resource.WORLD_STOP: ResourceTraits(goal="all other threads to stop", owed=True),
    Resource.WORLD_START: ResourceTraits(goal="the end of {}", owed=True),
    Resource.TASK_LOCK: ResourceTraits(goal="{}", owed=True, held_by_task=True),
    Resource.SLOT: ResourceTraits(goal="a slot of {}", owed=True, held_by_task=True),
    Resource.TASK: ResourceTraits(goal="the end of {}"),
}
