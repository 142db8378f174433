from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.plants import simulate_ar1, simulate_plant

from softsense.analysis.model_summary import describe_classification_model
from softsense.errors import InputError
from softsense.monitor.grid import Grid
from softsense.monitor.soft_sensors.classification.fit import is_class_target, train_classification_model
from softsense.monitor.soft_sensors.classification.model import ClassificationModel
from softsense.monitor.soft_sensors.classification.predictor import ClassifierState, OnlineClassifier
from softsense.records import LabResult, Rows
from softsense.utils.durations import MINUTE
from softsense.utils.serialization import pack_value, unpack_value

SPLIT_ROW, LIVE_ROW_COUNT = 4000, 2000
END_ROW = SPLIT_ROW + LIVE_ROW_COUNT


def classify_quality(quality):
    return np.array(["bad", "OK", "good"])[np.searchsorted(np.quantile(quality, [0.25, 0.7]), quality)]


def simulate_case(tag_count=10, lag=0):
    readings, quality = simulate_plant(END_ROW, 3, tag_count)
    return (
        Grid(MINUTE, 0, list(readings)),
        readings.to_numpy(),
        classify_quality(np.roll(quality.to_numpy(), lag)),
    )


def slice_rows(values, start, stop):
    return Rows(np.arange(start, stop) * MINUTE, values[start:stop])


def list_results(grades, start, stop, interval_rows=20):
    return [
        LabResult("grade", row * MINUTE, (row + 10) * MINUTE, str(grades[row]))
        for row in range(start, stop, interval_rows)
    ]


def train_model(grid, values, grades, interval_rows=20):
    return train_classification_model(
        "grade", [slice_rows(values, 0, SPLIT_ROW)], list_results(grades, 0, SPLIT_ROW, interval_rows), grid
    )


GRID, VALUES, GRADES = simulate_case()
LIVE_ROWS = slice_rows(VALUES, SPLIT_ROW, END_ROW)
LIVE_LABS = list_results(GRADES, SPLIT_ROW, END_ROW)


@pytest.fixture(scope="module")
def model():
    return unpack_value(ClassificationModel, pack_value(train_model(GRID, VALUES, GRADES)))


def test_classes_and_probabilities_are_right_on_new_rows(model):
    prediction = OnlineClassifier(model).step(LIVE_ROWS, None, LIVE_LABS)
    is_correct = prediction.label == GRADES[SPLIT_ROW:]
    assert model.validation_report.verdict == "deploy"
    assert is_correct.mean() > 0.85
    assert is_correct[GRADES[SPLIT_ROW:] == "OK"].mean() > 0.8
    assert prediction.probabilities.max(1).mean() == pytest.approx(is_correct.mean(), abs=0.06)
    assert not prediction.is_uncertain.any()
    assert not prediction.condition_events
    assert describe_classification_model(model)[0].startswith("grade: deploy.")


@pytest.mark.parametrize(("tag_count", "lag"), [(10, 6), (200, 0)])
def test_classes_are_predicted_with_a_delay_and_with_many_tags(tag_count, lag):
    grid, values, grades = simulate_case(tag_count, lag)
    model = train_model(grid, values, grades, interval_rows=10)
    labels = (
        OnlineClassifier(model)
        .step(slice_rows(values, SPLIT_ROW, END_ROW), np.zeros((LIVE_ROW_COUNT, tag_count)))
        .label
    )
    assert (labels == grades[SPLIT_ROW:]).mean() > 0.75


@pytest.mark.parametrize("autocorrelation", [0, 0.99, 0.999])
@pytest.mark.parametrize("seed", range(3))
def test_classes_unrelated_to_the_tags_are_not_deployed(autocorrelation, seed):
    model = train_model(
        GRID,
        VALUES,
        classify_quality(simulate_ar1(np.random.default_rng(seed + 50), SPLIT_ROW, 1, autocorrelation)[:, 0]),
    )
    assert model.validation_report.verdict == "do-not-deploy"
    assert OnlineClassifier(model).step(LIVE_ROWS).is_uncertain.all()


