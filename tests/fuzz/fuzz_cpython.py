"""Fuzzes the reading of CPython's memory, strings and line tables.

python -m tests.fuzz.fuzz_cpython -max_total_time=60 -timeout=20 -rss_limit_mb=600
"""

import sys

import atheris

with atheris.instrument_imports(include=["gilscope"]):
    from tests.cpython.hostile import exercise

if __name__ == "__main__":
    atheris.Setup(sys.argv, exercise)
    atheris.Fuzz()
