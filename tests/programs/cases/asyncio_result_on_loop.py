"""An event loop's thread waits for a coroutine that only it could run.

Report: https://github.com/empicano/aiomqtt/issues/174
Needs: the standard library (the report's pattern, without its package)
Observed: on_writable works from a worker thread, and hangs when the loop itself calls it. --fixed always
calls it from a worker.
"""

import asyncio
import sys


async def watch_socket():
    await asyncio.sleep(0)


def on_writable(loop):
    asyncio.run_coroutine_threadsafe(watch_socket(), loop).result()


async def publish():
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(on_writable, loop)
    if "--fixed" in sys.argv:
        await asyncio.to_thread(on_writable, loop)
    else:
        on_writable(loop)


print("ready", flush=True)
asyncio.run(publish())
print("done")
