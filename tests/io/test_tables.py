import csv
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

from pycsx import io
from pycsx._core import native
from pycsx.io.formats import table
from pycsx.io.formats.table.layout import Layout
from pycsx.io.formats.table.numbers import parse_plain_lines
from tests.io.samples import assert_rejected

CLEAN = np.array([[1.5, -0.25, 1200.5], [2, 0.001, -3]])


def read_text(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return io.read("t.csv")


@given(
    hnp.arrays(
        float, hnp.array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-1e9, 1e9)
    ),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), (" ", "."), (" ", ",")]),
    st.sampled_from(["", "Run 7, \xe9t\xe9 2024\n\n", "# comment\n"]),
    st.booleans(),
    st.sampled_from(["\n", "\r\n", "\n\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_dialect_reads_as_the_clean_file(values, marks, title, named, end, encoding):
    rows = [[f"{value:.16e}".replace(".", marks[1]) for value in row] for row in values]
    rows = [[f"lead{index}" for index in range(values.shape[1])]] * named + rows
    text = title + "".join(marks[0].join(row) + end for row in rows)
    assert_array_equal(read_text(text, encoding).values, values, strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "Title,,\n,,\na,b,c\n1.5,-0.25,1200.5\n2,1e-3,-3\n,,\n",
        "rate,360,\na,b,c\n1.5,-0.25,1200.5\n2,0.001,-3\n",
        "sep=;\n1,5;-0,25;1.200,5;\n2;0,001;-3;\n",
        '"1.5","\u22120.25","1,200.5"\n"2","0.001","-3"',
        '"1,5","-0,25","1200,5"\n2,"0,001",-3',
        "Report,,,\nDate,a,b,c\n19 Sep 2003,1.5,-0.25,1200.5\n,,,\n20 Sep 2003,2,0.001,-3\n",
        pd.DataFrame(CLEAN).to_csv(),
        pd.DataFrame(CLEAN).to_csv(index=False),
        "'sample #','I','II','III'\n0,1.5,-0.25,1200.5\n1,2,0.001,-3\n",
    ],
)
def test_common_layouts(text):
    assert_array_equal(read_text(text).values, CLEAN)


def test_one_column():
    assert_array_equal(read_text("mV\n1,5\n-0,25\n3\n").values, [1.5, -0.25, 3])
    assert_array_equal(read_text('x\n1.5\n""\n3\n').values, [1.5, np.nan, 3])
    assert_array_equal(read_text("995,1011\n996,1012\n").values, [[995, 1011], [996, 1012]])


def test_gaps_and_complex_numbers():
    assert_array_equal(
        read_text("1,,3\n#N/A,nan,1-2i\n").values, [[1, np.nan, 3], [np.nan] * 2 + [1 - 2j]]
    )


@pytest.mark.parametrize("header", ["time (ms),V5 (mV),I [uV]", "Time,V5,I\nms,mV,uV"])
def test_a_time_column_gives_the_rate(header):
    data = read_text(header + "".join(f"\n{round(n / 0.36)},{n},1" for n in range(400)))
    assert (data.rate, data.channels, data.units) == (360, ("V5", "I"), ("mV", "uV"))
    assert_array_equal(io.read("t.csv:V5").values, np.arange(400))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n4,5\n6,7,8\n", "line 2 is ragged: expected 3 columns, got 2"),
        ("1,2\n4,5,6\n6,7,8\n", "line 1 is ragged"),
        ("1,2,3\n4,5,6\n6,7,8,9\n", "line 3 is ragged"),
        ("1.5,2,3\n4,5\n", "line 2 is ragged"),
        ("1,2,3\n\n4,oops,6\n", "line 3, column 2: expected a number, got 'oops'"),
        ("1,oops,3\n4,5,6\n", "line 1, column 2"),
        ("1,oops,3\n", "line 1, column 2"),
        ("a,b\n1,2 mV\n3,4 mV\n", "line 2, column 2"),
        ("1.5,2\n,\n3,4\n", "line 2 is empty"),
        ("1,234\t5\n2,345\t6\n", "could mark decimals or thousands"),
        ("mV\n1,5\n2,5\n", "could be one number or two"),
        ("day,a\nMon,1\nTue,2\nTotal,3\n", "line 4 holds totals"),
        ("a,b\n", "expected a table of numbers"),
    ],
)
def test_errors_name_the_cause(text, cause):
    with pytest.raises(io.FileError, match=rf"^t\.csv: .*{cause}"):
        read_text(text)


