import functools
import json
import math
import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import quasisum as qs
from quasisum.generators import Custom, Exponential, Focal, Power, Sum
from quasisum.losses import CRPS, Absolute, Log, Pinball, Square
from quasisum.theory import bound, check_axioms, max_eta, mixability_constant, recover_generator

UNIT_SQUARE = Square(bounds=(0, 1))
GENERATORS = [Sum(), Power(0.5), Power(2), Focal(2)]
# Tabulation takes longer than the estimate under test.
tabulate_generator = functools.cache(Custom)


@pytest.mark.parametrize(
    ("loss", "classes", "rates"),
    [
        ("log", 2, [1, 0.4640, 0, 2.475]),
        ("log", 3, [1, 0.4640, 0, 0.7831]),
        ("log", 4, [1, 0.4640, 0, 0.7831]),
        ("log", 5000, [1, 0.4640, 0, 0.7831]),
        ("brier", 2, [1, 0, 2.25, 7.593]),
        ("spherical", 2, [math.sqrt(2), 0, 7.711, 29.34]),
        (UNIT_SQUARE, 2, [2, 0, 9, 33.06]),
        ("linear", 3, [0, 0, 0.5, 0.9841]),
    ],
)
def test_max_eta_matches_reference_table(loss, classes, rates):
    actual = [max_eta(loss, generator, classes=classes) for generator in GENERATORS]
    assert actual == pytest.approx(rates, rel=2e-4, abs=0)


@pytest.mark.parametrize("loss", ["log", "brier", "spherical", "linear", Square((-1, 2))])
@pytest.mark.parametrize("generator", [*GENERATORS, Power(1.5), Exponential(1)], ids=repr)
def test_max_eta_of_custom_generator_is_slightly_below_builtin(loss, generator):
    custom = tabulate_generator(generator)
    for classes in (2, 5):
        rate = max_eta(loss, generator, classes=classes)
        estimate = max_eta(loss, custom, classes=classes)
        assert rate * 0.999 <= estimate <= rate
        assert not estimate.exact


@pytest.mark.parametrize(
    ("loss", "formula", "rate"),
    [
        ("log", lambda x: np.log(1 + x), math.log(2)),
        ("brier", lambda x: np.log(1 + x), 0.5),
        ("linear", lambda x: np.exp(x) - 1, 2 / (1 + math.e)),
    ],
)
def test_max_eta_rounds_down_despite_noise_in_custom_formula(loss, formula, rate):
    assert rate * 0.999 < max_eta(loss, Custom(formula)) <= rate


@pytest.mark.parametrize("a", [0.1, 1, 5])
def test_max_eta_rounds_down_if_infimum_is_not_attained(a):
    # The infimum is a limit at loss 0, where the error of the derivatives is largest.
    noisy_generator = Custom(lambda x: (np.exp(a * x) - 1) / a)
    for loss, width in [("linear", 1), (Absolute((0, 0.2)), 0.2), (Absolute((0, 2)), 2)]:
        rate = 2 * a / (1 + math.exp(a * width))
        assert rate * 0.9999 < max_eta(loss, Exponential(a)) <= rate
        assert rate * 0.998 < max_eta(loss, noisy_generator) <= rate


def compute_required_c(loss, generator, eta, forecasts, weights):
    """Return c by its definition. `forecasts` has shape mixtures × experts × classes."""
    outcomes = np.arange(forecasts.shape[-1])[:, None]
    costs = eta * generator(qs.losses.resolve(loss)(forecasts[:, None], outcomes))
    psi = -np.log1p((weights[:, None] * np.expm1(-costs)).sum(-1)) / eta
    return qs.substitute(generator.inverse(psi), loss=loss, generator=generator)[1]


def maximize_required_c(loss, generator, eta, classes, expert_count):
    """Search mixtures of any forecasts, without using symmetry or curvature."""

    def compute_objective(points):
        logits = points.T.reshape(-1, expert_count, classes + 1)
        forecasts, weights = (
            special.softmax(logits[..., 1:], -1),
            special.softmax(logits[..., 0], 1),
        )
        return -compute_required_c(loss, generator, eta, forecasts, weights)

    bounds = ([(-1, 1)] + [(-5, 5)] * classes) * expert_count
    settings = {"vectorized": True, "updating": "deferred", "polish": False, "tol": 0}
    return -optimize.differential_evolution(
        compute_objective, bounds, rng=0, maxiter=150, **settings
    ).fun


