"""A table of unparsed cells, and operations on its Arrow columns."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from softsense.utils.arrays import Bools, Ints

# Text, or the numbers and timestamps of a typed source. An empty cell is null.
type Column = pa.ChunkedArray

# A float such as 1.234 gets a trailing 0 as text, so that its point is not read as a thousands separator.
AMBIGUOUS_FLOAT_PATTERN = r"^(-?\d{1,3}\.\d{3})$"


@dataclass(frozen=True)
class RawTable:
    """Data rows and their header. `group_labels`, `units` and `descriptions` are per column, or empty."""

    names: list[str]
    columns: list[Column]
    line_numbers: Ints  # of each row in the file, from 1
    header_line: int = 0
    group_labels: list[str] = field(default_factory=list)  # the header row above `names`
    units: list[str] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)

    def filter_rows(self, mask: Bools) -> RawTable:
        if mask.all():
            return self
        arrow_mask = pa.array(mask)
        columns = [column.filter(arrow_mask) for column in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[mask])


def is_text_column(column: Column) -> bool:
    return bool(pa.types.is_string(column.type))


def to_text(column: Column) -> Column:
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return pc.replace_substring_regex(text, AMBIGUOUS_FLOAT_PATTERN, r"\10")
    return text


def get_filled_mask(column: Column) -> Bools:
    return np.asarray(column.is_valid(), bool) if column.null_count else np.ones(len(column), bool)


def encode_column(column: Column) -> tuple[Ints, list[str]]:
    """Return each cell's dictionary code, and the stripped text of each code. The last, "", is for nulls."""
    encoded = pc.dictionary_encode(column).combine_chunks()
    texts = [strip_cell(text) for text in to_text(encoded.dictionary).to_pylist()]
    codes = encoded.indices.fill_null(len(texts)) if encoded.null_count else encoded.indices
    return codes.to_numpy(), [*texts, ""]


def sample_cells(column: Column, sample_size: int = 20) -> list[str]:
    """Return about `sample_size` evenly spaced non-empty cells as stripped text, in row order."""
    if column.null_count:
        column = column.drop_null()
    if len(column) > 10 * sample_size:
        cells = [column[i].as_py() for i in range(0, len(column), len(column) // sample_size)]
    else:
        cells = column.to_pylist()[:: len(column) // sample_size + 1]
    return [text for cell in cells if (text := strip_cell(str(cell)))]


def strip_cell(text: str) -> str:
    """Remove surrounding whitespace, invisible characters and one pair of double quotes."""
    text = text.strip().strip("\0\ufeff\u200b")
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text
