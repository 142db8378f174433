"""The engine's interface, and the invariance of its results to blocks and restarts."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plants import create_lab_table, inject_fault, run_monitor, simulate_plant, train_model

from softsense import InputError, Monitor
from softsense.monitor.detection.mspc.statistics import ChartKind
from softsense.monitor.grid.aligner import align_readings
from softsense.records import Action, ReadOptions, Rows
from softsense.tables.frames import convert_labs_frame, convert_readings_frame
from softsense.utils.durations import MINUTE

ROW_COUNT = 1500


@pytest.fixture(scope="module")
def faulty_run():
    """A model with every optional stage, live rows with every kind of fault, and their lab results."""
    readings, purity = simulate_plant(3000 + ROW_COUNT, seed=5)
    row = np.arange(len(readings))
    readings = readings.assign(SP=14.0, PUMP=np.where(row % 1400 < 1380, "RUN", "STOP"))
    readings["GRADE"] = np.where(row // 700 % 2, "B", "A")
    labs = create_lab_table(purity).assign(look=lambda table: np.where(table["purity"] > 95, "clear", "hazy"))
    leak = inject_fault(readings[:200], slice(None), ["TI-101", "TI-102"], offset=4)
    options = {"running": "PUMP == RUN", "mode": "GRADE", "settle": 5 * MINUTE, "specs": {"purity": (94, 99)}}
    model = train_model(readings[:3000], labs=labs[:149], faults=[("leak", leak)], **options)

    live = readings[3000:]
    for rows, tags, fault in [
        (slice(40, 110), "TI-103", {"offset": 3}),
        (slice(150, 151), "TI-104", {"offset": 15}),
        (slice(170, 200), "TI-105", {"value": -9999.0}),
        (slice(220, 260), "TI-106", {"value": 80.0}),
        (slice(280, 300), live.columns[:10], {"value": np.inf}),
        (slice(330, 380), live.columns[:3], {"value": np.inf}),
        (slice(360, 420), "TI-101", {"value": np.inf}),
        (slice(430, 440), "SP", {"value": 15.0}),
        (slice(600, 720), ["TI-101", "TI-102"], {"offset": 4}),
        (slice(900, 930), "GRADE", {"value": "C"}),
        (slice(1000, 1400, 7), "TI-109", {"value": np.inf}),
    ]:
        live = inject_fault(live, rows, tags, **fault)
    return model, align_readings(model.grid, convert_readings_frame(live)), convert_labs_frame(labs[150:])


def run_in_blocks(model, rows, labs, edges, restart=False):
    monitor, blocks = Monitor(model), []
    for start, end in pairwise([0, *edges, ROW_COUNT]):
        blocks.append(monitor.step(Rows(rows.time[start:end], rows.values[start:end]), labs * (not start)))
        if restart:
            monitor = Monitor(model, state=monitor.snapshot())
    table = pd.concat([pd.DataFrame(block.columns, block.time, dtype=object) for block in blocks])
    return table.infer_objects(), [event for block in blocks for event in block.events]


@pytest.fixture(scope="module")
def single_block(faulty_run):
    table, events = run_in_blocks(*faulty_run, [])
    assert set(table["status"]) == {"normal", "abnormal", "unknown", "off"}
    assert {event.kind for event in events if event.change == "raised"} >= {
        "process",
        "sensor",
        "data",
        "quality",
    }
    return table, events


@settings(max_examples=12)
@given(st.sets(st.integers(1, ROW_COUNT - 1), max_size=40), st.booleans())
def test_any_split_gives_the_same_results(faulty_run, single_block, edges, restart):
    table, events = run_in_blocks(*faulty_run, sorted(edges), restart)
    pd.testing.assert_frame_equal(table, single_block[0], rtol=1e-6)
    assert events == single_block[1]


def test_row_by_row_gives_the_same_results(faulty_run, single_block):
    table, events = run_in_blocks(*faulty_run, range(1, ROW_COUNT))
    pd.testing.assert_frame_equal(table, single_block[0], rtol=1e-6)
    assert events == single_block[1]


@pytest.mark.parametrize("dtype", [object, ">f8"])
def test_rows_may_have_any_type_and_layout(faulty_run, single_block, dtype):
    model, rows, labs = faulty_run
    table = run_in_blocks(model, Rows(rows.time, rows.values.astype(dtype, order="F")), labs, [])[0]
    pd.testing.assert_frame_equal(table, single_block[0])


def test_a_number_too_large_for_a_float_is_missing(model, live):
    time, values = live.index[0], live.iloc[0].to_dict()
    huge, missing = (Monitor(model).update(time, values | {"TI-101": cell}) for cell in (10**400, None))
    assert huge == missing


def test_every_raised_alarm_is_cleared_once(single_block):
    active_ids = set()
    for event in single_block[1]:
        if event.change in ("raised", "cleared"):
            assert (event.id in active_ids) == (event.change == "cleared")
            active_ids ^= {event.id}


def test_update_equals_run(model, live, labs):
    monitor, rows = Monitor(model), []
    arrivals = {result.available: result for result in labs.itertuples()}
    for time, values in live[:150].iloc[:, ::-1].iterrows():
        if time in arrivals:
            monitor.add_lab("purity", arrivals[time].Index, str(arrivals[time].purity))
        rows.append(monitor.update(time, values.to_dict()))
    expected = run_monitor(model, live[:150], labs)[0]
    for name in "t2", "spe", "health", "purity_pred", "purity_high":
        np.testing.assert_allclose([row[name] for row in rows], expected[name], rtol=1e-7)


def test_a_lab_result_has_no_effect_before_it_is_available(model, live, labs):
    shifted_labs = inject_fault(labs, slice(10, None), "purity", offset=0.2)
    original, shifted = (run_monitor(model, live, table)[0]["purity_pred"] for table in (labs, shifted_labs))
    difference = (original - shifted).abs()
    assert difference[difference > 1e-12].index[0] == labs["available"].iloc[10]


def test_memory_does_not_grow_with_time():
    readings = simulate_plant(31_000, seed=1, tag_count=6)[0]
    monitor, byte_counts = Monitor(train_model(readings[:1000])), []
    for start in range(1000, 31_000, 10_000):
        monitor.run(readings[start : start + 10_000])
        byte_counts.append(len(monitor.snapshot()))
    assert byte_counts[2] < 1.2 * byte_counts[1]


def test_the_model_is_not_changed_by_use(model, live, labs):
    first = run_monitor(model, live, labs)[0]
    monitor = Monitor(model)
    monitor.run(inject_fault(live, slice(300, None), "TI-101", offset=3), labs)
    monitor.apply_action(Action("accept", "test"))
    pd.testing.assert_frame_equal(run_monitor(model, live, labs)[0], first)


@pytest.mark.parametrize(
    ("time", "message"), [("2025-01-01", "not after"), ("soon", "not a time"), (5, "not a time")]
)
def test_a_bad_time_is_refused(model, live, time, message):
    monitor = Monitor(model)
    monitor.update(live.index[0], live.iloc[0])
    with pytest.raises(InputError, match=message):
        monitor.update(time, live.iloc[1])


def test_run_carries_held_values_from_call_to_call(history, live):
    def add_sparse_tag(rows):
        return rows.assign(slow=rows["TI-101"].diff(3).where(np.arange(len(rows)) % 10 == 5))

    model, live = train_model(add_sparse_tag(history)), add_sparse_tag(live[:140])
    monitor = Monitor(model)
    parts = pd.concat(monitor.run(live[start : start + 7]) for start in range(0, 140, 7))
    np.testing.assert_allclose(parts["spe"], Monitor(model).run(live)["spe"])


def test_readings_slower_than_the_model_are_refused(model, live):
    with pytest.raises(InputError, match="--period 5min"):
        Monitor(model).run(live[::5])


def test_a_snapshot_of_another_model_is_refused(model, history):
    for snapshot in Monitor(train_model(history[:500])).snapshot(), b"damaged":
        with pytest.raises(InputError, match="snapshot"):
            Monitor(model, state=snapshot)


@pytest.mark.parametrize("chart", [ChartKind.INNOVATION_VARIANCE, ChartKind.TAG_RESIDUAL_EWMA])
def test_a_nan_chart_makes_every_row_unknown(model, live, chart):
    (mode,) = model.modes
    limit_factors = np.where(np.arange(len(ChartKind)) == chart, np.nan, mode.noc_model.limit_factors)
    mode = replace(mode, detector=replace(mode.noc_model, limit_factors=limit_factors))
    results = run_monitor(replace(model, modes=[mode]), live[:250])[0]
    assert set(results["status"]) == {"unknown"}
    assert "good" not in set(results["purity_quality"])


def test_rows_with_the_wrong_column_count_are_refused(model):
    with pytest.raises(InputError, match="a column for each of the model's"):
        Monitor(model).step(Rows(np.array([0]), np.zeros((1, 3))))


def test_run_without_new_rows_returns_an_empty_table_and_keeps_its_lab_results(model, live, labs):
    monitor, reference = Monitor(model), Monitor(model)
    results, expected = reference.run(live[:100]), monitor.run(pd.DataFrame())
    assert (len(expected), expected.index.dtype) == (0, results.index.dtype)
    assert list(expected.columns) == list(results.columns)
    assert expected.dtypes.drop("suspect").equals(results.dtypes.drop("suspect"))
    monitor.run(live[:100])
    for readings in live[:0], live[:100]:
        pd.testing.assert_frame_equal(monitor.run(readings, labs), expected)
        assert monitor.events == []
    pd.testing.assert_frame_equal(monitor.run(live[100:300]), reference.run(live[100:300], labs))


@pytest.mark.parametrize("value", [np.nan, np.float32("nan"), pd.NA, "", " NaN", np.inf, 1e300, "<nan"])
def test_only_none_withdraws_a_lab_result(model, live, value):
    monitor, sample_time = Monitor(model), live.index[90]
    monitor.add_lab("purity", sample_time, monitor.run(live[:100])["purity_pred"][sample_time])
    monitor.run(live[100:110])
    if str(value) in ("inf", "1e+300", "<nan"):
        with pytest.raises(InputError, match="finite number"):
            monitor.add_lab("purity", sample_time, value)
    else:
        monitor.add_lab("purity", sample_time, value)
    monitor.run(live[110:120])
    assert monitor.events == []
    monitor.add_lab("purity", sample_time, None)
    monitor.run(live[120:130])
    assert [event.change for event in monitor.events] == ["withdrawn"]


def test_python_calls_use_the_zone_and_missing_values_of_the_model():
    readings = simulate_plant(400)[0]
    model = train_model(readings[:300], read_options=ReadOptions("Asia/Tokyo", missing=("80.5",)))
    local = readings[300:].tz_convert("Asia/Tokyo").tz_localize(None)
    local.iloc[-1] = 80.5
    monitor = Monitor(model)
    assert monitor.run(local[:-1]).index.equals(readings.index[300:-1])
    row = monitor.update(local.index[-1], local.iloc[-1].to_dict())
    assert (row["time"], row["status"]) == (readings.index[-1], "unknown")
