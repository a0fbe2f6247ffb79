"""Starts a command as the right user, and has each Python that it starts held until it is probed."""

from __future__ import annotations

import ctypes
import json
import os
import pwd
import shutil
import signal
import stat
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...base.errors import HostError, TargetError
from ...base.sudo import invoking_user
from ..binary.python_programs import is_python_program
from ..options import Options
from ..process import capabilities, procfs
from ..sources.source import Source
from ..sources.start_hold import StartHold

_PRCTL = ctypes.CDLL(None).prctl
_SET_PTRACER = 0x59616D61
_PIPE_BYTES = 65536
_SHEBANG_BYTES = 256
# Two launches at once could each inherit the other's pipes, and then wait for each other to close them.
_FORKING = threading.Lock()


def _check_privileges() -> None:
    if invoking_user() and (missing := capabilities.missing("CAP_SETUID", "CAP_SETGID", "CAP_KILL")):
        raise HostError(
            f"gilscope lacks {missing}, to run and end the command as the user who called sudo.",
            "Start the command yourself, and attach with -p.",
        )


class Launch:
    """A forked child that becomes the command once `start` is called."""

    def __init__(self, options: Options, *, needs_hold: bool) -> None:
        """`needs_hold` is the source's. Without it, only the command's own interpreter is held, if we may."""
        _check_privileges()
        self._command, self._needs_hold = options.command, needs_hold
        self._started = False
        user = _User(os.environ if options.environment is None else options.environment)
        self.environment = user.environment
        self._is_python = _is_plain_python(options.command[0], self.environment)
        with _FORKING:
            self._fork(user, options.ignored_signals)
        self.hold: StartHold | None = None
        try:
            if needs_hold or self._is_python:
                self.hold = StartHold()
        except BaseException:
            self.close(wait=False)
            raise

    def _fork(self, user: _User, ignored_signals: Sequence[int]) -> None:
        wait, self._go = os.pipe()
        self._failure, report = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._go)
                if self._is_python:  # Yama lets the helper seize it only as a child of this pid
                    _PRCTL(_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)
                # Python ignores the first two, which exec would pass on. Our handlers would swallow a signal.
                handled = [n for n in signal.valid_signals() if callable(signal.getsignal(n))]
                for number in (signal.SIGPIPE, signal.SIGXFSZ, *handled, *ignored_signals):
                    signal.signal(number, signal.SIG_IGN if number in ignored_signals else signal.SIG_DFL)
                if more_variables := os.read(wait, _PIPE_BYTES):
                    user.execute(self._command, json.loads(more_variables))
            except OSError as error:
                os.write(report, struct.pack("i", error.errno))
            finally:
                os._exit(127)
        os.close(wait)
        os.close(report)

    def start(self, source: Source) -> None:
        """Runs the command, with the variables that the source wants."""
        error = 0
        if self.hold and self._is_python:  # known in advance, so there is no race
            error = self.hold.seize(self.pid)
        elif self.hold:
            error = self.hold.watch(*source.execs())
        if error and not procfs.is_running(self.pid):
            raise TargetError(f"{self._command[0]} was killed before it could start.", "Run it again.")
        if error and self._needs_hold:
            raise HostError(
                f"gilscope may not hold the command at its start: {os.strerror(error)}.",
                "It needs CAP_SYS_PTRACE for that. Or start the command yourself, and attach with -p.",
            )
        variables = source.environment(self.environment)
        self._started = True
        with suppress(BrokenPipeError):  # it has been killed
            os.write(self._go, json.dumps(variables).encode())
        if failure := os.read(self._failure, 4):
            raise TargetError(
                f"Can't run {self._command[0]}: {os.strerror(struct.unpack('i', failure)[0])}.",
                'Check the name. sudo resets PATH: give the full path, or use sudo env "PATH=$PATH" ...',
            )

    def is_held(self, pid: int) -> bool:
        return self.hold is not None and self.hold.is_held(pid)

    def close(self, *, wait: bool) -> int | None:
        """Returns the command's exit code, or minus its signal. One that never started is killed."""
        if not self._started and procfs.parent(self.pid) == os.getpid():
            os.kill(self.pid, signal.SIGKILL)  # a fork of our caller's may hold the pipe open
        if self.hold:
            self.hold.close()
        os.close(self._go)
        os.close(self._failure)
        with suppress(ChildProcessError):  # our caller may have reaped it
            pid, status = os.waitpid(self.pid, 0 if wait or not self._started else os.WNOHANG)
            return os.waitstatus_to_exitcode(status) if pid else None
        return None


def _is_plain_python(name: str, environment: Mapping[str, str]) -> bool:
    """Returns whether a command is a Python, or a script for one, that gains no privilege at its exec."""
    with suppress(OSError, IndexError):
        if found := shutil.which(name, path=os.pathsep.join(os.get_exec_path(environment))):
            with Path(found).open("rb") as file:
                line = file.readline(_SHEBANG_BYTES)
            program = os.fsdecode(line[2:].split()[0]) if line.startswith(b"#!") else found
            return is_python_program(program) and not _gains_privilege(program)
    return False


def _gains_privilege(program: str) -> bool:
    with suppress(OSError):
        return bool(
            Path(program).stat().st_mode & (stat.S_ISUID | stat.S_ISGID)
            or os.getxattr(program, "security.capability")
        )
    return False


class _User:
    """The user whom the command runs as, which under sudo is the caller.

    The user is looked up in advance, since that is unsafe after a fork.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._ids = invoking_user()
        self._groups: list[int] = []
        self.environment = dict(environment)
        if self._ids:
            with suppress(KeyError):
                entry = pwd.getpwuid(self._ids[0])
                self._groups = os.getgrouplist(entry.pw_name, self._ids[1])
                self.environment |= {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}

    def execute(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        if self._ids:
            os.setgroups(self._groups)
            os.setgid(self._ids[1])
            os.setuid(self._ids[0])
        os.execvpe(command[0], list(command), {**self.environment, **variables})
