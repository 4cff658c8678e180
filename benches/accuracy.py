"""Score the default settings on real data, and print the ratios to recorded baselines as Markdown.

    python -m benches.accuracy DATA_DIRECTORY

The data is not distributed with the project; docs/choosing.md lists the sources. The directory has:

- `baselines.json`: {job: {data set: {baseline: score}}}, for the jobs in `SCORERS`.
- `<set>.parquet` for "absolute" and "square": unique_id, ds, cutoff, y, and one column per model.
- `scales.parquet`: data_set, unique_id, mase_scale, rmsse_scale. The default scale is 1.
- `<set>.parquet` and `<set>_target.parquet` for "hubs": hubverse model output and target data.
- `<set>.npz` for "classes": forecasts (rounds × experts × classes) and outcomes.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import quasisum as qs
from quasisum import hub

HUB_MODEL_PREFIXES = ("FluSight-", "CovidHub-", "RSVHub-", "respicast-", "EuroCOVIDhub-")
TASK_COLUMNS = ["reference_date", "location", "horizon"]


def score_point_table(loss, directory, name):
    """Return the MASE over all rows, or the mean of the series' RMSSE."""
    result = (
        qs.Panel(loss).backtest(pd.read_parquet(directory / f"{name}.parquet")).dropna(subset="y")
    )
    scales = pd.read_parquet(directory / "scales.parquet").query("data_set == @name")
    scales = scales.set_index(scales["unique_id"].astype(str))
    series = result["unique_id"].astype(str)
    scale = series.map(scales["mase_scale" if loss == "absolute" else "rmsse_scale"]).fillna(1)
    errors = (result["combined"] - result["y"]) / scale
    if loss == "absolute":
        return errors.abs().mean(skipna=False)
    return np.sqrt(errors.pow(2).groupby(series).mean(skipna=False)).mean(skipna=False)


def score_hub(directory, name):
    """Return the mean WIS on the tasks that the hub's ensemble forecast, except the US total."""
    output, target = (
        pd.read_parquet(directory / f"{name}{end}.parquet") for end in ("", "_target")
    )
    model_ids = output["model_id"].astype(str)
    is_hub_model = model_ids.str.startswith(HUB_MODEL_PREFIXES)
    is_scored = is_hub_model & model_ids.str.endswith("nsemble") & (output["location"] != "US")
    submissions = output[~is_hub_model]
    result = hub.backtest(hub.panel(submissions), submissions, target)
    result = result.merge(output.loc[is_scored, TASK_COLUMNS].drop_duplicates())
    result = result.merge(target, on=["location", "target_end_date"])
    errors = result["value"] - result["observation"]
    return 2 * (((errors > 0) - result["output_type_id"].astype(float)) * errors).mean()


def score_classifiers(directory, name):
    """Return the mean log loss."""
    with np.load(directory / f"{name}.npz") as arrays:
        return qs.Aggregator("log").run(arrays["forecasts"], arrays["outcomes"]).losses.mean()


SCORERS = {
    "absolute": partial(score_point_table, "absolute"),
    "square": partial(score_point_table, "square"),
    "hubs": score_hub,
    "classes": score_classifiers,
}


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benches.accuracy", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("data_directory", type=Path)
    directory = parser.parse_args().data_directory
    recorded = json.loads((directory / "baselines.json").read_text(encoding="utf-8"))
    for job, score_data_set in SCORERS.items():
        baselines, rows = [*next(iter(recorded[job].values()))], []
        print_row([job, *baselines])
        print_row(["---"] * (1 + len(baselines)))
        for name, baseline_scores in recorded[job].items():
            score = score_data_set(directory, name)
            ratios = [score / baseline_scores[baseline] for baseline in baselines]
            print_row([name, *(f"{ratio:.3f}" for ratio in ratios)])
            # A set with a diverged model would dominate the mean.
            if not name.endswith("_faulty"):
                rows.append(ratios)
        means = map(statistics.geometric_mean, zip(*rows, strict=True))
        print_row(["geometric mean", *(f"{mean:.3f}" for mean in means)])
        print()


if __name__ == "__main__":
    main()
