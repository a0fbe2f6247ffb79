"""Reads CPython's structures, for each supported version, from a process's memory and binaries.

interpreter.py     Finds a process's CPython, with its version and layout.
layout.py          The offsets that gilscope needs.
versions.py        Their values in each version.
debug_offsets.py   The offsets that a build of 3.13 or later gives itself.
runtime.py         Interpreters, GILs, thread states and frames.
objects.py         Strings, numbers, dicts, instances and code objects.
references.py      Follows references from variables, attributes, closures and containers.
bulk.py            Reads many objects of one kind at once.
mentions.py        Finds the names in a function's code, and the objects that they lead to.
frames.py          The records of a copied frame and its code.
code_tables.py     A code object's tables of lines and exception handlers.
locks.py           Finds the Python lock behind a futex, and reads a frame's value stack.
semaphores.py      Finds and reads multiprocessing's locks and semaphores.
tasks.py           Finds asyncio's tasks, and the chain of coroutines that each is in.
task_table.py      Reads in bulk where each of very many tasks is.
task_layouts.py    The offsets that those two need, in each version.
global_names.py    Tells which global variable a name on a source line means.
lock_names.py      Names a lock by the source line that takes it.
loops.py           Finds the loop around a source line, and tells what shape it has.
loans.py           Reads from a function's source what it takes, and is to give back.
fingerprint.py     Hashes the values in a frame, to tell two visits to one instruction apart.
builtin_types.py   Finds a built-in type's C functions in a binary without symbols.

A *layout* says where one build keeps each field. A *thread state* is a PyThreadState. A *native id* is a
thread's id as its own process sees it. An *entry frame* marks where C code called the eval loop. The
*parking lot* is where threads sleep from 3.13 on, when they wait for a PyMutex or an event.
"""
