"""The wait graph: every wait has someone who can end it. docs/hangs.md gives the rules for users.

graph.py     The nodes and links, and which threads can go on.
links.py     Who could end each kind of wait.
moments.py   Cuts a run's snapshots into moments, with one graph for each.
hangs.py     Finds the causes among the threads that can't go on.
chains.py    Follows a long wait to its root.
wording.py   Puts threads and their waits into words.
             lock_deadlocks.py and other_deadlocks.py word deadlocks.
tasks.py     Puts asyncio's tasks into words. task_findings.py finds their deadlocks and stalls.

A *node* is one thread at one moment, and a *link* is one thing that it waits for, with its *releasers*: those
who could end that wait. A thread is *blocked* if only a releaser can wake it, and *stuck* if none of its
releasers can go on either. It is *trapped* if that holds without any inference about who will release what.
A *hang* is the smallest set of stuck threads that explains itself, and the other
stuck threads that lead to it are its *victims*. An *idle* thread waits for work, which is healthy.
"""
