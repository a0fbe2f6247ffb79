"""A connection that was never given back leaves its pool empty.

Needs: sqlalchemy
Observed: get_user waits, under many frames of the library, until the pool's timeout. --fixed gives the
connection back.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import create_engine
from sqlalchemy.pool import QueuePool

engine = create_engine(
    "sqlite://",
    connect_args={"check_same_thread": False},
    poolclass=QueuePool,
    pool_size=1,
    max_overflow=0,
    pool_timeout=300,
)
leaked = engine.connect()
if "--fixed" in sys.argv:
    leaked.close()


def get_user():
    engine.connect()


print("ready", flush=True)
ThreadPoolExecutor(1).submit(get_user).result()
print("done")
