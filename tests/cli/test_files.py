"""File formats: an ordinary export equals a clean file, and a damaged one is an error."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
from compression import zstd
from datetime import date
from pathlib import Path

import pandas as pd
import pytest
import python_calamine
import xlsxwriter

from support.shell import (
    ONE_STEP,
    make_series,
    read_output,
    read_summary,
    run_expecting_error,
    run_expecting_success,
    save_table,
)

POINTS = "date,y,a,b\n2024-01-01,1,2,0.5\n2024-01-02,2,3,1.5\n2024-01-03,3,2.5,4\n"
CLASSES = (
    "date,y,a_dry,a_wet,b_dry,b_wet\n"
    "2024-01-01,dry,0.8,0.2,0.4,0.6\n2024-01-02,wet,0.3,0.7,0.5,0.5\n"
)
QUANTILES = "date,y,a_0.1,a_0.9,b_0.1,b_0.9\n2024-01-01,2,1.5,3,0.5,6\n2024-01-02,3,2.5,4,1,7.5\n"
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def replace_in_body(text, old, new):
    header, body = text.split("\n", 1)
    return f"{header}\n{body.replace(old, new)}"


EXPORTS = {
    "crlf_bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed_line_ends": lambda text: text.replace("\n", "\r\n", 2).rstrip(),
    "blank_lines": lambda text: "\n" + text.replace("\n", "\n\n \t\n,,\n"),
    "title": lambda text: f"Sales report,,,\nExported,2024-02-01\n\n{text}",
    "sep_line": lambda text: "sep=:\n" + text.replace(",", ":"),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", " | "),
    "spaces": lambda text: text.replace(",", ", "),
    "quotes": lambda text: '"' + text.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "trailing_separator": lambda text: replace_in_body(text, "\n", ",\n"),
    "decimal_comma": lambda text: replace_in_body(text.replace(",", ";"), ".", ","),
    "upper_case": lambda text: text.replace("date,y", "DATE,Y"),
}


def run_file(content, options="", name="in.csv"):
    """Return the columns that the command adds."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_output(f"run {name} {ONE_STEP} {options}").filter(like="combined").to_dict("list")


def build_workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "dd/mm/yy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return buffer.getvalue()


POINT_ROWS = [
    ["date", "y", "a", "b"],
    [date(2024, 1, 1), 1, 2, 0.5],
    [date(2024, 1, 2), 2, 3, 1.5],
    [date(2024, 1, 3), 3, 2.5, 4],
]


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(
    ("text", "loss"),
    [(POINTS, "square"), (CLASSES, "log"), (QUANTILES, "pinball")],
    ids=["points", "classes", "quantiles"],
)
def test_export_equals_clean_file(text, loss, export):
    assert run_file(EXPORTS[export](text), f"--loss {loss}") == run_file(text, f"--loss {loss}")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (f"y,1,2,3\n{POINTS}", "--skip-rows 1"),
        (f"{POINTS}Total,6,7.5,6\nEnd of report\n", "--skip-footer 2"),
        (POINTS.replace(",", " "), "--separator ' '"),
        (POINTS.encode("utf-16"), "--encoding utf-16"),
        (POINTS.replace("b", "€").encode("cp1252"), "--encoding windows-1252"),
        (POINTS.replace("b", "表").encode("shift_jis"), "--encoding shift_jis"),
    ],
)
def test_input_option_reads_file(content, options):
    assert run_file(content, options, "in[1].csv") == run_file(POINTS)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234.5", "987", "12,345"], "", [1234.5, 987, 12345]),
        (["1.234,5", "987", "12.345"], "", [1234.5, 987, 12345]),
        (["1\u00a0234,5", "1'000", "0,125"], "", [1234.5, 1000, 0.125]),
        (["1,234", "1,25", "1,5E+03"], "", [1.234, 1.25, 1500]),
        (["12,34,567", "1,000"], "", [1234567, 1000]),
        (["\u22121.5", "(2.5)", "3.5-", "\uff14.5", "$5.50"], "", [-1.5, -2.5, -3.5, 4.5, 5.5]),
        (["1,375E+03"], "", [1375]),
        (["12.5%", "7 %"], "", [0.125, 0.07]),
        (["1.234", "987"], "--decimal ,", [1234, 987]),
        (["1.234", "987"], "--decimal .", [1.234, 987]),
        (["1,234", "987"], "--decimal .", [1234, 987]),
    ],
)
def test_formatted_numbers_have_expected_values(cells, options, expected):
    content = "y;a\n" + "".join(f"1;{cell}\n" for cell in cells)
    assert run_file(content, f"--experts a {options}")["combined"] == expected


