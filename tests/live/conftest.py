"""Shared fixtures. A test that is marked `both_sources` runs with eBPF, and with the preloaded library."""

import tempfile
from pathlib import Path

import pytest

from tests.live import harness


@pytest.fixture(scope="module", autouse=True)
def source(request):
    """Is "ebpf" or "preload". A module's fixture that records must ask for it, to be made once for each."""
    name = getattr(request, "param", "ebpf")
    harness.engine_flags[:] = ("--engine", "preload") if name == "preload" else ()
    yield name
    harness.engine_flags.clear()


@pytest.fixture
def folder():
    """One that every user can write to, without the sticky bit that makes the kernel guard links."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("both_sources"):
        preload = pytest.param("preload", marks=() if mark.kwargs.get("default") else pytest.mark.full)
        metafunc.parametrize("source", ["ebpf", preload], indirect=True, scope="module")


def pytest_collection_modifyitems(items):
    def is_pointless(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        uses_no_source = parameters.get("way") == "dump"
        return parameters.get("source") == "preload" and (
            uses_no_source or item.get_closest_marker("ebpf_only")
        )

    items[:] = [item for item in items if not is_pointless(item)]
