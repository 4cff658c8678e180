"""The cases of `compare_builds`, and the worker that times them. Only the public API is used."""

import functools
import gc
import json
import sys
import time
import timeit
from dataclasses import dataclass

import numpy as np

import quasisum as qs
from quasisum import rules

from . import inputs
from .cases.workloads import (
    BAYES,
    FEW_EXPERTS,
    HUB_LEVELS,
    MANY_EXPERTS,
    STREAMED_EWA,
    VERY_MANY_EXPERTS,
    BatchWorkload,
    PanelWorkload,
    StreamWorkload,
)
from .engine_time import measure_engine_seconds
from .model import format_shape

# The minimum speed-up of a case that must not be slower, given the noise of the measurement.
NO_REGRESSION = 0.9


@dataclass(frozen=True)
class BuildCase:
    """The target is `min_speedup` over the other build, or `max_cost_ratio` over `reference`."""

    label: str
    workload: BatchWorkload
    min_speedup: float = NO_REGRESSION
    reference: BatchWorkload | None = None
    max_cost_ratio: float | None = None
    is_engine_only: bool = False

    @property
    def name(self):
        return f"{self.label} {format_shape(self.workload.shape)}"


def list_target_cases():
    for rule, min_speedup in {"MLpol": 6, "BOA": 4, "Auto": 3.5}.items():
        panel = PanelWorkload((1_000, 1_000, 8), "square", rule.lower())
        yield BuildCase(f"target: Panel engine {rule}", panel, min_speedup, is_engine_only=True)
    yield BuildCase("target: run Auto", BatchWorkload((100_000, 8), "square", "auto"), 1.7)
    quantiles = BatchWorkload(
        (10_000, 8, 23), qs.losses.Pinball(HUB_LEVELS), "boa", make_input=inputs.make_quantiles
    )
    yield BuildCase("target: Pinball BOA", quantiles, 3)
    for label, workload in {"AA": FEW_EXPERTS, "Bayes": BAYES}.items():
        workload = workload.replace_fields(shape=(100_000, 8, 4))
        yield BuildCase(
            f"target: keep_weights {label}",
            workload.replace_fields(keep_weights=True),
            reference=workload,
            max_cost_ratio=2,
        )
    for workload in (FEW_EXPERTS, MANY_EXPERTS, VERY_MANY_EXPERTS):
        yield BuildCase("target: headline AA", workload)
    yield BuildCase("target: headline Bayes", BAYES)
    yield BuildCase("target: headline stream EWA", STREAMED_EWA.replace_fields(shape=(20_000, 10)))


def list_regression_cases():
    for label, rule in {"MLpol": "mlpol", "BOA": "boa", "EWA": rules.EWA(eta=0.01)}.items():
        for shape in [(100_000, 8), (20_000, 100), (3_000, 1_000)]:
            yield BuildCase(f"run {label}", BatchWorkload(shape, "square", rule))
    boa, auto = (BatchWorkload((50_000, 8), "square", rule) for rule in ("boa", "auto"))
    class_auto = BatchWorkload((10_000, 8, 4), "log", "auto")
    aa = FEW_EXPERTS.replace_fields(shape=(50_000, 8, 4))
    yield BuildCase("run Auto", auto.replace_fields(shape=(5_000, 100)))
    yield BuildCase("run Auto log", class_auto)
    yield BuildCase("run Auto log", class_auto.replace_fields(shape=(1_000, 3, 1_000)))
    yield BuildCase("run Auto brier", class_auto.replace_fields(loss="brier"))
    yield BuildCase("run Bayes", BAYES.replace_fields(shape=(200_000, 8, 4)))
    yield BuildCase("run AA share", aa.replace_fields(rule=rules.AA(0.5, share=0.01)))
    for label, workload in {"BOA": boa, "Auto": auto, "AA": aa}.items():
        yield BuildCase(f"delay {label}", workload.replace_fields(delay=7))
        yield BuildCase(f"missing {label}", workload.replace_fields(make_input=inputs.make_missing))
    yield BuildCase("per-round delay BOA", boa.replace_fields(delay=np.arange(24)))
    masked_bayes = BAYES.replace_fields(shape=(2_000, 1_000, 4), make_input=inputs.make_missing)
    yield BuildCase("missing Bayes", masked_bayes)
    stream = StreamWorkload((10_000, 8), "square", "auto")
    yield BuildCase("stream BOA", stream.replace_fields(rule="boa"))
    yield BuildCase("stream Auto", stream)
    yield BuildCase("stream Auto delay", stream.replace_fields(delay=7))
    yield BuildCase("stream AA", StreamWorkload((10_000, 8, 4), "log", aa.rule, aa.generator))
    yield BuildCase("stream EWA", STREAMED_EWA.replace_fields(shape=(500, 10_000)))
    panel = PanelWorkload((200, 1_000, 8), "square", "auto")
    yield BuildCase("Panel total Auto", panel)
    yield BuildCase("Panel total Auto ragged delay", panel.replace_fields(is_ragged=True, delay=6))


BUILD_CASES = [*list_target_cases(), *list_regression_cases()]


@functools.lru_cache(maxsize=1)
def prepare_calls(case_name, scale):
    case = next(case for case in BUILD_CASES if case.name == case_name)
    workloads = [case.workload] if case.reference is None else [case.workload, case.reference]
    return case, [workload.scale_round_count(scale)().call for workload in workloads]


def measure_cpu_seconds(case_name, scale):
    """Return the CPU time of one call of the case's workload, and of its reference if any."""
    case, calls = prepare_calls(case_name, scale)
    if case.is_engine_only:
        return [measure_engine_seconds(call, time.process_time) for call in calls]
    return [timeit.timeit(call, timer=time.process_time, number=1) for call in calls]


def serve_requests():
    """Answer each JSON line of stdin. An empty request returns a description of the build."""
    gc.freeze()
    for request in map(json.loads, sys.stdin):
        if request:
            response = measure_cpu_seconds(request["case"], request["scale"])
        else:
            response = f"quasisum {qs.__version__}, {qs.simd.current()}, {qs.__path__[0]}"
        print(json.dumps(response), flush=True)
