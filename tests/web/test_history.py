"""Chunked reading of trends from a store with many rows."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from softsense import load
from softsense.analysis.trends import build_trend, concatenate_tables
from softsense.daemon.store.blocks import StoredBlock
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.records import LabResult
from softsense.utils.durations import MINUTE
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from softsense.web.api import history

ROW_COUNT, BLOCK_ROW_COUNT = 2_000_000, 5000
NUMERIC_COLUMNS = "health", "t2", "t2_limit", "spe", "spe_limit", "purity_pred", "purity_low", "purity_high"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """Four years of minutes, with gaps, unknown periods, lab results and a change of model."""
    directory, rng = tmp_path_factory.mktemp("store"), np.random.default_rng(0)
    with StoreWriter(directory) as writer, writer.open_transaction():
        for index in range(ROW_COUNT // BLOCK_ROW_COUNT):
            timestamps = (np.arange(BLOCK_ROW_COUNT) + (index + index // 7) * BLOCK_ROW_COUNT) * MINUTE
            status = np.full(len(timestamps), "normal", object)
            status[rng.integers(len(timestamps)) :][: rng.integers(900)] = rng.choice(
                ["unknown", "off"]
            ).item()
            columns = {
                name: np.where(status == "normal", rng.standard_cauchy(len(timestamps)).round(), np.nan)
                for name in NUMERIC_COLUMNS
            }
            block = StoredBlock("old" if index < 30 else "new", timestamps, columns | {"status": status})
            writer.add_merged_block("column", [block, *[StoredBlock(block.model, timestamps, {})] * 2])
            writer.add_lab(
                "column", LabResult("purity", int(timestamps[9]), int(timestamps[99]), rng.normal())
            )
    with StoreReader(directory) as reader:
        yield reader


@pytest.fixture(scope="module")
def runner(model_file):
    model = load(model_file)
    return SimpleNamespace(name="column", model=model, specs=model.specs)


@pytest.mark.parametrize("end", [1000 * MINUTE, 300_000 * MINUTE])
def test_a_trend_read_in_chunks_equals_one_of_the_whole_table(reader, runner, end):
    blocks = [(block.time, block.columns) for block in reader.iter_results("column", MIN_TIMESTAMP, end)]
    expected = build_trend(
        *concatenate_tables(blocks),
        runner.model,
        reader.list_sampled_lab_results("column", MIN_TIMESTAMP, end),
    )
    actual = history.read_trend(reader, runner, MIN_TIMESTAMP, end)
    assert {key: actual[key] for key in expected} == expected


def test_a_trend_holds_a_fraction_of_its_rows_in_memory(reader, runner):
    tracemalloc.start()
    try:
        trend = history.read_trend(reader, runner, MIN_TIMESTAMP, MAX_TIMESTAMP)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert trend["rows"] == ROW_COUNT
    assert [entry["model"] for entry in trend["models"]] == ["old", "new"]
    assert peak_bytes < 30e6  # the rows take 160 MB


def test_a_period_beyond_the_row_limit_is_rejected(reader, runner, monkeypatch):
    monkeypatch.setattr(history, "MAX_QUERY_ROWS", 10_000)
    with pytest.raises(InputError, match="over 10,000 rows"):
        history.read_trend(reader, runner, MIN_TIMESTAMP, MAX_TIMESTAMP)
