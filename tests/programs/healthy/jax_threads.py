"""Four threads compile and call jitted functions, one with a host callback."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

f = jax.jit(jax.grad(lambda x: jnp.tanh(x @ x).sum()))
g = jax.jit(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x))


def work(i):
    for _ in range(5):
        x = jax.device_put(np.ones((8 + i % 2,) * 2, np.float32))
        np.asarray(f(x)), g(x).block_until_ready()


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(8)))
print("ok")
