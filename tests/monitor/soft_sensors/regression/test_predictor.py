from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.columns import SPLIT_ROW, list_event_changes, simulate_column

from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor, RegressorState
from softsense.records import Rows
from softsense.utils.serialization import pack_value, unpack_value

END_ROW = 4000


def inject_faults(plant):
    """Add a gap, a reconstructed tag, and results that are mistyped, late, corrected and withdrawn."""
    values, reconstruction_std = plant.values.copy(), np.zeros_like(plant.values)
    values[3300:3345], reconstruction_std[3500:3600, 0] = np.nan, 0.5
    labs = plant.list_lab_results(end=3800)
    labs[3], labs[5] = replace(labs[3], value=9999.0), replace(labs[5], available=plant.to_timestamp(3700))
    labs += [
        plant.create_lab_result(3200, value=95.0, available=plant.to_timestamp(3333)),
        plant.create_lab_result(3400, value=None, available=plant.to_timestamp(3450)),
    ]
    return replace(plant, values=values), reconstruction_std, labs


def run_in_blocks(plant, model, boundaries, restart):
    """Return the outputs and events. With `restart`, the state is serialized after each block."""
    plant, reconstruction_std, labs = inject_faults(plant)
    regressor, parts = OnlineRegressor(model), []
    for start, end in pairwise([SPLIT_ROW, *sorted(boundaries), END_ROW]):
        block_labs = [
            lab for lab in labs if plant.to_timestamp(start) <= lab.available < plant.to_timestamp(end)
        ]
        parts.append(
            regressor.step(
                plant.get_rows(start, end),
                reconstruction_std[start:end] if reconstruction_std[start:end].any() else None,
                block_labs,
            )
        )
        if restart:
            regressor = OnlineRegressor(
                model, True, unpack_value(RegressorState, pack_value(regressor.state))
            )
    events = [event for part in parts for event in part.condition_events]
    return np.hstack([[part.value, part.low, part.high, part.is_uncertain] for part in parts]), events


@settings(max_examples=10)
@given(st.lists(st.integers(SPLIT_ROW, END_ROW), max_size=8))
def test_any_split_into_blocks_gives_the_same_results(plant, model, boundaries):
    whole, split = run_in_blocks(plant, model, [], False), run_in_blocks(plant, model, boundaries, True)
    np.testing.assert_allclose(split[0], whole[0], rtol=0, atol=1e-9)
    assert split[1] == whole[1]


def test_row_by_row_equals_one_block(plant, model):
    whole, rows = (
        run_in_blocks(plant, model, [], False),
        run_in_blocks(plant, model, range(SPLIT_ROW + 1, END_ROW), False),
    )
    np.testing.assert_allclose(rows[0], whole[0], rtol=0, atol=1e-9)
    assert rows[1] == whole[1]
    assert {event.change for event in whole[1]} == {"held", "ignored", "corrected", "withdrawn", "raised"}


def test_a_restart_gives_bit_identical_results(plant, model):
    boundaries, stored = range(SPLIT_ROW + 7, END_ROW, 37), unpack_value(RegressionModel, pack_value(model))
    np.testing.assert_array_equal(
        run_in_blocks(plant, stored, boundaries, True)[0], run_in_blocks(plant, stored, boundaries, False)[0]
    )


def test_running_does_not_modify_the_model(plant, model):
    packed = pack_value(model)
    run_in_blocks(plant, model, [], False)
    OnlineRegressor(model).step(plant.get_rows(0, 500), None, plant.list_lab_results(0))
    assert pack_value(model) == packed == pack_value(unpack_value(RegressionModel, packed))


@pytest.mark.parametrize(("delay", "first_row"), [(10, 110), (0, 101)])
def test_a_result_takes_effect_when_available_and_never_on_its_own_row(plant, model, delay, first_row):
    lab = plant.create_lab_result(SPLIT_ROW + 100, available=plant.to_timestamp(SPLIT_ROW + 100 + delay))
    effect = np.abs(plant.run_regressor(model, [lab]).value - plant.run_regressor(model, []).value)
    assert np.flatnonzero(effect > 1e-9)[0] == first_row


def test_live_rows_continue_from_training_and_rows_after_a_gap_are_still_predicted(
    plant, model, reference_prediction
):
    assert np.abs(reference_prediction.value - plant.truth[SPLIT_ROW:])[:15].max() < 0.4
    assert not reference_prediction.is_uncertain.any()
    after_gap = OnlineRegressor(model).step(plant.get_rows(5000))
    assert np.isfinite(after_gap.value).all()
    assert after_gap.is_uncertain[0] and not after_gap.is_uncertain[200:].any()
    assert after_gap.low[0] < plant.truth[5000] < after_gap.high[0]


