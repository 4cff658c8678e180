"""Rules: how past losses become weights.

Every rule works on the cost L = u∘loss. With activations a (0 for a missing forecast), a rule
computes unnormalized weights v, and the weights are w ∝ a·v. Except under `AA`, `Auto`,
`LogLinear`, `Median` and `Ridge`, the prediction is ŷ = Σ w·x.

An expert's regret in a round is r = a·L′(ŷ)·(ŷ − x) under the gradient trick, with which a rule
competes with the best fixed convex combination. With `gradient=False` it is r = a·(L(ŷ) − L(x)),
and the rule competes with the best single expert. A regret or a residual within 1e-14 of the
forecasts' size is rounding error, and counts as zero.

R, V and E are each expert's Σr, Σr² and max|r|; π is the prior and N the number of experts.
`forget=f` multiplies the past by 1 − f each round, for a memory of about 1/f rounds. A rate of
`None` is tuned online, and does not depend on the scale of the data.

Each rule's example is one `step`.
"""

from quasisum.rules._auto import Auto
from quasisum.rules._base import Rule, step
from quasisum.rules._class_pools import LogLinear
from quasisum.rules._named import (
    AA,
    BOA,
    EWA,
    OGD,
    AdaHedge,
    FixedShare,
    Mean,
    MLewa,
    MLpol,
    MLprod,
    NormalHedge,
    Ridge,
)
from quasisum.rules._robust import Median, RelativeLoss

__all__ = [
    "AA",
    "BOA",
    "EWA",
    "OGD",
    "AdaHedge",
    "Auto",
    "FixedShare",
    "LogLinear",
    "MLewa",
    "MLpol",
    "MLprod",
    "Mean",
    "Median",
    "NormalHedge",
    "RelativeLoss",
    "Ridge",
    "Rule",
    "resolve",
    "step",
]

resolve = Rule.resolve
