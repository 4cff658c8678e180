"""The default rule, with no settings, on real and simulated data."""

import numpy as np
import pytest

import quasisum as qs
from support.datasets import is_supported


def load_weather(shared, station):
    dataset = np.load(shared(f"data/weather/{station}_experts.npz"))
    return "log", dataset["forecasts"], dataset["outcomes"], 0


def load_tennis(shared, loss):
    table = np.loadtxt(shared("data/tennis.tsv"))
    return loss, table[:, 3:].reshape(-1, 4, 2), table[:, 1:3].argmax(axis=1), 0


def load_contest(shared, loss):
    percents = np.genfromtxt(shared("data/contest_forecasts.csv"), delimiter=",", skip_header=1)
    probabilities = percents[:, 1:].T / 100
    outcomes = np.loadtxt(shared("data/contest_outcomes.csv"), delimiter=",", skiprows=1)[:, 1]
    return loss, np.stack([1 - probabilities, probabilities], axis=-1), outcomes, 0


def load_electricity(shared, delay):
    path = shared("data/electric_load.csv")
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 7))
    return "square", table[:, 1:], table[:, 0], delay


def make_digit_forecasts(_shared, seed):
    from sklearn import datasets, ensemble, linear_model, naive_bayes, neighbors, tree

    images, labels = datasets.load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(seed).permutation(len(labels)), [540])
    models = [
        linear_model.LogisticRegression(max_iter=1000),
        naive_bayes.GaussianNB(),
        tree.DecisionTreeClassifier(random_state=0),
        neighbors.KNeighborsClassifier(),
        ensemble.RandomForestClassifier(50, random_state=0),
    ]
    forecasts = [m.fit(images[train], labels[train]).predict_proba(images[test]) for m in models]
    return "log", np.stack(forecasts, axis=1), labels[test], 0


def make_random_walk(_shared, seed):
    """Return forecasts at horizon 7: the last value, three moving averages and a drift."""
    walk, cutoffs = np.random.default_rng(seed).normal(size=2040).cumsum(), np.arange(30, 2030)
    means = [
        np.convolve(walk, np.ones(window_length) / window_length)[cutoffs]
        for window_length in (1, 3, 7, 28)
    ]
    drift = walk[cutoffs] + (walk[cutoffs] - walk[cutoffs - 14]) / 2
    return "square", np.stack([*means, drift], axis=1), walk[cutoffs + 7], 6


DATASETS = [
    (load_weather, "zugspitze"),
    (load_weather, "weinbiet"),
    (load_tennis, "log"),
    (load_tennis, "brier"),
    (load_contest, "log"),
    (load_contest, "brier"),
    (make_digit_forecasts, 0),
    (load_electricity, 0),
    (load_electricity, 4),
]


def compute_mean_loss(loss, forecasts, outcomes, delay, rule="auto"):
    return qs.Aggregator(loss, rule=rule).run(forecasts, outcomes, delay=delay).losses.mean()


@pytest.mark.parametrize(("load_dataset", "variant"), DATASETS)
def test_auto_loss_is_below_unweighted_mean(shared, load_dataset, variant):
    dataset = load_dataset(shared, variant)
    assert compute_mean_loss(*dataset) < compute_mean_loss(*dataset, rule="mean")


def test_auto_rmse_is_below_opera_default_on_electric_load(shared):
    assert compute_mean_loss(*load_electricity(shared, 0)) ** 0.5 < 1491.9


@pytest.mark.parametrize("loss", ["square", "absolute"])
@pytest.mark.parametrize("delay", [0, 4])
def test_auto_is_within_one_percent_of_best_rule_on_electric_load(shared, loss, delay):
    _, *dataset = load_electricity(shared, delay)
    root = 0.5 if loss == "square" else 1
    errors = {
        name: compute_mean_loss(loss, *dataset, rule=name) ** root
        for name in qs.rules.Rule.names()
        if is_supported(loss, "sum", name)
    }
    assert errors["auto"] < errors["mlpol"]
    assert errors["auto"] < 1.01 * min(errors.values())


def test_auto_loss_is_insensitive_to_wide_bounds(shared):
    _, *dataset = load_electricity(shared, 0)
    assert compute_mean_loss(
        qs.losses.Square((30_000, 100_000)), *dataset
    ) < 1.05 * compute_mean_loss("square", *dataset)


@pytest.mark.parametrize("seed", range(5))
def test_auto_loss_is_near_unweighted_mean_on_delayed_random_walk(seed):
    dataset = make_random_walk(None, seed)
    assert compute_mean_loss(*dataset) < 1.01 * compute_mean_loss(*dataset, rule="mean")


@pytest.mark.parametrize(
    "corrupt", [lambda forecast: 1000 * forecast, lambda forecast: 0 * forecast - 9999]
)
def test_auto_is_robust_to_one_invalid_expert(corrupt):
    rng = np.random.default_rng(0)
    y = 10 + rng.normal(size=3000)
    forecasts = y[:, None] + rng.normal(size=(3000, 3)) * [0.1, 1, 3]
    run = qs.Aggregator("square").run(np.c_[forecasts, corrupt(forecasts[:, 0])], y)
    # The second-best expert's mean loss is 1.
    assert run.losses[200:].mean() < 1.5
