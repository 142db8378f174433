"""The alarm manager's life cycle, shelving, and the alarm rules."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plants import inject_fault, list_raised_alarms, run_monitor

from softsense import InputError, Monitor
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.delays import fit_delays
from softsense.monitor.alarms.manager import AlarmManager
from softsense.monitor.migrations.renamed_fields import MONITOR_STATE
from softsense.monitor.state import SNAPSHOT_CODEC
from softsense.records import Action
from softsense.utils.durations import DAY, HOUR, MINUTE
from softsense.utils.serialization import pack_value

STEPS = ["raised", "cleared", "acknowledge", "shelve", "unshelve", "stopped", "started", "wait"]


def apply_steps(steps, ignored_errors=()):
    """Apply one step a minute to a sensor alarm. Shelving lasts until the next `wait`."""
    manager, events, time = AlarmManager(), [], 0
    for step in steps:
        time += DAY if step == "wait" else MINUTE
        if step in ("raised", "cleared"):
            events += manager.report_condition(
                ConditionEvent(time, "sensor", "key", step, "TI-101", "message")
            )
        elif step in ("stopped", "started"):
            events += manager.report_condition(ConditionEvent(time, "process", "running", step, "", ""))
        elif step != "wait":
            alarm = next(iter(manager.alarms), None)
            try:
                events += manager.apply_action(Action(step, "kim", alarm.id if alarm else "", DAY // 2), time)
            except ignored_errors:
                continue
        events += manager.expire_shelving(time)
    state = manager.alarms[0].state if manager.alarms else "normal"
    return [event for event in events if event.kind == "sensor"], state


@pytest.mark.parametrize(
    ("steps", "changes", "state"),
    [
        ("raised acknowledge cleared", "raised acknowledged cleared", "normal"),
        ("raised cleared", "raised cleared", "returned"),
        ("raised cleared acknowledge", "raised cleared acknowledged", "normal"),
        ("raised shelve wait", "raised shelved unshelved", "unacknowledged"),
        (
            "raised shelve cleared raised cleared wait",
            "raised shelved cleared recurred subsided unshelved",
            "normal",
        ),
        (
            "raised shelve cleared raised wait",
            "raised shelved cleared recurred unshelved raised",
            "unacknowledged",
        ),
        ("raised acknowledge shelve unshelve", "raised acknowledged shelved unshelved", "unacknowledged"),
        ("raised shelve stopped unshelve", "raised shelved unshelved cleared", "suppressed"),
        ("raised stopped started", "raised cleared raised", "unacknowledged"),
        ("stopped raised cleared started", "", "normal"),
    ],
)
def test_life_cycle(steps, changes, state):
    events, final_state = apply_steps(steps.split())
    assert ([event.change for event in events], final_state) == (changes.split(), state)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(STEPS), max_size=14))
def test_no_alarm_is_lost_or_left_open(steps):
    events, state = apply_steps([*steps, "started", "wait"], InputError)
    transitions = [event for event in events if event.change in ("raised", "cleared")]
    assert [event.change for event in transitions] == (["raised", "cleared"] * len(transitions))[
        : len(transitions)
    ]
    assert all(start.id == end.id for start, end in zip(transitions[::2], transitions[1::2], strict=False))
    assert all(event.message == "message" for event in transitions[::2])
    is_active = [step for step in steps if step in ("raised", "cleared")][-1:] == ["raised"]
    assert is_active == (len(transitions) % 2 == 1) == (state in ("unacknowledged", "acknowledged"))


def test_shelving_expires_by_row_time(model, live, labs):
    live, monitor = inject_fault(live, slice(50, None), "TI-103", offset=5), Monitor(model)
    monitor.run(live[:100], labs)
    (alarm,) = monitor.alarms
    assert alarm.priority == "medium"
    monitor.apply_action(Action("shelve", "kim", alarm.id, 30 * MINUTE))
    monitor.run(live[100:200])
    assert [(event.change, event.time) for event in monitor.events] == [("unshelved", live.index[129].value)]
    with pytest.raises(InputError, match="No active alarm"):
        monitor.apply_action(Action("acknowledge", "kim", "a0"))


def test_shelving_by_the_clock_is_not_ended_by_rows_and_survives_a_snapshot(model, live, labs):
    live, monitor = inject_fault(live, slice(50, None), "TI-103", offset=5), Monitor(model)
    monitor.run(live[:100], labs)
    (alarm,), clock_time = monitor.alarms, live.index[110].value
    (event,) = monitor.apply_action(Action("shelve", "kim", alarm.id, HOUR), clock_time)
    assert (event.time, alarm.shelved_until) == (clock_time, clock_time + HOUR)
    monitor = Monitor(model, state=monitor.snapshot())
    monitor.run(live[100:300])
    assert monitor.events == monitor.expire_shelving(clock_time + HOUR - 1) == []
    (event,) = monitor.expire_shelving(clock_time + DAY)
    assert (event.change, event.time) == ("unshelved", clock_time + HOUR)
    assert event.message.endswith(alarm.message)
    assert monitor.expire_shelving(clock_time + DAY) == []


def test_accept_and_undo_carry_the_clock_time(model, live):
    monitor = Monitor(model)
    monitor.run(inject_fault(live, slice(100, None), "TI-103", offset=5)[:400])
    clock_time = monitor.last_time + DAY
    for verb in "accept", "undo":
        assert {event.time for event in monitor.apply_action(Action(verb, "kim"), clock_time)} == {clock_time}


def test_an_older_row_does_not_clear_an_alarm_before_the_clock_raised_it():
    manager = AlarmManager()
    manager.report_condition(ConditionEvent(HOUR, "sensor", "key", "raised", "TI-101", "message"))
    (event,) = manager.report_condition(ConditionEvent(MINUTE, "sensor", "key", "cleared", "TI-101", ""))
    assert event.time == HOUR


def test_shelving_a_process_alarm_covers_only_its_own_cause(model, live, labs):
    for rows in slice(100, 200), slice(700, None):
        live = inject_fault(live, rows, ["TI-101", "TI-102", "TI-103"], offset=5)
    live = inject_fault(live, slice(400, 500), ["TI-107", "TI-108", "TI-109"], offset=5)
    monitor = Monitor(model)
    monitor.run(live[:150], labs)
    (shelved,) = monitor.alarms
    monitor.apply_action(Action("shelve", "kim", shelved.id, DAY))
    monitor.run(live[150:800])
    _, unrelated, _, recurrence = monitor.events
    assert [event.change for event in monitor.events] == ["cleared", "raised", "cleared", "recurred"]
    assert (unrelated.kind, recurrence.id) == ("process", shelved.id)
    assert unrelated.tag != shelved.tag
    assert unrelated.tag in unrelated.message
    assert [alarm.state for alarm in monitor.alarms] == ["shelved, recurred", "returned"]
    events = monitor.apply_action(Action("unshelve", "anna", shelved.id))
    assert [(event.change, event.message) for event in events] == [
        ("unshelved", "By anna."),
        ("raised", recurrence.message),
    ]


@pytest.mark.parametrize(
    ("tag", "signature", "expected"),
    [
        ("B", (3.0, 4.0), "recurred"),
        ("A", (-4.0, -3.0), "raised"),
        ("A", (), "recurred"),
        ("B", (), "raised"),
    ],
)
def test_causes_are_distinguished_by_signature_or_else_by_tag(tag, signature, expected):
    manager = AlarmManager()
    (event,) = manager.report_condition(
        ConditionEvent(1, "process", "process", "raised", "A", "", signature=(4.0, 3.0))
    )
    manager.apply_action(Action("shelve", "kim", event.id, DAY), 2)
    manager.report_condition(ConditionEvent(3, "process", "process", "cleared", "A", ""))
    (event,) = manager.report_condition(
        ConditionEvent(4, "process", "process", "raised", tag, "", signature=signature)
    )
    assert event.change == expected


def restore_field_names(renames, value):
    """Invert `rename_fields`."""
    for record in value if isinstance(value, list) else [value] if value else []:
        if "*" in renames:
            restore_field_names(renames["*"], list(record.values()))
            continue
        restored = {}
        for old_name, change in renames.items():
            if isinstance(change, str):
                change = change, {}
            new_name, inner_renames = (old_name, change) if isinstance(change, dict) else change
            restored[old_name] = record.pop(new_name)
            if inner_renames:
                restore_field_names(inner_renames, restored[old_name])
        record.update(restored)


def downgrade_to_format_1(snapshot):
    document = msgspec.msgpack.decode(pack_value(SNAPSHOT_CODEC.decode(snapshot)))
    detection, manager = document["detection"], document["alarm_manager"]
    for detector in detection["detectors"]:
        del detector["type"]
    if detection["checkpoint"]:
        del detection["checkpoint"]["detector"]["type"]
    for alarm in manager["alarms"]:
        del alarm["is_shelved_by_clock"], alarm["signature"]
    manager["alarms"] = {alarm.pop("alarm_key"): alarm for alarm in manager["alarms"]}
    restore_field_names(MONITOR_STATE, document)
    return msgspec.msgpack.encode(document)


def test_a_snapshot_of_format_1_keeps_its_undo_checkpoint(model, live):
    live, monitor = inject_fault(live, slice(100, None), "TI-103", offset=5), Monitor(model)
    monitor.run(live[:400])
    monitor.apply_action(Action("accept", "kim"))
    restored = Monitor(model, state=downgrade_to_format_1(monitor.snapshot()))
    restored.apply_action(Action("undo", "kim"))
    assert restored.run(live[400:500])["alarm"].iloc[-1]


@pytest.mark.parametrize("duration", [-HOUR, 0, 31 * DAY])
def test_a_shelving_duration_out_of_range_is_refused(duration):
    manager = AlarmManager()
    (event,) = manager.report_condition(ConditionEvent(1, "sensor", "key", "raised", "TI-101", "message"))
    with pytest.raises(InputError, match="above 0 and up to 30 d"):
        manager.apply_action(Action("shelve", "kim", event.id, duration), 2)


@pytest.mark.parametrize("verb", ["acknowledge", "shelve"])
def test_a_snapshot_of_format_1_keeps_its_alarms(model, live, labs, verb):
    live, monitor = inject_fault(live, slice(50, 200), "TI-103", offset=5), Monitor(model)
    monitor.run(live[:100], labs)
    monitor.apply_action(Action(verb, "kim", monitor.alarms[0].id, 30 * MINUTE))
    restored = Monitor(model, state=downgrade_to_format_1(monitor.snapshot()))
    assert restored.alarms == monitor.alarms
    for engine in monitor, restored:
        engine.run(live[100:300])
    assert restored.events == monitor.events != []


def test_a_process_alarm_suppresses_the_alarm_of_a_stuck_sensor(model, live):
    live = inject_fault(live, slice(100, 400), ["TI-101", "TI-102", "TI-103"], offset=5)
    events = run_monitor(model, inject_fault(live, slice(150, None), "TI-110", value=80.0))[1]
    assert [(event.kind, event.change) for event in events.itertuples()] == [
        ("process", "raised"),
        ("process", "cleared"),
        ("sensor", "raised"),
    ]


def test_a_prediction_outside_its_specification_alarms(model, live, labs):
    results, events = run_monitor(model, live, labs, specs={"Purity": (-np.inf, 96.0)})
    assert set(list_raised_alarms(events)) == {("quality", "purity")}
    for event in events.itertuples():
        recent = results["purity_pred"][event.row - 4 : event.row + 1]
        assert ((recent > 96) == (event.change == "raised")).all()
    assert not results["alarm"].any()


def test_the_on_delay_exceeds_the_excursions_beyond_the_budget():
    anomaly_scores = np.full(40_000, 0.7)
    for start in range(0, len(anomaly_scores), 1000):
        anomaly_scores[start : start + 10 + start // 1000] = 1.01
    delays, estimate = fit_delays(anomaly_scores, MINUTE, 7 * DAY)
    assert 47 < delays.on_delay_rows < 60
    assert (estimate.excursions, estimate.is_within_budget) == (40, True)


def test_an_upset_held_active_by_its_missing_tag_does_not_mask_the_next(model, live):
    first = inject_fault(live, slice(100, 200), ["TI-101", "TI-102", "TI-103"], offset=5)
    tag = list_raised_alarms(run_monitor(model, first)[1])[0][1]
    second = inject_fault(first, slice(500, None), ["TI-107", "TI-108", "TI-109"], offset=5)
    results, events = run_monitor(model, inject_fault(second, slice(200, None), tag, value=np.inf))
    assert [kind for kind, _ in list_raised_alarms(events)] == ["process", "sensor", "process"]
    assert results["alarm"][110:].all()
