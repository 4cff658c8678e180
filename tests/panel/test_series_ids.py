"""Series ids are matched by value, in any dtype and spelling."""

import itertools
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import quasisum as qs
from quasisum._inputs.frames import wrap_series
from quasisum.panel._keys import factorize_nullable_key

# Text order differs from numeric order.
IDS = [2, 10]
TEXT_IDS = ["2", "10"]
SPELLINGS = [
    *(pd.Series(IDS, dtype=d) for d in ("int8", "uint64", "float32", "category", "Sparse[int]")),
    pd.Series([Decimal("2.00"), Decimal("1E+1")]),
    pd.Series([2, "10"]),
    pd.Series(["2.0", "1e+01"]),
    pd.Series(TEXT_IDS, dtype=pd.ArrowDtype(pa.string_view())),
    *(pl.Series(IDS).cast(d) for d in (pl.Float64, pl.Int128, pl.Decimal(5, 2))),
    pl.Series(TEXT_IDS, dtype=pl.Categorical),
    *(pa.array(TEXT_IDS, d) for d in (pa.string_view(), pa.large_string())),
    pa.array(TEXT_IDS).dictionary_encode(),
    pa.array(IDS).dictionary_encode(),
    pa.DictionaryArray.from_arrays([0, 1], pa.array(TEXT_IDS, pa.string_view())),
]


def make_table(ids, time, **columns):
    build = {pl.Series: pl.DataFrame, pd.Series: pd.DataFrame, list: pd.DataFrame}
    constants = {"ds": time, "cutoff": time - 1, "a": 0.0, "b": 1.0}
    columns |= {name: [value] * len(ids) for name, value in constants.items()}
    return build.get(type(ids), pa.table)({"unique_id": ids, **columns})


def check_ids_match(path, forecast_ids, outcome_ids, next_ids):
    """Check that the first series learns the outcome 0 and the second 1, across a save."""
    panel = qs.Panel("square", rule="mlpol")
    panel.issue(make_table(forecast_ids, 1))
    panel.save(path, overwrite=True)
    panel = qs.load(path)
    assert panel.observe(make_table(outcome_ids, 1, y=[0.0, 1.0])).new == 2
    assert_array_equal(np.asarray(panel.issue(make_table(next_ids, 2))["combined"]), [0, 1])
    assert len(panel.weights()) == 2


@pytest.mark.parametrize("ids", SPELLINGS)
@pytest.mark.parametrize("other_ids", [IDS, TEXT_IDS])
def test_number_matches_in_each_dtype(tmp_path, ids, other_ids):
    check_ids_match(tmp_path / "state", ids, other_ids, other_ids)
    check_ids_match(tmp_path / "state", other_ids, ids, ids)


@pytest.mark.parametrize(
    "spellings",
    [
        [[unicodedata.normalize(form, n) for n in ("Zürich", "한국")] for form in ("NFC", "NFD")],
        [["06", "01"], [6, 1], [6.0, 1.0]],
        [[0.1, 2.0], ["0.1", "2"], [Decimal("0.10"), Decimal(2)]],
        [
            [2**60, 2**60 + 1],
            [str(2**60), str(2**60 + 1)],
            pl.Series([2**60, 2**60 + 1], dtype=pl.UInt64),
        ],
        [[2**70, 2**70 + 1], pl.Series([2**70, 2**70 + 1], dtype=pl.Int128)],
        [["01", "1"], ["01", "1.0"]],
        [["1.1", "1.10"], pl.Series(["1.1", "1.10"])],
    ],
)
def test_equal_ids_match_and_distinct_ids_stay_distinct(tmp_path, spellings):
    for first, second in itertools.permutations(spellings, 2):
        check_ids_match(tmp_path / "state", first, second, second)


def test_spellings_in_one_column_are_one_series():
    tables = [make_table([name], t, y=[0.0]) for t, name in enumerate(["é", "e\u0301"])]
    result = qs.Panel("square", rule="mlpol").backtest(pd.concat(tables))
    assert result["combined"].tolist() == [0.5, 0]


def test_integer_ids_keep_their_weights_when_text_id_joins():
    panel = qs.Panel("square", rule="mlpol")
    panel.backtest(make_table(IDS, 1, y=[0.0, 1.0]))
    assert panel.issue(make_table(["US", "10"], 2))["combined"].tolist() == [0.5, 1]
    assert panel.issue(make_table(["2.0", "10"], 3))["combined"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("forecast_ids", "outcome_id", "error", "message"),
    [
        (["01", "1"], 1, ValueError, "matches both '01' and '1'"),
        ([2**60, 2**60 + 1], 2.0**60, ValueError, "too large"),
        (["north", "south"], 1, TypeError, "'north' is not a number"),
    ],
)
def test_observe_raises_on_ambiguous_id(forecast_ids, outcome_id, error, message):
    panel = qs.Panel("square")
    panel.issue(make_table(forecast_ids, 1))
    with pytest.raises(error, match=message):
        panel.observe(make_table([outcome_id], 1, y=[0.0]))


def test_long_id_does_not_pad_other_ids(tmp_path):
    sizes = []
    for name in ("x", "x" * 10_000):
        panel = qs.Panel("square", rule="mean")
        panel.issue(make_table([name, *map(str, range(500))], 1))
        panel.save(tmp_path / "state", overwrite=True)
        sizes.append((tmp_path / "state").stat().st_size)
        assert name in qs.load(tmp_path / "state").weights()["unique_id"].tolist()
    assert sizes[1] - sizes[0] < 50_000


@pytest.mark.parametrize("values", [[7, None, 7], [7.0, np.nan, 7.0], ["7", None, "7"]])
def test_factorize_nullable_key_maps_null_to_empty_text(values):
    column = factorize_nullable_key(wrap_series(pd.Series(values)))
    assert column.decoded().tolist() == ["7", "", "7"]
