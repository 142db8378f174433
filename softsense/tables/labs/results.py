"""Converts lab entries to results: detection limits, classes, replicates, corrections and withdrawals."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.records import LabResult
from softsense.tables.cells.numbers import (
    QUALIFIERS,
    is_empty_marker,
    parse_lab_value,
    parse_number,
    split_unit,
)
from softsense.tables.cells.values import map_canonical_spellings
from softsense.tables.labs.entries import LabEntry, iter_lab_entries
from softsense.tables.labs.historised import drop_held_results
from softsense.tables.options import match_names, normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import RawTable
from softsense.tables.vocabulary import is_unit, normalize_keyword
from softsense.utils.formatting import format_quoted

MAX_CLASS_COUNT = 12

_WITHDRAWN = re.compile(
    r"withdrawn|retracted|cancell?ed|rejected|void(ed)?|invalid(ated)?|deleted|superseded"
)
_HIGH_LOW_FLAG = re.compile(r" [HL]{1,2}$")
_PENDING = re.compile(r"pending|inprogress|incomplete|unreceived|nosample|nottested|notsampled|tbd|missing")
_NOT_DETECTED = re.compile(r"(?:< ?)?(?:ll?o[dq]|mdl|dl|rl)|n\.?d\.?|bdl|bql|no[nt].?detect(?:ed)?|below .*")


def parse_labs(tables: list[RawTable], context: ParseContext) -> dict[str, list[LabResult]]:
    """Return the results of each column or analysis, or only of `context.requested_names` if set."""
    entries_by_name: dict[str, list[LabEntry]] = defaultdict(list)
    for table in tables:
        for name, entries in iter_lab_entries(table, context):
            entries_by_name[name] += entries
    target_by_name = match_names(context.requested_names or entries_by_name, entries_by_name)
    context.format_details["Results"] = format_quoted(entries_by_name, 8)
    labs_by_target = {
        target: _build_results(target, entries_by_name[name], context)
        for name, target in target_by_name.items()
    }
    for name, target in target_by_name.items():
        if invalid_texts := context.invalid_cell_counts.get(target):
            context.notes.append(f"{name!r} has words that are no result: {format_quoted(invalid_texts)}")
    # A constant column is metadata, such as the product's name or its specification.
    constant_targets = [
        target
        for target, labs in labs_by_target.items()
        if len(labs) > 5 and len({lab.value for lab in labs}) == 1
    ]
    if not context.requested_names and 0 < len(constant_targets) < len(labs_by_target):
        context.notes.append(f"left out {format_quoted(constant_targets)}: the same in every row")
        labs_by_target = {
            target: labs for target, labs in labs_by_target.items() if target not in constant_targets
        }
    return {target: labs for target, labs in labs_by_target.items() if labs or context.requested_names}


def sort_by_availability(labs: Sequence[LabResult]) -> list[LabResult]:
    """Return `labs` sorted by `available`, or by sample time where that is None."""
    return sorted(labs, key=lambda lab: lab.time if lab.available is None else lab.available)


def _build_results(target: str, entries: list[LabEntry], context: ParseContext) -> list[LabResult]:
    """Return one target's results in order of availability. Each is the mean of the replicates so far."""
    missing_markers = {normalize_name(text) for text in context.options.missing}
    missing_numbers = {parse_number(text, context) for text in context.options.missing}
    empty_texts = {
        text
        for text in {text for _, text in entries}
        if is_empty_marker(text) or normalize_name(text) in missing_markers
    }
    entries = [(sample, "" if text in empty_texts else text) for sample, text in entries]
    entries = _drop_other_units(target, entries, context)
    entries.sort(key=lambda entry: entry[0].time if entry[0].available is None else entry[0].available)
    parsed_values = {text: parse_lab_value(text, context) for text in {text for _, text in entries} - {""}}
    class_by_text = _infer_classes([text for _, text in entries if text], parsed_values)
    if len(set(class_by_text.values())) > MAX_CLASS_COUNT:
        context.notes.append(f"left out {target!r}: text with too many values for classes")
        return []

    labs: list[LabResult] = []
    replicates_by_time: dict[int, dict[str, float | str]] = defaultdict(dict)
    min_value = np.inf
    for sample, text in entries:
        sign, value = (None if class_by_text else parsed_values.get(text)) or ("", class_by_text.get(text))
        replicates, status = replicates_by_time[sample.time], normalize_keyword(sample.status)
        if value is None and _is_non_detect(text) and min_value < np.inf:
            sign, value = "<", min_value  # the unstated detection limit is at most the lowest result so far
        if _WITHDRAWN.fullmatch(status) or (value is None and _WITHDRAWN.fullmatch(normalize_keyword(text))):
            # A rejected first attempt does not withdraw a retest that has another value.
            if value is None or replicates.get(sample.replicate, value) == value:
                replicates.pop(sample.replicate, None)
                labs.append(LabResult(target, sample.time, sample.available, _merge_replicates(replicates)))
        elif value is not None and value not in missing_numbers and not _PENDING.fullmatch(status):
            replicates[sample.replicate] = value
            min_value = min(min_value, value) if isinstance(value, float) else min_value
            qualifier = QUALIFIERS.get(sign or sample.qualifier, "")
            if normalize_name(sample.qualifier) == "u" or _is_non_detect(sample.qualifier):  # U: undetected
                qualifier = qualifier or "<"
            labs.append(
                LabResult(target, sample.time, sample.available, _merge_replicates(replicates), qualifier)
            )
        elif text and value is None:
            context.invalid_cell_counts[target][text] += 1
    if not context.is_live and not any(sample.replicate for sample, _ in entries):
        _check_result_conflicts(target, labs)
    return drop_held_results(
        [lab for lab, previous in zip(labs, [None, *labs], strict=False) if lab != previous]
    )


