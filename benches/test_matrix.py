"""Time each implementation of each case, and compare each baseline's result with quasisum's."""

import re
import time
from dataclasses import asdict
from timeit import timeit

import numpy as np
import pytest

from .cases import (
    batch,
    interfaces,
    oracles_and_density,
    panel,
    rules,
    scores,
    streaming,
    substitution,
    variants,
)
from .model import LIBRARY_NAME

CASE_MODULES = (
    batch,
    variants,
    rules,
    panel,
    streaming,
    substitution,
    scores,
    oracles_and_density,
    interfaces,
)
MIN_REPEATS = 2
MAX_REPEATS = 200
# The library's result for the most recent case, by the case's id.
library_results = {}


def list_parameters():
    for case in (case for module in CASE_MODULES for case in module.list_cases()):
        thread_mark = pytest.mark.threaded if case.is_threaded else pytest.mark.one_thread
        marks = thread_mark, pytest.mark.skipif(bool(case.skip_reason), reason=case.skip_reason)
        for name in case.implementations:
            test_id = re.sub(r"[ ,]+", "-", f"{case.group}/{case.name}/{name}/{thread_mark.name}")
            yield pytest.param(case, name, id=test_id, marks=marks)


def compute_library_result(case):
    if id(case) not in library_results:
        job = case.prepare_job()
        library_results.clear()
        library_results[id(case)] = job.extract_result(job.call())
    return library_results[id(case)]


def assert_matches_library(case, job, result):
    actual = job.extract_result(result)
    assert np.size(actual)
    assert np.isfinite(actual).all()
    expected = compute_library_result(case)[: len(actual)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=job.tolerance)


@pytest.mark.parametrize(("case", "name"), list(list_parameters()))
def test_time(benchmark, request, case, name):
    job = case.implementations[name]()
    result = job.call()  # Compiles and warms up.
    if name in case.baselines:
        assert_matches_library(case, job, result)
    del result

    max_seconds = float(request.config.getoption("benchmark_max_time"))
    repeat_count = int(np.clip(max_seconds / timeit(job.call, number=1), MIN_REPEATS, MAX_REPEATS))
    benchmark.group = f"{case.group} {case.name}" + " (default threads)" * case.is_threaded
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    benchmark.pedantic(job.call, rounds=repeat_count)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    if not case.is_threaded:
        assert cpu_seconds < 1.1 * wall_seconds + 0.002, (
            f"{name} used more than one thread; run `python -m benches`"
        )
    benchmark.extra_info["matrix"] = {
        "group": case.group,
        "case": case.name,
        "is_threaded": case.is_threaded,
        "implementation": name,
        "is_baseline": name in case.baselines,
        "entry_count": job.entry_count,
        "targets": [asdict(target) for target in case.targets] if name == LIBRARY_NAME else [],
        "one_target_suffices": case.one_target_suffices,
    }
