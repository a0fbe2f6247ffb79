"""Threads use a connection in turn, and its last owner closes it.

The GIL is taken under SQLite's mutex only while the connection is being destroyed.
"""

import sqlite3
import threading

db = sqlite3.connect(":memory:", check_same_thread=False)
db.create_function("never_called", 1, abs)


def query():
    for i in range(10):
        db.execute("select ?", [i]).fetchall()


for _ in range(2):
    thread = threading.Thread(target=query)
    thread.start()
    thread.join()
db.close()
