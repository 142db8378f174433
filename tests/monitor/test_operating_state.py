"""Operating states and modes, and the screening of training data."""

import numpy as np
import pytest
from support.plants import inject_fault, list_raised_alarms, run_monitor, simulate_plant, train_model

from softsense import InputError
from softsense.utils.durations import MINUTE


def inject_shutdown(readings, rows):
    return inject_fault(readings, rows, readings.columns, offset=-78)


def count_removed_rows(model):
    return {(removal.reason, removal.tag): removal.rows for removal in model.provenance.removals}


def test_a_stopped_plant_is_off_until_it_has_settled(history, live):
    model = train_model(inject_shutdown(history, slice(500, 900)), running="ti-101 > 40", settle=20 * MINUTE)
    unsettled = inject_fault(
        inject_shutdown(live, slice(200, 400)), slice(400, 418), live.columns[1:], offset=6
    )
    results, events = run_monitor(model, unsettled)
    assert count_removed_rows(model) == {("not running, or settling", ""): 420}
    assert np.flatnonzero(results["status"] == "off").tolist() == list(range(200, 420))
    assert list(events["change"]) == ["stopped", "started"]
    assert (results["status"][420:] == "normal").mean() > 0.97


def test_a_stop_clears_alarms_and_a_stop_without_data_is_unknown(history, live):
    model = train_model(history, running="TI-101 > 40")
    live = inject_shutdown(inject_fault(live, slice(100, 200), "TI-105", offset=5), slice(200, None))
    results, events = run_monitor(model, inject_fault(live, slice(400, None), live.columns, value=np.inf))
    assert list_raised_alarms(events) == [("sensor", "TI-105"), ("data", "")]
    assert not results["alarm"][200:].any()
    assert set(results["status"][400:]) == {"unknown"}


def test_a_failed_running_tag_does_not_switch_the_monitor_off(history, live):
    model = train_model(history, running="TI-101 > 40")
    results, events = run_monitor(model, inject_fault(live, slice(100, None), "TI-101", value=-9999))
    assert "off" not in set(results["status"])
    assert list_raised_alarms(events) == [("sensor", "TI-101")]
    results, events = run_monitor(
        model, inject_fault(inject_shutdown(live, slice(100, 300)), slice(200, None), "TI-101", value=np.inf)
    )
    assert set(results["status"][240:]) == {"unknown"}
    assert list_raised_alarms(events) == [("data", "TI-101")]


def test_a_totalizer_is_dropped(history):
    model = train_model(history.assign(FQ=history["TI-101"].cumsum() % 1e5))
    assert model.provenance.dropped_tags == {"FQ": "a counter or total"}


