"""Scores walk-forward predictions against baselines, and recommends for or against deployment."""

from math import ceil

import numpy as np
import pandas as pd

from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.performance import find_lab_outliers
from softsense.monitor.soft_sensors.regression.model import RegressionReport, ValidationTrace
from softsense.utils.arrays import Floats

MIN_VALIDATION_RESULTS = 30
MAX_RMSE_RATIO = 0.9  # to the RMSE of a baseline
MIN_T_STATISTIC = 1.3  # of the improvement on a baseline
MIN_PARTIAL_T_STATISTIC = 2.3  # of the correlation with the lab, given the earlier lab results
MAX_TRACE_RESULTS = 2000
MAX_TIME_BLOCKS = 20  # in a t statistic

# Column names. Those of the baselines are also the keys of `RegressionReport.baselines`.
MEAN, LAST_VALUE, STATIC_PLS, BIAS_UPDATE_PLS = "mean", "last lab value", "static PLS", "PLS with bias update"
PREDICTION_COLUMNS = ["value", "low", "high"]


def evaluate_walk_forward(folds: list[pd.DataFrame], dataset: LabeledDataset) -> RegressionReport:
    """Return the errors, the coverage and the recommendation.

    Each of `folds` is indexed by result, and has the columns "time", "lab", `PREDICTION_COLUMNS`,
    `STATIC_PLS` and `BIAS_UPDATE_PLS`.
    """
    result_count = len(dataset.labs)
    if sum(map(len, folds)) < MIN_VALIDATION_RESULTS / 2:
        has_too_few = result_count < MIN_VALIDATION_RESULTS
        cause = f"it takes {MIN_VALIDATION_RESULTS}" if has_too_few else "too few were known early enough"
        return RegressionReport(
            reason=f"Its {result_count} lab results cannot show that it works: {cause}. Train on more."
        )

    table = _clip_censored_predictions(pd.concat(folds), dataset)
    # A typo would dominate every method's error, so it is neither scored nor given to the baselines.
    is_outlier = find_lab_outliers((table.value - table.lab).to_numpy(), table.lab.to_numpy())
    outlier_indices, clean_values = table.index[is_outlier], dataset.values.copy()
    clean_values[outlier_indices] = _compute_lab_baselines(dataset, dataset.values).loc[
        outlier_indices, LAST_VALUE
    ]
    lab_baselines = _compute_lab_baselines(dataset, clean_values).loc[table.index[~is_outlier]]
    table = table[~is_outlier].join(lab_baselines)

    scored_columns = "value", MEAN, LAST_VALUE, STATIC_PLS, BIAS_UPDATE_PLS
    errors = {name: (table.lab - table[name]).to_numpy() for name in scored_columns}
    rmse = {name: float(np.sqrt(np.mean(error**2))) for name, error in errors.items()}
    partial_t = _compute_partial_t_statistic(table[["value", "lab"]].to_numpy(), lab_baselines.to_numpy())
    objection = _find_objection(errors, rmse, partial_t)
    figures = f"{rmse['value']:.3g} against {rmse[MEAN]:.3g} and {rmse[LAST_VALUE]:.3g}"
    trace = table.iloc[:: ceil(len(table) / MAX_TRACE_RESULTS)]
    return RegressionReport(
        "do-not-deploy" if objection else "deploy",
        objection or f"It clearly beats the mean and the last lab value (RMSE {figures}).",
        left_out={"lone outliers, from the RMSE only": int(is_outlier.sum())} if is_outlier.any() else {},
        rmse=rmse.pop("value"),
        baselines=rmse,
        coverage=float(table.lab.between(table.low, table.high).mean()),
        trace=ValidationTrace(
            *(trace[name].to_numpy(copy=True) for name in ("time", "lab", *PREDICTION_COLUMNS))
        ),
    )


