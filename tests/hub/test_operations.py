import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import quasisum as qs
from quasisum import hub
from support.hubs import (
    LEVELS,
    MODELS,
    ROUND_DATES,
    compute_unweighted_mean,
    make_model_output,
    make_oracle_output,
    make_target_data,
    run_backtest,
    run_first_round,
    select_rows,
)
from support.tables import KINDS

DEFAULT_LOSSES = {
    "quantile": qs.losses.Pinball(LEVELS),
    "pmf": "log",
    "mean": "square",
    "median": "absolute",
}


def make_mixed_hub():
    """Return the model output of each target and output type, and their oracle output."""
    outputs = [
        make_model_output(),
        make_model_output(labels=(0.1, 0.5, 0.9), target="deaths", seed=1),
        make_model_output("mean", models=MODELS[:2], seed=2),
        make_model_output("median", seed=3),
        make_model_output("pmf", target="trend"),
        make_model_output("pmf", ("low", "high"), target="severity"),
    ]
    oracles = [
        make_oracle_output(make_target_data(output), output["output_type"][0]) for output in outputs
    ]
    return outputs, pd.concat(oracles, ignore_index=True)


def convert_frame(kind, frame):
    """Convert a pandas frame. Mixed labels become text, as in a hub's files."""
    if "output_type_id" in frame:
        frame = frame.astype({"output_type_id": "str"})
    return KINDS[kind](frame)


