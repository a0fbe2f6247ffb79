"""The flight recorder: a trace that holds between one and two times `keep_last` of the past.

Each chunk goes to the trace and to a successor that was begun at the last cut. Once the successor spans
`keep_last`, a rename makes it the trace. So no events are ever copied, and the path always opens.
"""

from __future__ import annotations

from typing import BinaryIO

from ..base.errors import TraceFileError
from ..base.output import Output, ReplaceableOutput
from .chunks import HEADER, Appender, Payload, pack
from .fields import to_json
from .records import Header
from .retained import RetainedState


class FlightRecorder:
    """Writes the successor of a trace, and exchanges the two files when it is time."""

    def __init__(self, file: BinaryIO, header: Header, keep_last_ns: int) -> None:
        if not isinstance(file, ReplaceableOutput):
            raise TraceFileError("Old events can't be dropped from a pipe or a device.", "Write to a file.")
        self.retained = RetainedState()
        self.kept_from: int | None = None
        self._file = file
        self._header = header
        self._keep_last_ns = keep_last_ns
        self._last_cut = header.start
        self._successor: tuple[Output, Appender] | None = None

    def append(self, payload: Payload) -> None:
        if self._successor:
            self._successor[1].append(payload)

    def advance(self) -> Appender | None:
        """Cuts if it is time to. Returns the trace's new appender, if the file was exchanged."""
        if not self._is_time_to_cut():
            return None
        current = None
        if self._successor:
            successor, current = self._successor
            self._file.replace(successor)
            current.file = self._file
            self.kept_from = self._last_cut
        successor = self._file.successor()
        try:
            self._successor = successor, Appender(successor)
        except TraceFileError:
            self._file.discard(successor)
            raise
        for payload in self._cut():
            self.append(payload)
        return current

    def advance_without_files(self) -> None:
        """Keeps what is retained within its bounds, while nothing can be written."""
        if self._is_time_to_cut():
            self._cut()

    def move(self) -> None:
        """Copies the trace to where its path now leads, and goes on there."""
        self.close()
        self._file.create_again(with_content=True)

    def start_again(self) -> Appender:
        """Puts a trace that begins now in place of one that lacks some chunks, and returns its appender."""
        self._file.create_again(with_content=False)
        appender = Appender(self._file)
        for payload in self._cut():
            appender.append(payload)
        self.kept_from = self._last_cut
        return appender

    def _is_time_to_cut(self) -> bool:
        return self.retained.now - self._last_cut >= self._keep_last_ns

    def _cut(self) -> list[Payload]:
        """Forgets what is no longer needed, and returns the first chunks of a trace that begins now."""
        time = self._last_cut = self.retained.now + 1
        header = Payload(HEADER, pack({"header": to_json(self._header), "kept_from": time}))
        return [header, *self.retained.cut(time)]

    def close(self) -> None:
        if self._successor:
            self._file.discard(self._successor[0])
            self._successor = None
