"""A target's specification alarm and quality column, through the whole engine."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from support.plants import create_lab_table, inject_fault, run_monitor, simulate_plant, train_model

from softsense import Monitor
from softsense.utils.durations import MINUTE

SPLIT_ROW = 2000
VIOLATED_SPECS, WIDE_SPECS = {"purity": (-np.inf, 50.0)}, {"purity": (85.0, 105.0)}


@pytest.fixture(scope="module")
def data():
    readings, purity = simulate_plant(SPLIT_ROW + 400, seed=3, tag_count=6)
    grades = np.where(np.arange(len(readings)) // 500 % 2, "B", "A")
    return readings.assign(PUMP="RUN", GRADE=grades), purity


@pytest.fixture(scope="module")
def model(data):
    history = inject_fault(data[0][:SPLIT_ROW], slice(20), "PUMP", value="STOP")
    labs = create_lab_table(data[1][: SPLIT_ROW - 20])
    return train_model(history, labs=labs, running="PUMP == RUN", mode="GRADE", settle=3 * MINUTE)


@pytest.fixture
def live(data):
    return data[0][SPLIT_ROW:]


@pytest.fixture
def labs(data):
    return create_lab_table(data[1][SPLIT_ROW:]).astype({"purity": object})


def run_quality_alarm(model, readings, labs=None, **options):
    """Return the results, the quality events, and those as (change, row) pairs."""
    results, events = run_monitor(model, readings, labs, **options)
    events = events[events["kind"] == "quality"]
    return results, events, list(zip(events["change"], events["row"], strict=True))


@pytest.mark.parametrize(
    ("tags", "value", "cleared_row"),
    [
        ("PUMP", "STOP", 100),
        ("GRADE", "B", 100),
        ("GRADE", "C", 100),
        ([f"TI-{number}" for number in range(101, 107)], np.inf, 110),
    ],
)
def test_only_a_current_prediction_raises_the_alarm(model, live, labs, tags, value, cleared_row):
    readings = inject_fault(live, slice(100, 200), tags, value=value)
    results, events, changes = run_quality_alarm(model, readings, labs[:0], specs=VIOLATED_SPECS)
    raised = events[events["change"] == "raised"]
    assert changes[1] == ("cleared", cleared_row) and len(raised) >= 2 and changes[-1][0] == "raised"
    for event in raised.itertuples():
        recent = results["purity_pred"].iloc[event.row - 4 : event.row + 1]
        assert recent.notna().all() and f"predicted at {recent.iloc[-1]:.1f}," in event.message


def test_a_few_unknown_rows_neither_clear_nor_block_the_alarm(model, live, labs):
    readings = inject_fault(live, slice(10, None, 3), live.columns[:6], value=np.inf)
    results, _, changes = run_quality_alarm(model, readings[9:], labs, specs=VIOLATED_SPECS)
    assert (results["status"] == "unknown").sum() > 100
    assert [change for change, _ in changes] == ["raised"]


def test_the_alarm_does_not_outlast_a_gap_in_time(model, live):
    monitor = Monitor(model, specs=VIOLATED_SPECS)
    rows = pd.concat([live[:20], live[300:320]]).iterrows()
    events = [event for timestamp, row in rows for event in monitor.update(timestamp, row)["events"]]
    changes = [(event.change, event.time) for event in events if event.kind == "quality"]
    assert changes[1:] == [("cleared", live.index[300].value), ("raised", live.index[304].value)]


@pytest.mark.parametrize("adapt", [True, False])
@pytest.mark.parametrize("value", [">200", "<5", 200.0])
def test_confirmed_lab_results_outside_the_specification_alarm(model, live, labs, adapt, value):
    labs.iloc[5:11, 0] = value
    results, events, changes = run_quality_alarm(model, live, labs, specs=WIDE_SPECS, adapt=adapt)
    assert changes == [("raised", 130), ("cleared", 230)]
    assert str(value).removesuffix(".0") in events["message"].iloc[0]
    assert set(results["purity_quality"][110:230]) == {"uncertain"}


def test_a_small_bias_that_hides_an_excursion_alarms(model, data, live):
    limit = float(data[1][SPLIT_ROW:].max()) + 0.3
    peak_rows = np.sort(data[1][SPLIT_ROW : SPLIT_ROW + 380].to_numpy().argsort()[-2:])
    labs = create_lab_table(data[1][SPLIT_ROW:].iloc[peak_rows] * 0 + limit + 0.1, every=1)
    results, _, changes = run_quality_alarm(model, live, labs, specs={"purity": (0, limit)}, adapt=False)
    assert results["purity_pred"].max() < limit
    assert changes == [("raised", peak_rows[1] + 10)]
    assert set(results["purity_quality"][peak_rows[1] + 10 :]) == {"uncertain"}


@pytest.mark.parametrize(
    ("rows", "value"), [(slice(5, 6), 9999.0), (slice(5, 11), "<200"), (slice(5, 11), ">5")]
)
def test_a_typo_or_an_inconclusive_result_raises_no_alarm(model, live, labs, rows, value):
    labs.iloc[rows, 0] = value
    assert not run_quality_alarm(model, live, labs, specs=WIDE_SPECS)[2]


def test_a_shift_that_the_model_follows_is_one_alarm(model, live, labs):
    labs.iloc[5:, 0] += 15
    _, events, changes = run_quality_alarm(model, live, labs, specs=WIDE_SPECS)
    assert changes == [("raised", 130), ("updated", 150)]
    assert "is predicted at" in events["message"].iloc[1]


def test_splits_and_restarts_give_the_same_alarms(model, live, labs):
    labs.iloc[3:12, 0] = ">200"
    readings = inject_fault(
        inject_fault(live, slice(120, 150), live.columns[:6], value=np.inf),
        slice(300, 302),
        "PUMP",
        value="STOP",
    )
    specs = {"purity": (94.5, 105.0)}
    whole = Monitor(model, specs=specs)
    expected = whole.run(readings, labs)
    state, events, qualities = None, [], []
    for start, end in pairwise([*range(0, 400, 7), 400]):
        monitor = Monitor(model, specs=specs, state=state)
        qualities += monitor.run(readings[start:end], None if start else labs)["purity_quality"].tolist()
        state, events = monitor.snapshot(), events + monitor.events
    assert events == whole.events and qualities == expected["purity_quality"].tolist()
