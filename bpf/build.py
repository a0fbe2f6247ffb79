"""Compiles the probes for libbpf, once for each CPU. The package's build runs this; so can you.

zig's clang does it, since that comes from PyPI: installing needs no compiler.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

MACHINES = ("x86_64", "aarch64")


def compile_objects(out_dir: Path | str) -> list[Path]:
    source = Path(__file__).resolve().with_name("gilscope.bpf.c")
    objects = []
    for machine in MACHINES:
        target = Path(out_dir).resolve() / f"gilscope-{machine}.bpf.o"
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-mcpu=v3"]
        # -g gives the BTF from which libbpf reads the maps.
        command += ["-O2", "-g", "-Wall", "-Werror", "-fno-sanitize=all", "-fno-jump-tables"]
        command += [f"-ffile-prefix-map={source.parent}=.", f"-DGILSCOPE_{machine}"]
        subprocess.run([*command, "-c", source.name, "-o", str(target)], cwd=source.parent, check=True)
        objects.append(target)
    return objects


if __name__ == "__main__":
    compile_objects(sys.argv[1] if sys.argv[1:] else Path(__file__).parent)
