"""Picks the source of events for an `--engine`."""

from __future__ import annotations

from typing import Protocol

from ...base.errors import GilscopeError
from ..options import Options
from .ebpf.source import EbpfSource
from .source import Source


class SourceType(Protocol):
    def check(self, options: Options) -> None:
        """Raises if the source can't work here. It opens nothing, since a command is forked next."""

    def __call__(self, options: Options) -> Source: ...


ENGINES: dict[str, SourceType] = dict.fromkeys(("auto", "builtin", "libbpf", "bcc"), EbpfSource)


def source_type(engine: str) -> SourceType:
    if engine not in ENGINES:
        raise GilscopeError(f"There is no engine {engine!r}.", f"Choose one of {', '.join(ENGINES)}.")
    return ENGINES[engine]
