"""Skill with real forecasts in Montana and Los Angeles, with a useless model, and at a model's first plume."""

import numpy as np
import pandas as pd

from benchmarks.cases.washington import GRIDS, write_run
from benchmarks.reference_data import get_data_path
from benchmarks.skill.learned_baselines import read_run
from benchmarks.skill.linear_baselines import predict_daily_baselines, predict_hourly_baselines
from benchmarks.skill.runner import END, LEAD_BANDS, START, SkillRunner, Tables, compare_with_baselines, compute_mse

BASELINES = {"raw": "Raw", "persistence": "Persistence", "kriging": "Kriging"}
MODELS = ("--models", ",".join(["operational", *BASELINES]))


def score_montana(runner: SkillRunner) -> Tables:
    path = get_data_path("pairs/montana_hrrr.csv")
    start = "2024-06-15"
    pairs = pd.read_csv(path, parse_dates=["time"])
    regressions = predict_daily_baselines(pairs, start).rename(columns={"time": "time_end"})
    rows = runner.run_evaluation("montana", "--pairs", path, "--start", start, *MODELS)
    rows = rows.merge(regressions[["time_end", "site", "lagged"]])
    coverage = runner.read_scores("montana").loc["operational", "latest reading", "at the issue time"].coverage
    scores = compare_with_baselines(rows, BASELINES | {"lagged": "Lagged line"})
    return {"montana": [{"Site-days": f"{len(rows):,}", **scores, "95% intervals cover": f"{coverage:.1%}"}]}


def score_los_angeles(runner: SkillRunner) -> Tables:
    pairs = pd.read_csv(get_data_path("pairs/los_angeles_2023.csv"), parse_dates=["time"])
    start = "2023-07-01"
    table = []
    # Fitted once to the whole table, so that every row below scores the same hours.
    regressions = predict_hourly_baselines(pairs, start).drop(columns="persistence")
    regressions = regressions.rename(columns={"time": "time_end"})
    period = ("--start", start, "--horizon", 48, "--every", "13h")
    for title, regression, dropped in (
        ("NAQFC", "forecast_naqfc", ["forecast_geoscf", "forecast_cams"]),
        ("All three", "all", []),
    ):
        path = runner.output_directory / "los_angeles.csv"
        pairs.drop(columns=dropped).to_csv(path, index=False)
        rows = runner.run_evaluation("los-angeles", "--pairs", path, *period, *MODELS).merge(regressions)
        for band, leads in LEAD_BANDS.items():
            scores = compare_with_baselines(rows[rows["lead"].between(*leads)], BASELINES | {regression: "Line"})
            table.append({"Forecasts": title, "Hours ahead": band, **scores})
    return {"los-angeles": table}


def score_useless_model(runner: SkillRunner) -> Tables:
    """Add a second model that has the first one's runs from other days, rotated by 180 degrees."""
    case = runner.get_case("twin")
    directory = runner.output_directory / "useless-runs"
    grid = GRIDS["wa"]
    runs = sorted(case.glob("forecasts/*/*.nc"))
    for run, other in zip(runs, np.random.default_rng(0).permutation(len(runs)), strict=True):
        path = directory / f"{run.parent.name}.nc"
        if not path.exists():
            pm25, lat, lon = read_run(runs[other])
            row = abs(lat - grid.lat0).argmin()
            column = abs(lon - grid.lon0).argmin()
            rotated = pm25[:, row : row + grid.rows, column : column + grid.cols][:, ::-1, ::-1]
            write_run(path, pd.to_datetime(run.parent.name, format="%Y%m%d%H"), grid, rotated)
    config = (case / "config.toml").read_text().replace("[forecast]", "[[forecast]]")
    config = config.replace('"forecasts/', f'"{case}/forecasts/').replace('"monitors_', f'"{case}/monitors_')
    second_model = '\n[[forecast]]\nname = "useless"\npath = "{init:%Y%m%d%H}.nc"\ndelay = "0h"\n'
    (directory / "config.toml").write_text(config + second_model)
    period = ("--start", START, "--end", END, "--every", "18h", "--refit-every", "4d")
    models = ("--models", "operational,without_useless")
    rows = runner.run_evaluation("useless", directory / "config.toml", *period, *models)
    mse_alone = compute_mse(rows, "without_useless")
    mse_both = compute_mse(rows, "operational")
    row = {"MSE with one model": mse_alone, "With both": mse_both, "Change": f"{mse_both / mse_alone - 1:+.1%}"}
    return {"useless": [row]}


def score_first_plume(runner: SkillRunner) -> Tables:
    """Simulate three weeks of clean air and zero forecasts, then a forecast of 800 ug/m3 at three of ten monitors."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-08-01", "2024-08-23", freq="h")
    table = pd.MultiIndex.from_product([times, range(10)], names=["time", "site"]).to_frame(index=False)
    table = table.assign(latitude=46 + 0.2 * table["site"], longitude=-120.0, observed=rng.gamma(9, 0.5, len(table)))
    table["forecast"] = 800 * ((table["time"] > "2024-08-22") & (table["site"] < 3))
    path = runner.output_directory / "first_plume.csv"
    table.to_csv(path, index=False, float_format="%.1f")
    period = ("--start", "2024-08-22", "--horizon", 24, "--every", "24h")
    runner.run_evaluation("first-plume", "--pairs", path, *period, "--models", "operational")
    rows = runner.read_predictions("first-plume").query("site == '1' and lead == 12")
    lower, median, upper = np.expm1(rows[["q05", "q50", "q95"]].iloc[0])
    return {
        "first-plume": [{"Median 12 h ahead, ug/m3": f"{median:.0f}", "90% interval": f"{lower:.0f} to {upper:.0f}"}]
    }
