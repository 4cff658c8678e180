import itertools
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import quasisum as qs
from quasisum import oracles

LEVELS = (0.1, 0.5, 0.9)
GRID = (-4.0, -1.0, -0.5, 0.0, 0.25, 2.0, 4.0)
POINT_LOSSES = [
    qs.losses.Square(),
    qs.losses.Absolute(),
    qs.losses.Percentage(),
    qs.losses.Pinball(0.9),
]
LOSSES = [
    *POINT_LOSSES,
    qs.losses.Pinball(LEVELS, shared=True),
    qs.losses.CRPS(GRID),
    qs.losses.Log(),
    qs.losses.Brier(),
    qs.losses.Spherical(),
    qs.losses.Linear(),
    qs.losses.LogDensity(),
]
ORACLES = [oracles.expert, oracles.convex, oracles.linear, oracles.shifting]
parametrize_losses = pytest.mark.parametrize(
    "loss", LOSSES, ids=lambda loss: f"{loss.name}-{loss.kind}"
)
parametrize_point_losses = pytest.mark.parametrize("loss", POINT_LOSSES, ids=lambda loss: loss.name)


def make_history(loss, round_count=40, expert_count=3, seed=0):
    rng = np.random.default_rng(seed)
    if loss.kind == "class":
        y = rng.integers(3, size=round_count)
        x = rng.dirichlet(np.ones(3), (round_count, expert_count)) + 0.4 * np.eye(3)[y][:, None]
        return x / 1.4, y
    y = rng.uniform(-2, 2, round_count)
    x = y[:, None] + rng.normal(size=(round_count, expert_count)) * rng.uniform(
        0.7, 1.3, expert_count
    )
    if loss.kind == "density":
        return -((x - y[:, None]) ** 2), y
    if loss.kind == "cdf":
        cdf = 1 / (1 + np.exp(2 * (x[..., None] - GRID)))
        return cdf / cdf[..., -1:], y
    if loss.kind == "quantile":
        x = x[..., None] + np.sort(rng.normal(size=(expert_count, len(LEVELS))))
    return x + 10, y + 10


def compute_mean_loss(loss, x, y, weights):
    if loss.kind == "density":
        return -np.log(np.exp(x) @ weights).mean()
    return loss(np.einsum("tn...,n->t...", x, weights), y).mean()


def test_oracles_match_opera(shared):
    table = np.loadtxt(
        shared("data/electric_load.csv"), delimiter=",", skiprows=1, usecols=range(1, 7)
    )
    x, y = table[:, 1:], table[:, 0]
    for key, expected in json.loads(shared("reference/opera.json").read_text())["oracles"].items():
        kind, name = key.split("/")
        loss = qs.losses.Pinball(0.9) if name == "pinball" else name
        if kind == "shifting":
            expected_loss = expected["mean_loss_by_max_switches"]
            actual_loss = [
                oracles.shifting(x, y, loss, switches=m).mean_loss
                for m in range(len(expected_loss))
            ]
        else:
            expected_loss, actual_loss = (
                expected["mean_loss"],
                getattr(oracles, kind)(x, y, loss).mean_loss,
            )
        assert_allclose(actual_loss, expected_loss, rtol=1e-9, err_msg=key)


@parametrize_losses
def test_convex_is_optimal_on_simplex_grid(loss):
    x, y = make_history(loss)
    best = oracles.convex(x, y, loss)
    assert best.weights.min() >= 0
    assert best.weights.sum() == pytest.approx(1, abs=1e-14)
    assert best.mean_loss == pytest.approx(compute_mean_loss(loss, x, y, best.weights), rel=1e-12)
    for grid_point in itertools.product(range(9), repeat=3):
        if sum(grid_point) == 8:
            for step in (1, 1e-2, 1e-5):
                candidate = (1 - step) * best.weights + step * np.array(grid_point) / 8
                assert best.mean_loss <= compute_mean_loss(loss, x, y, candidate) + 1e-12


@parametrize_losses
def test_convex_is_optimal_with_hundreds_of_experts(loss):
    x, y = make_history(loss, round_count=60, expert_count=200)
    best = oracles.convex(x, y, loss)
    for candidate in 0.9999 * best.weights + 0.0001 * np.eye(200):
        assert best.mean_loss <= compute_mean_loss(loss, x, y, candidate) + 1e-11


@pytest.mark.parametrize(("oracle", "expert_count"), [(oracles.convex, 150), (oracles.linear, 12)])
def test_pinball_oracles_match_primal_linear_program(oracle, expert_count):
    loss, round_count = qs.losses.Pinball(0.8), 120
    x, y = make_history(loss, round_count, expert_count)
    rows, targets = np.hstack([x, np.eye(round_count), -np.eye(round_count)]), y
    if oracle is oracles.convex:
        rows = np.vstack([rows, np.arange(rows.shape[1]) < expert_count])
        targets = np.append(y, 1)
    bounds = [(0 if oracle is oracles.convex else None, None)] * expert_count + [
        (0, None)
    ] * 2 * round_count
    cost = np.repeat([0, 0.8, 0.2], [expert_count, round_count, round_count]) / round_count
    expected = linprog(cost, A_eq=rows, b_eq=targets, bounds=bounds).fun
    assert oracle(x, y, loss).mean_loss == pytest.approx(expected, rel=1e-9)