def test_other_column_disambiguates_decimal_mark():
    assert run_file("y;a\n1200,5;1.234\n", "--experts a")["combined"] == [1234]


def test_columns_may_differ_in_decimal_mark():
    assert run_file('y,a,b\n1,"1,5",2.5\n')["combined"] == [2]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_and_verified(suffix):
    compress, name = COMPRESSORS[suffix], f"in.csv.{suffix}"
    data = compress(POINTS[:30].encode()) + compress(POINTS[30:].encode())
    assert run_file(data, name=name) == run_file(POINTS)
    second_offset = len(compress(POINTS[:30].encode()))
    for damaged in (data[:-5], data[:second_offset] + b"?" + data[second_offset + 1 :]):
        Path(name).write_bytes(damaged)
        assert "corrupt or truncated" in run_expecting_error(f"run {name} {ONE_STEP}")


def test_gzip_raises_on_incorrect_checksum():
    Path("in.csv.gz").write_bytes(gzip.compress(POINTS.encode(), 0).replace(b"2.5", b"9.5"))
    assert "CRC" in run_expecting_error(f"run in.csv.gz {ONE_STEP}")


def test_zip_archive_must_hold_one_file():
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("first.csv", POINTS)
    assert run_file(Path("in.zip").read_bytes(), name="in.zip") == run_file(POINTS)
    with zipfile.ZipFile("in.zip", "a") as archive:
        archive.writestr("second.csv", POINTS)
    assert "'first.csv', 'second.csv'" in run_expecting_error(f"run in.zip {ONE_STEP}")


@pytest.mark.parametrize(
    ("data", "option"),
    [(POINTS.encode(), ""), (gzip.compress(POINTS.encode()), "--format csv.gz")],
    ids=["csv", "gzip"],
)
def test_run_reads_standard_input(data, option, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    actual = read_output(f"run - {ONE_STEP} {option}")["combined"].to_list()
    assert actual == run_file(POINTS)["combined"]


def test_workbook_equals_csv():
    data = build_workbook(Notes=[["See the next sheet"]], Data=[["Sales"], [], *POINT_ROWS])
    assert run_file(data, name="in.xlsx") == run_file(POINTS)


def test_workbook_numbers_ignore_decimal_mark_of_text_cells():
    data = build_workbook(Data=[["y", "a", "b"], [1, 1.125, "1,375e0"]])
    assert run_file(data, name="in.xlsx")["combined"] == [1.25]


def test_workbook_with_two_tables_needs_sheet():
    data = build_workbook(Old=POINT_ROWS[:2], New=POINT_ROWS)
    assert run_file(data, "--sheet New", "in.xlsx") == run_file(POINTS)
    assert "--sheet" in run_expecting_error(f"run in.xlsx {ONE_STEP}")
    Path("in.xlsx").write_bytes(data[:-50])
    assert "not a valid workbook" in run_expecting_error(f"run in.xlsx {ONE_STEP}")


@pytest.mark.parametrize("series_id", ["=A1", "@home", "-A1", "+1+1"])
def test_csv_output_escapes_formulas_and_ids_round_trip(series_id):
    notes = ["-1,5", "'=A1", "'quoted'"]
    table = make_series(3).assign(unique_id=series_id, **{"=note": notes})
    options = f"{ONE_STEP} --experts a,b"
    path = save_table(table, "in.parquet")
    result = run_expecting_success(f"run {path} {options} --out out.csv --state job.npz")
    assert "leading apostrophe" in result.stderr
    output = pd.read_csv("out.csv")
    assert output["unique_id"].to_list() == [f"'{series_id}"] * 3
    assert output["'=note"].to_list() == ["-1,5", "''=A1", "'quoted'"]
    assert read_summary("observe out.csv --state job.npz")["repeated"] == 3
    run_expecting_success(f"run out.csv {options} --output-column second --out out.parquet")
    assert pd.read_parquet("out.parquet")["=note"].to_list() == notes


def test_title_with_a_date_and_a_number_is_skipped():
    table = make_series()
    Path("export.csv").write_text(
        f"Report,2024\nExported,2024-05-01,12\n\n{table.to_csv(index=False)}"
    )
    expected = read_output(f"run {save_table(table)} {ONE_STEP}")
    pd.testing.assert_frame_equal(read_output(f"run export.csv {ONE_STEP}"), expected)


def test_workbook_output_keeps_text():
    notes = ["=1+1", "{=A1}", "007"]
    path = save_table(make_series(3).assign(**{"=note": notes}))
    run_expecting_success(f"run {path} {ONE_STEP} --experts a,b --out out.xlsx")
    header, *rows = (
        python_calamine.load_workbook("out.xlsx")
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )
    assert header == ["date", "y", "a", "b", "=note", "combined"]
    assert [row[4] for row in rows] == notes
    assert rows[0][:2] == [date(2024, 1, 1), pytest.approx(make_series(3)["y"][0])]


def test_parquet_output_keeps_types():
    table = make_series().assign(shop="06", flag=True, a=lambda t: t["a"].astype("float32"))
    table["date"] = table["date"].dt.tz_localize("Europe/Paris")
    run_expecting_success(f"run {save_table(table, 'in.parquet')} {ONE_STEP} --out out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").drop(columns="combined"), table)
    run_expecting_success(f"run {save_table(table)} {ONE_STEP} --out out.parquet")
    columns = ["shop", "y", "date"]
    assert (
        pd.read_parquet("out.parquet").loc[0, columns].to_list() == table.loc[0, columns].to_list()
    )