def _clip_censored_predictions(table: pd.DataFrame, dataset: LabeledDataset) -> pd.DataFrame:
    """Give zero error to a prediction beyond a reported limit, such as 0.02 against "<0.05"."""
    predictions = table[[*PREDICTION_COLUMNS, STATIC_PLS, BIAS_UPDATE_PLS]]
    is_beyond_limit = predictions.sub(table.lab, axis=0).mul(dataset.censoring[table.index], axis=0) > 0
    table[predictions.columns] = predictions.mask(is_beyond_limit, table.lab, axis=0)
    return table


def _compute_lab_baselines(dataset: LabeledDataset, values: Floats) -> pd.DataFrame:
    """Return, for each result, predictions from only the lab `values` available at its sample time."""
    series = pd.Series(values)
    columns = {MEAN: series.expanding().mean(), LAST_VALUE: series}
    columns |= {f"lag {lag}": series.shift(lag).bfill() for lag in (1, 2)}
    columns |= {f"EWMA {weight}": series.ewm(alpha=weight).mean() for weight in (0.1, 0.3)}
    return pd.DataFrame(columns).iloc[dataset.latest_known_indices.clip(0)].reset_index(drop=True)


def _find_objection(errors: dict[str, Floats], rmse: dict[str, float], partial_t: float) -> str:
    """Return the message of the first acceptance test that fails, or an empty string."""
    remedy = "Add tags that drive it, and check the sample times."
    model_errors = np.abs(errors["value"])
    for name in sorted((MEAN, LAST_VALUE), key=rmse.__getitem__):
        figures = f"the {name} (RMSE {rmse['value']:.3g} against {rmse[name]:.3g})"
        if rmse["value"] >= MAX_RMSE_RATIO * rmse[name]:
            return f"It does not clearly beat {figures}. {remedy}"
        baseline_errors = np.abs(errors[name])
        t_statistic = _compute_block_t_statistic(
            baseline_errors - model_errors, baseline_errors + model_errors
        )
        if t_statistic < MIN_T_STATISTIC:
            return f"Its lead over {figures} could be chance. Train on more lab results."
    if partial_t < MIN_PARTIAL_T_STATISTIC:
        return f"Its lead (RMSE {rmse['value']:.3g}) comes from earlier lab results, not the tags. {remedy}"
    return ""


def _compute_partial_t_statistic(pairs: Floats, lab_baselines: Floats) -> float:
    """Test the partial correlation of `pairs` (predictions and lab values), given `lab_baselines`.

    On any slow series, smoothing the lab results beats the mean and the last value, whatever the tags are.
    """
    pairs = pairs - pairs.mean(0)
    regressors = np.c_[lab_baselines - lab_baselines.mean(0), np.full(len(pairs), lab_baselines.std())]
    # Iteratively reweighted: an upset would bias the fit, and so correlate the residuals of all other rows.
    weights = np.ones((len(pairs), 1))
    for _ in range(3):
        residuals = pairs - regressors @ np.linalg.lstsq(regressors * weights, pairs * weights)[0]
        residuals /= np.maximum(np.median(np.abs(residuals), 0), 1e-6 * pairs.std(0) + 1e-100)
        weights = 1 / np.maximum(np.abs(residuals).max(1, keepdims=True) / 4, 1)
    return _compute_block_t_statistic(residuals.prod(1), (residuals**2).sum(1))


def _compute_block_t_statistic(numerators: Floats, denominators: Floats) -> float:
    """Return the t statistic of the ratios of sums over blocks of time.

    Blocks allow for autocorrelation. The ratio gives each block the same weight, so that no upset dominates.
    """
    block_count = min(len(numerators) // 2, MAX_TIME_BLOCKS)
    starts = np.linspace(0, len(numerators), block_count, endpoint=False).astype(int)
    ratios = np.add.reduceat(numerators, starts) / np.maximum(np.add.reduceat(denominators, starts), 1e-300)
    return float(ratios.mean() * np.sqrt(len(ratios)) / max(ratios.std(ddof=1), 1e-9))
