"""Experts and classes are matched by name, and predictions have the input's container type."""

import datetime
import pickle

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import losses
from support.datasets import make_dataset, snapshot_state

BACKENDS = {
    "pandas": (pd.DataFrame, pd.Series, pd.DataFrame, pd.Series),
    "polars": (pl.DataFrame, pl.Series, pl.DataFrame, pl.Series),
    "arrow": (pa.table, pa.array, pa.Table, pa.ChunkedArray),
    "dict": (dict, list, dict, np.ndarray),
}
parametrize_backend = pytest.mark.parametrize(
    ("frame", "series", "frame_type", "series_type"), BACKENDS.values(), ids=BACKENDS
)


def label_columns(names, array, order=slice(None)):
    return dict(list(zip(names, array.T, strict=True))[order])


@parametrize_backend
def test_run_matches_columns_by_name(frame, series, frame_type, series_type):
    (x, y, _), aggregator = make_dataset(losses.Square(), 20, 3), qs.Aggregator("square")
    awake = np.where(np.arange(3) == 1, 0.5, np.ones((20, 3)))
    first = aggregator.run(frame(label_columns("abc", x[:10])), series(y[:10]), awake={"b": 0.5})
    reverse = np.s_[::-1]
    second = aggregator.run(
        frame(label_columns("abc", x[10:], reverse)),
        series(y[10:]),
        awake=frame(label_columns("abc", awake[10:], reverse)),
    )
    assert isinstance(first.predictions, series_type)
    assert aggregator.experts == second.experts == ("a", "b", "c")
    expected = qs.Aggregator("square").run(x, y, awake=awake).predictions
    assert_allclose(np.concatenate([first.predictions, second.predictions]), expected)
    assert aggregator.predict(
        frame(label_columns("abc", x[:1], reverse))
        if frame is not dict
        else label_columns("abc", x[0])
    ) == aggregator.predict(x[0])


@parametrize_backend
def test_run_treats_nulls_as_missing_values(frame, series, frame_type, series_type):
    table = frame({"a": [1, None, 3], "b": [3.0, 5.0, None], "c": [None] * 3})
    run = qs.Aggregator("square", rule="mean").run(table, series([2, None, 1]))
    assert_array_equal(np.asarray(run.predictions), [2, 5, 3])
    assert_array_equal(run.losses, [0, np.nan, 4])


@parametrize_backend
def test_run_matches_classes_in_per_expert_frames(frame, series, frame_type, series_type):
    x, y, _ = make_dataset(losses.Log(), 10, 2)
    tables = {
        "p": frame(label_columns("zam", x[:, 0])),
        "q": frame(label_columns("zam", x[:, 1], np.s_[::-1])),
    }
    outcomes = [*("zam"[int(k)] for k in y[:-1]), None]
    aggregator = qs.Aggregator("log")
    run = aggregator.run(tables, series(outcomes))
    assert isinstance(run.predictions, frame_type)
    assert (aggregator.classes, aggregator.rounds) == (("z", "a", "m"), 9)
    expected = qs.Aggregator("log").run(x, y).predictions
    assert_allclose(np.transpose([np.asarray(run.predictions[k]) for k in "zam"]), expected)


@parametrize_backend
def test_run_error_reports_invalid_column(frame, series, frame_type, series_type):
    aggregator = qs.Aggregator("square")
    with pytest.raises(TypeError, match="'day'"):
        aggregator.run(frame({"a": [1.0], "day": ["Monday"]}), [1])
    with pytest.raises(ValueError, match=r"round 1.*'b'"):
        aggregator.run(frame({"a": [1.0, 2.0], "b": [1.0, np.inf]}), [1, 1])
    assert aggregator.experts is None


