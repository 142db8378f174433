"""The exception types that cross packages."""

from collections.abc import Collection


class InputError(ValueError):
    """An error in the user's data, files or settings. The message is one line: the cause, then the remedy."""


class StoreLockedError(InputError):
    """Another process holds the store's write lock."""


class NewerFormatError(ValueError):
    """A stored value has the format of a later release."""


class RetryableError(Exception):
    """A server is unreachable or overloaded. Retry after a backoff, or after `retry_after` seconds if set."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimitedError(RetryableError):
    """An output is limiting its own rate. This is not reported as a fault."""


class WorkerLostError(RetryableError):
    """A Dask worker died, froze or was paused, or the scheduler was lost."""


class PermanentError(Exception):
    """A receiver rejected the records, and a retry cannot succeed."""


class PartialDeliveryError(PermanentError):
    """Some records of `monitors` were rejected. The others were delivered, and must not be sent again."""

    def __init__(self, message: str, monitors: Collection[str]) -> None:
        super().__init__(message)
        self.monitors = monitors


class NothingToSendError(Exception):
    """The output filtered out every record, so the call is no evidence that the receiver works."""


class MonitorStoppedError(Exception):
    """The monitor has failed, or was restarted since the caller connected to it."""


class ShutdownError(Exception):
    """The daemon is shutting down, and the job was not run."""
