"""Expands each `[[monitors]]` entry that has `assets` into one monitor for each asset."""

import re
from typing import Any

from softsense.errors import InputError

MAX_MONITOR_COUNT = 20_000
_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|\{([^\W\d]\w*)\}")


def expand_templates(document: dict[str, Any]) -> tuple[dict[str, Any], list[tuple[int, str]]]:
    """Return the expanded document, and each monitor's entry index and asset description.

    The description is "" for a monitor that does not come from a template.
    """
    if not isinstance(entries := document.get("monitors"), list):
        return document, []
    monitors, origins = [], list[tuple[int, str]]()
    for entry_index, entry in enumerate(entries):
        if not isinstance(entry, dict) or "assets" not in entry:
            monitors.append(entry)
            origins.append((entry_index, ""))
            continue
        key, template = f"monitors[{entry_index + 1}]", {"name": "{asset}"} | entry
        assets = template.pop("assets")
        if not isinstance(assets, list) or not assets:
            raise InputError(f'{key}.assets must be a list, such as ["P-101", "P-102"].')
        if len(monitors) + len(assets) > MAX_MONITOR_COUNT:
            raise InputError(f"{key} makes over {MAX_MONITOR_COUNT:,} monitors. Split them among daemons.")
        for asset in assets:
            values = asset if isinstance(asset, dict) else {"asset": asset}
            if "asset" not in values or not all(
                isinstance(value, str | int | float) for value in values.values()
            ):
                raise InputError(
                    f'{key}.assets must hold names, or tables such as {{ asset = "P-101", line = 2 }}.'
                )
            try:
                # {tag} is kept for the OPC UA source, which substitutes it in `node`.
                monitors.append(_fill_placeholders(template, {"tag": "{tag}"} | values))
            except KeyError as error:
                raise InputError(
                    f"{key} uses {{{error.args[0]}}}, which the asset {values['asset']!r} does not give. "
                    "Add it there, correct it, or double the braces."
                ) from None
            origins.append((entry_index, f"the asset {values['asset']!r}"))
    return document | {"monitors": monitors}, origins


def _fill_placeholders(value: object, values: dict[str, object]) -> object:
    """Replace {name} by `values[name]`, and {{name}} by {name}, in every nested string."""
    match value:
        case str():
            return _PLACEHOLDER.sub(
                lambda placeholder: (
                    f"{{{placeholder[1]}}}" if placeholder[1] else str(values[placeholder[2]])
                ),
                value,
            )
        case list():
            return [_fill_placeholders(item, values) for item in value]
        case dict():
            return {
                _fill_placeholders(key, values): _fill_placeholders(item, values)
                for key, item in value.items()
            }
    return value
