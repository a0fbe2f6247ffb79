"""Compiles the probes at run time with BCC, which comes from the distribution."""

from __future__ import annotations

import importlib
import mmap
import os
import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .....base.errors import HostError
from .....base.working_folder import working_in
from ....binary.cpu import CPU
from ...abi import BPF_FOLDER
from .. import syscalls
from .base import MAPS, PROGRAMS, LoadedProbes

_INSTALL = (
    "Install it (sudo apt-get install python3-bpfcc; the PyPI package named bcc is unrelated), and make "
    "the virtual environment with: /usr/bin/python3 -m venv --system-site-packages"
)
_SOURCE_VARIABLE = "BCC_KERNEL_SOURCE"


def load(sizes: Mapping[str, int], programs: Collection[str], *, uprobe_multi: bool) -> LoadedProbes:
    """Compiles the probes, with maps of these sizes, and loads the named programs."""
    try:
        bcc = importlib.import_module("bcc")
        compiler = bcc.BPF
    except (ImportError, AttributeError, OSError):
        raise HostError("This Python can't import BCC.", _INSTALL) from None
    flags = ["-DGILSCOPE_BCC", f"-DGILSCOPE_{CPU.name}", f"-I{BPF_FOLDER}", "-w", "-fno-jump-tables"]
    flags += [f"-DSIZE_{name}={size}" for name, size in sizes.items()]
    flags += [f"-DPAGE_SIZE_HERE={mmap.PAGESIZE}"]
    try:
        # BCC looks for headers in the working folder first.
        with _kernel_headers() as includes, working_in(BPF_FOLDER):
            bpf = compiler(text=(BPF_FOLDER / "gilscope.bpf.c").read_bytes(), cflags=flags + includes)
        attach_types = {"on_uprobe": syscalls.UPROBE_MULTI} if uprobe_multi else {}
        fds = {
            name: bpf.load_func(name, PROGRAMS[name], attach_type=attach_types.get(name, -1)).fd
            for name in programs
        }
    except HostError:
        raise
    except Exception as error:  # BCC raises nothing narrower
        raise HostError(f"BCC could not load the probes: {error}.", "Leave out --engine.") from None
    maps = {name: bcc.lib.bpf_table_fd(bpf.module, name.encode()) for name in MAPS}
    return LoadedProbes(engine="bcc", maps=maps, programs=fds, close=bpf.cleanup)


@contextmanager
def _kernel_headers() -> Iterator[list[str]]:
    """Yields flags that give BCC the headers that it insists on. The probes use none, so any will do."""
    own = Path("/lib/modules", platform.release(), "build")
    if own.exists() or _SOURCE_VARIABLE in os.environ or Path("/sys/kernel/kheaders.tar.xz").exists():
        yield []
        return
    generated = sorted(Path("/usr/src").glob("*/include/generated/autoconf.h"))
    if not generated:
        raise HostError(
            "BCC needs kernel headers, and none are installed.",
            "Install any: sudo apt-get install linux-headers-generic",
        )
    # Debian keeps the generated headers apart from the common ones.
    built = generated[-1].parents[2]
    common = built.with_name(f"{built.name.rpartition('-')[0]}-common")
    arch = f"arch/{'x86' if CPU.name == 'x86_64' else 'arm64'}/include/generated"
    os.environ[_SOURCE_VARIABLE] = str(common if common.exists() else built)
    try:
        yield [f"-I{built}/{part}" for part in ("include", "include/generated/uapi", arch, f"{arch}/uapi")]
    finally:
        del os.environ[_SOURCE_VARIABLE]
