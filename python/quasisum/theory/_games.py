"""The losses as games with a few groups of outcomes.

A class loss is symmetric in its classes. So a forecast that is uniform within each of two or three
groups of classes has one loss per group, and its analysis costs the same for any class count.
Arrays here have the groups on axis 0: `sizes` is the class count of each group, and
`probabilities` is the probability of one class of that group.
"""

import operator

import numpy as np

from quasisum import generators, losses
from quasisum._utils.validation import FloatArray

# The class losses whose geometry is implemented. For any other, only `plain_rate` is known.
SUPPORTED_CLASS_LOSSES = ("log", "brier", "spherical", "linear")


def get_outcome_count(loss: losses.Loss, classes: int) -> int:
    """Return the validated `classes` for a class loss, and 2 for any other loss."""
    if loss.kind != "class":
        return 2
    try:
        class_count = operator.index(classes)
    except TypeError:
        raise TypeError(f"classes must be an integer, got {classes!r}") from None
    if class_count < 2:
        raise ValueError(f"classes must be at least 2, got {class_count}")
    return class_count


def get_interval_game(loss: losses.Loss) -> tuple[int, float] | None:
    """Return q and the width of the bounds if the loss is |x − y|^q with bounds, else None."""
    bounds = getattr(loss, "bounds", None)
    return (loss.distance_power, bounds[1] - bounds[0]) if bounds and loss.distance_power else None


def get_exponent(generator: generators.Generator) -> float | None:
    """Return p if the generator is known to be xᵖ, else None."""
    if isinstance(generator, generators.Power):
        return float(generator.p)
    return 1.0 if generator.is_sum else None


def compute_sigmoid_pair(logit: FloatArray) -> FloatArray:
    """Return sigmoid(logit) and its complement on a new axis 0, both to full relative precision."""
    return np.asarray(1 / (1 + np.exp(np.stack([-logit, logit]))))


def compute_group_losses(
    loss_name: str, probabilities: FloatArray, sizes: FloatArray
) -> FloatArray:
    """Return the loss for an outcome in each group."""
    complement = _sum_other_classes(probabilities, sizes)
    if loss_name == "linear":
        return complement
    if loss_name == "log":
        return np.log1p(complement / probabilities)
    other_squares = _sum_other_classes(probabilities**2, sizes)
    if loss_name == "brier":
        return complement**2 + other_squares
    norm = np.sqrt(other_squares + probabilities**2)
    spherical_losses: FloatArray = other_squares / (norm * (norm + probabilities))
    return spherical_losses


def _sum_other_classes(values: FloatArray, sizes: FloatArray) -> FloatArray:
    # Subtracting a class's value from the total would cancel near a vertex of the simplex.
    group_sums = sizes * values
    other_sums = (sizes - 1) * values
    for shift in range(1, len(values)):
        other_sums += np.roll(group_sums, shift, axis=0)
    return other_sums
