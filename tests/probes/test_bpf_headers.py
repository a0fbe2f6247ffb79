"""Each header of the probes includes what it uses, so the order of includes doesn't matter."""

import subprocess

import pytest
from gilscope.bpf.build import MACHINES, SOURCE, compiler_command

# Every header is compiled for the first CPU. One whose code depends on the CPU is compiled for each.
CASES = [
    (header.name, machine)
    for header in sorted(SOURCE.parent.glob("*.h"))
    for machine in MACHINES
    if machine == MACHINES[0] or f"GILSCOPE_{MACHINES[0]}" in header.read_text()
]


@pytest.mark.parametrize(("header", "machine"), CASES)
def test_a_header_compiles_alone(tmp_path, header, machine):
    source = tmp_path / "alone.c"
    source.write_text(f'#include "{header}"\n' * 2)  # the second time checks the include guard
    command = [*compiler_command(machine), f"-I{SOURCE.parent}", "-c", source, "-o", tmp_path / "alone.o"]
    # maps.h declares functions that only the main file defines.
    command += ["-Wno-undefined-internal", "-Wno-unused-function"]
    compiled = subprocess.run(command, capture_output=True, text=True, check=False)
    assert compiled.returncode == 0, compiled.stderr
