"""Open-set fault classification: a linear discriminant proposes a label, and its examples can reject it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from softsense.models.core.discriminant import Discriminant
from softsense.monitor.fault_classification.signatures import SIGNATURE_WINDOW_ROWS, SignatureBaseline
from softsense.records import Rows
from softsense.utils.arrays import Bools, Floats, Ints

MIN_ABNORMAL_ROWS = 15  # with fewer, the label often changes later
SOFT_THRESHOLD = 2.0  # in standard deviations of each feature during normal operation
MAX_UNEXPLAINED_FRACTION = 0.4  # of a signature's squared norm, after subtracting the closest example


@dataclass(frozen=True)
class FaultMatch:
    label: str | None  # None: unlike any known fault
    is_stable: bool  # whether the window has MIN_ABNORMAL_ROWS abnormal rows

    def __str__(self) -> str:
        outcome = "unlike any known fault" if self.label is None else f'like the known fault "{self.label}"'
        return f"It is {outcome}." if self.is_stable else f"So far it is {outcome}."


@dataclass(frozen=True)
class FaultLibrary:
    """The labels of the known faults, with their discriminant and example signatures."""

    period: int
    baseline: SignatureBaseline
    signature_mean: Floats  # of normal signatures
    signature_scale: Floats  # the reciprocal of their standard deviation
    noise_tolerance: float  # the squared norm that a thresholded normal signature can reach
    labels: list[str]
    example_signatures: list[Floats]  # thresholded; (examples, features) for each label
    feature_indices: Ints  # the features that the discriminant uses
    discriminant: Discriminant

    def classify_window(self, values: Floats) -> FaultMatch | None:
        """Classify the last of the consecutive rows in `values`. Return None if it has no readings.

        The most probable label is accepted if one of its examples, scaled by a least-squares gain between
        0.5 and 2, fits the thresholded signature.
        """
        if np.isnan(values[-1]).all():
            return None
        signatures, abnormal_counts = self.baseline.compute_signatures(values, np.array([len(values) - 1]))
        scores = self.discriminant.compute_scores(signatures[:, self.feature_indices])
        label_index = int(self.discriminant.compute_logits(scores).argmax())
        thresholded = apply_soft_threshold(signatures[0], self.signature_mean, self.signature_scale)
        examples = self.example_signatures[label_index]
        inner_products, example_squared_norms = examples @ thresholded, np.vecdot(examples, examples)
        gains = np.clip(inner_products / np.maximum(example_squared_norms, 1e-300), 0.5, 2)
        squared_norm = thresholded @ thresholded
        squared_error = squared_norm - np.max(2 * gains * inner_products - gains**2 * example_squared_norms)
        is_match = squared_error <= MAX_UNEXPLAINED_FRACTION * squared_norm + self.noise_tolerance
        label = self.labels[label_index] if is_match else None
        return FaultMatch(label, bool(abnormal_counts[0] >= MIN_ABNORMAL_ROWS))


@dataclass
class FaultClassifierState:
    ring_buffer: Floats  # the row of step number s is at index s modulo its length
    next_step: int | None = None  # the step number after the last row
    normal_rows: list[Floats] = field(default_factory=list)  # since `offset` was last estimated
    offset: Floats | None = None  # the shift of each tag's normal level since training, if any


class FaultClassifier:
    """Buffers rows, and classifies only those requested. The results do not depend on the block size."""

    def __init__(self, library: FaultLibrary, state: FaultClassifierState | None = None) -> None:
        self.library = library
        tag_count = int(library.baseline.input_transform.tag_indices.max()) + 1
        self.state = state or FaultClassifierState(np.full((SIGNATURE_WINDOW_ROWS + 1, tag_count), np.nan))

    def classify_rows(
        self, rows: Rows, row_indices: Sequence[int] = (), is_normal: Bools | None = None
    ) -> list[FaultMatch | None]:
        """Buffer `rows`, and return a match for each of `row_indices`. Time may jump between calls.

        `is_normal` marks the rows that the detector scored as normal, from which `state.offset` is estimated.
        """
        state, buffer, row_count = self.state, self.state.ring_buffer, len(rows.time)
        if not row_count:
            return []
        start = int(rows.time[0]) // self.library.period
        if state.next_step is not None and start != state.next_step:
            skipped_count = start - state.next_step if start > state.next_step else len(buffer)
            buffer[np.arange(start - min(skipped_count, len(buffer)), start) % len(buffer)] = np.nan
        offsets = {-1: state.offset}  # by the row after which each applies
        for row in [] if is_normal is None else np.flatnonzero(is_normal).tolist():
            state.normal_rows.append(rows.values[row].copy())
            if len(state.normal_rows) == SIGNATURE_WINDOW_ROWS:
                state.offset = self.library.baseline.estimate_offset(
                    np.array(state.normal_rows), state.offset
                )
                offsets[row], state.normal_rows = state.offset, []
        matches = []
        for row in row_indices:
            buffered_rows = buffer[np.arange(start + row - SIGNATURE_WINDOW_ROWS, start) % len(buffer)]
            window = np.vstack([buffered_rows, rows.values[max(row - SIGNATURE_WINDOW_ROWS, 0) : row + 1]])
            offset = offsets[max(update_row for update_row in offsets if update_row < row)]
            matches.append(self.library.classify_window(window if offset is None else window - offset))
        state.next_step = start + row_count
        for step, values in enumerate(rows.values[-len(buffer) :], max(start, state.next_step - len(buffer))):
            buffer[step % len(buffer)] = values
        return matches


def apply_soft_threshold(signatures: Floats, mean: Floats, scale: Floats) -> Floats:
    """Standardize and soft-threshold, so that noise in hundreds of tags cannot mask a change in a few."""
    standardized = (signatures - mean) * scale
    return np.asarray(standardized - np.clip(standardized, -SOFT_THRESHOLD, SOFT_THRESHOLD))
