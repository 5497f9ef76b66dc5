"""Locate the header and the numeric columns of a table from its first lines."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence

from pycsx.io.formats.table import cells
from pycsx.io.formats.table.header import TIME_NAME
from pycsx.io.limits import FileError
from pycsx.io.sampling import parse_clock

type Row = list[str]

_SHORT_NAME = re.compile(r"\S+( [(\[].*)?")
_HEADER_SEPARATORS = ("\t", ";", ",", r"\s+(?![\s(\[])")
# A cell such as `12 mV` or `5%` must be reported as an error, not skipped as a label.
_QUANTITY = re.compile(r"[-+(<>$\u20ac\xa3]*\d[\d.,]*([eE][-+]?\d+)?\s?[^\d\s]{0,4}")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The dialect of a table and the position of its data. Columns are zero-based indices."""

    separator: str
    decimal: str
    first_line: int
    width: int
    value_columns: list[int]
    label_columns: list[int]  # one that is also a value column holds times as text
    headers: list[Row]  # with one cell per value column


def detect_layout(sample: Sequence[str], separator: str | None) -> Layout:
    """Return the layout of the table whose first lines are `sample`."""
    if declaration := re.fullmatch(r'"?sep=(.)"?', sample[0]):
        separator, sample = declaration[1], ["", *sample[1:]]
    lines = {index: line for index, line in enumerate(sample) if line.strip(",;|\t \xa0")}
    lines = {index: line for index, line in lines.items() if not cells.COMMENT.match(line)}
    separator = separator or cells.detect_separator(list(lines.values()))
    rows = [cells.split_cells(line, separator) for line in lines.values()]
    numeric_rows = (row for row in reversed(rows) if any(map(cells.is_number, row)))
    body = list(itertools.islice(numeric_rows, 50))[::-1]
    if not body:
        raise FileError(f"expected a table of numbers, got {[*lines.values(), ''][0][:40]!r}")
    last_cells = itertools.islice((cell for row in rows[::-1] for cell in row[::-1]), 2000)
    decimal = cells.detect_decimal_mark(list(last_cells)[::-1], separator)
    # A row of only numbers outweighs a title that contains one.
    widths = (len(row) for row in body for _ in range(2 + all(map(cells.is_number, row[:20]))))
    width = collections.Counter(widths).most_common(1)[0][0]
    value_columns, label_columns = _classify_columns([r for r in body if len(r) == width], rows)
    first_row = _find_first_data_row(rows, width, value_columns)
    first_line, above = list(lines)[first_row], rows[first_row - 1] if first_row else []
    # An empty row directly below the names may be a gap. One below a title is not.
    if len(above) == width and all(above) and (width > 1 or _SHORT_NAME.fullmatch(above[0])):
        first_line = list(lines)[first_row - 1] + 1
    # A header may lack the separator that ends each row, or a name for the row labels.
    headers = [
        (["row", *row] if width - 1 in value_columns else [*row, ""])
        if len(row) == width - 1
        else row
        for row in rows[:first_row]
    ]
    if first_line and (comment := cells.COMMENT.match(line := sample[first_line - 1])):
        # numpy.savetxt writes the header as a comment, with any separator.
        options = (re.split(mark, line[comment.end() :].strip()) for mark in _HEADER_SEPARATORS)
        names = [[name.strip() for name in row] for row in options if len(row) == width]
        headers = [row for row in names[:1] if not any(map(cells.is_number, row))] + headers
    headers = [row for row in headers if len(row) == width and sum(map(bool, row)) > (width > 2)]
    first = [*rows[first_row], *[""] * width]
    stamps = [c for c in label_columns if ":" in first[c] and parse_clock(first[c]) is not None]
    clocks = [(row, c) for row in headers for c in stamps if TIME_NAME.match(row[c].strip("'"))]
    if headers and not clocks and not any(map(TIME_NAME.match, names_row := headers[-1])):
        # pandas leaves an index of time stamps unnamed.
        clocks = [(names_row, c) for c in stamps[:1] if names_row[c].lower() in ("", "date")]
    for row, column in clocks:
        row[column] = "time (s)"
    columns = sorted({*value_columns, *(column for _, column in clocks)})
    headers = [[row[column] for column in columns] for row in headers]
    return Layout(separator, decimal, first_line, width, columns, label_columns, headers)


