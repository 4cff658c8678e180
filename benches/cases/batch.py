"""`Aggregator.run` of AA-QS, against pure Python, NumPy, numba and JAX."""

from functools import partial
from math import prod

import quasisum as qs
from quasisum.generators import Exponential, Focal, Power, Sum

from ..model import READ_INPUT, BenchmarkCase, Job, format_shape, limit_cost_ratio, require_speedup
from .workloads import (
    BAYES,
    FEW_EXPERTS,
    MANY_EXPERTS,
    VERY_MANY_EXPERTS,
    BatchWorkload,
    prepare_input_read,
    truncate_rounds,
)

# Baselines are timed on a prefix of the rounds, with at most this many entries or rounds.
MAX_PYTHON_ENTRIES = 50_000
MAX_LOOPED_ROUNDS = 500
MAX_COMPILED_ENTRIES = 10_000_000
# Pure Python is omitted if a single round has more entries than this.
MAX_PYTHON_ROUND_ENTRIES = 500_000

PURE_PYTHON = "pure Python"


def make_aa_workload(shape, loss, generator, eta=1.0):
    return BatchWorkload(shape, loss, qs.rules.AA(eta=eta), generator)


HEADLINE_WORKLOADS = [FEW_EXPERTS, MANY_EXPERTS, VERY_MANY_EXPERTS, BAYES]
# One shape for each loss that is no multiple of a vector length, each with another generator.
ODD_WORKLOADS = [
    make_aa_workload((60_001, 7, 3), "log", Sum()),
    make_aa_workload((101, 10_007, 2), "brier", Exponential(1)),
    make_aa_workload((3_001, 67, 9), "spherical", Focal(2), 4),
    make_aa_workload((5_003, 37, 10), "linear", Power(0.5)),
]
MINIMAL_WORKLOAD = FEW_EXPERTS.replace_fields(shape=(10, 5, 3))
EXTREME_WORKLOADS = [
    MINIMAL_WORKLOAD,
    FEW_EXPERTS.replace_fields(shape=(10_000_000, 2, 2)),
    FEW_EXPERTS.replace_fields(shape=(10, 1_000_000, 2)),
    BAYES.replace_fields(shape=(20, 1_000_000, 2)),
    make_aa_workload((101, 21, 1_000), "brier", Power(2)),
    make_aa_workload((11, 5, 50_000), "log", Power(2), 0.1),
]


def get_generator_parameter(generator):
    fields = {"power": "p", "focal": "gamma", "exponential": "a"}
    return getattr(generator, fields[generator.name]) if generator.name in fields else 0


def describe_workload(workload):
    parameter = get_generator_parameter(workload.generator)
    generator = workload.generator.name + (f"{parameter:g}" if parameter else "")
    return f"{format_shape(workload.shape)} {workload.loss} {generator}"


def build_game(workload):
    from ..baselines.formulas import Game

    parameter = get_generator_parameter(workload.generator)
    return Game.from_names(workload.loss, workload.generator.name, parameter, workload.rule.eta)


def load_prefix(workload, max_entry_count=MAX_COMPILED_ENTRIES, min_round_count=5):
    round_count = max(min_round_count, max_entry_count // prod(workload.shape[1:]))
    return truncate_rounds(workload.load_input(), round_count)


def prepare_python(workload):
    from ..baselines.aa_python import run_aa

    x, y = load_prefix(workload, MAX_PYTHON_ENTRIES, min_round_count=1)
    return Job(partial(run_aa, build_game(workload), x.tolist(), y.tolist()), x.size)


def prepare_numpy(workload, is_looped):
    from ..baselines.aa_numpy import run_looped, run_vectorized

    x, y = truncate_rounds(load_prefix(workload), MAX_LOOPED_ROUNDS if is_looped else None)
    run_baseline = run_looped if is_looped else run_vectorized
    return Job(partial(run_baseline, build_game(workload), x, y), x.size)


def prepare_numba(workload):
    from ..baselines.aa_numba import run_aa

    x, y = load_prefix(workload)
    return Job(partial(run_aa, build_game(workload), x, y), x.size)


def prepare_jax(workload, is_scanned):
    from ..baselines.aa_jax import copy_to_device, run_scanned, run_vectorized

    x, y = copy_to_device(load_prefix(workload))
    is_threaded = workload.thread_count is None
    run_baseline = run_scanned if is_scanned else partial(run_vectorized, is_threaded=is_threaded)
    call = partial(run_baseline, build_game(workload), x, y)
    return Job(lambda: call().block_until_ready(), x.size)


def build_baselines(workload):
    has_python = prod(workload.shape[1:]) <= MAX_PYTHON_ROUND_ENTRIES
    return ({PURE_PYTHON: partial(prepare_python, workload)} if has_python else {}) | {
        "NumPy looped": partial(prepare_numpy, workload, is_looped=True),
        "NumPy vectorized": partial(prepare_numpy, workload, is_looped=False),
        "numba": partial(prepare_numba, workload),
        "JAX scanned": partial(prepare_jax, workload, is_scanned=True),
        "JAX vectorized": partial(prepare_jax, workload, is_scanned=False),
    }


def prepare_forecast_read(workload):
    is_threaded = workload.thread_count is None
    return prepare_input_read(workload.load_input()[:1], prod(workload.shape), is_threaded)


def build_case(kind, workload, is_threaded=False):
    # Python's call overhead dominates this workload, so its ratio is only reported.
    targets = [require_speedup(None if workload is MINIMAL_WORKLOAD else 2)]
    if is_threaded:
        targets = [require_speedup(4), require_speedup(150, PURE_PYTHON)]
        workload = workload.replace_fields(thread_count=None)
    is_bayes = (workload.rule, workload.generator) == (BAYES.rule, BAYES.generator)
    if is_bayes and workload.shape[1] >= 100_000:
        targets.append(limit_cost_ratio(1.5, READ_INPUT))
    return BenchmarkCase(
        "batch",
        f"{kind} {describe_workload(workload)}",
        workload,
        build_baselines(workload),
        {READ_INPUT: partial(prepare_forecast_read, workload)},
        tuple(targets),
        is_threaded=is_threaded,
    )


def list_cases():
    kinds = {"headline": HEADLINE_WORKLOADS, "odd": ODD_WORKLOADS, "extreme": EXTREME_WORKLOADS}
    for kind, workloads in kinds.items():
        yield from (build_case(kind, workload) for workload in workloads)
    skip_reason = "" if "avx2" in qs.simd.available() else "this CPU or build has no AVX2"
    for workload in HEADLINE_WORKLOADS:
        yield build_case("headline", workload, is_threaded=True)
        yield BenchmarkCase(
            "avx2",
            describe_workload(workload),
            workload.replace_fields(simd_level="avx2"),
            build_baselines(workload),
            targets=(require_speedup(1),),
            skip_reason=skip_reason,
        )
