"""A backtest of a shuffled table of 10,000 series × 500 cutoffs × 8 models."""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import quasisum as qs

from .engine_time import measure_engine_seconds
from .test_memory import read_status_bytes

pytestmark = pytest.mark.threaded

SERIES_COUNT, CUTOFF_COUNT, MODEL_COUNT = 10_000, 500, 8


def make_table(series_count, id_type):
    rng = np.random.default_rng(0)
    series_indices, cutoff_indices = np.divmod(
        rng.permutation(series_count * CUTOFF_COUNT), CUTOFF_COUNT
    )
    cutoff = np.datetime64("2020-01-01", "us") + cutoff_indices.astype("timedelta64[D]")
    y = rng.normal(size=len(cutoff_indices))
    names = pl.Series([f"series_{n}" for n in range(series_count)])
    return pl.DataFrame(
        {
            "unique_id": names.gather(series_indices) if id_type == "text" else series_indices,
            "ds": cutoff + np.timedelta64(1, "D"),
            "cutoff": cutoff,
            "y": y,
            **{f"model{n}": y + (n + 1) * (rng.random(len(y)) - 0.5) for n in range(MODEL_COUNT)},
        }
    )


def run_backtest(frame):
    return qs.Panel("square").backtest(frame)


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@pytest.mark.parametrize("id_type", ["text", "integer"])
def test_backtest_time(benchmark, id_type):
    """The sort of the rows counts as time outside the engine."""
    frame, small_frame = make_table(SERIES_COUNT, id_type), make_table(SERIES_COUNT // 10, id_type)
    sort_seconds = min(measure_seconds(frame.sort, ["unique_id", "ds"]) for _ in range(3))
    # Ten small backtests last as long as the large one, so that load affects both equally.
    small_seconds = min(
        sum(measure_seconds(run_backtest, small_frame) for _ in range(10)) / 10 for _ in range(3)
    )
    benchmark.pedantic(run_backtest, (frame,), rounds=3)
    total_seconds = benchmark.stats["min"]
    outside_seconds = total_seconds - min(
        measure_engine_seconds(lambda: run_backtest(frame), time.perf_counter) for _ in range(3)
    )
    benchmark.extra_info.update(
        {
            "polars sort, s": round(sort_seconds, 3),
            "outside the engine, s": round(outside_seconds, 3),
            "outside / sort (at most 2)": round(outside_seconds / sort_seconds, 2),
            "time / a tenth's time (at most 12)": round(total_seconds / small_seconds, 1),
        }
    )


def measure_added_memory(path):
    frame = pl.read_parquet(path).rechunk()
    run_backtest(frame[:1000])
    time.sleep(2)  # polars releases freed memory after a delay.
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = read_status_bytes("VmRSS")
    run_backtest(frame)
    return (read_status_bytes("VmHWM") - initial_bytes) / frame.estimated_size()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_backtest_memory(benchmark):
    """Use a new process, where no memory retained from earlier work can hide an allocation."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, spawn) as executor:
        path = Path(directory, "table.parquet")
        make_table(SERIES_COUNT, "text").write_parquet(path, compression="uncompressed")
        added_fraction = benchmark.pedantic(
            lambda: executor.submit(measure_added_memory, path).result()
        )
    benchmark.extra_info["peak memory with the frame / frame (under 3)"] = round(
        1 + added_fraction, 2
    )