def _classify_columns(body: list[Row], rows: list[Row]) -> tuple[list[int], list[int]]:
    """Return the value columns and the label columns. Unnamed empty edge columns are neither."""
    value_columns, label_columns, width = list[int](), list[int](), len(body[0])
    # Exclude notes above the table, such as `rate,360,,`.
    body = [row for row in body if all(row[:3])] or body
    for column, entries in enumerate(zip(*body, strict=True)):
        if any(cells.is_number(cell) or _QUANTITY.fullmatch(cell) for cell in entries):
            value_columns.append(column)
        elif not all(map(cells.MISSING.fullmatch, entries)):
            (label_columns if len(rows) > 1 else value_columns).append(column)
        elif 0 < column < width - 1 or any(len(row) == width and row[column] for row in rows):
            value_columns.append(column)
    return value_columns, label_columns


def _find_first_data_row(rows: list[Row], width: int, value_columns: list[int]) -> int:
    """Skip titles, notes and headers. A row of mostly numbers is data even if it is malformed."""
    values = [[row[c] for c in value_columns] if len(row) == width else row for row in rows[:100]]
    counts = [sum(map(cells.is_number, row[:20])) for row in values]
    start = 0  # the last complete row of text before the first complete row of numbers
    for index, row in enumerate(rows[: counts.index(max(counts))]):
        is_text = not any(cells.is_number(cell) or cells.MISSING.fullmatch(cell) for cell in row)
        start = index if len(row) == width > 1 and is_text else start
    for index, row in enumerate(rows[start:], start):
        own = [row[column] for column in value_columns] if len(row) == width else row
        present = [cell for cell in own if not cells.MISSING.fullmatch(cell)]
        is_quantity = _QUANTITY.fullmatch(row[0]) or (index and re.search(r" -?\d+\.\d+$", row[0]))
        count = sum(map(cells.is_number, present)) or bool(width == 1 and is_quantity)
        is_data = count == len(present) or (len(row) == width and 2 * count >= len(present))
        is_data = is_data and (any(own) or width == 1) and not TIME_NAME.fullmatch(own[0])
        if is_data and not (index == start and _is_pandas_header(own, values[index + 1 :])):
            return index
    raise FileError("expected a table of numbers, got only headers")


def _is_pandas_header(row: Row, below: list[Row]) -> bool:
    """Return whether `row` is the header 0, 1, 2, ... that pandas writes for unnamed columns."""
    names = row[not row[0] :]
    if not below or names != [str(index) for index in range(len(names))]:
        return False
    # pandas writes every float with a fraction, so no column mixes the two notations.
    columns = [{*column} - {""} for column in zip(*below, strict=False)]
    notations = [{bool(re.search(r"[.,en]", cell)) for cell in column} for column in columns]
    has_floats, is_mixed = {True} in notations, {True, False} in notations
    if not row[0] or (len(row) > 2 and has_floats and not is_mixed):
        return True
    # Masks and lists of indices often start with 0.
    sizes = {abs(cells.parse_number(cell) or 0) for cell in set().union(*columns)} or {0}
    is_list = len(row) == 1 and (len(below) < 5 or 2 * min(sizes) <= max(sizes))
    if len(row) > 2 or not (is_mixed or (not has_floats and (is_list or sizes <= {0, 1}))):
        raise FileError(
            f"the first row, {','.join(row)[:20]}, could be data or the header of pandas; "
            "delete it if it is a header; if it is data, write 0 as 0.0 or add column names"
        )
    return False
