"""The GIL against a Mutex of Rust's standard library.

Needs: rustc
Observed: Hangs. fill holds the Mutex and wants the GIL back, while get waits for the Mutex with the GIL.
--fixed calls get without the GIL.
"""

import ctypes
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

with tempfile.TemporaryDirectory() as build:
    source, built = Path(__file__).with_name("rust_cache.rs"), f"{build}/librust_cache.so"
    subprocess.run(["rustc", "-O", "-g", "--crate-type=cdylib", "-o", built, source], check=True)
    with_gil, without_gil = ctypes.PyDLL(built), ctypes.CDLL(built)

print("ready", flush=True)
filler = threading.Thread(target=with_gil.fill, name="filler")
filler.start()
time.sleep(0.2)
(without_gil if "--fixed" in sys.argv else with_gil).get()
filler.join()
print("done")
