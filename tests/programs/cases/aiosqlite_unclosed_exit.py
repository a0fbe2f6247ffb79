"""An unclosed connection's thread keeps the interpreter from exiting.

Report: https://github.com/ogx-ai/ogx/issues/4587
Needs: aiosqlite 0.22.1
Observed: Prints its last line and never exits. Each connection has a non-daemon thread that waits on a
queue until close() is called, and the interpreter joins such threads. --fixed closes it.
"""

import asyncio
import sys

import aiosqlite

connections = []


async def main():
    store = await aiosqlite.connect(":memory:")
    connections.append(store)
    await store.execute("create table notes (body)")
    if "--fixed" in sys.argv:
        await store.close()


print("ready", flush=True)
asyncio.run(main())
print("done", flush=True)
