"""Four threads make some twenty DuckDB calls twice, with a cursor each.

Needs: duckdb 2.0.1, pandas
It ends, but takes its locks in the orders on which duckdb_view_cleanup_gil.py hangs.
"""

import threading

import duckdb
import pandas as pd

db = duckdb.connect()
db.execute("create table t(i bigint)")
df = pd.DataFrame({"i": range(10)})


def write():
    c = db.cursor()
    for _ in range(2):
        c.register("df", df)
        c.execute("select * from df").fetchall()
        c.unregister("df")
        c.from_df(df).create_view(f"v{threading.get_ident()}")


def read():
    c = db.cursor()
    for _ in range(2):
        c.table("t"), c.from_df(df), c.cursor().close()
        c.sql("select * from t").filter("i>1").project("i").fetchall()
        c.execute("select * from t where i=?", [1]).fetchall()
        c.values([1]), c.sqltype("int[]"), c.append("t", df)
        str(c.table("t").limit(1).aggregate("sum(i)")), c.get_table_names("select * from t")


threads = [threading.Thread(target=f) for f in (write, write, read, read)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
