import subprocess
from contextlib import ExitStack
from functools import cache

import pytest
from gilscope.tracer.binary.dwarf_sections import Budget
from gilscope.tracer.stacks import symbolize

from tests.binary.targets import SOURCE, Target


@pytest.fixture(autouse=True)
def fresh_budget(monkeypatch):
    monkeypatch.setattr(symbolize, "_program_budget", Budget(seconds=60))


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @cache
    def compiled(*flags):
        path = tmp_path_factory.mktemp("object") / "shop.o"
        subprocess.run(
            ["g++", "-c", "-O2", "-g", "-fomit-frame-pointer", *flags, SOURCE, "-o", path], check=True
        )
        return path

    @cache
    def linked(*flags, link=()):
        path = tmp_path_factory.mktemp("program") / "shop"
        subprocess.run(["g++", compiled(*flags), "-pthread", *link, "-ldl", "-o", path], check=True)
        return path

    return linked


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(*command, **options):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return Target(process)

        yield started
