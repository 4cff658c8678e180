"""`quasisum run` matches the library, and never looks ahead."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum.cli._output import format_settings
from support.shell import (
    ONE_STEP,
    make_cross_validation,
    make_series,
    read_output,
    read_summary,
    save_table,
)


def run_aggregator(table, delay=0, loss="square", **settings):
    aggregator = qs.Aggregator(loss, **settings)
    return aggregator.run(table[["a", "b"]].to_numpy(), table["y"].to_numpy(), delay=delay)


@pytest.mark.parametrize("delay", [0, 2, 100])
@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_run_processes_by_time_and_writes_in_table_order(name, delay):
    table = make_series(45).drop([3, 4, 20]).reset_index(drop=True)
    shuffled = table.sample(frac=1, random_state=1)
    result = read_output(f"run {save_table(shuffled, name)} --target y --delay {delay}")
    assert_allclose(
        result["combined"], run_aggregator(table, delay).predictions[shuffled.index], 1e-10
    )


@pytest.mark.parametrize("delay", [0, 2])
def test_run_uses_table_order_without_time(delay):
    table = make_series().drop(columns="date")
    result = read_output(f"run {save_table(table)} --target y --delay {delay}")
    assert_allclose(result["combined"], run_aggregator(table, delay).predictions, 1e-10)


def test_lag_delays_outcomes_by_duration():
    result = read_output(f"run {save_table(make_series())} --target y --lag 2d")
    assert_allclose(result["combined"], run_aggregator(make_series(), 2).predictions, 1e-10)


def test_delay_counts_rows_per_series():
    parts = [make_series(20, seed).assign(shop=f"s{seed}") for seed in (0, 1)]
    parts[1]["date"] += pd.Timedelta(hours=5)
    path = save_table(pd.concat(parts))
    result = read_output(f"run {path} --target y --id shop --by shop,horizon --delay 3")
    expected = np.concatenate([run_aggregator(part, 3).predictions for part in parts])
    assert_allclose(result["combined"], expected, 1e-10)


def test_named_rule_learns_weights_per_series_and_horizon():
    table = make_cross_validation()
    result = read_output(f"run {save_table(table)} --target y --loss square --rule boa")
    for (_, lead), part in table.groupby(["unique_id", table["ds"] - table["cutoff"]]):
        part = part.sort_values("ds")
        expected = run_aggregator(part, lead.days - 1, rule="boa").predictions
        assert_allclose(result["combined"][part.index], expected, 1e-10)


@pytest.mark.parametrize(("option", "by"), [("horizon", ["horizon"]), ("none", [])])
def test_by_shares_weights(option, by):
    table = make_cross_validation()
    result = read_output(f"run {save_table(table)} --target y --by {option}")
    assert_allclose(result["combined"], qs.Panel("square", by=by).backtest(table)["combined"])


def test_options_and_summary_match_aggregator():
    options = "--loss absolute --generator power:2 --rule ewa:0.1,forget=0.1 --prior a=1,b=3"
    table = make_series()
    settings = {"generator": qs.generators.Power(2), "rule": qs.rules.EWA(0.1, forget=0.1)}
    run = run_aggregator(table, loss="absolute", prior=[1, 3], **settings)
    result = read_output(f"run {save_table(table)} {ONE_STEP} {options} --weights --losses")
    assert_allclose(result["combined"], run.predictions, 1e-10)
    assert_allclose(result["combined_loss"], abs(result["combined"] - table["y"]), 1e-10)
    assert result["combined_weight_b"][0] == pytest.approx(0.75)
    summary = read_summary(f"run in.csv {ONE_STEP} {options}")
    assert summary["mean_loss"] == pytest.approx(np.sqrt(np.mean(run.losses**2)))
    errors = table["b"] - table["y"]
    assert summary["models"][1]["mean_loss"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_certificate_matches_aggregator():
    table, loss = make_series(), qs.losses.Square((0, 100))
    aggregator = qs.Aggregator(loss, rule="aa")
    aggregator.run(table[["a", "b"]], table["y"])
    certificate = read_summary(f"run {save_table(table)} {ONE_STEP} --loss square:0,100 --rule aa")[
        "certificate"
    ]
    expected = aggregator.certificate()
    assert certificate == pytest.approx({"learner": expected.learner, "bound": expected.bound})


@pytest.mark.parametrize("loss", ["pinball", "pinball:0.1,0.5,0.9"])
@pytest.mark.parametrize("names", [("_0.1", "_0.5", "_0.9"), ("-lo-80", "", "-hi-80")])
def test_quantile_columns_match_aggregator(names, loss):
    base = make_series()
    forecasts = base[["a", "b"]].to_numpy()[:, :, None] + [-2, 0, 2]
    columns = {
        m + name: forecasts[:, n, k] for n, m in enumerate("ab") for k, name in enumerate(names)
    }
    table = base[["date", "y"]].assign(**columns, price=2.5)
    expected = (
        qs.Aggregator(qs.losses.Pinball([0.1, 0.5, 0.9])).run(forecasts, base["y"]).predictions
    )
    result = read_output(f"run {save_table(table)} {ONE_STEP} --loss {loss}")
    assert_allclose(result[["combined_0.1", "combined", "combined_0.9"]], expected, 1e-10)
    summary = read_summary(f"run in.csv {ONE_STEP} --loss {loss} --experts a")
    assert (summary["experts"], len(summary["kept"])) == (["a"], 4)
    assert list(read_summary(f"run in.csv {ONE_STEP} --loss {loss}")["kept"]) == ["price"]


@pytest.mark.parametrize("labels", [("rain", "sun", "None"), ("0", "1", "2"), ("01", "02", "03")])
def test_classes_are_matched_by_name(labels):
    rng = np.random.default_rng(0)
    forecasts, y = rng.dirichlet([1, 1, 1], (20, 2)), rng.integers(3, size=20)
    columns = {
        f"{m}_{labels[k]}": forecasts[:, n, k] for k in (2, 0, 1) for n, m in enumerate("ab")
    }
    table = pd.DataFrame({"sky": np.array(labels)[y], **columns})
    result = read_output(f"run {save_table(table)} --target sky --loss brier")
    expected = qs.Aggregator("brier").run(forecasts, y).predictions
    assert_allclose(result[[f"combined_{label}" for label in labels]], expected, 1e-9)


@pytest.mark.parametrize(
    ("outcomes", "option"),
    [([1, 1, "NA"], ""), (["TRUE", "TRUE", ""], ""), (["y", "y", ""], "--classes n,y")],
)
def test_binary_classes_take_one_column_per_model(outcomes, option):
    table = pd.DataFrame({"won": outcomes, "a": 0.8, "b": 0.2})
    result = read_output(f"run {save_table(table)} --target won --loss log --rule aa {option}")
    assert_allclose(result["combined"], [0.5, 0.68, 0.52 / 0.68])


def test_class_outcome_ignores_letter_case():
    columns = {"A Rain": 0.8, "A Sun": 0.2, "B Rain": 0.2, "B Sun": 0.8}
    table = pd.DataFrame({"sky": ["rain", "RAIN", "sun"], **columns})
    result = read_output(f"run {save_table(table)} --target sky --loss log --rule aa")
    assert_allclose(result["combined_Rain"], [0.5, 0.68, 0.52 / 0.68])


def test_log_densities_need_no_target():
    table = pd.DataFrame(np.log([[0.8, 0.2], [0.8, 0.2]]), columns=["a", "b"])
    result = read_output(f"run {save_table(table)} --loss log_density --rule aa")
    assert_allclose(np.exp(result["combined"]), [0.5, 0.68])


def test_run_matches_aggregator_on_electric_load(shared):
    path = shared("data/electric_load.csv")
    table = pd.read_csv(path)
    run = qs.Aggregator("square").run(table.iloc[:, 2:], table["load"], delay=4)
    summary = read_summary(f"run {path} --target load --delay 4")
    assert summary["experts"] == list(table.columns[2:])
    assert summary["mean_loss"] == pytest.approx(run.losses.mean(), rel=1e-10)


def test_summary_counts_clipped_outliers():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(100 + rng.normal(size=(60, 6)), columns=["y", "a", "b", "c", "d", "e"])
    table.loc[[20, 30], "a"] *= 1000
    table.loc[40, "y"] *= 1000
    summary = read_summary(f"run {save_table(table)} --target y")
    assert (summary["clipped_forecasts"], summary["clipped_outcomes"]) == (2, 1)
    assert format_settings(summary)["clipped"] == "2 forecasts, 1 outcomes"
