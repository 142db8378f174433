"""The store's encoding of a block of rows: columnar, with dictionary-encoded text, and compressed."""

from collections.abc import Sequence
from compression import zstd
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import NDArray

from softsense.errors import InputError
from softsense.utils.arrays import Bools, Ints

type Columns = dict[str, NDArray[Any]]

# In a block of tag residuals: the expected value minus the observed one, which counts as 0 if it is NaN.
EXPECTED_OFFSET_KEY = "gap"

_CHECKSUM_BYTES = 4
# An encoded column is its dtype, its data and its count of values per row (0 if it is one-dimensional).
# For text, the distinct strings replace the dtype, and the data are indices into them.
type _EncodedColumn = tuple[str | list[Any], bytearray, int]
_DECODER = msgspec.msgpack.Decoder(tuple[bytes, dict[str, _EncodedColumn]])


@dataclass(frozen=True)
class StoredBlock:
    """The results, inputs or tag residuals of consecutive rows. `model` is the version that scored them."""

    model: str
    time: Ints
    columns: Columns

    def __getitem__(self, rows: slice | Ints | Bools) -> StoredBlock:
        return StoredBlock(
            self.model, self.time[rows], {name: values[rows] for name, values in self.columns.items()}
        )

    def select_range(self, first: int, last: int) -> StoredBlock:
        if first <= self.time[0] and self.time[-1] <= last:
            return self
        return self[self.time.searchsorted(first) : self.time.searchsorted(last, "right")]

    def get_last_values(self) -> dict[str, Any]:
        """Return the last row's value in each column, as a Python scalar."""
        return {name: values[-1:].item() for name, values in self.columns.items()}


def join_blocks(blocks: Sequence[StoredBlock]) -> StoredBlock:
    """Concatenate blocks of one model."""
    if len(blocks) == 1:
        return blocks[0]
    columns = {name: np.concatenate([block.columns[name] for block in blocks]) for name in blocks[0].columns}
    return StoredBlock(blocks[0].model, np.concatenate([block.time for block in blocks]), columns)


def encode_block(block: StoredBlock) -> bytes:
    time_deltas = block.time.astype("<i8")
    time_deltas[1:] -= block.time[:-1]  # equal deltas compress to almost nothing
    columns = {name: _encode_column(values) for name, values in block.columns.items()}
    return compress_blob(msgspec.msgpack.encode((time_deltas.tobytes(), columns)))


def decode_block(model: str, blob: bytes) -> StoredBlock:
    time_deltas, columns = _DECODER.decode(decompress_blob(blob))
    time = np.add.accumulate(np.frombuffer(time_deltas, "<i8"))
    return StoredBlock(model, time, {name: _decode_column(*column) for name, column in columns.items()})


def _encode_column(values: NDArray[Any]) -> tuple[str | list[Any], bytes, int]:
    if values.dtype.kind in "OUT":
        texts = values.tolist()
        codes = {text: code for code, text in enumerate(dict.fromkeys(texts))}
        return list(codes), np.fromiter(map(codes.get, texts), "<u4", len(texts)).tobytes(), 0
    # Column-major order compresses better, since one tag's values resemble each other.
    return values.dtype.str, values.tobytes("F"), values.shape[1] if values.ndim == 2 else 0


def _decode_column(dtype: str | list[Any], data: bytearray, values_per_row: int) -> NDArray[Any]:
    if isinstance(dtype, list):
        return np.array(dtype, object).take(np.frombuffer(data, "<u4"))
    values = np.frombuffer(data, dtype)
    return values.reshape(values_per_row, -1).T if values_per_row else values


def compress_blob(data: bytes) -> bytes:
    """Return the CRC-32 of a Zstandard frame of `data`, followed by that frame."""
    return prepend_checksum(zstd.compress(data, level=1))


def prepend_checksum(frame: bytes) -> bytes:
    return crc32(frame).to_bytes(_CHECKSUM_BYTES) + frame


def decompress_blob(blob: bytes) -> bytes:
    frame = memoryview(blob)[_CHECKSUM_BYTES:]
    if crc32(frame) != int.from_bytes(blob[:_CHECKSUM_BYTES]):
        raise InputError("A block in the store is damaged: its checksum does not match. Restore a backup.")
    return zstd.decompress(frame)
