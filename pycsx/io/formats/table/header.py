"""Interpret and write the header of a table: channel names, units and the time column."""

import re
from collections.abc import Sequence

import numpy as np

from pycsx.io.data import Data, Values
from pycsx.io.formats.table.cells import parse_number
from pycsx.io.formats.variables import find_name
from pycsx.io.limits import FileError
from pycsx.io.sampling import insert_gaps, parse_time_unit

TIME_NAME = re.compile(
    r"(?i)(?:(?:elapsed|date)[ _]?)?(?:time(?:stamp)?|(?P<letter>t))(?:(?:[_/]| in )([^\W\d]+))?\b"
    r"|(seconds)|(?P<counter>sample ?#)"
)
_INDEX_NAME = re.compile(r"(?i)(?P<pandas>|unnamed: 0)|index|sample|row")
_NAME_AND_UNIT = re.compile(r"(.{1,500}?)\s*[(\[]((?:[^()\[\]]|[(\[][^()\[\]]*[)\]])*)[)\]]")
_UNIT = re.compile(r"[(\[].*[)\]]|[numk\xb5\u03bc]?(V|A|s|g|Pa)|mmHg|seconds|hh:mm.*|-+")


def apply_header(
    values: Values, headers: Sequence[Sequence[str]], name: str | None, file_size: int
) -> Data:
    """Return the table without its time and index columns, or only the column `name`."""
    labels, units = _parse_labels_and_units(headers)
    if labels == [""]:
        raise FileError("its only numbers are the index of pandas; save True and False as 1 and 0")
    names = [label.removeprefix("'") for label in labels]
    columns, times = list(range(values.shape[1])), dict[int, tuple[Values, float | None]]()
    for column, label in enumerate(labels):
        steps, time = np.diff(values[:, column].real), TIME_NAME.fullmatch(label)
        index = None if column else _INDEX_NAME.fullmatch(label)
        if len(columns) == 1:
            break
        # T is often a temperature. A footer has no time.
        is_increasing = (steps[:-1] > 0).all() and not (steps[-1:] <= 0).any()
        if time and (not (time["letter"] or time["counter"]) or is_increasing):
            unit = units[column] or time[2] or time[3] or time["counter"]
            times[column] = values[:, column].real, parse_time_unit(unit, values[0, column].real)
            columns.remove(column)
        elif index and ((steps == 1).all() or (index["pandas"] is not None and not any(steps % 1))):
            columns.remove(column)
    if name is not None:
        columns = [find_name(name, names, "column")]
    # Each time column applies to the columns on its right.
    used = {max([min(times, default=0), *(c for c in times if c <= column)]) for column in columns}
    has_names = bool(names) and not all(labels[column].isdigit() for column in columns)
    values = values[:, columns] if len(columns) < values.shape[1] else values
    data = Data.of(
        values[:, 0] if len(columns) == 1 else values,
        units=kept if any(kept := tuple(units[column] for column in columns if names)) else None,
        channels=tuple(names[column] for column in columns) if has_names else None,
        either_way=True,
    )
    return insert_gaps(data, [times[column] for column in used], file_size) if times else data


def format_label(name: str, unit: str) -> str:
    """Return the header cell that reads back as the channel `name` with `unit`.

    A leading apostrophe marks literal text, for spreadsheets and for `apply_header`.
    """
    is_reserved = TIME_NAME.fullmatch(name) or _INDEX_NAME.fullmatch(name) or name[:4] == "sep="
    is_plain = name[:1].isalpha() and not is_reserved and parse_number(name) is None
    label = name if is_plain else f"'{name}"
    return f"{label} ({unit})" if unit or label[-1] in ")]'\uff09" else label


def _parse_labels_and_units(headers: Sequence[Sequence[str]]) -> tuple[list[str], list[str]]:
    rows = [[re.sub(r"^'(.*)'$", r"\1", cell) for cell in row] for row in headers[-2:]] or [[]]
    units = [""] * len(rows[0])
    if len(rows) == 2 and any(map(_UNIT.fullmatch, rows[1])):
        units = [cell.strip("()[]-") for cell in rows.pop()]
    for column, cell in enumerate(labels := rows[-1]):
        if match := _NAME_AND_UNIT.fullmatch(cell.replace("\uff08", "(").replace("\uff09", ")")):
            labels[column], units[column] = match.groups()
    return labels, units
