"""`quasisum demo`: the Aggregating Algorithm under five generators, on simulated weather."""

from argparse import Namespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quasisum import Aggregator, losses, rules
from quasisum._utils.formatting import format_table
from quasisum.cli._output import format_json
from quasisum.generators import Focal, Generator, Power, Sum

# The generators and learning rates of Table 1 in Cabrera Pacheco, Derr and Williamson.
SETTINGS: dict[str, tuple[Generator, float]] = {
    "square root": (Power(0.5), 2),
    "sum": (Sum(), 1),
    "square": (Power(2), 0.5),
    "tenth power": (Power(10), 0.001),
    "focal": (Focal(2), 1),
}
CLASS_COUNT = 4
# Each forecaster's inverse temperature (1 is calibrated) and the noise in its log odds.
FORECASTERS = [(confidence, noise) for confidence in (0.5, 1, 2) for noise in (0.5, 0.7, 1)]
SMALL_LOSS, LARGE_LOSS = 0.1, 2.5
MAX_ROUND_COUNT = 1_000_000


def simulate_forecasts(round_count: int, seed: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return forecasts of shape (rounds, forecasters, classes), and outcomes of shape (rounds,)."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(scale=1.5, size=(round_count, CLASS_COUNT))
    outcomes = np.argmax(log_odds + rng.gumbel(size=log_odds.shape), axis=1)
    confidence, noise = np.transpose(FORECASTERS)[..., None]
    noisy_log_odds = log_odds[:, None] + noise * rng.normal(
        size=(round_count, len(FORECASTERS), CLASS_COUNT)
    )
    odds = np.exp(confidence * noisy_log_odds)
    return odds / odds.sum(axis=2, keepdims=True), outcomes


def execute_demo(args: Namespace) -> None:
    if not 1 <= args.rounds <= MAX_ROUND_COUNT:
        raise ValueError(f"--rounds must be in the range [1, {MAX_ROUND_COUNT}], got {args.rounds}")
    forecasts, outcomes = simulate_forecasts(args.rounds, args.seed)
    runs = {
        name: _evaluate_generator(*setting, forecasts, outcomes)
        for name, setting in SETTINGS.items()
    }
    if args.json:
        print(
            format_json({"simulated": True, "seed": args.seed, "rounds": args.rounds, "runs": runs})
        )
        return
    captions = {
        "eta": "learning rate",
        "mean_loss": "mean log loss",
        "worst_loss": "worst loss",
        "small_losses": f"days with loss < {SMALL_LOSS}",
        "large_losses": f"days with loss > {LARGE_LOSS}",
        "learner": "quasi-sum: learner",
        "best_expert": "quasi-sum: best expert",
        "bound": "proved bound on learner",
        "c": "c that the run needed",
    }
    rows = [[caption, *(run[key] for run in runs.values())] for key, caption in captions.items()]
    print(
        "The Aggregating Algorithm under five ways to add up log losses.\n"
        f"Simulated data (seed {args.seed}): {args.rounds} days, {CLASS_COUNT} weather classes, "
        f"{len(FORECASTERS)} forecasters from underconfident to overconfident.\n\n"
        f"{format_table([['generator u', *runs], *rows])}\n\n"
        "A quasi-sum is u^-1(sum of u(loss)). The more convex u is, the more it penalizes a large\n"
        "loss. For forecasts of your own, see: quasisum run --help"
    )


def _evaluate_generator(
    generator: Generator, eta: float, forecasts: Any, outcomes: Any
) -> dict[str, Any]:
    aggregator = Aggregator(losses.Log(), generator=generator, rule=rules.AA(eta=eta))
    round_losses = aggregator.run(forecasts, outcomes).losses
    certificate = aggregator.certificate()
    return {
        "eta": eta,
        "mean_loss": float(round_losses.mean()),
        "worst_loss": float(round_losses.max()),
        "small_losses": int((round_losses < SMALL_LOSS).sum()),
        "large_losses": int((round_losses > LARGE_LOSS).sum()),
        "learner": certificate.learner,
        "best_expert": float(certificate.experts.min()),
        "bound": certificate.bound,
        "c": certificate.c,
    }
