"""Makes a Python that BOLT has rearranged, as `--enable-bolt` and uv's builds are, from an installed one."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

BOLT = "llvm-bolt-19"
_RUNTIME = "llvm-19/lib/libbolt_rt_instr.a"  # BOLT looks under /usr/lib
# The optimizations that CPython's configure asks for. Like it, this leaves computed gotos alone.
_SKIP = "-skip-funcs=_PyEval_EvalFrameDefault,sre_ucs1_match/1,sre_ucs2_match/1,sre_ucs4_match/1"
_OPTIMIZE = [
    *("-reorder-blocks=ext-tsp", "-reorder-functions=cdsort", "-split-functions", "-split-eh", "-icf=1"),
    *("-inline-all", "-inline-ap", "-indirect-call-promotion=all", "-jump-tables=aggressive"),
    *("-reorder-functions-use-hot-size", "-peepholes=none", "-use-gnu-stack", "-frame-opt=hot"),
]
_TRAINING = """
import concurrent.futures, json, threading
lock, rlock = threading.Lock(), threading.RLock()
def work(number):
    for _ in range(2000):
        with lock, rlock:
            json.dumps([number])
        lock.acquire()
        lock.release()
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(50)))
"""


def make(base, folder):
    """Makes folder/bin/python, which uses the standard library of the Python at `base`."""
    source = "import json, sysconfig; print(json.dumps(sysconfig.get_config_vars()))"
    config = json.loads(subprocess.check_output([base, "-c", source]))
    (folder / "bin").mkdir(parents=True)
    library = f"{config['LIBPL']}/{config['LIBRARY']}"
    link = ["gcc", "-no-pie", "-rdynamic", "-Wl,--emit-relocs,--strip-debug", "-o", "linked"]
    link += [f"{config['LIBPL']}/python.o", "-Wl,--whole-archive", library, "-Wl,--no-whole-archive"]
    instrument = (
        "-instrument",
        f"-instrumentation-file={folder}/profile",
        f"-runtime-instrumentation-lib={_RUNTIME}",
    )
    for step in (
        [*link, *shlex.split(f"{config['LIBS']} {config['SYSLIBS']}")],
        [BOLT, "linked", _SKIP, *instrument, "-o", "instrumented"],
        ["./instrumented", "-c", _TRAINING],
        [BOLT, "linked", _SKIP, "-data=profile", *_OPTIMIZE, "-o", "bin/python"],
    ):
        subprocess.run(step, cwd=folder, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]))
