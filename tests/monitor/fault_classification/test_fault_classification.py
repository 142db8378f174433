"""Classifying known faults, and rejecting unknown ones."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.plants import inject_fault, simulate_plant, train_model

from softsense import Monitor
from softsense.errors import InputError
from softsense.monitor.fault_classification.fit import FaultPeriod, fit_fault_library
from softsense.monitor.fault_classification.library import FaultClassifier, FaultClassifierState, FaultLibrary
from softsense.monitor.grid import Grid
from softsense.records import Action, Rows
from softsense.utils.durations import MINUTE
from softsense.utils.serialization import pack_value, unpack_value

FAULTS = {  # the offset of each affected column, as a function of the row indices
    "fouling": lambda row_indices: {1: 3.0, 2: -2.0},
    "leak": lambda row_indices: {1: -3.0, 5: 2.0},
    "sticking valve": lambda row_indices: {4: 3 * np.sin(row_indices / 1.5)},
    "new": lambda row_indices: {7: 3.0, 8: 3.0},
}
KNOWN_FAULTS, ONSET_ROW = list(FAULTS)[:3], 200


def create_rows(values, start_step=0):
    return Rows((start_step + np.arange(len(values))) * MINUTE, values)


def add_fault(values, fault, magnitude=1.0):
    values = values.copy()
    for tag, offset in FAULTS[fault](np.arange(len(values))).items():
        values[:, tag] += magnitude * offset
    return values


class SimulatedPlant:
    def __init__(self, tag_count=10):
        readings = simulate_plant(4000, 1, tag_count)[0]
        self.grid, self.values = Grid(MINUTE, 0, list(readings)), readings.to_numpy()

    def fit_library(self, known_faults=KNOWN_FAULTS):
        periods = [
            FaultPeriod(fault, create_rows(add_fault(self.values[2000 + 200 * index :][:200], fault)))
            for index, fault in enumerate(known_faults)
        ]
        return unpack_value(
            FaultLibrary, pack_value(fit_fault_library([create_rows(self.values[:2000])], periods, self.grid))
        )

    def simulate_fault(self, fault, magnitude=1.0):
        return np.vstack([self.values[3000:3200], add_fault(self.values[3200:3400], fault, magnitude)])


PLANT = SimulatedPlant()


@pytest.fixture(scope="module")
def library():
    return PLANT.fit_library()


def collect_labels(library, values, start=ONSET_ROW + 10):
    return {
        match.label
        for match in FaultClassifier(library).classify_rows(
            create_rows(values), range(start, len(values), 10)
        )
    }


@pytest.mark.parametrize("magnitude", [0.6, 1, 2])
@pytest.mark.parametrize("fault", KNOWN_FAULTS)
def test_a_known_fault_is_classified_at_any_likely_magnitude(library, fault, magnitude):
    assert collect_labels(library, PLANT.simulate_fault(fault, magnitude)) == {fault}


@pytest.mark.parametrize(
    ("tag_count", "known_faults"), [(10, KNOWN_FAULTS), (10, KNOWN_FAULTS[:1]), (150, KNOWN_FAULTS)]
)
def test_a_new_fault_is_unlike_any_known_one(tag_count, known_faults):
    plant = SimulatedPlant(tag_count)
    library = plant.fit_library(known_faults)
    assert collect_labels(library, plant.simulate_fault("new")) == {None}
    assert collect_labels(library, plant.simulate_fault("fouling")) == {"fouling"}


def test_a_label_becomes_stable_and_is_formatted_as_a_sentence(library):
    early_match, late_match = FaultClassifier(library).classify_rows(
        create_rows(PLANT.simulate_fault("leak")), [ONSET_ROW + 5, ONSET_ROW + 40]
    )
    assert str(early_match) == 'So far it is like the known fault "leak".'
    assert str(late_match) == 'It is like the known fault "leak".'


def test_missing_cells_are_imputed_and_an_empty_row_has_no_match(library):
    values = PLANT.simulate_fault("leak")
    values[:, 8], values[251:259], values[-1] = np.nan, np.nan, np.nan
    assert collect_labels(library, values) == {"leak"}
    assert FaultClassifier(library).classify_rows(create_rows(values), [len(values) - 1]) == [None]


def test_a_long_gap_clears_the_buffered_rows(library):
    classifier = FaultClassifier(library)
    classifier.classify_rows(create_rows(PLANT.simulate_fault("leak", 5)))
    assert (
        classifier.classify_rows(create_rows(PLANT.simulate_fault("fouling")[ONSET_ROW:], 5000), [4])[0].label
        == "fouling"
    )


@given(st.lists(st.integers(0, 400), max_size=8))
def test_any_split_and_any_restart_give_the_same_matches(library, split_indices):
    values, row_indices = PLANT.simulate_fault("sticking valve", 0.4), range(190, 400, 7)
    unsplit = FaultClassifier(library)
    expected = unsplit.classify_rows(create_rows(values), row_indices)
    matches, state, boundaries = [], None, [0, *sorted(split_indices), 399, 400]
    boundaries.sort()
    for start, stop in itertools.pairwise(boundaries):
        classifier = FaultClassifier(library, state and unpack_value(FaultClassifierState, state))
        matches += classifier.classify_rows(
            create_rows(values[start:stop], start),
            [row - start for row in row_indices if start <= row < stop],
        )
        state = pack_value(classifier.state)
    assert matches == expected
    assert state == pack_value(unsplit.state)


def test_too_little_data_is_rejected():
    normal_runs, period = [create_rows(PLANT.values)], FaultPeriod("trip", create_rows(PLANT.values[:3]))
    with pytest.raises(InputError, match='"trip" has 3 rows'):
        fit_fault_library(normal_runs, [period], PLANT.grid)
    with pytest.raises(InputError, match="normal rows"):
        fit_fault_library([create_rows(PLANT.values[:20])], [period], PLANT.grid)


def test_tennessee_eastman_faults_are_classified(shared_data):
    def read_run(name):
        return create_rows(pd.read_csv(shared_data / f"tep/{name}.csv.gz").to_numpy())

    faults, grid = (
        [f"d{number:02d}" for number in range(1, 22)],
        Grid(MINUTE, 0, [str(tag) for tag in range(52)]),
    )
    library = fit_fault_library(
        [read_run("d00"), read_run("d00_te")], [FaultPeriod(fault, read_run(fault)) for fault in faults], grid
    )
    is_error = [
        match.label != fault
        for fault in faults
        for match in FaultClassifier(library).classify_rows(read_run(f"{fault}_te"), range(164, 960, 8))
    ]
    assert np.mean(is_error) <= 0.17


@pytest.mark.parametrize("fault", [*KNOWN_FAULTS, "new"])
@pytest.mark.parametrize("level_shift", ["fouling", "new"])
def test_faults_are_classified_from_the_level_to_which_the_plant_has_moved(library, level_shift, fault):
    values = add_fault(np.vstack([PLANT.values[2600:3000], PLANT.simulate_fault(fault)]), level_shift, 2.0)
    is_normal, row_indices = np.arange(800) < 600, range(630, 800, 10)
    unsplit = FaultClassifier(library).classify_rows(create_rows(values), row_indices, is_normal)
    assert {match.label for match in unsplit} == {fault if fault in KNOWN_FAULTS else None}

    state, matches = None, []
    for start in range(0, 800, 50):
        classifier, block = FaultClassifier(library, state), slice(start, start + 50)
        block_row_indices = [row - start for row in row_indices if start <= row < start + 50]
        matches += classifier.classify_rows(
            create_rows(values[block], start), block_row_indices, is_normal[block]
        )
        state = unpack_value(FaultClassifierState, pack_value(classifier.state))
    assert matches == unsplit


def test_a_plant_at_its_trained_level_has_no_offset(library):
    classifier = FaultClassifier(library)
    for start, magnitude in (0, 0), (500, 2), (1000, 0):
        values = add_fault(PLANT.values[2500 + start :][:500], "leak", magnitude)
        classifier.classify_rows(create_rows(values, start), is_normal=np.ones(500, bool))
        assert (classifier.state.offset is None) == (magnitude == 0)


def test_an_accepted_level_shift_does_not_affect_the_label_of_the_next_fault():
    readings = simulate_plant(4000, 1)[0]
    fouled_tags, leaking_tags = ["TI-102", "TI-103"], ["TI-106", "TI-107"]
    faults = [
        ("fouling", inject_fault(readings[2000:2200], slice(None), fouled_tags, offset=[4, -4])),
        ("leak", inject_fault(readings[2200:2400], slice(None), leaking_tags, offset=[2, -2])),
    ]
    monitor = Monitor(train_model(readings[:2000], faults=faults))
    live = inject_fault(readings[2400:], slice(None), fouled_tags, offset=[4, -4])
    monitor.run(live[:200])
    monitor.apply_action(Action("accept", "anna"))
    monitor.run(inject_fault(live[200:900], slice(600, None), leaking_tags, offset=[2, -2]))
    messages = [event.message for event in monitor.events if "known fault" in event.message]
    assert messages[-1].endswith('It is like the known fault "leak".')
