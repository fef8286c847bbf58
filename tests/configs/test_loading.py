import re

import pandas as pd
import pytest
from typer.testing import CliRunner

from smokecal.configs.errors import InputError
from smokecal.configs.loading import load_settings
from smokecal.configs.presets import PRESETS, write_preset
from smokecal.configs.timestamps import parse_time_argument
from smokecal.flows.cli import app

MINIMAL_CONFIG = """
[region]
bbox = [-124.8, 45.5, -116.9, 49.0]
timezone = "America/Los_Angeles"

[forecast]
format = "bluesky"
path = "forecasts/{init:%Y%m%d%H}/smoke_dispersion.nc"

[[monitors]]
format = "airfire"
meta = "meta.csv"
data = "data.csv"
"""


def test_defaults_and_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "case").mkdir()
    (tmp_path / "case/config.toml").write_text("\ufeff" + MINIMAL_CONFIG, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    settings = load_settings("case/config.toml")
    assert settings.resolve(settings.monitors[0].data) == tmp_path / "case/data.csv"
    assert (settings.forecasts[0].delay, settings.region.buffer_km) == (pd.Timedelta(hours=6), 150)


def test_forecast_models_get_unique_names(tmp_path):
    def load_model_names(*tables):
        forecasts = "".join(f'[[forecast]]\npath = "a.nc"\n{table}\n' for table in tables)
        (tmp_path / "config.toml").write_text(re.sub(r"\[forecast][^[]*", forecasts, MINIMAL_CONFIG))
        return [model.name for model in load_settings(tmp_path / "config.toml").forecasts]

    assert load_model_names() == []
    assert load_model_names('format = "cf"', 'name = "cf"', 'format = "cf"', "") == ["cf-2", "cf", "cf-3", "forecast"]
    with pytest.raises(InputError, match='two models are named "a"'):
        load_model_names('name = "a"', 'name = "A"')
    with pytest.raises(InputError, match=r"kind \(entry 2\).*'total'"):
        load_model_names("", 'kind = "all"')


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("timezone", "timzone", r'\[region\] timzone. Did you mean "timezone"'),
        ("[forecast]", "[forcast]", 'Did you mean "forecast"'),
        ("meta =", "Meta =", r'\[\[monitors\]\] Meta. Did you mean "meta"'),
        ("[forecast]", 'window = "3d"\n[forecast]', r"Did you mean \[model\] window"),
        ("[forecast]", "[model.thesis]\nchain = 2\n[forecast]", 'Did you mean "chains"'),
        ("[region]", 'folder = "/"\n[region]', 'unknown key "folder"'),
        ('"bluesky"', "bluesky", "not valid TOML.*line 7"),
        ("format = ", "format\u00a0= ", r"line 7.*no-break space \(U\+00A0\)"),
        ('"bluesky"', "\u201cbluesky\u201d", "line 7.*left double quotation mark"),
        ('"bluesky"', '"blusky"', r"\[forecast\] format.*'bluesky'"),
        ("-124.8, 45.5", "45.5, -124.8", "bbox.*west, south, east, north"),
        ("-124.8, 45.5", "nan, 45.5", "bbox"),
        (", 49.0", "", "four numbers"),
        ("Los_Angeles", "Los Angeles", 'such as "America/Los_Angeles"'),
        ("America/Los_Angeles", "America", "not a time zone"),
        ("[[monitors]]", "delay = 6\n[[monitors]]", r"\[forecast\] delay.*not a duration"),
        ("{init:%Y%m%d%H}", "{date}", "broken template"),
        ("{init:%Y%m%d%H}", "{init:%Y", "broken template"),
        ("forecasts/", "s3://bucket/", "http"),
        ("forecasts/", r"C:\temp/", "Windows paths"),
        ('meta = "meta.csv"', "", r"entry 1.*needs data and meta"),
        ('"meta.csv"', '"meta.csv"\nsites = "a.csv"', "does not use sites"),
        ("[region]", '[[exclude]]\nsite = "a"\nstart = 2015-08-02\nend = 2015-08-01\n[region]', "after start"),
    ],
)
def test_validation_error_names_the_key(tmp_path, old, new, message):
    (tmp_path / "config.toml").write_text(MINIMAL_CONFIG.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=rf"config\.toml: .*{message}"):
        load_settings(tmp_path / "config.toml")


@pytest.mark.parametrize(
    "text", ["2015-08-23", "2015-08-23T00", "2015082300", "2015-08-23 00:00 UTC", "2015-08-22T17-07:00"]
)
def test_parse_time_argument_accepts_common_formats(text):
    assert parse_time_argument(text) == pd.Timestamp("2015-08-23")


@pytest.mark.parametrize("text", ["", "now", "08/09/2015", "2015", "0001-01-01"])
def test_parse_time_argument_rejects_incomplete_timestamps(text):
    with pytest.raises(InputError, match="not a time"):
        parse_time_argument(text)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_valid_with_commented_keys_enabled(tmp_path, preset):
    path = write_preset(preset, tmp_path)
    text = path.read_text()
    assert load_settings(path).forecasts
    assert ("https://" in text) == ("NEVER BEEN TRIED LIVE" in text)
    path.write_text(re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", text))
    assert load_settings(path).monitors


def test_init_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, ["init"]).exit_code == 0
    written = (tmp_path / "config.toml").read_text()
    assert "exists already" in str(CliRunner().invoke(app, ["init", "pnw-live"]).exception)
    assert "washington-2015" in str(CliRunner().invoke(app, ["init", "nowhere"]).exception)
    assert (tmp_path / "config.toml").read_text() == written