def test_an_error_in_a_later_block_has_its_line_number():
    with pytest.raises(io.FileError, match="line 20001, column 1"):
        read_text((",".join(["0.123456789"] * 5) + "\n") * 20_000 + "x,1,2,3,4\n")


NAN = np.nan


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Temp\n36,1\n37\n36,4\n", [36.1, 37, 36.4]),
        ("36,05\n36,4\nNA\n", [36.05, 36.4, NAN]),
        ("1.5\n\n2.5\n\n3.5\n\n", [1.5, 2.5, 3.5]),
        ("v\n1.5\n4.5\n\n\n", [1.5, 4.5]),
        ("0\n0.5\n1\n", [0, 0.5, 1]),
        ("0\n5\n9\n", [0, 5, 9]),
        ("time,a\n1,1\n2,2\n5,3\n10,4\n20,5\n50,6\n", [1, 2, 3, 4, 5, 6]),
        ("0,1\n1,0\n1,1\n", [[0, 1], [1, 0], [1, 1]]),
        (pd.Series([1.5, 2.25]).to_csv(), [1.5, 2.25]),
        (
            pd.DataFrame([[1, 2], [3, 4], [5, 6]], index=[7, 2, 4]).to_csv(),
            [[1, 2], [3, 4], [5, 6]],
        ),
        (pd.DataFrame(CLEAN, index=pd.Index(["a", "b"], name="id")).to_csv(), CLEAN),
        ("#DIV/0!,2\n#WERT!,#NV\n3,#NAME?\n", [[NAN, 2], [NAN, NAN], [3, NAN]]),
        ("a,b\n#REF!,1\n#REF!,2\n", [[NAN, 1], [NAN, 2]]),
        ("a,b,c\n1,,\n,2,\n,,3\n", [[1, NAN, NAN], [NAN, 2, NAN], [NAN, NAN, 3]]),
        ("1.0 1.5D+03\n2.0d0 -.25d-01\n", [[1, 1500], [2, -0.025]]),
        ("# time,ecg\n0,1.5\n0.5,2.5\n1,3.5\n", [1.5, 2.5, 3.5]),
        ("# run 1\n# time (s) ecg (mV)\n0 1.5\n0.5 2.5\n", [1.5, 2.5]),
        ("# 9,9\n1,2.5\n3,4.5\n", [[1, 2.5], [3, 4.5]]),
        ("400nm,410nm\n1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("time,400,410\n0,1.5,2\n1,3,4\n", [[1.5, 2], [3, 4]]),
        ("rate,360\ntime,ecg\n0,1.5\n1,2.5\n", [1.5, 2.5]),
        ('id,"a\n(mV)"\n"s\n1",1.5\ns2,2.5\n', [1.5, 2.5]),
        ("a,b\n1.5,2\n3,4\n\nEnd of data\n", [[1.5, 2], [3, 4]]),
        ("id,a,b\ns1,1.5,2\ns2,3,4\nSource: lab 3,,\n", [[1.5, 2], [3, 4]]),
        ("1.25\n2.25\n3.25", [1.25, 2.25, 3.25]),
        ("\uff11\uff0e\uff15\n2.5\n", [1.5, 2.5]),
        ('v\n""\n1.5\n2.5\n', [NAN, 1.5, 2.5]),
        ("Run of today\n\n1.5\n2.5\n", [1.5, 2.5]),
        ("time,a\n0,1.5\n,\n1,2.5\n", [1.5, 2.5]),
        (
            "time,a\n" + "".join(f"31/03/2026 10:00:0{n},{n}\n" for n in (0, 1, 3, 4)),
            [0, 1, NAN, 3, 4],
        ),
    ],
)
def test_table_values(text, expected):
    assert_array_equal(read_text(text).values, expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Temp\n" + "36,1\n37,0\n" * 100, "one number or two"),
        ("v\n1.5\n\n4.5\n", "line 3 is empty"),
        ("x\n1.234,5\n2.345,6\n", "one number or two"),
        ("0,1,2\n1.5,2.5,3.5\n1,2,3\n", "header of pandas"),
        ("0,1\n5,1.5\n6,2.0\n", "header of pandas"),
        ("id,a\nx,1\ny,3\nz,7\n,11\n", "last row holds totals"),
        ("v\n\n1.5\n4.5\n", "line 2 is empty"),
        ("a,b\n,\n1.5,2\n", "line 2 is empty"),
        ("v\nabout 1.5\n4.5\n5.5\n", "line 2"),
        (pd.Series([1.5, 2.0]).to_csv(index=False), "header of pandas"),
        (pd.DataFrame(CLEAN[:, :2]).to_csv(index=False), "header of pandas"),
        (pd.DataFrame([[5, 7, 9]]).to_csv(index=False), "header of pandas"),
        ("id,a\ns1,1\ns2,3\nAverage,2\n", "line 4 holds totals"),
        ("1.5,2\nsensor lost\n3,4\n", "line 2"),
        ("995,1011\n996,1012\n997\n", "line 3 is ragged"),
        ("1,1.125\n2,2.375\n3,3.1", "'3.1', may be truncated"),
        ("1,1.125\n2,2.375\n3,", "may be truncated"),
        ("12 mV\n13\n14\n", "line 1"),
        ("time,a\n0,1\n,2\n2,3\n", "row 2 has no time"),
        ("time,a\n0,1\n1,2\n2,3\n1e12,4\n", "jumps after data row 3"),
        ("time,a,time,b\n0,1,0,2\n1,3,2,4\n", "time columns differ"),
    ],
)
def test_ambiguous_tables_are_rejected(text, cause):
    with pytest.raises(io.FileError, match=cause):
        read_text(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_units_in_each_encoding(encoding):
    data = read_text("a (\xb5V),b (\xb0C),c (\u20ac)\n1,2,3\n", encoding)
    assert data.units == ("\xb5V", "\xb0C", "\u20ac")


def test_repeated_names():
    read_text("a,b,b\n1,2,3\n")
    assert_rejected("t.csv:b", "2 columns are named b")
    Path("t.csv").write_text("time,a,time,b\n0,1,0,2\n1,3,0.5,4\n")
    assert (io.read("t.csv:a").rate, io.read("t.csv:b").rate) == (1, 2)


@pytest.mark.parametrize("dropped", [[], [200], [1], [7, 8, 9, 300], range(100, 350)])
@pytest.mark.parametrize(
    ("rate", "format_time"),
    [
        (360, repr),
        (360, lambda time: f"{time:.3f}"),
        (250, lambda time: f"{1.8e9 + time:.3f}"),
        (250, lambda time: f"'0:{time:06.3f}'"),
        (250, lambda time: f"2026-03-01T10:00:{time:09.6f}"),
    ],
)
def test_a_dropout_becomes_a_gap(dropped, rate, format_time):
    rows = (f"{format_time(n / rate)},{n}\n" for n in range(400) if n not in dropped)
    data, expected = read_text("time,a\n" + "".join(rows)), np.arange(400.0)
    expected[list(dropped)] = NAN
    assert_array_equal(data.values, expected)
    assert data.rate == rate


@pytest.mark.parametrize("rate", [512, 700, 960, 4000])
def test_rounded_times_are_not_dropouts(rate):
    data = read_text("time,a\n" + "".join(f"{n / rate:.3f},{n}\n" for n in range(8000)))
    assert (data.rate, data.shape) == (rate, (8000,))


def test_a_dropout_with_a_drifting_clock():
    times = np.random.default_rng(0).uniform(0.008, 0.012, 3000).cumsum()
    data = read_text("time,a\n" + "".join(f"{t},1\n" for t in np.delete(times, [50, 51])))
    assert_array_equal(np.flatnonzero(np.isnan(data.values)), [50, 51])


def test_a_rate_must_agree_with_the_time_column():
    uniform = read_text("time,a\n0,1\n0.01,2\n0.02,3\n0.04,4\n")
    times = np.random.default_rng(0).exponential(0.01, 5000).cumsum()
    irregular = read_text("time,a\n" + "".join(f"{time},1\n" for time in times))
    assert (irregular.rate, irregular.shape) == (None, (5000,))
    for data in (uniform, irregular):
        assert data.with_rate(100).rate == 100
        with pytest.raises(io.FileError, match="Hz, got 360"):
            data.with_rate(360)


NAMES = [
    "0",
    "1",
    "t",
    "time",
    "400nm",
    " =1+1",
    "#1",
    "%",
    "",
    "nan",
    "NA",
    "a (b)",
    "'q'",
    "index",
]
NAMES += ["a;b", "a,b", 'a"b', "sep=;", "1,5", "-", "\xa0@x", "\u3000+1", "Unnamed: 0", "mV"]


@given(
    hnp.arrays(
        st.sampled_from(["f4", "f8", "c8", "i2", "?"]), hnp.array_shapes(min_dims=2, max_dims=2)
    )
    | st.integers(1, 4).map(lambda width: np.arange(3 * width).reshape(3, width)),
    st.sampled_from([None, 360, 1 / 3]),
    st.none() | st.lists(st.sampled_from(NAMES), min_size=6, max_size=6),
    st.sampled_from(["", "mV", "dB(A)"]),
    st.sampled_from(["t.csv", "t.tsv"]),
)
def test_written_tables_round_trip(values, rate, names, unit, path):
    names = names and tuple(names[: len(values)])
    io.write(path, values, rate=rate, channels=names, units=[unit])
    data, expected = io.read(path), values.T if rate or names else values
    assert_array_equal(data.values.reshape(len(data), -1), expected)
    if names:
        assert (data.channels, data.units) == (names, (unit,) * len(names) if unit else None)
        labels = next(
            csv.reader(Path(path).read_text().split("\n"), delimiter=",\t"["tsv" in path])
        )
        assert not any(label.lstrip().startswith(tuple("=+-@")) for label in labels)
    if rate and len(data) > 1:
        assert data.rate == pytest.approx(rate, rel=1e-14)


def test_control_characters_are_escaped():
    data = read_text("a\x1b[2J (m\x07V\x9b),b\n1,2\n")
    assert (data.channels[0], data.units[0]) == (r"a\x1b[2J", r"m\x07V\x9b")
    assert_rejected("t.csv:c", r"it holds a\\x1b\[2J, b")


def test_excel():
    frame = pd.DataFrame({"time (s)": [0, 0.5, 1.5, 2], "a (mV)": [1.125, NAN, 3, 4], "b": 7})
    frame.to_excel("a.xlsx", index=False, startrow=2, startcol=1)
    data = io.read("a.xlsx")
    assert (data.rate, data.channels, data.units) == (2, ("a", "b"), ("mV", ""))
    assert_array_equal(io.read("a.xlsx:a").values, [1.125, NAN, NAN, 3, 4])
    with pd.ExcelWriter("b.xlsx") as writer:
        pd.DataFrame({"note": ["text"]}).to_excel(writer, sheet_name="notes", index=False)
        frame.to_excel(writer, sheet_name="one")
        pd.DataFrame(CLEAN).to_excel(writer, sheet_name="two")
        pd.DataFrame({"a": [1, "=A2"]}).to_excel(writer, sheet_name="formula")
    assert_array_equal(io.read("b.xlsx:two").values, CLEAN)
    assert_array_equal(io.read("b.xlsx:one/b").values, [7, 7, NAN, 7, 7])
    assert_rejected("b.xlsx", "sheets one, two")
    assert_rejected("b.xlsx:formula", "row 3 has a formula without a result")


def test_a_sparse_excel_sheet_is_rejected_by_size():
    workbook = openpyxl.Workbook()
    workbook.active["XFD1"] = workbook.active["A1000000"] = 1
    workbook.save("a.xlsx")
    assert_rejected("a.xlsx", "too many for its size")


SAMPLE_INDICES = [0, 1, 2, 3, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("name", "format_time", "rate"),
    [
        ("time (milliseconds)", lambda index: 4 * index, 250),
        ("Time in ms", lambda index: 4 * index, 250),
        ("Time (minutes)", lambda index: index / 2, 1 / 30),
        ("time (days)", lambda index: 45000.5 + index / 86400, 1),
        ("timestamp", lambda index: 45000.5 + index / 86400, None),
        ("timestamp", lambda index: 1_700_000_000_000 + 4 * index, None),
        ("timestamp", lambda index: 1_700_000_000 + index / 4, 4),
        ("", lambda index: f"2024-01-01 10:00:0{index}", 1),
        ("Date", lambda index: f"1/2/2024 10:0{index}", 1 / 60),
        ("time", lambda index: f"{(9 + index) % 12 + 1}:00:00 {'AP'[index > 1]}M", 1 / 3600),
        ("time", lambda index: f"23:59:5{7 + index}" if index < 3 else f"0:00:0{index - 3}", 1),
    ],
)
def test_time_notations_give_the_gap_and_no_wrong_rate(name, format_time, rate):
    rows = [f"{format_time(index)},{index}.5\n" for index in SAMPLE_INDICES]
    data = read_text(f"{name},v\n{''.join(rows)}")
    assert_array_equal(data.values, [0.5, 1.5, 2.5, 3.5, np.nan, np.nan, 6.5, 7.5, 8.5, 9.5])
    assert data.rate == pytest.approx(rate)


@pytest.mark.parametrize("cell", ["#####", "#GETTING_DATA"])
def test_error_cell_in_the_first_column_is_not_a_comment(cell):
    assert_array_equal(
        read_text(f"a,b\n1,2\n{cell},3\n5,4\n").values, [[1, 2], [np.nan, 3], [5, 4]]
    )


def test_units_row_of_dashes_keeps_the_names():
    data = read_text("time,a,b\n,-,-\n0,1.5,2\n0.5,2.5,3\n")
    assert (data.rate, data.channels, data.units) == (2, ("a", "b"), None)


def test_fortran_exponent_of_three_digits_has_no_letter():
    assert_array_equal(read_text("0.5-100 2.0\n0.25+101 1.0\n").values, [[5e-101, 2], [2.5e100, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("36,1\n36,4\n37,0\n" * 4, "one number or two"),
        (pd.Series([995, 1011, 987, 1002, 990]).to_csv(index=False), "pandas"),
        ("id,a\ns1,2\ns2,4\ns3,8\nOverall mean:,4.67\n", "statistics"),
        ("id,a\ns1,2\ns2,4\ns3,9\nDurchschnitt,5\n", "means"),
        (pd.Series([True, False, True], name="mask").to_csv(), "index of pandas"),
        ("t,a\n0,2\n1,4\n2,6\n,12\n", "no time"),
    ],
)
def test_possible_header_footer_or_decimal_comma_is_not_read_as_data(text, message):
    with pytest.raises(io.FileError, match=message):
        read_text(text)


@pytest.mark.parametrize("values", [[[36, 1], [36, 4]] * 6, [0, 995, 1011, 987, 1002, 990]])
def test_written_integers_are_not_ambiguous(values):
    io.write("t.csv", np.array(values))
    assert_array_equal(io.read("t.csv").values, values)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_numbers_are_written_as_repr_and_read_as_float(monkeypatch, thread_count):
    monkeypatch.setattr(native, "get_thread_count", lambda: thread_count)
    rng = np.random.default_rng(thread_count)
    any_bits = rng.integers(1 << 64, size=6000, dtype=np.uint64).view(float)
    scaled = rng.normal(size=24_000) * 10.0 ** rng.integers(-9, 19, 24_000)
    corners = [0.0, -0.0, 1e-4, 1e16, 1e15, 5e-324, np.inf, -np.inf, np.nan, 1e23]
    values = np.r_[any_bits, scaled, corners].reshape(-1, 5)
    io.write("t.csv", values)
    lines = [",".join(map(repr, row)) for row in values.tolist()]
    assert Path("t.csv").read_text().splitlines() == lines
    assert_array_equal(io.read("t.csv").values, values)

    # The first 19 digits of a midpoint of two doubles are the hardest to round.
    midpoints = [(Decimal(x) + Decimal(np.nextafter(x, 0))) / 2 for x in scaled[:8000].tolist()]
    cells = [f"{x:{form}}" for x in midpoints for form in (".18e", ".25e", "+.9f", ".3E")]
    cells += ["9007199254740993", "9007199254740995", ".5", "5.", "1e0005", "0" * 30 + "1"] * 2
    rows = np.reshape(cells, (-1, 4))
    layout = Layout(";", ",", 0, 4, [0, 1, 2, 3], [], [])
    text = "\n\n".join(map(" ; ".join, rows)).replace(".", ",")
    assert_array_equal(
        parse_plain_lines(text.encode(), layout, True).ravel(), list(map(float, cells))
    )


@pytest.mark.parametrize(
    "line",
    [
        ",",
        "1",
        "1,2,",
        "1,2 3",
        "1\r,2",
        "1,--2",
        "1,2e",
        "1,-",
        "1,.",
        "1,nan(1)",
        "1,0x1",
        "1,1e999",
    ],
)
def test_native_parser_leaves_other_lines_to_python(line):
    layout = Layout(",", ".", 0, 2, [0, 1], [], [])
    assert_array_equal(parse_plain_lines(b"1,\r\n,2", layout, True), [[1, np.nan], [np.nan, 2]])
    assert parse_plain_lines(f"1,2\n{line}".encode(), layout, True) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "\xe9t\xe9\r\ntime (s);a (\xb5V)\r\n0;1,5\r\n0,5;\r\n1;3\r\n",
        '"a\nb",c\n1.5,2\n3,4\n5,6\n',
        "a,b\r1.5,2\r3,4\n5,6\n",
        "a\n1.5\n\n2.5\n\n3.5\n\n",
        "1.5\t2\n3\t4\nEnd of the run\n",
    ],
)
def test_large_files_are_read_as_small_ones(monkeypatch, text, encoding):
    def read_fields():
        try:
            data = read_text(text, encoding)
        except io.FileError as error:
            return str(error)
        return data.values.tobytes(), data.shape, data.rate, data.units, data.channels

    expected = read_fields()
    monkeypatch.setattr(table, "_MAX_COPIED_BYTES", 0)
    assert read_fields() == expected
