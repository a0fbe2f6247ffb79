"""Standard output and standard error that may fail: a full disk, a closed terminal, a pipe with no reader."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from .base.errors import GilscopeError


class OutputError(GilscopeError):
    """Standard output can't be written. It is no OSError, which libraries would catch for themselves."""

    def __init__(self, error: OSError) -> None:
        super().__init__(f"Can't write the output: {error.strerror}.", "Send it somewhere else.")
        self.reader_left = isinstance(error, BrokenPipeError)


class GuardedStream:
    """A text stream that remembers its first failure, and writes nothing after it."""

    def __init__(self, stream: TextIO | None, *, raises: bool) -> None:
        self.failed = False
        self._stream = stream or Path(os.devnull).open("w")  # noqa: SIM115 (None if we started without it)
        self._raises = raises

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._try(lambda: self._stream.writelines(lines))

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            if not self.failed:
                action()
        except OSError as error:
            self.failed = True
            if self._raises:
                raise OutputError(error) from None

    def discard_unwritten(self) -> None:
        """Drops what could not be written. Python would try it again at exit, and then exit with 120."""
        if self.failed:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


@contextmanager
def guarded() -> Iterator[GuardedStream]:
    """Guards both streams, and yields stderr. Only a failure of stdout interrupts, with OutputError."""
    output, messages = GuardedStream(sys.stdout, raises=True), GuardedStream(sys.stderr, raises=False)
    try:
        with redirect_stdout(cast(TextIO, output)), redirect_stderr(cast(TextIO, messages)):
            yield messages
    finally:
        output.discard_unwritten()
        messages.discard_unwritten()
