"""The kernel with `Panel` groups or quantile levels in the SIMD lanes equals "expert_lanes"."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses
from support.datasets import (
    GENERATORS,
    RULES,
    add_missing_values,
    get_test_id,
    make_dataset,
    run_batch,
    run_stream,
    snapshot_state,
)
from support.kernels import MULTI_KERNEL_SIMD_LEVELS, expect_kernel, use_kernel

KERNELS = ["expert_lanes", "learner_lanes"]
LANE_RULES = [rule for rule in RULES if rule.name not in ("aa", "ridge")]
SQUARE, QUANTILES = losses.Square(), losses.Pinball([0.2, 0.5, 0.6])
POINT_LOSSES = [SQUARE, losses.Absolute(), losses.Percentage(), losses.Pinball(0.3)]
GROUP_COLUMNS = ["unique_id", "horizon"]
parametrize_rules = pytest.mark.parametrize("rule", LANE_RULES, ids=get_test_id)
parametrize_main_rules = pytest.mark.parametrize("rule", ["auto", "boa", "mlpol", "ewa"])


@functools.cache
def make_table(series_count=7, expert_count=5, horizons=(1, 3), levels=(), is_ragged=True):
    """Return a shuffled table with 40 cutoffs. Callers must not modify it.

    A ragged table has series of unequal length, skipped cutoffs, missing forecasts and outcomes,
    rows without any forecast, and a last expert that joins each series at another cutoff.
    """
    rng = np.random.default_rng(0)
    series, cutoff, horizon = np.array(
        [*itertools.product(range(series_count), range(40), horizons)]
    ).T
    outcomes = rng.uniform(1, 2, (series_count, 40 + max(horizons)))
    y = outcomes[series, cutoff + horizon]
    noise_scale = 0.05 + 0.1 * ((series[:, None] + np.arange(expert_count)) % 3)
    noise = rng.normal(size=(len(y), expert_count, max(len(levels), 1)))
    forecasts = y[:, None, None] + noise_scale[..., None] * np.sort(noise)
    is_kept = np.ones(len(y), bool)
    if is_ragged:
        forecasts[rng.random(forecasts.shape[:2]) < 0.1] = np.nan
        forecasts[rng.random(len(y)) < 0.02] = np.nan
        if expert_count > 1:
            forecasts[cutoff < 6 * (series % 6), -1] = np.nan
        y[(rng.random(outcomes.shape) < 0.08)[series, cutoff + horizon]] = np.nan
        is_kept = (cutoff >= 3 * (series % 3)) & (cutoff < 40 - 7 * (series % 5))
        is_kept &= rng.random(len(y)) < 0.9
    suffixes = [f"_{level}" for level in levels] or [""]
    names = [f"model{n}{suffix}" for n in range(expert_count) for suffix in suffixes]
    keys = {"unique_id": series, "horizon": horizon, "cutoff": cutoff, "ds": cutoff + horizon}
    columns = dict(zip(names, forecasts.reshape(len(y), -1).T, strict=True))
    table = pd.DataFrame({**keys, "y": y, **columns})
    return table[is_kept].sample(frac=1, random_state=0).reset_index(drop=True)


def make_table_for_loss(loss, **options):
    return make_table(levels=tuple(loss.levels) if loss.has_axis else (), **options)


def make_panel(loss=SQUARE, **options):
    return qs.Panel(loss, **{"by": GROUP_COLUMNS, **options})


def select_outputs(result):
    return result.filter(regex="^combined").to_numpy(float)


def collect_panel_state(panel):
    certificate = panel.certificate()
    return {
        "weights": panel.weights().to_numpy(float),
        "summary": panel.summary(per_group=True).drop(columns="model").to_numpy(float),
        "certificate": np.array([certificate.learner, *certificate.experts]),
    }


def run_backtest(table, loss=SQUARE, **options):
    panel = make_panel(loss, **options)
    outputs = select_outputs(panel.backtest(table, keep_weights=True, keep_losses=True))
    return {"outputs": outputs, **collect_panel_state(panel)}


def assert_kernels_are_bit_identical(compute_arrays, *, expects_learner_lanes=True):
    """Compare the dict of arrays from `compute_arrays` under both kernels, and return it."""
    for simd_level in MULTI_KERNEL_SIMD_LEVELS:
        with use_kernel("expert_lanes", simd_level), expect_kernel("expert_lanes"):
            expected = compute_arrays()
        with use_kernel("learner_lanes", simd_level):
            if expects_learner_lanes:
                with expect_kernel("learner_lanes"):
                    actual = compute_arrays()
            else:
                actual = compute_arrays()
            for name, array in expected.items():
                assert_array_equal(actual[name], array, err_msg=name)
    return actual


@pytest.mark.parametrize(
    ("kernel", "series_count", "expert_count", "loss", "rule"),
    [
        ("learner_lanes", 16, 8, SQUARE, "auto"),
        ("learner_lanes", 5, 32, SQUARE, "boa"),
        ("learner_lanes", 8, 3, losses.Absolute(), "mlpol"),
        ("learner_lanes", 8, 3, losses.Pinball([0.1, 0.3, 0.7, 0.9]), "auto"),
        ("expert_lanes", 3, 8, SQUARE, "auto"),
        ("expert_lanes", 8, 33, SQUARE, "auto"),
        ("expert_lanes", 8, 3, SQUARE, "aa"),
        ("expert_lanes", 8, 3, SQUARE, "ridge"),
    ],
    ids=get_test_id,
)
def test_panel_selects_kernel_by_default(
    kernel, series_count, expert_count, loss, rule, simd_level
):
    table = make_table_for_loss(
        loss, series_count=series_count, expert_count=expert_count, horizons=(2,), is_ragged=False
    )
    with expect_kernel(kernel):
        make_panel(loss, rule=rule).backtest(table)


@pytest.mark.parametrize("loss", [*POINT_LOSSES, QUANTILES], ids=get_test_id)
@parametrize_rules
def test_backtest_is_bit_identical_for_each_rule_and_loss(rule, loss):
    table = make_table_for_loss(loss)
    assert_kernels_are_bit_identical(lambda: run_backtest(table, loss, rule=rule))


@pytest.mark.parametrize("generator", [*GENERATORS[1:], generators.Power(0.5)], ids=get_test_id)
@parametrize_main_rules
def test_backtest_is_bit_identical_for_each_generator(rule, generator):
    for loss in (SQUARE, QUANTILES):
        table = make_table_for_loss(loss)
        assert_kernels_are_bit_identical(
            functools.partial(run_backtest, table, loss, rule=rule, generator=generator)
        )


@pytest.mark.parametrize(
    ("series_count", "expert_count"),
    [(1, 3), (4, 1), (5, 2), (7, 7), (8, 8), (9, 9), (13, 16), (16, 17), (17, 31), (6, 32)],
)
@parametrize_main_rules
def test_backtest_is_bit_identical_for_any_group_and_expert_count(rule, series_count, expert_count):
    table = make_table(series_count, expert_count, horizons=(2,))
    assert_kernels_are_bit_identical(lambda: run_backtest(table, rule=rule))


@pytest.mark.parametrize(
    "options",
    [
        {"lag": 3},
        {"lag": 100},
        {"by": ["unique_id", "horizon"]},
        {"prior": {f"model{n}": n for n in range(5)}},
        {"threads": 3},
    ],
    ids=str,
)
@parametrize_main_rules
def test_backtest_is_bit_identical_for_panel_options(rule, options):
    table = make_table(horizons=(1, 2, 7))
    assert_kernels_are_bit_identical(lambda: run_backtest(table, rule=rule, **options))


@pytest.mark.parametrize(
    ("loss", "rule", "expert_count"),
    [
        (SQUARE, "auto", 33),
        (SQUARE, "aa", 5),
        (SQUARE, "ridge", 5),
        (losses.Square((1, 2)), "auto", 5),
        (losses.Pinball([0.2, 0.5, 0.6], shared=True), "auto", 5),
    ],
    ids=get_test_id,
)
def test_forcing_learner_lanes_is_bit_identical_for_other_input(loss, rule, expert_count):
    table = make_table_for_loss(loss, expert_count=expert_count)
    assert_kernels_are_bit_identical(
        lambda: run_backtest(table, loss, rule=rule), expects_learner_lanes=False
    )


@pytest.mark.parametrize("loss", [SQUARE, QUANTILES], ids=get_test_id)
@parametrize_rules
def test_backtest_matches_stream_of_each_group(rule, loss):
    table = make_table_for_loss(loss, series_count=3, is_ragged=False)
    with use_kernel("learner_lanes"), expect_kernel("learner_lanes"):
        result = make_panel(loss, rule=rule).backtest(table)
    for (_, horizon), group in result.sort_values("cutoff").groupby(GROUP_COLUMNS):
        axis_shape = (len(loss.levels),) if loss.has_axis else ()
        forecasts = group.filter(regex="^model").to_numpy().reshape(40, 5, *axis_shape)
        dataset = forecasts, group["y"].to_numpy(), None
        expected = run_stream(qs.Aggregator(loss, rule=rule), dataset, horizon - 1)
        actual = group.filter(regex="^combined_") if loss.has_axis else group["combined"]
        assert_allclose(actual, expected, rtol=0, atol=1e-10)


@parametrize_rules
def test_degenerate_series_do_not_affect_other_lanes(rule):
    table = make_table(8, horizons=(2,), is_ragged=False).copy()
    models = [f"model{n}" for n in range(5)]
    series = table["unique_id"]
    table.loc[series == 1, [*models, "y"]] *= 1e30
    table.loc[series == 2, [*models, "y"]] *= 1e-150
    table.loc[series == 3, "model0"] = table["y"]
    table.loc[series == 4, models] = 1.5
    table.loc[(series == 5) & (table["cutoff"] == 20), "model1"] = 1e20
    table.loc[series == 6, "y"] = np.nan
    table.loc[series == 7, models[1:]] = np.nan
    outputs = assert_kernels_are_bit_identical(lambda: run_backtest(table, rule=rule))["outputs"]
    with use_kernel("learner_lanes", MULTI_KERNEL_SIMD_LEVELS[-1]):
        single_series_outputs = run_backtest(table[series == 0], rule=rule)["outputs"]
    assert_array_equal(outputs[series == 0], single_series_outputs)


@pytest.mark.parametrize("loss", [SQUARE, QUANTILES], ids=get_test_id)
@parametrize_main_rules
def test_backtest_has_no_look_ahead(rule, loss):
    table = make_table_for_loss(loss)
    with use_kernel("learner_lanes"), expect_kernel("learner_lanes"):
        expected = select_outputs(make_panel(loss, rule=rule).backtest(table))
        for cutoff, later_outcome in [(8, 3.0), (19, np.nan), (30, 1e6)]:
            changed, is_issued = table.copy(), table["cutoff"] <= cutoff
            changed.loc[table["ds"] > cutoff, "y"] = later_outcome
            changed.loc[~is_issued, table.filter(regex="^model").columns] *= 2
            actual = select_outputs(make_panel(loss, rule=rule).backtest(changed))
            assert_array_equal(actual[is_issued], expected[is_issued])


def test_backtest_is_bit_identical_for_any_thread_count():
    table = make_table(700, 8)
    with use_kernel("expert_lanes"):
        expected = run_backtest(table, threads=1)
    for thread_count in (1, 2, 5):
        with expect_kernel("learner_lanes"):
            actual = run_backtest(table, threads=thread_count)
        for name, array in expected.items():
            assert_array_equal(actual[name], array, err_msg=f"{name}, {thread_count=}")


def run_daily_job(table, loss, rule, first_cutoff=34):
    """Backtest the cutoffs before `first_cutoff`, then observe and issue at each later one."""
    panel, outcomes = make_panel(loss, rule=rule), table[["unique_id", "ds", "y"]].drop_duplicates()
    history = table[table["cutoff"] < first_cutoff]
    results = [panel.backtest(history.assign(y=history["y"].where(history["ds"] < first_cutoff)))]
    for cutoff, rows in table[table["cutoff"] >= first_cutoff].groupby("cutoff"):
        panel.observe(outcomes[outcomes["ds"] <= cutoff])
        results.append(panel.issue(rows.drop(columns="y")))
    panel.observe(outcomes)
    return {
        "outputs": select_outputs(pd.concat(results).sort_index()),
        **collect_panel_state(panel),
    }


@pytest.mark.parametrize(
    ("loss", "rule", "first_cutoff"),
    [
        *((SQUARE, rule, 34) for rule in LANE_RULES),
        (SQUARE, "auto", 10),
        (QUANTILES, "auto", 34),
        (QUANTILES, "boa", 28),
    ],
    ids=get_test_id,
)
def test_daily_job_matches_backtest(loss, rule, first_cutoff):
    table = make_table_for_loss(loss, series_count=11)
    with use_kernel("expert_lanes"):
        panel = make_panel(loss, rule=rule)
        expected = {"outputs": select_outputs(panel.backtest(table)), **collect_panel_state(panel)}
        sequential = run_daily_job(table, loss, rule, first_cutoff)
    with use_kernel("learner_lanes"), expect_kernel("learner_lanes"):
        actual = run_daily_job(table, loss, rule, first_cutoff)
    for name, array in expected.items():
        assert_array_equal(actual[name], sequential[name], err_msg=name)
        assert_allclose(actual[name], array, rtol=1e-10, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("column", "value"), [("model3", 1e200), ("model3", np.inf), ("y", np.inf)]
)
@pytest.mark.parametrize("thread_count", [1, 3])
def test_backtest_error_is_equal_for_both_kernels(column, value, thread_count):
    table = make_table(19, is_ragged=False).copy()
    table["unique_id"] = "series" + table["unique_id"].astype(str).str.zfill(2)
    valid_table, messages = table.copy(), []
    # In lockstep, the error of the later series occurs first.
    for series, time in [("series09", 31), ("series10", 6), ("series18", 4)]:
        table.loc[(table["unique_id"] == series) & (table["ds"] == time), column] = value
    for kernel in KERNELS:
        with use_kernel(kernel):
            panel = make_panel(threads=thread_count)
            panel.backtest(valid_table)
            initial_weights = panel.weights()
            with pytest.raises(ValueError, match=r"series(09|10|18)") as error:
                panel.backtest(table)
            messages.append(str(error.value))
            pd.testing.assert_frame_equal(panel.weights(), initial_weights, check_exact=True)
    assert messages[0] == messages[1]
    assert column == "y" or column in messages[0]


def make_pinball_loss(level_count):
    return losses.Pinball(np.arange(1, level_count + 1) / (level_count + 1))


def run_levels(loss, dataset, delay, **options):
    aggregator = qs.Aggregator(loss, **options)
    run = run_batch(aggregator, dataset, delay=delay, keep_weights=True)
    state = {name: np.frombuffer(raw, "u1") for name, raw in snapshot_state(aggregator)[1].items()}
    return {"predictions": run.predictions, "losses": run.losses, "weights": run.weights, **state}


@pytest.mark.parametrize(
    ("kernel", "level_count", "expert_count"),
    [
        ("learner_lanes", 23, 8),
        ("learner_lanes", 5, 32),
        ("expert_lanes", 3, 8),
        ("expert_lanes", 23, 33),
    ],
)
def test_run_selects_kernel_for_levels_by_default(kernel, level_count, expert_count, simd_level):
    loss = make_pinball_loss(level_count)
    with expect_kernel(kernel):
        run_batch(qs.Aggregator(loss, rule="boa"), make_dataset(loss, 100, expert_count))


@pytest.mark.parametrize(("level_count", "expert_count"), [(2, 9), (8, 3), (9, 32), (23, 8)])
@parametrize_rules
def test_levels_in_lanes_are_bit_identical_and_match_stream(rule, level_count, expert_count):
    loss = make_pinball_loss(level_count)
    clean = make_dataset(loss, 40, expert_count)
    masked = add_missing_values(clean)
    masked.forecasts[:25, -1] = masked.forecasts[10:14, 0, -1] = np.nan
    for dataset, delay, generator in [
        (clean, 0, "sum"),
        (clean, 3, generators.Power(2)),
        (masked._replace(awake=None), 2, "sum"),
        (masked, np.arange(40) % 4, "sum"),
    ]:
        options = {"rule": rule, "generator": generator}
        actual = assert_kernels_are_bit_identical(
            functools.partial(run_levels, loss, dataset, delay, **options)
        )
        expected = run_stream(qs.Aggregator(loss, **options), dataset, delay)
        assert_allclose(actual["predictions"], expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("value", [np.inf, 1e200])
@pytest.mark.parametrize("level_index", [0, 8, 22])
@pytest.mark.parametrize("kernel", KERNELS)
def test_levels_error_reports_round_and_expert(kernel, level_index, value):
    loss = make_pinball_loss(23)
    dataset = make_dataset(loss, 60, 8)
    with use_kernel(kernel):
        aggregator = qs.Aggregator(loss)
        run_batch(aggregator, dataset)
        initial_state = snapshot_state(aggregator)
        dataset.forecasts[[41, 50], [6, 0], level_index] = value
        with pytest.raises(ValueError, match=r"round 41, expert 6\b"):
            run_batch(aggregator, dataset)
        assert snapshot_state(aggregator) == initial_state
