"""The program that `gilscope demo` records: a small shop with busy threads and one hidden deadlock.

It imports only the standard library, and always ends: the two sides of its bug never run at the same time.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Callable

ORDER = json.dumps([{"item": f"item-{n}", "cents": 100 + n} for n in range(200)])

ledger: list[int] = []
ledger_lock = threading.Lock()
closing_time = threading.Barrier(3)


def price_order() -> int:
    """Only computes, so the clerks take turns at the GIL."""
    return sum(line["cents"] for _ in range(60) for line in json.loads(ORDER))


def write_ledger(cents: int) -> None:
    """Writes slowly under a lock, so the clerks queue for that too."""
    with ledger_lock:
        ledger.append(cents)
        time.sleep(0.02)


def serve_customers() -> None:
    prices = [price_order() for _ in range(4)]
    closing_time.wait()
    for cents in prices:
        write_ledger(cents)


def look_up_tax(cents: int) -> int:
    """SQLite calls this with the connection's mutex held, and it needs the GIL."""
    time.sleep(0.15)
    return cents // 5


def compute_tax(db: sqlite3.Connection) -> None:
    db.execute("select tax(?)", (sum(ledger),)).fetchall()


def add_rule(db: sqlite3.Connection, name: str, rule: Callable[[int], int]) -> None:
    """This keeps the GIL while it takes the connection's mutex. During compute_tax, it would hang."""
    db.create_function(name, 1, rule)


def main() -> None:
    db = sqlite3.connect(":memory:", check_same_thread=False)
    add_rule(db, "tax", look_up_tax)

    clerks = [threading.Thread(target=serve_customers, name=f"clerk-{n}") for n in (1, 2, 3)]
    for clerk in clerks:
        clerk.start()
    for clerk in clerks:
        clerk.join()

    accountant = threading.Thread(target=compute_tax, args=(db,), name="accountant")
    accountant.start()
    accountant.join()
    add_rule(db, "discount", lambda cents: cents // 10)
    db.close()


if __name__ == "__main__":
    main()
