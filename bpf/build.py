"""Compiles the probes and the preloaded library, for each CPU. The package's build runs this, and so can you.

The compiler is zig's clang, which comes from PyPI, so installing needs no compiler on the system.
"""

from __future__ import annotations

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

MACHINES = ("x86_64", "aarch64")
SOURCE = Path(__file__).resolve().with_name("gilscope.bpf.c")
OLDEST_GLIBC = "2.17"


def compiler_command(machine: str) -> list[str]:
    """Returns the command that compiles C to BPF for one CPU, without its input and output files."""
    command = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-mcpu=v3"]
    command += ["-O2", "-g0", "-Wall", "-Werror", "-fno-sanitize=all", "-fno-jump-tables"]
    return [*command, f"-ffile-prefix-map={SOURCE.parent}=.", f"-DGILSCOPE_{machine}"]


def library_name(machine: str, *, throws: bool) -> str:
    """Returns the preloaded library's file name. One that wraps C++ throws is used only for --throws."""
    return f"libgilscope-{machine}{'-throws' * throws}.so"


def library_command(machine: str, *, throws: bool) -> list[str]:
    """Returns the command that compiles and links the preloaded library, without its output file."""
    command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.{OLDEST_GLIBC}"]
    command += ["-shared", "-fPIC", "-O2", "-g0", "-Wall", "-Werror", "-Wno-unused-function"]
    command += ["-fvisibility=hidden", "-fno-sanitize=all", "-fno-stack-protector", "-fno-strict-aliasing"]
    # Wrappers read their callers' frames, and exceptions and thread exits unwind through them.
    command += ["-fno-omit-frame-pointer", "-fasynchronous-unwind-tables", "-fexceptions"]
    command += ["-fno-delete-null-pointer-checks", "-Wl,-z,now", "-Wl,-soname,libgilscope.so"]
    command += ["-Wl,--version-script=preload/versions.map"] * (machine == "x86_64")
    defines = ["_GNU_SOURCE", "GILSCOPE_PRELOAD", f"GILSCOPE_{machine}", *["GILSCOPE_THROWS"] * throws]
    return [*command, *(f"-D{name}" for name in defines), "preload/preload.c"]


def compile_objects(out_dir: Path | str) -> list[Path]:
    """Writes the objects and the libraries into `out_dir`, and returns their paths."""
    commands = {f"gilscope-{cpu}.bpf.o": [*compiler_command(cpu), "-c", SOURCE.name] for cpu in MACHINES}
    for cpu in MACHINES:
        for throws in False, True:
            commands[library_name(cpu, throws=throws)] = library_command(cpu, throws=throws)
    paths = [Path(out_dir).resolve() / name for name in commands]
    whole = [[*command, "-o", str(path)] for command, path in zip(commands.values(), paths, strict=True)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(subprocess.run, cwd=SOURCE.parent, check=True), whole))
    return paths


if __name__ == "__main__":
    compile_objects(sys.argv[1] if sys.argv[1:] else Path(__file__).parent)
