"""Gets events from eBPF: loads the programs of bpf/, and sets uprobes for one process at a time.

source.py is the way in. engines/ loads the programs, kernel.py holds their maps, sites/ finds the
instructions to probe, probing.py keeps one process's uprobes, and overhead.py opens and closes its windows.
cpu_events.py runs the timer and reports mappings, which notes.py merges with the probes' own notes.
btf.py reads the kernel's types, and interrupts.py finds in them what tells an interrupt from a task.
A *link* is the file descriptor that keeps a program attached, and a *plan* lists the probes for each binary.
"""