def add_grades(readings, grades):
    grade = np.array(grades)[np.arange(len(readings)) * len(grades) // len(readings)]
    return readings.add((grade == "B") * 10.0, axis=0).assign(SP=(grade == "B") * 5.0, grade=grade)


def test_each_grade_has_its_own_baseline(history, live):
    model = train_model(add_grades(history, list("ABAB")), mode="grade", settle=0)
    results, events = run_monitor(model, add_grades(live, list("ABAC")))
    assert [mode.name for mode in model.modes] == ["A", "B"]
    assert (results["status"][:600] == "normal").mean() > 0.97
    assert set(results["status"][600:]) == {"unknown"}
    assert list_raised_alarms(events) == [("model", "grade")]
    mislabelled = run_monitor(model, add_grades(live, ["B"]).assign(grade="A"))[0]
    assert set(mislabelled["status"]) == {"abnormal"}


@pytest.mark.parametrize("row_count", [700, 1500, 2300])  # of 3,000
def test_a_shutdown_is_found_and_a_condition_suggested(history, row_count):
    model = train_model(inject_shutdown(history, slice(500, 500 + row_count)))
    assert count_removed_rows(model) == {("shutdown", ""): row_count}
    assert "--running" in model.provenance.advice[0]


def test_a_spare_unit_that_is_mostly_idle_is_not_a_shutdown(history):
    model = train_model(inject_fault(history, slice(2300), history.columns[:4], offset=-80))
    assert ("shutdown", "") not in count_removed_rows(model)


@pytest.mark.parametrize(
    ("rows", "value", "reason"),
    [
        (slice(77, 78), -9999, "gross outlier"),
        (slice(0, None, 9), -9999, "gross outlier"),
        (slice(100, 300), 0, "gross outlier"),
        (slice(100, 500), 80.5, "stuck"),
    ],
)
def test_invalid_training_values_do_not_inflate_the_detectable_bias(model, history, rows, value, reason):
    screened_model = train_model(inject_fault(history, rows, "TI-102", value=value))
    assert (reason, "TI-102") in count_removed_rows(screened_model)
    assert screened_model.modes[0].detectable_bias[1] < 1.3 * model.modes[0].detectable_bias[1]


def test_a_nearly_constant_chart_does_not_inflate_the_other_limits():
    readings = simulate_plant(490, seed=1, tag_count=6)[0]
    readings = readings.assign(feed=readings["TI-101"] - 30, SP=6.0 + (np.arange(490) >= 200))
    noc_model = train_model(inject_fault(readings, slice(200, 260), "feed", value=0)).modes[0].noc_model
    assert noc_model.limit_factors.max() < 1000


def test_a_level_that_history_ends_on_is_not_an_outlier(history):
    assert not count_removed_rows(train_model(inject_fault(history, slice(2800, None), "TI-102", offset=200)))


def test_a_skipped_period_is_not_learned(history, live):
    def inject_bias(readings, rows):
        return inject_fault(readings, rows, "TI-102", offset=3)

    period = history.index[1000].value, history.index[1499].value
    model = train_model(inject_bias(history, slice(1000, 1500)), skip=[period])
    assert count_removed_rows(model) == {("excluded", ""): 500}
    assert list_raised_alarms(run_monitor(model, inject_bias(live, slice(100, None)))[1]) == [
        ("sensor", "TI-102")
    ]


def test_history_with_missing_values_trains(model, history):
    incomplete_history = history.mask(np.random.default_rng(0).random(history.shape) < 0.1, np.inf).assign(
        dead=np.inf
    )
    imputed_model = train_model(incomplete_history)
    assert imputed_model.provenance.dropped_tags == {"dead": "no values"}
    assert np.median(imputed_model.modes[0].detectable_bias / model.modes[0].detectable_bias) < 1.3


def test_no_lagged_row_spans_two_runs(history):
    model = train_model(history[:1000], history[1000:2000], history[2000:])
    innovation_count = model.modes[0].noc_model.statistics.innovations.weight
    assert innovation_count >= 3000 - 2 * 9
    assert innovation_count < train_model(history).modes[0].noc_model.statistics.innovations.weight


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"running": "TI-101"}, "no comparison"),
        ({"running": "TI-999 > 5"}, "does not have"),
        ({"running": "TI-101 > high"}, "not a number"),
        ({"running": "TI-101 > 500"}, "not running"),
        ({"mode": "TI-101"}, "--mode allows at most"),
        ({"exclude": ["nothing"]}, "--exclude"),
        ({"specs": {"purity": (0, 1)}}, "not a target"),
        ({"budget": 0}, "budget"),
    ],
)
def test_invalid_options_are_refused(history, options, message):
    with pytest.raises(InputError, match=message):
        train_model(history, **options)


def test_tags_from_another_period_are_refused_by_name():
    readings = simulate_plant(1000, seed=1)[0]
    late_tags = ["TI-101", "TI-102"]
    readings = inject_fault(readings, slice(None, 600), late_tags, value=np.inf)
    readings = inject_fault(readings, slice(600, None), readings.columns.difference(late_tags), value=np.inf)
    with pytest.raises(InputError, match="TI-101 and TI-102 come from other times"):
        train_model(readings)
