"""What a learner on class probabilities has learned about each kind of pool."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from quasisum._definitions.base import Spec
from quasisum._utils.validation import FloatArray


@dataclass(frozen=True, eq=False)
class ClassPools:
    """The pools of class probabilities in a rule. A value is None if the rule has no such pool.

    Attributes:
        shares: The weight of the "linear", "tempered" and "logarithmic" pools. They sum to 1.
        exponents: Each expert's exponent in the logarithmic pool. It is 0 until the expert joins.
        slopes: The coefficient of each expert's probability in the logarithmic pool's logits.
        tempering_exponent: The power to which the tempered pool raises a weighted mean.
    """

    shares: dict[str, float]
    exponents: FloatArray | None
    slopes: FloatArray | None
    tempering_exponent: float | None

    @classmethod
    def from_state(cls, spec: Spec, arrays: Mapping[str, FloatArray]) -> Self:
        shares = dict.fromkeys(("linear", "tempered", "logarithmic"), 0.0)
        exponents = slopes = tempering_exponent = None
        for kind, prefix, share in _iterate_pools(spec, arrays, "forecaster.", 1.0):
            shares[kind] += share
            if kind == "logarithmic":
                exponents, slopes = (arrays[prefix + name].copy() for name in ("exponent", "slope"))
            elif kind == "tempered":
                tempering_exponent = arrays[f"{prefix}top.exponent"].item()
        return cls(shares, exponents, slopes, tempering_exponent)


def _iterate_pools(
    spec: Spec, arrays: Mapping[str, FloatArray], prefix: str, share: float
) -> Iterator[tuple[str, str, float]]:
    """Yield each pool's kind, the prefix of its arrays, and its part of `share`."""
    if spec["name"] != "ensemble":
        yield "logarithmic" if spec["name"] == "class_pool" else "linear", prefix, share
    elif spec["top"]["name"] == "class_pool":
        yield "tempered", prefix, share
    else:
        weights = arrays[f"{prefix}top.weight"]
        # MLpol uses its prior while all its weights are zero.
        weights = weights if weights.any() else arrays[f"{prefix}top.prior"]
        for index, weight in enumerate((weights / weights.sum()).tolist()):
            member_prefix = f"{prefix}member{index}."
            yield from _iterate_pools(spec["members"][index], arrays, member_prefix, share * weight)
