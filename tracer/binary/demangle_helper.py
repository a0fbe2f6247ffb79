"""The demangler's own process: it reads a mangled name from each line, and answers with a line.

It runs as a script, with no access to the rest of gilscope. Its argument is the folder that holds pycxxfilt.
"""

from __future__ import annotations

import importlib
import os
import resource
import signal
import sys
from collections.abc import Callable

_MAX_ANSWER_BYTES = 16 << 10
_MAX_MEMORY_BYTES = 96 << 20
_MAX_CPU_S = 0.1
_NOBODY = 65534


def _llvm(folder: str) -> Callable[[str], str | None]:
    sys.path.append(folder)
    demangle: Callable[[str], str | None] = importlib.import_module("pycxxfilt").demangle
    return demangle


def _libstdcxx() -> Callable[[str], str | None]:
    """Returns GCC's demangler, for Python 3.10, which has no pycxxfilt. It lacks Rust's newer mangling."""
    import ctypes

    library = ctypes.CDLL("libstdc++.so.6")
    function = library["__cxa_demangle"]
    function.restype = ctypes.c_void_p

    def demangle(name: str) -> str | None:
        answer = function(name.encode(), None, None, None)
        text = ctypes.string_at(answer).decode() if answer else None
        library.free(ctypes.c_void_p(answer))
        return text

    return demangle


def main() -> None:
    demangle = _llvm(sys.argv[1]) if sys.argv[1:] else _libstdcxx()
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    except OSError:
        pass  # we are not root
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_S)  # SIGPROF ends the process
        try:
            answer = (demangle(line[:-1].decode()) or "").encode()
        except ValueError:
            answer = b""
        if len(answer) > _MAX_ANSWER_BYTES:
            answer = answer[:_MAX_ANSWER_BYTES] + b"..."
        sys.stdout.buffer.write(answer.replace(b"\n", b" ") + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
