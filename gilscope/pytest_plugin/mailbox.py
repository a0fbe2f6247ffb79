"""The folder through which the recorder and the pytest that it records speak. Each message is a file."""

from __future__ import annotations

import json
import os
import signal
from pathlib import Path
from typing import Any

VARIABLE = "GILSCOPE_PYTEST"
DEADLOCK_SIGNAL = signal.SIGRTMAX - 3  # which tests are unlikely to use

# From the recorder.
RECORDER = "recorder"  # its pid
DEADLOCK = "deadlock-{}"  # the finding as text, for the process with that pid, which then gets the signal
FINDINGS = "findings"  # the answer to TESTS_ENDED
# From pytest.
LISTENS = "listens-{}"  # the process with that pid handles the signal
HEARD = "heard-{}"  # it has just done so. True if it has failed a test for it.
TESTS_ENDED = "tests-ended"


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_environment(cls) -> Mailbox | None:
        """Returns the mailbox of the recorder that this process runs under, if there is one."""
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder and Path(folder, RECORDER).exists() else None

    def put(self, name: str, message: Any = True) -> None:
        draft = self.folder / f".{name}"
        draft.unlink(missing_ok=True)
        with draft.open("x") as file:
            json.dump(message, file)
        draft.replace(self.folder / name)

    def get(self, name: str) -> Any:
        """Returns a message, or None if it has not come."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return None

    def take(self, name: str) -> Any:
        """Returns a message as `get` does, and removes it."""
        if (message := self.get(name)) is not None:
            (self.folder / name).unlink()
        return message
