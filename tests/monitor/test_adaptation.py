"""Adaptation, drift alarms, and accepting or undoing a new baseline."""

import numpy as np
import pytest
from support.plants import inject_fault, list_raised_alarms, run_monitor, simulate_plant, train_model

from softsense import InputError, Monitor
from softsense.monitor.pipeline import MAX_UNDO_DEPTH
from softsense.monitor.state import SNAPSHOT_CODEC, read_accept_times, read_drift
from softsense.records import Action


@pytest.fixture(scope="module")
def long_run():
    """A trained model, and 12,000 live rows."""
    readings = simulate_plant(14_000, seed=8, tag_count=12)[0]
    return train_model(readings[:2000]), readings[2000:]


def compute_abnormal_fraction(results):
    return (results["status"] == "abnormal").mean()


def test_adaptation_tracks_slow_ageing(long_run):
    model, live = long_run
    age, rng = np.linspace(0, 1, len(live))[:, None], np.random.default_rng(0)
    aged = live + age * (0.6 * rng.normal(size=12) + (live - 80) * 0.2 * rng.normal(size=12))
    assert compute_abnormal_fraction(run_monitor(model, aged, adapt=False)[0][-3000:]) > 0.5
    assert compute_abnormal_fraction(run_monitor(model, aged)[0][-3000:]) < 0.03


def test_a_drifting_sensor_raises_a_drift_alarm(long_run):
    model, live = long_run
    events = run_monitor(
        model, inject_fault(live, slice(None), "TI-105", offset=np.linspace(0, 2, len(live)))
    )[1]
    assert list_raised_alarms(events) == [("drift", "TI-105")]
    assert "TI-105 drifted from the trained model since 2025-01-0" in events["message"][0]


def test_a_persistent_fault_suspends_adaptation_with_an_alarm(long_run):
    model, live = long_run
    results, events = run_monitor(model, inject_fault(live, slice(500, None), "TI-105", offset=1.5))
    assert results["alarm"][550:].all()
    assert list_raised_alarms(events) == [("sensor", "TI-105"), ("drift", "TI-105")]
    assert "softsense accept" in events["message"].iloc[-1]


def test_a_sensor_that_recovers_from_a_long_outage_raises_no_new_alarm(long_run):
    model, live = long_run
    results, events = run_monitor(model, inject_fault(live, slice(100, 10_000), "TI-105", value=np.inf))
    assert list_raised_alarms(events) == [("sensor", "TI-105")]
    assert compute_abnormal_fraction(results[10_000:]) < 0.03


@pytest.mark.parametrize("offset", [3, 5000])
def test_a_new_baseline_is_accepted_and_undone(long_run, offset):
    model, live = long_run
    live, monitor = inject_fault(live, slice(100, None), "TI-105", offset=offset), Monitor(model)
    monitor.run(live[:2000])
    events = monitor.apply_action(Action("accept", "kim", comment="new thermocouple"))
    assert events[0].change == "accepted"
    assert "kim: new thermocouple" in events[0].message

    assert compute_abnormal_fraction(monitor.run(live[2000:3000])) < 0.03
    assert not any(alarm.active for alarm in monitor.alarms)
    assert (
        compute_abnormal_fraction(monitor.run(inject_fault(live[3000:3100], slice(None), "TI-105", offset=3)))
        > 0.9
    )

    monitor = Monitor(model, state=monitor.snapshot())
    assert monitor.apply_action(Action("undo", "kim"))[0].change == "undone"
    assert monitor.run(live[3100:3200])["alarm"].iloc[-1]
    with pytest.raises(InputError, match="nothing to undo"):
        monitor.apply_action(Action("undo", "kim"))


def test_a_sentinel_value_is_not_accepted_as_normal(long_run):
    model, live = long_run
    live, monitor = inject_fault(live, slice(100, None), "TI-105", offset=3), Monitor(model)
    monitor.run(inject_fault(live[:600], slice(550, None), "TI-101", value=-9999))
    monitor.apply_action(Action("accept", "kim"))
    assert compute_abnormal_fraction(monitor.run(live[600:1600])) < 0.03


@pytest.mark.parametrize("row", [130, 199])  # the second ends a block
def test_an_outlying_row_does_not_inflate_the_innovation_limits(long_run, row):
    model, live = long_run
    live = inject_fault(
        live[:2300], slice(2000, None), "TI-102", offset=np.random.default_rng(0).normal(0, 0.4, 300)
    )
    corrupted = inject_fault(live, slice(row, row + 1), live.columns[:8], value=-5e7)
    expected, actual = (run_monitor(model, readings)[0]["health"][2000:] for readings in (live, corrupted))
    np.testing.assert_allclose(actual, expected, rtol=0.1)


