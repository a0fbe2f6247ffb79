"""textbook.py PID: the probes that a first attempt would use, at the entry and return of each function.

They only count, so their cost is a floor for any tool built this way. The interpreter needs its symbols.
"""

import os
import select
import sys
from pathlib import Path

from bcc import BPF

PROGRAM = """
BPF_PERCPU_ARRAY(hits, u64, 1);
int count(void *context) { hits.increment(0); return 0; }
"""

pid = int(sys.argv[1])
mapped = [line.split()[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
python = next((path for path in mapped if "/libpython3" in path), str(Path(f"/proc/{pid}/exe").resolve()))
libc = next(path for path in mapped if "/libc.so" in path)

bpf = BPF(text=PROGRAM)
for binary, take, drop in (
    (python, "take_gil", "drop_gil"),
    (libc, "pthread_mutex_lock", "pthread_mutex_unlock"),
):
    bpf.attach_uprobe(name=binary, sym=take, fn_name="count", pid=pid)
    bpf.attach_uretprobe(name=binary, sym=take, fn_name="count", pid=pid)
    bpf.attach_uprobe(name=binary, sym=drop, fn_name="count", pid=pid)
target = os.pidfd_open(pid)
print("counting", flush=True)
select.select([target], [], [])

hits = bpf["hits"].sum(0).value
print(hits, "hits", flush=True)
# The kernel removes the probes with their descriptors. BCC's own detach raises where tracefs isn't mounted.
os._exit(0 if hits else 1)
