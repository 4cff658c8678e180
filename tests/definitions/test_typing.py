"""A user's script passes `mypy --strict`, which also reports each unused `type: ignore`."""

import pytest

SCRIPT = """
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import quasisum as qs

type Array = NDArray[np.float64]


def check_results(forecasts: Array, outcomes: Array) -> None:
    aggregator = qs.Aggregator(qs.losses.Square((0, 1)), rule=qs.rules.BOA(forget=0.1))
    run = aggregator.run(forecasts, outcomes)
    assert_type(run.losses, Array)
    assert_type(run.summary().regret, float)
    assert_type(aggregator.loss(forecasts, outcomes), Array)
    assert_type(aggregator.loss(1, 2), np.float64)
    assert_type(aggregator.generator(forecasts), Array)
    assert_type(aggregator.generator.aggregate([3.0, 4.0]), np.float64)
    assert_type(qs.scoring.brier(forecasts, outcomes), Array)
    assert_type(qs.substitute(forecasts, loss="log"), tuple[Array, Array])
    assert_type(qs.Panel.load("state.npz"), qs.Panel)
    run.predictons  # type: ignore[attr-defined]
    aggregator.weigths  # type: ignore[attr-defined]


def get_predictions(forecasts: Array, outcomes: Array) -> Array:
    return qs.Aggregator("square").run(forecasts, outcomes).predictions


qs.Aggregater("log")  # type: ignore[attr-defined]
qs.rules.Boa()  # type: ignore[attr-defined]
"""


def test_user_script_passes_strict_mypy(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(tmp_path)
    # The script uses none of these libraries, and analyzing them would dominate the run time.
    libraries = "dask duckdb matplotlib narwhals pandas polars pyarrow river scipy sklearn"
    modules = ",".join(f"{library}.*" for library in libraries.split())
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{modules}]\nfollow_imports = skip\n")
    report, errors, status = api.run(["--strict", "-c", SCRIPT])
    assert status == 0, report + errors
