"""Loads the probes with each engine, or with those named. On a refusal, it shows what the verifier said."""

import platform
import sys
import time

from gilscope.tracer.sources.ebpf.engines import ENGINES
from gilscope.tracer.sources.ebpf.kernel import Kernel

from gilscope.base.errors import HostError

refused = False
for engine in sys.argv[1:] or ENGINES:
    label, start = f"{engine} on {platform.release()}", time.monotonic()
    try:
        with Kernel(engine):
            print(f"{label}: loaded in {time.monotonic() - start:.1f} s", flush=True)
    except HostError as error:
        print(f"{label}: FAILED\n{error}", flush=True)
        refused = True
sys.exit(refused)
