"""False positives, detection and fault isolation of the MSPC detector."""

import re

import numpy as np
import pandas as pd
import pytest
from support.plants import (
    NOISE_STD,
    inject_fault,
    list_raised_alarms,
    run_monitor,
    simulate_ar1,
    simulate_plant,
    train_model,
)

from softsense import Monitor
from softsense.monitor.alarms.messages import format_upset_message
from softsense.monitor.detection.base import DetectorContext
from softsense.monitor.detection.registry import create_detector, create_detector_state
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.tables.frames import convert_readings_frame
from softsense.utils.durations import DAY, HOUR, MINUTE
from softsense.utils.serialization import pack_value


def compute_abnormal_fraction(results):
    return (results["status"] == "abnormal").mean()


@pytest.mark.parametrize(("tag_count", "row_count"), [(8, 400), (20, 3000), (130, 300), (40, 100), (70, 200)])
def test_about_one_normal_row_in_a_hundred_is_abnormal(tag_count, row_count):
    readings = simulate_plant(row_count + 3000, seed=tag_count, tag_count=tag_count)[0]
    results, events = run_monitor(train_model(readings[:row_count]), readings[row_count:])
    assert compute_abnormal_fraction(results) < 0.025
    assert len(list_raised_alarms(events)) <= (row_count <= 200)


