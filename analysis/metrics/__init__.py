"""Sums a timeline's holds and waits into the figures of a Run. docs/timelines.md gives the rules.

analysis.py drives the rest, one step of the timeline at a time:

totals.py          Counts and sums for each thread and lock.
blame.py           Gives each nanosecond of waiting to the holder of that moment.
blame_tables.py    The tables that blame works with.
overlap.py         Finds where waits and holds meet in time.
readers.py         Shares a wait among the readers that held a lock together.
large_blame.py     Sums the blame when so many threads queue that its table would be too large.
estimates.py       Estimates the stacks of GIL holds that were too short to be sampled.
history.py         Remembers what each thread did lately: it waited, had no CPU, or ran at some stack.
instants.py        Picks moments that stand for a lot of waiting.
wait_places.py     Sums every wait by its stack, and follows who woke whom.
short_waits.py     Estimates the details of the short waits for the GIL that the probes only summed.
holder_states.py   Splits the waiting for a lock by what its holder did meanwhile.
loop_blocks.py     Finds the callbacks that keep an event loop from running.
stalls.py          Finds long holds of the GIL, sleeps with it held, and convoys.
switch_interval.py Tells which switch interval a process had at each time.
rare_events.py     Keeps forks, throws and the like, the snapshots, and what is left open.
labels.py          Keeps the spans that the program has named itself.
unseen_holds.py    Keeps the holds that began before the watching did, which the lock order lacks.
forgetting.py      Drops what has ended from a live analysis.
summary/           Adds the result to a Run.

../timeline defines its own terms, which are used here too. A *period* is the time that the figures cover: the
whole trace, or for a live analysis the time since its last reading. A wait is *settled* once it has been
blamed. A *sighting* is a thread's stack at one time, and a *part* is the piece of a hold that is nearest to
one sighting.
"""