def to_pandas(frame):
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("output_type", DEFAULT_LOSSES)
def test_backtest_equals_aggregator(kind, output_type):
    output = make_model_output(output_type, horizons=(1,), locations=("06",))
    target_data = make_target_data(output)
    forecasts = output["value"].to_numpy(copy=True).reshape(len(ROUND_DATES), len(MODELS), -1)
    forecasts[:2, 1] = np.nan
    outcomes = target_data["observation"].to_numpy()
    if output_type == "pmf":
        forecasts[3, 0] = [0.4, 0, 0.6]
        outcomes = np.searchsorted(output["output_type_id"][:3], outcomes)
    output["value"] = forecasts.ravel()
    # Missing submissions and zero probabilities have no rows.
    native = KINDS[kind](output[output["value"] > 0].sample(frac=1, random_state=0))
    target_data = target_data.drop(columns="target").rename(columns={"target_end_date": "date"})

    result = hub.backtest(hub.panel(native), native, KINDS[kind](target_data), "our-ensemble")

    assert type(result) is type(native)
    result = to_pandas(result)
    assert list(result.columns) == list(output.columns)
    assert set(result["model_id"]) == {"our-ensemble"}
    # The previous round's target date is the reference date, so its outcome is not yet known.
    forecasts = forecasts[..., 0] if forecasts.shape[2] == 1 else forecasts
    expected = qs.Aggregator(DEFAULT_LOSSES[output_type]).run(forecasts, outcomes, delay=1)
    assert_allclose(result["value"], expected.predictions.ravel(), rtol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_backtest_of_mixed_table_equals_separate_backtests(kind):
    outputs, oracle = make_mixed_hub()
    native = convert_frame(kind, pd.concat(outputs, ignore_index=True))
    panel = hub.panel(native)
    result = to_pandas(hub.backtest(panel, native, convert_frame(kind, oracle)))
    for output in outputs:
        expected = run_backtest(output, make_target_data(output))
        actual = select_rows(
            result, target=output["target"][0], output_type=output["output_type"][0]
        )
        assert_allclose(actual["value"], expected["value"], rtol=1e-12)
        assert actual["output_type_id"].equals(expected["output_type_id"].astype("str"))
    weights, summary = to_pandas(panel.weights()), to_pandas(panel.summary())
    assert_allclose(weights[list(MODELS)].sum(axis=1), 1)
    for report in (weights, summary):
        assert len(report[["output_type", "target"]].drop_duplicates()) == len(outputs)


@pytest.mark.parametrize("is_versioned", [False, True])
def test_weekly_job_through_state_file_equals_backtest(tmp_path, is_versioned):
    outputs, oracle = make_mixed_hub()
    output = pd.concat(outputs, ignore_index=True)
    # One model and one target start after the panel was created.
    is_new = (output["model_id"] == MODELS[0]) | (output["target"] == "deaths")
    output = output[~is_new | (output["reference_date"] > ROUND_DATES[1])]
    oracle["as_of"] = oracle["target_end_date"] + pd.Timedelta(days=4)
    if is_versioned:
        revised = oracle[oracle["output_type"] != "pmf"].copy()
        revised["as_of"] += pd.Timedelta(weeks=2)
        revised["oracle_value"] += 2
        oracle = pd.concat([oracle, revised])
    path, ensembles = tmp_path / "state.npz", []
    hub.panel(select_rows(output, reference_date=ROUND_DATES[0])).save(path)
    for date, submissions in output.groupby("reference_date"):
        panel = qs.load(path)
        hub.observe(panel, oracle[oracle["as_of"] <= date])
        ensembles.append(hub.issue(panel, submissions))
        panel.save(path)
    expected = run_backtest(output, oracle if is_versioned else oracle.drop(columns="as_of"))
    assert_frame_equal(pd.concat(ensembles, ignore_index=True), expected, rtol=1e-10)


@pytest.mark.parametrize("output_type", ["quantile", "pmf"])
def test_panel_saved_by_0_1_1_resumes(tmp_path, output_type):
    """Each fixture has issued the first three rounds with `rule="mlpol"`."""
    output = make_model_output(output_type)
    target_data = make_target_data(output)
    path = shutil.copy(Path(__file__).parent / "fixtures" / f"{output_type}.npz", tmp_path)
    panel, oracle = qs.load(path), make_oracle_output(target_data, output_type)
    unrelated = oracle.assign(target="other", output_type_id="high", oracle_value=1.0)
    oracle = pd.concat([oracle, unrelated]).assign(as_of=ROUND_DATES[0])
    expected = run_backtest(output, target_data, rule="mlpol")
    for date in ROUND_DATES[3:]:
        hub.observe(panel, oracle[oracle["target_end_date"] < date])
        actual = hub.issue(panel, select_rows(output, reference_date=date))
        assert_frame_equal(actual, select_rows(expected, reference_date=date), rtol=1e-10)
    with pytest.raises(ValueError, match="does not apply to output_type 'mean'"):
        hub.issue(panel, make_model_output("mean"))


def test_panel_with_one_part_reads_wide_table():
    output = make_model_output()
    panel, target_data = hub.panel(output), make_target_data(output)
    assert isinstance(panel, qs.Panel)
    wide = panel.backtest(hub.to_wide(output), target_data)
    expected = select_rows(run_backtest(output, target_data), output_type_id=0.25)
    assert_allclose(wide["combined_0.25"], expected["value"])
    assert list(panel.weights())[:4] == ["target", "location", "horizon", "quantile"]


def test_panel_with_several_parts_supports_pickle_and_fresh():
    outputs, oracle = make_mixed_hub()
    output = pd.concat(outputs)
    panel = hub.panel(output, qs.losses.Pinball([0.5], shared=True), rule="mlpol")
    expected = hub.backtest(panel, output, oracle)
    restored = pickle.loads(pickle.dumps(panel))
    assert_frame_equal(restored.weights(), panel.weights())
    assert restored.fresh().experts == ()
    assert_frame_equal(hub.backtest(restored.fresh(), output, oracle), expected)
    assert [part.settings.config.loss.name for _, _, part in panel.parts] == (
        ["pinball", "log", "log", "square", "absolute"]
    )
    with pytest.raises(ValueError, match=r"5 parts.*call hub\.issue"):
        panel.issue(hub.to_wide(outputs[0]))


def test_issue_leaves_all_parts_unchanged_after_error():
    quantiles, categories = make_model_output(), make_model_output("pmf", target="trend")
    panel = hub.panel(pd.concat([quantiles, categories]))
    with pytest.raises(ValueError, match=r"conflicting values .* model_id=team-a_1"):
        hub.issue(panel, pd.concat([quantiles, categories, categories[:1].assign(value=0.5)]))
    assert (panel.pending, panel.experts) == (0, ())


def test_issue_replaces_round_after_late_submission():
    output = select_rows(make_model_output("mean"), reference_date=ROUND_DATES[0])
    panel = hub.panel(output, rule="mean")
    hub.issue(panel, output[output["model_id"] != MODELS[0]])
    result = hub.issue(panel, output, replace=True)
    assert_allclose(result["value"], compute_unweighted_mean(output))


def test_issue_returns_no_rows_for_empty_round():
    output = make_model_output()
    result = hub.issue(hub.panel(output), output[:0])
    assert (len(result), list(result)) == (0, list(output))


def test_backtest_raises_on_saved_panel(tmp_path):
    output = make_model_output()
    panel, target_data = hub.panel(output), make_target_data(output)
    hub.backtest(panel, output, target_data)
    panel.save(tmp_path / "state.npz")
    for saved in (panel, qs.Panel.load(tmp_path / "state.npz")):
        with pytest.raises(ValueError, match="fresh"):
            hub.backtest(saved, output, target_data)


def test_backtest_keeps_model_far_from_the_others():
    output = make_model_output("mean", locations=tuple("abcdefghij"))
    output.loc[output["model_id"] == MODELS[0], "value"] *= 1e4
    result = run_backtest(output, make_target_data(output), rule="mean")
    assert_allclose(result["value"], compute_unweighted_mean(output))


def test_issue_warns_on_unsupported_output_type():
    samples = make_model_output("sample", (1, 2))
    with pytest.warns(UserWarning, match="'sample' cannot be combined") as records:
        result = run_first_round(pd.concat([make_model_output(), samples]))[1]
    assert set(result["output_type"]) == {"quantile"}
    assert Path(records[0].filename).name == "hubs.py"
    with pytest.raises(ValueError, match="must include one of 'quantile'"):
        hub.panel(samples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "log"}, "log loss does not apply to output_type 'quantile'"),
        ({"loss": qs.losses.Pinball([0.1, 0.5])}, r"no model gives the levels '0\.1'"),
        ({"classes": ["a", "b"]}, "classes must include"),
        ({"horizon_unit": "fortnight"}, "horizon_unit must be"),
        ({"time_col": "day"}, "no column 'day'"),
    ],
)
def test_panel_raises_on_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        hub.panel(make_model_output(), **options)