@given(st.lists(st.integers(0, 400), max_size=6))
def test_any_split_and_any_restart_give_the_same_results(model, boundaries):
    values = VALUES.copy()
    values[SPLIT_ROW + 100 : SPLIT_ROW + 130] = np.nan
    labs = [*LIVE_LABS[:8], replace(LIVE_LABS[2], available=(SPLIT_ROW + 90) * MINUTE, value=None)]
    whole = OnlineClassifier(model).step(slice_rows(values, SPLIT_ROW, SPLIT_ROW + 400), None, labs)
    parts, state, edges = [], None, [0, *sorted(boundaries), 400]
    for start, stop in pairwise(edges):
        classifier = OnlineClassifier(model, True, state and unpack_value(ClassifierState, state))
        parts.append(
            classifier.step(
                slice_rows(values, SPLIT_ROW + start, SPLIT_ROW + stop), None, [] if state else labs
            )
        )
        state = pack_value(classifier.state)
    np.testing.assert_allclose(
        np.vstack([part.probabilities for part in parts]), whole.probabilities, atol=1e-9
    )
    assert [event for part in parts for event in part.condition_events] == whole.condition_events
    assert [event.change for event in whole.condition_events] == ["withdrawn", "ignored", "ignored", "raised"]
    assert set(whole.label[100:130]) == {None}


def test_a_result_acts_only_once_it_is_available(model):
    without_result = OnlineClassifier(model).step(LIVE_ROWS).probabilities
    with_result = OnlineClassifier(model).step(LIVE_ROWS, None, LIVE_LABS[1:2]).probabilities
    assert np.flatnonzero(np.abs(without_result - with_result).max(1) > 1e-12)[0] == 30


def test_a_withdrawal_restores_the_class_means(model):
    classifier, lab = OnlineClassifier(model), LIVE_LABS[1]
    classifier.step(LIVE_ROWS, None, [lab, replace(lab, available=lab.available + 5 * MINUTE, value=None)])
    for actual, previous in zip(classifier.state.class_moments, model.class_moments, strict=True):
        np.testing.assert_allclose(actual.mean, previous.mean, atol=1e-12)


def test_adaptation_follows_shifted_class_boundaries(model):
    quality = simulate_plant(END_ROW, 3)[1].to_numpy()
    shifted_grades = np.array(["bad", "OK", "good"])[
        np.searchsorted(np.quantile(quality, [0.45, 0.85]), quality)
    ]
    labs = list_results(shifted_grades, SPLIT_ROW, END_ROW, 3)
    errors = [
        (OnlineClassifier(model, adapt).step(LIVE_ROWS, None, labs).label != shifted_grades[SPLIT_ROW:])[
            -500:
        ].mean()
        for adapt in (True, False)
    ]
    assert errors[0] < 0.6 * errors[1]


