"""Measures the drift of the adapted model from a frozen reference: the trained or accepted baseline."""

from dataclasses import dataclass, field

import numpy as np
lazy from river.drift import PageHinkley

from softsense.models.core.moments import Moments
from softsense.monitor.detection.mspc.gaussian import GaussianModel
from softsense.monitor.detection.mspc.noc_model import NocModel
from softsense.monitor.detection.mspc.statistics import ChartKind, get_tag_statistics
from softsense.utils.arrays import Floats

DRIFT_RAISE_DISTANCE, DRIFT_CLEAR_DISTANCE = 3.0, 2.0  # standard deviations
MAX_REFIT_HISTORY = 100  # refits, which span several half-lives of adaptation
REFERENCE_SAMPLE_COUNT = 50  # zeros that stand for the reference period in the Page–Hinkley test


@dataclass(frozen=True)
class RefitMean:
    time: int
    mean: Floats  # of the rows that one refit learned


@dataclass
class DriftState:
    accepted_reference: Moments | None = None  # None: the reference is the trained model
    refit_history: list[RefitMean] = field(default_factory=list)
    distances: Floats | None = None  # at the last refit
    is_drifted: bool = False


class DriftMonitor:
    def __init__(self, noc_model: NocModel, reference: Moments) -> None:
        self._reference = GaussianModel(reference, noc_model.value_inflation)
        statistic_means = np.maximum(noc_model.statistics.statistic_means, noc_model.min_statistic_means)
        held_out_std = np.sqrt(get_tag_statistics(statistic_means, ChartKind.TAG_RESIDUAL))
        self._residual_projection = self._reference.residual_projection / held_out_std

    def compute_distances(self, moments: Moments) -> Floats:
        """Return each tag's RMS distance from the reference over the rows of `moments`.

        It is the larger of the conditional and the marginal distance, in standard deviations.
        """
        second_moment = moments.compute_scatter_about(self._reference.mean) / moments.weight
        conditional = np.vecdot(self._residual_projection.T @ second_moment, self._residual_projection.T)
        marginal = second_moment.diagonal() / self._reference.scale**2
        return np.asarray(np.maximum(conditional, marginal) ** 0.5)

    def compute_expected_value(self, mean: Floats, tag_index: int) -> float:
        """Return the reference's conditional mean of one tag, given the other entries of `mean`."""
        weights = self._residual_projection[:, tag_index]
        return float(mean[tag_index] - (mean - self._reference.mean) @ weights / weights[tag_index])

    def find_onset(self, refit_history: list[RefitMean], tag_index: int) -> int | None:
        """Return when a tag's drift began, by the Page–Hinkley test, or None if not within `refit_history`.

        The samples are the deviations of whole refits' means, which are nearly independent. The test is
        rerun on each call, so that none of river's private state has to be stored.
        """
        page_hinkley = PageHinkley(min_instances=5, delta=0.5, threshold=2.0, alpha=1.0, mode="both")
        for _ in range(REFERENCE_SAMPLE_COUNT):
            page_hinkley.update(0.0)
        weights = self._residual_projection[:, tag_index]
        for index, refit in enumerate(refit_history):
            page_hinkley.update(float((refit.mean - self._reference.mean) @ weights))
            if page_hinkley.drift_detected:
                return refit.time if index > 1 or len(refit_history) < MAX_REFIT_HISTORY else None
        return None
