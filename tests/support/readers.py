"""Opens a source from a settings dict, and extracts a tag from a poll result."""

from contextlib import closing

import pandas as pd
from pydantic import TypeAdapter
from support.harnesses import create_unique_name

from softsense.config.connections import SourceSettings
from softsense.connectors.base import SourceRequest
from softsense.connectors.registry import connect_source
from softsense.utils.durations import MINUTE


def open_source(settings, tags=(), targets=(), period=MINUTE, **request_fields):
    request = SourceRequest(create_unique_name(), list(tags), list(targets), period, **request_fields)
    return closing(connect_source(TypeAdapter(SourceSettings).validate_python(settings), request))


def get_tag_series(poll_result, tag):
    return pd.concat([frame[tag] for frame in poll_result.readings.frames if tag in frame]).sort_index()
