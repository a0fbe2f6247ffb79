"""Finds the cycles in the order in which locks were taken, and rates them.

edges.py         Builds the graph from a Run's order rows.
search.py        Finds the cycles, each with its worst orders.
cycles.py        Searches for those of more than two locks.
twins.py         Tells which locks of different processes stand for one.
joined.py        Finds the cycles whose sides were in different processes.
classes.py       Tells from the code that takes two locks whether they are one member of one class.
severity.py      Rates one cycle as an error, a warning or info.
initializers.py  Finds the one-time initializers that could lose the GIL, though they kept it.

An *edge* A -> B is a blocking request for B by a thread that held A, and an *order* is one way in which an
edge was made: by one thread, at one pair of stacks. A *side* is the order chosen for one edge of a cycle, and
a *joint* is a side with the next one, which holds what it asks for. A *gate* is a further lock that two sides
both held, so that they can't run at the same time. A *guard* is the lock around a one-time initializer. A
*taker* is the function that takes a lock, past any wrappers.
"""
