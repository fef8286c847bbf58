"""Skill on real monitors, with real forecasts or none, against the scores that this release measures.

These are regression tests, not estimates of skill: the shipped post-processor was trained on some of the readings.
"""

import numpy as np
import pandas as pd
import pytest

from benchmarks.skill.linear_baselines import predict_daily_baselines
from smokecal.flows.evaluation import evaluate_forecasts

pytestmark = pytest.mark.slow

TOLERANCE = 1.02  # for Monte Carlo and rounding differences between machines


def compute_mse(forecast, observed):
    return np.mean((forecast.to_numpy() - observed.to_numpy()) ** 2)


def compute_coverage(rows):
    return rows.observed.between(rows.q025, rows.q975).mean()


def test_geos_cf_in_los_angeles(shared_directory):
    directory = shared_directory / "data/los_angeles"
    options = {"every": "9h", "horizon": 24, "refit_every": "4d", "models": "operational"}
    rows = evaluate_forecasts(directory / "config.toml", "2023-08-24", "2023-08-27", **options).predictions
    readings = pd.read_csv(directory / "monitors.csv", dtype={"site": str}, parse_dates=["time"])
    log_readings = np.log1p(readings.pivot(index="time", columns="site", values="pm25").clip(lower=0))
    weekly_means = log_readings.tz_localize(None).asfreq("h").shift(freq="h").rolling("7D").mean().stack()
    climatology = weekly_means.reindex(pd.MultiIndex.from_frame(rows[["issue_time", "site"]]))

    assert len(rows) > 1250
    assert compute_mse(rows.log_mean, rows.observed) < 0.1633 * TOLERANCE
    assert compute_mse(rows.log_mean, rows.observed) < compute_mse(climatology, rows.observed)
    assert compute_coverage(rows) > 0.92


def test_daily_hrrr_in_montana(shared_directory):
    path = shared_directory / "data/pairs/montana_hrrr.csv"
    options = {"refit_every": "60d", "models": "operational,raw,persistence"}
    rows = evaluate_forecasts(path, "2024-07-15", "2024-08-10", **options).predictions
    baselines = predict_daily_baselines(
        pd.read_csv(path, parse_dates=["time"]).query("time <= '2024-08-10'"), "2024-07-15"
    )
    paired = dict(list(baselines.merge(rows, left_on=["time", "site"], right_on=["time_end", "site"]).groupby("model")))

    operational = rows[rows.model == "operational"]
    assert len(operational) == 612
    assert compute_mse(operational.log_mean, operational.observed) < 0.1180 * TOLERANCE
    assert compute_coverage(operational) > 0.92
    operational = paired["operational"]
    assert len(operational) == len(baselines)
    assert compute_mse(operational.log_mean, operational.y) < compute_mse(operational.linear, operational.y)
    for model in ("raw", "persistence"):
        np.testing.assert_allclose(paired[model].log_mean, paired[model][model], atol=1e-5)


def test_monitors_alone_in_the_onset_of_washington_2015(shared_directory, tmp_path):
    files = "\n".join(
        f"{part} = '{shared_directory / f'data/wa2015/monitors_{part}.csv'}'" for part in ("meta", "data")
    )
    region = "bbox = [-124.8, 45.5, -116.9, 49.0]\ntimezone = 'America/Los_Angeles'"
    (tmp_path / "config.toml").write_text(f"[region]\n{region}\n[[monitors]]\nformat = 'airfire'\n{files}")
    options = {"every": "29h", "refit_every": "12d", "models": "operational"}
    rows = evaluate_forecasts(tmp_path / "config.toml", "2015-08-21", "2015-08-27", **options).predictions
    readings = pd.read_csv(
        shared_directory / "data/wa2015/monitors_data.csv", index_col=0, parse_dates=True
    ).tz_localize(None)
    latest = np.log1p(readings.clip(lower=0)).shift(freq="h").ffill().stack()
    persistence = latest.reindex(pd.MultiIndex.from_frame(rows[["issue_time", "site"]]))

    assert len(rows) > 12_000
    assert compute_mse(rows.log_mean, rows.observed) < 0.8190 * TOLERANCE
    assert compute_mse(rows.log_mean, rows.observed) < 0.85 * compute_mse(persistence.fillna(2), rows.observed)
    assert compute_coverage(rows) > 0.85
