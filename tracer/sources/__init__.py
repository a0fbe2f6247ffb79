"""Provides the events of a recording.

A *source* watches processes from the inside, and writes raw records to rings. `source.py` is all that the
recorder knows of one, `abi.py` has the layout of the records, and `registry.py` picks the source for an
`--engine`. To add a source, implement `Source` in a package beside `ebpf/`, and add its row to the registry.

`start_hold.py` holds a launched Python at its start, and `helpers.py` starts the recorder's helper processes.

Terms, beyond those of the probes in bpf/__init__.py:

engine   A value of `--engine`. A source may have several, as eBPF has two ways to load its programs.
follow   To know of a process's forks, execs and exit. A child of a followed process is followed too.
probe    To watch a followed process's locks, which needs a known interpreter.
key      A source's number for an image, which is one program in one process.
"""
