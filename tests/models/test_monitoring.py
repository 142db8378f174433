"""Control limits, prediction intervals, missing values, outliers and drift."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from softsense.models import PCA, PLS, AdaptivePCA, AdaptivePLS, Impute, RobustPCA, RobustPLS


def insert_missing_values(values, missing_fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(values.shape) < missing_fraction, np.nan, values)


def compute_alarm_rates(diagnosis):
    return np.array(
        [(diagnosis.t2 > diagnosis.t2_limit).mean(), (diagnosis.spe > diagnosis.spe_limit).mean()]
    )


def compute_coverage(diagnosis, y):
    return ((diagnosis.y_low < y[:, 0]) & (y[:, 0] < diagnosis.y_high)).mean()


@pytest.mark.parametrize("model", [PCA(3), PLS(3), RobustPCA(3)], ids=repr)
@pytest.mark.parametrize(
    ("n_samples", "n_features", "missing_fraction"), [(20, 100, 0), (40, 30, 0), (500, 12, 0), (500, 12, 0.2)]
)
def test_false_alarm_rate_is_near_one_percent(simulate, model, n_samples, n_features, missing_fraction):
    rates = []
    for seed in range(6):
        x, y = simulate(seed, n_samples + 1000, n_features)
        rates.append(
            compute_alarm_rates(
                model.fit(insert_missing_values(x[:n_samples], missing_fraction), y[:n_samples]).diagnose(
                    x[n_samples:]
                )
            )
        )
    assert np.mean(rates, 0).max() < 0.03
    assert n_samples < 500 or np.mean(rates, 0).min() > 0.002


@pytest.mark.parametrize("n_missing", [0, 3, 6, 8])
def test_limits_and_intervals_allow_for_missing_columns(simulate, n_missing):
    x, y = simulate(1, 6000, n_factors=4)
    model = PLS(4).fit(x[:2000], y[:2000, 0])
    x[:, :n_missing] = np.nan
    diagnosis = model.diagnose(x[2000:])
    assert compute_coverage(diagnosis, y[2000:]) == pytest.approx(0.95, abs=0.015)
    assert compute_alarm_rates(diagnosis).max() < 0.025
    assert n_missing > 6 or compute_alarm_rates(diagnosis).min() > 0.001
    assert (diagnosis.spe_limit < model.limits().spe).all() == bool(n_missing)


@pytest.mark.parametrize("algorithm", ["kernel", "nipals", "simpls"])
@pytest.mark.parametrize(("n_samples", "n_features"), [(300, 12), (40, 100)])
def test_missing_values_reduce_r2_only_slightly(simulate, algorithm, n_samples, n_features):
    x, y = simulate(3, n_samples + 200, n_features, 2)
    complete_score = PLS(3).fit(x[:n_samples], y[:n_samples]).score(x[n_samples:], y[n_samples:])
    model = PLS(3, algorithm=algorithm).fit(
        insert_missing_values(x[:n_samples], 0.15), insert_missing_values(y[:n_samples], 0.1, 1)
    )
    assert model.score(x[n_samples:], y[n_samples:]) > complete_score - 0.02
    assert model.score(insert_missing_values(x[n_samples:], 0.1), y[n_samples:]) > complete_score - 0.04
    assert (model.diagnose(insert_missing_values(x[n_samples:], 0.1)).status == "normal").mean() > 0.93


@pytest.mark.parametrize(("n_samples", "n_features"), [(300, 12), (40, 100)])
def test_imputed_values_are_close_to_the_true_values(simulate, n_samples, n_features):
    x = simulate(0, n_samples, n_features, noise_std=0.05)[0]
    incomplete_x = insert_missing_values(x, 0.2)
    errors = ((Impute().fit_transform(incomplete_x) - x) / x.std(0))[np.isnan(incomplete_x)]
    assert np.sqrt(np.mean(errors**2)) < 0.15


def test_diagnosis_of_a_row_is_independent_of_other_rows(simulate):
    x, y = simulate()
    model, x = PLS(3).fit(x, y), insert_missing_values(x[:20], 0.2)
    expected = model.diagnose(x).select_dtypes("number")
    assert_allclose([model.diagnose(row[None]).select_dtypes("number").iloc[0] for row in x], expected)


def test_a_model_does_not_change_when_the_callers_array_does(simulate):
    x, y = simulate()
    expected, model = PLS(3).fit(x, y).limits(), PLS(3).fit(x, y)
    x[:] = 0
    assert model.limits() == expected


@pytest.mark.parametrize(("n_samples", "n_features"), [(200, 12), (60, 100)])
@pytest.mark.parametrize("kind", ["cells", "cluster", "targets"])
def test_gross_outliers_leave_robust_models_almost_unchanged(simulate, n_samples, n_features, kind):
    x, y = simulate(5, n_samples, n_features)
    corrupted_x, corrupted_y, outlier_indices = x.copy(), y.copy(), np.arange(0, n_samples, 12)
    if kind == "cells":
        corrupted_x[outlier_indices, outlier_indices // 12 % n_features] = -9999
    elif kind == "cluster":
        corrupted_x[outlier_indices] += 8 * x.std(0)
    else:
        corrupted_y[outlier_indices] += 6 * y.std()
    clean_predictions, robust = PLS(3).fit(x, y).predict(x), RobustPLS(3).fit(corrupted_x, corrupted_y)
    assert np.std(robust.predict(x) - clean_predictions) < 0.05 * y.std()
    assert (
        n_features > n_samples
        or np.abs(PLS(3).fit(corrupted_x, corrupted_y).predict(x) - clean_predictions).mean() > 0.1 * y.std()
    )
    assert robust.outliers_[outlier_indices].all()
    assert robust.outliers_.sum() <= len(outlier_indices) + 3
    assert_allclose(RobustPCA(3).fit(corrupted_x).limits(), PCA(3).fit(x).limits(), rtol=0.15)


def test_adaptive_models_track_a_change_with_stable_signs_and_memory(simulate):
    (x, y), (new_x, new_y) = simulate(0, 300), simulate(0, 1000)
    new_x, new_y = new_x + np.sin(np.arange(12)) * x.std(0), 2 * new_y
    pca, pls = AdaptivePCA(3, half_life=60).fit(x), AdaptivePLS(3, half_life=60).fit(x, y)
    assert (pca.diagnose(new_x).status == "abnormal").mean() > 0.9
    pickle_bytes = len(pickle.dumps(pls))
    for row_indices in np.split(np.arange(800), 80):
        previous_loadings = pca.loadings_
        pca.partial_fit(new_x[row_indices])
        pls.partial_fit(
            insert_missing_values(new_x[row_indices], 0.02, row_indices[0]),
            insert_missing_values(new_y[row_indices], 0.1, row_indices[0]),
        )
        assert ((pca.loadings_ * previous_loadings).sum(0) >= 0).all()
    assert (pca.diagnose(new_x[800:]).status == "abnormal").mean() < 0.05
    assert pls.score(new_x[800:], new_y[800:]) > PLS(3).fit(new_x, new_y).score(new_x, new_y) - 0.05
    assert len(pickle.dumps(pls)) < 1.5 * pickle_bytes


def test_single_step_in_a_constant_column_distorts_neither_limits_nor_n_components(simulate):
    x = simulate(1, 700)[0]
    step_column = 5 + 1e-4 * np.random.default_rng(0).normal(size=700) + (np.arange(700) < 50)
    model, baseline_model = PCA().fit(np.c_[x, step_column]), PCA().fit(x)
    assert model.n_components_ == 3
    assert model.limits().spe < baseline_model.limits().spe + 12
