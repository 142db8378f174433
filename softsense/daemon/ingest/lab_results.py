"""Validates, deduplicates and stores lab results.

A result arrives with a poll (`add_source_results`) or in a user request (`add_manual_result`), and is stored
as pending. `IngestPipeline.store_poll` passes it to `Monitor.step` with the first block of rows that reaches
its `available` time.
"""

import time
from collections import Counter
from dataclasses import replace

from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.monitor.model import Model
from softsense.records import LabResult
from softsense.tables.options import normalize_name
from softsense.tables.samples import parse_lab_result
from softsense.utils.durations import MINUTE
from softsense.utils.formatting import format_list, format_quoted
from softsense.utils.timestamps import MIN_TIMESTAMP, format_iso

# A result may be entered ahead of its nominal sample time. A longer lead indicates a wrong time zone.
MAX_LEAD = 30 * MINUTE


def add_source_results(
    store: StoreWriter, monitor: str, model: Model, labs: list[LabResult], start: int
) -> Counter[str]:
    """Store the results that have a new sample or a new value, since sources repeat their results.

    Samples from before `start` are ignored. Return the count of stored results under "labs", and that of
    results dropped for their future sample time under "future".
    """
    max_sample_time = time.time_ns() + MAX_LEAD
    counts = Counter(future=sum(lab.time > max_sample_time and lab.value is not None for lab in labs))
    labs = [lab for lab in labs if start <= lab.time <= max_sample_time]
    if not labs:
        return counts
    stored = store.list_source_lab_results(monitor, min(lab.time for lab in labs))
    stored_values = {(lab.target, lab.time): (lab.value, lab.qualifier) for lab in stored}
    last_entries = {(lab.target, lab.time): lab for lab in labs}
    samples_with_value = {(lab.target, lab.time) for lab in labs if lab.value is not None}
    for lab in labs:
        key = lab.target, lab.time
        if key in stored_values:
            is_new = lab is last_entries[key] and stored_values[key] != (lab.value, lab.qualifier)
        else:  # a sample that has never had a value awaits its analysis, so there is nothing to withdraw
            is_new = key in samples_with_value
        if is_new:
            store.add_lab(monitor, _resolve_available_time(store, monitor, model, lab))
            counts["labs"] += 1
    return counts


def add_manual_result(store: StoreWriter, monitor: str, model: Model, lab: LabResult, user: str) -> None:
    if lab.target not in model.targets:
        advice = (
            f"Give one of {format_quoted(model.targets)}." if model.targets else "Its model predicts nothing."
        )
        raise InputError(f"{monitor} has no target {lab.target!r}. {advice}")
    if lab.value is None and store.get_last_available_time(monitor, lab) == MIN_TIMESTAMP:
        raise InputError(
            f"No result for {lab.target} was sampled at {format_iso(lab.time)}. Check the time and its zone."
        )
    if lab.time > time.time_ns() + MAX_LEAD:
        raise InputError(
            f"The sample time {format_iso(lab.time)} is in the future. Give the time at which it was drawn."
        )
    store.add_lab(monitor, _resolve_available_time(store, monitor, model, lab), user)


def _resolve_available_time(store: StoreWriter, monitor: str, model: Model, lab: LabResult) -> LabResult:
    """Return `lab` with `available` set.

    That is no later than now, even if the lab's usual delay has not passed, and no earlier than that of the
    entry that it corrects. A result with a future sample time becomes available at that time.
    """
    now = time.time_ns()
    available = lab.time + model.lab_delay.get(lab.target, 0) if lab.available is None else lab.available
    # Without the cap, a mistyped `available` would delay this result and its corrections indefinitely.
    previous_available = min(store.get_last_available_time(monitor, lab), now)
    return replace(
        lab,
        available=max(min(available, now), previous_available, lab.time if lab.time > now else MIN_TIMESTAMP),
    )


def parse_manual_result(
    target: str, sample_time: int, value: float | str | None, model: Model | None
) -> LabResult:
    """Parse a result from the operator page or `softsense lab`.

    Only a `value` of None withdraws a result. Text is accepted only if it is a class of `target`.
    """
    lab = parse_lab_result(target, sample_time, None, value)
    if value is None:
        return lab
    for classifier in model.classification_models if model else []:
        if classifier.target == target:
            if lab.value is None or normalize_name(value) not in map(normalize_name, classifier.classes):
                classes = format_list(classifier.classes, 20)
                raise InputError(f"{value!r} is not a class of {target}. Give one of {classes}.")
            return lab
    if not isinstance(lab.value, float):
        raise InputError(f"The result {value!r} is not a number. Write it with a point, like 95.2 or <0.05.")
    return lab
