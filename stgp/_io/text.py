"""Delimited text as spreadsheets save it: any common separator, title rows, blank rows, decimal commas."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from stgp._io.files import InputError, open_text

SEPARATORS = (",", "\t", ";")
_ROWS_SEARCHED_FOR_HEADER = 40
_ROW_END, _NO_SEPARATOR = "\x1e", "\x1f"
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")


class TextRows(NamedTuple):
    """Rows that are not blank. `codes` runs through their cells, as indices into the distinct `texts`."""

    codes: np.ndarray
    texts: np.ndarray
    lines: np.ndarray
    starts: np.ndarray
    widths: np.ndarray
    filled_widths: np.ndarray  # without the empty cells at a row's end


def _parse(lines: list[str], separator: str, first_line: int) -> TextRows:
    # pandas reads the cells as one column, with a marker after each row. A DataFrame of 20,000 columns takes several
    # times as long to build, and would silently pad a row that is too short.
    marker = separator + _ROW_END + separator
    text = marker.join([*(line.removesuffix("\n") for line in lines), ""])
    cells = pd.read_csv(
        io.StringIO(text.replace("\0", "\ufffd")),  # pandas would cut a damaged number short at a NUL.
        sep=_NO_SEPARATOR,
        lineterminator=separator,
        names=["cell"],
        dtype="category",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
    )["cell"].array
    texts = np.array([cell.replace(marker, "\n").strip() for cell in cells.categories], dtype=object)
    ends = np.flatnonzero(cells == _ROW_END)
    starts = np.append(0, ends[:-1] + 1)
    filled = np.append(-1, np.flatnonzero((texts != "")[cells.codes]))
    filled_widths = filled[filled.searchsorted(ends) - 1] + 1 - starts
    kept = np.flatnonzero(filled_widths > 0)
    return TextRows(cells.codes, texts, first_line + kept, starts[kept], (ends - starts)[kept], filled_widths[kept])


def first_rows(path: Path, separator: str) -> dict[int, list[str]]:
    """The rows among which the header is sought, by line number."""
    # At the wrong separator, a quote can seem to have no end.
    with open_text(path) as file, suppress(pd.errors.ParserError):
        rows = _parse([*islice(file, _ROWS_SEARCHED_FOR_HEADER), *file.readlines(2**15), ""], separator, 1)
        names = np.array(list(map(clean, rows.texts)), dtype=object)
        spans = islice(zip(rows.lines, rows.starts, rows.filled_widths, strict=True), _ROWS_SEARCHED_FOR_HEADER)
        return {int(line): names[rows.codes[start : start + width]].tolist() for line, start, width in spans}
    return {}


def read_blocks(path: Path, separator: str, width: int, after_line: int = 0, size: int = -1) -> Iterator[TextRows]:
    """The rows after the header, about `size` characters at a time, with `codes` as a matrix `width` wide."""
    with open_text(path) as file:
        n_read = 0
        while lines := file.readlines(size):
            rows = _parse(lines, separator, n_read + 1)
            rows = TextRows(*rows[:2], *(part[rows.lines > after_line] for part in rows[2:]))
            for row in np.flatnonzero((rows.widths < width) | (rows.filled_widths > width)):
                is_short, start = rows.widths[row] < width, rows.texts[rows.codes[rows.starts[row]]]
                cause = "The file may be truncated" if is_short else "A value with a separator in it needs quotes"
                raise InputError(
                    f"{path}, line {rows.lines[row]}: expected {width} values and found {rows.widths[row]}, "
                    f"starting with {start[:40]!r}. {cause}; mend or remove that line."
                )
            yield rows._replace(codes=rows.codes[rows.starts[:, None] + np.arange(width)])
            n_read += len(lines)


def clean(text: str) -> str:
    """The name without surrounding spaces, and with one spelling for each accent and space."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def to_numbers(texts: np.ndarray, separator: str, place: Callable[[int], str]) -> np.ndarray:
    """Finite numbers, all with one decimal mark. `place` says where the text at an index stands."""

    def refusal(text: str, problem: str) -> InputError:
        return InputError(f"{place(int(np.argmax(texts == text)))}: {repr(text) if text else 'the number'} {problem}.")

    remedy = "Save the numbers with a decimal point and no thousands separator"
    numbers = np.array([to_float(text) for text in texts], dtype=np.float64)
    for text in texts[~np.isfinite(numbers)]:
        if not text:
            raise refusal(text, "is missing. Fill it in, or remove the row")
        remedy = remedy if re.fullmatch(r"[-+\d.,'\s]+", text) else "Correct it, or remove its row or column"
        raise refusal(text, f"is not a finite number. {remedy}")
    commas, points = ([text for text in texts if mark in text] for mark in ",.")
    if commas and points:
        raise refusal(commas[0], f"has a comma, but {points[0]!r} has a decimal point. {remedy}")
    doubtful = commas or (points if separator == ";" else [])
    if doubtful and all(map(_COULD_BE_THOUSANDS.fullmatch, doubtful)):
        raise refusal(doubtful[0], f"could hold decimals or thousands. {remedy}, between commas")
    return numbers


def to_float(text: str) -> float:
    """With either decimal mark, or NaN. Python alone would read the label `1_2` as 12."""
    try:
        return np.nan if "_" in text else float(text.replace(",", "."))
    except ValueError:
        return np.nan
