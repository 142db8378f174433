"""Fixtures that write an export to disk and read it back."""

import numpy as np
import pandas as pd
import pytest

from softsense.connectors.files import ReadOptions, read_history_files
from softsense.monitor.grid import fit_grid
from softsense.monitor.grid.aligner import align_readings


@pytest.fixture
def save(tmp_path):
    """A function that writes text or bytes to a temporary file, and returns its path."""

    def save_file(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save_file


@pytest.fixture
def inputs(save):
    """A function that reads the contents of a DATA file and a labs file as a `PlantHistory`."""

    def read_contents(content, labs=None, targets=(), schema=None, **options):
        labs_path = None if labs is None else save(labs, "labs.csv")
        return read_history_files([save(content)], labs_path, ReadOptions(**options), targets, schema)

    return read_contents


@pytest.fixture
def read(inputs):
    """A function that aligns a file's content to its grid, as a DataFrame indexed by naive UTC times."""

    def read_frame(content, schema=None, **options):
        [readings] = inputs(content, schema=schema, **options).runs
        grid = schema or fit_grid([readings], options.get("period"))
        rows = align_readings(grid, readings)
        frame = pd.DataFrame(rows.values, pd.to_datetime(rows.time), grid.tags)
        for tag, levels in grid.levels.items():
            frame[tag] = [np.nan if code != code else [*levels, "?"][int(code)] for code in frame[tag]]
        return frame

    return read_frame
