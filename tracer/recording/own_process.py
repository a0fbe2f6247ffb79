"""Changes settings of gilscope's own process for a recording, and restores them afterwards."""

from __future__ import annotations

import resource
import sys
import threading

_SWITCH_INTERVAL_S = 0.001  # so that the thread which drains the rings soon gets the GIL


class _RecordingSettings:
    """Raises the limit on file descriptors and shortens the switch interval, as a context manager.

    These are settings of the whole process, so the last of several recordings puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
                self._interval = sys.getswitchinterval()
                resource.setrlimit(resource.RLIMIT_NOFILE, (self._limits[1], self._limits[1]))
                sys.setswitchinterval(_SWITCH_INTERVAL_S)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)
                sys.setswitchinterval(self._interval)


RECORDING_SETTINGS = _RecordingSettings()
