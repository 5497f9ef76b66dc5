"""Split lines into cells and parse them."""

import contextlib
import csv
import math
import re
from collections.abc import Sequence

from pycsx.io.limits import FileError

SEPARATORS = ("\t", ";", "|", ",", " ")  # in order of preference; a space means any whitespace
_SPREADSHEET_ERROR = r"#N/?[ABDV]\b|#[^\sa-z,;|]{3,12}[!?]|#GETTING_DATA"  # in any language
MISSING = re.compile(rf"|{_SPREADSHEET_ERROR}|###+|(?i:#?n/?a|<na>|null|none|err:\d+)")
COMMENT = re.compile(rf"\s*(?!{_SPREADSHEET_ERROR}|###+[,;\t|]-?\d)(#|%|//)")
_COMMA_NUMBER = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d+)?")
_NUMERIC_LINE = re.compile(r"[-+.,\d\seE]+")
_FORTRAN_EXPONENT = re.compile(r"(\.\d*|\d(?=.[-+]))(?:[dD]|(?<=\d)(?=[-+][1-3]\d\d$))")
_PLAIN = {mark: re.compile(rf"-?\d+(\{mark}\d+)?([eE][-+]?\d+)?") for mark in ".,"}
_POINT_NUMBER = re.compile(r"(?m)^-?\d+\.(?!\d{3}$)\d+(?:[eE][-+]?\d+)?$")  # not 1.234
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} \xa0\u202f'\u2019]\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}


def split_cells(line: str, separator: str) -> list[str]:
    """Return the unquoted, stripped cells of `line`."""
    line = " ".join(line.split()) if separator == " " else line
    if '"' not in line:
        return list(map(str.strip, line.split(separator)))
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return list(map(str.strip, next(reader)))


def parse_number(cell: str, decimal: str = ".") -> float | complex | None:
    """Return the value of `cell`: NaN if it is missing, None if it is text."""
    if _PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    text = cell.replace("\u2212", "-").replace("\uff0d", "-").replace("\uff0e", ".")
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-+\d\{decimal}]", "", text)
    if "_" in text or text.endswith(",") or (decimal == "," and "." in text):
        return math.nan if MISSING.fullmatch(cell) else None
    text = _FORTRAN_EXPONENT.sub(r"\1e", text.replace(decimal, "."))
    with contextlib.suppress(ValueError):
        is_complex = re.search(r"[\d.nf][ij]\)?$", text)
        return complex(re.sub(r"i(?=\)?$)", "j", text)) if is_complex else float(text)
    return math.nan if MISSING.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Return whether `cell` is present and is a number with either decimal mark."""
    if _PLAIN["."].fullmatch(cell):
        return True
    is_parsed = parse_number(cell, ".") is not None or parse_number(cell, ",") is not None
    return is_parsed and not MISSING.fullmatch(cell)


def detect_separator(lines: Sequence[str]) -> str:
    """Return the separator under which most cells of `lines` are numbers."""

    sample = lines[len(lines) // 2 :][-50:]

    def score_separator(separator: str) -> float:
        if all(len(line.split(separator.strip(" ") or None, 1)) < 2 for line in sample):
            return -1
        rows = [split_cells(line, separator)[:50] for line in sample]
        scores = [sum(map(is_number, row)) / max(1, sum(map(bool, row))) for row in rows]
        is_used = any(score and len(row) > 1 for score, row in zip(scores, rows, strict=True))
        return sum(score**2 for score in scores) if is_used else -1

    # Lines such as `1,5` are two integers each, unless there is evidence of a decimal comma.
    values = [line for line in lines if _COMMA_NUMBER.fullmatch(line.strip())]
    others = [line for line in lines if not MISSING.fullmatch(line)][: -len(values) or None]
    if not any("," in line for line in values) or any(map(_NUMERIC_LINE.fullmatch, others)):
        return max(SEPARATORS, key=score_separator)
    has_one_heading = bool(others) and "," not in others[-1]
    if any(re.search(r",0\d|^-0,|[eE]", line) for line in values):
        return ";"
    # Longer fractions would have shown a leading zero by now, and a mask has only 0 and 1.
    fractions = {line.partition(",")[2].strip() for line in values}
    has_one_decimal = len(values) >= 10 and max(map(len, fractions)) == 1 and max(fractions) > "1"
    if "" not in fractions and (has_one_heading or (has_one_decimal and not others)):
        raise FileError(
            f"the line {values[0]} could be one number or two; add a first line "
            "`sep=;` if the comma is a decimal mark, or `sep=,` if it is not"
        )
    return ";" if has_one_heading else ","


def detect_decimal_mark(cells: Sequence[str], separator: str) -> str:
    """Return the decimal mark that more of `cells` require."""
    if 2 * len(_POINT_NUMBER.findall("\n".join(cells))) > len(cells):
        return "."
    votes = {mark: sum(parse_number(cell, mark) is not None for cell in cells) for mark in ".,"}
    if votes["."] != votes[","]:
        return max(votes, key=votes.__getitem__)
    ambiguous = [cell for cell in cells if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell)]
    if separator != ";" and (cell := next((cell for cell in ambiguous if "," in cell), None)):
        raise FileError(
            f"the comma in {cell} could mark decimals or thousands; save the table with "
            "decimal points and no thousands separators"
        )
    return "," if separator == ";" and not any("." in cell for cell in ambiguous) else "."
