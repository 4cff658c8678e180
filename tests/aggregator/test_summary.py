"""The statistics and the printed table of `Run.summary`."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses
from support.datasets import LOSSES, get_test_id, make_dataset, run_batch


def test_summary_ranks_experts_on_shared_rounds():
    aggregator = qs.Aggregator("absolute", rule="mean", experts=["A", "B"])
    summary = aggregator.run([[1, 0.5], [np.nan, 9]], [0, 0]).summary()
    assert_array_equal(summary.expert_rounds, [1, 2])
    assert_allclose(summary.expert_losses, [1, 4.75])
    assert_allclose(summary.learner_losses, [0.75, 4.875])
    assert (summary.best_expert, summary.regret) == ("B", 0.25)
    rows = [line.split() for line in summary.splitlines() if line[:2] in ("A ", "B ")]
    assert rows == [["B", "2", "4.75", "4.875", "0.25"], ["A", "1", "1", "0.75", "-0.25"]]


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("generator", [generators.Sum(), generators.Power(2)], ids=get_test_id)
@pytest.mark.parametrize("loss", LOSSES, ids=get_test_id)
def test_summary_covers_only_current_run(loss, generator, delay):
    aggregator, dataset = qs.Aggregator(loss, generator=generator), make_dataset(loss, 40, 3)
    run_batch(aggregator, make_dataset(loss, 10, 3, seed=1), delay=delay)
    dataset.forecasts[5:20, 1] = np.nan
    dataset.forecasts[30] = np.nan
    dataset.outcomes[[7, 30, 39]] = np.nan
    run = run_batch(aggregator, dataset, delay=delay)
    summary, learner_costs = run.summary(), generator(run.losses)
    expert_costs = generator(loss(dataset.forecasts, dataset.outcomes[:, None]))
    baseline_costs = generator(run_batch(qs.Aggregator(loss, rule="mean"), dataset).losses)
    counts = summary.rounds, summary.scored, summary.nobody_awake, summary.no_outcome
    assert counts == (40, 37, 1, 2)
    assert generator(summary.learner) == pytest.approx(np.nanmean(learner_costs))
    assert generator(summary.plain_mean) == pytest.approx(np.nanmean(baseline_costs))
    assert_array_equal(summary.expert_rounds, [37, 23, 37])
    assert_allclose(generator(summary.expert_losses), np.nanmean(expert_costs, axis=0))
    assert_allclose(
        summary.regrets, np.nansum(learner_costs[:, None] - expert_costs, axis=0), atol=1e-10
    )


def test_summary_truncates_table_and_prints_certificate():
    aggregator = qs.Aggregator("log", rule="aa")
    run = run_batch(aggregator, make_dataset(aggregator.loss, 20, 3000))
    summary = pickle.loads(pickle.dumps(run)).summary()
    assert len(summary.splitlines()) < 20
    assert "2988 more experts" in summary
    assert f"bound {aggregator.certificate().bound:.6g}" in summary
    assert (
        json.loads(json.dumps(summary.to_dict()))["best_expert"]
        == aggregator.certificate().best_expert
    )


def test_best_expert_excludes_expert_without_forecasts():
    aggregator = qs.Aggregator("square", rule="mean")
    summary = aggregator.run([[np.nan, 0, 4]], [1.5]).summary()
    assert (summary.best_expert, summary.regret) == (1, -2)
    assert aggregator.run([[np.nan] * 3], [1]).summary().best_expert is None


def test_best_expert_is_none_when_all_losses_are_infinite():
    aggregator = qs.Aggregator(losses.Log(0), rule="aa")
    summary = aggregator.run([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]], [0, 0]).summary()
    assert summary.learner == np.inf
    assert summary.best_expert is None
    assert "1 with infinite loss" in summary
    assert "largest regret" not in summary
