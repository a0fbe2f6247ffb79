"""Finds out what every thread of a process waits for at one moment, through a ProcessView.

builder.py        Puts a Snapshot together, in small pieces of work.
threads.py        Copies each thread's state and stacks.
waits.py          Works out which lock each sleeping thread waits for, and who holds it.
lock_blocks.py    Reads which of Python's locks a thread has taken, and is going to release by itself.
stdlib_waits.py   Reads the waits that the standard library builds in Python: joins and import locks.
roles.py          Reads what a process is for in its job, and its rank.
running.py        Samples the registers of running threads, and copies their stacks.
motion.py         Says of each thread why it waits, and for how long it has got nowhere, with the next three.
stack_shape.py    Describes a Python stack: whose frames it has, and in what loops.
purpose.py        Tells a wait for work from a wait in the middle of work.
stillness.py      Follows a thread that runs or wakes, and stays at one point.
tasks/            Finds out what asyncio's tasks wait for, and who holds that.
dump.py           Finds the live processes for `gilscope dump`, and takes rounds of snapshots of them.
core_dump.py      Takes the one snapshot of a core file.

recorded_waits.py uses the same rules to say what a recorded wait was for.

A *tid* is a thread's id as gilscope sees it. Its *native id* (`ns_tid`) is the one that its own process
sees, which differs in a container; locks and CPython store that one. A holder is *inferred* if it was
worked out from stacks, and not read from the lock or seen by a probe.
"""

from .builder import SnapshotBuilder, SnapshotResult, SnapshotTarget, take_snapshot

__all__ = ["SnapshotBuilder", "SnapshotResult", "SnapshotTarget", "take_snapshot"]