@parametrize_backend
def test_run_converts_mixed_numeric_dtypes(frame, series, frame_type, series_type):
    types = {"a": "f8", "b": "f4", "c": "i8", "d": "i4"}
    x = np.array([[0.1, 0.5, 2**24 + 1, 2**24 + 3], [np.nan, 1.5, -1, 2]])
    for columns in ("abcd", "bd", "cd"):
        table = {name: x[:, "abcd".index(name)].astype(types[name]) for name in columns}
        run = qs.Aggregator("square", rule="mean").run(frame(table), series([0.0, 0.0]))
        assert run.experts == tuple(columns)
        expected = np.nanmean(x[:, ["abcd".index(name) for name in columns]], axis=1)
        assert_allclose(np.asarray(run.predictions), expected, rtol=1e-15)


@pytest.mark.filterwarnings("ignore:You passed a `narwhals")
def test_predict_accepts_narwhals_frame():
    aggregator = qs.Aggregator("square", rule="mean")
    assert aggregator.predict(nw.from_native(pl.DataFrame({"a": [1.0], "b": [2.0]}))) == 1.5


def test_stream_matches_names_in_any_order():
    (x, y, _), aggregator, unnamed = (
        make_dataset(losses.Log(), 6, 3),
        qs.Aggregator("log"),
        qs.Aggregator("log"),
    )
    for t in range(6):
        order = np.s_[:: -1 if t % 2 else 1]
        forecasts = {
            name: label_columns("xyz", row, order)
            for name, row in label_columns("abc", x[t].T, order).items()
        }
        prediction = aggregator.predict(forecasts)
        assert prediction == dict(zip("xyz", unnamed.predict(x[t]), strict=True))
        aggregator.update(forecasts, "xyz"[int(y[t])], prediction)
        unnamed.update(x[t], y[t])
    assert_array_equal(aggregator.weights, unnamed.weights)

    points = qs.Aggregator("square", rule="mean", prior={"a": 3, "b": 1})
    for forecasts in ({"a": 4.0, "b": 8.0}, {"a": 4.0, "b": 8.0}, {"b": 8.0, "a": 4.0}):
        assert points.predict(pd.Series(forecasts)) == 5


def test_run_keeps_pandas_index_and_reads_nullable_dtypes():
    index = pd.date_range("2020-01-01", periods=3)
    table = pd.DataFrame({"a": [1, None, 3], 7: [3, 5, None]}, index, dtype="Int64")
    run = qs.Aggregator("square", rule="mean").run(table, pd.Series([2, None, 1], index, "Int64"))
    pd.testing.assert_series_equal(run.predictions, pd.Series([2.0, 5, 3], index, name="combined"))
    aggregator = qs.Aggregator("square", rule="mean")
    assert [aggregator.predict(row) for _, row in table.iterrows()] == [2, 5, 3]
    run = qs.Aggregator("square", rule="mean").run({"a": table["a"], "b": table[7]}, [2, pd.NA, 1])
    assert_array_equal(run.losses, [0, np.nan, 4])


def test_run_raises_on_reordered_pandas_index():
    table = pd.DataFrame({"a": [1.0, 2, 3], "b": [2.0, 3, 5], "y": [1.0, 3, 4]}, [5, 6, 7])
    with pytest.raises(ValueError, match="index"):
        qs.Aggregator("square").run({"a": table["a"], "b": table["b"][::-1]}, table["y"])
    with pytest.raises(ValueError, match="index"):
        qs.Aggregator("square").run(table[["a", "b"]], table["y"][::-1])


def test_stream_uses_union_of_class_sets():
    aggregator, x = (
        qs.Aggregator("log", rule="aa"),
        {"p": {"a": 0.6, "b": 0.4}, "q": {"b": 0.2, "c": 0.8}},
    )
    prediction = aggregator.predict(x)
    assert prediction == pytest.approx({"a": 0.3, "b": 0.3, "c": 0.4})
    aggregator.update(x, "b", dict(reversed(prediction.items())))
    assert_allclose(aggregator.weights, [2 / 3, 1 / 3])
    assert aggregator.certificate().best_expert == "p"
    assert aggregator.certificate().bound == pytest.approx(np.log(2 / 0.4))
    before = snapshot_state(aggregator)
    with pytest.raises(ValueError, match="'d'"):
        aggregator.update({"r": {"d": 1}}, "a")
    with pytest.raises(ValueError, match="'d' is not one of the classes"):
        aggregator.update(x, "d")
    assert snapshot_state(aggregator) == before


