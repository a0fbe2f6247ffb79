"""The records of a trace, and the file that holds them. docs/format.md gives the bytes.

The tracer writes to a `Sink`, and the analysis reads a `Recording`. Neither knows the other.

Terms:

event       One thing that a thread did. Events are rows of a numpy table.
lock order  A table with a row for each lock that a thread held while it asked for another.
record      Anything else in a trace, such as a Process, a Thread or a Snapshot. Each is a dataclass.
site        A stack with an id, which events refer to.
window      A span of time in which a process was watched at some level. Its record is a Coverage.
gap         A span of time in which something was missed.
chunk       The unit in which a file is written, compressed and checksummed.
cut         The time before which a flight recorder (`--keep-last`) has dropped events.
retained    Kept from before a cut, because what follows depends on it.

Files:

  What a trace holds:
kinds.py            The kinds of lock, and the traits of each.
levels.py           The levels of a recording.
events.py           The columns of events and of the lock order.
records.py          The records.
progress.py         Which threads have not moved between two snapshots.
task_graph.py       The rule for which asyncio tasks wait for each other for good.
idle.py             The rule for what a wait is for, and whether it is idle.
stdlib.py           Which files are the standard library's.
holds.py            The rule by which takes and releases pair up into holds.

  A trace in memory:
recording.py        `Sink` and `Recording`.
recent.py           A Recording that forgets what has ended.
graphs.py           Splits a graph into its parts.
orders.py           Thins a lock order to what can matter.
arrays.py           Fast operations on tables and columns.

  The encoding:
chunks.py           The framing: chunks, their compressed parts, and checksums.
columns.py          Tables as compressed columns.
fields.py           Records as JSON.

  Writing:
writer.py           Writes a trace as it is recorded.
excerpt.py          Copies one span of one process out of a trace.
flight.py           The flight recorder, which keeps only the latest events.
retained.py         What it retains over a cut.
retained_sites.py   The stacks among that.

  Reading:
reader.py           Opens a trace, and streams its events.
preamble.py         Checks that a file is a trace at all.
loader.py           Reads and checks the chunks.
repair.py           Makes what was read consistent.
"""
