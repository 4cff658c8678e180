"""The role that the command assigns to each column."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support.shell import (
    ONE_STEP,
    compute_combined,
    make_cross_validation,
    make_series,
    read_output,
    read_summary,
    run_expecting_error,
    run_expecting_success,
    save_table,
)


def test_run_excludes_keys_and_preserves_other_columns():
    others = {"year": 2024, "Store ID": 7, "horizon": 1, "fips": "06", "note": 'a, "b"', "gap": ""}
    save_table(make_series().assign(**others, last_year=50), index=True, float_format="%.2f")
    summary = read_summary(f"run in.csv {ONE_STEP} --out out.csv")
    assert summary["experts"] == ["a", "b", "last_year"]
    assert set(summary["kept"]) == {"", "year", "Store ID", "fips", "note", "gap"}
    before, after = (Path(name).read_text().splitlines() for name in ("in.csv", "out.csv"))
    assert [line.rpartition(",")[0].removeprefix('""') for line in after] == before
    assert "experts  a, b, last_year\n" in run_expecting_success(f"run in.csv {ONE_STEP}").stdout


def test_run_excludes_first_column_of_row_numbers():
    path = save_table(make_series().drop(columns="date").rename_axis("obs"), index=True)
    assert read_summary(f"run {path} --target y")["kept"] == {"obs": "row numbers"}


def test_run_accepts_model_with_key_name():
    table = make_series().rename(columns={"a": "week", "b": "h"})
    assert read_summary(f"run {save_table(table)} {ONE_STEP}")["experts"] == ["week", "h"]
    save_table(table.round({"week": 0, "h": 0}))
    assert read_summary(f"run in.csv {ONE_STEP} --experts week,h")["experts"] == ["week", "h"]


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "NaN", " null"])
def test_missing_marker_makes_expert_sleep(marker):
    table = make_series().astype({"a": object})
    table.loc[5, "a"] = marker
    assert compute_combined(table)[5] == pytest.approx(table["b"][5])
    assert [m["rounds"] for m in read_summary(f"run in.csv {ONE_STEP}")["models"]] == [29, 30]


@pytest.mark.parametrize("column", ["y", "a"])
@pytest.mark.parametrize("cell", ["5O.1", "#DIV/0!", "50,1", "50,123", "45%"])
def test_invalid_cell_error_reports_column_and_line(column, cell):
    table = make_series().astype({column: object})
    table.loc[5, column] = cell
    message = run_expecting_error(f"run {save_table(table)} {ONE_STEP}")
    assert f"column '{column}', line 7: '{cell}'" in message
    if column == "a":
        assert read_summary(f"run in.csv {ONE_STEP} --exclude a")["experts"] == ["b"]


@pytest.mark.parametrize("values", [9000.5, make_series()["y"]], ids=["far", "copy"])
def test_implausible_model_is_error_unless_listed(values):
    command = f"run {save_table(make_series().assign(c=values))} {ONE_STEP}"
    message = run_expecting_error(command)
    assert all(part in message for part in ("'c'", "--exclude", "--experts"))
    assert read_summary(f"{command} --exclude c")["experts"] == ["a", "b"]
    assert read_summary(f"{command} --experts a,b,c")["experts"] == ["a", "b", "c"]


def test_non_probability_column_error_shows_cell():
    Path("in.csv").write_text("cycle,y,polls,odds\n1996,1,0.7,0.6\n1996,0,0.4,0.2\n")
    message = run_expecting_error("run in.csv --target y --loss brier")
    assert all(part in message for part in ("'cycle'", "1996", "--exclude"))


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"c": ["failed"] * 25 + [50] * 5}, "'c' holds more text than numbers"),
        ({"store": ["x", "z"] * 15}, "if 'store' names several"),
        ({"unique_id": range(30)}, "nothing was learned"),
    ],
)
def test_run_warns_on_suspicious_column(columns, warning):
    path = save_table(make_series().assign(**columns))
    assert warning in run_expecting_success(f"run {path} {ONE_STEP}").stderr


def test_run_infers_only_column_that_distinguishes_series():
    table = pd.concat(make_series(10, seed).assign(shop=f"s{seed}") for seed in range(3))
    options = f"{ONE_STEP} --rule boa"
    expected = [x for seed in range(3) for x in compute_combined(make_series(10, seed), options)]
    assert compute_combined(table, options) == expected
    path = save_table(table.assign(city=table.shop))
    assert "perhaps 'shop', 'city'" in run_expecting_error(f"run {path} {ONE_STEP}")
    path = save_table(table.drop(columns="shop"))
    assert "date=2024-01-01" in run_expecting_error(f"run {path} {ONE_STEP}")


def test_run_finds_keys_by_alias_or_option():
    table = make_cross_validation()
    expected = compute_combined(table, "--target y")
    aliases = {"unique_id": "location", "ds": "Target Date", "cutoff": "forecast_date"}
    assert compute_combined(table.rename(columns=aliases), "--target y") == expected
    table = table.rename(columns={"unique_id": "u", "ds": "v", "cutoff": "w"})
    message = run_expecting_error(f"run {save_table(table)} --target y")
    assert "choose with --time and --cutoff" in message
    assert compute_combined(table, "--target y --id u --time v --cutoff w") == expected
    assert "--time" in run_expecting_error("run in.csv --target y --time none --cutoff w")


@pytest.mark.parametrize(
    "suffixes", [("-lo-80", "-median", "-hi-80"), ("-q-0.1", "-q-0.5", "-q-0.9")]
)
def test_pinball_reads_levels_from_library_conventions(suffixes):
    values = {"a": (1, 4, 7), "b": (3, 6, 11)}
    columns = {
        m + suffix: [x] for m in values for suffix, x in zip(suffixes, values[m], strict=True)
    }
    result = read_output(
        f"run {save_table(pd.DataFrame({'y': 5, **columns}))} --target y --loss pinball --rule mean"
    )
    np.testing.assert_allclose(
        result[["combined_0.1", "combined_0.5", "combined_0.9"]], [[2, 5, 9]]
    )


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("y,a,b\n1.5,1,2\n2.5,2,3\n", "--loss log", "measurements such as 1.5"),
        ("y,a,b\nrain,0.5,0.5\nsun,0.5,0.5\n", "", "--loss log"),
        ("y,a,b\nrain,0.5,0.5\nsun,0.5,0.5\n", "--loss log", "--classes"),
        ("t,model,value,y\n1,a,1,2\n1,b,3,2\n2,a,1,2\n2,b,3,2\n", "", "pivot"),
        ("model_id,output_type,output_type_id,value\na,quantile,0.5,3\n", "", "quasisum.hub"),
        (
            "location,output_type,output_type_id,value\n1,quantile,0.5,3\n",
            "--loss pinball",
            "quasisum.hub",
        ),
        ("location,type,quantile,value\n1,quantile,0.5,3\n", "--loss pinball", "quasisum.hub"),
    ],
)
def test_unusable_table_error_names_cause(content, options, cause):
    Path("in.csv").write_text(content)
    assert cause in run_expecting_error(f"run in.csv {ONE_STEP} {options}")


def test_unused_columns_still_identify_a_level():
    names = ["mean_a", "0.9_a", "b", "b-hi-80"]
    table = make_series(3)[["date", "y"]].assign(**dict.fromkeys(names, 50.5))
    summary = read_summary(f"run {save_table(table)} {ONE_STEP} --loss pinball:0.9")
    assert summary["experts"] == ["a", "b"]
