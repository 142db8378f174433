"""The content and outcome of a lab result, and the detection of duplicates, for both kinds of model."""

from dataclasses import dataclass, field
from typing import Literal

MAX_KNOWN_RESULTS = 2000  # at least this many samples are kept, so that their duplicates are detected
# Distinct consecutive values that confirm an extreme result. A sentinel such as 9999 only repeats itself.
MIN_DISTINCT_CONFIRMATIONS = 3
# -1: the true value is below the reported detection limit; 1: above it; 0: it was measured.
CENSORING_BY_QUALIFIER = {"<": -1, "": 0, ">": 1}

type LabResultOutcome = Literal["taken", "held", "corrected", "withdrawn", "ignored"]
type Agreement = Literal["close", "distant", "gross"]  # between a result and the prediction for its sample
type ResultContent = tuple[float, int] | None  # the value and its censoring; None for a withdrawal


@dataclass(kw_only=True)
class KnownResults:
    """The latest content of each sample, so that a result that is sent again changes nothing."""

    contents: dict[int, tuple[float, int]] = field(default_factory=dict)  # by sample time
    eviction_time: int | None = None  # samples up to this time were evicted, and are no longer accepted

    def is_new_result(self, sample_time: int, content: ResultContent) -> bool:
        is_evicted = self.eviction_time is not None and sample_time <= self.eviction_time
        return not is_evicted and self.contents.get(sample_time) != content

    def record_content(self, sample_time: int, content: ResultContent) -> None:
        """Store or remove one sample's content, and evict the oldest samples in bulk."""
        if content is None:
            self.contents.pop(sample_time, None)
        else:
            self.contents[sample_time] = content
        if len(self.contents) > 1.1 * MAX_KNOWN_RESULTS:
            self.eviction_time = sorted(self.contents)[-MAX_KNOWN_RESULTS - 1]
            self.contents = {
                time: value for time, value in self.contents.items() if time > self.eviction_time
            }
