"""Runs the command in this process, and builds tables to run it on."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from quasisum.cli import main

# The options of a table whose target is `y` and whose forecasts are one step ahead.
ONE_STEP = "--target y --cutoff none"


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            status = main(shlex.split(arguments))
        except SystemExit as exit_request:
            status = exit_request.code
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def run_expecting_success(arguments):
    result = run_command(arguments)
    assert result.status == 0, result.stderr
    return result


def run_expecting_error(arguments):
    """Return the error message."""
    result = run_command(arguments)
    assert result.status in (1, 2), result.stdout
    *warnings, message = result.stderr.splitlines()
    assert not result.stdout
    assert message.startswith("quasisum: error: ")
    assert all(warning.startswith("quasisum: warning: ") for warning in warnings)
    return message


def read_summary(arguments):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    stdout = run_expecting_success(f"{arguments} --json").stdout
    return json.loads(stdout, parse_constant=reject_constant)


def read_output(arguments):
    return pd.read_csv(io.StringIO(run_expecting_success(f"{arguments} --out -").stdout))


def compute_combined(table, options=ONE_STEP, **save_options):
    path = save_table(table, **save_options)
    return read_output(f"run {path} {options}")["combined"].to_list()


def save_table(table, name="in.csv", **options):
    if name.endswith(".parquet"):
        table.to_parquet(name, index=False)
    else:
        table.to_csv(name, **{"index": False, **options})
    return name


def make_series(round_count=30, seed=0):
    rng = np.random.default_rng(seed)
    y = 50 + rng.normal(size=round_count).cumsum()
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=round_count), "y": y})
    return table.assign(
        **{name: y + noise * rng.normal(size=round_count) for name, noise in [("a", 1), ("b", 3)]}
    )


def make_cross_validation(round_count=12):
    """Return two series and two horizons in the layout of statsforecast."""
    parts = []
    for seed, name in enumerate(["06", "6"]):
        part = make_series(round_count, seed).rename(columns={"date": "ds"})
        for horizon in (1, 3):
            cutoff = part["ds"] - pd.Timedelta(days=horizon)
            parts.append(part.assign(unique_id=name, cutoff=cutoff, a=part["a"] + horizon))
    return pd.concat(parts).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Run each test in an empty directory."""
    monkeypatch.chdir(tmp_path)
