"""Convert many rows of plain numbers at once, to and from text."""

import functools
from collections.abc import Buffer

import numpy as np

from pycsx._core import native
from pycsx.io.data import Values
from pycsx.io.formats.table.cells import SEPARATORS
from pycsx.io.formats.table.layout import Layout


def parse_plain_lines(
    text: Buffer, layout: Layout, skips_blank_lines: bool, first_line: int = 0
) -> Values | None:
    """Return the rows from `first_line` on, or None unless every cell is a real number or empty."""
    separator, decimal, width = layout.separator, layout.decimal, layout.width
    if len(layout.value_columns) != width or layout.label_columns or separator not in SEPARATORS:
        return None
    if separator == decimal:  # the numbers are quoted
        return None
    characters = np.frombuffer(text, np.uint8)
    parse = functools.partial(
        native.load_kernels().parse_table,
        native.get_launch_context(),
        text=characters.ctypes.data,
        size=characters.size,
        first_line=first_line,
        separator=separator,
        decimal=decimal,
        skips_blank_lines=skips_blank_lines,
        width=width,
    )
    # A cell takes at least its separator, which bounds the memory for a file of blank lines.
    line_count = parse(values=0, row_capacity=0)
    values = np.empty((min(line_count, characters.size // width + 1), width))
    row_count = parse(values=values.ctypes.data, row_capacity=len(values))
    return values[:row_count] if row_count > 0 else None


def format_rows(values: Values, times: Values | None, separator: str, has_point: bool) -> Buffer:
    """Return the lines of `values` `[rows, columns]`, each after its time, with all their digits.

    With `has_point`, integers end in `.0`.
    """
    if values.dtype.kind == "f":
        return _format_floats(values if times is None else np.c_[times, values], separator)
    is_complex = values.dtype.kind == "c"
    cell = "%r%+.17gj" if is_complex else "%d.0" if has_point else "%d"
    line = separator.join(["%r"] * (times is not None) + [cell] * values.shape[1]) + "\n"
    parts = np.ascontiguousarray(values, complex).view(float) if is_complex else values
    parts = parts.astype(object)
    if times is not None:
        parts = np.column_stack([times.astype(object), parts])
    return (line * len(parts) % tuple(parts.flat)).encode()  # far faster than one call per row


def _format_floats(values: Values, separator: str) -> Buffer:
    kernels, values = native.load_kernels(), np.ascontiguousarray(values, float)
    text = np.empty(values.size * kernels.MAX_TABLE_CELL_BYTES, np.uint8)
    size = kernels.format_table(
        native.get_launch_context(),
        values=values.ctypes.data,
        row_count=len(values),
        width=values.shape[1],
        separator=separator,
        text=text.ctypes.data,
    )
    return text[:size].data
