"""One-hot encoding, standardization and projection of the grid's tags into a model's inputs."""

from dataclasses import dataclass, replace

import numpy as np

from softsense.models.core.moments import compute_scale_factors
from softsense.monitor.grid import Grid
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.jit import compiled


@dataclass(frozen=True)
class InputTransform:
    """Maps tags to terms, and terms to inputs.

    A term is a numeric tag, or the indicator of one level of a digital state. The inputs are the standardized
    and clipped terms, times `projection`.
    """

    tag_indices: Ints  # each term's column in the grid
    level_codes: Floats | None  # each term's level, NaN if it is numeric; None if all terms are numeric
    mean: Floats
    scale: Floats  # multiplies the centered term; 0 for a constant term
    clip_limit: float  # in standard deviations; bounds the effect of a tag far outside its training range
    projection: Floats | None = None  # terms × inputs; None is the identity

    @property
    def input_count(self) -> int:
        return len(self.tag_indices) if self.projection is None else self.projection.shape[1]

    def encode_terms(self, values: Floats) -> Floats:
        """Map rows × tags to rows × terms, without scaling."""
        if self.level_codes is None:
            return values
        columns = values[:, self.tag_indices]
        return np.where(np.isnan(self.level_codes), columns, columns == self.level_codes)

    def transform(self, values: Floats) -> Floats:
        """Map rows × tags to rows × inputs."""
        terms = np.array(self.encode_terms(values), order="C")
        scaled = _standardize_terms(terms, self.mean, self.scale, self.clip_limit)
        return scaled if self.projection is None else scaled.dot(self.projection)

    def find_unseen_levels(self, values: Floats) -> Bools:
        """Return the mask of rows in which a digital state has a level that training did not have."""
        tag_indices = self.tag_indices
        state_columns = tag_indices[:0] if self.level_codes is None else tag_indices[self.level_codes == 0]
        return np.asarray((values[:, state_columns] < 0).any(1))


def fit_input_transform(grid: Grid, rows: Floats, clip_limit: float) -> InputTransform:
    """Estimate each term's mean and scale from finite `rows` (rows × tags). There is no projection."""
    codes_by_tag = [np.arange(len(grid.levels[tag])) if tag in grid.levels else [np.nan] for tag in grid.tags]
    tag_indices = np.repeat(np.arange(len(codes_by_tag)), [len(codes) for codes in codes_by_tag])
    level_codes = np.concatenate(codes_by_tag, dtype=float)
    zeros = np.zeros(len(tag_indices))
    encoder = InputTransform(tag_indices, level_codes if grid.levels else None, zeros, zeros, clip_limit)
    terms = encoder.encode_terms(rows)
    mean = terms.mean(0)
    scale = compute_scale_factors(mean, terms.std(0))
    # Indicators get a fixed scale, since unit variance would amplify the rare levels.
    return replace(encoder, mean=mean, scale=np.where(np.isnan(level_codes), scale, 2.0 * (scale > 0)))


@compiled
def _standardize_terms(terms: Floats, mean: Floats, scale: Floats, limit: float) -> Floats:
    """Center, scale and clip `terms` in place."""
    for row in range(len(terms)):
        for term in range(len(mean)):
            value = (terms[row, term] - mean[term]) * scale[term]
            terms[row, term] = limit if value > limit else -limit if value < -limit else value
    return terms