@parametrize_point_losses
def test_linear_is_optimal_under_perturbation(loss):
    x, y = make_history(loss)
    best = oracles.linear(x, y, loss)
    assert best.mean_loss == pytest.approx(compute_mean_loss(loss, x, y, best.weights))
    for step in np.random.default_rng(1).normal(0, 1e-5, (50, 3)):
        assert best.mean_loss <= compute_mean_loss(loss, x, y, best.weights + step)


@pytest.mark.parametrize("oracle", [oracles.convex, oracles.linear])
def test_oracles_fit_each_quantile_level_separately(oracle):
    loss = qs.losses.Pinball(LEVELS)
    x, y = make_history(loss)
    separate_fits = [
        oracle(x[..., k], y, qs.losses.Pinball(level)) for k, level in enumerate(LEVELS)
    ]
    joint_fit = oracle(x, y, loss)
    assert_allclose(joint_fit.weights.T, [fit.weights for fit in separate_fits], atol=1e-10)
    assert joint_fit.mean_loss == pytest.approx(np.mean([fit.mean_loss for fit in separate_fits]))


@pytest.mark.parametrize("shift", [0, -1e4])
def test_convex_matches_closed_form_under_log_density(shift):
    best = oracles.convex(np.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8]]) + shift, None, "log_density")
    assert_allclose(best.weights, [7 / 9, 2 / 9], rtol=1e-9)
    assert best.mean_loss == pytest.approx(-np.log([2 / 3, 2 / 3, 1 / 3]).mean() - shift)


def test_convex_recovers_frequencies_with_disjoint_supports():
    counts = np.append(2000, np.ones(70, dtype=int))
    x = np.where(np.repeat(np.eye(71), counts, axis=0), 0, -np.inf)
    assert_allclose(oracles.convex(x, loss="log_density").weights, counts / 2070, rtol=1e-7)


def test_oracles_ignore_round_with_only_infinite_losses():
    x = [[-1, -3], [-np.inf, -np.inf], [-3, -0.5], [-3, -0.5]]
    assert_array_equal(oracles.expert(x, loss="log_density").weights, [0, 1])
    assert oracles.shifting(x, loss="log_density", switches=0).path.tolist() == [1, 1, 1, 1]
    best = oracles.convex(x, loss="log_density")
    assert best.mean_loss == np.inf
    assert_allclose(best.weights, oracles.convex(np.delete(x, 1, 0), loss="log_density").weights)


@parametrize_losses
@pytest.mark.parametrize("power", [1, 10])
def test_shifting_matches_exhaustive_search(loss, power):
    x, y = make_history(loss, round_count=7)
    generator = "sum" if power == 1 else qs.generators.Power(power)
    paths = np.array(list(itertools.product(range(3), repeat=7)))
    totals = (loss(x, y[:, None]) ** power)[range(7), paths].sum(axis=1)
    for switches in range(7):
        best = oracles.shifting(x, y, loss, switches=switches, generator=generator)
        is_feasible = np.count_nonzero(np.diff(paths), axis=1) <= switches
        assert best.switches <= switches
        assert (best.losses**power).sum() == pytest.approx(
            totals[is_feasible].min(), rel=1e-12, abs=0
        )
        assert_array_equal(best.weights, np.eye(3)[best.path])
    no_switch_oracle = oracles.shifting(x, y, loss, switches=0, generator=generator)
    assert_array_equal(
        oracles.expert(x, y, loss, generator=generator).weights, no_switch_oracle.weights[0]
    )


def test_shifting_recovers_regimes_despite_outliers():
    rng = np.random.default_rng(0)
    regimes = np.repeat([4, 0, 5, 2], [9001, 2, 17000, 4000])
    x = rng.uniform(2, 3, (len(regimes), 6))
    x[rng.integers(len(x), size=50), rng.integers(6, size=50)] = 1e40
    x[np.arange(len(x)), regimes] = 0.1
    x[::1000, 1] = 0
    assert_array_equal(oracles.shifting(x, np.zeros(len(x)), "square", switches=3).path, regimes)


def test_expert_prefers_low_variance_under_convex_generator():
    x, y = [[0, 2], [0, 2], [5, 2]], [0, 0, 0]
    assert oracles.expert(x, y, "absolute").weights[0] == 1
    for unit in (1e-60, 1, 1e60):
        best = oracles.expert(
            np.multiply(x, unit), y, "absolute", generator=qs.generators.Power(10)
        )
        assert best.weights[1] == 1
        assert best.mean_loss == pytest.approx(2 * unit, rel=1e-12, abs=0)


