"""Peak memory beyond input and output, which must not grow with the rounds."""

import ctypes
import re
import sys
from pathlib import Path

import pytest

from quasisum.rules import AA

from . import inputs
from .cases.workloads import FEW_EXPERTS, BatchWorkload
from .model import format_shape

pytestmark = [
    pytest.mark.threaded,
    pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc"),
]

CLASS_WORKLOAD = FEW_EXPERTS.replace_fields(shape=(3_000_000, 3, 3), thread_count=None)
POINT_WORKLOAD = BatchWorkload((3_000_000, 5), "square", "boa", thread_count=None)
WORKLOADS = {
    "AA": CLASS_WORKLOAD,
    "AA float32": CLASS_WORKLOAD.replace_fields(make_input=inputs.make_float32),
    "AA Fortran": CLASS_WORKLOAD.replace_fields(make_input=inputs.make_fortran),
    "AA missing": CLASS_WORKLOAD.replace_fields(make_input=inputs.make_missing),
    "Bayes": CLASS_WORKLOAD.replace_fields(generator="sum", rule=AA(eta=1)),
    "BOA": POINT_WORKLOAD,
    "BOA delay": POINT_WORKLOAD.replace_fields(delay=7),
    "Auto": POINT_WORKLOAD.replace_fields(rule="auto"),
}


def read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure_extra_bytes(workload, x, y):
    # Memory that malloc kept from earlier work would hide new allocations.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    initial_bytes = read_status_bytes("VmRSS")
    result = workload.make_aggregator().run(x, y, delay=workload.delay)
    outputs = (result.predictions, result.losses, result.c)
    return (
        read_status_bytes("VmHWM")
        - initial_bytes
        - sum(array.nbytes for array in outputs if array is not None)
    )


@pytest.mark.parametrize("name", WORKLOADS, ids=lambda name: name.replace(" ", "-"))
def test_extra_memory_by_round_count(benchmark, name):
    workload = WORKLOADS[name]
    x, y = workload.load_input()
    prefix_length = len(y) // 10
    workload.make_aggregator().run(x[:prefix_length], y[:prefix_length])  # Starts the thread pool.
    prefix_bytes = measure_extra_bytes(workload, x[:prefix_length], y[:prefix_length])
    full_bytes = benchmark.pedantic(measure_extra_bytes, (workload, x, y))
    case_name = f"{name} {format_shape(workload.shape)}"
    benchmark.extra_info["memory"] = {
        "case": case_name,
        "input_bytes": x.nbytes,
        "extra_bytes": [prefix_bytes, full_bytes],
    }
