"""Fault signatures: exponentially weighted features of each tag's recent level, variance and differences."""

from dataclasses import dataclass

import numpy as np

from softsense.models.core.imputation import compute_conditional_gaussian, group_rows_by_missing_pattern
from softsense.monitor.grid import Grid
from softsense.monitor.soft_sensors.input_transform import InputTransform, fit_input_transform
from softsense.utils.arrays import Floats, Ints

FEATURES_PER_TAG = 5
SIGNATURE_WINDOW_ROWS = 160
FORGETTING_FACTOR = 0.95  # per row
NORMAL_ROW_WEIGHT = 0.1  # relative to an abnormal row, so that the rows before a fault hardly dilute it


@dataclass(frozen=True)
class SignatureBaseline:
    """The scaling and whitening of normal operation, relative to which signatures are computed."""

    input_transform: InputTransform
    whitening: Floats
    difference_scale: Floats  # the reciprocal RMS of the first differences
    difference_whitening: Floats
    distance_limit: float  # the squared Mahalanobis distance above which a row is abnormal

    def compute_signatures(self, values: Floats, end_rows: Ints) -> tuple[Floats, Floats]:
        """Return the signature of the window that ends at each of `end_rows`, and its abnormal row count.

        `values` has shape (rows, tags), and `end_rows` is ascending. A signature has FEATURES_PER_TAG blocks
        of weighted means: the whitened deviations, their squares, the squared scaled deviations, and the
        squared first differences, whitened and scaled. Missing cells take their conditional means.
        """
        start_row = max(end_rows[0] - SIGNATURE_WINDOW_ROWS, 0)
        values = values[start_row : end_rows[-1] + 1]
        has_readings = ~np.isnan(values).all(1)
        scaled = self.input_transform.transform(values)
        scaled[~has_readings] = 0
        patterns = group_rows_by_missing_pattern(np.isnan(scaled))
        precision = self.whitening @ self.whitening if patterns else self.whitening
        for is_missing, rows in patterns:
            coefficients = compute_conditional_gaussian(precision, is_missing)[0]
            scaled[np.ix_(rows, is_missing)] = scaled[np.ix_(rows, ~is_missing)] @ coefficients
        follows_readings = np.roll(has_readings, 1)[:, None]
        differences = np.diff(scaled, axis=0, prepend=scaled[:1]) * self.difference_scale * follows_readings
        whitened = scaled @ self.whitening
        is_abnormal = np.vecdot(whitened, whitened) > self.distance_limit
        ages = end_rows[:, None] - start_row - np.arange(len(values))
        is_in_window = (ages >= 0) & (ages < SIGNATURE_WINDOW_ROWS) & has_readings
        weights = (
            is_in_window * FORGETTING_FACTOR ** np.abs(ages) * np.where(is_abnormal, 1, NORMAL_ROW_WEIGHT)
        )
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
        squares = np.square(
            np.hstack([whitened, scaled, differences @ self.difference_whitening, differences])
        )
        # Logarithmic compression keeps a signature similar when the fault's magnitude changes.
        signatures = np.hstack([np.arcsinh(weights @ whitened), np.log1p(weights @ squares)])
        return signatures, is_in_window @ (1.0 * is_abnormal)

    def estimate_offset(self, normal_rows: Floats, offset: Floats | None) -> Floats | None:
        """Return the shift of each tag's normal level since training, or None if there is none.

        The previous `offset` is kept for as long as at least half of `normal_rows` are normal with it.
        """
        last_row = np.array([len(normal_rows) - 1])
        for candidate in [None] if offset is None else [None, offset]:
            shifted = normal_rows if candidate is None else normal_rows - candidate
            if self.compute_signatures(shifted, last_row)[1][0] <= len(normal_rows) / 2:
                return candidate
        transform = self.input_transform
        deviations = transform.encode_terms(normal_rows) - transform.mean
        means = np.nansum(deviations, 0) / np.maximum(np.isfinite(deviations).sum(0), 1)
        numeric_means = means if transform.level_codes is None else means * np.isnan(transform.level_codes)
        return np.asarray(np.bincount(transform.tag_indices, numeric_means))


def fit_signature_baseline(segments: list[Floats], grid: Grid) -> SignatureBaseline:
    """Fit on the complete rows of `segments` of normal operation, each of shape (rows, tags)."""
    # A row of NaN after each segment prevents differences across segments.
    values = np.vstack([rows for segment in segments for rows in (segment, segment[:1] * np.nan)])
    is_complete = np.isfinite(values.sum(1))
    transform = fit_input_transform(grid, values[is_complete], 1e6)
    scaled = transform.transform(values)
    differences = np.diff(scaled, axis=0)[is_complete[1:] & is_complete[:-1]]
    scaled = scaled[is_complete]
    difference_rms = np.sqrt(np.square(differences).sum(0) / max(len(differences), 1))
    difference_scale = 1 / np.maximum(difference_rms, 1e-3)
    whitening = _compute_whitening(scaled)
    return SignatureBaseline(
        transform,
        whitening,
        difference_scale,
        _compute_whitening(differences * difference_scale),
        distance_limit=float(np.quantile(np.square(scaled @ whitening).sum(1), 0.995)),
    )


def _compute_whitening(scaled: Floats) -> Floats:
    """Return the regularized ZCA whitening matrix, under which each column stays closest to its own tag."""
    row_count = max(len(scaled), 1)
    variances, axes = np.linalg.eigh(scaled.T @ scaled / row_count)
    return np.asarray(axes / np.sqrt(variances + 1e-3 + 0.1 * len(axes) / row_count) @ axes.T)
