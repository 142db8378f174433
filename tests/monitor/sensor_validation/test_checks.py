"""Missing, stuck, spiking and out-of-range readings, as the whole engine reports them."""

import numpy as np
import pytest
from support.plants import inject_fault, list_raised_alarms, run_monitor, train_model

BAD = np.inf  # a bad value; NaN in a table is an empty cell, which is held for a few steps


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [(BAD, "no fresh, good value"), (np.nan, "no fresh"), (-9999, "out of range"), (2e300, "out of range")],
)
def test_a_failed_sensor_gives_one_alarm_and_predictions_continue(
    model, live, column, value, expected_message
):
    results, events = run_monitor(model, inject_fault(live, slice(200, 400), "TI-103", value=value))
    assert list_raised_alarms(events) == [("sensor", "TI-103")]
    assert expected_message in events["message"][0]
    assert events.query("change == 'cleared'")["row"].tolist() == [409]
    assert (results["purity_pred"] - column[1]).abs().max() < 0.7


def test_an_out_of_range_value_is_not_normal(model, live):
    results = run_monitor(model, inject_fault(live, slice(200, 220), "TI-103", value=-9999))[0]
    assert set(results["status"][200:220]) == {"abnormal"}
    assert set(results["suspect"][200:220]) == {"TI-103"}
    assert (results["status"][220:260] == "normal").mean() > 0.9


def test_the_return_from_a_sentinel_value_is_no_spike(model, live):
    results = run_monitor(model, inject_fault(live, slice(200, 220), "TI-103", value=-1.7e308))[0]
    assert results["status"].iloc[220] == "normal"
    assert np.isfinite(results["health"]).all()


def test_a_stuck_sensor_is_identified(model, live):
    events = run_monitor(
        model, inject_fault(live, slice(200, None), "TI-103", value=live["TI-103"].iloc[200])
    )[1]
    assert list_raised_alarms(events) == [("sensor", "TI-103")]
    assert "stuck" in events["message"].iloc[-1]


def test_a_tag_that_is_constant_when_off_can_still_be_stuck_when_on(history, live):
    def simulate_current(rows):
        return (30 + np.random.default_rng(0).normal(size=len(rows))) * (np.arange(len(rows)) % 600 < 300)

    model, live = (
        train_model(history.assign(amps=simulate_current(history))),
        live.assign(amps=simulate_current(live)),
    )
    assert not list_raised_alarms(run_monitor(model, live)[1])
    assert list_raised_alarms(
        run_monitor(model, inject_fault(live, slice(100, 250), "amps", value=30.1))[1]
    ) == [("sensor", "amps")]


def test_many_sentinel_values_are_one_data_alarm(model, live):
    assert list_raised_alarms(
        run_monitor(model, inject_fault(live, slice(200, None), live.columns[:4], value=-9999))[1]
    ) == [("data", "")]


def test_a_spike_is_journalled_and_does_not_alarm(model, live):
    results, events = run_monitor(model, inject_fault(live, slice(200, 201), "TI-103", offset=25))
    assert events[["kind", "change", "tag"]].to_numpy().tolist() == [["sensor", "spike", "TI-103"]]
    assert list(results["status"][200:203]) == ["abnormal", "normal", "normal"]
    baseline = run_monitor(model, live)[0]
    assert abs(results["purity_pred"] - baseline["purity_pred"]).max() < 0.3


def test_a_sensor_that_keeps_spiking_alarms_once(model, live):
    events = run_monitor(model, inject_fault(live, slice(200, 400, 6), "TI-103", offset=25))[1]
    assert list(events["change"]) == ["spike", "raised", "cleared"]
    assert "keeps spiking" in events["message"][1]


def test_tags_that_fail_together_give_one_alarm_and_wider_intervals(model, live):
    tags = [importance.tag for importance in model.regression_models[0].validation_report.influences[:5]]
    results, events = run_monitor(model, inject_fault(live, slice(200, None), tags, value=BAD))
    baseline = run_monitor(model, live)[0]
    assert list_raised_alarms(events) == [("data", "")]
    assert (results["status"][200:] == "abnormal").mean() < 0.03
    assert (results["spe_limit"][200:] < baseline["spe_limit"][200:]).all()
    assert (results.eval("purity_high - purity_low") > baseline.eval("purity_high - purity_low"))[200:].all()


@pytest.mark.parametrize("outage", ["bad", "absent", "frozen"])
def test_no_data_is_unknown_and_one_data_alarm(model, live, outage):
    if outage == "absent":
        faulty = live.drop(live.index[200:300])
    else:
        faulty = inject_fault(
            live, slice(200, 300), live.columns, value=BAD if outage == "bad" else live.iloc[199].to_numpy()
        )
    results, events = run_monitor(model, faulty)
    outage_results = results[230:300]
    assert set(outage_results["status"]) == {"unknown"}
    assert set(outage_results["purity_quality"]) == {"bad"}
    assert outage_results[["t2", "spe", "health", "purity_pred"]].isna().all(axis=None)
    assert list_raised_alarms(events) == [("data", "")]
    assert results[["health", "purity_pred"]][300:].notna().all(axis=None)


@pytest.mark.parametrize("missing_tags", ["top contributor", "all"])
def test_missing_data_never_clears_an_alarm(model, live, missing_tags):
    live = inject_fault(live, slice(100, None), "TI-103", offset=5)
    tags = "TI-103" if missing_tags == "top contributor" else live.columns
    results, events = run_monitor(model, inject_fault(live, slice(200, None), tags, value=BAD))
    assert results["alarm"][110:].all()
    assert "cleared" not in set(events["change"])


def test_a_fault_is_detected_despite_missing_cells(model, live):
    incomplete = live.mask(np.random.default_rng(0).random(live.shape) < 0.05, BAD)
    results = run_monitor(model, inject_fault(incomplete, slice(600, None), "TI-102", offset=3))[0]
    assert (results["status"][:600] == "abnormal").mean() < 0.03
    assert (results["status"][610:] == "abnormal").mean() > 0.9


def test_many_out_of_range_values_are_an_upset_with_no_prediction(model, live):
    results, events = run_monitor(model, inject_fault(live, slice(200, None), live.columns[:8], value=-5000))
    assert [kind for kind, _ in list_raised_alarms(events)] == ["process"]
    assert set(results["status"][200:]) == {"abnormal"}
    assert set(results["purity_quality"][200:]) == {"bad"}
