"""Lab results that are late, repeated, corrected, withdrawn, censored or mistyped."""

from dataclasses import replace

import numpy as np
import pytest
from support.columns import SPLIT_ROW, ColumnPlant, list_event_changes, simulate_column
from support.plants import simulate_ar1

from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor
from softsense.utils.durations import DAY, MINUTE


def replace_values(labs, indices, transform):
    return [replace(lab, value=transform(lab.value)) if k in indices else lab for k, lab in enumerate(labs)]


def assert_close_from_row(row, actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(
        actual.value[row - SPLIT_ROW :], expected.value[row - SPLIT_ROW :], rtol=0, atol=tolerance
    )


def test_a_healthy_plant_raises_nothing(reference_prediction):
    assert not reference_prediction.condition_events


def test_repeats_and_the_training_results_change_nothing(plant, model, reference_prediction):
    duplicates = [replace(lab, available=lab.available + 45 * MINUTE) for lab in plant.list_lab_results()]
    repeated = plant.run_regressor(model, [*plant.list_lab_results(0), *duplicates])
    assert_close_from_row(SPLIT_ROW, repeated, reference_prediction)
    assert not repeated.condition_events


def test_results_out_of_order_end_as_if_they_had_come_in_order(plant, model, reference_prediction):
    labs = plant.list_lab_results()
    for index in 10, 60, 63:
        labs[index] = replace(labs[index], available=labs[index].available + 130 * MINUTE)
    assert_close_from_row(4500, plant.run_regressor(model, labs), reference_prediction)


def test_a_correction_fully_undoes_the_first_value(plant, model, reference_prediction):
    labs = [
        *replace_values(plant.list_lab_results(), [50], lambda value: value + 0.7),
        plant.create_lab_result(4000, available=plant.to_timestamp(4400)),
    ]
    corrected = plant.run_regressor(model, labs)
    assert np.abs(corrected.value - reference_prediction.value).max() > 0.01
    assert_close_from_row(4400, corrected, reference_prediction)
    assert list_event_changes(corrected) == [("lab", "corrected")]


def test_a_withdrawal_is_as_if_the_result_had_never_come(plant, model):
    labs = plant.list_lab_results()
    withdrawn = plant.run_regressor(
        model, [*labs, plant.create_lab_result(4000, value=None, available=plant.to_timestamp(4400))]
    )
    assert_close_from_row(4400, withdrawn, plant.run_regressor(model, labs[:50] + labs[51:]))
    assert list_event_changes(withdrawn) == [("lab", "withdrawn")]


def test_a_result_ten_days_late_is_joined_to_its_readings(model):
    plant = simulate_column(30_000)
    on_time, row = plant.run_regressor(model, [plant.create_lab_result(4000)]), 4000 + 10 * DAY // MINUTE
    assert_close_from_row(
        row,
        plant.run_regressor(model, [plant.create_lab_result(4000, available=plant.to_timestamp(row))]),
        on_time,
        1e-5,
    )
    assert np.abs(on_time.value - plant.run_regressor(model, []).value)[row:].max() > 1e-3
    assert ("lab", "ignored") in list_event_changes(
        plant.run_regressor(model, [plant.create_lab_result(4000, available=plant.to_timestamp(29_000))])
    )


@pytest.mark.parametrize(
    ("indices", "mistype"),
    [
        ([30], lambda value: 9999.0),
        ([30], lambda value: value / 10),
        ([30], lambda value: value + 4),
        (range(30, 36), lambda value: 9999.0),
        ([30, 31], lambda value: 1e300),
    ],
)
def test_typos_are_quarantined(plant, model, indices, mistype):
    labs = plant.list_lab_results()
    mistyped = plant.run_regressor(model, replace_values(labs, indices, mistype))
    assert_close_from_row(
        SPLIT_ROW,
        mistyped,
        plant.run_regressor(model, [lab for k, lab in enumerate(labs) if k not in indices]),
    )
    assert list_event_changes(mistyped).count(("lab", "held")) == len(indices)


@pytest.mark.parametrize(("shift", "result_count"), [(1, 3), (-5, 2), (60, 3)])
def test_a_real_shift_is_followed(plant, model, shift, result_count):
    shifted = replace(plant, truth=plant.truth + shift * (np.arange(6000) >= 4000))
    errors = (shifted.run_regressor(model).value - shifted.truth[SPLIT_ROW:])[1000 + 20 * result_count :]
    assert abs(errors[:40].mean()) < 0.3
    assert np.sqrt(np.mean(errors[200:] ** 2)) < 0.2


def test_non_detects_are_learned_as_censored_values(plant, model, reference_prediction):
    def censor_results(qualifier):
        return [
            replace(lab, value=94.5, qualifier=qualifier) if lab.value < 94.5 else lab
            for lab in plant.list_lab_results()
        ]

    prediction = plant.run_regressor(model, censor_results("<"))
    assert (
        plant.compute_rmse(prediction)
        < 1.1 * plant.compute_rmse(reference_prediction)
        < 0.6 * plant.compute_rmse(plant.run_regressor(model, censor_results("")))
    )
    assert not prediction.condition_events


def test_results_that_are_not_numbers_change_nothing(plant, model, reference_prediction):
    non_numeric = [
        plant.create_lab_result(3105 + k, value=value) for k, value in enumerate(["n/a", np.nan, np.inf])
    ]
    assert_close_from_row(
        SPLIT_ROW, plant.run_regressor(model, [*plant.list_lab_results(), *non_numeric]), reference_prediction
    )


def test_overdue_results_raise_one_alarm_until_a_result_arrives(plant, model):
    assert list_event_changes(plant.run_regressor(model, [])) == [("overdue", "raised")]
    resumed = plant.run_regressor(model, plant.list_lab_results(4000))
    assert list_event_changes(resumed) == [("overdue", "raised"), ("overdue", "cleared")]
    assert resumed.condition_events[1].time == plant.to_timestamp(4010)


def test_a_model_that_depends_on_lab_results_is_uncertain_without_them(plant, model):
    disturbance = np.random.default_rng(0).normal(size=len(plant.truth)).cumsum()
    disturbed = replace(plant, truth=plant.truth + 0.1 * disturbance, interval_rows=2, delay_rows=1)
    dependent_model = disturbed.train_model()
    assert disturbed.run_regressor(dependent_model).is_uncertain.mean() < 0.05
    assert disturbed.run_regressor(dependent_model, labs=[]).is_uncertain[200:].all()
    assert not plant.run_regressor(model, labs=[]).is_uncertain[200:].any()


def test_the_interval_keeps_its_coverage_when_frequent_results_stop_or_become_rare():
    """The gains drift. Frequent results track that, so recent errors understate those of an old result."""
    rng = np.random.default_rng(0)
    values, gains = (simulate_ar1(rng, 2400, 2, autocorrelation) for autocorrelation in (0.9, 0.995))
    truth = 95 + np.vecdot(values, gains) + 0.02 * rng.normal(size=2400)
    plant = ColumnPlant(values, truth, interval_rows=1, delay_rows=1, split_row=800)
    model = plant.train_model()
    for labs in plant.list_lab_results(end=1000), plant.list_lab_results()[::50]:
        prediction = plant.run_regressor(model, labs)
        assert np.mean((prediction.low <= truth[800:]) & (truth[800:] <= prediction.high)) > 0.88


def test_no_result_is_overdue_while_the_plant_is_off(plant, model):
    predictor = OnlineRegressor(model)
    predictor.step(plant.get_rows(end=3100), None, plant.list_lab_results(end=3100))
    stopped = replace(plant, values=np.where(np.arange(6000)[:, None] < 5000, np.nan, plant.values))
    assert not predictor.step(stopped.get_rows(3100), None, plant.list_lab_results(5000)).condition_events


def test_degraded_accuracy_raises_and_clears_an_alarm(plant, model):
    rows = np.arange(6000)
    noise = 0.6 * np.random.default_rng(2).normal(size=6000) * ((rows > 3200) & (rows < 4000))
    degraded = replace(plant, truth=plant.truth + noise).run_regressor(model)
    alarms = [event for event in degraded.condition_events if event.alarm_key == "accuracy purity"]
    assert [event.change for event in alarms] == ["raised", "cleared"]
    timestamps = plant.get_rows().time
    assert degraded.is_uncertain[(alarms[0].time <= timestamps) & (timestamps < alarms[1].time)].all()
    assert not degraded.is_uncertain[
        (timestamps <= plant.to_timestamp(3200)) | (alarms[1].time <= timestamps)
    ].any()


@pytest.fixture(scope="module", params=["auto", "pls"])
def any_model(request, plant, model):
    return model if request.param == "auto" else plant.train_model(method="pls", lags=[3, 15])


def find_accuracy_changes(plant, prediction):
    """Return (change, row) pairs. Result k is sampled at row 20 k, and acts from row 20 k + 10."""
    events = [event for event in prediction.condition_events if event.alarm_key == "accuracy purity"]
    return [(event.change, (event.time - plant.to_timestamp(SPLIT_ROW)) // MINUTE) for event in events]


@pytest.mark.parametrize("adapt", [True, False])
@pytest.mark.parametrize("error", [5, -40, 9999])
def test_one_typo_makes_predictions_uncertain_until_the_next_result(plant, any_model, adapt, error):
    prediction = plant.run_regressor(
        any_model, replace_values(plant.list_lab_results(), [30], lambda value: value + error), adapt=adapt
    )
    assert np.flatnonzero(prediction.is_uncertain).tolist() == list(range(610, 630))
    assert list_event_changes(prediction) == [("lab", "held")]


@pytest.mark.parametrize("adapt", [True, False])
@pytest.mark.parametrize(
    ("qualifier", "value"), [("", 150.0), ("", 9999.0), ("", 0.0), (">", 150.0), ("<", 5.0)]
)
def test_repeated_gross_results_alarm_until_the_lab_agrees(plant, any_model, adapt, qualifier, value):
    labs = plant.list_lab_results()
    labs[30:50] = [replace(lab, value=value, qualifier=qualifier) for lab in labs[30:50]]
    prediction = plant.run_regressor(any_model, labs, adapt=adapt)
    assert find_accuracy_changes(plant, prediction) == [("raised", 630), ("cleared", 1010)]
    assert np.flatnonzero(prediction.is_uncertain).tolist() == list(range(610, 1010))


@pytest.mark.parametrize("shift", [6, -6, 60])
def test_a_gross_shift_alarms_until_the_model_has_followed_it(plant, any_model, shift):
    shifted = replace(plant, truth=plant.truth + shift * (np.arange(6000) >= SPLIT_ROW + 600))
    adapted, frozen = shifted.run_regressor(any_model), shifted.run_regressor(any_model, adapt=False)
    raised, cleared = find_accuracy_changes(plant, adapted)
    assert raised == ("raised", 630) and cleared[0] == "cleared" and cleared[1] <= 710
    assert adapted.is_uncertain[610 : cleared[1]].all() and not adapted.is_uncertain[cleared[1] :].any()
    assert find_accuracy_changes(plant, frozen) == [("raised", 630)] and frozen.is_uncertain[610:].all()


def test_intermittent_gross_results_alarm(plant, model):
    prediction = plant.run_regressor(
        model, replace_values(plant.list_lab_results(), range(30, 50, 2), lambda value: 9999.0)
    )
    assert find_accuracy_changes(plant, prediction) == [("raised", 690), ("cleared", 1090)]


@pytest.mark.parametrize("adapt", [True, False])
@pytest.mark.parametrize("changed_fields", [{}, {"value": None}])
def test_correcting_or_withdrawing_gross_results_clears_the_alarm(plant, model, adapt, changed_fields):
    labs = replace_values(plant.list_lab_results(end=SPLIT_ROW + 640), [30, 31], lambda value: 9999.0)
    labs += [
        plant.create_lab_result(
            SPLIT_ROW + row, available=plant.to_timestamp(SPLIT_ROW + 650), **changed_fields
        )
        for row in (600, 620)
    ]
    prediction = plant.run_regressor(model, labs, adapt=adapt)
    assert find_accuracy_changes(plant, prediction) == [("raised", 630), ("cleared", 650)]
    assert not prediction.is_uncertain[650:700].any()


def test_text_for_a_numeric_target_is_logged_as_ignored(plant, model):
    assert list_event_changes(
        plant.run_regressor(model, replace_values(plant.list_lab_results(), [30], lambda value: "cloudy"))
    ) == [("lab", "ignored")]
