"""A healthy JAX program. Its C++ runtime, libc++abi, locks a mutex inside __cxa_guard_acquire."""

import threading

import jax
import numpy as np

thread = threading.Thread(target=lambda: jax.jit(lambda x: x + 1)(jax.device_put(np.ones(4, np.float32))))
thread.start()
thread.join()
