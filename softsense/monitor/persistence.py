"""Reads and writes model files, and restores snapshots."""

from hashlib import sha256
from os import PathLike
from pathlib import Path

from softsense.errors import InputError, NewerFormatError
from softsense.monitor.migrations import MODEL_MIGRATIONS
from softsense.monitor.model import VERSION_DIGIT_COUNT, Model
from softsense.monitor.state import SNAPSHOT_CODEC, MonitorState
from softsense.utils.atomic_write import write_atomically
from softsense.utils.serialization import FORMAT, Codec, pack_value

_MAGIC = b"softsense model "
_CHECKSUM_BYTE_COUNT = 32  # SHA-256
MODEL_CODEC = Codec(Model, MODEL_MIGRATIONS)


def to_bytes(model: Model) -> bytes:
    """Return a model file: a header line with the format, a checksum, the version and the payload."""
    # The version is stored, because a migration changes the encoding that it was computed from.
    body = model.version.encode() + pack_value(model)
    return b"%s%d\n%s%s" % (_MAGIC, FORMAT, sha256(body).digest(), body)


def from_bytes(content: bytes, name: str = "The model") -> Model:
    """Decode a model file of any released format. `name` identifies it in error messages."""
    header, _, remainder = content.partition(b"\n")
    if not header.startswith(_MAGIC):
        raise InputError(f"{name} is not a softsense model. Give the file that `softsense train -o` wrote.")
    checksum, body = remainder[:_CHECKSUM_BYTE_COUNT], remainder[_CHECKSUM_BYTE_COUNT:]
    try:
        format_number = int(header.removeprefix(_MAGIC)[:9])
        if format_number < 1 or (format_number <= FORMAT and sha256(body).digest() != checksum):
            raise ValueError("the checksum does not match")
        if format_number == 1:  # its version is the start of its checksum
            body = checksum.hex()[:VERSION_DIGIT_COUNT].encode() + body
        model = MODEL_CODEC.decode_payload(body[VERSION_DIGIT_COUNT:], format_number)
    except NewerFormatError as error:
        raise InputError(f"{name} has {error}. Upgrade it.") from None
    except ValueError as error:
        raise InputError(
            f"{name} is damaged or incomplete. Restore it from a backup, or train again."
        ) from error
    vars(model)["version"] = body[:VERSION_DIGIT_COUNT].decode()  # presets the cached property
    return model


def save(model: Model, path: str | PathLike[str]) -> None:
    """Write a model file atomically.

    Parameters
    ----------
    model : Model
        The trained model.
    path : str or path-like
        The file to create or replace.
    """
    with write_atomically(Path(path)) as file:
        file.write(to_bytes(model))


def load(path: str | PathLike[str]) -> Model:
    """Read a model file.

    Parameters
    ----------
    path : str or path-like
        A file that `softsense train` or `save` wrote, in this release or an earlier one.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the file is unreadable, damaged, or of a newer format.
    """
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the model {path}: {error.strerror}. Check the path, or run `softsense train`."
        ) from error
    return from_bytes(content, str(path))


def restore_state(snapshot: bytes, model: Model) -> MonitorState:
    """Decode `snapshot`. Raise InputError if it is damaged, of a newer format, or of another model."""
    try:
        state = SNAPSHOT_CODEC.decode(snapshot)
    except NewerFormatError as error:
        raise InputError(f"The snapshot has {error}. Upgrade softsense.") from None
    except ValueError as error:
        raise InputError("The snapshot is damaged. Restore it from a backup, or start without it.") from error
    if state.model_version != model.version:
        raise InputError(
            f"The snapshot is of another model, {state.model_version}, and this is {model.version}. "
            "Give its own model, or start without it."
        )
    return state
