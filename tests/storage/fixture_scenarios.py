"""The learners that the state fixtures hold, and the calls that resume them.

`python tests/storage/fixture_scenarios.py DIRECTORY` writes the fixtures that DIRECTORY lacks, with
the installed release. An existing fixture is never rewritten. Inputs come from closed formulas, so
no library version can change them.
"""

import json
import pickle
import sys
from collections.abc import Callable
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import quasisum as qs
from quasisum import generators, losses, rules

LEVELS = [0.1, 0.5, 0.9]


class Scenario(NamedTuple):
    create: Callable[[], object]
    resume: Callable[[object], list]


def make_history(loss, expert_count=3, width=3):
    """Forecasts and outcomes of 30 rounds. Expert 1 sleeps in round 4."""
    x = 1.5 + np.sin(np.arange(30 * expert_count * width).reshape(30, expert_count, width) ** 2.0)
    x[4, 1] = np.nan
    if loss.kind == "class":
        return x / x.sum(axis=2, keepdims=True), np.arange(30) ** 2 % 5 % 3
    if loss.kind == "cdf":
        x /= 2.5
    return np.sort(x) if loss.has_axis else x[..., 0], 1.5 + np.cos(np.arange(30))


def collect_certificate(aggregator):
    certificate = aggregator.certificate()
    return [*certificate.experts, certificate.learner, certificate.bound or 0, aggregator.rounds]


def create_delayed_run(loss, generator, rule, expert_count=3):
    experts = [chr(ord("a") + index) for index in range(expert_count)]
    aggregator = qs.Aggregator(loss, generator=generator, rule=rule, experts=experts)
    x, y = make_history(aggregator.loss, expert_count)
    aggregator.run(x[:20], y[:20], delay=2)
    aggregator.predict(x[20])
    return aggregator


def resume_delayed_run(aggregator):
    x, y = make_history(aggregator.loss, len(aggregator.experts))
    predictions = aggregator.run(x[20:], y[20:], delay=2).predictions
    return [*predictions.ravel(), *collect_certificate(aggregator)]


def create_expert_added_after_delay(loss, rule):
    """Expert c has a prior of zero. Expert d is absent from the checkpoint and pending rounds."""
    aggregator = qs.Aggregator(loss, rule=rule, prior={"a": 1, "b": 2, "c": 0})
    x, y = make_history(aggregator.loss, 4)
    aggregator.run(x[:20, :3], y[:20], delay=2)
    aggregator.add_expert("d")
    return aggregator


def create_outstanding_predictions(loss, width):
    """Rounds 12 to 15 are predicted and not yet learned."""
    aggregator = qs.Aggregator(loss)
    x, y = make_history(aggregator.loss, width=width)
    issued = []
    for t in range(16):
        issued.append(aggregator.predict(x[t]))
        if t >= 4:
            aggregator.update(x[t - 4], y[t - 4], issued[t - 4])
    return aggregator, issued


def resume_outstanding_predictions(loss, width, aggregator):
    # The test compares with stored numbers, so the issued predictions are stored too.
    issued = json.loads((Path(__file__).parent / "fixtures/issued.json").read_text())
    x, y = make_history(aggregator.loss, width=width)
    for t, prediction in enumerate(issued[f"{loss.name}{width}"], start=12):
        aggregator.update(x[t], y[t], np.array(prediction)[()])
    predictions = aggregator.run(x[16:], y[16:]).predictions
    return [*predictions.ravel(), *collect_certificate(aggregator)]


def create_unseen_experts(rule, round_count):
    """Expert c has had no forecast, and expert d was added after the last round."""
    aggregator = qs.Aggregator("square", rule=rule, experts=[*"abc"])
    x, y = make_history(aggregator.loss, 4)
    x[:, 2] = np.nan
    aggregator.run(x[:round_count, :3], y[:round_count])
    aggregator.add_expert("d")
    return aggregator


def resume_unseen_experts(aggregator):
    x, y = make_history(aggregator.loss, 4)
    x[:22, 2], x[:24, 3] = np.nan, np.nan
    return [*aggregator.run(x[20:], y[20:]).predictions, *collect_certificate(aggregator)]


