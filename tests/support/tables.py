"""Seeded forecast tables, and reference implementations to compare Panel with."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import quasisum as qs

MODELS = ["a", "b", "c"]
KEY = ["unique_id", "cutoff", "ds"]
KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


def make_forecast_table(series=3, cutoffs=12, horizons=(1, 2, 3), calendar=None, seed=0):
    """A shuffled table in which each series and horizon has its own best model."""
    rng = np.random.default_rng(seed)
    length = cutoffs + max(horizons)
    calendar = np.arange(length) if calendar is None else calendar
    s, c, h = (a.ravel() for a in np.meshgrid(range(series), range(cutoffs), horizons))
    y = rng.normal(size=(series, length)).cumsum(axis=1)[s, c + h]
    frame = pd.DataFrame(
        {"unique_id": [f"s{i}" for i in s], "ds": calendar[c + h], "cutoff": calendar[c], "y": y}
    )
    for n, model in enumerate(MODELS):
        frame[model] = y + rng.normal(size=len(y)) * (0.2 + (n + s + h) % 3)
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def compute_expected(frame, by=("unique_id", "horizon"), lag=0, eta=0.3):
    """Exponential weights on square loss, recomputed for each row from its known outcomes."""
    frame = frame.assign(horizon=frame["ds"] - frame["cutoff"])
    x, keys = frame[MODELS].to_numpy(), frame[list(by)].to_numpy()
    losses = (x - frame[["y"]].to_numpy()) ** 2
    combined = []
    for row, cutoff in enumerate(frame["cutoff"]):
        known = (keys == keys[row]).all(axis=1) & (frame["ds"] + lag <= cutoff)
        total = np.nansum(losses[known], axis=0)
        combined.append(np.average(x[row], weights=np.exp(eta * (total.min() - total))))
    return np.array(combined)


def run_daily_jobs(panel, frame, reload=lambda panel: panel):
    """Run a job at each cutoff; return the last panel and the issued rows in the frame's order."""
    outcomes = frame[["unique_id", "ds", "y"]].drop_duplicates()
    issued = []
    for cutoff, today in frame.groupby("cutoff"):
        panel.observe(outcomes[outcomes["ds"] <= cutoff])
        issued.append(panel.issue(today.drop(columns="y")))
        panel = reload(panel)
    panel.observe(outcomes)
    return panel, pd.concat(issued).loc[frame.index]


def snapshot_state(panel):
    header, arrays = panel.__getstate__()[:2]
    return header, {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def make_counting_panel(**options):
    """A panel whose predictions show the number of learned outcomes; see `decode_counts`."""
    return qs.Panel("square", rule=qs.rules.EWA(eta=0.1, gradient=False), **options)


def make_counting_table(**keys):
    """Model a is exact and model b has loss 1."""
    return pd.DataFrame(keys).assign(y=0.0, a=0.0, b=1.0)


def decode_counts(result):
    """Invert the prediction 1 / (1 + exp(0.1 n)) after n learned outcomes."""
    return np.rint(10 * np.log(1 / np.asarray(result["combined"]) - 1)).astype(int).tolist()
