"""Runs BCC's `deadlock` tool, with its arguments, on a kernel that may have no kprobes.

The tool's one kretprobe, on clone, only says which thread made which. Without it, the tool costs less.
"""

import runpy
from pathlib import Path

from bcc import BPF

if not Path("/sys/bus/event_source/devices/kprobe").exists():
    BPF.attach_kretprobe = lambda *_, **__: None
runpy.run_path("/usr/sbin/deadlock-bpfcc", run_name="__main__")
