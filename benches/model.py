"""A benchmark case: one workload, the implementations that are timed on it, and its targets."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

LIBRARY_NAME = "quasisum"
FASTEST_BASELINE = "the fastest baseline"
READ_INPUT = "reading the input"


@dataclass(frozen=True)
class Job:
    """A call that is ready to be timed. Jobs are compared by their time per entry."""

    call: Callable
    entry_count: int
    # Converts the result to an array, outside the timing. A baseline may return only a prefix.
    extract_result: Callable = np.asarray
    tolerance: float = 1e-7


@dataclass(frozen=True)
class Target:
    """A minimum speed-up over `implementation` or, if not `is_speedup`, a maximum cost ratio.

    If `factor` is None, the ratio is only reported.
    """

    implementation: str
    factor: float | None
    is_speedup: bool


def require_speedup(factor, implementation=FASTEST_BASELINE):
    return Target(implementation, factor, is_speedup=True)


def limit_cost_ratio(factor, implementation):
    return Target(implementation, factor, is_speedup=False)


@dataclass(frozen=True)
class BenchmarkCase:
    """`prepare_job` and the values of `baselines` and `reference_cases` each return a `Job`.

    A baseline computes the same result without the library. A reference case is a similar
    workload, timed next to this one so that both see the same load.
    """

    group: str
    name: str
    prepare_job: Callable
    baselines: dict = field(default_factory=dict)
    reference_cases: dict = field(default_factory=dict)
    targets: tuple = ()
    one_target_suffices: bool = False
    is_threaded: bool = False
    skip_reason: str = ""

    @property
    def implementations(self):
        return {LIBRARY_NAME: self.prepare_job, **self.baselines, **self.reference_cases}


def compare_to_reference(
    group, name, prepare_job, reference_name, reference, max_cost_ratio=None, is_threaded=False
):
    """Return a case that has one reference case and no baseline."""
    return BenchmarkCase(
        group,
        name,
        prepare_job,
        reference_cases={reference_name: reference},
        targets=(limit_cost_ratio(max_cost_ratio, reference_name),),
        is_threaded=is_threaded,
    )


def format_shape(shape):
    return "x".join(map(str, shape))
