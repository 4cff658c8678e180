import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import quasisum as qs
from quasisum import hub
from support.hubs import (
    MODELS,
    ROUND_DATES,
    WEEK,
    compute_unweighted_mean,
    make_model_output,
    make_oracle_output,
    make_target_data,
    run_backtest,
    select_rows,
)
from support.tables import KINDS


@pytest.mark.parametrize("output_type", ["quantile", "pmf", "mean"])
def test_oracle_output_with_other_targets_equals_time_series(output_type):
    output = make_model_output(output_type)
    target_data = make_target_data(output)
    oracle = make_oracle_output(target_data, output_type)
    # Two observed categories for one date would be an error if the rows were validated.
    other = oracle.assign(target="severity", output_type_id="high", oracle_value=1.0)
    oracle = pd.concat(
        [
            oracle,
            oracle.assign(output_type="cdf", oracle_value=1.0),
            other,
            other.assign(output_type_id="low", oracle_value=2.0, location=None),
            other.assign(target_end_date=pd.NaT),
        ]
    )
    assert_frame_equal(run_backtest(output, oracle), run_backtest(output, target_data))


@pytest.mark.parametrize("output_type", ["quantile", "pmf"])
def test_oracle_output_is_matched_on_horizon(output_type):
    output = make_model_output(output_type)
    outputs = [select_rows(output, horizon=horizon) for horizon in (0, 1)]
    series = [make_target_data(part, seed=horizon) for horizon, part in enumerate(outputs)]
    oracle = pd.concat(
        make_oracle_output(data, output_type).assign(horizon=horizon)
        for horizon, data in enumerate(series)
    )
    result = run_backtest(output, oracle, rule="boa")
    for horizon in (0, 1):
        expected = run_backtest(outputs[horizon], series[horizon], rule="boa")
        assert_frame_equal(select_rows(result, horizon=horizon), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("null_targets", [["cases"], ["cases", "deaths"]])
def test_null_horizon_in_target_data_applies_to_all_horizons(kind, null_targets):
    outputs = [make_model_output(), make_model_output(target="deaths", horizons=(1,))]
    target_data = pd.concat(map(make_target_data, outputs), ignore_index=True)
    output = pd.concat(outputs, ignore_index=True)
    expected = run_backtest(output, target_data)
    target_data["horizon"] = np.where(target_data["target"].isin(null_targets), np.nan, 1)
    actual = run_backtest(KINDS[kind](output), KINDS[kind](target_data))
    assert_array_equal(actual["value"], expected["value"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("age_group", ["0-17", 17])
def test_null_task_id_is_matched_and_kept(kind, age_group):
    outputs = [make_model_output(), make_model_output(target="deaths", seed=1)]
    target_data = pd.concat(map(make_target_data, outputs), ignore_index=True)
    output = pd.concat(outputs, ignore_index=True)
    expected = run_backtest(output, target_data)
    for frame in (output, target_data):
        frame["age_group"] = frame["target"].map({"cases": age_group})
    actual = run_backtest(KINDS[kind](output), KINDS[kind](target_data))
    actual = actual if kind == "pandas" else actual.to_pandas()
    assert_array_equal(actual["value"], expected["value"])
    assert_array_equal(actual["age_group"].isna(), actual["target"] == "deaths")


@pytest.mark.parametrize("extra_columns", [{}, {"scenario_id": None}])
def test_outcome_applies_to_all_scenarios(extra_columns):
    outputs = {name: make_model_output(seed=seed) for seed, name in enumerate("AB")}
    output = pd.concat(frame.assign(scenario_id=name) for name, frame in outputs.items())
    target_data = make_target_data(output)
    result = run_backtest(output, target_data.assign(**extra_columns), rule="boa")
    for name, frame in outputs.items():
        expected = run_backtest(frame, target_data, rule="boa")
        assert_array_equal(select_rows(result, scenario_id=name)["value"], expected["value"])


@pytest.mark.parametrize("levels", [None, (0.1, 0.9)])
def test_backtest_raises_if_target_is_ambiguous(levels):
    cases = make_model_output()
    output = pd.concat([cases, make_model_output(labels=levels, target="deaths")])
    with pytest.raises(ValueError, match="no column 'target'"):
        run_backtest(output, make_target_data(cases).drop(columns="target"))


def test_backtest_raises_if_location_is_ambiguous():
    output = make_model_output()
    target_data = select_rows(make_target_data(output), location="01").drop(columns="location")
    with pytest.raises(ValueError, match="'location'"):
        run_backtest(output, target_data)


@pytest.mark.parametrize(
    "changes", [{"target": "deaths"}, {"target_end_date": "2020-01-04"}, {"location": "6"}]
)
def test_backtest_raises_if_no_outcome_matches(changes):
    output = make_model_output(locations=("06",))
    with pytest.raises(ValueError, match="no outcome"):
        run_backtest(output, make_target_data(output).assign(**changes))


def test_backtest_matches_numeric_location():
    output = make_model_output()
    target_data = make_target_data(output)
    actual = run_backtest(output, target_data.astype({"location": int}))
    assert_frame_equal(actual, run_backtest(output, target_data))


@pytest.mark.parametrize("has_target_column", [True, False])
@pytest.mark.parametrize("observed_index", [0, 1])
def test_backtest_warns_on_part_without_outcomes(has_target_column, observed_index):
    outputs = [make_model_output(), make_model_output("pmf", target="trend")]
    target_data = make_target_data(outputs[observed_index])
    target_data = target_data if has_target_column else target_data.drop(columns="target")
    unobserved = outputs[1 - observed_index]
    with pytest.warns(UserWarning, match=f"no outcome for .*target={unobserved['target'][0]}"):
        result = run_backtest(pd.concat(outputs), target_data, rule="mean")
    actual = select_rows(result, target=unobserved["target"][0])
    assert_allclose(actual["value"], compute_unweighted_mean(unobserved))


def test_backtest_reads_numbers_and_categories_from_one_text_column():
    outputs = [make_model_output(), make_model_output("pmf", target="trend")]
    series = [make_target_data(output) for output in outputs]
    result = run_backtest(pd.concat(outputs), pd.concat(series).astype({"observation": str}))
    for output, data in zip(outputs, series, strict=True):
        actual = select_rows(result, target=output["target"][0])
        assert_array_equal(actual["value"], run_backtest(output, data)["value"])


def test_backtest_learns_versions_known_at_each_round():
    output = make_model_output("mean", horizons=(0,), locations=("01",))
    first = make_target_data(output).assign(as_of=ROUND_DATES + pd.Timedelta(days=4))
    first.loc[1, "as_of"] += 2 * WEEK
    second = make_target_data(output, seed=2).assign(as_of=first["as_of"] + 2 * WEEK)
    versions = pd.concat([second, first])
    result = run_backtest(output, versions, rule=qs.rules.EWA(eta=0.3, gradient=False))
    forecasts = output["value"].to_numpy().reshape(-1, len(MODELS))
    for index, date in enumerate(ROUND_DATES):
        known = versions[versions["as_of"] <= date].sort_values("as_of")
        outcomes = known.groupby("target_end_date")["observation"].last().reindex(ROUND_DATES)
        weights = np.exp(-0.3 * np.nansum((forecasts - outcomes.to_numpy()[:, None]) ** 2, axis=0))
        assert_allclose(result["value"][index], np.average(forecasts[index], weights=weights))


def test_backtest_warns_if_all_versions_follow_last_round():
    output = make_model_output()
    with pytest.warns(UserWarning, match="every 'as_of'"):
        result = run_backtest(
            output, make_target_data(output).assign(as_of="2025-01-01"), rule="boa"
        )
    assert_allclose(result["value"], compute_unweighted_mean(output))


def test_observe_uses_latest_version():
    output = make_model_output()
    latest = make_target_data(output).assign(as_of="2024-03-13")
    earlier = make_target_data(output, seed=2).assign(as_of="2024-03-06")
    panels = [hub.panel(output), hub.panel(output)]
    for panel, data in zip(panels, [pd.concat([latest, earlier]), latest], strict=True):
        hub.issue(panel, output)
        assert hub.observe(panel, data).new == len(latest)
    assert_frame_equal(panels[0].weights(), panels[1].weights())


def test_observe_before_first_issue_is_learned():
    output = make_model_output()
    panel, target_data = hub.panel(output), make_target_data(output).drop(columns="target")
    hub.observe(panel, target_data)
    rounds = [hub.issue(panel, submissions) for _, submissions in output.groupby("reference_date")]
    assert_frame_equal(pd.concat(rounds, ignore_index=True), run_backtest(output, target_data))


def test_truth_date_is_the_date_of_an_outcome():
    model_output = make_model_output()
    target_data = make_target_data(model_output)
    renamed = target_data.rename(columns={"target_end_date": "truth_date"})
    assert run_backtest(model_output, renamed).equals(run_backtest(model_output, target_data))
