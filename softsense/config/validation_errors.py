"""Formats a pydantic validation error as one line that names the key and the remedy."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, TypeAliasType, get_args

from pydantic_core import ErrorDetails

from softsense.config.plant import PlantConfig
from softsense.config.types import ConfigTable


def format_validation_error(details: ErrorDetails, document: dict[str, Any]) -> str:
    key, allowed_keys = _resolve_location(details["loc"], document)
    match details["type"]:
        case "extra_forbidden" if details["loc"][-1] in ("store", "retention", "scheduler"):
            return f"{key} is in the wrong place. Move it to the top of the file, above every [table]."
        case "extra_forbidden":
            if suggestions := get_close_matches(str(details["loc"][-1]), allowed_keys, 1):
                return f"{key} is not a known key. Did you mean {suggestions[0]}?"
            return f"{key} is not a known key. Use one of: {', '.join(sorted(allowed_keys))}."
        case "missing":
            return f"{key} is missing. Add it."
        case "union_tag_not_found":
            return f'{key} has no type. Add one, as in type = "influxdb".'
        case "union_tag_invalid":
            return f"{key}.type is not known. Use one of: {details['ctx']['expected_tags']}."
        case "list_type" if isinstance(details["input"], dict):
            return f"{key} must be a list. Start each entry with double brackets: [[{key}]]."
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{key} must be a table. Write it as {{ key = value, ... }}."
        case "string_type":
            return f"{key} must be text. Put it in quotes."
        case "tuple_type":
            return f"{key} must be [low, high]. Write -inf or inf for an open side."
        case "value_error":
            return f"{key} {details['ctx']['error']}.".strip()
    return f"{key}: {details['msg'].replace('Input should', 'the value must')}."


def _resolve_location(location: tuple[int | str, ...], document: object) -> tuple[str, list[str]]:
    """Return the key at `location` as the user wrote it, and the keys that its table allows."""
    key, node, allowed_keys = "", document, list[str]()
    table_classes: list[type[ConfigTable]] = [PlantConfig]
    for component in location:
        if isinstance(component, int):
            key += f"[{component + 1}]"
            node = node[component] if isinstance(node, list) and component < len(node) else None
        elif isinstance(node, dict) and node.get("type") == component and len(table_classes) > 1:
            table_classes = [
                table_class
                for table_class in table_classes
                if component in get_args(table_class.model_fields["type"].annotation)
            ]
        elif isinstance(node, dict) and (component in node or component not in ("text", "secret")):
            key, node = f"{key}.{component}".lstrip("."), node.get(component)
            fields = table_classes[0].model_fields if table_classes else {}
            allowed_keys = list(fields)
            table_classes = (
                list(_iter_table_classes(fields[component].annotation)) if component in fields else []
            )
    return key, allowed_keys


def _iter_table_classes(annotation: object) -> Iterator[type[ConfigTable]]:
    if isinstance(annotation, TypeAliasType):
        yield from _iter_table_classes(annotation.__value__)
    elif isinstance(annotation, type) and issubclass(annotation, ConfigTable):
        yield annotation
    for part in get_args(annotation):
        yield from _iter_table_classes(part)
