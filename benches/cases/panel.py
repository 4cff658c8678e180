"""`Panel` against numba loops over the series. The loops receive grouped arrays, not a table."""

import itertools
from functools import partial

import numpy as np

import quasisum as qs

from .. import inputs
from ..model import BenchmarkCase, Job, compare_to_reference, format_shape, require_speedup
from .workloads import HUB_LEVELS, PanelWorkload

REGULAR_PANEL = PanelWorkload((1_000, 500, 8), "square", "auto")
QUANTILE_PANEL = PanelWorkload(
    (200, 200, 8, 23), qs.losses.Pinball(HUB_LEVELS), "boa", make_input=inputs.make_quantiles
)
DAILY_PANEL = REGULAR_PANEL.replace_fields(shape=(10_000, 20, 8))


def prepare_point_loop(workload, rule_name):
    from ..baselines.panel_numba import RULE_CODES, run_points

    x, y, offsets = workload.load_input()
    return Job(partial(run_points, RULE_CODES[rule_name], x, y, offsets, workload.delay), x.size)


def prepare_quantile_loop(workload):
    from ..baselines.panel_numba import run_quantile_boa

    x, y, offsets = workload.load_input()
    return Job(partial(run_quantile_boa, x, y, offsets, np.array(workload.loss.levels)), x.size)


def prepare_daily_job(workload):
    """Each call issues the next cutoff of every series, and observes its outcomes."""
    table, panel = workload.make_table(), workload.make_panel()
    panel.backtest(table)
    rows, cutoffs = table.filter(cutoff=0), itertools.count(workload.shape[1])

    def run_daily_job():
        cutoff = next(cutoffs)
        shifted = rows.with_columns(rows["cutoff"] + cutoff, rows["ds"] + cutoff)
        result = panel.issue(shifted.drop("y"))
        panel.observe(shifted.select("unique_id", "ds", "y"))
        return result

    return Job(run_daily_job, len(rows) * workload.shape[2])


def build_case(label, workload, prepare_baseline):
    name = f"{label} {format_shape(workload.shape)}"
    baselines = {"numba": partial(prepare_baseline, workload)}
    return BenchmarkCase("backtest", name, workload, baselines, targets=(require_speedup(None),))


def list_cases():
    variants = {"regular": {}, "ragged": {"is_ragged": True}, "delayed": {"delay": 6}}
    for rule_name in ("BOA", "MLpol"):
        for variant, changes in variants.items():
            workload = REGULAR_PANEL.replace_fields(rule=rule_name.lower(), **changes)
            prepare_baseline = partial(prepare_point_loop, rule_name=rule_name)
            yield build_case(f"{variant} {rule_name}", workload, prepare_baseline)
    boa_loop = partial(prepare_point_loop, REGULAR_PANEL, "BOA")
    for label, by in {"regular Auto": REGULAR_PANEL.by, "regular default": None}.items():
        name, workload = (
            f"{label} {format_shape(REGULAR_PANEL.shape)}",
            REGULAR_PANEL.replace_fields(by=by),
        )
        yield compare_to_reference("backtest", name, workload, "BOA in numba", boa_loop)
    yield build_case("quantiles BOA", QUANTILE_PANEL, prepare_quantile_loop)
    name = f"daily issue and observe Auto {format_shape(DAILY_PANEL.shape[::2])}"
    daily_job = partial(prepare_daily_job, DAILY_PANEL)
    yield compare_to_reference("backtest", name, daily_job, "a backtest", DAILY_PANEL)
