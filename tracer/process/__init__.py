"""Reads a process: its threads, memory, mappings and files.

The packages above read a process only through these interfaces:

view.py                ProcessView: threads, registers, memory, mappings and descriptors.
host.py                Host: the open files, sockets and file locks that lie between processes.
memory.py              Memory: bytes by address.
space.py               AddressSpace: which binary lies at which address.
root.py                Root: opens files by the process's own paths.

These implement them for a running process:

live.py                LiveProcess and LiveMemory.
live_host.py           LiveHost.
socket_tables.py       Which socket is connected to which.
live_space.py          LiveAddressSpace, which follows mmap, fork and exec.
mapped_files.py        Lists a process's mappings, and opens the files behind them.
procfs.py              Parses /proc. It also finds processes, their parents and their names.
cgroups.py             For how long its CPU quota has kept a process from running.
sleep_clock.py         When a sleeping thread last ran.

And these for a core file:

core.py                CoreProcess and CoreMemory.
core_file.py           Parses the file.
core_space.py          CoreSpace, which finds the binaries and checks them.

glibc.py               Where glibc keeps a thread's id and a lock's owner.
capabilities.py        Which capabilities gilscope itself has.
yama.py                Which processes the kernel's Yama module keeps gilscope from reading.
spare_descriptors.py   Whether gilscope itself has file descriptors to spare.

A *module* is a binary as one process has loaded it. Its *bias* is what the loader added to the binary's
own addresses. A process's *root* is the folder that it sees as "/".
"""
