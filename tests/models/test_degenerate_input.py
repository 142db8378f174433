"""Degenerate and invalid input data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from softsense.errors import InputError
from softsense.models import (
    LDA,
    MLR,
    OPLS,
    PCA,
    PCR,
    PLS,
    AdaptivePLS,
    Dummies,
    Impute,
    MultiblockPLS,
    RobustPLS,
    SparsePLS,
    VIPSelector,
    cross_validate,
    jackknife,
)
from softsense.models.estimators.preprocessing import UnseenLevelWarning
from softsense.models.examples import reactor

X, Y = reactor(100)
parametrize_regressors = pytest.mark.parametrize(
    "model",
    [PLS(3, algorithm=name) for name in ("kernel", "nipals", "simpls")]
    + [
        estimator_class(3)
        for estimator_class in (PCR, OPLS, SparsePLS, RobustPLS, AdaptivePLS, MultiblockPLS)
    ],
    ids=repr,
)


@parametrize_regressors
def test_constant_and_empty_columns_are_excluded(model):
    expected = model.fit(X, Y).predict(X)
    jitter = np.resize([np.float32(14.62), np.nextafter(np.float32(14.62), 15)], 100)
    extended_x = X.assign(constant=14.62, jitter=jitter, empty=np.nan)
    shifted_x = extended_x.assign(constant=15, jitter=14.72, empty=3)
    assert_allclose(model.fit(extended_x, Y).predict(shifted_x), expected, atol=1e-6)
    assert list(model.flat_.index[model.flat_]) == ["constant", "jitter", "empty"]


@parametrize_regressors
def test_predictions_are_invariant_to_scale_and_offset(model):
    rescaled_x = X.assign(inlet=X.inlet + 1e9, feed=X.feed * 1e-12)
    assert_allclose(model.fit(rescaled_x, Y).predict(rescaled_x), model.fit(X, Y).predict(X), atol=1e-5)


@parametrize_regressors
def test_columns_are_matched_by_name(model):
    assert_allclose(model.fit(X, Y).predict(X.iloc[:, ::-1].assign(note="spare")), model.predict(X))
    with pytest.raises(InputError, match="X lacks 'feed'"):
        model.predict(X.drop(columns="feed"))


@parametrize_regressors
def test_an_empty_row_is_dropped_in_training_and_unknown_in_scoring(model):
    x, y = X.copy(), Y.copy()
    x.iloc[4], y[9] = np.nan, np.nan
    diagnosis = model.fit(x, y).diagnose(x)
    assert model.rows_dropped_ == 2
    assert diagnosis.status[4] == "unknown"
    assert diagnosis.loc[4, ["t2", "spe", "purity_pred", "purity_low"]].isna().all()
    assert np.isfinite(model.predict(x.drop(4))).all()


@parametrize_regressors
def test_column_or_target_that_varies_in_only_one_fold(model):
    pulse = 1.0 * (X.index < 5)
    x, y = X.assign(pulse=pulse), pd.DataFrame({"purity": Y, "pulse": pulse})
    assert np.isfinite(cross_validate(model, x, y).press).all(axis=None)
    assert np.isfinite(jackknife(model.fit(x, Y)).vip.low).all(axis=None)


@parametrize_regressors
def test_constant_target_error_names_the_target(model):
    with pytest.raises(InputError, match="'setpoint' does not vary"):
        model.fit(X, pd.DataFrame({"setpoint": 14.62, "purity": Y}))


@pytest.mark.parametrize("model", [PCA(9), PCR(9), PLS(9), PLS(9, algorithm="nipals"), OPLS(9)], ids=repr)
@pytest.mark.parametrize(("n_samples", "rank"), [(100, 3), (3, 2)])
def test_n_components_is_capped_at_the_rank_with_finite_limits(model, n_samples, rank):
    x = X.iloc[:n_samples, :3].assign(copy=X.inlet, total=X.inlet + X.outlet)
    diagnosis = model.fit(x, Y[:n_samples]).diagnose(x)
    assert model.n_components_ == rank
    assert all(
        0 < limit < np.inf for method in ("held-out", "textbook") for limit in model.limits(0.99, method)
    )
    assert (diagnosis.spe < diagnosis.spe_limit).all()
    assert model.diagnose(x.assign(copy=x.inlet + 30)).status.eq("abnormal").all()
    assert np.isfinite(cross_validate(model, x, Y[:n_samples]).press).all(axis=None)


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (MLR(), X[:7], Y[:7], "needs more rows"),
        (MLR(), X.assign(total=X.inlet + X.feed), Y, "'inlet', 'feed', 'total', which are collinear"),
        (MLR(), X.where(X.inlet > 118), Y, r"Impute\(\)"),
        (PLS(), X.assign(grade="A"), Y, r"'grade'.*Dummies\(\)"),
        (PLS(), X.assign(time=pd.Timestamp("2025")), Y, "'time'"),
        (PLS(), X.assign(feed=np.r_[np.inf, X.feed[1:]]), Y, "infinite"),
        (PLS(2), X.assign(feed=np.r_[np.inf, X.feed[1:]]), Y, "infinite"),
        (PLS(), X, Y[1:], "100 rows but y has 99"),
        (PLS(), X, Y[::-1], "different orders"),
        (PLS(), X, Y * np.nan, "Fewer than 2 rows"),
        (PLS(), X[["feed", "feed"]], Y, "named 'feed'"),
        (PLS(0), X, Y, "at least 1, not 0"),
        (PLS(algorithm="svd"), X, Y, "algorithm must be .*, not 'svd'"),
        (PCA(), 0 * X, None, "No column of X varies"),
        (MultiblockPLS(blocks={"a": ["flow"]}), X, Y, "'flow', which X lacks"),
        (MultiblockPLS(blocks={"a": ["feed"], "b": ["feed"]}), X, Y, "more than once"),
    ],
)
def test_invalid_input_raises_a_single_line_error(model, x, y, message):
    with pytest.raises(InputError, match=message) as error_info:
        model.fit(x, y)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("model", [PLS(2), LDA(), Impute(), VIPSelector()], ids=repr)
def test_failed_refit_leaves_the_model_unfitted(model):
    model.fit(X, Y > 95)
    with pytest.raises(InputError):
        model.fit(X.iloc[:, ::-1].assign(feed=np.inf), Y > 95)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)


def test_lazy_results_use_the_data_and_parameters_of_the_fit():
    expected, x = PLS(2).fit(X, Y).diagnose(X), X.to_numpy().copy()
    model = PLS(2).fit(X[:40] * 2, Y[:40])
    model.diagnose(X)
    cross_validate(model.fit(pd.DataFrame(x, columns=X.columns, copy=False), Y), X[50:], Y[50:])
    x[:] = 0
    model.set_params(scale=False, algorithm="nipals")
    pd.testing.assert_frame_equal(model.diagnose(X), expected)
    assert model.set_params(algorithm="kernel").partial_fit(X, Y).limits().spe != expected.spe_limit[0]


def test_nullable_and_object_columns_are_read_as_numbers():
    incomplete_x = X.assign(feed=X.feed.where(X.index > 2))
    nullable_x = incomplete_x.astype({"feed": "Float64", "inlet": object})
    assert_allclose(PLS(2).fit(nullable_x, Y).coef_, PLS(2).fit(incomplete_x, Y).coef_)


def test_categorical_inputs_and_an_unseen_level():
    x = X.assign(supplier=np.resize(["north", "south", "east"], 100))
    y = Y + 2 * (x.supplier == "south")
    mlr_pipeline = make_pipeline(Dummies(drop_first=True), MLR()).fit(x, y)
    assert mlr_pipeline[-1].coef_["supplier=south"] == pytest.approx(2, abs=0.1)
    model, unseen_x = make_pipeline(Dummies(), PLS()).fit(x, y), x.assign(supplier="west")
    assert model[0].find_unseen_levels(unseen_x) == {"supplier": ["west"]}
    with pytest.warns(UnseenLevelWarning, match="'supplier' has the unseen level 'west'"):
        assert np.abs(model.predict(unseen_x) - Y).max() < 2