@pytest.mark.parametrize(
    "classes", [(1, 0), (5, 7), (True, False), ("1", "0"), (2.5, 1.0), np.array([1, -1])], ids=str
)
def test_numeric_label_is_not_read_as_class_index(classes):
    aggregator, x = qs.Aggregator("log", rule="aa", classes=classes), np.array([[0.7, 0.3]])
    for outcomes in ([classes[0]], np.array(classes[:1]), pd.Series(classes[:1], dtype="category")):
        assert aggregator.run(x[None], outcomes).losses[0] == pytest.approx(-np.log(0.7))
    aggregator.update(x, classes[0])
    assert aggregator.certificate().learner == pytest.approx(-4 * np.log(0.7))


@pytest.mark.parametrize("classes", [(5, 7), ("1", "0")], ids=str)
def test_update_raises_on_ambiguous_numeric_outcome(classes):
    with pytest.raises(ValueError, match="not one of the classes"):
        qs.Aggregator("log", classes=classes).update([[0.7, 0.3]], 1)


def test_predict_accepts_frame_of_experts_by_classes():
    table = pd.DataFrame({"rain": [0.2, 0.6], "sun": [0.8, 0.4]}, ["p", "q"])
    aggregator = qs.Aggregator("log", rule="aa")
    assert dict(aggregator.predict(table)) == pytest.approx({"rain": 0.4, "sun": 0.6})
    aggregator.update(table.iloc[::-1, ::-1], "rain")
    assert dict(zip(aggregator.experts, aggregator.weights, strict=True)) == pytest.approx(
        {"p": 0.25, "q": 0.75}
    )


def test_predict_matches_quantiles_by_level():
    aggregator = qs.Aggregator(losses.Pinball([0.1, 0.9]))
    assert aggregator.predict({"p": {0.9: 4, 0.1: 0}, "q": {"0.1": 2, "0.9": 6}}) == {
        0.1: 1,
        0.9: 5,
    }
    with pytest.raises(ValueError, match=r"0\.5"):
        aggregator.predict({"p": {0.5: 1}})


def test_update_adds_new_names_and_omitted_names_sleep():
    aggregator = qs.Aggregator("square", rule="mean")
    aggregator.update({"a": 1, "b": 3}, 2)
    assert aggregator.predict({"c": 9, "a": 1, "b": None}) == pytest.approx(5)
    assert aggregator.experts == ("a", "b")
    aggregator.update({"c": 9}, 2)
    assert aggregator.experts == ("a", "b", "c")
    assert np.isnan(aggregator.predict({}))


def test_predict_raises_on_unlisted_expert():
    aggregator = qs.Aggregator("square", rule="mean", experts=["a", "b"], prior={"b": 3, "a": 1})
    assert aggregator.predict({"b": 4, "a": 0}) == 3
    with pytest.raises(ValueError, match="'c' is not one of the experts"):
        aggregator.predict({"c": 1})
    aggregator.add_expert("c")
    assert_allclose(aggregator.weights, [1 / 6, 1 / 2, 1 / 3])
    with pytest.raises(ValueError, match="twice"):
        aggregator.add_expert("a")


