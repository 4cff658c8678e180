"""`qs.substitute` under x² on a batch of problems. An entry is one class of one problem."""

from functools import partial

import numpy as np

import quasisum as qs

from .. import inputs
from ..model import BenchmarkCase, Job, compare_to_reference, format_shape, require_speedup
from .workloads import POWER_2

# A shape is (problem_count, class_count).
NARROW_SHAPE, WIDE_SHAPE, VERY_WIDE_SHAPE = (50_000, 4), (200, 1_000), (4, 50_000)


def make_pseudo_predictions(shape, loss):
    """Return ψ near the losses of a random forecast, as in a run."""
    from ..baselines.aa_numpy import compute_exponents
    from ..baselines.formulas import Game

    forecasts = inputs.make_probabilities((shape[0], 1, shape[1]))[0][:, 0]
    losses = -compute_exponents(np, Game.from_names(loss, "sum", 0, 1), forecasts.T).T
    return losses * np.random.default_rng(1).uniform(0.8, 1.2, shape)


def prepare_substitute(shape, loss):
    psi = make_pseudo_predictions(shape, loss)
    return Job(lambda: qs.substitute(psi, loss=loss, generator=POWER_2, threads=1)[0], psi.size)


def prepare_numpy(shape, loss):
    from ..baselines.aa_numpy import CHUNK_ENTRY_COUNT, iterate_chunks
    from ..baselines.array_search import MAX_CLASSES_FOR_PAIRWISE, substitute
    from ..baselines.formulas import Game

    game, costs = Game.from_names(loss, "power", 2, 1), make_pseudo_predictions(shape, loss).T ** 2
    # NumPy's inner loops should run along the longer axis.
    if shape[1] <= MAX_CLASSES_FOR_PAIRWISE:
        costs = costs.copy()
    chunk_length = CHUNK_ENTRY_COUNT // (2 * shape[1])
    chunks = [costs[:, chunk] for chunk in iterate_chunks(shape[0], chunk_length)]
    return Job(
        lambda: [substitute(np, game, chunk) for chunk in chunks],
        costs.size,
        extract_result=lambda results: np.hstack(results).T,
    )


def list_cases():
    for loss in ("log", "brier", "spherical", "linear"):
        for shape, min_speedup in [(NARROW_SHAPE, None), (WIDE_SHAPE, 4)]:
            yield BenchmarkCase(
                "substitute",
                f"{loss} {format_shape(shape)}",
                partial(prepare_substitute, shape, loss),
                {"NumPy": partial(prepare_numpy, shape, loss)},
                targets=(require_speedup(min_speedup, "NumPy"),),
            )
        # An n log n algorithm would cost 1.57 times as much per entry.
        yield compare_to_reference(
            "substitute",
            f"{loss} {format_shape(VERY_WIDE_SHAPE)}",
            partial(prepare_substitute, VERY_WIDE_SHAPE, loss),
            "1,000 classes",
            partial(prepare_substitute, WIDE_SHAPE, loss),
            1.6,
        )
