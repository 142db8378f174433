"""Reads and validates the daemon's configuration file, plant.toml."""

import tomllib
from pathlib import Path
from unicodedata import normalize

from charset_normalizer import from_bytes
from pydantic import ValidationError

from softsense.config.plant import PlantConfig
from softsense.config.templates import expand_templates
from softsense.config.validation_errors import format_validation_error
from softsense.errors import InputError

__all__ = ["PlantConfig", "read_config"]

MAX_CONFIG_BYTES = 16 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the encodings that Windows Notepad can save


def read_config(path: Path) -> PlantConfig:
    """Return the validated configuration, with templates expanded and paths resolved.

    Raises InputError with one line that names the invalid key.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a plant.toml.") from None
    text = (
        from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
        if len(content) <= MAX_CONFIG_BYTES
        else None
    )
    if text is None:
        raise InputError(f"{path} is not a text file of at most 16 MB. Give the path of a plant.toml.")
    try:
        document = tomllib.loads(normalize("NFC", str(text)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Use straight quotes, and single ones for a path with \\."
        ) from None
    try:
        expanded, origins = expand_templates(document)
        return PlantConfig.model_validate(expanded, context={"directory": path.absolute().parent})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError as validation_error:
        # A misspelled key also causes a "missing" error. Report the misspelling.
        details = min(validation_error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        asset = ""
        match details["loc"]:
            case "monitors", int(monitor_index), *subkeys:
                entry_index, asset = origins[monitor_index]
                details["loc"] = "monitors", entry_index, *subkeys
        raise InputError(
            f"{path}: {asset and f'For {asset}, '}{format_validation_error(details, document)}"
        ) from None