def test_a_replay_may_go_back_over_the_training_period(plant, model):
    prediction = OnlineRegressor(model).step(plant.get_rows(0, SPLIT_ROW), None, plant.list_lab_results(0))
    assert np.sqrt(np.mean((prediction.value - plant.truth[:SPLIT_ROW])[100:] ** 2)) < 0.2
    assert not prediction.condition_events


def test_results_pending_at_the_end_of_training_take_effect_on_arrival(plant):
    def compute_errors(value):
        labs = [
            *plant.list_lab_results(0, 1000),
            plant.create_lab_result(995, value=value, available=plant.to_timestamp(1030)),
        ]
        model = replace(plant, split_row=1000).train_model(labs, method="pls")
        return OnlineRegressor(model).step(plant.get_rows(1000, 1100)).value - plant.truth[1000:1100]

    effect = np.abs(np.diff(compute_errors(plant.truth[995] + 0.5) - compute_errors(plant.truth[995])))
    assert effect.argmax() == 29


def test_rows_without_readings_have_no_prediction(plant, model):
    empty = OnlineRegressor(model).step(Rows(plant.get_rows().time[:5], np.full((5, 8), np.nan)))
    assert np.isnan([empty.value, empty.low, empty.high]).all() and empty.is_uncertain.all()


def test_frozen_predictions_ignore_the_lab_but_degradation_is_still_reported(plant, model):
    shifted = replace(plant, truth=plant.truth + 1)
    with_labs, without_labs = (
        shifted.run_regressor(model, adapt=False),
        plant.run_regressor(model, [], adapt=False),
    )
    np.testing.assert_allclose(
        [with_labs.value, with_labs.high], [without_labs.value, without_labs.high], rtol=0, atol=1e-9
    )
    assert list_event_changes(with_labs) == [("accuracy", "raised")] and not without_labs.condition_events


def test_the_interval_keeps_its_coverage_when_the_noise_triples(plant, model, reference_prediction):
    def compute_coverage(prediction, truth):
        return np.mean(((prediction.low < truth[SPLIT_ROW:]) & (truth[SPLIT_ROW:] < prediction.high))[600:])

    noisy = replace(plant, truth=plant.truth + 0.4 * np.random.default_rng(1).normal(size=6000))
    assert 0.92 < compute_coverage(reference_prediction, plant.truth) < 0.985
    assert 0.92 < compute_coverage(noisy.run_regressor(model), noisy.truth) < 0.985


def test_only_the_reconstruction_of_an_important_tag_widens_the_interval(plant, model):
    def measure_interval(tag):
        reconstruction_std = np.zeros((100, 8))
        reconstruction_std[:, tag] = plant.values[:, tag].std() if tag is not None else 0
        prediction = OnlineRegressor(model).step(plant.get_rows(end=SPLIT_ROW + 100), reconstruction_std)
        return np.mean(prediction.high - prediction.low), prediction.is_uncertain.mean()

    assert measure_interval(0)[0] > 3.5 and measure_interval(0)[1] == 1
    assert measure_interval(5)[0] < 1.2 * measure_interval(None)[0] and measure_interval(5)[1] == 0


def test_predictions_are_clipped_at_zero_until_a_result_is_negative(plant):
    nonnegative = replace(plant, truth=plant.truth - plant.truth[:1000].min(), split_row=1000)
    model, values = nonnegative.train_model(), plant.values.copy()
    values[1200:, 0] -= 5
    fallen = replace(nonnegative, values=values, truth=nonnegative.truth - 5 * (np.arange(6000) >= 1215))
    without_labs = fallen.run_regressor(model, [])
    assert without_labs.low.min() == without_labs.value.min() == 0 and (without_labs.high > 0).all()
    assert fallen.run_regressor(model).value.min() < -1


def test_the_state_stays_small():
    plant = simulate_column(30_000, tag_count=50, interval_rows=100)
    regressor, sizes = OnlineRegressor(plant.train_model()), []
    for start in SPLIT_ROW, 26_000:
        regressor.step(
            plant.get_rows(start, 26_000 if start == SPLIT_ROW else None), None, plant.list_lab_results(start)
        )
        sizes.append(len(pack_value(regressor.state)))
    assert max(sizes) < 2_500_000 and sizes[1] < 1.05 * sizes[0]