def test_quantized_held_copied_and_random_walk_tags_raise_no_alarm():
    readings, rng = simulate_plant(6000, seed=4, tag_count=12)[0], np.random.default_rng(4)
    readings["TI-101"] = readings["TI-101"].round()
    readings["TI-102"] = readings["TI-102"].to_numpy()[np.arange(6000) // 10 * 10]
    readings["TI-103"] += 0.05 * rng.normal(size=6000).cumsum()
    readings["copy"] = 1.8 * readings["TI-104"] + 32
    model = train_model(readings[:3000])
    results, events = run_monitor(model, readings[3000:])
    assert compute_abnormal_fraction(results) < 0.025
    assert not list_raised_alarms(events)
    assert model.modes[0].detectable_bias[2] > 5 * model.modes[0].detectable_bias[4]
    assert model.provenance.dropped_tags == {"copy": "a copy of TI-104"}


def test_statistics_are_invariant_to_units(history, live):
    factors = 10.0 ** np.linspace(-6, 6, live.shape[1])
    unscaled = run_monitor(train_model(history), live)[0]
    scaled = run_monitor(train_model(history * factors), live * factors)[0]
    np.testing.assert_allclose(scaled[["t2", "spe", "health"]], unscaled[["t2", "spe", "health"]], rtol=1e-4)


def test_t2_and_spe_match_their_definitions(model, history, live):
    scaled = ((live - history.mean()) / history.std()).to_numpy()
    variances, loadings = np.linalg.eigh(history.corr())
    scores, results = scaled @ loadings, run_monitor(model, live, adapt=False)[0]
    component_count = model.modes[0].noc_model.component_count
    np.testing.assert_allclose(
        results["t2"], (scores**2 / variances)[:, -component_count:].sum(1), rtol=0.05, atol=0.02
    )
    np.testing.assert_allclose(results["spe"], (scores**2)[:, :-component_count].sum(1), rtol=0.1, atol=0.02)


def test_the_stated_detectable_bias_is_detected(model, live):
    abnormal_fractions = []
    for tag, bias in zip(live, model.modes[0].detectable_bias, strict=True):
        results = run_monitor(
            model, inject_fault(live[:300], slice(50, None), tag, offset=bias), adapt=False
        )[0]
        abnormal_fractions.append(compute_abnormal_fraction(results[120:]))
    assert np.mean(abnormal_fractions) > 0.85
    assert np.median(model.modes[0].detectable_bias) < 3 * NOISE_STD


def test_a_change_of_dynamics_within_the_normal_range_is_detected(model, live):
    shuffled = live.copy()
    shuffled.iloc[300:] = live.iloc[300:].sample(frac=1, random_state=0).to_numpy()
    results, events = run_monitor(model, shuffled)
    assert (results["t2"] > results["t2_limit"]).mean() < 0.02
    assert compute_abnormal_fraction(results[330:]) > 0.95
    assert [kind for kind, _ in list_raised_alarms(events)] == ["process"]


@pytest.mark.parametrize("bias", [2, 6, 40])
def test_a_biased_sensor_is_isolated_with_its_expected_value(model, live, bias):
    results, events = run_monitor(model, inject_fault(live, slice(200, 400), "TI-104", offset=bias))
    assert list_raised_alarms(events) == [("sensor", "TI-104")]
    assert list(events["change"]) == ["raised", "cleared"]
    assert (results["suspect"][205:400] == "TI-104").mean() > 0.98
    reading, expected = map(
        float, re.match(r"TI-104 reads (\S+), expected (\S+)\.", events["message"][0]).groups()
    )
    assert reading - expected == pytest.approx(bias, abs=4 * NOISE_STD)
    assert events["row"][1] < 470
    assert results["alarm"].sum() == events["row"][1] - events["row"][0]


def test_a_biased_sensor_does_not_smear_onto_the_others(model, live):
    (block,) = Monitor(model).replay(
        convert_readings_frame(inject_fault(live[:200], slice(100, None), "TI-104", offset=8))
    )
    error = np.abs(block.expected - live[:200].to_numpy())[100:].mean(0)
    assert error.max() < 3 * NOISE_STD
    assert np.flatnonzero(np.abs(block.deviations[100:]).mean(0) > 2).tolist() == [3]


def test_a_biased_sensor_does_not_reach_the_prediction(model, live, column):
    tag = model.regression_models[0].validation_report.influences[0].tag
    results = run_monitor(model, inject_fault(live, slice(200, None), tag, offset=20))[0][200:]
    assert (results["purity_pred"] - column[1]).abs().mean() < 0.2
    assert set(results["purity_quality"]) == {"uncertain"}


def test_an_upset_is_one_process_alarm(model, live, history):
    direction = np.linalg.eigh(history.cov())[1][:, -1]
    events = run_monitor(model, inject_fault(live, slice(200, 400), live.columns, offset=30 * direction))[1]
    assert [kind for kind, _ in list_raised_alarms(events)] == ["process"]


def test_an_active_sensor_alarm_does_not_mask_an_upset(model, live):
    live = inject_fault(live, slice(100, None), "TI-104", offset=5)
    events = run_monitor(
        model, inject_fault(live, slice(400, None), ["TI-101", "TI-107", "TI-110"], offset=3)
    )[1]
    assert [kind for kind, _ in list_raised_alarms(events)] == ["sensor", "process"]


def test_an_active_upset_does_not_mask_a_much_larger_one(model, live):
    live = inject_fault(live, slice(100, None), ["TI-101", "TI-107"], offset=2)
    events = run_monitor(
        model, inject_fault(live, slice(400, None), ["TI-103", "TI-110", "TI-111"], offset=25)
    )[1]
    alarm_rows = events.query("change == 'raised' and kind == 'process'")["row"]
    assert alarm_rows.between(400, 410).tolist() == [False, True]


def test_an_upset_names_the_tags_that_moved_with_their_true_values(model, live):
    events = run_monitor(model, inject_fault(live, slice(100, None), ["TI-102", "TI-105"], offset=-30))[1]
    quoted = dict(re.findall(r"(TI-\d+) reads \S+, expected ([\d.]+\d)", events["message"].iloc[-1]))
    truth = live.iloc[events["row"].iloc[-1]]
    assert {tag: float(value) for tag, value in quoted.items()} == pytest.approx(
        truth[["TI-102", "TI-105"]].to_dict(), abs=1.2
    )


def test_the_row_that_raises_an_alarm_has_the_expected_values_of_its_message(model, live):
    readings = inject_fault(live[:200], slice(100, None), ["TI-102", "TI-105"], offset=-30)
    (block,) = Monitor(model).replay(convert_readings_frame(readings))
    (event,) = (event for event in block.events if (event.kind, event.change) == ("process", "raised"))
    row, formatter = block.time.searchsorted(event.time), TagFormatter(model.variable_grid)
    for index in 1, 4:
        assert (
            formatter.format_reading(index, readings.iloc[row, index], block.expected[row, index])
            in event.message
        )
    assert np.flatnonzero(np.abs(block.deviations[row]) > 4).tolist() == [1, 4]


@pytest.mark.parametrize("sensor_index", [None, 1])
def test_explaining_and_formatting_change_no_result_or_state(model, live, sensor_index):
    readings = inject_fault(live[:50], slice(40, None), ["TI-102", "TI-105"], offset=-30)
    detector_model, formatter = model.modes[0].detector, TagFormatter(model.variable_grid)
    state = create_detector_state(detector_model)
    detector = create_detector(detector_model, state, DetectorContext("", MINUTE, True, formatter))
    output = detector.score(MINUTE * np.arange(50), np.ascontiguousarray(readings), None)
    encoded = pack_value([output, state])
    explanation = detector.explain(45, sensor_index)
    assert "TI-105 reads" in format_upset_message(explanation, formatter)
    assert sorted(explanation.tag_indices) == [1, 4]
    assert pack_value([output, state]) == encoded


@pytest.fixture(scope="module")
def redundant_pair():
    """A model and live rows with a flow and its valve, which are correlated only with each other."""
    readings, rng = simulate_plant(8000, seed=6, tag_count=6)[0], np.random.default_rng(6)
    flow = 20 + simulate_ar1(rng, 8000, 1, 0.95)[:, 0]
    readings = readings.assign(
        flow=flow + 0.03 * rng.normal(size=8000), valve=flow + 0.03 * rng.normal(size=8000)
    )
    return train_model(readings[:4000]), readings[4000:]


def test_losing_one_of_a_pair_does_not_make_the_other_alarm(redundant_pair):
    results, events = run_monitor(
        redundant_pair[0], inject_fault(redundant_pair[1], slice(100, None), "flow", value=np.inf)
    )
    assert list_raised_alarms(events) == [("sensor", "flow")]
    assert compute_abnormal_fraction(results) < 0.02


def test_a_pair_that_disagrees_gives_one_alarm_which_outlasts_the_loss_of_either(redundant_pair):
    live = inject_fault(redundant_pair[1][:1000], slice(100, None), "flow", offset=0.7)
    results, events = run_monitor(
        redundant_pair[0], inject_fault(live, slice(400, 700), "valve", value=np.inf)
    )
    assert "either may be wrong" in events["message"][0]
    assert {kind for kind, _ in list_raised_alarms(events)} == {"sensor"}
    assert results["alarm"][110:].all()


def test_a_routine_backwash_does_not_alarm():
    readings, rng = simulate_plant(25_000, seed=7, tag_count=6)[0], np.random.default_rng(7)
    readings["wash"] = 5 + 0.1 * rng.normal(size=25_000) + 40 * (np.arange(25_000) % 1440 < 5)
    assert not list_raised_alarms(run_monitor(train_model(readings[:20_000]), readings[20_000:])[1])


def test_a_tighter_budget_gives_a_longer_delay(history):
    loose, tight = train_model(history, budget=6 * HOUR), train_model(history, budget=365 * DAY)
    assert loose.delays.on_delay_rows < tight.delays.on_delay_rows
    assert loose.provenance.false_alarms.is_supported
    assert not tight.provenance.false_alarms.is_supported


def test_an_alarm_is_labeled_as_a_known_or_a_novel_fault(column, history, live):
    def inject_leak(rows):
        return inject_fault(rows, slice(50, None), ["TI-101", "TI-102", "TI-103"], offset=2)

    def inject_oscillation(rows):
        oscillation = 1.5 * simulate_ar1(np.random.default_rng(len(rows)), len(rows) - 50, 2, -0.5)
        return inject_fault(rows, slice(50, None), ["TI-107", "TI-108"], offset=oscillation)

    examples = column[0][4000:4400]
    model = train_model(
        history, faults=[("leak", inject_leak(examples)[50:]), ("hunting", inject_oscillation(examples)[50:])]
    )
    novel = inject_fault(live[:200], slice(50, None), ["TI-110", "TI-111"], offset=-4)
    for rows, label in (
        (inject_leak(live[:200]), '"leak"'),
        (inject_oscillation(live[:200]), '"hunting"'),
        (novel, "unlike"),
    ):
        events = run_monitor(model, rows)[1]
        assert label in events.query("kind == 'process'")["message"].iloc[-1]


def test_tennessee_eastman(shared_data):
    def read_run(name):
        return pd.read_csv(shared_data / f"tep/{name}.csv.gz")

    model = train_model(read_run("d00"), read_run("d00_te"))
    flags = np.array(
        [
            run_monitor(model, read_run(f"d{n:02d}_te"))[0]["status"] != "normal"
            for n in range(1, 22)
            if n not in (3, 9, 15)
        ]
    )
    assert flags[:, :160].mean() <= 0.01
    assert 1 - flags[:, 160:].mean() <= 0.04
