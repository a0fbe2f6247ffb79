"""Two ways to load the one BPF source. An engine hands back file descriptors, and does nothing else."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from .....base.errors import HostError
from .base import PROGRAMS, Loaded

ENGINES = ("libbpf", "bcc")


def load(
    engine: str, sizes: Mapping[str, int], *, multi: bool, programs: Collection[str] = tuple(PROGRAMS)
) -> Loaded:
    """Loads the probes with an engine, which may be "auto". `multi` asks for uprobe_multi links."""
    from . import bcc, libbpf

    if engine != "auto":
        return (libbpf.load if engine == "libbpf" else bcc.load)(sizes, multi, programs)
    try:
        return libbpf.load(sizes, multi, programs)
    except HostError as first:
        try:
            return bcc.load(sizes, multi, programs)
        except HostError:
            raise first from None
