"""Combine nine weather classifiers under five aggregations, and draw how the losses differ.

This repeats the experiment of Cabrera Pacheco, Derr and Williamson, "An Axiomatic Approach to
Loss Aggregation and an Adapted Aggregating Algorithm" (section 7.3, Table 1), on a file of daily
observations from the Deutscher Wetterdienst (DWD). It needs quasisum[plot,sklearn].
"""

import argparse
import csv
import zipfile
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import quasisum as qs

# The DWD's column names, and those of its English export: date, rain, sun, then the features.
COLUMN_NAMES = {
    "MESS_DATUM": "Measurement Date",
    "RSK": "Daily rainfall (mm)",
    "SDK": "Sunshine duration daily total (hours)",
    "PM": "Daily mean air pressure (hPa)",
    "TMK": "Daily average temperature (C)",
    "UPM": "Daily mean relative humidity (%)",
    "TXK": "Daily maximum air temperature at 2m height (C)",
    "TNK": "Daily minimum air temperature at 2m height (C)",
}
MISSING_VALUE = -999
START_DATE, END_DATE = date(2000, 1, 1), date(2022, 12, 31)  # the paper's period for the Zugspitze
CLASSES = ("cloudy", "rainy", "sunny", "unsettled")
SMALL_LOSS, LARGE_LOSS = 0.1, 2.5


class Days(NamedTuple):
    features: np.ndarray
    weather: np.ndarray  # indices into CLASSES
    incomplete_count: int  # days dropped for a missing value


def build_settings() -> dict[str, tuple[qs.generators.Generator, float]]:
    """Return the paper's five generators, each with its learning rate."""
    return {
        "square root": (qs.generators.Power(0.5), 2),
        "sum": (qs.generators.Sum(), 1),
        "square": (qs.generators.Power(2), 0.5),
        "tenth power": (qs.generators.Power(10), 0.001),
        "focal": (qs.generators.Focal(2), 1),
    }


def read_lines(path: Path) -> list[str]:
    if path.suffix.lower() != ".zip":
        return path.read_text("utf-8-sig").splitlines()
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if Path(name).name.startswith("produkt_klima_tag"):
                return archive.read(name).decode("latin-1").splitlines()
    raise ValueError("the archive contains no produkt_klima_tag file")


def read_days(path: Path, start: date = START_DATE, end: date = END_DATE) -> Days:
    """Read the days from `start` to `end` that have no missing value, oldest first."""
    lines = read_lines(path)
    is_dwd_format = bool(lines) and "MESS_DATUM" in lines[0]
    date_column, *columns = expected_columns = list(
        COLUMN_NAMES if is_dwd_format else COLUMN_NAMES.values()
    )
    table = csv.DictReader(
        lines, delimiter=";" if is_dwd_format else ",", skipinitialspace=True, restval=""
    )
    if missing_columns := [
        name for name in expected_columns if name not in (table.fieldnames or ())
    ]:
        raise ValueError(f"not a DWD daily climate file: there is no column {missing_columns[0]!r}")

    rows = []
    for row in table:
        day = date.fromisoformat(row[date_column])
        if start <= day <= end:
            rows.append(
                [float(row[name] or MISSING_VALUE) for name in columns] + [*day.timetuple()[:3]]
            )
    values = np.array(sorted(rows, key=lambda row: row[-3:])).reshape(-1, len(columns) + 3)
    complete = values[(values != MISSING_VALUE).all(axis=1)]
    if not len(complete):
        raise ValueError(f"no day from {start} to {end} has all of {', '.join(columns)}")
    is_rainy, is_sunny = complete[:, 0] > 2, complete[:, 1] > 4
    return Days(complete[:, 2:], is_rainy + 2 * is_sunny, len(values) - len(complete))


def build_classifiers(seed: int) -> dict[str, Any]:
    return {
        "LR": LogisticRegression(max_iter=1000),
        "NB": GaussianNB(),
        "SVC": CalibratedClassifierCV(SVC(), ensemble=False),
        "SGD": SGDClassifier(loss="log_loss", random_state=seed),
        "DT": DecisionTreeClassifier(random_state=seed),
        "KNN": KNeighborsClassifier(),
        "RF": RandomForestClassifier(random_state=seed),
        "BAG": BaggingClassifier(random_state=seed),
        "GB": GradientBoostingClassifier(random_state=seed),
    }


