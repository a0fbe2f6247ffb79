"""Holds the C source of the library that `--engine preload` puts into a job.

It stands in front of the functions that eBPF would probe, and runs the handlers of the folder above, so each
rule is written once. Their terms hold here too. Records go into memory that it shares with the recorder.

preload.c     Starts the library, if the program is Python.
shared.h      The memory that is shared with the recorder. Python reads its layout from this file.
versions.map  Keeps programs that use glibc's oldest conditions and posix_spawn away from the wrappers.

  Wrappers:
gil.h         The GIL.
locks.h       glibc's locks.
c11.h         The locks of C11.
python.h      The methods of Lock and RLock, and some of the interpreter's exported functions.
cxx.h         The guards of static variables, operator delete and throws.
threads.h     The start and the end of threads.
images.h      fork, exec and exit.
children.h    Keeps the library from a program that could not load it.
crashes.h     Fatal signals, and the job's own handlers for them.
libc.h        Bare futexes, labels, seccomp, limits and unmapping.
bindings.h    Leads to the wrappers the lookups that would pass them by, such as with RTLD_DEEPBIND.

  What they rest on:
recorder.h    Lets the recorder read the process, and waits for it to describe a new build.
hits.h        Runs the handlers for one call.
delays.h      Works out for how long the GIL's holder had no CPU.
frames.h      Hashes a thread's Python frames.
reads.h       Reads memory that may be unmapped.
rings.h       Writes records.
slabs.h       Maps the parts of the rings that are being written to.
tables.h      Stands in for eBPF's maps.
modules.h     Reports the libraries that are loaded.
state.h       What is kept for the process and for each thread.
symbols.h     Finds and changes what a module exports.
real.h        Finds the functions that are wrapped.
helpers.h     Declares what stands in for the kernel's helpers.
system.h      System headers, and system calls that leave errno alone.
"""
