"""The workloads that several groups of cases share. Calling a workload returns its `Job`."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

import quasisum as qs

from .. import inputs
from ..model import Job


@dataclass(frozen=True)
class BatchWorkload:
    """Construction of an `Aggregator` and one `run`. `shape` is (rounds, experts[, width])."""

    shape: tuple
    loss: object
    rule: object
    generator: object = "sum"
    make_input: Callable = inputs.make_clean
    # An array is repeated to give the delay of each round.
    delay: int | np.ndarray = 0
    keep_weights: bool = False
    thread_count: int | None = 1
    simd_level: str | None = None

    def replace_fields(self, **changes):
        return replace(self, **changes)

    def scale_round_count(self, factor):
        return replace(self, shape=(max(round(factor * self.shape[0]), 1), *self.shape[1:]))

    def load_input(self):
        return self.make_input(self.shape)

    def make_aggregator(self):
        return qs.Aggregator(
            self.loss, generator=self.generator, rule=self.rule, threads=self.thread_count
        )

    def __call__(self):
        x, y = self.load_input()
        delay = np.resize(self.delay, len(x)) if np.ndim(self.delay) else self.delay

        def run_batch():
            aggregator = self.make_aggregator()
            return aggregator.run(x, y, delay=delay, keep_weights=self.keep_weights).predictions

        call = qs.simd.forced(self.simd_level)(run_batch) if self.simd_level else run_batch
        return Job(call, x.size)


@dataclass(frozen=True)
class StreamWorkload(BatchWorkload):
    """`predict` and `update` from a Python loop. An entry is a round."""

    convert_forecasts: Callable = np.asarray

    def list_rounds(self):
        x, y = self.load_input()
        return list(zip(map(self.convert_forecasts, x), y.tolist(), strict=True))

    def __call__(self):
        rounds, delay = self.list_rounds(), self.delay

        def run_stream():
            aggregator, predictions = self.make_aggregator(), []
            for x, y in rounds:
                predictions.append(prediction := aggregator.predict(x))
                aggregator.update(x, y, prediction)
            return predictions

        def run_delayed_stream():
            aggregator, predictions = self.make_aggregator(), []
            for t, (x, _) in enumerate(rounds):
                predictions.append(aggregator.predict(x))
                if t >= delay:
                    aggregator.update(*rounds[t - delay], predictions[t - delay])
            return predictions

        return Job(run_delayed_stream if delay else run_stream, len(rounds))


@dataclass(frozen=True)
class PanelWorkload(BatchWorkload):
    """`Panel.backtest` of a sorted polars frame. `shape` is (series, cutoffs, experts[, levels]).

    The horizon is `delay + 1`.
    """

    is_ragged: bool = False
    by: tuple[str, ...] | None = ("unique_id", "horizon")

    def scale_round_count(self, factor):
        series_count, cutoff_count, *row_shape = self.shape
        return replace(self, shape=(series_count, max(round(factor * cutoff_count), 1), *row_shape))

    def load_input(self):
        """Return forecasts and outcomes by row, and the series' row offsets with a final end."""
        series_count, cutoff_count, *row_shape = self.shape
        row_counts = np.full(series_count, cutoff_count)
        if self.is_ragged:
            row_counts = np.random.default_rng(2).integers(1, 2 * cutoff_count, series_count)
        offsets = np.concatenate([[0], row_counts.cumsum()])
        return *self.make_input((int(offsets[-1]), *row_shape)), offsets

    def make_table(self):
        import polars as pl

        x, y, offsets = self.load_input()
        series = np.repeat(np.arange(self.shape[0]), np.diff(offsets))
        cutoffs = np.arange(len(y)) - offsets[series]
        suffixes = [f"_{level}" for level in self.loss.levels] if x.ndim == 3 else [""]
        names = [f"model{n}{suffix}" for n in range(x.shape[1]) for suffix in suffixes]
        keys = {"unique_id": series, "cutoff": cutoffs, "ds": cutoffs + self.delay + 1, "y": y}
        return pl.DataFrame(keys | dict(zip(names, x.reshape(len(y), -1).T.copy(), strict=True)))

    def make_panel(self):
        return qs.Panel(
            self.loss,
            generator=self.generator,
            rule=self.rule,
            by=self.by,
            threads=self.thread_count,
        )

    def extract_predictions(self, result):
        columns = "^combined_.*$" if len(self.shape) == 4 else "combined"
        return result.select(columns).to_numpy().squeeze()

    def __call__(self):
        table = self.make_table()
        entry_count = len(table) * int(np.prod(self.shape[2:]))
        return Job(lambda: self.make_panel().backtest(table), entry_count, self.extract_predictions)


def prepare_input_read(arrays, entry_count, is_threaded=False):
    """Return a lower bound for any implementation. NumPy's `max` runs at memory bandwidth."""
    if not is_threaded:
        return Job(lambda: [array.max() for array in arrays], entry_count)
    chunks = [chunk for array in arrays for chunk in np.array_split(array.ravel(), os.cpu_count())]
    pool = ThreadPoolExecutor(os.cpu_count())
    return Job(lambda: list(pool.map(np.max, chunks)), entry_count)


def truncate_rounds(arrays, round_count):
    return tuple(array[:round_count] for array in arrays)


EWA_RATE = 0.01
# The quantile levels of the hubverse forecast hubs.
HUB_LEVELS = [0.01, 0.025, *(np.arange(1, 20) / 20).tolist(), 0.975, 0.99]
POWER_2 = qs.generators.Power(2)
FEW_EXPERTS = BatchWorkload((100_000, 9, 4), "log", qs.rules.AA(eta=0.5), POWER_2)
MANY_EXPERTS = FEW_EXPERTS.replace_fields(shape=(4_000, 1_000, 4))
VERY_MANY_EXPERTS = FEW_EXPERTS.replace_fields(shape=(100, 100_000, 4))
BAYES = VERY_MANY_EXPERTS.replace_fields(rule=qs.rules.AA(eta=1), generator=qs.generators.Sum())
BOA_FEW_EXPERTS = BatchWorkload((100_000, 9), "square", qs.rules.BOA())
BOA_MANY_EXPERTS = BOA_FEW_EXPERTS.replace_fields(shape=(2_000, 1_000))
STREAMED_EWA = StreamWorkload((2_000, 10), "square", qs.rules.EWA(eta=EWA_RATE, gradient=False))
