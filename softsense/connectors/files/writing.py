"""Writes results and events as CSV, with text escaped against formula injection in spreadsheets."""

import csv
import io
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from softsense.records import Event, Results
from softsense.utils.arrays import Ints
from softsense.utils.atomic_write import write_atomically

_EVENT_COLUMNS = "id", "kind", "change", "tag", "message"


def write_results(path: Path, blocks: Iterable[Results]) -> None:
    """Write `blocks` to `path` atomically. They are consumed one at a time, so `blocks` may be a generator.

    Formatting the numbers dominates the cost, so Arrow does it in a thread while the next block is computed.
    """
    with write_atomically(path) as file, ThreadPoolExecutor(1) as pool:
        names: list[str] = []
        pending_rows = pool.submit(bytes)
        for block in blocks:
            if not names and block.columns:
                names = [name for name in block.columns if name != "time"]
                file.write(_format_header(names))
            if len(block.time):
                table, needs_quotes = _build_arrow_table(block.time, [block.columns[name] for name in names])
                previous_rows, pending_rows = pending_rows, pool.submit(_format_rows, table, needs_quotes)
                file.write(previous_rows.result())
        file.write(pending_rows.result() if names else _format_header([]))


def write_events(path: Path, events: Iterable[Event]) -> None:
    """Write `events` to `path` atomically."""
    events = list(events)
    timestamps = np.array([event.time for event in events], np.int64)
    columns = [np.array([getattr(event, name) for event in events], object) for name in _EVENT_COLUMNS]
    with write_atomically(path) as file:
        file.write(_format_header(_EVENT_COLUMNS))
        file.write(_format_rows(*_build_arrow_table(timestamps, columns)))


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula.

    >>> _escape_formula("=1+1"), _escape_formula("TI-101")
    ("'=1+1", 'TI-101')
    """
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r") else text


def _format_header(names: Sequence[str]) -> bytes:
    output = io.StringIO()
    needs_quotes = any(";" in name or "\t" in name for name in names)  # the separators of other locales
    writer = csv.writer(
        output, lineterminator="\n", quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL
    )
    writer.writerow(["time", *map(_escape_formula, names)])
    return output.getvalue().encode()


def _build_arrow_table(timestamps: Ints, columns: list[NDArray[Any]]) -> tuple[pa.Table, bool]:
    """Return the cells as a table, and whether any text in it needs quotes."""
    arrays, all_text = [_format_timestamps(timestamps)], ""
    for column in columns:
        if column.dtype.kind in "OUT":
            encoded = pa.array(column.tolist(), pa.string(), from_pandas=True).dictionary_encode()
            texts = [_escape_formula(text) for text in encoded.dictionary.to_pylist()]
            all_text += "".join(texts)
            arrays.append(pa.array(texts, pa.string()).take(encoded.indices))
        else:
            arrays.append(
                pa.array(column.astype(np.int8) if column.dtype == bool else column, from_pandas=True)
            )
    return pa.table(arrays, names=[""] * len(arrays)), not set(all_text).isdisjoint('",;\t\r\n')


def _format_timestamps(timestamps: Ints) -> pa.Array:
    """Return ISO 8601 texts in UTC, in the coarsest unit that loses no precision."""
    units = ("s", 10**9), ("ms", 10**6), ("ns", 1)
    unit, divisor = next((unit, divisor) for unit, divisor in units if not (timestamps % divisor).any())
    texts = pa.array(timestamps // divisor, pa.timestamp(unit)).cast(pa.string())
    return pc.binary_join_element_wise(pc.binary_replace_slice(texts, 10, 11, "T"), "Z", "")


def _format_rows(table: pa.Table, needs_quotes: bool) -> bytes:
    output = pa.BufferOutputStream()
    options = pa.csv.WriteOptions(include_header=False, quoting_style="needed" if needs_quotes else "none")
    pa.csv.write_csv(table, output, options)
    return bytes(output.getvalue())
