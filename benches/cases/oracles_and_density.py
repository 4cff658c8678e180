"""Oracles and density functions, against the NumPy or SciPy that a user would write."""

from functools import partial

import numpy as np

import quasisum as qs

from .. import inputs
from ..model import BenchmarkCase, Job, compare_to_reference, format_shape, require_speedup
from .workloads import BatchWorkload

ORACLE_SHAPE = (20_000, 30)
DENSITY_SHAPE = (100_000, 10)
WEIGHTS = np.arange(1, 11) / 55


def bind_input(make_input, shape, function):
    def prepare_job():
        x, y = make_input(shape)
        return Job(partial(function, x, y), x.size, extract_result=np.atleast_1d, tolerance=1e-6)

    return prepare_job


def bind_oracle(kind, shape, loss="square", **options):
    def compute_mean_loss(x, y):
        return getattr(qs.oracles, kind)(x, y, loss, **options).mean_loss

    return bind_input(inputs.make_clean, shape, compute_mean_loss)


def compute_best_expert_loss(x, y):
    errors = x - y[:, None]
    return np.einsum("tn,tn->n", errors, errors).min() / len(y)


def compute_least_squares_loss(x, y):
    return np.linalg.lstsq(x, y)[1] / len(y)


def compute_best_convex_loss(x, y):
    from scipy.optimize import minimize

    errors, expert_count = x - y[:, None], x.shape[1]
    gram = errors.T @ errors / len(y)
    return minimize(
        lambda w: (w @ gram @ w, 2 * gram @ w),
        np.full(expert_count, 1 / expert_count),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * expert_count,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
        tol=1e-10,
    ).fun


def list_oracle_cases():
    for kind, library, baseline in [
        ("expert", "NumPy", compute_best_expert_loss),
        ("linear", "NumPy", compute_least_squares_loss),
        ("convex", "SLSQP", compute_best_convex_loss),
    ]:
        name = f"{kind} square {format_shape(ORACLE_SHAPE)}"
        baselines = {library: bind_input(inputs.make_clean, ORACLE_SHAPE, baseline)}
        yield BenchmarkCase(
            "oracles",
            name,
            bind_oracle(kind, ORACLE_SHAPE),
            baselines,
            targets=(require_speedup(None),),
        )
    for kind, shape, loss, options in [
        ("convex", (5_000, 10, 4), "log", {}),
        ("convex", (2_000, 10), "absolute", {}),
        ("shifting", (5_000, 10), "square", {"switches": 10}),
    ]:
        name = f"{kind} {loss} {format_shape(shape)}"
        prepare = bind_oracle(kind, shape, loss, **options)
        yield compare_to_reference(
            "oracles", name, prepare, "BOA", BatchWorkload(shape, loss, "boa")
        )


def mix_with_numpy(x, _):
    row_max = x.max(1)
    return np.log(np.exp(x - row_max[:, None]) @ WEIGHTS) + row_max


def mix_with_scipy(x, _):
    from scipy.special import logsumexp

    return logsumexp(x, axis=1, b=WEIGHTS)


def prepare_pool(method, is_library):
    from scipy import stats

    if is_library:
        mixture = qs.density.LinearPool([stats.norm(mean) for mean in range(10)], WEIGHTS)
    else:
        mixture = stats.Mixture([stats.Normal(mu=mean) for mean in range(10)], weights=WEIGHTS)
    points = np.linspace(0.01, 0.99, 200) if method == "ppf" else np.linspace(-3, 12, 20_000)
    function = getattr(mixture, "icdf" if method == "ppf" and not is_library else method)
    return Job(partial(function, points), points.size)


def prepare_risk(is_library):
    from scipy import integrate, stats

    forecast, true_distribution = stats.norm(1, 2), stats.t(5)

    def integrate_with_scipy():
        return integrate.quad(
            lambda y: -true_distribution.pdf(y) * forecast.logpdf(y), -np.inf, np.inf
        )[0]

    call = (
        partial(qs.density.expected_risk, forecast, true_distribution)
        if is_library
        else integrate_with_scipy
    )
    return Job(call, 1, extract_result=np.atleast_1d)


def list_density_cases():
    bind_densities = partial(bind_input, inputs.make_log_densities, DENSITY_SHAPE)
    report_only = (require_speedup(None),)
    mix = bind_densities(lambda x, _: qs.density.mix(x, WEIGHTS))
    baselines = {"NumPy": bind_densities(mix_with_numpy), "SciPy": bind_densities(mix_with_scipy)}
    yield BenchmarkCase(
        "density", f"mix {format_shape(DENSITY_SHAPE)}", mix, baselines, targets=report_only
    )
    compare = bind_densities(lambda x, _: qs.density.compare(x, WEIGHTS).gap)
    yield compare_to_reference(
        "density", f"compare {format_shape(DENSITY_SHAPE)}", compare, "mix", mix
    )
    preparers = {
        f"LinearPool.{method}": partial(prepare_pool, method) for method in ("logpdf", "cdf", "ppf")
    }
    for name, prepare in (preparers | {"expected_risk": prepare_risk}).items():
        baselines = {"SciPy": partial(prepare, is_library=False)}
        yield BenchmarkCase(
            "density", name, partial(prepare, is_library=True), baselines, targets=report_only
        )


def list_cases():
    yield from list_oracle_cases()
    yield from list_density_cases()
