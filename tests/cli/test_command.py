"""Startup, the demo, option values and error reporting."""

import dataclasses
import math
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import quasisum as qs
from quasisum.cli import _demo, _option_values, _run
from support.datasets import POINT_RULE_NAMES
from support.shell import (
    ONE_STEP,
    make_series,
    read_output,
    read_summary,
    run_expecting_error,
    run_expecting_success,
    save_table,
)

OPTIONAL_MODULES = [
    "polars",
    "narwhals",
    "pandas",
    "pyarrow",
    "scipy",
    "matplotlib",
    "tqdm",
    "python_calamine",
    "xlsxwriter",
]


def run_without_modules(modules, *arguments):
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules}));"
        "runpy.run_module('quasisum', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("demo", "Simulated data"), ("--version", qs.__version__), ("run --help", "power:p=")],
)
def test_demo_help_and_version_need_only_numpy(arguments, expected):
    result = run_without_modules(OPTIONAL_MODULES, *arguments.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert expected in result.stdout


@pytest.mark.parametrize("module", ["polars", "matplotlib"])
def test_missing_extra_error_shows_install_command(module):
    result = run_without_modules(
        [module], "run", save_table(make_series()), "--target", "y", "--report", "r.html"
    )
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert 'pip install "quasisum[cli]"' in result.stderr


def test_demo_sum_equals_bayes_and_bounds_hold():
    demo = read_summary("demo --rounds 200 --seed 3")
    forecasts, outcomes = _demo.simulate_forecasts(200, 3)
    evidence = forecasts[np.arange(200), :, outcomes].prod(axis=0).mean()
    assert demo["runs"]["sum"]["learner"] == pytest.approx(-math.log(evidence), rel=1e-10)
    assert [run["eta"] for run in demo["runs"].values()] == [2, 1, 0.5, 0.001, 1]
    assert all(run["learner"] <= run["bound"] * (1 + 1e-12) for run in demo["runs"].values())
    assert demo == read_summary("demo --rounds 200 --seed 3") != read_summary("demo --rounds 200")


@pytest.mark.parametrize("rule", POINT_RULE_NAMES)
def test_run_matches_aggregator_for_each_rule(rule):
    table = make_series()
    expected = qs.Aggregator("square", rule=rule).run(table[["a", "b"]].to_numpy(), table["y"])
    result = read_output(f"run {save_table(table)} {ONE_STEP} --rule {rule}")
    np.testing.assert_allclose(result["combined"], expected.predictions, rtol=1e-10)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("AA:0.5,substitution=mean", qs.rules.AA(0.5, "mean")),
        ("fixed-share:alpha=0.1,gradient=false", qs.rules.FixedShare(alpha=0.1, gradient=False)),
        ("ewa:eta=none", qs.rules.EWA()),
        ("power:2", qs.generators.Power(2)),
        ("square:bounds=-1,1e3", qs.losses.Square((-1, 1000))),
        ("pinball:0.9", qs.losses.Pinball(0.9)),
        ("pinball:0.1,0.9,pool=linear", qs.losses.Pinball([0.1, 0.9], pool="linear")),
        ("crps:0,1,2", qs.losses.CRPS([0, 1, 2])),
    ],
)
def test_definition_text_round_trips(text, expected):
    families = (qs.rules.Rule, qs.generators.Generator, qs.losses.Loss)
    family = next(family for family in families if isinstance(expected, family))
    assert _option_values.parse_definition(family, text) == expected
    assert (
        _option_values.parse_definition(family, _option_values.format_definition(expected))
        == expected
    )


def test_rule_option_lists_registered_rule(monkeypatch):
    monkeypatch.setattr(qs.rules.Rule, "_registry", dict(qs.rules.Rule._registry))

    @dataclasses.dataclass(frozen=True)
    class NewRule(qs.rules.EWA):
        name: ClassVar[str] = "new_rule"
        scale: float = 1

    assert "scale=1" in run_expecting_success("run --help").stdout
    assert (
        read_summary(f"run {save_table(make_series())} {ONE_STEP} --rule new_rule:scale=3")["rule"]
        == "new_rule:scale=3"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--target"),
        ("--target yy", "did you mean 'y'"),
        ("--target y --rule best", "choose from aa"),
        ("--target y --rule boa:eta=1", "its settings are gradient, forget"),
        ("--target y --rule ewa:-1", "eta"),
        ("--target y --loss pinball:0.1,0.9,shared=no", "true or false"),
        ("--target y --generator power", "power:p="),
        ("--target y --loss pinball", "pinball:levels="),
        ("--target y --rule ridge --loss absolute", "square loss"),
        ("--target y --delay -1", "non-negative integer"),
        ("--target y --lag 2", "2d"),
        ("--target y --lag 2x", "--lag"),
        ("--target y --steps-ahead 0", "--steps-ahead"),
        ("--target y --steps-ahead 2 --delay 1", "not allowed with"),
        ("--target y --encoding base64", "text codec"),
        ("--target y --overwrite", "needs --state"),
        ("--target y --prior a", "a=3,b=1"),
        ("--target y --experts a,c", "no column 'c'"),
        ("--target y --experts y,a", "the target or a key"),
        ("--target y --exclude c", "no column 'c'"),
        ("--target y --exclude a,b", "needs a numeric column"),
        ("--target y --weights", "need --out"),
        ("--target y --out out.json", ".parquet"),
        ("--target y --out nowhere/out.csv", "directory"),
        ("--target y --out - --json", "standard output"),
        ("--target y --output-column a", "already has 'a'"),
    ],
)
def test_run_raises_on_invalid_option(options, cause):
    assert cause in run_expecting_error(f"run {save_table(make_series())} --cutoff none {options}")


@pytest.mark.parametrize(
    "options", ["--out in.csv", "--report ./in.csv", "--out link.csv", "--out x --report x"]
)
def test_run_raises_on_colliding_paths(options):
    before = Path(save_table(make_series())).read_bytes()
    Path("link.csv").hardlink_to("in.csv")
    assert "would overwrite" in run_expecting_error(f"run in.csv {ONE_STEP} {options}")
    assert Path("in.csv").read_bytes() == before


def test_json_is_strict_with_infinite_and_unknown_losses():
    Path("in.csv").write_text("y,a,b,late\n1,0,0.5,\n0,0.5,0.5,\n,0.5,0.5,0.5\n")
    models = read_summary(f"run in.csv {ONE_STEP} --loss log:0 --rule aa")["models"]
    assert [model["mean_loss"] for model in models] == [
        "Infinity",
        pytest.approx(math.log(2)),
        None,
    ]


def test_progress_bar_requires_terminal(monkeypatch, capsys):
    monkeypatch.setattr(_run, "PROGRESS_BAR_DELAY_SECONDS", 0)
    assert run_expecting_success(f"run {save_table(make_series())} {ONE_STEP}").stderr == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert qs.cli.main(["run", "in.csv", *ONE_STEP.split()]) == 0
    assert "/30.0" in capsys.readouterr().err


def test_run_is_silent_on_broken_pipe():
    command = [
        sys.executable,
        "-m",
        "quasisum",
        "run",
        save_table(make_series()),
        *ONE_STEP.split(),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--out", "-"], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
