"""CSV, TSV and text tables, as programs and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from bs4 import UnicodeDammit

from pycsx.io.data import Data, Values
from pycsx.io.formats import Target
from pycsx.io.formats.table import cells, header, numbers
from pycsx.io.formats.table.layout import Layout, Row, detect_layout
from pycsx.io.formats.variables import list_names_and_units
from pycsx.io.limits import FileError
from pycsx.io.sampling import parse_clock

_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # tried in order, after a byte-order mark
_BLOCK = re.compile(r"(?s).{1,1048576}(?:[^\n]*\n?){8}")  # whole lines, at least 8 if they exist
_HEAD = re.compile(_BLOCK.pattern.encode())
_MAX_COPIED_BYTES = 1 << 21
_MULTILINE_CELL = re.compile(r'"(?<![^,;\t\n]")[^"\n]*\n[^"]{0,200}"(?![^,;\t\n])')
_SUMMARY_LABEL = re.compile(
    r"(?i)(grand |overall |sub)?(totals?|sum|summe|gesamt|average|avg|mean|mittelwert|moyenne|count"
    r"|median|min|max|minimum|maximum|sd|std|std\W*dev|variance)( values?)?\W*"
)


@np.errstate(all="ignore")
def read_array(path: Path, name: str | None) -> Data:
    """Read all value columns, or the column `name`."""
    if (size := path.stat().st_size) > _MAX_COPIED_BYTES and (plain := _read_plain_table(path)):
        return header.apply_header(*plain, name, size)
    return parse_table(_decode(path.read_bytes()), name, size)


@np.errstate(all="ignore")  # a column may hold infinities
def parse_table(text: str, name: str | None, file_size: int, separator: str | None = None) -> Data:
    """Parse `text`, which comes from a file of `file_size` bytes."""
    text = _normalize_lines(text)
    layout = _detect_layout(text, separator)
    values = _parse_values(text, layout)
    if layout.label_columns and _has_summary_row(values):
        raise FileError("its last row holds totals or means, not data; delete it")
    if not text.endswith("\n"):
        _check_last_cell(text.rsplit("\n", 50)[-min(50, len(values)) :], layout.separator)
    return header.apply_header(values, layout.headers, name, file_size)


def check_array(data: Data) -> None:
    """Require a vector or a matrix."""
    if data.ndim > 2 or not data.size:
        raise FileError(f"expected values in one or two axes, got shape {data.shape}; use .npy")


def write_array(file: BinaryIO, target: Target, data: Data) -> None:
    """Write `data` with all its digits, under a header if it has a rate or channel names."""
    text = io.TextIOWrapper(file, "utf-8", newline="")
    separator, row_count = "," if target.path.suffix.lower() == ".csv" else "\t", 0
    if data.rate is not None or data.channels is not None:
        labels = [header.format_label(*channel) for channel in list_names_and_units(data)]
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerow(["time (s)"] * (data.rate is not None) + labels)
    text.detach()
    # Integers could look like the header 0, 1, 2, ... of pandas or, in pairs, like `36,1`.
    first_row = np.ravel(data[:1])
    is_ambiguous = len(first_row) == 2 or np.array_equal(first_row, np.arange(len(first_row)))
    for block in data.blocks():
        rows = np.arange(row_count, row_count := row_count + len(block))
        times = None if data.rate is None else rows / data.rate
        file.write(
            numbers.format_rows(block.reshape(len(block), -1), times, separator, is_ambiguous)
        )


def _decode(content: bytes) -> str:
    return UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""


def _normalize_lines(text: str) -> str:
    """Return `text` with one row per line, and with line feeds only."""
    text = text.rstrip("\x1a\0")
    if "\r" in text:  # a search for one character is many times faster than these passes
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if '"' in text:
        text = _MULTILINE_CELL.sub(lambda match: match[0].replace("\n", " "), text)
    return text


def _detect_layout(text: str, separator: str | None = None) -> Layout:
    return detect_layout((_BLOCK.match(text) or [""])[0].split("\n", 1000)[:1000], separator)


def _read_plain_table(path: Path) -> tuple[Values, list[Row]] | None:
    """Parse the file in place, and return its values and headers, if it is all plain numbers."""
    content = np.memmap(path, np.uint8, "r").data
    head = _HEAD.match(content)[0]  # type: ignore[index]
    if content[-1] != ord("\n") or b"\0" in head:  # which UTF-16 has
        return None
    text = _normalize_lines(_decode(head))
    if text.count("\n") != head.count(b"\n"):
        return None
    layout = _detect_layout(text)
    values = numbers.parse_plain_lines(content, layout, layout.width > 1, layout.first_line)
    return None if values is None else (values, layout.headers)


def _parse_values(text: str, layout: Layout) -> Values:
    # In one column, a blank line may be an empty cell, unless the whole file is double-spaced.
    skips_blanks = layout.width > 1 or (not re.search(r".\n.", text) and text.count("\n\n") > 1)
    values = numbers.parse_plain_lines(text.encode(), layout, skips_blanks, layout.first_line)
    if values is None:
        return np.concatenate(list(_parse_blocks(text, layout, skips_blanks)))
    return values


def _has_summary_row(values: Values) -> bool:
    is_total = values[3:].any() and np.allclose(values[-1], values[:-1].sum(0), 1e-6, 0)
    is_mean = len(values) > 3 and np.allclose(values[-1], values[:-1].mean(0), 1e-6, 0)
    return bool(is_total or (is_mean and (values[:-1] != values[-1]).all()))


def _parse_blocks(text: str, layout: Layout, skips_blanks: bool) -> Iterator[Values]:
    """Parse each block of lines natively or, if it is not plain numbers, cell by cell."""
    has_time = any(cell.lower().startswith("time") for row in layout.headers for cell in row[:-1])
    # A line without values is an error only if data follows it; otherwise it is a footer.
    deferred_error, line_count = None, layout.first_line
    for match in _BLOCK.finditer(text.split("\n", layout.first_line)[-1]):
        lines = match[0].removesuffix("\n").split("\n")
        first_number, line_count = line_count + 1, line_count + len(lines)
        values = numbers.parse_plain_lines(match[0].encode(), layout, skips_blanks)
        if values is not None and not deferred_error:
            yield values
            continue
        rows = []
        for number, line in enumerate(lines, first_number):
            row = cells.split_cells(line, layout.separator)
            if cells.COMMENT.match(line) or (skips_blanks and not line.strip(" \xa0")):
                continue
            if not any(row) and (layout.width > 1 or not line.strip()):
                if not (layout.label_columns or has_time or deferred_error):
                    deferred_error = f"line {number} is empty: write NaN for a gap, or delete it"
            elif _is_note(row, layout.width):
                deferred_error = f"line {number}: expected numbers, got {line[:40]!r}"
            elif deferred_error:
                raise FileError(deferred_error)
            else:
                rows.append(list(_parse_row(number, row, layout)))
        yield np.array(rows).reshape(-1, len(layout.value_columns))


def _is_note(row: list[str], width: int) -> bool:
    is_text = re.match(r"[^-+.\d]", text := "".join(row)) and (len(row) != width or " " in text)
    return bool(is_text) and not any(map(cells.is_number, row[::-1]))


def _parse_row(number: int, row: list[str], layout: Layout) -> Iterator[float | complex]:
    first, width = min(used := layout.value_columns + layout.label_columns), max(used) + 1
    if len(row) < width or any(row[:first] + row[width:]):
        raise FileError(f"line {number} is ragged: expected {width} columns, got {len(row)}")
    if any(_SUMMARY_LABEL.fullmatch(row[column]) for column in layout.label_columns):
        raise FileError(f"line {number} holds totals or statistics, not data; delete it")
    for column in layout.value_columns:
        cell, is_clock = row[column], column in layout.label_columns
        value = parse_clock(cell) if is_clock else cells.parse_number(cell, layout.decimal)
        if value is None:
            raise FileError(
                f"line {number}, column {column + 1}: expected a number, got {cell!r:.40}"
            )
        yield value


def _check_last_cell(lines: list[str], separator: str) -> None:
    """Reject an unterminated last cell that has fewer digits than all the cells above it."""
    last_cells = [cells.split_cells(line, separator)[-1] for line in lines]
    *lengths, length = (len(re.sub(r"^-?\d*(?=[.,])|^-", "", cell)) for cell in last_cells)
    is_prefix = re.fullmatch(r"[-+.,\deE]*", last_cells[-1]) and lines[-1].strip(",;|\t ")
    if is_prefix and len(lengths) >= 2 and min(lengths) > max(length, 2):
        raise FileError(
            f"its last cell, {last_cells[-1]!r}, may be truncated; if it is not, add a line end"
        )
