"""Seeded model output and target data in the hubverse format."""

import itertools

import numpy as np
import pandas as pd

from quasisum import hub

WEEK = pd.Timedelta(weeks=1)
ROUND_DATES = pd.date_range("2024-01-06", periods=6, freq="7D")
MODELS = ("team-a_1", "team-b", "team-c")
LEVELS = (0.25, 0.5, 0.75)
CATEGORIES = ("decrease", "large_decrease", "stable")
DEFAULT_LABELS = {"quantile": LEVELS, "pmf": CATEGORIES, "mean": (None,), "median": (None,)}


def make_model_output(
    output_type="quantile",
    labels=None,
    *,
    target="cases",
    models=MODELS,
    horizons=(0, 1),
    locations=("01", "06"),
    seed=0,
):
    """Return every model's forecast of every task, ordered by round."""
    rng, labels = np.random.default_rng(seed), labels or DEFAULT_LABELS[output_type]
    rows = []
    for date, horizon, location, model in itertools.product(
        ROUND_DATES, horizons, locations, models
    ):
        if output_type == "pmf":
            values = rng.dirichlet(np.ones(len(labels)))
        else:
            values = np.sort(rng.normal(10 + models.index(model), size=len(labels)))
        task = (model, date, target, horizon, date + horizon * WEEK, location, output_type)
        rows += [(*task, label, value) for label, value in zip(labels, values, strict=True)]
    names = "model_id reference_date target horizon target_end_date location output_type"
    return pd.DataFrame(rows, columns=[*names.split(), "output_type_id", "value"])


def make_target_data(model_output, seed=1):
    """Return a time series for the tasks of model output with one target."""
    keys = ["target", "target_end_date", "location"]
    frame, rng = model_output[keys].drop_duplicates(ignore_index=True), np.random.default_rng(seed)
    if model_output["output_type"].iloc[0] == "pmf":
        categories = np.array(model_output["output_type_id"].unique().tolist())
        return frame.assign(observation=rng.choice(categories, len(frame)))
    return frame.assign(observation=rng.normal(10, size=len(frame)))


def make_oracle_output(target_data, output_type):
    if output_type != "pmf":
        frame = target_data.rename(columns={"observation": "oracle_value"})
        return frame.assign(output_type=output_type, output_type_id=None)
    categories = pd.DataFrame({"output_type_id": target_data["observation"].unique()})
    frame = target_data.merge(categories, how="cross").assign(output_type="pmf")
    return frame.assign(oracle_value=1.0 * (frame.pop("observation") == frame["output_type_id"]))


def run_backtest(model_output, target_data, **options):
    return hub.backtest(hub.panel(model_output, **options), model_output, target_data)


def run_first_round(model_output, **options):
    """Return the submissions of the first round, and their ensemble."""
    submissions = model_output[model_output["reference_date"] == ROUND_DATES[0]]
    return submissions, hub.issue(hub.panel(submissions, **options), submissions)


def select_rows(frame, **values):
    mask = np.all([frame[name] == value for name, value in values.items()], axis=0)
    return frame[mask].reset_index(drop=True)


def compute_unweighted_mean(model_output):
    """Return the mean over the models, in the row order of an ensemble."""
    keys = [name for name in model_output if name not in ("model_id", "value")]
    return model_output.groupby(keys, dropna=False)["value"].mean().to_numpy()
