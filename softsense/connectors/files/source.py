"""The daemon's `file` source, which follows a file of readings or of lab results."""

import re
from dataclasses import replace

from softsense.config.connections import FileSource
from softsense.connectors.base import PollResult, Source, SourceRequest
from softsense.connectors.files.follow import poll_readings_file
from softsense.connectors.files.follow_labs import poll_labs_file
from softsense.errors import InputError
from softsense.tables.options import match_names
from softsense.utils.timestamps import MIN_TIMESTAMP


class FileReader(Source):
    """Reads the file as readings if `request` has tags, and otherwise as lab results."""

    def __init__(self, settings: FileSource, request: SourceRequest) -> None:
        self._path, self._request = settings.path, request
        # `connect_source` has merged the model's time zone and missing values into `settings`.
        defaults = replace(request.read_options, missing=())
        self._options = settings.read_options.apply_defaults(defaults)

    def poll(self, cursor: bytes, after: int) -> PollResult:
        if not self._path.is_file():
            raise InputError(f"The file {self._path} does not exist. Create it, or correct `path`.")
        try:
            return self._poll_file(cursor)
        except InputError as error:
            if not re.search(" --(timezone|dayfirst|monthfirst|decimal)", str(error)):
                raise
            hint = "In plant.toml these are keys of the source, such as dayfirst = true."
            raise InputError(f"{error} {hint}") from None

    def assumes_utc(self) -> bool | None:
        if self._request.tags:
            return poll_readings_file(self._path, self._options, self._request, b"").is_utc_assumed
        return poll_labs_file(self._path, self._options, self._request.targets, b"").is_utc_assumed

    def check_connection(self) -> list[str]:
        poll_result = self.poll(b"", MIN_TIMESTAMP)
        present_names = [name for frame in poll_result.readings.frames for name in frame.columns.tolist()]
        present_names += [lab.target for lab in poll_result.labs]
        if not present_names and not poll_result.notes:
            return []
        requested_names = self._request.tags or self._request.targets
        matched_names = match_names(requested_names, present_names).values()
        return [name for name in requested_names if name not in matched_names]

    def _poll_file(self, cursor: bytes) -> PollResult:
        if not self._request.tags:
            update = poll_labs_file(self._path, self._options, self._request.targets, cursor)
            return PollResult(
                labs=update.labs,
                cursor=update.cursor,
                notes=update.notes,
                unreadable_count=update.dropped_row_count,
            )
        chunk = poll_readings_file(self._path, self._options, self._request, cursor, self._request.targets)
        return PollResult(
            chunk.readings,
            cursor=chunk.cursor,
            has_more=chunk.has_more,
            notes=chunk.notes,
            unreadable_count=chunk.dropped_row_count,
            complete_until=chunk.complete_until if chunk.has_more else None,
        )
