"""pandas objects with different indexes are never paired by position."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum import oracles, scoring

DAYS = pd.date_range("2024-01-01", periods=5)
UNEQUAL_INDEXES = {
    "shifted dates": (DAYS[1:], DAYS[:-1]),
    "shifted range": (pd.RangeIndex(1, 5), pd.RangeIndex(4)),
    "reversed": (DAYS[1:], DAYS[:0:-1]),
    "disjoint": (DAYS[1:], DAYS[1:] + pd.Timedelta(days=365)),
    "multiindex": tuple(pd.MultiIndex.from_product([["s"], d]) for d in (DAYS[1:], DAYS[:-1])),
}


def run_square(*arguments, **options):
    return qs.Aggregator("square", rule="mean").run(*arguments, **options)


CALLS = {
    "outcomes": lambda x, y: run_square(x.to_frame("a"), y),
    "outcome frame": lambda x, y: run_square({"a": x}, y.to_frame()),
    "dict": lambda x, y: run_square({"a": x, "b": y}, np.ones(4)),
    "nested dict": lambda x, y: qs.Aggregator("log").run({"a": {0: x, 1: 1 - y}}, [0] * 4),
    "awake frame": lambda x, y: run_square({"a": x}, np.ones(4), awake=y.to_frame("a")),
    "awake dict": lambda x, y: run_square({"a": x.to_numpy()}, x, awake={"a": y}),
    "delay": lambda x, y: run_square({"a": x}, x, delay=y),
    "loss": lambda x, y: qs.losses.Square()(x, y),
    "scoring": lambda x, y: scoring.crps_normal(x, 1.0, y),
    "oracle": lambda x, y: oracles.expert(x.to_frame("a"), y, loss="square"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("indexes", UNEQUAL_INDEXES.values(), ids=UNEQUAL_INDEXES)
def test_call_raises_on_unequal_indexes(call, indexes):
    first, second = (pd.Series(1.0, index) for index in indexes)
    call(first, first.copy())
    for pair in ((first, second), (second, first)):
        with pytest.raises(ValueError, match=r"same index.*reindex"):
            call(*pair)


@pytest.mark.parametrize(
    "indexes",
    [
        (pd.RangeIndex(5), DAYS),
        (pd.RangeIndex(80, 85), pd.RangeIndex(5)),
        (DAYS.as_unit("s"), DAYS.as_unit("ns")),
        (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
    ],
)
def test_run_accepts_default_or_equivalent_index(indexes):
    forecasts, outcomes = (pd.Series(np.arange(5.0), index) for index in indexes)
    assert_allclose(run_square(forecasts.to_frame("a"), outcomes + 2).losses, [4] * 5)


def test_run_matches_awake_series_by_expert_name():
    forecasts = pd.DataFrame({"a": [1.0], "b": [3.0]})
    assert_allclose(run_square(forecasts, [0], awake=pd.Series({"b": 1, "a": 0})).predictions, [3])
    assert_allclose(run_square(forecasts, [0], awake=pd.Series([1, 0])).predictions, [1])
