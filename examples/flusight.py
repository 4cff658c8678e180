"""Combine the FluSight hub's quantile forecasts of US influenza admissions, one week ahead.

    python examples/flusight.py DIRECTORY

DIRECTORY holds model output as `quantile_US_h1.csv.gz` and the hub's
`target-hospital-admissions.csv`. The data are from the US CDC's FluSight hub and its teams
(https://github.com/cdcepi/FluSight-forecast-hub). The hub's own ensembles are baselines here,
not experts.
"""

import argparse
from pathlib import Path

import polars as pl

import quasisum as qs
from quasisum import hub

TASK_COLUMNS = ["location", "target_end_date"]


def compute_mean_pinball(forecasts: pl.DataFrame, target_data: pl.DataFrame) -> float:
    scored = forecasts.join(target_data, on=TASK_COLUMNS)
    error, level = pl.col("observation") - pl.col("value"), pl.col("output_type_id")
    return scored.select(pl.max_horizontal(level * error, (level - 1) * error).mean()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    options = {
        "schema_overrides": {"location": pl.String, "value": pl.Float64},
        "null_values": "NA",
    }
    output = pl.read_csv(directory / "quantile_US_h1.csv.gz", **options)
    target_data = pl.read_csv(directory / "target-hospital-admissions.csv", **options)
    target_data = target_data.select(
        "location", target_end_date="date", observation="value"
    ).drop_nulls()

    submissions = output.filter(~pl.col("model_id").str.starts_with("FluSight-"))
    hub_ensemble = output.filter(model_id="FluSight-ensemble")
    by_level = submissions.group_by(*TASK_COLUMNS, "output_type_id")
    ensembles = {
        "FluSight-ensemble": hub_ensemble,
        "median of the models": by_level.agg(pl.col("value").median()),
        "mean of the models": by_level.agg(pl.col("value").mean()),
    }
    # Forecasts are due three days before their reference date, so the outcome of last week's
    # forecast is not yet known. `hub.panel` withholds it for one more round.
    ensembles["quasisum, defaults"] = hub.backtest(hub.panel(submissions), submissions, target_data)
    levels = submissions["output_type_id"].unique().sort().to_list()
    shared_loss = qs.losses.Pinball(levels, shared=True)
    ensembles["quasisum, levels share weights"] = hub.backtest(
        hub.panel(submissions, shared_loss), submissions, target_data
    )

    scored_outcomes = target_data.join(hub_ensemble, on=TASK_COLUMNS, how="semi")
    model_count = submissions["model_id"].n_unique()
    print(f"Mean pinball loss over {len(scored_outcomes)} weeks, {model_count} models")
    for name, forecasts in ensembles.items():
        print(f"{name:32}{compute_mean_pinball(forecasts, scored_outcomes):8.1f}")


if __name__ == "__main__":
    main()
