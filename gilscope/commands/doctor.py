"""`gilscope doctor`: tries what a recording needs, and names the command that repairs each lack."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from ..analysis.words import duration, listed, safe
from ..base.errors import GilscopeError, HostError, TargetError
from ..tracefile.levels import Level
from ..tracer.cpython.interpreter import find_interpreter
from ..tracer.options import Options
from ..tracer.process import procfs
from ..tracer.process.live_space import LiveAddressSpace
from ..tracer.sources.ebpf import host, syscalls
from ..tracer.sources.ebpf.engines import ENGINES
from ..tracer.sources.ebpf.kernel import Kernel
from ..tracer.sources.ebpf.overhead import time_trap
from ..tracer.sources.ebpf.sites import plan
from ..tracer.sources.ebpf.uprobes import UprobeHelper, Uprobes
from ..tracer.sources.preload.source import PreloadSource

_LOCKDOWN = Path("/sys/kernel/security/lockdown")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--pid", type=int, help="also check this process")


def run(arguments: argparse.Namespace) -> int:
    """Prints a line for each check. Returns 0 if recording with eBPF would work, else 2."""
    pid = arguments.pid
    ready = _check("/proc", _proc)
    privileged = _check("privileges", _privileges)
    ready &= _check("lockdown", _lockdown)
    if not privileged:
        _show("?", "kernel", "not tried: that takes the privileges")
    ready &= privileged and _check("kernel", _kernel)

    if ready:
        loaded = False
        for engine in ENGINES:
            loaded |= _check(f"{engine} engine", partial(_engine, engine), optional=loaded)
        ready = loaded
    else:
        _show("?", "engines", "not tried: repair the above first")
    can_launch = _check("preload engine", _preload, optional=ready)
    if pid is not None:
        ready &= _check(f"process {pid}", partial(_target, pid))

    if can_launch and not ready and pid is None:
        print("\nNot ready to record with eBPF. `gilscope record -- COMMAND` works, with the preload engine.")
    else:
        print("\nReady to record." if ready else "\nNot ready to record.")
    return 0 if ready else 2


def _check(subject: str, attempt: Callable[[], str], *, optional: bool = False) -> bool:
    """Prints what an attempt returns, or why it fails. Returns whether it worked."""
    try:
        _show("ok", subject, attempt())
    except GilscopeError as error:
        _show("unused" if optional else "FAIL", subject, str(error))
        return False
    except OSError as error:
        _show("FAIL", subject, f"{error}.")
        return False
    return True


def _show(verdict: str, subject: str, text: str) -> None:
    head = f"{verdict:7}{subject:15} "
    print(head + f"\n{' ' * len(head)}".join(map(safe, text.split("\n"))), flush=True)


def _proc() -> str:
    procfs.check_own_namespace()
    return "belongs to this PID namespace"


def _privileges() -> str:
    host.check_privileges()
    return "root" if os.geteuid() == 0 else "capabilities, without root"


def _lockdown() -> str:
    try:
        modes = _LOCKDOWN.read_text()
    except OSError:
        return "none reported"
    if "[confidentiality]" in modes:
        raise HostError(
            "The kernel is locked down for confidentiality, which forbids eBPF to read kernel memory.",
            "Boot with lockdown=integrity. `gilscope dump` works without eBPF.",
        )
    return "none" if "[none]" in modes else "integrity, which allows tracing"


def _kernel() -> str:
    host.check_kernel()
    features = ["BTF", "uprobes", "attach cookies"]
    if syscalls.has_uprobe_multi():
        features.append("uprobe_multi")
    return f"Linux {platform.release()} on {platform.machine()}, with {listed(features)}"


def _engine(name: str) -> str:
    with closing(UprobeHelper()) as helper, Kernel(name) as kernel:
        uprobes = Uprobes(kernel, helper)
        uprobes.detach(kernel.attach_tracepoints())
        cost = time_trap(uprobes)
    return f"loads the probes; a uprobe costs {duration(cost)} a hit"


def _preload() -> str:
    PreloadSource.check(Options(command=["python"]))
    return "can launch a command, with no privileges"


def _target(pid: int) -> str:
    """Describes the interpreters in a process and its descendants. As for `record -p`, one will do."""
    pid = procfs.check_readable(pid)
    found = [_python_in(pid)]
    for child in procfs.descendants(pid):
        with suppress(ProcessLookupError, FileNotFoundError):
            found.append(_python_in(child))
    if not any(found):
        raise TargetError(
            f"Neither process {pid} ({procfs.process_name(pid)}) nor a descendant runs Python.",
            "Look for the right PID with: pgrep -af python",
        )
    return "\n".join(filter(None, found))


def _python_in(pid: int) -> str | None:
    with LiveAddressSpace(pid) as space:
        space.refresh()
        interpreter = find_interpreter(space)
        if interpreter is None:
            return None
        # Planning raises for an interpreter whose probe sites can't be found exactly.
        probes = plan.python_probes(interpreter, Level.LOCKS)
        for module in interpreter.libc.modules:
            probes = probes + plan.libc_probes(module.binary, interpreter, Level.LOCKS)
    build = f"{'free-threaded ' if interpreter.free_threaded else ''}CPython {interpreter.version_text}"
    return f"{procfs.process_name(pid)} (PID {pid}): {build}, {len(probes)} probe sites"
