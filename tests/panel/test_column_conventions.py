"""The column names and dtypes that forecasting libraries and frame libraries produce."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum.losses import Pinball
from quasisum.panel import quantile_levels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEYS = {"ds": [1, 2], "cutoff": [0, 1], "y": [1.5, 2.5]}
DECILES = Pinball([0.1, 0.5, 0.9])


def make_table(names):
    return pd.DataFrame(KEYS | dict.fromkeys(names, 2.0))


def select_columns(loss, names, **options):
    columns = qs.Panel(loss, **options).model_columns(make_table(names))
    return {model: " ".join(sorted(own)) for model, own in columns.items()}


@pytest.mark.parametrize(
    "parameters",
    [
        "loc scale",
        "df loc scale",
        "total_count logits",
        "lambda-1 weight-1 lambda-2 weight-2",
        "mu-1 std-1 mu-10 std-10",
        "total_count-1 probs-1",
    ],
)
def test_distribution_parameters_are_not_models(parameters):
    suffixes = ["lo-80", "hi-80", *parameters.split()]
    names = ["NHITS", "DeepAR", *(f"DeepAR-{suffix}" for suffix in suffixes)]
    for loss in ("square", Pinball(0.5)):
        assert list(select_columns(loss, names)) == ["NHITS", "DeepAR"]
        qs.Panel(loss).backtest(make_table(names))
    assert select_columns(DECILES, names) == {"DeepAR": "DeepAR DeepAR-hi-80 DeepAR-lo-80"}


@pytest.mark.parametrize("loss", ["square", Pinball(0.5), Pinball(0.8)])
def test_suffix_without_siblings_is_part_of_model_name(loss):
    names = ["large-scale", "rolling_mean", "ses_0.1", "ses_0.9", "sales_p7"]
    assert select_columns(loss, names) == {name: name for name in names}


def test_numbered_levels_of_several_models_are_read_beside_point_model():
    columns = select_columns(Pinball(0.5), ["a_0.1", "a_0.5", "b_0.1", "b_0.5", "Naive"])
    assert columns == {"a": "a_0.5", "b": "b_0.5", "Naive": "Naive"}


@pytest.mark.parametrize("experts", [None, ["DeepAR"]])
def test_known_model_keeps_reading_its_median_beside_its_mean(experts):
    table = make_table(["DeepAR"]).assign(**{"DeepAR-median": 3.0})
    panel = qs.Panel(Pinball(0.5), experts=experts)
    for index in range(2):
        assert panel.issue(table.iloc[[index]])["combined"].tolist() == [3.0]


def test_median_is_read_in_each_spelling():
    names = ["ETS", "ETS-lo-80", "NHITS-median", "NHITS-hi-80", "TFT", "TFT_ql0.5", "GRU_q0.5_d1.0"]
    expected = {"ETS": "ETS", "NHITS": "NHITS-median", "TFT": "TFT_ql0.5", "GRU": "GRU_q0.5_d1.0"}
    assert select_columns(Pinball(0.5), names) == expected
    assert list(select_columns("square", names)) == ["ETS", "NHITS-median", "TFT", "GRU_q0.5_d1.0"]
    for loss in ("square", Pinball(0.5)):
        for name in ("NHITS", "NHITS-median"):
            assert select_columns(loss, names, experts=[name]) == {name: "NHITS-median"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a-q-0.1 a-q-0.5 a-q-0.9", [0.1, 0.5, 0.9]),
        ("a-q-0.5 a-q-50 a-q-99.5", [0.005, 0.5, 0.995]),
        ("a-q-1 a-q-99", [0.01, 0.99]),
        ("a-median a-lo-80.0 a-hi-80.0", [0.1, 0.5, 0.9]),
        ("a_ql0.25 a_ql0.75", [0.25, 0.75]),
        ("item_id timestamp mean 0.1 0.9", [0.1, 0.9]),
    ],
)
def test_quantile_levels_are_read_from_names(names, expected):
    assert quantile_levels(names.split()) == expected


@pytest.mark.parametrize(("template", "model"), [("{}", "model"), ("m_{}", "m"), ("{}_m", "m")])
def test_autogluon_columns_are_one_model(template, model):
    mean, *quantiles = (template.format(name) for name in ("mean", "0.1", "0.5", "0.9"))
    assert select_columns("square", [mean, *quantiles]) == {mean: mean}
    assert select_columns(DECILES, [mean, *quantiles]) == {model: " ".join(quantiles)}
    assert select_columns(Pinball(0.5), [mean, *quantiles]) == {model: quantiles[1]}


@pytest.mark.parametrize(
    "labels", [[("y", 0.1), ("y", 0.9)], [("y", 0.8, "lower"), ("y", 0.8, "upper")]]
)
def test_sktime_columns_are_read_by_panel_and_aggregator(labels):
    loss, columns = Pinball([0.1, 0.9]), pd.MultiIndex.from_tuples(labels)
    rows = {"a": [1.0, 3.0], "b": [2.0, 6.0]}
    forecasts = {name: pd.DataFrame([row] * 2, columns=columns) for name, row in rows.items()}
    table = pd.concat(forecasts, axis=1)
    for data in (forecasts, table):
        run = qs.Aggregator(loss, rule="mean").run(data, KEYS["y"])
        assert_allclose(run.predictions[[0.1, 0.9]], [[1.5, 4.5]] * 2)
    first_rows = {name: frame.iloc[0] for name, frame in forecasts.items()}
    assert qs.Aggregator(loss, rule="mean").predict(first_rows) == {0.1: 1.5, 0.9: 4.5}
    table = table.set_index(pd.MultiIndex.from_frame(pd.DataFrame(KEYS))).reset_index()
    result = qs.Panel(loss, rule="mean").backtest(table)
    assert_allclose(result[["combined_0.1", "combined_0.9"]], [[1.5, 4.5]] * 2)


def test_aggregator_reads_autogluon_frames():
    frame = pd.DataFrame({"mean": [2.0], "0.1": [1.0], "0.9": [5.0]})
    forecasts = {"a": frame, "b": frame + 2}
    assert_allclose(qs.Aggregator("square", rule="mean").run(forecasts, [0]).predictions, [3])
    run = qs.Aggregator(Pinball([0.1, 0.9]), rule="mean").run(forecasts, [0])
    assert_allclose(run.predictions, [[2, 6]])


def test_aggregator_raises_on_quantiles_of_several_variables():
    frame = pd.DataFrame([[1.0, 2.0]], columns=pd.MultiIndex.from_tuples([("u", 0.1), ("v", 0.9)]))
    with pytest.raises(ValueError, match="one variable"):
        qs.Aggregator(Pinball([0.1, 0.9])).run({"a": frame}, [0])


@pytest.mark.parametrize(
    ("loss", "unread"), [(Pinball([0.1, 0.9]), "b"), (Pinball(0.9), "b"), ("square", "b_ql0.9")]
)
def test_backtest_warns_on_model_without_required_level(loss, unread):
    with pytest.warns(UserWarning, match=f"not read as models.*'{unread}'"):
        qs.Panel(loss).backtest(make_table(["a", "a-lo-80", "a-hi-80", unread]))


def test_backtest_raises_on_level_that_no_model_has():
    with pytest.raises(ValueError, match=r"'0\.95'"):
        qs.Panel(Pinball(0.95)).backtest(make_table(["a", "a-lo-80", "a-hi-80"]))


VALUES, DECIMALS = [3.0, None], [Decimal("3.0"), None]
NUMERIC_COLUMNS = [
    *(pd.Series(VALUES, dtype=d) for d in ("float16", "longdouble", "Int8", "UInt64", "Float32")),
    *(pd.Series(VALUES, dtype=d) for d in ("Sparse[float64]", "category", "double[pyarrow]")),
    *(pd.Series([v, pd.NA], dtype=object) for v in (3, Decimal(3), np.float32(3), np.int16(3))),
    pd.Series(DECIMALS, dtype=pd.ArrowDtype(pa.decimal128(5, 2))),
    *(pl.Series(VALUES).cast(d) for d in (pl.Float16, pl.Int128, pl.UInt128, pl.Decimal(5, 2))),
    *(pa.array(DECIMALS, d(5, 2)) for d in (pa.decimal32, pa.decimal128, pa.decimal256)),
    pa.array(VALUES, pa.float16()),
    pa.array(VALUES).dictionary_encode(),
    pa.RunEndEncodedArray.from_arrays([1, 2], VALUES),
]


@pytest.mark.parametrize("column", NUMERIC_COLUMNS)
def test_numeric_dtype_is_read_as_model_and_target(column):
    build = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(column), pa.table)
    table = build(KEYS | {"y": column, "a": [1.0, 1.0], "b": column})
    result = qs.Panel("square", rule="mean").backtest(table, keep_losses=True)
    assert_allclose(np.asarray(result["combined"]), [2, 1])
    assert_allclose(np.asarray(result["combined_loss"]), [1, np.nan])
    run = qs.Aggregator("square", rule="mean").run(build({"a": [1.0, 1.0], "b": column}), [0, 0])
    assert_allclose(np.asarray(run.predictions), [2, 1])


@pytest.mark.parametrize("values", [[1.5, "failed"], ["1.5", "#DIV/0!"], ["1,5", "2,5"]])
def test_backtest_warns_on_numbers_mixed_with_text(values):
    with pytest.warns(UserWarning, match="stored as text: 'b'"):
        qs.Panel("square").backtest(make_table(["a"]).assign(b=values))


def test_boolean_column_is_model_only_if_listed():
    table = make_table([]).assign(y=[0, 1], a=0.5, b=[True, False])
    with pytest.warns(UserWarning, match="boolean: 'b'"):
        assert qs.Panel("brier").backtest(table)["combined"][0] == pytest.approx(0.5)
    result = qs.Panel("brier", rule="mean", experts=["a", "b"]).backtest(table)
    assert_allclose(result["combined"], [0.75, 0.25])


def test_known_numbered_models_keep_their_columns():
    table, panel = make_table(["a", "a_0.1", "a_0.5", "b"]), qs.Panel(Pinball(0.5))
    columns = panel.model_columns(table)
    panel.backtest(table)
    assert panel.model_columns(table) == columns