MIXABLE_GAMES = [
    ("log", Power(0.5), 3),
    ("log", Focal(2), 3),
    ("brier", Power(2), 3),
    ("brier", Exponential(1), 4),
    ("spherical", Sum(), 4),
    ("spherical", Power(2), 3),
    ("spherical", Focal(2), 4),
]


@pytest.mark.parametrize(("loss", "generator", "classes"), MIXABLE_GAMES, ids=repr)
def test_max_eta_is_threshold_for_required_c_above_one(loss, generator, classes):
    rate = max_eta(loss, generator, classes=classes)
    assert maximize_required_c(loss, generator, rate, classes, 2) <= 1 + 1e-9
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 1, classes)) + rng.normal(0, 0.1, (20_000, 2, classes))
    similar_mixtures = special.softmax(logits, -1), np.full((20_000, 2), 0.5)
    assert compute_required_c(loss, generator, rate, *similar_mixtures).max() <= 1 + 1e-9
    assert compute_required_c(loss, generator, 1.1 * rate, *similar_mixtures).max() > 1 + 1e-6


@pytest.mark.parametrize(
    ("loss", "generator", "classes"), [*MIXABLE_GAMES[:3], MIXABLE_GAMES[5]], ids=repr
)
def test_mixability_constant_matches_worst_mixture(loss, generator, classes):
    eta = 2 * max_eta(loss, generator, classes=classes)
    c = mixability_constant(loss, generator, eta=eta, classes=classes)
    assert not c.exact
    assert c * 0.99 < maximize_required_c(loss, generator, eta, classes, classes) < c * (1 + 1e-6)


def test_max_eta_covers_outcome_pairs_inside_interval():
    generator, width = Custom(lambda x: x + 0.5 * np.tanh(8 * (x - 0.1)) / 8 + np.tanh(0.8) / 16), 1
    distances = np.linspace(1e-3, width, 1000)
    slope = 2 * distances * (1 + 0.5 / np.cosh(8 * (distances**2 - 0.1)) ** 2)
    convexity = np.gradient(np.log(slope), distances)
    rates = np.add.outer(convexity, convexity) / np.add.outer(slope, slope)
    interior_rate = rates[np.add.outer(distances, distances) <= width + 1e-9].min()
    boundary_rate = np.fliplr(rates[:-1, :-1]).diagonal().min()
    assert 0 < interior_rate < 0.9 * boundary_rate
    assert max_eta(Square((0, width)), generator) == pytest.approx(interior_rate, rel=2e-3)


def test_max_eta_detects_local_concavity():
    locally_concave = Custom(lambda x: x - 0.002 * (np.tanh((x - 0.7312) / 0.01) + 1))
    assert max_eta("brier", locally_concave) == max_eta("log", locally_concave, classes=3) == 0


def test_max_eta_matches_closed_forms_for_non_class_losses():
    assert max_eta(Square((10, 14))) == 2 / 16
    assert max_eta(Absolute((0, 2)), Power(2)) == 0.5
    assert max_eta(CRPS([1, 2, 5])) == 0.5
    assert max_eta("log_density") == 1
    assert max_eta(Absolute((0, 1))) == max_eta(CRPS([0, 1]), "focal") == 0
    for loss in ("square", "absolute", "percentage", Pinball(0.9), Pinball([0.1, 0.9])):
        assert max_eta(loss) == max_eta(loss, Power(2)) == 0
        assert mixability_constant(loss, eta=1e-6) == math.inf


@pytest.mark.parametrize("eta", [0.01, 1, 30])
def test_mixability_constant_search_matches_closed_form(eta):
    linear = eta / (2 * math.log(2 / (1 + math.exp(-eta))))
    identity = tabulate_generator(Sum())
    for loss, classes, c in [
        ("linear", 2, linear),
        ("linear", 3, linear),
        (Absolute((3, 4)), 2, linear),
        ("log", 3, max(1, eta)),
    ]:
        closed_form = mixability_constant(loss, eta=eta, classes=classes)
        searched = mixability_constant(loss, identity, eta=eta, classes=classes)
        assert (closed_form.exact, searched.exact) == (True, False)
        assert [closed_form, searched] == pytest.approx([c, c], rel=1e-6)


def test_mixability_constant_is_equal_for_rescaled_games():
    c = mixability_constant("brier", eta=3)
    assert c > 2
    assert mixability_constant(UNIT_SQUARE, eta=6) == pytest.approx(c)
    assert mixability_constant(CRPS([0, 1, 2]), eta=3) == pytest.approx(c)


