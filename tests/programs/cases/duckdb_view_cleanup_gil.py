"""Two threads use one DuckDB database with a cursor each, as DuckDB's guide to threads says.

Needs: duckdb 2.0.1, pandas
Observed: hangs with the GIL held, until faulthandler ends it. Dropping a view of a DataFrame takes the GIL
under the catalog's locks, and get_table_names asks for them with the GIL.
"""

import faulthandler
import threading

import duckdb
import pandas as pd

db = duckdb.connect()
db.execute("create table t(i bigint)")
frame = pd.DataFrame({"i": range(10)})
done = threading.Event()


def publish(cursor):
    for _ in range(200):
        cursor.from_df(frame).create_view("v")
    done.set()


def inspect(cursor):
    while not done.is_set():
        cursor.get_table_names("select * from t")


faulthandler.dump_traceback_later(15, exit=True)
threads = [threading.Thread(target=f, args=(db.cursor(),)) for f in (publish, inspect)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print("ok")
