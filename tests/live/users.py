"""Runs commands as other users than root."""

import subprocess

from tests.live.harness import TIMEOUT_S, running

NOBODY = 54321  # an id that needs no account


def as_user(uid, capabilities=()):
    given = ",".join(["-all", *(f"+{name}" for name in capabilities)])
    ids = f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
    return "setpriv", *ids, f"--inh-caps={given}", f"--ambient-caps={given}"


def finished(*command, **options):
    with running(*command, stderr=subprocess.PIPE, **options) as process:
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