def make_table(loss):
    """Two series, 15 cutoffs and a horizon of 2."""
    x, y = make_history(loss)
    columns = {"unique_id": ["north", "south"] * 15, "ds": np.arange(30) // 2 + 2}
    columns |= {"cutoff": np.arange(30) // 2, "y": y}
    if not loss.has_axis:
        return pl.DataFrame(columns | {name: x[:, n] for n, name in enumerate("abc")})
    labels = LEVELS if loss.kind == "quantile" else range(3)
    for n, name in enumerate("abc"):
        columns |= {f"{name}_{label}": x[:, n, k] for k, label in enumerate(labels)}
    return pl.DataFrame(columns)


def make_dated_table(loss):
    """The same table on weekly dates, with the horizons 1 and 2."""
    weeks = [date(2024, 1, 6) + timedelta(weeks=index) for index in range(17)]
    table = make_table(loss).with_columns(cutoff=pl.col("ds") - 1, a=pl.col("a") + 0.25)
    table = pl.concat([make_table(loss), table]).sort("cutoff", "unique_id", "ds")
    return table.with_columns(pl.col("ds", "cutoff").replace_strict(dict(enumerate(weeks))))


def create_panel(make_frame, loss, **options):
    panel, table = qs.Panel(loss, **options), make_frame(loss)
    backtest_end, issue_end = table["cutoff"].unique().sort().gather([8, 10])
    panel.backtest(table.filter(pl.col("cutoff") < backtest_end))
    issued = pl.col("cutoff").is_between(backtest_end, issue_end, closed="left")
    panel.issue(table.filter(issued).drop("y"))
    return panel


def resume_panel(make_frame, loss, panel):
    table = make_frame(loss)
    is_issued = table["cutoff"] < table["cutoff"].unique().sort()[10]
    panel.observe(table.filter(is_issued).select("unique_id", "ds", "y"))
    result = panel.issue(table.filter(~is_issued).drop("y"))
    combined = result.select("^combined_.*$" if loss.has_axis else "combined")
    return [*combined.to_numpy().ravel(), *panel.weights().select(*"abc").to_numpy().ravel()]


def build_run_scenario(*settings):
    return Scenario(partial(create_delayed_run, *settings), resume_delayed_run)


def build_outstanding_scenario(loss, width):
    return Scenario(
        lambda: create_outstanding_predictions(loss, width)[0],
        partial(resume_outstanding_predictions, loss, width),
    )


def build_panel_scenario(make_frame, loss, **options):
    create = partial(create_panel, make_frame, loss, **options)
    return Scenario(create, partial(resume_panel, make_frame, loss))


OUTSTANDING = [
    (losses.Square(), 1),
    (losses.Log(), 3),
    (losses.Log(), 24),
    (losses.Pinball(LEVELS), 3),
]
SCENARIOS = {
    **{
        name: build_run_scenario("log" if name == "log_linear" else "square", "sum", name)
        for name in rules.Rule.names()
    },
    "auto_classes": build_run_scenario("brier", generators.Power(2), "auto"),
    "aa_custom": build_run_scenario(
        "log", generators.Custom(lambda x: x + x**2), rules.AA(0.5, share=0.01)
    ),
    "levels": build_run_scenario(losses.Pinball(LEVELS), generators.Focal(), "auto"),
    "auto_11_experts": build_run_scenario("square", "sum", "auto", 11),
    "bayes_19_experts": build_run_scenario("log", "sum", "aa", 19),
    "ridge_11_experts": build_run_scenario("square", "sum", "ridge", 11),
    "ewa_forget": build_run_scenario("square", "sum", rules.EWA(0.7, forget=0.1)),
    "ewa_tuned_forget": build_run_scenario("square", "sum", rules.EWA(forget=0.1)),
    "ridge_penalty": build_run_scenario("square", "sum", rules.Ridge(2)),
    "shared_levels": build_run_scenario(losses.Pinball(LEVELS, shared=True), "sum", "mlprod"),
    "crps": build_run_scenario(losses.CRPS([0.5, 1.5, 2.5]), "sum", "auto"),
    "empty": Scenario(partial(qs.Aggregator, "square", experts=[*"abc"]), resume_delayed_run),
    **{
        f"added_after_delay_{rule.name}": Scenario(
            partial(create_expert_added_after_delay, loss, rule), resume_delayed_run
        )
        for loss, rule in [
            (losses.Pinball(LEVELS), rules.Auto()),
            (losses.Square(), rules.FixedShare(gradient=False, forget=0.1)),
            (losses.Square(), rules.Ridge()),
        ]
    },
    **{
        f"outstanding_{loss.name}{width}": build_outstanding_scenario(loss, width)
        for loss, width in OUTSTANDING
    },
    **{
        f"unseen_{rule}_{round_count}": Scenario(
            partial(create_unseen_experts, rule, round_count), resume_unseen_experts
        )
        for rule, round_count in [("auto", 20), ("boa", 20), ("ewa", 6), ("aa", 20)]
    },
    "panel": build_panel_scenario(make_table, losses.Square()),
    "panel_quantiles": build_panel_scenario(make_table, losses.Pinball(LEVELS)),
    "panel_classes": build_panel_scenario(make_table, losses.Log()),
    "panel_shared": build_panel_scenario(make_table, losses.Absolute(), by=[], rule="boa"),
    "panel_dated": build_panel_scenario(
        make_dated_table, losses.Square(), lag=timedelta(days=1), expire=timedelta(days=60)
    ),
}
PICKLED_SCENARIOS = ["auto", "panel_dated"]


def write_fixtures(directory):
    directory.mkdir(exist_ok=True)
    issued_path, expected_path = directory.parent / "issued.json", directory / "expected.json"
    if not issued_path.exists():
        issued = {
            f"{loss.name}{width}": np.array(create_outstanding_predictions(loss, width)[1][12:])
            for loss, width in OUTSTANDING
        }
        issued_path.write_text(json.dumps(issued, default=np.ndarray.tolist) + "\n")
    expected = json.loads(expected_path.read_text()) if expected_path.exists() else {}
    for name, scenario in SCENARIOS.items():
        pickle_path = directory / f"{name}.pickle"
        if name in PICKLED_SCENARIOS and not pickle_path.exists():
            pickle_path.write_bytes(pickle.dumps(scenario.create()))
        if name not in expected:
            learner = scenario.create()
            learner.save(directory / f"{name}.npz")
            expected[name] = np.array(scenario.resume(learner), float).tolist()
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items())
    expected_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