def compute_forecasts(days: Days, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Train on the first 80% of the days. Return the forecasts and outcomes of the others."""
    train_count = len(days.weather) * 4 // 5
    experts = build_classifiers(seed)
    forecasts = np.zeros((len(days.weather) - train_count, len(experts), len(CLASSES)))
    for index, classifier in enumerate(experts.values()):
        model = make_pipeline(StandardScaler(), classifier)
        model.fit(days.features[:train_count], days.weather[:train_count])
        forecasts[:, index, model.classes_] = model.predict_proba(days.features[train_count:])
    return forecasts, days.weather[train_count:]


def compute_losses(forecasts: np.ndarray, weather: np.ndarray) -> dict[str, np.ndarray]:
    """Return the daily log losses of each setting."""
    return {
        name: qs.Aggregator("log", generator=generator, rule=qs.rules.AA(eta=eta))
        .run(forecasts, weather)
        .losses
        for name, (generator, eta) in build_settings().items()
    }


def format_table(losses: dict[str, np.ndarray]) -> str:
    header = ("mean", f"< {SMALL_LOSS}", f"> {LARGE_LOSS}", "99th pct", "worst")
    lines = [f"{'log loss':<12}" + "".join(f"{title:>10}" for title in header)]
    for name, x in losses.items():
        lines.append(
            f"{name:<12}{x.mean():10.3f}{np.mean(x < SMALL_LOSS):10.1%}"
            f"{np.mean(x > LARGE_LOSS):10.1%}{np.quantile(x, 0.99):10.2f}{x.max():10.2f}"
        )
    return "\n".join(lines)


def draw_figure(losses: dict[str, np.ndarray], title: str) -> Figure:
    figure = Figure(figsize=(9, 9), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rows = figure.subplots(len(losses), 2, sharex="col", sharey="col", width_ratios=(2, 3))
    for (left, right), (name, (generator, eta)) in zip(rows, build_settings().items(), strict=True):
        qs.plot.profiles(generator, (0.001, 0.5, 1, 2, 10, 100), limit=3.4, ax=left)
        qs.plot.loss_histogram(losses[name], limit=3.4, ax=right)
        legend = left.get_legend()
        legend.remove()
        left.set(title=name, xlabel="", ylabel="weight factor")
        right.set(title=f"{name}, η = {eta:g}", xlabel="", ylabel="days")
    for ax in rows[-1]:
        ax.set_xlabel("log loss")
    labels = [text.get_text() for text in legend.get_texts()]
    figure.legend(left.lines, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="a DWD daily climate file (text or zip), or its English CSV export"
    )
    parser.add_argument(
        "--out", type=Path, default="weather.png", help="the figure (default: %(default)s)"
    )
    parser.add_argument(
        "--start",
        type=date.fromisoformat,
        default=START_DATE,
        help="first day (default: %(default)s)",
    )
    parser.add_argument(
        "--end", type=date.fromisoformat, default=END_DATE, help="last day (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="seeds the classifiers (default: %(default)s)"
    )
    options = parser.parse_args(arguments)

    try:
        days = read_days(options.file, options.start, options.end)
        counts = np.bincount(days.weather, minlength=len(CLASSES))
        classes = ", ".join(
            f"{name} {index:,}" for name, index in zip(CLASSES, counts, strict=True)
        )
        print(
            f"{len(days.weather):,} days ({days.incomplete_count:,} incomplete dropped): {classes}"
        )
        forecasts, weather = compute_forecasts(days, options.seed)
        print(f"trained on {len(days.weather) - len(weather):,}, tested on {len(weather):,}\n")
        losses = compute_losses(forecasts, weather)
        print(format_table(losses))
        title = f"Weighting profiles, and losses on {options.file.name}"
        draw_figure(losses, title).savefig(options.out)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"\nwrote {options.out}")


if __name__ == "__main__":
    main()
