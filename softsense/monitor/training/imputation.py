"""Impute the missing training cells by their conditional means, as the engine does for live rows."""

import numpy as np

from softsense.models.core.imputation import GaussianImputer, fit_imputer_by_em, group_rows_by_missing_count
from softsense.monitor.training.dataset import TrainingDataset
from softsense.utils.arrays import Bools, Floats

MAX_SAMPLE_ROWS = 4000  # few enough that `fit_imputer_by_em` does not subsample, which would drop prior rows
MIN_RIDGE = 1e-3  # relative to each variance
RIDGE_PRIOR_ROWS_PER_TAG = 0.2  # the weight of the ridge prior, in rows


def impute_missing_values(dataset: TrainingDataset, row_mask: Bools, tag_count: int) -> Floats:
    """Impute the first `tag_count` columns of the rows in `row_mask`, in place and one chunk at a time.

    Return the variance that each column thereby loses: the conditional variances of its imputed cells,
    summed and divided by the row count.
    """
    incomplete_chunks = [
        chunk
        for chunk in dataset.list_chunks()
        if np.isnan(dataset.values[chunk, :tag_count][row_mask[chunk]]).any()
    ]
    lost_variance = np.zeros(tag_count)
    if not incomplete_chunks:
        return lost_variance
    sample = _sample_rows(dataset, row_mask, tag_count)
    imputer = fit_imputer_by_em(_append_prior_rows(sample), np.zeros(tag_count))
    for chunk in incomplete_chunks:
        values = dataset.values[chunk, :tag_count]
        is_incomplete = np.isnan(values).any(1) & row_mask[chunk]
        incomplete_rows = values[is_incomplete]
        lost_variance += _sum_conditional_variances(imputer, np.isnan(incomplete_rows))
        values[is_incomplete] = imputer.impute_rows(incomplete_rows)
    # Not `imputer.std`, which the prior rows dilute, and which is 1 for a constant column.
    return np.asarray(lost_variance * np.nanvar(sample, axis=0) / row_mask.sum())


def _sample_rows(dataset: TrainingDataset, row_mask: Bools, tag_count: int) -> Floats:
    """Return the rows to fit on. A column that has no value in them takes its mean over all rows."""
    sample = dataset.sample_rows(row_mask, MAX_SAMPLE_ROWS)[:, :tag_count]
    for column in np.flatnonzero(np.isnan(sample).all(0)):  # such as a tag that one mode never measures
        sample[:, column] = np.nanmean(dataset.values[:, column])
    return sample


def _append_prior_rows(sample: Floats) -> Floats:
    """Append pseudo-observations that keep the mean and add a ridge to the diagonal of the scatter matrix.

    With few rows per tag, unregularized EM overfits: the imputed cells follow the tags' relations more
    closely than real readings do, and the control limits come out too tight.
    """
    row_count, tag_count = sample.shape
    prior_weight = max(MIN_RIDGE * row_count, RIDGE_PRIOR_ROWS_PER_TAG * tag_count)
    means, offsets = (
        np.nanmean(sample, axis=0),
        np.diag(np.nanstd(sample, axis=0) * np.sqrt(prior_weight / 2)),
    )
    return np.vstack([sample, means + offsets, means - offsets])


def _sum_conditional_variances(imputer: GaussianImputer, missing_mask: Bools) -> Floats:
    """Return, for each column, the sum of its missing cells' standardized conditional variances."""
    column_count = missing_mask.shape[1]
    sums = np.zeros(column_count)
    for group in group_rows_by_missing_count(missing_mask):
        no_directions = np.empty((*group.patterns.shape, 0))
        variances = imputer.compute_conditional_covariance(group.patterns, no_directions)[0]
        row_counts = np.bincount(group.pattern_indices)[:, None]
        sums += np.bincount(group.patterns.ravel(), (variances * row_counts).ravel(), column_count)
    return sums
