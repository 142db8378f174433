"""Extracts the status, value and timestamp of an OPC UA DataValue."""

from math import nan

from asyncua import ua

from softsense.utils.timestamps import MAX_TIMESTAMP, to_timestamp

_CODE_MASK = 0xFFFF0000  # the lower bits of a status are flags
_ORIGIN_MASK, _INTERPOLATED = 0b11, 0b10
_BOUND_PLACEHOLDERS = ua.StatusCodes.BadBoundNotFound, ua.StatusCodes.BadBoundNotSupported


def get_status_code(status: ua.StatusCode | None) -> int:
    return int(status.value) & _CODE_MASK if status else 0


def is_recorded(data: ua.DataValue) -> bool:
    """Return False for a synthesized value: an interpolation, or a placeholder for a missing bound."""
    is_interpolated = data.StatusCode and data.StatusCode.value & _ORIGIN_MASK == _INTERPOLATED
    return not is_interpolated and get_status_code(data.StatusCode) not in _BOUND_PLACEHOLDERS


def get_value(data: ua.DataValue, use_uncertain: bool) -> object:
    """Return a float or a string, or `nan` for a value that cannot be used."""
    status, value = data.StatusCode or ua.StatusCode(), data.to_python()
    if not is_recorded(data) or not (status.is_good() or (use_uncertain and status.is_uncertain())):
        return nan
    return float(value) if isinstance(value, int | float) else value if isinstance(value, str) else nan


def get_timestamp(data: ua.DataValue, default: int = MAX_TIMESTAMP) -> int:
    """Return the source timestamp, else the server's, else `default`. An unset one reads as 1601 or 9999."""
    timestamps = (to_timestamp(time) for time in (data.SourceTimestamp, data.ServerTimestamp) if time)
    return next((timestamp for timestamp in timestamps if 0 < timestamp < MAX_TIMESTAMP), default)
