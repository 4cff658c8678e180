import importlib.util
import zipfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

SCRIPT = Path(__file__).parents[2] / "examples" / "weather_study.py"
HEADER = "STATIONS_ID;MESS_DATUM; RSK; SDK;SHK_TAG;  PM; TMK; UPM; TXK; TNK;eor"


@pytest.fixture(scope="module")
def study():
    spec = importlib.util.spec_from_file_location("weather_study", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def make_station_text(rain_and_sun):
    rng = np.random.default_rng(0)
    lines = [HEADER]
    for day_index, (rain, sun) in enumerate(rain_and_sun):
        day = date(2000, 1, 1) + timedelta(day_index)
        features = ";".join(f"{value:8.2f}" for value in rng.normal([rain, sun, 80, 9, 1], 3))
        lines.append(f"   433;{day:%Y%m%d};{rain:6};{sun:6};-999;{features};eor")
    return "\r\n".join(lines) + "\r\n"


def test_read_days_returns_same_days_for_text_and_zip(study, tmp_path):
    text = make_station_text([(2, 4), (2.1, 4), (-999, 1), (2, 4.1), (9, 9)]).encode()
    (tmp_path / "days.txt").write_bytes(text)
    with zipfile.ZipFile(tmp_path / "days.zip", "w") as archive:
        archive.writestr("Metadaten_Geographie_00433.txt", "Stationshöhe".encode("latin-1"))
        archive.writestr("produkt_klima_tag_20000101_20000105_00433.txt", text)
    from_text, from_zip = (study.read_days(tmp_path / name) for name in ("days.txt", "days.zip"))
    assert [study.CLASSES[k] for k in from_text.weather] == [
        "cloudy",
        "rainy",
        "sunny",
        "unsettled",
    ]
    assert from_text.incomplete_count == 1
    assert_array_equal(from_text.features, from_zip.features)


def test_main_prints_seeded_table_and_writes_figure(study, tmp_path, capsys):
    file, figure = tmp_path / "days.txt", tmp_path / "figure.png"
    file.write_text(make_station_text([(0, 0), (5, 0), (0, 8)] * 20))
    study.main([str(file), "--out", str(figure)])
    printed = capsys.readouterr().out
    assert "trained on 48, tested on 12" in printed
    assert (
        study.format_table(
            study.compute_losses(*study.compute_forecasts(study.read_days(file), seed=0))
        )
        in printed
    )
    assert figure.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n1,2\n", "there is no column"), (HEADER, "no day from 2000-01-01")]
)
def test_main_exits_with_message_on_invalid_file(study, tmp_path, capsys, text, message):
    (tmp_path / "days.txt").write_text(text)
    with pytest.raises(SystemExit, match="1"):
        study.main([str(tmp_path / "days.txt")])
    assert message in capsys.readouterr().err


def test_read_days_and_split_match_paper(study, shared, monkeypatch):
    days = study.read_days(shared("data/weather/zugspitze.csv"))
    assert np.bincount(days.weather).tolist() == [1082, 2657, 3747, 900]
    assert days.incomplete_count == 15
    monkeypatch.setattr(study, "build_classifiers", lambda seed: {"NB": study.GaussianNB()})
    _, weather = study.compute_forecasts(days, seed=0)
    assert_array_equal(weather, np.load(shared("data/weather/zugspitze_experts.npz"))["outcomes"])


def test_compute_losses_matches_independent_calculation(study, shared):
    experts = np.load(shared("data/weather/zugspitze_experts.npz"))
    losses = study.compute_losses(experts["forecasts"], experts["outcomes"])
    means = [values.mean() for values in losses.values()]
    assert_allclose(means, [0.914, 0.854, 0.862, 0.933, 0.863], atol=5e-4)
