import numpy as np
import pandas as pd
import pytest

import quasisum as qs
from quasisum.panel import backtest_partition
from support.tables import KEY, MODELS, make_forecast_table

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(processes=True, **options) as local, local.get_client():
        yield


def check_matches_pandas(panel, frame, *, partition_count=5, is_exact=True, **options):
    lazy = panel.backtest(dd.from_pandas(frame, npartitions=partition_count), **options)
    result, expected = lazy.compute().sort_index(), panel.fresh().backtest(frame, **options)
    assert list(lazy.columns) == list(expected.columns)
    tolerances = {"check_exact": True} if is_exact else {"rtol": 1e-9, "atol": 1e-10}
    pd.testing.assert_frame_equal(result, expected, check_dtype=False, **tolerances)
    return lazy


@pytest.mark.parametrize(
    ("rule", "by", "is_exact"),
    [
        ("auto", None, False),
        ("auto", ["region", "horizon"], False),
        ("auto", ["unique_id"], True),
        ("boa", None, True),
        ("boa", ["region", "horizon"], True),
        ("boa", ["horizon"], True),
    ],
)
def test_cluster_backtest_matches_pandas(cluster, rule, by, is_exact):
    trading_days = pd.date_range("2024-01-01", periods=20, freq="B").delete(6)
    frame = (
        make_forecast_table(series=6, calendar=trading_days)
        .sample(frac=0.7, random_state=0)
        .sort_index()
    )
    frame["region"] = frame["unique_id"] < "s2"
    panel = qs.Panel("square", rule=rule, by=by)
    check_matches_pandas(panel, frame, is_exact=is_exact, keep_weights=True, keep_losses=True)


@pytest.mark.parametrize(
    ("series", "by", "partition_count"), [(12, None, 20), (12, [], 4), (1, None, 4), (1, [], 7)]
)
@pytest.mark.parametrize("has_cutoff", [True, False])
def test_no_partition_holds_whole_table(series, by, partition_count, has_cutoff):
    frame = make_forecast_table(series, cutoffs=90, horizons=(1, 3) if has_cutoff else (2,))
    # The first series is alone for some cutoffs, and one time has no outcome.
    frame = frame[(frame["unique_id"] == "s0") | (frame["cutoff"] > 3)].sample(
        frac=0.9, random_state=0
    )
    frame = frame.assign(y=frame["y"].mask(frame["ds"] == 20)).sort_index()
    panel = qs.Panel("absolute", by=by, steps_ahead=None if has_cutoff else 2)
    frame = frame if has_cutoff else frame.drop(columns="cutoff")
    with dask.config.set(scheduler="synchronous", **{"dataframe.shuffle.method": "tasks"}):
        lazy = check_matches_pandas(panel, frame, partition_count=partition_count, is_exact=False)
        assert lazy.map_partitions(len).compute().max() < 0.6 * len(frame)


def test_partitions_use_classes_of_whole_table(cluster):
    frame = make_forecast_table(series=4)[KEY]
    frame["y"] = np.where(frame["unique_id"] == "s0", "no_rain", "rain")
    for seed, model in enumerate(MODELS):
        probabilities = np.random.default_rng(seed).dirichlet([1, 1], len(frame))
        frame[[f"{model}_rain", f"{model}_no_rain"]] = probabilities
    check_matches_pandas(qs.Panel("log"), frame)


def test_backtest_partition_uses_calendar_for_missing_rows():
    frame, panel = (
        make_forecast_table(horizons=(1, 2)),
        qs.Panel("square", by=["unique_id", "horizon"]),
    )
    has_missing_rows = frame["unique_id"] == "s0"
    frame = frame[~has_missing_rows | (frame["ds"] % 2 == 0)]
    part = frame[frame["unique_id"] == "s0"]
    result = backtest_partition(part, panel, calendar=frame[["cutoff", "ds"]].drop_duplicates())
    pd.testing.assert_frame_equal(result, panel.backtest(frame).loc[part.index])


def test_backtest_partition_matches_backtest():
    frame, panel = make_forecast_table(), qs.Panel("square", by="unique_id")
    parts = [backtest_partition(part, panel) for _, part in frame.groupby("unique_id")]
    assert panel.experts == ()
    pd.testing.assert_frame_equal(pd.concat(parts).sort_index(), panel.backtest(frame))


@pytest.mark.parametrize("partition_count", [1, 4])
def test_model_selection_is_independent_of_partitions(partition_count):
    frame = make_forecast_table(4).sort_values("unique_id", ignore_index=True)
    # Both are named like keys, and only the last series shows that one of them is a model.
    frame["year"] = 2024.0
    frame["seasonal_index"] = frame["a"].round() + 0.5 * (frame["unique_id"] == "s3")
    lazy = qs.Panel("square").backtest(dd.from_pandas(frame, partition_count), keep_weights=True)
    expected = qs.Panel("square").backtest(frame, keep_weights=True)
    assert "combined_weight_seasonal_index" in expected
    pd.testing.assert_frame_equal(lazy.compute().sort_index(), expected, check_dtype=False)


@pytest.mark.parametrize("series_count", [1, 100])
def test_backtest_raises_on_unrelated_column_before_compute(series_count):
    frame = dd.from_pandas(make_forecast_table(series_count).assign(price=500.5), npartitions=3)
    with pytest.raises(ValueError, match=r"'price'.*nowhere near"):
        qs.Panel("square").backtest(frame)
