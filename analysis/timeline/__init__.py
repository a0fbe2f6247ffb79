"""Turns one recording's events into holds and waits, a batch at a time. docs/timelines.md gives the rules.

stream.py drives the rest:

numbering.py          Gives processes, threads and sites dense numbers.
locks.py              Gives locks numbers, and sums short-lived ones into groups.
stretches.py          Says when each process was watched.
order_selection.py    Chooses the rows of a very large lock order that the analysis needs.
uncontended.py        Sets aside the holds that nobody waits for, since a sum is all that they need.
holds.py              Pairs takes and releases into holds.
waits.py              Joins sleeps into waits.
earlier_holds.py      Adds the hold of a GIL that began before the watching did.
earlier_waits.py      Adds the waits that began before the watching did.
intervals.py          Reads the events a second time, for the views that draw each hold and wait.
gilstate.py           Pairs PyGILState_Ensure and PyGILState_Release, for that second pass.
samples.py            Reads the samples of stacks again, for the same views.

These serve all of them, and ../metrics too:

rows.py, tables.py    Tables with typed columns, and the tables that pass from one file to another.
arrays.py             Sorts, searches and sums over columns.
renumbering.py        Translates from one set of numbers to another.

A *site* is a stack. A *number* is a small index that stands for a process, thread, site or lock, in place of
the recording's id. A *stretch* is a part of a process's life in which a level was on and no event was lost.
A *step* is the work on one batch of events, and what it leaves *unfinished* is put in front of the next
batch. A *signal* is a lock that is used to wake threads and not to exclude them, so its waits are idle.
Times are nanoseconds from the recording's start.
"""
