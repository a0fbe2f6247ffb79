"""C++ and Rust names as people write them.

The demangler runs in a small process of its own, under limits: back-references let a name of 300 bytes
expand to terabytes, on which LLVM's and GCC's demanglers both hang or abort.
"""

from __future__ import annotations

import atexit
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from .files import MAX_NAME_BYTES

_MAX_HELPER_FAILURES = 16  # each costs up to 0.1 s; after that, names stay mangled
_MANGLED = re.compile(r"_[ZR][\w$.]+")
_CLONES = {"cold", "part", "isra", "constprop", "lto_priv", "localalias", "llvm", "clone", "__uniq"}
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")
_RUST_ESCAPE = re.compile(r"(?:(?:^|(?<=::))_)?\$([A-Z]{1,2}|u[0-9a-f]{2,4})\$")
_RUST_SIGNS = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ","}


class _Demangler:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._failures = 0
        self._lock = threading.Lock()

    def ask(self, name: str) -> str:
        """Returns the helper's answer, which is empty if the name can't be demangled."""
        with self._lock:
            if self._failures >= _MAX_HELPER_FAILURES:
                return ""
            answer = b""
            try:
                with suppress(OSError):
                    process = self._process = self._process or _start()
                    assert process.stdin and process.stdout
                    process.stdin.write(name.encode() + b"\n")
                    process.stdin.flush()
                    answer = process.stdout.readline()
            finally:
                # Also after Ctrl-C, since a late answer would be taken for the next name's.
                if not answer.endswith(b"\n"):
                    answer = b""
                    self._failures += 1
                    self.stop()
            return answer[:-1].decode(errors="replace")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # closes the pipes, and waits
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    spec = find_spec("pycxxfilt")
    folder = [str(Path(spec.origin).parent.parent)] if spec and spec.origin else []
    return subprocess.Popen(
        [sys.executable, "-I", "-S", str(Path(__file__).with_name("demangle_helper.py")), *folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # the report after Ctrl-C needs it
    )


_demangler = _Demangler()
atexit.register(_demangler.stop)


@lru_cache(maxsize=1024)
def demangle(name: str) -> str:
    """Returns the full name, without a compiler's clone suffix. What can't be demangled stays as it is."""
    if len(name) > MAX_NAME_BYTES:
        return name
    name = _without_clone_suffix(name)
    text = _demangler.ask(name) if _MANGLED.fullmatch(name) else ""
    if _RUST_HASH.search(text):
        # Rust's older mangling is C++'s, with a hash for a last part and escapes for punctuation.
        return _RUST_ESCAPE.sub(_unescape, _RUST_HASH.sub("", text)).replace("..", "::")
    return text or name


def demangle_type(name: str) -> str:
    """Returns a type's name as people write it, from the name in its std::type_info."""
    name = name.removeprefix("*")  # GCC's mark of a type with internal linkage
    text = demangle(f"_ZTS{name}")
    return text.removeprefix("typeinfo name for ") if text.startswith("typeinfo name for ") else name


def _without_clone_suffix(name: str) -> str:
    parts = name.split(".")
    while len(parts) > 1 and (parts[-1] in _CLONES or parts[-1].isdigit()):
        parts.pop()
    return ".".join(parts) or name


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    sign = chr(int(code[1:], 16)) if code[0] == "u" else _RUST_SIGNS.get(code, match[0])
    return sign if sign.isprintable() else match[0]
