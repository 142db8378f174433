"""Versioned serialization of dataclasses and arrays, as MessagePack: data alone, never code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, cast
from zlib import crc32

import msgspec
import numpy as np

from softsense.errors import NewerFormatError

# The format of every stored value, and the layout of the store. Increment it for the first change to a stored
# field after a release.
FORMAT = 2

type Migration = Callable[[dict[str, Any]], None]
# By a field's old name: its new name, the renames within its value, or both. "*" is every key of a dict.
type Renames = Mapping[str, str | Renames | tuple[str, Renames]]


class Tagged:
    """The base of a family of stored dataclasses, which one annotation can stand for.

    Each member has a field `type`, whose default names it.
    """

    type: str


class _Envelope(msgspec.Struct):
    """Format 1 had no envelope, so its values decode as these defaults."""

    format: int = 1
    checksum: int = 0
    payload: bytes = b""


@dataclass(frozen=True)
class Codec[T]:
    """Reads and writes one stored dataclass, in every format that has been released.

    `migrations[n]` changes a plain dict of format n, in place, into one of format n + 1. A new field with a
    default needs none.
    """

    value_type: type[T]
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def encode(self, value: T) -> bytes:
        payload = pack_value(value)
        return msgspec.msgpack.encode(_Envelope(FORMAT, crc32(payload), payload))

    def decode(self, data: bytes) -> T:
        """Raise ValueError if `data` is damaged, and NewerFormatError if its format is above FORMAT."""
        envelope = msgspec.msgpack.decode(data, type=_Envelope)
        if envelope.format > 1 and crc32(envelope.payload) != envelope.checksum:
            raise ValueError("the checksum does not match")
        return self.decode_payload(envelope.payload if envelope.format > 1 else data, envelope.format)

    def decode_payload(self, payload: bytes, format_number: int) -> T:
        if format_number > FORMAT:
            raise NewerFormatError(f"format {format_number}, and this softsense reads up to {FORMAT}")
        if format_number == FORMAT:
            return unpack_value(self.value_type, payload)
        document = msgspec.msgpack.decode(payload)
        try:
            for number in range(format_number, FORMAT):
                if migrate := self.migrations.get(number):
                    migrate(document)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a value of format {format_number}: {error!r}") from error
        value = unpack_value(self.value_type, msgspec.msgpack.encode(document))
        _check_fields(document, value)
        return value


def rename_fields(renames: Renames, value: Any) -> None:
    """Rename the keys of a plain dict, or of each dict in a list, in place. None is left as it is."""
    for record in value if isinstance(value, list) else [value] if value else []:
        if "*" in renames:
            rename_fields(cast(Renames, renames["*"]), list(record.values()))
            continue
        renamed = {}  # apart, since a new name can be another field's old one
        for name, change in renames.items():
            if isinstance(change, Mapping):
                change = name, change
            new_name, inner = (change, None) if isinstance(change, str) else change
            renamed[new_name] = record.pop(name)
            if inner:
                rename_fields(inner, renamed[new_name])
        record.update(renamed)


def _check_fields(document: Any, value: Any) -> None:
    """Refuse keys that decoding dropped, so that a renamed field cannot silently take its default."""
    if is_dataclass(value):
        if unknown := document.keys() - {member.name for member in fields(value)}:
            raise ValueError(f"no migration handles the fields {sorted(unknown)} of {type(value).__name__}")
        for name, member in document.items():
            _check_fields(member, getattr(value, name))
    elif isinstance(value, dict):
        _check_fields(list(document.values()), list(value.values()))
    elif isinstance(value, list | tuple):
        for plain_item, item in zip(document, value, strict=True):
            _check_fields(plain_item, item)


def pack_value(value: object) -> bytes:
    """Encode without a format number. What is stored goes through a Codec."""
    return msgspec.msgpack.encode(value, enc_hook=_encode_array)


def unpack_value[T](value_type: type[T], payload: bytes) -> T:
    """Raise ValueError unless `payload` matches the annotations of `value_type`."""
    return msgspec.msgpack.decode(payload, type=value_type, dec_hook=_decode_custom)


def _encode_array(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # The memory order is kept because it decides how BLAS rounds, and a restart must change nothing.
        order = "F" if np.isfortran(value) else "C"
        return value.dtype.str, value.shape, order, value.tobytes("A")
    raise TypeError(f"cannot pack a {type(value).__name__}")


def _decode_custom(value_type: type, plain: Any) -> object:
    if isinstance(value_type, type) and issubclass(value_type, Tagged):
        members = {member.type: member for member in value_type.__subclasses__()}
        if plain["type"] not in members:
            raise ValueError(f"{plain['type']!r} is not a type of {value_type.__name__}")
        return msgspec.convert(plain, members[plain["type"]], dec_hook=_decode_custom, builtin_types=(bytes,))
    dtype, shape, order, data = plain
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy("K")