def test_to_wide_raises_on_several_output_types():
    with pytest.raises(ValueError, match="filter the rows"):
        hub.to_wide(pd.concat([make_model_output(), make_model_output("pmf")]))


def test_mean_rule_equals_mean_of_flusight_categories(shared):
    dtypes, keys = {"location": pl.String}, ["location", "reference_date", "output_type_id"]
    output = pl.read_csv(shared("data/flusight/pmf_rate_change_h1.csv.gz"), schema_overrides=dtypes)
    output = output.filter(~pl.col("model_id").str.starts_with("FluSight-"))
    target_path = shared("data/flusight/rate_change_truth_derived.csv")
    result = run_backtest(output, pl.read_csv(target_path, schema_overrides=dtypes), rule="mean")
    expected = output.group_by(keys).agg(pl.col("value").mean()).sort(keys)
    assert_allclose(result.sort(keys)["value"], expected["value"], atol=1e-4)


def test_flusight_example_reproduces_published_scores(shared, monkeypatch, capsys):
    example = str(Path(__file__).parents[2] / "examples" / "flusight.py")
    monkeypatch.setattr(sys, "argv", [example, str(shared("data/flusight"))])
    runpy.run_path(example, run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert "85 weeks" in lines[0]
    scores = dict(line.rsplit(maxsplit=1) for line in lines[1:] if line)
    assert scores["FluSight-ensemble"] == "1174.1"
    assert scores["median of the models"] == "1183.0"


def test_panel_load_opens_a_hub_file_before_hub_is_imported(tmp_path):
    hub.panel(make_model_output()).save(path := tmp_path / "state.npz")
    script = "import sys, quasisum; quasisum.Panel.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, path], check=True)
