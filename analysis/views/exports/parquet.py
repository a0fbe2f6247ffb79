"""Parquet in Hive's layout, TABLE/host=HOST/rank=RANK/TRACE.parquet, so that exports can share a folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ....base.transaction import Transaction
from ...model import Run, RunProcess
from ...report import Report
from ...words import clip, safe
from ..outfile import create_view
from . import tables

NO_RANK = -1  # engines disagree on how a partition says null
MAX_OPEN_FILES = 100  # past this, the intervals are read again for each further group of files
_TYPES = {
    **dict.fromkeys(("string", "category"), pa.string()),
    **dict.fromkeys(("int64", "Int64"), pa.int64()),
    "bool": pa.bool_(),
}
_ROWS_PER_GROUP = 250_000


def write(report: Report, folder: Path) -> None:
    """Writes every table. A failure leaves the folder as it was."""
    run = report.run
    first_pids = {process.trace: process.pid for process in reversed(run.processes)}
    numbers: dict[Path, int] = {}
    paths = (_file(run, process, first_pids[process.trace]) for process in run.processes)
    file_of = np.array([numbers.setdefault(path, len(numbers)) for path in paths], np.int64)
    names = list(numbers)
    groups = [range(len(names))[n : n + MAX_OPEN_FILES] for n in range(0, len(names), MAX_OPEN_FILES)]
    whole: dict[str, Callable[[Run], pd.DataFrame]] = {
        "threads": tables.threads,
        "locks": tables.locks,
        "blame": tables.blame,
        "waits": tables.waits,
        "labels": tables.labels,
        "findings": lambda run: tables.findings(run, report.findings),
    }
    with Transaction() as files:
        for table in ("intervals", *whole):
            frames = [whole[table](run)] if table in whole else None
            for group in groups:
                outputs = {number: folder / table / names[number] for number in group}
                _write_files(files, outputs, file_of, tables.COLUMNS[table], frames or tables.intervals(run))


def _file(run: Run, process: RunProcess, first_pid: int) -> Path:
    """Returns the path of a process's file. It is named by the trace, so a second export replaces it."""
    host = quote(clip(safe(process.host), 64), safe="")[:200] or "unknown"
    rank = NO_RANK if process.rank is None else process.rank
    name = f"{run.headers[process.trace].wall_start}-{first_pid}.parquet"
    return Path(f"host={host}", f"rank={rank}", name)


def _write_files(
    files: Transaction,
    outputs: dict[int, Path],
    file_of: npt.NDArray[np.int64],
    columns: dict[str, str],
    batches: Iterable[pd.DataFrame],
) -> None:
    """Writes the rows that belong in `outputs`. `file_of` gives the number of each process's file."""
    stored = [name for name in columns if name not in ("host", "rank")]
    schema = pa.schema([(name, _TYPES.get(columns[name], pa.timestamp("ns", "UTC"))) for name in stored])
    trace = pa.field("trace", pa.string())
    with ExitStack() as stack:
        writers = {}
        for number, path in outputs.items():
            files.make_folder(path.parent)
            output = stack.enter_context(create_view(files, path))
            writer = pq.ParquetWriter(output, schema.append(trace), compression="zstd")
            writers[number] = stack.enter_context(writer)
        for batch in batches:
            file_of_row = file_of[batch["process"].to_numpy()]
            wanted = np.isin(file_of_row, list(outputs))
            rows = pa.Table.from_pandas(batch.loc[wanted, stored], preserve_index=False).cast(schema)
            file_of_row = file_of_row[wanted]
            for number in np.unique(file_of_row).tolist():
                part = rows.filter(file_of_row == number)
                part = part.append_column(trace, pa.repeat(outputs[number].stem, len(part)))
                writers[number].write_table(part, _ROWS_PER_GROUP)
