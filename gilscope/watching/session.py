"""The recording of `watch`, which goes on when its file can't be written."""

from __future__ import annotations

from ..session import Session
from ..tracefile.recording import Sink
from ..tracefile.records import Header


class LastingSession(Session):
    """While the file can't be written, findings are still looked for, but events are not kept."""

    @property
    def interruption(self) -> str | None:
        """Why the flight recording is not being written, if it isn't."""
        return error.cause if (error := self._writer.interruption) else None

    def reopen(self) -> None:
        """Goes on in a new file at the same path. It has the past too, unless there was an interruption."""
        self._writer.reopen()

    def _open(self, header: Header) -> Sink:
        sink = super()._open(header)
        self._writer.outlasts_failures = True
        return sink