def test_mixability_constant_increases_with_class_count():
    actual = [mixability_constant("log", "focal", eta=1, classes=k) for k in (2, 3, 4, 6)]
    assert 1 == actual[0] < actual[1] < actual[2] < actual[3]
    # Equal weights on K one-hot experts force the uniform prediction, whose cost is u(ln K).
    assert (
        mixability_constant("log", "focal", eta=5, classes=1000) + 1e-6 >= 5 * (1 - 1 / 1000) ** 2
    )


def test_mixability_constant_is_infinite_for_log_loss_under_superlinear_generator():
    for generator in (Power(1.01), Power(2), Exponential(0.1), Custom(lambda x: x * np.log1p(x))):
        assert max_eta("log", generator) == 0
        assert mixability_constant("log", generator, eta=0.5) == math.inf
    for epsilon, c in [(1e-10, 2.49), (1e-100, 27.8)]:
        psi = np.sqrt(-np.array([np.log1p(-epsilon), np.log(epsilon)]) / 0.5)
        required_c = qs.substitute(psi, loss=Log(floor=0), generator=Power(2))[1]
        assert required_c == pytest.approx(c, rel=3e-3)


def test_value_is_float_with_exact_flag():
    exact, estimate = max_eta("brier"), max_eta("log", "focal")
    assert (exact.exact, estimate.exact) == (True, False)
    assert (json.dumps(exact), f"{estimate:.2f}", type(exact + 1)) == ("1.0", "2.48", float)
    assert pickle.loads(pickle.dumps(exact)).exact
    assert not bound(1.0, eta=1, experts=2, c=estimate).exact


def test_aa_defaults_to_max_eta():
    rng = np.random.default_rng(0)
    forecasts, outcomes = rng.dirichlet(np.ones(3), (50, 4)), rng.integers(3, size=50)
    runs = [
        qs.Aggregator("spherical", generator="focal", rule=qs.rules.AA(eta)).run(
            forecasts, outcomes
        )
        for eta in (None, max_eta("spherical", "focal", classes=3))
    ]
    np.testing.assert_array_equal(runs[0].predictions, runs[1].predictions)
    assert runs[0].c.max() <= 1


def test_bound_matches_closed_form():
    assert bound(10, eta=2, experts=8) == pytest.approx(10 + math.log(8) / 2)
    assert bound([-3, 1], eta=1) == pytest.approx(math.log(2) - 3)
    with_prior = bound([1, 2, 0], Power(2), eta=0.5, c=1.5, prior=[1, 99, 0])
    assert with_prior == pytest.approx(math.sqrt(1.5 * (4 - 2 * math.log(0.99))))
    assert bound(0, eta=1, experts=1, c=math.inf) == math.inf


def test_bound_raises_on_unequal_pandas_indexes():
    with pytest.raises(ValueError, match="same index"):
        bound(pd.Series({"a": 1, "b": 2}), eta=1, prior=pd.Series({"b": 1, "a": 9}))


def test_bound_matches_certificate():
    rng = np.random.default_rng(1)
    prior = rng.dirichlet(np.ones(5))
    aggregator = qs.Aggregator("log", generator=Power(2), rule=qs.rules.AA(eta=0.5), prior=prior)
    aggregator.run(rng.dirichlet(np.ones(4), (200, 5)), rng.integers(4, size=200))
    certificate = aggregator.certificate()
    assert bound(
        certificate.experts, Power(2), eta=0.5, c=certificate.c, prior=prior
    ) == pytest.approx(certificate.bound)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: max_eta("log", classes=1), ValueError, "classes"),
        (lambda: max_eta("log", classes=2.5), TypeError, "classes"),
        (lambda: mixability_constant("log", eta=0), ValueError, "eta"),
        (lambda: mixability_constant("log", eta=math.nan), ValueError, "eta"),
        (lambda: mixability_constant("log", eta="1"), TypeError, "eta"),
        (lambda: mixability_constant("log_density", "focal", eta=1), ValueError, "plain sum"),
        (lambda: bound(1.0, eta=1), ValueError, "experts"),
        (lambda: bound([1, 2], eta=1, experts=3), ValueError, "experts"),
        (lambda: bound([1, 2], eta=1, c=0.5), ValueError, "at least 1"),
        (lambda: bound([1, 2], eta=1, prior=[0, 0]), ValueError, "prior"),
        (lambda: bound([-1, 2], Power(2), eta=1), ValueError, "negative"),
        (lambda: check_axioms("sum"), TypeError, "function"),
        (lambda: check_axioms(lambda x: math.nan), ValueError, "nan"),
        (lambda: recover_generator(np.mean), ValueError, "associative +fails"),
    ],
)
def test_theory_functions_raise_on_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "generator", [*GENERATORS, Power(0.02), Power(10), Exponential(0.01), Exponential(9)], ids=repr
)
def test_check_axioms_accepts_quasi_sums_and_detects_homogeneity(generator):
    report = check_axioms(generator.aggregate)
    assert report, str(report)
    assert bool(report.homogeneous) == isinstance(generator, Sum | Power)


