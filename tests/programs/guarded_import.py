"""Runs one-time initializers that let go of the GIL, inside an import."""

import time

from lock_tools import callback, native_gil

native_gil.guard_imported(callback(lambda: time.sleep(0)))
native_gil.once_imported(callback(lambda: time.sleep(0)))
