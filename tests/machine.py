"""What tests need to know about the machine that runs them."""

import os
import re
from pathlib import Path

# Multiply every timeout by this. scripts/vmtest sets it, since QEMU without KVM is that much slower.
SLOWDOWN = float(os.environ.get("GILSCOPE_TEST_SLOWDOWN", "1"))

_CAP_SYS_ADMIN = 21


def is_privileged():
    """Whether this process may load probes and make namespaces. Root in a container often may not."""
    effective = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return bool(int(effective[1], 16) >> _CAP_SYS_ADMIN & 1)
