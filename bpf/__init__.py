"""Holds the eBPF probes: their C source, which BCC compiles, and the objects that the other engines load.

preload/ has the library that runs the same handlers inside a job, with no eBPF.

The probes run in the kernel, on the threads of the traced processes. They write records to rings, and the
*recorder*, which is gilscope's own process, reads them.

Terms:

hit      One run of a probe, on one thread.
step     The work that a hit's handler plans, such as sending an event or a stack. `run_step()` does it.
image    One program in one process, from a fork or an exec until the next exec or the exit.
target   An image that runs a Python interpreter.
window   A span of time in which a target has the uprobes of the level `gil` or `locks`. The overhead limit
         closes and opens windows. What a thread held in one window is forgotten in the next.
token    The number that one set of uprobes shares. A hit counts only while its target has that token, so a
         set takes effect, and ends, all at once.
site     A hash of where a thread is. An event has a site in place of a stack.
capture  The stack of a site. It is sent when the site is new.
birth    A number that tells a lock from others that have lived at the same address.
hold     One lock that one thread holds, with when and where it was taken. A thread's holds are its held set.
         The probes *list* a few of them, and *set aside* the others, which the recorder then keeps.
order    A blocking request for a lock, with the thread's held set at that moment.
note     A record about a process, a thread or a mapping. Notes have a ring of their own.

Files (each header includes what it uses):

gilscope.bpf.c  The maps and the programs' entry points, for every engine.
gilscope.h      The records and the map values. Python reads their layout from this file.
build.py        Compiles the objects and the library.

  What the programs run:
uprobes.h       Finds out what a uprobe's hit means.
calls.h         Sends each watched call to its handler.
scheduler.h     Follows sleeps, wake-ups and preemption.
wakers.h        Tells a wake-up by a thread from one by an interrupt.
timer.h         Samples the threads that run.
processes.h     Follows fork, exec and exit.
notes.h         Sends notes.
signals.h       Handles signals.
queries.h       Answers the recorder's questions about namespaces and registers.

  Handlers, which plan a step:
gil.h           The GIL, finalization and critical sections.
locks.h         glibc's mutexes, condition waits and read-write locks.
pylocks.h       Python's locks and semaphores.
balance.h       Notices when their holds are missed.
lifetimes.h     The making and the destruction of locks.
initializers.h  What one-time initializers do with the GIL.
labels.h        The program's own labels.
waits.h         Sleeps, and the lock that a futex wait is for.
short_waits.h   Sums short waits for the GIL, under a limit on overhead.

  Steps:
plan.h          What a handler can ask for.
steps.h         Runs a step.
holds.h         The identity of locks, and held sets.
orders.h        When an order is sent.
sites.h         How a site is worked out.
stacks.h        How a stack is captured.
descriptors.h   What sorts of file a captured wait is for.
events.h        The context of a hit, and how an event is sent.

  What they all rest on:
threads.h       Finds the current thread and its ids.
python.h        Reads CPython's objects.
glibc.h         The layout of glibc's locks.
cpu.h           Each CPU's registers and system call numbers.
memory.h        Reads single values from memory.
hash.h          The hash function.
maps.h          Declares the functions that use maps and rings.
helpers.h       Declares the kernel's helpers, in place of libbpf's header.
types.h         Integer types.
"""
