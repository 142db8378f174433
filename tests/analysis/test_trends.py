"""Min-max downsampling of series."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from softsense.analysis.trends import BUCKET_COUNT, MinMaxDownsampler, concatenate_tables, format_timestamps
from softsense.utils.durations import MINUTE

YEAR_TIMESTAMPS = np.arange(525_600) * MINUTE


@given(st.integers(0, 10**6), st.integers(1, 3000), st.integers(1, 50))
def test_every_value_is_bounded_by_selected_rows_within_one_bucket_width(seed, row_count, bucket_count):
    rng = np.random.default_rng(seed)
    timestamps = np.cumsum(rng.choice([1, 1, 1, 40], row_count)) * MINUTE
    values = np.where(rng.random(row_count) < 0.3, np.nan, rng.standard_cauchy(row_count).round())
    downsampler = MinMaxDownsampler(timestamps, MINUTE, bucket_count)
    indices = downsampler.find_extrema(values)
    assert len(indices) <= 2 * bucket_count + 3
    is_near = np.abs(timestamps[:, None] - timestamps[indices]) < downsampler.bucket_width
    is_present = ~np.isnan(values)
    assert (is_near & (values[indices] >= values[:, None])).any(1)[is_present].all()
    assert (is_near & (values[indices] <= values[:, None])).any(1)[is_present].all()


def test_one_minute_in_a_year_keeps_its_value_and_its_time():
    values = np.random.default_rng(0).normal(size=len(YEAR_TIMESTAMPS))
    values[[123_457, 400_001]] = 50, -50
    series = MinMaxDownsampler(YEAR_TIMESTAMPS, MINUTE).build_series(
        values, row=np.arange(len(YEAR_TIMESTAMPS), dtype=float)
    )
    table = pd.DataFrame(series).set_index("value")
    assert len(table) <= 2 * BUCKET_COUNT + 2
    assert table.loc[[50, -50], "time"].tolist() == format_timestamps(YEAR_TIMESTAMPS[[123_457, 400_001]])
    assert table.loc[50, "row"] == 123_457


def test_one_unknown_minute_in_a_year_is_still_marked():
    mask = YEAR_TIMESTAMPS == 1000 * MINUTE
    assert MinMaxDownsampler(YEAR_TIMESTAMPS, MINUTE).find_intervals(mask) == [
        ["1970-01-01T16:40:00Z", "1970-01-01T16:41:00Z"]
    ]


def test_a_line_is_broken_where_values_or_rows_are_missing():
    series = MinMaxDownsampler(np.array([0, 1, 2, 9]) * MINUTE, MINUTE).build_series(
        np.array([1, np.nan, 3, 4])
    )
    assert series["value"] == [1, None, 3, None, 4]


def test_a_column_that_one_model_lacks_is_empty_on_its_rows():
    timestamps, columns = concatenate_tables(
        [(YEAR_TIMESTAMPS[:1], {}), (YEAR_TIMESTAMPS[1:2], {"quality": np.array(["good"], object)})]
    )
    series = MinMaxDownsampler(timestamps, MINUTE).build_series(np.ones(2), quality=columns["quality"])
    assert series["quality"] == [None, "good"]
