"""Stored values carry a format number, and their fields do not change without a new one."""

import json
from dataclasses import dataclass, field

import msgspec
import pytest
from support.stored_fields import RECORD_PATH, describe_storage

from softsense.errors import NewerFormatError
from softsense.utils.serialization import FORMAT, Codec, pack_value


@dataclass
class Inner:
    count: int = 0


@dataclass
class Outer:
    items: dict[str, list[Inner]] = field(default_factory=dict)


def test_the_stored_fields_are_those_recorded_for_this_format():
    remedy = "Write a migration for the change, then run `python tests/support/stored_fields.py`."
    assert describe_storage() == json.loads(RECORD_PATH.read_text()), remedy


def test_a_renamed_field_is_refused_until_a_migration_handles_it():
    released = pack_value({"items": {"a": [{"total": 3}]}})

    def rename_total(document):
        for item in document["items"]["a"]:
            item["count"] = item.pop("total")

    with pytest.raises(ValueError, match=r"no migration handles the fields \['total'\] of Inner"):
        Codec(Outer).decode(released)
    assert Codec(Outer, {1: rename_total}).decode(released) == Outer({"a": [Inner(3)]})


def test_no_flipped_bit_gives_another_value():
    codec, value = Codec(Outer), Outer({"a": [Inner(3)]})
    encoded = codec.encode(value)
    assert codec.decode(encoded) == value
    for bit in range(8 * len(encoded)):
        with pytest.raises(ValueError):
            codec.decode((int.from_bytes(encoded) ^ 1 << bit).to_bytes(len(encoded)))


def test_a_later_format_is_told_from_damage():
    envelope = msgspec.msgpack.decode(Codec(Outer).encode(Outer()))
    with pytest.raises(NewerFormatError, match=f"format {FORMAT + 1}"):
        Codec(Outer).decode(msgspec.msgpack.encode(envelope | {"format": FORMAT + 1}))
