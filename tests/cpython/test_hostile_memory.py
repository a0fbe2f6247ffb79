"""The readers of CPython's memory and tables, on garbage."""

import random

import pytest

from tests.cpython.hostile import BUILDS, exercise


@pytest.mark.parametrize("build", range(len(BUILDS)))
def test_no_memory_makes_a_reader_raise_or_pass_its_bounds(build):
    generator = random.Random(build)
    for _ in range(15):
        exercise(bytes([build]) + generator.randbytes(generator.choice([2, 6, 24, 600])))
