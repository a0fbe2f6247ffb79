"""Follows processes over time, and writes what a source reports of them to a Sink.

recorder.py drives the rest:

launch.py, job.py     Start a command, pass signals on to it, and end it.
witness.py            Tells whether a signal went to the whole job, and who sent it.
endings.py            Notes when the job was told to end.
attach.py             Finds the processes of a running job.
tree.py, image.py     The processes and threads that are followed.
notes.py              Keeps the tree up to date, from the source's notes of fork, exec, mmap and exit.
prober.py             Finds each process's interpreter, and has the source probe it.
event_reader.py       Puts events in order, and writes them.
order_writer.py       Writes the lock order.
set_aside.py          Keeps the holds of a thread that has too many for the probes to list.
deep_orders.py        Chooses which requests of such a thread are written.
stack_reader.py       Names the stacks that the source has copied.
snapshot_taker.py     Takes snapshots when a process may hang.
hang_watch.py         Decides from snapshots that aren't written whether a job hangs without any event.
task_sampler.py       Samples asyncio's tasks.
throttling.py         Notes for how long each process's cgroup was throttled.
stops.py              Notes for how long each process was stopped, where the source can't tell.
inherited_locks.py    Checks whether a forked child has freed the locks that it inherited.

An *image* is one program in one process, from a fork or an exec until the next exec or the exit. A launched
Python is *held* while ptrace keeps it at its start, until it has its probes.
"""
