"""The exceptions that gilscope raises. Each says what went wrong and what to do about it."""

from __future__ import annotations


class GilscopeError(Exception):
    """A failure that the user can repair. The command prints it and exits with 2."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class TraceFileError(GilscopeError):
    """A trace can't be read or written."""


class TargetError(GilscopeError):
    """The process is missing, unreadable, or runs no Python."""


class UnsupportedError(TargetError):
    """The process runs an interpreter or a libc that can't be probed exactly."""


class HostError(GilscopeError):
    """This machine lacks a privilege, a kernel feature or an engine."""
