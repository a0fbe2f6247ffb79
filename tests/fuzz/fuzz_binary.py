"""Fuzzes the reading of ELF, CFI and DWARF. CORPUS is a folder with a few small libraries built with -g.

python -m tests.fuzz.fuzz_binary CORPUS -max_total_time=60 -timeout=20 -rss_limit_mb=600
"""

import sys

import atheris

with atheris.instrument_imports(include=["gilscope"]):
    from tests.binary.exercise import exercise

if __name__ == "__main__":
    atheris.Setup(sys.argv, exercise)
    atheris.Fuzz()
