"""All that touches a live process. Each package may import only those below it in this list.

recording/   Follows processes over time, and writes what they do to a Sink.
sources/     Where a recording's events come from. The only source today is eBPF.
snapshot/    What every thread of a process waits for, at one moment.
stacks/      Turns a copied stack into named frames.
cpython/     CPython's structures, version by version.
process/     Reads a process: its threads, memory, mappings and files.
binary/      Reads ELF files: symbols, unwind tables, source lines and machine code.
"""
