"""State format 2 has the documented arrays, and restores every rule bit for bit."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import quasisum as qs
from quasisum import losses, rules
from storage.fixture_scenarios import LEVELS, SCENARIOS, make_history
from support.datasets import POINT_RULE_NAMES, snapshot_state
from support.tables import make_forecast_table

PAGE = (Path(__file__).parents[2] / "docs/state-format.md").read_text(encoding="utf-8")
PLACEHOLDER_PATTERNS = {
    "<i>": r"\d+",
    "<part>": "(values|codes|offsets)",
    "<name>": ".+",
    "<table>": "(shared|series|starts)",
}


def list_table_rows(heading):
    """Return the code spans of each cell of each table row directly under `heading`."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    lines = (line for line in section.splitlines() if line.startswith("| `"))
    return [[re.findall("`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def list_documented_names(heading):
    return {name for row in list_table_rows(heading) for name in row[0]}


def read_file(learner, directory):
    learner.save(directory / "state.npz")
    with np.load(directory / "state.npz") as file:
        arrays = dict(file)
    return json.loads(arrays.pop("header").tobytes()), arrays


def assert_names_match(saved_names, documented_names):
    patterns = [
        re.sub(r"<\w+>", lambda match: PLACEHOLDER_PATTERNS[match[0]], re.escape(name))
        for name in documented_names
    ]
    assert not [name for name in saved_names if not re.fullmatch("|".join(patterns), name)]
    assert not [
        pattern
        for pattern in patterns
        if not any(re.fullmatch(pattern, name) for name in saved_names)
    ]


def create_aggregator(loss, rule):
    """Return an aggregator with 2 pending rounds and 3 outstanding predictions, and its history."""
    aggregator = qs.Aggregator(loss, rule=rule)
    x, y = make_history(aggregator.loss)
    aggregator.run(x[:20], y[:20], delay=2)
    for t, round_id in [(20, 7), (21, "é"), (22, None)]:
        aggregator.predict(x[t], round_id=round_id)
    return aggregator, x, y


@pytest.mark.parametrize("rule", [name for name in rules.Rule.names() if name != "auto"])
def test_rule_arrays_match_documentation(rule, tmp_path):
    aggregator = create_aggregator("square" if rule in POINT_RULE_NAMES else "log", rule)[0]
    expected_scalars, expected_vectors = set(), set()
    if rule not in ("log_linear", "ridge"):
        expected_scalars, expected_vectors = {"weight_sum", "ln_expert_count"}, {"prior", "weight"}
    for class_names, scalars, vectors in list_table_rows("Rule arrays"):
        if type(aggregator.rule).__name__ in class_names:
            expected_scalars.update(scalars)
            expected_vectors.update(vectors)
    is_scalar_by_name = {
        name.removeprefix("forecaster."): array.ndim == 0
        for name, array in read_file(aggregator, tmp_path)[1].items()
        if name.startswith("forecaster.")
    }
    expected = dict.fromkeys(expected_scalars, True) | dict.fromkeys(expected_vectors, False)
    assert is_scalar_by_name == expected


def test_aggregator_file_matches_documentation(tmp_path):
    header, arrays = read_file(create_aggregator("square", "auto")[0], tmp_path)
    documented_names = list_documented_names("Learner arrays")
    documented_names |= list_documented_names("Aggregator arrays")
    documented_names |= {f"forecaster.{name}" for name in list_documented_names("Clipping arrays")}
    assert_names_match(arrays, documented_names)
    assert (header["quasisum_format"], header["arrays"]) == (2, list(arrays))
    assert header.keys() <= list_documented_names("Header")
    state_keys = next(row[1] for row in list_table_rows("Header") if row[0] == ["aggregator"])
    assert header["state"].keys() <= set(state_keys)
    assert arrays["issued.round_id_bytes"].tobytes().decode() == "7'é'"
    assert arrays["issued.round_id_ends"].tolist() == [1, 5, 5]
    assert arrays["pending.forecasts"].shape == (2, 3, 1)


def test_panel_file_matches_documentation(tmp_path):
    panel = SCENARIOS["panel_quantiles"].create()
    panel.observe(pl.DataFrame({"unique_id": ["north"], "ds": [14], "y": [1.0]}))
    SCENARIOS["panel_quantiles"].resume(panel)
    panel.observe(pl.DataFrame({"unique_id": ["north"], "ds": [18], "y": [1.0]}))
    arrays = read_file(panel, tmp_path)[1]
    documented_names = list_documented_names("Learner arrays")
    documented_names |= list_documented_names("Panel arrays")
    names = [name for name in arrays if not name.startswith("panel.pools.")]
    assert_names_match(names, documented_names | {"forecaster.<name>"})
    # 2 groups, 3 levels and 3 experts; the totals have no axis of levels.
    assert arrays["expert_status"].shape == (2, 3, 3)
    assert arrays["totals.expert_cost"].shape == (2, 3)


def test_pool_arrays_match_documentation(tmp_path):
    panel = qs.Panel("square")
    panel.backtest(make_forecast_table())
    names = [name for name in read_file(panel, tmp_path)[1] if name.startswith("panel.pools.")]
    assert_names_match(names, list_documented_names("Pool arrays"))


@pytest.mark.parametrize("uses_pickle", [False, True], ids=["file", "pickle"])
@pytest.mark.parametrize(
    ("loss", "rule"),
    [
        *(("square", rule) for rule in POINT_RULE_NAMES),
        *(("log", rule) for rule in rules.Rule.names() if rule not in ("median", "ridge")),
        *(
            pytest.param(losses.Pinball(LEVELS), rule, id=f"levels-{rule}")
            for rule in POINT_RULE_NAMES
            if rule not in ("aa", "ridge")
        ),
    ],
)
@pytest.mark.parametrize("continues_run", [False, True], ids=["stream", "delayed run"])
def test_restored_aggregator_resumes_bit_for_bit(loss, rule, uses_pickle, continues_run, tmp_path):
    original, x, y = create_aggregator(loss, rule)
    original.save(tmp_path / "state.npz")
    restored = (
        pickle.loads(pickle.dumps(original)) if uses_pickle else qs.load(tmp_path / "state.npz")
    )
    results = []
    # Exporting must not change the result either, so the reference was never saved.
    for aggregator in (create_aggregator(loss, rule)[0], restored):
        if not continues_run:
            for t, round_id in [(21, "é"), (22, None), (20, 7)]:
                aggregator.update(x[t], y[t], round_id=round_id)
        predictions = aggregator.run(x[23:], y[23:], delay=2).predictions
        results.append((predictions, snapshot_state(aggregator, include_issued=True)))
    assert_array_equal(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name.startswith("panel")])
def test_restored_panel_resumes_bit_for_bit(name, tmp_path):
    scenario = SCENARIOS[name]
    original = scenario.create()
    original.save(tmp_path / "state.npz")
    assert_array_equal(scenario.resume(qs.load(tmp_path / "state.npz")), scenario.resume(original))
