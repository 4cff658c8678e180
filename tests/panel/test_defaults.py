"""The results of `Panel` with default arguments."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum.losses import CRPS, Pinball


def make_table(**columns):
    return pd.DataFrame({"unique_id": "s", "ds": [1, 2], "y": [1.0, 2.0], **columns})


@pytest.mark.parametrize(
    ("loss", "forecast", "median"),
    [
        (Pinball([0.1, 0.5, 0.9]), [0, 1, 8], 1),
        (Pinball([0.25, 0.875]), [0, 10], 4),
        (Pinball([0.8, 0.9]), [3, 5], 3),
        (Pinball([0.1, 0.2]), [3, 5], 5),
        (CRPS([0, 10, 20]), [0.2, 0.7, 1], 10),
        (CRPS([0, 10, 20]), [0.1, 0.2, 0.3], 20),
    ],
)
def test_combined_is_the_median_of_quantiles_and_cdfs(loss, forecast, median):
    frame = make_table(
        **{f"a_{p}": [x, np.nan] for p, x in zip(loss.points, forecast, strict=True)}
    )
    assert_allclose(qs.Panel(loss, steps_ahead=1).backtest(frame)["combined"], [median, np.nan])


def test_one_level_is_picked_from_several():
    frame = make_table(**{"a_0.1": 0, "a_0.9": 10, "b_0.1": 2, "b_0.9": 20})
    panel = qs.Panel(Pinball(0.9), rule="mean", steps_ahead=1)
    assert panel.backtest(frame)["combined"].tolist() == [15, 15]
    assert panel.model_columns(frame) == {"a": ["a_0.9"], "b": ["b_0.9"]}
    assert panel.issue(frame[:1].assign(ds=3).drop(columns="b_0.9"))["combined"].tolist() == [10]
    smoothers = make_table(**{"ses_0.1": 0, "ses_0.9": 10})
    assert panel.fresh().backtest(smoothers)["combined"].tolist() == [5, 5]
    mixed = make_table(**{"ses_0.9": 0, "holt_0.9": 3, "naive": 9})
    assert list(panel.fresh().model_columns(mixed)) == ["ses_0.9", "holt_0.9", "naive"]


def test_a_series_id_in_the_index_is_not_overlooked():
    with pytest.raises(ValueError, match="reset_index"):
        qs.Panel("square").backtest(make_table(a=1.0).set_index("unique_id"))


@pytest.mark.parametrize(
    "options", [{"prior": pd.Series({"b": 1, "a": 3})}, {"prior": [3, 1], "experts": ["a", "b"]}]
)
def test_a_prior_is_given_as_to_an_aggregator(options):
    result = qs.Panel("square", rule="mean", steps_ahead=1, **options).backtest(
        make_table(a=0.0, b=4.0)
    )
    assert_allclose(result["combined"], 1)


def test_the_certificate_adds_up_those_of_the_series():
    loss, frame = qs.losses.Square((0, 4)), make_table(a=[0.0, 1], b=[3.0, 2])
    panel, alone = qs.Panel(loss, rule="aa", steps_ahead=1), qs.Aggregator(loss, rule="aa")
    panel.backtest(pd.concat([frame, frame.assign(unique_id="t")]))
    alone.run(frame[["a", "b"]], frame["y"])
    both, one = panel.certificate(), alone.certificate()
    assert_allclose(
        [both.learner, both.bound, *both.experts], [2 * one.learner, 2 * one.bound, 4, 8]
    )
    assert_allclose(panel.model_losses(frame), [[1, 4], [1, 0]])
    assert (panel.schema.ids, panel.schema.cutoff, panel.schema.weight_sets) == (
        ("unique_id",),
        None,
        2,
    )
