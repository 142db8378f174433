"""The JSON that MQTT and push sources accept."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.readers import get_tag_series

from softsense.connectors import json_codec
from softsense.connectors.base import SourceRequest
from softsense.connectors.json_codec import MAX_PAYLOAD_STEPS, SampleCollector
from softsense.errors import InputError
from softsense.records import ReadOptions
from softsense.utils.durations import MINUTE, SECOND
from softsense.utils.timestamps import MIN_TIMESTAMP

START = 1_600_000_020  # Unix time of a whole minute
RECEIVED = 1_700_000_000 * SECOND


def collect_message(message, tags=("a", "b"), timezone=None, after=MIN_TIMESTAMP):
    request = SourceRequest("client", list(tags), ["lab"], MINUTE, read_options=ReadOptions(timezone))
    collector = SampleCollector(request, after)
    collector.add_payload(json.dumps(message).encode(), RECEIVED)
    return collector


def get_samples(collector, tag="a"):
    return [
        (time.value // SECOND, value)
        for time, value in get_tag_series(collector.to_poll_result(), tag).items()
    ]


@pytest.mark.parametrize(
    "message",
    [
        {"Timestamp": START, "A": 1},
        {"TS": START, "Tag": "a", "Value": 1, "Quality": "GOOD"},
        {"TIME": START, "Values": {"a": 1}, "QUALITY": 192},
        {"a": {"Value": 1, "Timestamp": START}},
    ],
)
def test_keys_match_in_any_case(message):
    collector = collect_message(message)
    assert (get_samples(collector), collector.ignored_names) == ([(START, 1)], set())


@pytest.mark.parametrize(
    "message",
    [
        {"tag": "a", "value": 1, "Quality": "Bad"},
        {"a": 1, "b": 2, "quality": "Uncertain"},
        {"values": {"a": 1}, "Quality": 0},
        {"a": {"value": 1, "Quality": False}},
        {"a": {"value": 1, "quality": "Good"}, "Quality": "Bad"},
    ],
)
def test_bad_quality_applies_to_every_value_of_the_entry(message):
    assert np.isnan(get_samples(collect_message(message))[0][1])


def test_a_tag_of_the_model_is_not_taken_for_a_key():
    tags = ["TS", "Value", "quality"]
    collector = collect_message({"time": START, "TS": 1, "Value": 2, "quality": 3}, tags)
    assert [get_samples(collector, tag) for tag in tags] == [[(START, 1)], [(START, 2)], [(START, 3)]]
    collector = collect_message({"tag": "TS", "value": 1, "quality": "Bad"}, tags)
    assert np.isnan(get_samples(collector, "TS")[0][1])


def test_unknown_keys_are_listed_in_every_layout():
    message = [{"tag": "a", "value": 1, "q": 0}, {"values": {"a": 1}, "t": 0}, {"a": {"v": 1}, "c": 1}]
    assert collect_message(message).ignored_names == {"q", "t", "v", "c"}


@pytest.mark.parametrize(("timezone", "offset"), [(None, "Z"), ("Europe/Berlin", "+02:00")])
def test_a_time_without_a_zone_is_in_the_zone_of_the_model(timezone, offset):
    message = {"time": "2025-07-01T06:00:00", "available": "2025-07-01T08:00:00Z", "lab": 1}
    (lab,) = collect_message(message, timezone=timezone).to_poll_result().labs
    assert lab.time == pd.Timestamp(f"2025-07-01T06:00:00{offset}").value
    assert lab.available == pd.Timestamp("2025-07-01T08:00:00Z").value


def test_only_a_live_message_is_resolved_in_the_repeated_hour(monkeypatch):
    def collect_local_time(local_time, now):
        monkeypatch.setattr(json_codec, "time", SimpleNamespace(time_ns=lambda: pd.Timestamp(now).value))
        return get_samples(collect_message({"time": local_time, "a": 1}, timezone="Europe/Berlin"))[0][0]

    for now in "2025-10-26T00:30Z", "2025-10-26T01:30Z":
        assert collect_local_time("2025-10-26T02:30", now) == pd.Timestamp(now).timestamp()
    with pytest.raises(InputError, match="occurs twice"):
        collect_local_time("2025-10-26T02:30", "2025-10-27T00:00Z")
    with pytest.raises(InputError, match="does not exist"):
        collect_local_time("2025-03-30T02:30", "2025-03-30T01:30Z")


def test_the_step_limit_counts_only_steps_that_would_be_stored():
    def create_rows(steps, tag="a"):
        return [{"time": START + 60 * step, tag: 1} for step in steps]

    at_limit = list(range(0, MAX_PAYLOAD_STEPS + 1, 50_000))
    over_limit = [*at_limit, MAX_PAYLOAD_STEPS + 1]
    assert not collect_message(create_rows(at_limit)).is_empty
    with pytest.raises(InputError, match="250,001 steps"):
        collect_message(create_rows(over_limit))
    assert not collect_message(create_rows(over_limit), after=START * SECOND).is_empty
    assert not collect_message(create_rows(over_limit, "lab")).is_empty
    assert not collect_message(create_rows([0, 1, -5_256_000, 2])).is_empty  # a mistyped year
