"""Cross-validation output of statsforecast on simulated months.

Run this file to rewrite the saved copy in this directory: statsforecast needs pandas < 3, so it
cannot be installed everywhere that the tests run.
"""

from pathlib import Path

import numpy as np
import pandas as pd

SAVED_OUTPUT_PATH = Path(__file__).with_suffix(".parquet")


def run_cross_validation():
    from statsforecast import StatsForecast
    from statsforecast.models import HistoricAverage, Naive, SeasonalNaive

    rng = np.random.default_rng(0)
    months = pd.date_range("2015-01-31", periods=72, freq="ME")
    series = {
        "seasonal": 50 + 10 * np.sin(np.arange(72) * np.pi / 6) + rng.normal(size=72),
        "walk": 50 + 3 * rng.normal(size=72).cumsum(),
    }
    history = pd.concat(
        pd.DataFrame({"unique_id": name, "ds": months, "y": y}) for name, y in series.items()
    ).astype({"unique_id": "category"})
    models = StatsForecast([Naive(), SeasonalNaive(12), HistoricAverage()], freq="ME")
    return models.cross_validation(df=history, h=3, n_windows=24, level=[80])


if __name__ == "__main__":
    run_cross_validation().to_parquet(SAVED_OUTPUT_PATH)