def _is_non_detect(text: str) -> bool:
    return _NOT_DETECTED.fullmatch(normalize_name(text)) is not None


def _drop_other_units(target: str, entries: list[LabEntry], context: ParseContext) -> list[LabEntry]:
    """Keep the entries in the most common unit or in none, so that 0.05 % is not read as 0.05 ppm."""

    @cache
    def get_unit(unit_cell: str, text: str) -> str:
        unit = unit_cell if is_unit(unit_cell) else split_unit(_HIGH_LOW_FLAG.sub("", text))[1]
        return normalize_name(unit).replace(" ", "")

    units = [get_unit(sample.unit, text) for sample, text in entries]
    accepted_units = ["", *(unit for unit, _ in Counter(filter(None, units)).most_common(1))]
    if dropped_counts := Counter(unit for unit in units if unit not in accepted_units):
        context.notes.append(
            f"left out results for {target!r} in {format_quoted(dropped_counts)} and not "
            f"{accepted_units[1]!r}: {dropped_counts.total():,}"
        )
    return [entry for entry, unit in zip(entries, units, strict=True) if unit in accepted_units]


def _check_result_conflicts(target: str, labs: list[LabResult]) -> None:
    """Raise if most samples have several values, which are then separate analyses and not corrections."""
    values_by_sample = defaultdict(set)
    for lab in labs:
        values_by_sample[lab.time, lab.available].add(lab.value)
    conflict_times = [time for (time, _), values in values_by_sample.items() if len(values - {None}) > 1]
    if len(conflict_times) > max(3, len(values_by_sample) / 2):
        raise InputError(
            f"most samples have several results for {target!r}, as at "
            f"{pd.Timestamp(conflict_times[0]):%Y-%m-%d %H:%M}. Give each its time of day, or name the "
            "column that tells them apart Component, Location or Replicate."
        )


def _infer_classes(texts: list[str], parsed_values: Mapping[str, object]) -> dict[str, str]:
    """Map each text to its class; {} for a numeric target. `parsed_values` is None for non-numbers."""
    labels = [text for text in texts if parsed_values[text] is None and _is_possible_class(text)]
    numbers = [parsed_values[text] for text in texts if parsed_values[text] is not None]
    is_numeric = len(numbers) >= len(labels) or len(set(numbers)) > MAX_CLASS_COUNT
    return {} if is_numeric else map_canonical_spellings(labels)


def _is_possible_class(text: str) -> bool:
    keyword = normalize_keyword(text)
    if _PENDING.fullmatch(keyword) or _is_non_detect(text) or text.startswith("#"):
        return False
    return keyword == "rejected" or not _WITHDRAWN.fullmatch(keyword)


def _merge_replicates(replicates: dict[str, float | str]) -> float | str | None:
    """Return the mean of the numeric replicates, else the last class, else None."""
    values = list(replicates.values())
    numbers = [value for value in values if isinstance(value, float)]
    return sum(numbers) / len(numbers) if numbers else values[-1] if values else None
