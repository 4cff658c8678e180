"""Randomized tests of whether an aggregation of losses is a quasi-sum."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from quasisum._utils import validation
from quasisum._utils.validation import FloatArray

type Aggregation = Callable[[FloatArray], float]

TRIAL_COUNT = 200
# A smaller relative difference is attributed to rounding.
RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Counterexample:
    """Inputs on which a property fails.

    Attributes:
        inputs: One or more tuples of losses.
        values: The aggregate of each input.
        reason: How the values violate the property.
    """

    inputs: tuple[tuple[float, ...], ...]
    values: tuple[float, ...]
    reason: str

    def __str__(self) -> str:
        calls = (
            f"A({', '.join(f'{loss:.12g}' for loss in losses)}) = {value:.12g}"
            for losses, value in zip(self.inputs, self.values, strict=True)
        )
        return f"{self.reason}: {'; '.join(calls)}"


@dataclass(frozen=True)
class Check:
    """The result for one property. It is true if `counterexample` is None."""

    counterexample: Counterexample | None

    def __bool__(self) -> bool:
        return self.counterexample is None

    def __str__(self) -> str:
        return "holds" if self else f"fails, {self.counterexample}"


@dataclass(frozen=True)
class AxiomReport:
    """A `Check` for each of the axioms A1 to A4 and for homogeneity. True if A1 to A4 hold.

    Attributes:
        continuous, increasing, associative, loss_compatible: The axioms A1 to A4, in that order.
        homogeneous: Whether scaling all losses scales their aggregate by the same factor.
    """

    continuous: Check
    increasing: Check
    associative: Check
    loss_compatible: Check
    homogeneous: Check

    @property
    def failed(self) -> tuple[str, ...]:
        """The names of the axioms that fail. Homogeneity is not an axiom: only powers have it."""
        return tuple(field.name for field in fields(self)[:4] if not getattr(self, field.name))

    def __bool__(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        return "\n".join(
            f"{label:3}{field.name:16}{getattr(self, field.name)}"
            for label, field in zip(("A1", "A2", "A3", "A4", ""), fields(self), strict=True)
        )


def check_axioms(aggregate: Aggregation, *, scale: float = 1.0, seed: int = 0) -> AxiomReport:
    """Search for counterexamples to the four axioms of a quasi-sum, and to homogeneity.

    A failed check includes its counterexample. A passed check is evidence, not proof.

    Args:
        aggregate: A function from a one-dimensional array of losses to a number. Trials on which
            it overflows are skipped.
        scale: A typical loss. The trials use losses up to about 100 times `scale`.
        seed: The seed of the random trials.

    >>> check_axioms(np.mean).failed, check_axioms(max).failed
    (('associative',), ('increasing',))
    >>> report = check_axioms(np.linalg.norm)
    >>> bool(report), bool(report.homogeneous)
    (True, True)
    """
    if not callable(aggregate):
        raise TypeError(f"aggregate must be a function of an array of losses, got {aggregate!r}")
    scale = validation.validate_real("scale", scale, gt=0)
    search = _CounterexampleSearch(aggregate, scale, np.random.default_rng(seed))
    if not math.isfinite(value := search.evaluate_losses(scale / 2, scale)):
        raise ValueError(
            f"aggregate must return a finite number, got {value} for losses ({scale / 2}, {scale})"
        )
    counterexamples = (
        search.find_discontinuities(),
        search.find_monotonicity_violations(),
        search.find_associativity_violations(),
        search.find_nonzero_aggregates(),
        search.find_homogeneity_violations(),
    )
    return AxiomReport(*(Check(next(iterator, None)) for iterator in counterexamples))


def evaluate_aggregation(aggregate: Aggregation, *losses: float) -> float:
    """Call `aggregate` with floating-point warnings suppressed. Overflow returns infinity."""
    try:
        with np.errstate(all="ignore"):
            return float(aggregate(np.array(losses, dtype=np.float64)))
    except OverflowError:
        return math.inf


def _are_different(a: float, b: float) -> bool:
    return math.isfinite(a - b) and not math.isclose(a, b, rel_tol=RELATIVE_TOLERANCE)


@dataclass
class _CounterexampleSearch:
    """One method per property, which yields the counterexamples that it finds."""

    aggregate: Aggregation
    scale: float
    rng: np.random.Generator

    def evaluate_losses(self, *losses: float) -> float:
        return evaluate_aggregation(self.aggregate, *losses)

    def evaluate_replaced(self, losses: list[float], index: int, loss: float) -> float:
        return self.evaluate_losses(*_replace_loss(losses, index, loss))

    def build_counterexample(self, reason: str, *inputs: list[float]) -> Counterexample:
        values = tuple(self.evaluate_losses(*losses) for losses in inputs)
        return Counterexample(tuple(map(tuple, inputs)), values, reason)

    def sample_losses(self) -> Iterator[list[float]]:
        """Yield lists of 2 to 5 losses with three significant digits, at many magnitudes."""
        for trial in range(TRIAL_COUNT):
            max_loss = self.scale * 10 ** self.rng.uniform(-2, 2) if trial else self.scale
            yield [float(f"{x:.3g}") for x in self.rng.random(2 + trial % 4) * max_loss]

    def find_discontinuities(self) -> Iterator[Counterexample]:
        for losses in self.sample_losses():
            index = int(self.rng.integers(len(losses)))
            function = partial(self.evaluate_replaced, losses, index)
            steepest = _find_steepest_step(function, losses[index], 2 * max(losses))
            for low, high in (steepest, (0.0, 5e-324)):
                # A root such as x^0.01 is continuous, but still increases at the minimum float.
                is_root = low == 0 and _are_different(function(high), function(1e-300))
                if _are_different(function(low), function(high)) and not is_root:
                    inputs = (_replace_loss(losses, index, loss) for loss in (low, high))
                    yield self.build_counterexample("the aggregate is discontinuous", *inputs)

    def find_monotonicity_violations(self) -> Iterator[Counterexample]:
        for losses in self.sample_losses():
            increased = losses.copy()
            increased[self.rng.integers(len(losses))] *= 1.05
            before, after = self.evaluate_losses(*losses), self.evaluate_losses(*increased)
            if after < before and _are_different(after, before):
                reason = "a larger loss decreases the aggregate"
                yield self.build_counterexample(reason, losses, increased)
            # Rounding can absorb a small loss into a large one, so test ties on similar losses.
            # Under a steep generator, even those round to their maximum if they are large.
            loss = losses[0]
            for lower, higher in ([0.95 * loss, loss], [loss, 1.05 * loss]):
                value = self.evaluate_losses(loss, lower)
                is_absorbed = value == loss > self.scale
                is_tie = value == self.evaluate_losses(loss, higher) and math.isfinite(value)
                if is_tie and not is_absorbed:
                    reason = "a larger loss leaves the aggregate unchanged"
                    yield self.build_counterexample(reason, [loss, lower], [loss, higher])

    def find_associativity_violations(self) -> Iterator[Counterexample]:
        for losses in self.sample_losses():
            if _are_different(self.evaluate_losses(losses[0]), losses[0]):
                reason = "the aggregate of a single loss differs from that loss"
                yield self.build_counterexample(reason, losses[:1])
            split_index = int(self.rng.integers(1, len(losses)))
            left, right = losses[:split_index], losses[split_index:]
            partials = [self.evaluate_losses(*left), self.evaluate_losses(*right)]
            if math.isfinite(sum(partials)) and _are_different(
                self.evaluate_losses(*losses), self.evaluate_losses(*partials)
            ):
                reason = "grouping changes the aggregate"
                yield self.build_counterexample(reason, losses, partials, left, right)

    def find_nonzero_aggregates(self) -> Iterator[Counterexample]:
        for loss_count in (2, 1, 3, 10):
            zeros = [0.0] * loss_count
            if not abs(self.evaluate_losses(*zeros)) <= 1e-12 * self.scale:
                yield self.build_counterexample("the aggregate of zeros is not 0", zeros)

    def find_homogeneity_violations(self) -> Iterator[Counterexample]:
        for losses in self.sample_losses():
            factor = float(self.rng.choice([0.1, 0.5, 2, 3]))
            scaled = [factor * loss for loss in losses]
            expected = factor * self.evaluate_losses(*losses)
            if _are_different(self.evaluate_losses(*scaled), expected):
                reason = f"the aggregate does not scale by {factor:g}"
                yield self.build_counterexample(reason, losses, scaled)


def _replace_loss(losses: list[float], index: int, loss: float) -> list[float]:
    return [*losses[:index], loss, *losses[index + 1 :]]


def _find_steepest_step(
    function: Callable[[float], float], low: float, high: float
) -> tuple[float, float]:
    """Bisect down to two adjacent floats, keeping the half in which `function` changes more."""
    low_value, high_value = function(low), function(high)
    while low < (middle := (low + high) / 2) < high:
        middle_value = function(middle)
        if abs(middle_value - low_value) > abs(high_value - middle_value):
            high, high_value = middle, middle_value
        else:
            low, low_value = middle, middle_value
    return low, high