def find_changes(prediction, key_prefix):
    """Return (change, row) pairs. Result k is sampled at row 20 k, and acts from row 20 k + 10."""
    events = [event for event in prediction.condition_events if event.alarm_key == f"{key_prefix} grade"]
    return [(event.change, event.time // MINUTE - SPLIT_ROW) for event in events]


def create_opposite_results(model, wrong_count):
    """Return `wrong_count` results of the least likely class, one of the likeliest, and their due rows."""
    probabilities = OnlineClassifier(model, False).step(LIVE_ROWS).probabilities
    indices = np.flatnonzero(probabilities.min(1) < 1e-5)[::20][: wrong_count + 1]
    class_indices = [*probabilities[indices[:-1]].argmin(1), probabilities[indices[-1]].argmax()]
    times = (SPLIT_ROW + indices) * MINUTE
    labs = [
        LabResult("grade", int(time), int(time) + MINUTE, model.classes[class_index])
        for time, class_index in zip(times, class_indices, strict=True)
    ]
    return labs, (indices + 1).tolist()


@pytest.mark.parametrize("adapt", [True, False])
def test_a_rising_error_rate_raises_the_accuracy_alarm(model, adapt):
    labs = list_results(GRADES[::-1], SPLIT_ROW, END_ROW)
    prediction = OnlineClassifier(model, adapt).step(LIVE_ROWS, None, labs)
    alarms = [event for event in prediction.condition_events if "is now wrong for" in event.message]
    assert [(event.alarm_key, event.change) for event in alarms] == [("accuracy grade", "raised")]
    assert prediction.is_uncertain[alarms[0].time <= LIVE_ROWS.time].all()


def test_frozen_probabilities_ignore_the_lab(model):
    with_labs, without_labs = (
        OnlineClassifier(model, False).step(LIVE_ROWS, None, labs) for labs in (LIVE_LABS, [])
    )
    np.testing.assert_allclose(with_labs.probabilities, without_labs.probabilities, atol=1e-12)
    assert not with_labs.condition_events and not without_labs.condition_events


@pytest.mark.parametrize("adapt", [True, False])
def test_one_gross_result_is_held_and_not_learned(model, adapt):
    labs, due_rows = create_opposite_results(model, 1)
    prediction, expected = (
        OnlineClassifier(model, adapt).step(LIVE_ROWS, None, labs[first:]) for first in (0, 1)
    )
    assert find_changes(prediction, "lab") == [("held", due_rows[0])] and not find_changes(
        prediction, "accuracy"
    )
    assert np.flatnonzero(prediction.is_uncertain).tolist() == list(range(*due_rows))
    np.testing.assert_allclose(prediction.probabilities, expected.probabilities, atol=1e-9)


@pytest.mark.parametrize("adapt", [True, False])
def test_repeated_gross_results_alarm_until_the_lab_agrees(model, adapt):
    labs, due_rows = create_opposite_results(model, 3)
    classifier = OnlineClassifier(model, adapt)
    prediction = classifier.step(LIVE_ROWS, None, labs)
    assert find_changes(prediction, "accuracy") == [("raised", due_rows[1]), ("cleared", due_rows[3])]
    assert np.flatnonzero(prediction.is_uncertain).tolist() == list(range(due_rows[0], due_rows[3]))
    assert classifier.state.update_count == 4 * adapt


@pytest.mark.parametrize("adapt", [True, False])
def test_withdrawing_wrong_results_clears_the_accuracy_alarm(model, adapt):
    wrong = list_results(GRADES[::-1], SPLIT_ROW, SPLIT_ROW + 1000)
    withdrawals = [replace(lab, value=None, available=(SPLIT_ROW + 1010) * MINUTE) for lab in wrong]
    prediction = OnlineClassifier(model, adapt).step(LIVE_ROWS, None, wrong + withdrawals)
    assert prediction.is_uncertain[1009] and not prediction.is_uncertain[1010:].any()
    assert find_changes(prediction, "lab").count(("withdrawn", 1010)) == len(wrong)


def test_results_that_are_sent_again_change_nothing(model):
    labs = list_results(GRADES, SPLIT_ROW, SPLIT_ROW + 1000, 3)
    repeats = [replace(lab, available=(SPLIT_ROW + 1020) * MINUTE) for lab in labs]
    once, twice = (OnlineClassifier(model).step(LIVE_ROWS, None, sent) for sent in (labs, labs + repeats))
    np.testing.assert_allclose(twice.probabilities, once.probabilities, atol=1e-9)
    assert twice.condition_events == once.condition_events


def test_reconstructed_inputs_flatten_the_probabilities(model):
    measured = OnlineClassifier(model).step(LIVE_ROWS)
    reconstructed = OnlineClassifier(model).step(LIVE_ROWS, np.full(LIVE_ROWS.values.shape, 2.0))
    assert reconstructed.is_uncertain.all()
    assert reconstructed.probabilities.max(1).mean() < measured.probabilities.max(1).mean() - 0.1


def test_labels_are_normalized_and_an_unknown_class_is_reported():
    labs = list_results(GRADES, 0, SPLIT_ROW)
    labs[:3] = [
        replace(lab, value=value) for lab, value in zip(labs, [" GOOD ", "ok", "retest"], strict=False)
    ]
    model = train_classification_model("grade", [slice_rows(VALUES, 0, SPLIT_ROW)], labs, GRID)
    assert sorted(model.classes) == ["OK", "bad", "good"]
    assert model.validation_report.left_out == {"of a class seen only once": 1}
    events = (
        OnlineClassifier(model).step(LIVE_ROWS, None, [replace(LIVE_LABS[0], value="slop")]).condition_events
    )
    assert '"slop"' in events[0].message


def test_few_results_are_reported_and_a_single_class_is_an_error():
    assert "too few" in train_model(GRID, VALUES, GRADES, interval_rows=300).validation_report.reason
    with pytest.raises(InputError, match="grade has 1 classes"):
        train_model(GRID, VALUES, np.full(SPLIT_ROW, "good"))


def test_one_text_result_among_numbers_does_not_make_a_class_target():
    assert is_class_target(LIVE_LABS)
    assert not is_class_target([*(replace(lab, value=1.5) for lab in LIVE_LABS), LIVE_LABS[0]])


def test_results_that_record_only_changes_of_class_are_not_deployed():
    labs = list_results(GRADES, 0, SPLIT_ROW, 5)
    changes = [lab for previous, lab in pairwise(labs) if lab.value != previous.value]
    report = train_classification_model(
        "grade", [slice_rows(VALUES, 0, SPLIT_ROW)], changes, GRID
    ).validation_report
    assert report.verdict == "do-not-deploy" and "labs file" in report.reason
