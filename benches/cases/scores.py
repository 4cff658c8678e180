"""`qs.scoring` on a million items. An entry is an item."""

from functools import partial
from importlib import import_module

import numpy as np

import quasisum as qs

from .. import inputs
from ..model import READ_INPUT, BenchmarkCase, Job, limit_cost_ratio, require_speedup
from .workloads import prepare_input_read

ITEM_COUNT = 1_000_000


def make_class_input(class_count):
    x, y = inputs.make_probabilities((ITEM_COUNT, 1, class_count))
    return x[:, 0], y


def make_ensemble_input(member_count):
    return inputs.make_points((ITEM_COUNT, member_count))


def make_point_input():
    x, y = inputs.make_points((ITEM_COUNT, 1))
    return x[:, 0], y


def make_normal_input():
    mean, y = make_point_input()
    return mean, np.random.default_rng(1).uniform(0.5, 2, ITEM_COUNT), y


def make_interval_input():
    mean, width, y = make_normal_input()
    return mean - width, mean + width, y


def convert_to_binary(p, y):
    """The other libraries score two classes only, from the second one's probability."""
    return p[:, 1].copy(), y.astype(float)


def select_outcome_probabilities(p, y):
    return p.ravel().take(np.arange(0, p.size, p.shape[1]) + y)


def sum_squares(p):
    return np.einsum("ik,ik->i", p, p)


def bind_baseline(library, call, convert=None, scale=1):
    """Bind `call(library, *arguments)`, whose result times `scale` must equal quasisum's."""

    def prepare_job(make_input):
        arguments = convert(*make_input()) if convert else make_input()
        timed_call = partial(call, import_module(library), *arguments)
        return Job(timed_call, ITEM_COUNT, lambda result: scale * result)

    return prepare_job


def prepare_score(function, make_input, *settings):
    return Job(
        partial(getattr(qs.scoring, function), *make_input(), *settings, threads=1), ITEM_COUNT
    )


def build_case(name, make_input, baselines, *settings):
    return BenchmarkCase(
        "scores",
        name,
        partial(prepare_score, name.split()[0], make_input, *settings),
        {library: partial(prepare_job, make_input) for library, prepare_job in baselines.items()},
        {READ_INPUT: lambda: prepare_input_read(make_input(), ITEM_COUNT)},
        (require_speedup(2), limit_cost_ratio(1.5, READ_INPUT)),
        one_target_suffices=True,
    )


def bind_scoringrules(function, *settings, **options):
    def call(library, *arguments):
        *forecasts, y = arguments
        return getattr(library, function)(y, *forecasts, *settings, backend="numba")

    return {"scoringrules": bind_baseline("scoringrules", call, **options)}


def bind_properscoring(function, **options):
    def call(library, *arguments):
        *forecasts, y = arguments
        return getattr(library, function)(y, *forecasts)

    return {"properscoring": bind_baseline("properscoring", call, **options)}


def bind_numpy(formula):
    return {"NumPy": bind_baseline("numpy", lambda _, *arguments: formula(*arguments))}


def prepare_regret(function):
    expert_losses, learner_losses = inputs.make_points((ITEM_COUNT, 5))
    return Job(partial(function, abs(learner_losses), abs(expert_losses)), ITEM_COUNT)


def compute_regret_with_numpy(learner_losses, expert_losses):
    return np.subtract(learner_losses, expert_losses.T, order="C").cumsum(1).max(0)


def list_cases():
    make_two_classes, make_four_classes = partial(make_class_input, 2), partial(make_class_input, 4)
    yield build_case(
        "log_loss 2 classes",
        make_two_classes,
        bind_scoringrules("log_score", convert=convert_to_binary),
    )
    binary_options = {"convert": convert_to_binary, "scale": 2}
    baselines = bind_scoringrules("brier_score", **binary_options) | bind_properscoring(
        "brier_score", **binary_options
    )
    yield build_case("brier 2 classes", make_two_classes, baselines)
    # Neither library has these three, so the baseline is NumPy.
    for function, formula in {
        "log_loss": lambda p, y: -np.log(select_outcome_probabilities(p, y)),
        "brier": lambda p, y: sum_squares(p) - 2 * select_outcome_probabilities(p, y) + 1,
        "spherical": lambda p, y: 1 - select_outcome_probabilities(p, y) / np.sqrt(sum_squares(p)),
    }.items():
        yield build_case(f"{function} 4 classes", make_four_classes, bind_numpy(formula))
    yield build_case("pinball", make_point_input, bind_scoringrules("quantile_score", 0.9), 0.9)
    yield build_case(
        "interval_score", make_interval_input, bind_scoringrules("interval_score", 0.1), 0.1
    )
    yield build_case(
        "crps_normal",
        make_normal_input,
        bind_scoringrules("crps_normal") | bind_properscoring("crps_gaussian"),
    )
    for member_count in (10, 51):
        baselines = bind_scoringrules("crps_ensemble") | bind_properscoring("crps_ensemble")
        yield build_case(
            f"crps_ensemble {member_count} members",
            partial(make_ensemble_input, member_count),
            baselines,
        )
    job = partial(prepare_regret, qs.scoring.regret)
    baselines = {"NumPy": partial(prepare_regret, compute_regret_with_numpy)}
    yield BenchmarkCase(
        "scores", "regret 5 experts", job, baselines, targets=(require_speedup(None),)
    )