def test_an_outlying_row_is_excluded_from_an_accepted_baseline(long_run):
    model, live = long_run
    live, monitor = inject_fault(live, slice(100, None), "TI-105", offset=3), Monitor(model)
    monitor.run(inject_fault(live[:600], slice(430, 431), live.columns[:8], value=-5e7))
    monitor.apply_action(Action("accept", "kim"))
    assert compute_abnormal_fraction(monitor.run(live[600:1600])) < 0.03


def test_accept_requires_a_minimum_of_abnormal_rows(long_run):
    model, live = long_run
    monitor = Monitor(model)
    monitor.run(inject_fault(live[:110], slice(100, None), "TI-105", offset=5))
    with pytest.raises(InputError, match="30 abnormal rows"):
        monitor.apply_action(Action("accept", "kim"))


@pytest.mark.parametrize("upset_rows", [slice(0), slice(110, 145)])
def test_accept_is_refused_while_the_plant_is_normal(long_run, upset_rows):
    model, live = long_run
    monitor = Monitor(model)
    monitor.run(inject_fault(live[:299], upset_rows, "TI-105", offset=1.5))
    snapshot = monitor.snapshot()
    with pytest.raises(InputError, match="nothing to accept"):
        monitor.apply_action(Action("accept", "kim"))
    assert monitor.snapshot() == snapshot


@pytest.mark.parametrize("rows_between", [0, 1500])
def test_a_repeated_accept_is_refused_and_undo_restores_the_alarm(long_run, rows_between):
    model, live = long_run
    live, monitor = inject_fault(live, slice(100, None), "TI-105", offset=1.5), Monitor(model)
    monitor.run(live[:500])
    monitor.apply_action(Action("accept", "kim"))
    if rows_between:
        monitor.run(live[500 : 500 + rows_between])
    with pytest.raises(InputError, match="nothing to accept"):
        monitor.apply_action(Action("accept", "kim"))
    assert (
        monitor.apply_action(Action("undo", "kim"))[0].message == "The previous baseline is restored. By kim."
    )
    assert compute_abnormal_fraction(monitor.run(live[500 + rows_between :][:200])) > 0.9


@pytest.mark.parametrize("accept_count", [2, MAX_UNDO_DEPTH + 1])
def test_accepts_are_undone_newest_first_and_undo_reports_those_remaining(long_run, accept_count):
    model, live = long_run
    monitor = Monitor(model)
    for index in range(accept_count):
        live = inject_fault(live, slice(300 * index + 100, None), live.columns[index], offset=3)
        monitor.run(live[300 * index : 300 * index + 300])
        monitor.apply_action(Action("accept", "kim"))
    monitor = Monitor(model, state=monitor.snapshot())
    *earlier, last = (
        monitor.apply_action(Action("undo", "kim"))[0] for _ in range(min(accept_count, MAX_UNDO_DEPTH))
    )
    assert all("undo again" in event.message for event in earlier)
    is_restored = accept_count <= MAX_UNDO_DEPTH
    assert ("previous baseline is restored" if is_restored else "no longer be undone") in last.message
    unchanged = long_run[1][300 * accept_count :][:200]
    assert (compute_abnormal_fraction(monitor.run(unchanged)) < 0.1) == is_restored


def test_drift_that_has_raised_an_alarm_can_be_accepted(long_run):
    model, live = long_run
    monitor = Monitor(model)
    monitor.run(inject_fault(live, slice(None), "TI-105", offset=np.linspace(0, 2, len(live))))
    events = monitor.apply_action(Action("accept", "kim"))
    assert [(event.kind, event.change) for event in events] == [("drift", "accepted"), ("drift", "cleared")]


def test_read_drift_reports_the_drifted_tag_until_it_is_accepted(long_run, model):
    trained, live = long_run
    monitor = Monitor(trained)
    monitor.run(inject_fault(live, slice(None), "TI-105", offset=np.linspace(0, 2, len(live))))
    drift, is_accepted = read_drift(monitor.snapshot(), trained)
    assert (live.columns[drift.distances > drift.limit].tolist(), is_accepted) == (["TI-105"], False)
    assert not read_drift(monitor.snapshot(), model)[0].distances.any()  # the snapshot is of another model
    monitor.apply_action(Action("accept", "kim"))
    drift, is_accepted = read_drift(monitor.snapshot(), trained)
    assert (drift.distances.max(), is_accepted) == (0, True)


def test_read_accept_times_lists_the_accepts_that_still_apply(long_run):
    model, live = long_run
    monitor = Monitor(model)
    monitor.run(inject_fault(live[:500], slice(100, None), "TI-105", offset=3))
    monitor.apply_action(Action("accept", "kim"))
    assert read_accept_times(monitor.snapshot()) == [live.index[499].value]
    state = SNAPSHOT_CODEC.decode(monitor.snapshot())
    state.detection.accept_times = []  # as after a migration from format 1
    assert read_accept_times(SNAPSHOT_CODEC.encode(state)) is None
    monitor.apply_action(Action("undo", "kim"))
    assert read_accept_times(monitor.snapshot()) == []
