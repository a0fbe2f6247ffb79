"""Turns a copied stack into named frames. Only files are read, so the process may have ended.

capture.py        A stack as it was copied.
unwind.py         Finds its native frames.
unwind_cache.py   Unwinds stacks that are alike only once.
symbolize.py      Gives a native frame its function, file and line.
primitives.py     Tells from the frames what kind of thing a thread sleeps on.
native_primitives.py   Guesses from symbols whether a bare futex is a lock or a signal.
spins.py          Tells from a running thread's registers whether it spins.
merge.py          The way in: puts native and Python frames in call order, as a Site.

A *capture* is a thread's registers, the bytes of its stack and its Python frames. A *site* is a stack with
names, as the trace stores it. A *primitive* is the kind of lock or wait that a futex serves. A stack is
*cut* if its outer frames are missing. A *run* is the Python frames of one call of the eval loop.
"""
