"""Compiles the probes, once for each CPU. The package's build runs this, and so can you.

The compiler is zig's clang, which comes from PyPI, so installing needs no compiler on the system.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

MACHINES = ("x86_64", "aarch64")
SOURCE = Path(__file__).resolve().with_name("gilscope.bpf.c")


def compiler_command(machine: str) -> list[str]:
    """Returns the command that compiles C to BPF for one CPU, without its input and output files."""
    command = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-mcpu=v3"]
    # -g gives the BTF from which libbpf reads the maps.
    command += ["-O2", "-g", "-Wall", "-Werror", "-fno-sanitize=all", "-fno-jump-tables"]
    return [*command, f"-ffile-prefix-map={SOURCE.parent}=.", f"-DGILSCOPE_{machine}"]


def compile_objects(out_dir: Path | str) -> list[Path]:
    """Writes an object for each CPU into `out_dir`, and returns their paths."""
    objects = []
    for machine in MACHINES:
        target = Path(out_dir).resolve() / f"gilscope-{machine}.bpf.o"
        command = [*compiler_command(machine), "-c", SOURCE.name, "-o", str(target)]
        subprocess.run(command, cwd=SOURCE.parent, check=True)
        objects.append(target)
    return objects


if __name__ == "__main__":
    compile_objects(sys.argv[1] if sys.argv[1:] else Path(__file__).parent)
