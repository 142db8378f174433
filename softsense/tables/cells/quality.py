"""Parses quality columns. Uncertain quality counts as bad.

Vendors' numeric codes conflict, so the column's name determines the good codes where it can.
"""

import re

import numpy as np
import pyarrow.compute as pc

from softsense.errors import InputError
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import Column, RawTable, encode_column, is_text_column, sample_cells
from softsense.tables.vocabulary import find_columns, is_bad_value_text, normalize_keyword
from softsense.utils.arrays import Bools
from softsense.utils.formatting import format_quoted

_OPC_GOOD_CODES = range(192, 220)
_GOOD_CODES_BY_NAME = {
    "opcquality": _OPC_GOOD_CODES,
    "qualitydetail": _OPC_GOOD_CODES,
    "dataintegrity": _OPC_GOOD_CODES,
    "validity": [1],
    "valid": [1],
    "isgood": [1],
    "good": [1],
    "confidence": [100],
    "statuscode": [0],
    "questionable": [0],
}
_AMBIGUOUS_NAMES = ["quality", "qualitycode", "qualität", "iptrendqstatus", "qstatus", "status", "sts", "q"]
QUALITY_NAMES = [*_GOOD_CODES_BY_NAME, *_AMBIGUOUS_NAMES]

_GOOD_TEXT = re.compile(r"|good.*|ok|normal|valid|approved|released|final|gut|bon|bueno")
_BOOLEAN_CODES = {"true": 1, "false": 0, "yes": 1, "no": 0}
_BAD_STATUS_LETTERS = {"d", "e", "s", "u"}  # disabled, error, stale, uninitialised


def split_quality_name(name: str) -> tuple[str, str] | None:
    """Return the tag and the quality keyword in a column name, or None if it has no such keyword.

    >>> [split_quality_name(name) for name in ("TI-101.Quality", "Status", "TI-101")]
    [('TI-101', 'quality'), ('', 'status'), None]
    """
    match = re.fullmatch(r"(?:(.*?)[ ._:/\\(\[-]+)??([^\W_]+)(?:[._]?\d+|[)\]])?", name[:200])
    keyword = normalize_keyword(match[2]).rstrip("0123456789") if match else ""
    return (match[1] or "", keyword) if match and keyword in QUALITY_NAMES else None


def is_quality_column(keyword: str, column: Column, is_per_tag: bool) -> bool:
    """Decide by content, since in a wide table "Status" may be a pump's state and "Quality" a product's."""
    cells = sample_cells(column, 200)
    codes = [_parse_quality_code(cell) for cell in cells]
    if all(code is not None for code in codes) and cells:
        has_specific_name = keyword in _GOOD_CODES_BY_NAME or keyword.startswith("qual")
        return len(set(codes)) <= 12 and (192 in codes or (is_per_tag and has_specific_name))
    if cells and all(re.fullmatch(r"\{[a-zA-Z, ]+\}", cell) for cell in cells):  # Niagara's {ok} and {down}
        return True
    is_recognized = [
        _is_good_text(cell) or is_bad_value_text(cell) or normalize_keyword(cell) in _BAD_STATUS_LETTERS
        for cell in cells
    ]
    if is_per_tag:
        return sum(is_recognized) >= len(is_recognized) / 2
    return all(is_recognized) and any(normalize_keyword(cell).startswith("good") for cell in cells)


def parse_row_quality(table: RawTable, context: ParseContext) -> Bools | None:
    """Return the mask of good rows of a long table, from its most specific quality column, or None."""
    candidates = find_columns(table.names, QUALITY_NAMES)
    # PI exports a Questionable flag in addition to the status.
    flag_columns = [k for k in candidates if normalize_keyword(table.names[k]) == "questionable"]
    used_columns = [k for k in candidates if k not in flag_columns][:1] + flag_columns
    if not used_columns:
        return None
    context.format_details["Quality"] = f"from {format_quoted(table.names[k] for k in used_columns)}"
    masks = [
        parse_quality_column(normalize_keyword(table.names[k]), table.columns[k], context)
        for k in used_columns
    ]
    good_mask: Bools = np.all(masks, axis=0)
    return good_mask


def parse_quality_column(keyword: str, column: Column, context: ParseContext) -> Bools:
    """Return the mask of good rows. `keyword` is the column's entry in `QUALITY_NAMES`."""
    if is_text_column(column) and pc.all(pc.equal(column, "Good")).as_py():  # fast path: a third of the cost
        return np.ones(len(column), bool)
    text_indices, texts = encode_column(column)
    row_counts = np.bincount(text_indices, minlength=len(texts))
    codes = [_parse_quality_code(text) for text in texts]
    code_counts = {
        code: int(row_count) for code, row_count in zip(codes, row_counts, strict=True) if code is not None
    }
    good_codes = _GOOD_CODES_BY_NAME.get(keyword) or (
        _infer_good_codes(keyword, code_counts, context) if code_counts else []
    )
    is_good = np.array(
        [
            _is_good_text(text) if code is None else code in good_codes
            for text, code in zip(texts, codes, strict=True)
        ]
    )
    unknown_texts = [
        text
        for text, code in zip(texts[:-1], codes, strict=False)
        if code is None and not is_bad_value_text(text) and len(text) > 1
    ]
    if unknown_texts and not row_counts[is_good].sum() and not context.is_live:
        raise InputError(
            f"no row of its {keyword} column is good: it has {format_quoted(unknown_texts)}. "
            "Write Good in the good rows, or remove the column."
        )
    good_mask: Bools = is_good[text_indices]
    return good_mask


def _is_good_text(text: str) -> bool:
    return _GOOD_TEXT.fullmatch(normalize_keyword(text)) is not None


def _parse_quality_code(text: str) -> int | None:
    if match := re.fullmatch(r"(-?\d{1,10})(?:[.,]0*)?|(0x[0-9a-fA-F]{1,8})", text):
        return int(match[1]) if match[1] else int(match[2], 16)
    return _BOOLEAN_CODES.get(text.lower())


def _infer_good_codes(keyword: str, code_counts: dict[int, int], context: ParseContext) -> range | list[int]:
    """Return the good codes of a column with an ambiguous name.

    192 and 100 are good wherever they occur. Systems differ on 0 and 1, so one of them must be at least four
    times as frequent as the other.
    """
    good_code = next((code for code in (192, 100) if code in code_counts), context.dialect.good_code)
    if good_code is None:
        good_code = max(code_counts, key=code_counts.__getitem__)
        if good_code not in (0, 1) or code_counts[good_code] < 4 * code_counts.get(1 - good_code, 0):
            raise InputError(
                f"its {keyword} column has the codes {format_quoted(sorted(code_counts))}, and systems "
                "differ on which is good. Rename it Validity if 1 is good, StatusCode if 0 is, or "
                "OPCQuality if 192 is."
            )
    context.dialect.good_code = good_code
    context.format_details["Quality code"] = f"{good_code} is good"
    if good_code == 192:
        return _OPC_GOOD_CODES
    return [0, 4] if good_code == 0 and keyword.endswith("status") else [good_code]
