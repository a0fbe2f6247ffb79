"""Finds out what asyncio's tasks wait for, and who could end each wait. docs/hangs.md gives the rules.

watcher.py    Reads one process's tasks again and again, and knows for how long each has waited.
dumping.py    Reads them for `gilscope dump`.
crowds.py     Chooses which of very many tasks to read whole.
waits.py      Tells from a task's frames what it waits for, and whether it is idle.
holders.py    Finds the tasks that hold a lock or a slot, which asyncio doesn't record.
blocks.py     Reads which `with` blocks a task is in, and what it has taken.
timeouts.py   Finds the timers that would break a cycle of tasks.
rescuers.py   Finds the code that could break one, by cancelling a task or by releasing a lock.
summing.py    Puts together the tasks that are alike.

A *reading* is one pass over a process's tasks. A task's *await chain* is its stack: its coroutine, the one
that this awaits, and so on. A *primitive* is an asyncio lock, semaphore, queue, condition or event. A
*crowd* is many tasks that are alike. A few of them are *read whole*, and one of those stands for the rest.
"""
