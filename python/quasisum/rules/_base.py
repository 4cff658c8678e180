"""The base class of rules, and the parts of their specs."""

from typing import ClassVar

import numpy as np

from quasisum import _native, losses
from quasisum._definitions.base import Definition, Spec
from quasisum.generators import Generator, Sum


def compute_mixable_rate(loss: losses.Loss, generator: Generator, width: int) -> float | None:
    # Imported on first use, to keep `import quasisum` fast.
    from quasisum.theory import max_eta

    return float(max_eta(loss, generator, classes=width if loss.kind == "class" else 2)) or None


def build_average_spec(weight_rule: Spec, *, gradient: bool, forget: float = 0) -> Spec:
    return {"name": "weighted_average", "rule": weight_rule, "gradient": gradient, "forget": forget}


def build_ensemble_spec(top: Spec, *weighted_members: tuple[Spec, int]) -> Spec:
    members, weights = zip(*weighted_members, strict=True)
    prior = [weight / sum(weights) for weight in weights]
    return {"name": "ensemble", "top": top, "members": list(members), "prior": prior}


class Rule(Definition):
    """The base class of rules.

    The update is a compiled kernel, so a subclass that overrides part of a rule, or has no kernel,
    is rejected with `TypeError`.
    """

    # Whether a run reports the c that each round needed.
    has_c: ClassVar[bool] = False

    def _validate_support(self, loss: losses.Loss, generator: Generator) -> None:
        """Raise `ValueError` if this rule does not support the loss or the generator."""

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        raise NotImplementedError


def step(rule: Rule | str) -> list[float]:
    """Return the weights after one round of square loss, with forecasts (0, 2) and the outcome 2.

    Then ŷ = 1, and the regrets are (−2, 2). The weights are rounded to four decimals.

    Args:
        rule: A rule, or its name.
    """
    loss, generator = losses.Square(), Sum()
    spec = {
        "losses": loss._build_level_specs(),
        "generator": generator._build_spec(),
        "rule": Rule.resolve(rule)._build_spec(loss, generator, 1),
        "warmup_round_count": 0,
        "forecast_width": 1,
    }
    engine = _native.Engine(spec, False, np.full(2, 0.5))
    engine.update(np.array([0.0, 2.0]), 2.0, None, None, None)
    return [round(weight, 4) for weight in engine.compute_weights().tolist()]
