"""The minimax substitution as a standalone function."""

import math
from typing import Literal

from numpy.typing import ArrayLike

from quasisum import _native, generators, losses
from quasisum._utils import validation
from quasisum._utils.validation import FloatArray

SUBSTITUTIONS = ("ratio", "difference", "mean")


def substitute(
    psi: ArrayLike,
    *,
    loss: losses.Loss | str,
    generator: generators.Generator | str = "sum",
    method: Literal["ratio", "difference"] = "ratio",
    threads: int | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Return the minimax prediction γ for a pseudo-prediction ψ, and the c that it requires.

    c is the maximum of u(loss(k, γ))/u(ψₖ) over the outcomes k.

    Args:
        psi: ψ in loss units, batched over the leading axes. The last axis holds the classes, or the
            lower and the upper bound.
        loss: A loss on classes, or square or absolute loss with `bounds`.
        generator: The generator u, or its name.
        method: "ratio" minimizes c; "difference" minimizes the maximum of u(loss(k, γ)) − u(ψₖ).
        threads: The maximum number of threads; all cores by default.

    >>> prediction, c = substitute([0.5, 0.5], loss="brier")
    >>> prediction.tolist(), round(float(c), 9)
    ([0.5, 0.5], 1.0)
    """
    loss, generator = losses.resolve(loss), generators.resolve(generator)
    values = validation.as_real_array("psi", psi)
    if method not in SUBSTITUTIONS[:2]:
        raise ValueError(
            f"method must be 'ratio' or 'difference', got {method!r}; "
            "'mean' requires the forecasts, so use rules.AA(substitution='mean')"
        )
    if loss.kind != "class" and getattr(loss, "bounds", None) is None:
        raise ValueError(
            f"loss must be a loss on classes, or square or absolute loss with bounds, got {loss!r}"
        )
    *shape, column_count = values.shape or (0,)
    if column_count < 2 or (column_count > 2 and loss.kind != "class"):
        raise ValueError(
            f"psi must have an entry for each class, or for each bound, got shape {values.shape}"
        )
    width = column_count if loss.kind == "class" else 1
    rows = values.reshape(math.prod(shape), column_count)
    flat_result = _native.substitute(
        loss._build_spec(),
        generator._build_spec(),
        method,
        rows,
        width,
        validation.validate_thread_count(threads),
    )
    result = flat_result.reshape(*shape, width + 1)
    predictions = result[..., :width] if loss.kind == "class" else result[..., 0]
    return predictions[()], result[..., width][()]
