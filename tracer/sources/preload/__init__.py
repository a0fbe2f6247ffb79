"""Watches a launched job through a library that is preloaded into it. That needs no privileges.

bpf/preload/ is the library. It runs inside the job, so nothing that it shares with the recorder is trusted.

source.py        Implements the Source.
memory.py        Makes the shared memory, and lays it out.
rings.py         Reads the rings in it.
checks.py        Decides whether a record is well formed.
tables.py        Finds an entry in one of the library's tables.
descriptions.py  Tells the library about each build of Python.
members.py       Finds the job's processes in /proc.
notes.py         Makes one story of what /proc and the library say about them.
probes.py        Answers the recorder's questions about one image.
"""
