"""The default rule."""

from typing import ClassVar

from quasisum import losses
from quasisum._definitions.base import Spec
from quasisum.generators import Generator
from quasisum.rules._base import Rule
from quasisum.rules._base import step as step  # For the examples.
from quasisum.rules._class_pools import build_class_auto_spec
from quasisum.rules._linear_pools import build_linear_auto_spec


class Auto(Rule):
    """The default: an ensemble of rules in two levels, protected from outliers.

    Points and quantiles are clipped around the median of the awake experts, and an outcome far
    outside all forecasts is limited before it is learned. `Run.summary` counts both. Then `BOA`
    combines `RelativeLoss()`, `BOA`, `Mean` and `MLpol(forget=0.02)`, at 10 : 3 : 2 : 1. On top,
    `RelativeLoss(16, forget=0.02)` combines that with `MLpol(gradient=False)`, at 15 : 1, and so
    can fall back on the best single expert. Here `RelativeLoss` compares with its own prediction
    in place of the median, and in `BOA`, V is at least a tenth of the experts' mean V.

    CDFs and log densities are not clipped. For them, `FixedShare(gradient=False)` replaces the
    inner `RelativeLoss`, with equal priors.

    For class probabilities, `BOA` combines `LogLinear(linear_terms=True)`, `BOA` and a tempered
    `FixedShare(gradient=False)`, at 2 : 1 : 1, so the prediction is not a weighted mean.
    `Aggregator.explain_pools` returns their shares.

    If the game is mixable, an outer `AA()` gives a prior of 1/16 to `AA()` over the raw forecasts.
    So the regret is at most (ln N + ln 16)/η.

    >>> step(Auto())  # the members' mean under the priors, as all predicted 1
    [0.0956, 0.9044]
    """

    name: ClassVar[str] = "auto"

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        if loss.kind == "class":
            return build_class_auto_spec(loss, generator, width)
        return build_linear_auto_spec(loss, generator, width)
