"""The timing of one target's lab results relative to the grid."""

from dataclasses import dataclass

from softsense.records import LabResult


@dataclass(frozen=True)
class LabSchedule:
    """The grid's spacing and the lab's typical timing, all in nanoseconds.

    Models measure time in lab intervals, that is, in multiples of `interval`.
    """

    period: int  # of the grid
    origin: int  # the timestamp of step 0
    interval: int  # the median time between samples
    delay: int  # the median time from sample to result
    overdue_timeout: int  # the running time without a result after which one is overdue

    @property
    def intervals_per_step(self) -> float:
        return self.period / self.interval

    @property
    def concurrent_samples(self) -> float:
        """The number of samples in the lab at once. Their errors are correlated, so they count as one."""
        return max(self.delay / self.interval, 1.0)

    @property
    def typical_result_age(self) -> float:
        """The time from one sample until the next sample's result is available, in lab intervals."""
        return 1 + self.delay / self.interval

    def to_step(self, timestamp: int) -> int:
        """Return the last grid step at or before `timestamp`."""
        return (timestamp - self.origin) // self.period

    def get_effective_time(self, lab: LabResult) -> int:
        """Return the first grid time at which `lab` is available and that follows its sample's row."""
        available_time = lab.time + self.delay if lab.available is None else lab.available
        available_step = -((self.origin - available_time) // self.period)
        return self.origin + self.period * max(available_step, self.to_step(lab.time) + 1)
