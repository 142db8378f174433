"""Imputation of the missing cells of the training data."""

import numpy as np
import pytest
from support.plants import run_monitor, simulate_plant, train_model

from softsense.monitor.training.dataset import CHUNK_ROWS, TrainingDataset
from softsense.monitor.training.imputation import impute_missing_values
from softsense.records import Rows


def create_dataset(values):
    return TrainingDataset.from_runs([Rows(np.arange(len(values)), values.copy())])


def draw_missing_mask(shape, fraction):
    return np.random.default_rng(0).random(shape) < fraction


@pytest.mark.parametrize(("row_count", "tag_count"), [(2 * CHUNK_ROWS + 500, 10), (300, 40)])
def test_the_lost_variance_covers_the_reconstruction_error(row_count, tag_count):
    true_values = simulate_plant(row_count, 0, tag_count)[0].to_numpy()
    missing_mask = draw_missing_mask(true_values.shape, 0.2)
    dataset = create_dataset(np.where(missing_mask, np.nan, true_values))

    lost_variance = impute_missing_values(dataset, dataset.is_used, tag_count)

    errors = dataset.values - true_values
    assert not errors[~missing_mask].any()
    assert errors[missing_mask].std() < 0.4  # the measurement noise is 0.25
    assert 0.9 < lost_variance.sum() / np.square(errors).mean(0).sum() < 2.5  # the ridge adds to it


def test_only_the_selected_rows_and_columns_are_imputed():
    values = simulate_plant(400)[0].to_numpy()
    values = np.where(draw_missing_mask(values.shape, 0.1), np.nan, values)
    dataset = create_dataset(values)
    impute_missing_values(dataset, np.arange(400) < 300, 8)
    assert np.isfinite(dataset.values[:300, :8]).all()
    np.testing.assert_array_equal(dataset.values[300:], values[300:])
    np.testing.assert_array_equal(dataset.values[:, 8:], values[:, 8:])


@pytest.mark.parametrize("row_count", [8, 300])
def test_tags_that_are_constant_or_absent_in_one_mode_lose_no_variance(row_count):
    values = simulate_plant(400)[0].to_numpy(copy=True)
    values[:row_count, 0], values[:row_count, 1], values[5, 1] = np.nan, 0.001, np.nan
    dataset = create_dataset(values)
    lost_variance = impute_missing_values(dataset, np.arange(400) < row_count, 10)
    np.testing.assert_allclose(dataset.values[:row_count, 0], values[row_count:, 0].mean())
    np.testing.assert_allclose(dataset.values[:row_count, 1], 0.001)
    np.testing.assert_allclose(lost_variance, 0, atol=1e-20)


def test_a_short_history_with_many_missing_cells_does_not_tighten_the_limits():
    readings = simulate_plant(1300, 0, 40)[0]
    history = readings[:300].mask(draw_missing_mask((300, 40), 0.2), np.inf)
    results = run_monitor(train_model(history), readings[300:], adapt=False)[0]
    assert (results["status"] == "abnormal").mean() < 0.1
