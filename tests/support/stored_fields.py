"""Lists every stored field and table. Run it to record them for a format that is not yet released."""

import json
import pkgutil
import re
import sqlite3
import sys
from contextlib import closing
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import TypeAliasType, get_args, get_type_hints

import softsense
from softsense.daemon.store.migrations import migrate_store
from softsense.utils.serialization import FORMAT, Codec, Tagged

LAST_RELEASED_FORMAT = 1
RECORD_PATH = Path(__file__).parents[1] / "data" / f"format{FORMAT}.json"


def find_codecs():
    names = [module.name for module in pkgutil.walk_packages(softsense.__path__, "softsense.")]
    modules = [import_module(name) for name in names if name != "softsense.__main__"]
    return [value for module in modules for value in vars(module).values() if isinstance(value, Codec)]


def describe_type(annotation, classes):
    """Return the annotation as text, and add the dataclasses that it reaches to `classes`."""
    if getattr(annotation, "__name__", "") in ("NDArray", "ndarray"):
        return "array"
    if isinstance(annotation, TypeAliasType):
        return describe_type(annotation.__value__, classes)
    if isinstance(annotation, type) and Tagged in annotation.__bases__:
        return " | ".join(sorted(describe_type(member, classes) for member in annotation.__subclasses__()))
    if is_dataclass(annotation):
        if annotation not in classes:
            classes[annotation], hints = [], get_type_hints(annotation)
            for field in fields(annotation):
                default = "" if field.default is MISSING else f" = {field.default!r}"
                classes[annotation].append(
                    f"{field.name}: {describe_type(hints[field.name], classes)}{default}"
                )
        return annotation.__name__
    if isinstance(annotation, type) and hasattr(annotation, "__members__"):
        return f"Enum{[member.value for member in annotation]}"
    name = getattr(annotation, "__name__", repr(annotation))
    arguments = [describe_type(argument, classes) for argument in get_args(annotation)]
    return f"{name}[{', '.join(arguments)}]" if arguments else name


def describe_storage():
    classes = {}
    for codec in find_codecs():
        describe_type(codec.value_type, classes)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        migrate_store(connection, Path("unused"))
        statements = connection.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
    return {
        "classes": sorted(f"{kind.__name__}({'; '.join(members)})" for kind, members in classes.items()),
        "schema": sorted(" ".join(re.sub("--.*", "", sql).split()) for (sql,) in statements),
    }


if __name__ == "__main__":
    if FORMAT <= LAST_RELEASED_FORMAT:
        sys.exit(f"Format {FORMAT} is released. Increment serialization.FORMAT, and write a migration.")
    RECORD_PATH.write_text(json.dumps(describe_storage(), indent=1) + "\n")
