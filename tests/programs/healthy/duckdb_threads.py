"""Four threads query one DuckDB database, a cursor each, as its guide says."""

from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

db = duckdb.connect()
db.execute("create table t(i bigint, s varchar)")
db.create_function("inc", lambda x: x + 1, ["BIGINT"], "BIGINT")


def work(i):
    c = db.cursor()
    df = pd.DataFrame({"i": np.arange(500), "s": pd.Series(["x"] * 500, dtype=object)})
    c.register("df", df)
    c.execute("insert into t select * from df")
    c.register("at", pa.table({"i": range(500)}))
    c.execute('select sum(inc(i)) from "at"').fetchall()
    (
        c.sql("select * from t").df(),
        c.sql("select * from t").arrow().read_all(),
        c.execute("select * from t where i = ?", [3]).fetchnumpy(),
    )
    c.unregister("df")
    c.close()


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(8)))
print("ok")
