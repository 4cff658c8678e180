"""Long streams, interrupts, threads, processes and limits."""

import _thread
import math
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import quasisum as qs
from quasisum import losses, rules
from support.datasets import make_dataset, run_batch, snapshot_state
from support.kernels import make_aa


def make_balanced_chunk(round_count):
    """Return permutations of one forecast sequence, so the cumulative losses stay close."""
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.05, 0.95, round_count)
    probabilities = np.stack([rng.permutation(probabilities) for _ in range(3)], axis=1)
    probabilities[0] *= [1, 0.999, 0.998]
    return np.stack([probabilities, 1 - probabilities], axis=-1), np.zeros(round_count)


@pytest.mark.parametrize(
    ("rule", "chunk_count"),
    [(rules.AA(1), 100), (rules.EWA(1, gradient=False), 20)],
    ids=["aa", "ewa"],
)
def test_long_stream_matches_exact_sum_with_constant_state_size(rule, chunk_count):
    (x, y), aggregator, sizes = make_balanced_chunk(50_001), qs.Aggregator("log", rule=rule), set()
    for _ in range(chunk_count):
        aggregator.run(x, y)
        sizes.add(sum(map(len, snapshot_state(aggregator)[1].values())))
    expert_losses = -np.log(x[..., 0]).T
    relative_losses = np.array(
        [math.fsum([*expert, *-expert_losses[0]]) for expert in expert_losses]
    )
    assert_allclose(aggregator.weights, softmax(-chunk_count * relative_losses), rtol=1e-8)
    assert_allclose(
        aggregator.certificate().experts,
        [chunk_count * math.fsum(e) for e in expert_losses],
        rtol=1e-12,
    )
    assert (aggregator.rounds, len(sizes)) == (chunk_count * 50_001, 1)


def make_long_dataset(expert_count):
    """Return 10 million rounds as zero-stride views, too many to finish in a test."""
    round_count, row = 10**7, make_dataset(losses.Log(), 1, expert_count).forecasts
    return np.broadcast_to(row, (round_count, expert_count, 3)), np.broadcast_to(0.0, round_count)


@pytest.fixture
def default_sigint_handler():
    """Install the default handler, because a shell ignores SIGINT in background jobs."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("expert_count", [200, 5000])
@pytest.mark.parametrize("rule", ["aa", "auto"])
def test_keyboard_interrupt_stops_run_and_preserves_state(rule, expert_count):
    x, y = make_long_dataset(expert_count)
    aggregator = qs.Aggregator("log", rule=rule)
    reported_counts = []
    aggregator.run(x[:10], y[:10])
    initial_state, started = snapshot_state(aggregator), threading.Event()
    # The other thread can only run if the long call has released the GIL.
    threading.Thread(target=lambda: started.wait(60) and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        aggregator.run(
            x, y, progress=lambda round_count: (reported_counts.append(round_count), started.set())
        )
    assert max(reported_counts) < len(y)
    assert snapshot_state(aggregator) == initial_state
    aggregator.update(x[0], 0)


def test_progress_reports_completion_and_its_error_preserves_state():
    aggregator = qs.Aggregator("square")
    dataset = make_dataset(losses.Square(), 100, 3)
    reported_counts = []
    run_batch(aggregator, dataset, progress=reported_counts.append)
    assert reported_counts[-1] == 100
    initial_state = snapshot_state(aggregator)
    with pytest.raises(ZeroDivisionError):
        run_batch(aggregator, dataset, progress=lambda round_count: 1 / 0)
    assert snapshot_state(aggregator) == initial_state


@pytest.mark.parametrize(
    "call",
    [
        lambda aggregator: aggregator.predict(np.ones(3)),
        lambda aggregator: aggregator.update(np.ones(3), 1.0),
        lambda aggregator: aggregator.update([1, 1, 1], 1),
        lambda aggregator: aggregator.run([[1, 1, 1]], [1]),
        lambda aggregator: aggregator.add_expert("new"),
        lambda aggregator: aggregator.weights,
        lambda aggregator: aggregator.rounds,
        lambda aggregator: aggregator.certificate(),
        snapshot_state,
    ],
    ids=range(9),
)
def test_reentrant_call_raises_runtime_error(call):
    aggregator, dataset = qs.Aggregator("square"), make_dataset(losses.Square(), 10, 3)
    run_batch(aggregator, dataset)
    with pytest.raises(RuntimeError, match="in use"):
        run_batch(aggregator, dataset, progress=lambda _: call(aggregator))
    assert aggregator.rounds == 10


def test_concurrent_calls_lose_no_round():
    x, y, _ = make_dataset(losses.Log(), 2000, 4)
    aggregator = qs.Aggregator("log", rule=rules.AA(0.01))

    def run_job(job_index):
        indices = np.arange(2000 if job_index % 4 == 0 else 1)
        try:
            if job_index % 4 == 0:
                aggregator.run(x, y)
            else:
                aggregator.update(x[0] if job_index % 2 else x[0].tolist(), y[0])
        except RuntimeError:
            return indices[:0]
        return indices

    with ThreadPoolExecutor(4) as pool:
        learned_indices = np.concatenate(list(pool.map(run_job, range(400))))
    assert aggregator.rounds == len(learned_indices) > 0
    assert_allclose(
        aggregator.certificate().experts,
        aggregator.loss(x, y[:, None])[learned_indices].sum(axis=0),
    )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_run_is_bit_identical_in_child_process(method):
    dataset = make_dataset(losses.Log(), 30_000, 9)
    expected = run_batch(make_aa(threads=3), dataset).predictions
    with multiprocessing.get_context(method).Pool(1) as pool:
        run = pool.apply_async(run_batch, (make_aa(threads=3), dataset)).get(timeout=120)
    assert_array_equal(run.predictions, expected)


def test_size_limits_raise_before_allocation():
    with pytest.raises(ValueError, match=r"(?i)ridge.*\b1,?000\b"):
        qs.Aggregator("square", rule="ridge").predict(np.ones(10**6))
    with pytest.raises(ValueError, match="keep_weights"):
        qs.Aggregator("log").run(*make_long_dataset(5000), keep_weights=True)
    with pytest.raises((MemoryError, ValueError)):
        qs.Aggregator("square").run(np.broadcast_to(1.0, (10**15, 2)), np.broadcast_to(1.0, 10**15))


def test_import_and_first_run_load_only_numpy():
    program = """
import sys, numpy.random
before = set(sys.modules)
import quasisum
quasisum.Aggregator("log").run([[[0.5, 0.5]]], [0]).summary()
quasisum.Aggregator("brier", generator=quasisum.generators.Power(2)).predict({"a": {0: 1, 1: 0}})
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert set(result.stdout.split()) - {"numpy"} == {"quasisum"}
