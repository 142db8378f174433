"""Configure the daemon's log: one line per entry on stderr, in UTC, with secrets redacted."""

import json
import logging
import traceback

from softsense.config.plant import LogSettings
from softsense.utils.redaction import redact_secrets
from softsense.utils.timestamps import format_iso


class _LineFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_iso(int(record.created) * 10**9),
            "level": record.levelname.lower(),
            # A tag name or a comment must not be able to forge an entry or inject terminal escapes.
            "message": "".join(
                char if char.isprintable() else " " for char in redact_secrets(record.getMessage())
            ),
        }
        if record.exc_info and record.exc_info[1]:
            entry["traceback"] = redact_secrets(
                "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
            )
        return json.dumps(entry) if self._as_json else " ".join(entry.values())


def configure_logging(settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter(settings.format == "json"))
    # Library loggers are silenced: the daemon reports their errors itself, and they would log whole requests.
    logging.basicConfig(handlers=[handler], level=logging.CRITICAL, force=True)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    logging.getLogger("softsense").setLevel(settings.level.upper())
