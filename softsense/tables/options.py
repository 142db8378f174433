"""The tag schema of a trained model, and the matching of column names to it."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Protocol

from softsense.errors import InputError
from softsense.utils.formatting import format_quoted


class TagSchema(Protocol):
    """The tags, digital states and time grid that a trained model expects. `Grid` implements it."""

    @property
    def tags(self) -> Sequence[str]: ...
    @property
    def levels(self) -> Mapping[str, Sequence[str]]: ...
    @property
    def period(self) -> int: ...
    @property
    def origin(self) -> int: ...


def normalize_name(name: object) -> str:
    """Return `name` for comparison: in Unicode NFKC form, case-folded, and with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def match_names(requested_names: Iterable[str], present_names: Iterable[str]) -> dict[str, str]:
    """Map each present name to the requested name that it matches, and omit those that match none.

    An exact match takes precedence, because two requested names may normalize to the same text.
    """
    requested_names, present_names = list(requested_names), list(present_names)
    exact_names = set(requested_names) & set(present_names)
    by_normalized_name = {normalize_name(name): name for name in requested_names if name not in exact_names}
    matches = {
        name: name if name in exact_names else by_normalized_name.get(normalize_name(name))
        for name in present_names
    }
    return {name: requested_name for name, requested_name in matches.items() if requested_name is not None}


def require_tags(tags: Iterable[str], present_names: Iterable[str]) -> None:
    """Raise `InputError` unless each of a model's `tags` matches one of `present_names`."""
    present_names = list(present_names)
    matches = match_names(tags, present_names)
    matched_tags = set(matches.values())
    missing_tags = [tag for tag in tags if tag not in matched_tags]
    if missing_tags:
        unmatched_names = [str(name) for name in present_names if name not in matches]
        suggestions = get_close_matches(missing_tags[0], unmatched_names, n=1)
        hint = f" (it has {suggestions[0]!r})" if suggestions else ""
        raise InputError(
            f"it lacks the model's tag{'s' * (len(missing_tags) > 1)} {format_quoted(missing_tags)}{hint}. "
            "Export it with every tag, or train again with --exclude."
        )
