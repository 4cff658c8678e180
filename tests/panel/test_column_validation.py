"""Tables and calls that the defaults must not get silently invalid."""

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import quasisum as qs
from support.tables import KINDS, MODELS, make_forecast_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DAYS = pd.date_range("2024-01-01", periods=15)


def infer_experts(frame, loss="square", **options):
    panel = qs.Panel(loss, **options)
    panel.backtest(frame)
    return list(panel.experts)


@pytest.mark.parametrize("name", ["Unnamed: 0", "index", "level_0", "h", "step", "Year", "shop_id"])
def test_integer_column_with_key_name_is_model_only_if_listed(name):
    frame = make_forecast_table().assign(**{name: 3})
    assert infer_experts(frame) == infer_experts(frame.astype({name: float})) == MODELS
    assert infer_experts(frame, experts=["a", name]) == ["a", name]
    assert infer_experts(frame.assign(**{name: 3.5})) == [*MODELS, name]


def test_class_suffix_is_not_confused_with_key_name():
    one_hot = pd.DataFrame({"ds": [1, 2], "y": ["no", "yes"], "a_no": [1, 0], "a_yes": [0, 1]})
    result = qs.Panel("brier", rule="mean", steps_ahead=1).backtest(one_hot)
    assert_array_equal(result["combined_no"], [1, 0])
    numbered = pd.DataFrame({"level_0": [0, 1], "ds": [1, 2], "y": [0, 2]})
    assert infer_experts(numbered.assign(a_0=0.5, a_1=0.25, a_2=0.25), "log", steps_ahead=1) == [
        "a"
    ]


def test_previous_output_columns_are_not_models():
    result = qs.Panel("square").backtest(make_forecast_table(), keep_weights=True, keep_losses=True)
    assert infer_experts(result.drop(columns="combined")) == MODELS
    assert infer_experts(result, output_col="again") == [*MODELS, "combined"]


@pytest.mark.parametrize("kind", KINDS)
def test_metadata_columns_cause_no_warning(kind):
    frame = make_forecast_table(horizons=(1,), calendar=DAYS).drop(columns="cutoff")
    frame = frame.assign(
        origin="JFK",
        state="06",
        shelf=frame["unique_id"].str[1],
        size=pd.Categorical(frame.index.astype(str)),
        loaded=DAYS[0],
        h=1,
        naive=frame["a"].round().astype(int),
    )
    assert infer_experts(KINDS[kind](frame), steps_ahead=1) == [*MODELS, "naive"]


@pytest.mark.parametrize("calendar", [None, DAYS, DAYS.astype(str)])
@pytest.mark.parametrize("name", ["Cutoff", "forecast_date", "origin", "reference_date"])
def test_backtest_raises_on_unused_cutoff_column(name, calendar):
    frame = make_forecast_table(horizons=(3,), calendar=calendar).rename(columns={"cutoff": name})
    with pytest.raises(ValueError, match=f"cutoff_col='{name}'"):
        infer_experts(frame)
    assert infer_experts(frame, cutoff_col=name) == infer_experts(frame, cutoff_col=None) == MODELS


@pytest.mark.parametrize("calendar", [None, DAYS])
def test_steps_ahead_replaces_cutoff_of_multi_step_forecasts(calendar):
    frame = make_forecast_table(horizons=(3,), calendar=calendar)
    without_cutoff = frame.drop(columns="cutoff").assign(h=3)
    with pytest.raises(ValueError, match="several steps ahead"):
        infer_experts(without_cutoff)
    expected = qs.Panel("square").backtest(frame)["combined"]
    assert_array_equal(
        qs.Panel("square", steps_ahead=3).backtest(without_cutoff)["combined"], expected
    )


def test_backtest_raises_on_cutoff_after_time_unless_nowcast():
    frame = make_forecast_table(horizons=(1,)).rename(columns={"ds": "cutoff", "cutoff": "ds"})
    for invalid in (frame, frame.assign(horizon=1)):
        with pytest.raises(ValueError, match="later than the time"):
            infer_experts(invalid)
    assert infer_experts(frame.assign(horizon=-1)) == infer_experts(frame, lag=2) == MODELS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [float, int])
def test_backtest_warns_on_numeric_text(kind, dtype):
    frame = make_forecast_table()
    frame = KINDS[kind](frame.assign(b=frame["b"].abs().astype(dtype).astype(str)))
    with pytest.warns(UserWarning, match="stored as text: 'b'") as caught:
        assert infer_experts(frame) == ["a", "c"]
    assert caught[0].filename == __file__
    assert infer_experts(frame, experts=["a"]) == ["a"]


def test_issue_warns_once_on_new_model():
    panel, row = qs.Panel("square"), pd.DataFrame({"ds": [1], "a": 1.0})
    panel.issue(row)
    with pytest.warns(UserWarning, match="'price' joined"):
        panel.issue(row.assign(ds=2, price=9.5))
    panel.issue(row.assign(ds=3, price=9.5))
    with pytest.raises(ValueError, match="already issued with other forecasts"):
        panel.issue(row.assign(a=2.0))


def test_backtest_raises_on_panel_with_saved_history(tmp_path):
    panel, frame = qs.Panel("square"), make_forecast_table()
    panel.backtest(frame)
    panel.save(tmp_path / "state.npz")
    for saved in (panel, qs.load(tmp_path / "state.npz")):
        with pytest.raises(ValueError, match="fresh"):
            saved.backtest(frame[:3])
        assert saved.summary()["rounds"][0] == len(frame)
        assert len(saved.fresh().backtest(frame[:3])) == 3


def test_backtest_raises_on_long_format():
    with pytest.raises(ValueError, match="pivot"):
        infer_experts(
            make_forecast_table().melt(["unique_id", "ds", "cutoff", "y"], var_name="model")
        )


def test_plot_weights_raises_on_several_weight_sets():
    panel = qs.Panel("square")
    result = panel.backtest(make_forecast_table(calendar=DAYS), keep_weights=True)
    for data in (panel, result, panel.weights().assign(unique_id="06")):
        with pytest.raises(TypeError, match="one series and horizon"):
            qs.plot.weights(data)
