"""Excel's .xlsx workbooks."""

import csv
import io
import itertools
import zipfile
from collections.abc import Iterable
from pathlib import Path

import openpyxl  # type: ignore[import-untyped, unused-ignore]

from pycsx.io.data import Data
from pycsx.io.formats import table, variables
from pycsx.io.limits import FileError, check_decoded_size, exceeds_size_limit


def read_array(path: Path, name: str | None) -> Data:
    """Read a sheet as a table. `name` is a sheet, a column, or `sheet/column`."""
    file_size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        check_decoded_size(file_size, sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file:
        values = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)
        for sheet in (*values.worksheets, *formulas.worksheets):
            sheet.reset_dimensions()  # the declared dimensions are often wrong
        titles = [sheet.title for sheet in values.worksheets if _has_numbers(sheet.values)]
        title, _, column = (name or "").partition("/")
        if title not in values.sheetnames:
            if len(titles) > 1:
                raise FileError(
                    f"it has the sheets {variables.format_names(titles)}; select one by adding "
                    ":SHEET or :SHEET/COLUMN to the file name"
                )
            title, column = (titles or values.sheetnames)[0], name or ""
        rows, width = list[list[str]](), 1
        for row, sources in zip(values[title].values, formulas[title].values, strict=True):
            rows.append(
                [_format_cell(*cell, len(rows) + 1) for cell in zip(row, sources, strict=True)]
            )
            width = max(width, len(row))
            if exceeds_size_limit(file_size, 8 * len(rows) * width):
                raise FileError(f"{len(rows):,} rows of {width:,} cells are too many for its size")
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(row + [""] * (width - len(row)) for row in rows)
    return table.parse_table(text.getvalue(), column or None, file_size, separator="\t")


def _has_numbers(rows: Iterable[tuple[object, ...]]) -> bool:
    return any(type(value) in (int, float) for row in itertools.islice(rows, 1000) for value in row)


def _format_cell(value: object, source: object, row_number: int) -> str:
    if value is None and source is not None:
        raise FileError(f"row {row_number} has a formula without a result; save it from Excel")
    value = int(value) if isinstance(value, bool) else value
    return "" if value is None else " ".join(str(value).split())
