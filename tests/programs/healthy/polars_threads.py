"""Four threads run polars queries with Python callbacks."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl


def work(i):
    df = pl.DataFrame({"k": np.arange(2000) % 7, "v": np.random.rand(2000)})
    df.lazy().group_by("k").agg(pl.col("v").sum()).collect()
    df.select(pl.col("v").map_elements(lambda x: x + 1, return_dtype=pl.Float64))
    df.lazy().map_batches(lambda d: d).collect(engine="streaming")
    f = io.BytesIO()
    df.write_parquet(f)
    f.seek(0)
    pl.read_parquet(f).to_numpy()


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(8)))
print("ok")
