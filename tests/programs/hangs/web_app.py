"""One small application, for a WSGI server and for an ASGI server. Its requests share a lock and a pool."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

database = threading.Lock()
pool = ThreadPoolExecutor(2)


def query():
    with database:
        time.sleep(0.002)
    return b"rows"


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [pool.submit(query).result()]


async def asgi(scope, receive, send):
    body = await asyncio.wrap_future(pool.submit(query))
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})
