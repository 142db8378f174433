"""Alarms on tags that were constant or collinear in training."""

import numpy as np
import pandas as pd
import pytest
from support.plants import inject_fault, list_raised_alarms, run_monitor, train_model

from softsense import InputError, Monitor
from softsense.monitor.sensor_validation.redundant_tags import RedundantTagState
from softsense.monitor.state import SNAPSHOT_CODEC
from softsense.records import Action

ACCEPT, UNDO = Action("accept", "kim"), Action("undo", "kim")


def add_redundant_tags(readings):
    jittering = np.where(np.arange(len(readings)) % 2, 14.62, float(np.float32(14.62)))
    return readings.assign(SP=jittering, RELIEF=0.0, COPY=1.8 * readings["TI-101"] + 32)


def get_active_tags(monitor):
    return [alarm.tag for alarm in monitor.alarms if alarm.active]


def compute_normal_fraction(results):
    return (results["status"] == "normal").mean()


@pytest.fixture(scope="module")
def model(history):
    return train_model(add_redundant_tags(history))


@pytest.fixture(scope="module")
def live(column):
    return add_redundant_tags(column[0][3000:])


@pytest.mark.parametrize(("tag", "step"), [("SP", 0.1), ("RELIEF", 800), ("COPY", 2)])
def test_a_sustained_excursion_raises_one_alarm_that_clears_on_return(model, live, tag, step):
    results, events = run_monitor(model, inject_fault(live[:800], slice(300, 500), tag, offset=step))
    assert tag in model.provenance.dropped_tags
    assert events[["change", "tag", "row"]].to_numpy().tolist() == [
        ["moved", tag, 300],
        ["raised", tag, 299 + model.delays.on_delay_rows],
        ["cleared", tag, 499 + model.delays.off_delay_rows],
    ]
    assert set(results["status"][300:500]) == {"abnormal"} and (results["health"][300:500] > 1).all()
    assert (results["suspect"][300:500] == tag).mean() > 0.9 and results["alarm"][350:500].all()
    assert compute_normal_fraction(results[:300]) > 0.95 and compute_normal_fraction(results[500:]) > 0.95


def test_brief_excursions_are_journalled_once_and_raise_no_alarm(model, live):
    rows = np.flatnonzero(np.arange(800) % 20 > 16)
    results, events = run_monitor(model, inject_fault(live[:800], rows, "RELIEF", value=800))
    assert list(events["change"]) == ["moved"]
    assert set(results["status"].iloc[rows]) == {"abnormal"}


def test_a_cycling_tag_does_not_chatter(model, live):
    rows = np.flatnonzero(np.arange(len(live)) % 200 < 80)
    events = run_monitor(model, inject_fault(live, rows, "RELIEF", value=40))[1]
    assert list(events.query("tag == 'RELIEF' and change != 'moved'")["change"]) == [
        "raised",
        "cleared",
        "raised",
    ]


def test_missing_values_do_not_clear_the_alarm(model, live):
    moved = inject_fault(live[:600], slice(100, None), "RELIEF", value=800)
    results, events = run_monitor(model, inject_fault(moved, slice(300, None), "RELIEF", value=np.inf))
    assert list(events["change"]) == ["moved", "raised"]
    assert compute_normal_fraction(results[100:]) == 0


def test_a_failed_reference_tag_raises_no_alarm_on_its_copy(model, live):
    events = run_monitor(model, inject_fault(live[:400], slice(100, None), "TI-101", value=-9999))[1]
    assert list_raised_alarms(events) == [("sensor", "TI-101")]


@pytest.mark.parametrize(("tag", "noise"), [("SP", 0), ("RELIEF", 0.2), ("COPY", 0)])
def test_a_new_level_is_accepted_and_undone(model, live, tag, noise):
    step = 5 + noise * np.random.default_rng(0).normal(size=len(live) - 100)
    live, monitor = inject_fault(live, slice(100, None), tag, offset=step), Monitor(model)
    monitor.run(live[:300])
    accepted, cleared = monitor.apply_action(ACCEPT)
    assert f"includes {tag} at" in accepted.message and (cleared.change, cleared.tag) == ("cleared", tag)

    monitor = Monitor(model, state=monitor.snapshot())
    assert compute_normal_fraction(monitor.run(live[300:600])) > 0.95 and not get_active_tags(monitor)
    moved_again = Monitor(model, state=monitor.snapshot())
    moved_again.run(inject_fault(live[600:700], slice(None), tag, offset=-2.5))
    assert get_active_tags(moved_again) == [tag]

    monitor.apply_action(UNDO)
    assert compute_normal_fraction(monitor.run(live[600:700])) == 0 and get_active_tags(monitor) == [tag]


def test_a_sentinel_value_cannot_be_accepted(model, live):
    monitor = Monitor(model)
    monitor.run(inject_fault(live[:300], slice(100, None), "SP", value=-9999))
    with pytest.raises(InputError, match="nothing to accept"):
        monitor.apply_action(ACCEPT)
    assert get_active_tags(monitor) == ["SP"]


def test_any_split_into_blocks_gives_the_same_results(model, live):
    rng, live = np.random.default_rng(1), live[:900]
    levels = rng.choice([0, 0, 7, np.inf], 200).repeat(rng.integers(1, 40, 200))[: len(live)]
    live, unsplit, split = live.assign(RELIEF=levels), Monitor(model), Monitor(model)
    expected, tables, events = unsplit.run(live), [], []
    for start in range(0, len(live), 7):
        split = Monitor(model, state=split.snapshot())
        tables.append(split.run(live[start : start + 7]))
        events += split.events
    assert events == unsplit.events and {"raised", "cleared"} <= {event.change for event in events}
    pd.testing.assert_frame_equal(pd.concat(tables).astype({"suspect": "str"}), expected)


def test_a_snapshot_of_format_1_raises_the_alarm_for_a_tag_that_has_already_moved(model, live):
    live, monitor = inject_fault(live, slice(100, None), "RELIEF", value=800), Monitor(model)
    monitor.run(live[:102])
    state = SNAPSHOT_CODEC.decode(monitor.snapshot())
    state.detection.redundant_tags = RedundantTagState()  # the default, which format 1 decodes to
    monitor = Monitor(model, state=SNAPSHOT_CODEC.encode(state))
    monitor.run(live[102:200])
    assert get_active_tags(monitor) == ["RELIEF"]