def test_names_that_differ_in_case_are_distinct_columns():
    Path("in.csv").write_text("Y,y,b\n9,1,2\n")
    summary = read_summary("run in.csv --target y")
    assert (summary["target"], summary["experts"]) == ("y", ["Y", "b"])


def test_row_starting_with_hash_is_data():
    Path("in.csv").write_text("y,a,b\n#N/A,2,3\n1,2,3\n4,5,6\n")
    summary = read_summary("run in.csv --target y")
    assert (summary["rows"], summary["scored"]) == (3, 2)


def test_quoted_line_break_is_preserved_and_counted():
    content = 'y,a,b,note\n1,2,3,"two\nlines"\n1,2,3,5" pipe\n'
    Path("in.csv").write_text(content)
    assert read_output("run in.csv --target y")["note"].to_list() == ["two\nlines", '5" pipe']
    Path("in.csv").write_text(f"{content}\n1,x2,3,\n")
    assert "column 'a', line 6" in run_expecting_error("run in.csv --target y")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("date,y,a,b\n", "no rows"),
        ("1,0.5,0.5\n0,0.2,0.3\n", "add a header row"),
        (POINTS.replace("2,3,1.5", "2,3"), "line 3 has 3 fields"),
        (POINTS.replace("2,3,1.5", "2,3,1,5"), "line 3 has 5 fields"),
        (POINTS + POINTS, "line 5 is a second header"),
        (POINTS + "date,y,a,b,c\n" + "2024-01-04,1,2,3,4\n" * 9, "line 5 has 5 fields"),
        (POINTS.replace(",b", ",a"), "2 columns are named 'a'"),
        (POINTS.replace("1.5", '"1.5'), "line 3 has an unbalanced quote"),
        (POINTS + "Total,6,7.5,6\n", "line 5: 'Total'"),
        ("item,y,a,b\nx,1,2,3\nz,2,3,4\nTotal,3,5,7\n", "--skip-footer 1"),
        (POINTS.replace("2024-01-02", ""), "line 3: the time is empty"),
        (POINTS.replace("b", "*"), "rename it"),
        (POINTS.replace("1.5", "inf"), "'b' at date=2024-01-02"),
        ('y,a,b\n987,"1,234",990\n', "--decimal"),
        ("y;a;b\n987;1.234;990\n", "--decimal"),
        (POINTS.replace("b", "é").encode("latin-1"), "--encoding"),
        (POINTS.encode("utf-16"), "--encoding"),
        (POINTS.encode("utf-16-le"), "--encoding"),
    ],
)
def test_invalid_file_error_names_cause(content, cause):
    Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in run_expecting_error(f"run in.csv {ONE_STEP} --out out.csv")
    assert not Path("out.csv").exists()
