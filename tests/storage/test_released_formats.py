"""Files and pickles of every released state format must open and resume with the same numbers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from storage.fixture_scenarios import SCENARIOS

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
FIXTURES = sorted([*FIXTURE_DIRECTORY.glob("*/*.npz"), *FIXTURE_DIRECTORY.glob("*/*.pickle")])


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_load_resumes_with_expected_predictions(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    if path.stem == "empty":
        # A learner that has seen no forecast has not resolved `Auto`, and gets today's.
        expected = SCENARIOS["empty"].resume(SCENARIOS["empty"].create())
    learner = qs.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    assert_allclose(SCENARIOS[path.stem].resume(learner), expected, rtol=1e-9, atol=1e-12)


def make_outstanding_predictions(saved, class_count):
    x = 1.5 + np.sin(np.arange(12 * 3 * class_count).reshape(12, 3, class_count) ** 2.0)
    x, y = x / x.sum(axis=2, keepdims=True), np.arange(12) % 3
    # A new learner with the `Auto` of the saved one.
    aggregator, config = qs.Aggregator("log"), saved._state.config
    aggregator._commit(aggregator._state._replace(config=config))
    aggregator.run(x[:4], y[:4])
    return aggregator, [(x[t], y[t], aggregator.predict(x[t])) for t in range(4, 12)]


@pytest.mark.parametrize("class_count", [3, 24])
def test_load_pairs_outstanding_predictions_of_version_0_1_0(class_count):
    loaded = qs.load(FIXTURE_DIRECTORY / f"pending{class_count}.npz")
    uninterrupted, outstanding = make_outstanding_predictions(loaded, class_count)
    for arguments in outstanding:
        uninterrupted.update(*arguments)
        loaded.update(*arguments)
    assert_allclose(loaded.weights, uninterrupted.weights, rtol=1e-9)