def test_save_preserves_names_or_raises(tmp_path):
    experts = ["é", 3, 2.5, ("arima", np.int64(2)), None]
    aggregator = qs.Aggregator("log", experts=experts, classes=np.array([True, False]))
    aggregator.save(tmp_path / "state")
    loaded = qs.load(tmp_path / "state")
    assert (loaded.experts, loaded.classes) == (tuple(experts), (True, False))
    aggregator = qs.Aggregator("square", experts=[datetime.date(2020, 1, 1)])
    assert pickle.loads(pickle.dumps(aggregator)).experts == aggregator.experts
    with pytest.raises(TypeError, match=r"to be saved.*date"):
        aggregator.save(tmp_path / "state")
    assert qs.load(tmp_path / "state").experts == tuple(experts)


def test_list_of_dicts_is_read_as_rounds_or_experts():
    rounds = [{"a": 1, "b": 3}, {"b": 30, "a": 10}, {"b": 7}]
    run = qs.Aggregator("square", rule="mean").run(rounds, [2, 20, 6])
    assert (run.experts, run.predictions.tolist()) == (("a", "b"), [2, 20, 7])
    experts = [{"a": 0.6, "b": 0.4}, {"b": 0.2, "c": 0.8}]
    pool = qs.Aggregator("log", rule="mean").predict(experts)
    assert pool == pytest.approx({"a": 0.3, "b": 0.3, "c": 0.4})


def test_run_accepts_lazy_frame_object_columns_and_outcome_frame():
    table, y = {"a": [1.0, 10], "b": [3.0, None]}, pd.DataFrame({"y": [2, 20]})
    for frame in (pl.LazyFrame(table), pd.DataFrame(table, dtype=object)):
        run = qs.Aggregator("square", rule="mean").run(frame, y)
        assert (list(run.predictions), run.losses.tolist()) == ([2, 10], [0, 100])


def test_run_reads_multiindex_columns_as_experts_and_classes():
    a, b = pd.DataFrame({"rain": [0.8], "sun": [0.2]}), pd.DataFrame({"sun": [0.6], "rain": [0.4]})
    run = qs.Aggregator("log", rule="mean").run(pd.concat({"a": a, "b": b}, axis=1), ["rain"])
    assert run.predictions.loc[0].to_dict() == pytest.approx({"rain": 0.6, "sun": 0.4})


def test_run_on_empty_list_fixes_no_shape():
    aggregator = qs.Aggregator("log")
    assert len(aggregator.run([], []).predictions) == 0
    aggregator.update([[0.2, 0.3, 0.5]] * 4, 0)
    assert aggregator.run([], [], keep_weights=True).weights.shape == (0, 4)
    assert (aggregator.run([], []).predictions.shape, aggregator.rounds) == ((0, 3), 1)


@pytest.mark.parametrize("has_names", [True, False])
def test_stream_matches_class_series_by_name(has_names):
    rows = [pd.Series({"u": 0.9, "v": 0.1}), pd.Series({"v": 0.1, "u": 0.9})]
    forecasts, aggregator = (
        dict(zip("ab", rows, strict=True)) if has_names else rows,
        qs.Aggregator("log", rule="boa"),
    )
    for _ in range(3):
        assert aggregator.predict(forecasts) == pytest.approx({"u": 0.9, "v": 0.1})
        aggregator.update(forecasts, "u")
    assert aggregator.weights == pytest.approx([0.5, 0.5])


def test_run_treats_nulls_in_typed_columns_as_missing_forecasts():
    columns = {"a": [1.0, None, 3.0], "b": [2, 5, None], "c": [0.5, 0.25, 4.0]}
    expected = qs.Aggregator("square").run(np.array([*columns.values()], float).T, [1, 2, 3])
    arrow = pa.table(columns)
    for frame in (
        arrow,
        pa.concat_tables([arrow.slice(0, 1), arrow.slice(1)]),
        pd.DataFrame(columns).astype({"a": "Float64", "b": "Int64", "c": "float32"}),
    ):
        actual = qs.Aggregator("square").run(frame, [1, 2, 3])
        assert actual.losses.tolist() == expected.losses.tolist()
