"""The guarantee of the Aggregating Algorithm for quasi-sums."""

import math
import operator

import numpy as np
from numpy.typing import ArrayLike

from quasisum import generators
from quasisum._utils import validation
from quasisum._utils.alignment import check_row_indexes
from quasisum._utils.validation import FloatArray
from quasisum.theory._value import Value


def bound(
    quasi_sums: ArrayLike,
    generator: generators.Generator | str = "sum",
    *,
    eta: float,
    c: float = 1.0,
    experts: int | None = None,
    prior: ArrayLike | None = None,
) -> Value:
    """Return the upper bound on the learner's quasi-sum, given those of the experts.

        u⁻¹( c · minₙ [ u(Qₙ) + ln(1/πₙ)/η ] )

    The result's `.exact` is False if `c` is an estimate.

    Args:
        quasi_sums: The quasi-sum Qₙ of each expert, or only that of the best expert.
        generator: The generator u or its name.
        eta: The learning rate η, above 0.
        c: 1 for η up to `max_eta`; above it, `mixability_constant` or the maximum c of a run.
        experts: The number of experts. Required if `quasi_sums` is a single number.
        prior: The prior weight πₙ of each expert. Uniform by default.

    >>> round(bound(10.0, eta=1, experts=8), 4)  # 10 + ln 8
    12.0794
    >>> round(bound([3.0, 5.0], generators.Power(2), eta=0.5, c=2), 4)  # √(2·(9 + 2 ln 2))
    4.5577
    """
    u, eta = generators.resolve(generator), validation.validate_real("eta", eta, gt=0)
    if c != math.inf:
        validation.validate_real("c", c, ge=1)
    check_row_indexes(quasi_sums=quasi_sums, prior=prior)
    totals = validation.as_real_array("quasi_sums", quasi_sums).astype(np.float64)
    if totals.ndim > 1 or totals.size == 0:
        raise ValueError(
            f"quasi_sums must be a number or one number per expert, got shape {totals.shape}"
        )
    if np.isnan(totals).any():
        raise ValueError("quasi_sums must not contain NaN")
    if totals.min() < 0 and (not u.is_sum or c > 1):
        raise ValueError(
            "negative quasi_sums have a bound only under the plain sum with c=1, "
            f"got {totals.min():g} with generator={u.name!r} and c={c:g}"
        )
    min_cost = np.min(u(totals) + _compute_neg_log_prior(totals, experts, prior) / eta)
    value = math.inf if math.isinf(c) else float(u.inverse(c * min_cost))
    return Value(value, exact=getattr(c, "exact", True))


def _compute_neg_log_prior(
    totals: FloatArray, experts: int | None, prior: ArrayLike | None
) -> FloatArray | float:
    """Return ln(1/πₙ)."""
    if totals.ndim == 0 and (experts is None or prior is not None):
        raise ValueError(
            "if quasi_sums is a single number, experts is required and prior is not supported; "
            "pass experts=, or one quasi-sum per expert"
        )
    expert_count = totals.size if experts is None else operator.index(experts)
    if expert_count < 1:
        raise ValueError(f"experts must be at least 1, got {expert_count}")
    if totals.ndim == 1 and expert_count != totals.size:
        raise ValueError(f"experts must equal len(quasi_sums) = {totals.size}, got {expert_count}")
    if prior is None:
        return math.log(expert_count)
    weights = validation.normalize_weights("prior", prior)
    if weights.shape != totals.shape:
        raise ValueError(f"prior must have shape {totals.shape}, got {weights.shape}")
    with np.errstate(divide="ignore"):
        return -np.log(weights)
