"""Prediction errors, and the exclusion of outlying lab results."""

import numpy as np
import pytest

from softsense.analysis.accuracy import PredictionErrors
from softsense.records import LabResult
from softsense.utils.durations import MINUTE

RESULT_COUNT = 60


def compute_errors(lab_offset_rows=(), prediction_offset_rows=()):
    """Return errors of 0.02 on values near 1.12. An offset row's lab result or prediction is 10 higher."""
    timestamps, predicted = np.arange(RESULT_COUNT) * MINUTE, np.full(RESULT_COUNT, 1.12)
    values = predicted + 0.02 * (-1) ** np.arange(RESULT_COUNT)
    values[list(lab_offset_rows)] += 10
    predicted[list(prediction_offset_rows)] += 10
    labs = [
        LabResult("y", int(timestamp), None, float(value))
        for timestamp, value in zip(timestamps, values, strict=True)
    ]
    columns = {"y_pred": predicted, "y_low": predicted - 0.05, "y_high": predicted + 0.05}
    return PredictionErrors.from_results("y", labs, timestamps, columns, MINUTE)


@pytest.mark.parametrize("typo_rows", [[0], [30], [RESULT_COUNT - 1], [10, 40]])
def test_isolated_typos_are_counted_and_excluded(typo_rows):
    errors = compute_errors(typo_rows)
    assert (errors.outlier_count, errors.compute_metrics()["results"]) == (
        len(typo_rows),
        RESULT_COUNT - len(typo_rows),
    )
    np.testing.assert_allclose(
        [errors.compute_metrics()["rmse"], *errors.compute_metrics_over_time()["rmse"]], 0.02
    )


@pytest.mark.parametrize(
    ("lab_rows", "prediction_rows"),
    [([58, 59], []), (range(20, 30), []), (range(0, RESULT_COUNT, 6), []), ([], [30])],
    ids=["latest two", "lasting", "recurring", "wrong prediction"],
)
def test_a_real_disagreement_stays_in_the_metrics(lab_rows, prediction_rows):
    errors = compute_errors(lab_rows, prediction_rows)
    assert errors.outlier_count == 0 and errors.compute_metrics()["rmse"] > 1


def test_a_result_that_one_model_predicts_is_no_outlier_in_a_comparison():
    live, candidate = compute_errors([30]), compute_errors([30], [30])
    assert live.outlier_count == 1 and live.align_with(candidate).outlier_count == 0
