"""Parquet in Hive's layout, TABLE/host=HOST/rank=RANK/TRACE.parquet, so that exports can share a folder."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ...tracefile.output import make_folder
from ..findings.finding import Finding
from ..model import Run
from ..outfile import create_view
from ..text import clip, safe
from . import tables

NO_RANK = -1  # engines disagree on how a partition says null
_TYPES = {
    **dict.fromkeys(("string", "category"), pa.string()),
    **dict.fromkeys(("int64", "Int64"), pa.int64()),
    "bool": pa.bool_(),
}
_ROW_GROUP = 250_000


def write_parquet(run: Run, findings: Sequence[Finding], folder: Path) -> None:
    for table, batches in (
        ("threads", [tables.threads(run)]),
        ("locks", [tables.locks(run)]),
        ("blame", [tables.blame(run)]),
        ("findings", [tables.findings(run, findings)]),
        ("intervals", tables.intervals(run)),
    ):
        _write(run, folder / table, tables.COLUMNS[table], batches)


def _file(run: Run, process: int) -> Path:
    """Named by its trace alone, so that exporting a trace again replaces its rows."""
    found = run.processes[process]
    header = run.headers[found.trace]
    host = quote(clip(safe(found.host), 64), safe="")[:200] or "unknown"
    rank = NO_RANK if found.rank is None else found.rank
    first = next(other.pid for other in run.processes if other.trace == found.trace)
    return Path(f"host={host}", f"rank={rank}", f"{header.wall_start}-{first}.parquet")


def _write(run: Run, folder: Path, columns: dict[str, str], batches: Iterable[pd.DataFrame]) -> None:
    stored = [name for name in columns if name not in ("host", "rank")]
    types = [(name, _TYPES.get(columns[name], pa.timestamp("ns", "UTC"))) for name in stored]
    schema = pa.schema([*types, ("trace", pa.string())])
    files = [_file(run, process.id) for process in run.processes]
    distinct = list(dict.fromkeys(files))
    file_of = np.array([distinct.index(file) for file in files], np.int64)
    with ExitStack() as stack:
        writers = []
        for file in distinct:
            make_folder(folder / file.parent)
            output = stack.enter_context(create_view(folder / file))
            writers.append(stack.enter_context(pq.ParquetWriter(output, schema, compression="zstd")))
        for batch in batches:
            for index, (file, writer) in enumerate(zip(distinct, writers, strict=True)):
                rows = batch.loc[file_of[batch["process"].to_numpy()] == index, stored]
                if len(rows):
                    part = pa.Table.from_pandas(rows.assign(trace=file.stem), preserve_index=False)
                    writer.write_table(part.cast(schema), _ROW_GROUP)