@parametrize_point_losses
@pytest.mark.parametrize("oracle", ORACLES)
def test_oracle_weights_are_scale_invariant(oracle, loss):
    x, y = make_history(loss, expert_count=5)
    for unit in (1e-30, 1e-9, 1e9, 1e30):
        assert_allclose(
            oracle(x * unit, y * unit, loss).weights, oracle(x, y, loss).weights, atol=1e-9
        )


@parametrize_point_losses
@pytest.mark.parametrize("oracle", [oracles.convex, oracles.linear])
def test_oracles_handle_degenerate_experts(oracle, loss):
    x, y = make_history(loss)
    expected = oracle(x, y, loss).mean_loss
    assert oracle(np.tile(x, 2), y, loss).mean_loss == pytest.approx(expected)
    assert oracle(np.column_stack([x, y]), y, loss).mean_loss == pytest.approx(0, abs=1e-12)
    assert oracle(np.column_stack([x, 1e12 * x[::-1, 0]]), y, loss).mean_loss <= expected + 1e-12
    assert oracle(np.zeros_like(x), y, loss).mean_loss == pytest.approx(loss(0 * y, y).mean())
    assert oracle(x[:1], y[:1], loss).mean_loss <= oracles.expert(x[:1], y[:1], loss).mean_loss


@parametrize_losses
@pytest.mark.parametrize("oracle", [oracles.expert, oracles.convex, oracles.shifting])
def test_oracles_impute_missing_forecasts_with_round_mean(oracle, loss):
    x, y = make_history(loss)
    imputed = x.copy()
    pair = x[5, 1:]
    imputed[5, 0] = np.log(np.exp(pair).mean()) if loss.kind == "density" else pair.mean(axis=0)
    expected = oracle(imputed[1:], y[1:], loss)

    x[5, 0] = x[0] = np.nan
    x = np.insert(x, 1, np.nan, axis=1)
    original = x.copy()
    best = oracle(x, y, loss)
    assert_allclose(best.losses, np.append(np.nan, expected.losses), rtol=1e-6, atol=1e-13)
    assert not best.weights[..., 1].any()
    assert_array_equal(x, original)


def test_expert_imputes_only_missing_quantile_level():
    best = oracles.expert([[[1, np.nan], [-9, 5]]], [1], qs.losses.Pinball([0.25, 0.75]))
    assert best.mean_loss == (0 + 0.25 * 4) / 2


def test_expert_gains_nothing_by_skipping_difficult_round():
    best = oracles.expert([[1, 0.5], [np.nan, 9], [0, 50]], [0, 0, np.nan], "absolute")
    assert_array_equal(best.weights, [0, 1])
    assert best.mean_loss == 4.75


def test_oracles_raise_on_invalid_input():
    with pytest.raises(ValueError, match="not a probability distribution"):
        oracles.linear([[[0.5, 0.5]]], [0], "brier")
    with pytest.raises(ValueError, match="no round has both"):
        oracles.convex([[1.0, 2.0]], [np.nan], "square")
    with pytest.raises(ValueError, match=r"round 1.*expert 0"):
        oracles.convex([[1, 2], [np.inf, 2]], [1, 1], "square")
    with pytest.raises(ValueError, match="negative losses"):
        oracles.expert([[1.0, 2.0]], loss="log_density", generator=qs.generators.Power(2))
    with pytest.raises(ValueError, match="switches must be non-negative"):
        oracles.shifting([[1, 2]], [1], "square", switches=-1)
    with pytest.raises(TypeError, match="integer"):
        oracles.shifting([[1, 2]], [1], "square", switches=1.5)
    with pytest.raises(ValueError, match="switches must be at most 6,709"):
        oracles.shifting(np.tile(np.eye(2), (20_000, 1)), np.zeros(40_000), switches=30_000)


def test_oracles_accept_labeled_input():
    frame = pd.DataFrame({"high": [3.0, 4.0], "low": [0.0, 1.0]})
    best = oracles.convex(frame, pd.Series([1, 2]), "square")
    assert dict(zip(best.experts, best.weights, strict=True)) == pytest.approx(
        {"high": 1 / 3, "low": 2 / 3}
    )
    best = oracles.expert([[[0.7, 0.3], [0.4, 0.6]]], ["z"], "log", classes=("z", "a"))
    assert best.mean_loss == pytest.approx(-np.log(0.7))


@pytest.mark.parametrize("oracle", ORACLES)
def test_oracles_raise_on_unequal_pandas_indexes(oracle):
    frame = pd.DataFrame({"high": [3.0, 4.0], "low": [0.0, 1.0]}, index=["mon", "tue"])
    with pytest.raises(ValueError, match="same index"):
        oracle(frame, pd.Series([2, 1], index=["tue", "mon"]))
