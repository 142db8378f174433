"""Alarm on-delay, off-delay and deadband, and their fit to a false-alarm budget."""

from dataclasses import dataclass, replace

import numpy as np

from softsense.monitor.detection.exceedance import estimate_exceedance_level
from softsense.utils.arrays import Floats
from softsense.utils.durations import HOUR

MIN_BUDGET_INTERVALS = 3  # of history, to confirm a budget
MIN_ON_DELAY_ROWS = 3
MIN_OFF_DELAY_ROWS = 20
MAX_DELAY_MULTIPLIER = 12
ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class AlarmDelays:
    on_delay_rows: float  # at an anomaly score just above 1
    min_on_delay_rows: int  # at any anomaly score
    off_delay_rows: int  # below the deadband, with no abnormal row between them
    deadband: float  # an anomaly score below 1

    def update_on_delay(self, counter: float, anomaly_score: float) -> float:
        """Return the on-delay counter after one row. The alarm activates at `on_delay_rows`.

        An `anomaly_score` above 1 is added to `counter`, capped so that activation takes at least
        `min_on_delay_rows` rows. Any other score subtracts 1.
        """
        if anomaly_score > 1:
            max_increment = self.on_delay_rows / self.min_on_delay_rows + ROUNDING_TOLERANCE
            return counter + min(anomaly_score, max_increment)
        return max(counter - 1, 0.0)

    def update_off_delay(self, counter: int, anomaly_score: float) -> int:
        """Return the off-delay counter after one row. The alarm clears at `off_delay_rows`."""
        return 0 if anomaly_score > 1 else counter + (anomaly_score < self.deadband)


@dataclass(frozen=True)
class FalseAlarmEstimate:
    """False alarms counted on held-out rows. The field names are keys of `train --json`."""

    interval: int  # the budget: the mean time between false alarms, in nanoseconds
    history: int  # the duration of the held-out rows, in nanoseconds
    abnormal: float  # the fraction of them that is abnormal
    excursions: int  # the number of times that the on-delay started
    alarms: int  # the number of times that it completed

    @property
    def is_supported(self) -> bool:
        """Whether the history is long enough to confirm the budget at 95% confidence (the rule of three)."""
        return self.history >= MIN_BUDGET_INTERVALS * self.interval

    @property
    def is_within_budget(self) -> bool:
        return self.alarms <= max(self.history / self.interval, 1)


def fit_delays(anomaly_scores: Floats, period: int, budget: int) -> tuple[AlarmDelays, FalseAlarmEstimate]:
    """Return the shortest delays under which the held-out `anomaly_scores` raise half the budgeted alarms.

    `period` is the sampling period, and `budget` the mean time between false alarms, both in nanoseconds.
    """
    duration = len(anomaly_scores) * period
    allowed_alarm_count = duration / budget / 2
    max_rows = max(60.0, 2 * HOUR / period)
    peaks = _compute_counter_peaks(anomaly_scores, AlarmDelays(max_rows, MIN_ON_DELAY_ROWS, 0, 0))
    # A short history may show no long excursion, although the EWMA charts are known to produce them.
    prior_weight = min(MIN_BUDGET_INTERVALS / (2 * allowed_alarm_count), 1) ** 2
    min_rows = max(MIN_ON_DELAY_ROWS, 6 * np.log(max(budget / period / 300, 1)) * prior_weight)
    short_peaks = peaks[peaks < max_rows]  # the others were real events, which no delay would suppress
    on_delay_rows = 0.0
    if len(short_peaks) > allowed_alarm_count:
        on_delay_rows = estimate_exceedance_level(np.r_[0, 0, short_peaks], allowed_alarm_count)
    on_delay_rows = float(np.ceil(np.clip(on_delay_rows, min_rows, max_rows)))
    deadband = float(np.clip(np.quantile(anomaly_scores, 0.95), 0.8, 0.95))
    delays = AlarmDelays(
        on_delay_rows, MIN_ON_DELAY_ROWS, int(max(on_delay_rows, MIN_OFF_DELAY_ROWS)), deadband
    )
    fitted_peaks = _compute_counter_peaks(anomaly_scores, delays)
    abnormal_fraction = float(np.mean(anomaly_scores > 1))

    def estimate_false_alarms(multiplier: int) -> FalseAlarmEstimate:
        alarm_count = int((fitted_peaks >= multiplier * on_delay_rows).sum())
        return FalseAlarmEstimate(budget, duration, abnormal_fraction, len(peaks), alarm_count)

    # A short, large, routine event such as a backwash is suppressed only if the minimum on-delay grows too.
    multipliers = (k for k in range(1, MAX_DELAY_MULTIPLIER + 1) if k * MIN_ON_DELAY_ROWS <= max_rows / 2)
    multiplier = next((k for k in multipliers if estimate_false_alarms(k).is_within_budget), 1)
    delays = replace(
        delays, on_delay_rows=multiplier * on_delay_rows, min_on_delay_rows=multiplier * MIN_ON_DELAY_ROWS
    )
    return delays, estimate_false_alarms(multiplier)


def _compute_counter_peaks(anomaly_scores: Floats, delays: AlarmDelays) -> Floats:
    """Return the maximum of the on-delay counter in each excursion from 0."""
    peaks, counter = [], 0.0
    for anomaly_score in anomaly_scores.tolist():
        if anomaly_score > 1 and not counter:
            peaks.append(0.0)
        if anomaly_score > 1 or counter:
            counter = delays.update_on_delay(counter, anomaly_score)
            peaks[-1] = max(peaks[-1], counter)
    return np.array(peaks)
