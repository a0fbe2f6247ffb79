"""Finds the instructions to put uprobes on, by reading the binaries. plan.py is the way in.

Terms:

probe site   An instruction that gets a uprobe. It is unrelated to a trace's Site, which is a stack.
op           What a hit on a probe means to the BPF program, such as "a mutex is being locked".
hint         How the BPF program must read the arguments or the result there.
result       A probe where a function returns. It takes the place of a uretprobe, which could harm the target.
emulated     The kernel carries out the probed instruction itself. That is cheaper than to single-step it.

Files:

plan.py      Returns a binary's probes in the order of attaching, and remembers them.
libc.py      The functions to probe in glibc.
python.py    Those in the interpreter.
pythread.py  Those for its PyThread locks, from 3.15.
cxx.py       Those in a C++ runtime.
choice.py    Chooses the instructions within a function.
copies.py    Those in the copies of a function that the compiler has inlined.
ops.py       `Op`, `Hint` and `Probe`.
"""
