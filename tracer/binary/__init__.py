"""Reads ELF files: symbols, unwind tables, source lines and machine code. It knows nothing of processes.

elf.py                 Binary, the way in: one program or library.
files.py               Opens and reads a target's files safely.
headers.py, symbols.py The ELF headers, and the symbol tables.
identity.py            The build id and the debuglink.
python_programs.py     Tells quickly whether a program runs Python.
debugfile.py           Finds a separate debug file.
statics.py             Names an address in static data.
demangle.py            C++ and Rust names. demangle_helper.py is its child process.
ehframe.py, cfi.py     Find a function's FDE, and compute how to leave its frame at one address.
frame_size.py          Works out a frame's size from its code, where the frame pointer is not known.
dwarf_lines.py         Source lines. The other dwarf_*.py files read DWARF's encodings, sections and units.
disassembly.py         Decodes whole functions, for choosing where probes go.
instruction.py         What x86_64.py and arm64.py tell of an instruction.
inlined_copies.py      Finds where a profile-guided build has inlined a call through a pointer.
references.py          The addresses that a function's code refers to.
cpu.py                 What differs between CPUs.

An *address* is the file's own, as readelf shows it. *CFI* (call frame information) tells how to find a
function's caller. An *FDE* is one function's record of it in .eh_frame, and a *CIE* holds what several FDEs
share. The *CFA* (canonical frame address) is the caller's stack pointer. A *slot* is an entry of the GOT,
the table in which the loader puts the addresses of imported symbols.

A target's files are hostile input, so every count and size in them is bounded. pyelftools parses whole
tables at once, which is too slow at each attach and each stack. There it is the tests' independent check.
"""