@pytest.mark.parametrize(
    ("aggregate", "failed"),
    [
        (np.mean, ("associative",)),
        (max, ("increasing",)),
        (min, ("increasing",)),
        (special.logsumexp, ("loss_compatible",)),
        (lambda x: (x**2).sum(), ("associative",)),
        (lambda x: x @ 0.9 ** np.arange(len(x)), ("associative",)),
        (lambda x: x.sum() + max(np.count_nonzero(x) - 1, 0), ("continuous",)),
        (lambda x: x.sum() + (x.sum() > 3), ("continuous", "associative")),
    ],
)
def test_check_axioms_returns_valid_counterexample(aggregate, failed):
    report = check_axioms(aggregate)
    assert not report
    assert report.failed == failed
    example = getattr(report, failed[0]).counterexample
    assert example.values == tuple(aggregate(np.array(x)) for x in example.inputs)
    assert str(example) in str(report)


def test_check_axioms_reports_tie_for_maximum():
    example = check_axioms(max).increasing.counterexample
    assert example.inputs[0] < example.inputs[1]
    assert example.values[0] == example.values[1]


def test_recover_generator_returns_power_if_homogeneous():
    assert recover_generator(sum) == Sum()
    assert recover_generator(lambda x: np.sqrt(x).sum() ** 2) == Power(0.5)


@pytest.mark.parametrize(
    ("aggregate", "u"),
    [
        (lambda x: 2 * (s := sum(x + x**2)) / (1 + (1 + 4 * s) ** 0.5), lambda x: x + x**2),
        (lambda x: math.log(sum(math.exp(v) - 1 for v in x) + 1), np.expm1),
        (lambda x: np.prod(1 + x) - 1, np.log1p),
    ],
)
def test_recover_generator_matches_true_generator_up_to_factor(aggregate, u):
    actual, x = recover_generator(aggregate), np.geomspace(1e-3, 50, 40)
    np.testing.assert_allclose(actual(x), u(x) / u(1.0), rtol=1e-6)
    assert actual.aggregate(x[:30]) == pytest.approx(aggregate(x[:30]), rel=1e-7)


@pytest.mark.parametrize("pseudo_count", [1.0, 0.5], ids=["Laplace", "Krichevsky-Trofimov"])
def test_aa_on_quadrature_nodes_matches_infinite_pool(pseudo_count):
    outcomes = np.random.default_rng(0).binomial(1, 0.8, 120)
    nodes, prior = special.roots_sh_jacobi(64, 2 * pseudo_count - 1, pseudo_count)
    forecasts = np.broadcast_to(np.c_[1 - nodes, nodes], (120, 64, 2))
    aggregator = qs.Aggregator("log", rule=qs.rules.AA(eta=1), prior=prior / prior.sum())
    ones = np.cumsum(outcomes) - outcomes
    expected = (ones + pseudo_count) / (np.arange(120) + 2 * pseudo_count)
    predictions = aggregator.run(forecasts, outcomes).predictions
    np.testing.assert_allclose(predictions[:, 1], expected, rtol=0, atol=1e-9)


def test_global_game_regret_approaches_bound_without_exceeding(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "global_game.py"))
    records = example["main"]()
    assert "linear, sum" in capsys.readouterr().out
    assert len(records) == 4
    for record in records:
        assert (record.learner <= record.bound + 1e-9).all()
        assert record.regret_fraction > 0.97


@pytest.mark.parametrize("base", [qs.losses.Loss, qs.losses.Brier.__base__])
def test_theory_claims_no_rate_for_unknown_loss(base, monkeypatch):
    monkeypatch.setattr(qs.losses.Loss, "_registry", dict(qs.losses.Loss._registry))
    unknown_loss = type("NewLoss", (base,), {"name": "new", "__module__": "quasisum.losses"})()
    for generator in (Sum(), Power(2)):
        assert (max_eta(unknown_loss, generator), max_eta(unknown_loss, generator).exact) == (
            0,
            False,
        )
        with pytest.raises(ValueError, match="no known constant"):
            mixability_constant(unknown_loss, generator, eta=1)
