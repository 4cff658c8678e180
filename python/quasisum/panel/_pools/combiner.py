"""The interface between a panel's state and a method that learns from pools."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quasisum._definitions.base import Spec
from quasisum._utils.validation import FloatArray
from quasisum.panel._pools.timeline import BoolArray, Timeline

# The pools are the `by` groups or else the whole table, the series within those, and the groups
# of one series and horizon.
SHARED, SERIES, GROUP = "shared", "series", "group"
# The sums of stage 1 may depend on those of stage 0.
STAGE_COUNT = 2


class CombinerInput(NamedTuple):
    """The rows of one job. The retained rows come first."""

    timelines: Mapping[str, Timeline]
    # One array for each expert: (rows,) or (rows, forecast width).
    forecasts: Sequence[FloatArray]
    outcomes: FloatArray
    prior: FloatArray
    # The engine's record of each row, from the learner of its series and horizon.
    local_records: FloatArray
    # What the combiner returned for the retained rows when they were issued.
    issued_records: FloatArray
    # The rows whose shared pool has had only their own group up to their cutoff, and such groups.
    is_alone: BoolArray
    is_group_alone: BoolArray
    threads: int | None


class Combination(NamedTuple):
    """Weights have the shape (rows or groups, experts[, levels]), as have the local learners'."""

    # For each row, the prediction and then whatever learning its outcome requires.
    records: FloatArray
    # From the local learners' weights to those that each row used.
    compute_row_weights: Callable[[FloatArray], FloatArray]
    # From the local learners' weights, and the experts that each group counts as awake, to each
    # group's weights after all outcomes.
    compute_group_weights: Callable[[FloatArray, BoolArray], FloatArray]
    # From the local learners' counts of clipped forecasts and outcomes, with shape (groups, 2), to
    # the combiner's. By default it clips what they clip.
    count_clipped: Callable[[FloatArray], FloatArray] = np.asarray


type Combiner = Callable[[Spec, CombinerInput], Combination]


def normalize_rows(weights: FloatArray) -> FloatArray:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))
