"""Reads trends and explanations from the store.

Long periods are read in chunks, so that a request's memory does not grow with the row count. Every `start`
and `end` is an inclusive timestamp.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from softsense.analysis.explanation import ROWS_AFTER, ROWS_BEFORE, explain_row
from softsense.analysis.trends import (
    Columns,
    Json,
    build_trend,
    concatenate_tables,
    downsample_labs,
    downsample_rows,
    find_lab_rows,
    select_rows,
)
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.store.blocks import StoredBlock, join_blocks
from softsense.daemon.store.reader import MAX_QUERY_ROWS, StoreReader, serialize_alarm
from softsense.errors import InputError
from softsense.records import LabResult
from softsense.utils.arrays import Ints
from softsense.utils.timestamps import format_iso

CHUNK_CELL_COUNT = 500_000
MAX_TREND_ALARMS = 500  # marked on one chart
MAX_CONTRIBUTIONS, MAX_PLOTTED_TAGS = 10, 3  # of an explanation


def read_trend(reader: StoreReader, runner: MonitorRunner, start: int, end: int) -> Json:
    """Return the trend (see docs/api.md). Beyond CHUNK_CELL_COUNT cells, chunks are downsampled as read."""
    monitor, model = runner.name, replace(runner.model, specs=runner.specs)
    # Fixed now, because rows that are stored during the read would lie beyond the last bucket.
    rows_end = min(end, reader.get_end_offset(monitor).time)
    tables, labs, model_periods = list[tuple[Ints, Columns]](), list[LabResult](), list[Json]()
    row_count, labs_start, bounds = 0, start, None
    for chunk in _iter_chunks(reader, monitor, start, rows_end):
        if not model_periods or model_periods[-1]["model"] != chunk.model:
            model_periods.append({"model": chunk.model, "from": format_iso(chunk.time[0])})
        chunk_end = int(chunk.time[-1])
        chunk_labs = downsample_labs(reader.list_sampled_lab_results(monitor, labs_start, chunk_end), model)
        labs += chunk_labs
        row_count, labs_start = row_count + len(chunk.time), chunk_end + 1
        table = chunk.time, chunk.columns
        if row_count * len(chunk.columns) >= CHUNK_CELL_COUNT:
            bounds = bounds or (int((tables[0][0] if tables else chunk.time)[0]), rows_end)
            table = downsample_rows(*table, model, chunk_labs, bounds)
        tables.append(table)
    labs += downsample_labs(reader.list_sampled_lab_results(monitor, labs_start, end), model)
    alarms = reader.list_raised_alarms(monitor, start, end)[-MAX_TREND_ALARMS:]
    return build_trend(*concatenate_tables(tables), model, labs, bounds) | {
        "rows": row_count,
        "from": format_iso(start),
        "to": format_iso(end),
        "models": model_periods,
        "alarms": [serialize_alarm(alarm) for alarm in alarms],
    }


def read_lab_rows(
    reader: StoreReader, monitor: str, start: int, end: int, labs: Sequence[LabResult], period: int
) -> tuple[Ints, Columns, Counter[str]]:
    """Return the rows at the sample times of `labs`, and the count of each status over all rows."""
    tables, status_counts = [], Counter[str]()
    for chunk in _iter_chunks(reader, monitor, start, end):
        status_counts.update(chunk.columns["status"].tolist())
        indices = np.unique(find_lab_rows(chunk.time, labs, period))
        tables.append(select_rows(chunk.time, chunk.columns, indices))
    return *concatenate_tables(tables), status_counts


def read_explanation(reader: StoreReader, monitor: str, timestamp: int, tag: str | None) -> Json | None:
    """Return the explanation (see docs/api.md) of the row at `timestamp`, or None if there is no such row.

    It is about `tag` if that is a tag or target of the row's model, and otherwise about the top contributor.
    """
    if (row := reader.find_row(monitor, timestamp)) is None:
        return None
    version, row_time, results = row
    model = reader.load_model(version)
    grid = model.variable_grid
    window = reader.read_window(
        monitor, version, row_time - ROWS_BEFORE * grid.period, row_time + ROWS_AFTER * grid.period
    )
    is_known_tag = tag and (tag in model.targets or grid.find_column(tag) is not None)
    subject = tag if is_known_tag else results["suspect"]
    row_index = int(window.timestamps.searchsorted(row_time))
    explanation = explain_row(model, window, row_index, subject, MAX_CONTRIBUTIONS, MAX_PLOTTED_TAGS)
    return explanation | {"model": version, "results": results}


def _iter_chunks(reader: StoreReader, monitor: str, start: int, end: int) -> Iterator[StoredBlock]:
    """Yield the stored results in blocks of one model and about CHUNK_CELL_COUNT cells."""
    blocks, cell_count, row_count = list[StoredBlock](), 0, 0
    with closing(reader.iter_results(monitor, start, end)) as stored_blocks:
        for block in stored_blocks:
            if (row_count := row_count + len(block.time)) > MAX_QUERY_ROWS:
                raise InputError(
                    f"The period from `from` to `to` has over {MAX_QUERY_ROWS:,} rows. Ask for a shorter one."
                )
            if blocks and (cell_count >= CHUNK_CELL_COUNT or block.model != blocks[0].model):
                yield join_blocks(blocks)
                blocks, cell_count = [], 0
            blocks.append(block)
            cell_count += len(block.time) * len(block.columns)
    if blocks:
        yield join_blocks(blocks)
