"""Skill in Washington's 2015 fire season: at the monitors, between them, and on Wei's split."""

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.measurement import SMOKECAL_COMMAND, measure_command
from benchmarks.skill.learned_baselines import KEY_COLUMNS, compute_distance_km, predict_learned_baselines
from benchmarks.skill.runner import END, LEAD_BANDS, START, SkillRunner, Tables, compare_with_baselines

BASELINE_HEADINGS = {"raw": "Raw", "linear": "Linear", "persistence": "Persistence", "kriging": "Kriging"}


def score_at_monitors(name: str, runner: SkillRunner) -> Tables:
    """Return the MSE by lead band on the case `name`, the coverage of the intervals, and the daily warnings."""
    case = runner.get_case(name)
    baselines = {model: heading for model, heading in BASELINE_HEADINGS.items() if (name, model) != ("blank", "raw")}
    period = ("--start", START, "--end", END, "--every", "18h" if name == "twin" else "6h")
    models = ",".join(["operational", *baselines])
    rows = runner.run_evaluation(name, runner.get_config(name), *period, "--models", models)
    if runner.use_lightgbm or runner.rscript:
        learned = predict_learned_baselines(
            case, pd.Timestamp(START), pd.Timestamp(END), runner.output_directory / "baselines", runner.rscript
        )
        rows = rows.merge(learned.reset_index(), "left", KEY_COLUMNS)
        baselines |= {model: model for model in learned}
    hours = runner.read_scores(name)
    days = runner.read_scores(name, "daily_scores.csv")
    return {
        f"{name}: MSE": [
            {"Lead, h": band, **compare_with_baselines(rows[rows["lead"].between(*leads)], baselines)}
            for band, leads in LEAD_BANDS.items()
        ],
        f"{name}: intervals": _tabulate_intervals(hours.loc["operational"], days.loc["operational"]),
        f"{name}: warnings": _tabulate_warnings(hours, days),
    }


def _tabulate_intervals(hours: pd.DataFrame, days: pd.DataFrame) -> list[dict[str, object]]:
    groups = {f"Hours, {band} h ahead": hours.loc["band", band] for band in LEAD_BANDS}
    groups |= {f"Hours, median {level} ug/m3": row for level, row in hours.loc["predicted level"].iterrows()}
    groups |= {"Days": days.loc["all", "all"], "Days, the week of the largest onset": days.loc["week", START]}
    groups |= {"Days, median above 35 ug/m3": days.loc["predicted level", "above 35"]}
    headings = {
        "coverage_50": "In the 50% interval",
        "coverage_90": "90%",
        "coverage": "95%",
        "above_q95": "Above the 95th percentile",
        "above_q99": "99th",
    }
    return [
        {"Forecasts": title}
        | {heading: f"{row[name]:.1%}" for name, heading in headings.items()}
        | {"Mean over observed mean": f"{row['mean_ratio']:.2f}"}
        for title, row in groups.items()
    ]


def _tabulate_warnings(hours: pd.DataFrame, days: pd.DataFrame) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for model, heading in (("operational", "smokecal"), ("persistence", "Persistence"), ("kriging", "Kriging")):
        hour = hours.loc[model, "all", "all"]
        day = days.loc[model, "all", "all"]
        onset = days.loc[model, "week", START]
        values = {
            "Daily category right": day["category_hits"],
            "Days at 35.5 or more warned of": day["hit_rate_35.5"],
            "In the week of the onset": onset["hit_rate_35.5"],
            "Warnings that were false": day["false_alarm_ratio_35.5"],
        }
        rows.append(
            {"": heading, "Hourly MAE, ug/m3": f"{hour['mae']:.1f}"}
            | {key: f"{value:.0%}" for key, value in values.items()}
        )
    return rows


def _tabulate_change(baseline: str, baseline_mse: float, model_mse: float) -> list[dict[str, object]]:
    return [
        {baseline: float(baseline_mse), "smokecal": float(model_mse), "Change": f"{model_mse / baseline_mse - 1:+.1%}"}
    ]


def score_held_out_sites(runner: SkillRunner) -> Tables:
    """Compare the MSE at lead 0 with that of kriging in the same folds, with covariance exp(-km / 200) + 0.1 I."""
    case = runner.get_case("blank")
    period = ("--start", "2015-08-13T01", "--end", "2015-09-17", "--every", "23h", "--refit-every", "7d")
    options = ("--horizon", 0, "--holdout-folds", runner.fold_count, "--models", "operational")
    runner.run_evaluation("blank", runner.get_config("blank"), *period, *options)
    rows = runner.read_predictions("blank")
    rows = rows.join(pd.read_csv(case / "monitors_meta.csv", index_col=0), on="site")
    errors = []
    for _, hour in rows.groupby("time_end"):
        lat, lon, observed, fold = (hour[name].to_numpy() for name in ("latitude", "longitude", "observed", "fold"))
        distance_km = compute_distance_km(lat[:, None], lon[:, None], lat, lon)
        covariance = np.exp(-distance_km / 200) + 0.1 * np.eye(len(lat)) + 10
        for is_held_out in (fold == number for number in np.unique(fold)):
            weights = np.linalg.solve(covariance[~is_held_out][:, ~is_held_out], observed[~is_held_out])
            kriged = covariance[is_held_out][:, ~is_held_out] @ weights
            errors.append(kriged - observed[is_held_out])
    model_mse = ((rows["log_mean"] - rows["observed"]) ** 2).mean()
    title = f"MSE of {len(rows):,} readings at held-out sites"
    return {title: _tabulate_change("Ordinary kriging", np.mean(np.concatenate(errors) ** 2), model_mse)}


def score_every_cell(runner: SkillRunner) -> Tables:
    """Compare the MSE against the true field with that of a regression on the monitors' past pairs."""
    case = runner.get_case("twin")
    errors = []
    period = ("--start", "2015-08-10", "--end", END, "--every", "24h", "--horizon", 24, "--refit-every", "40d")
    pairs = runner.run_evaluation("twin", runner.get_config("twin"), *period, "--models", "raw")
    truth = np.log1p(xr.load_dataset(case / "truth.nc")["pm25"])
    for issue_time in pd.date_range(START, END, freq="102h"):
        training = pairs[pairs["time_end"] <= issue_time]
        output = runner.output_directory / "twin-issues"
        options = ("--issue-time", issue_time, "--out", output, "--no-maps")
        measure_command(*SMOKECAL_COMMAND, "run", runner.get_config("twin"), *options)
        with xr.open_dataset(output / f"{issue_time:%Y%m%d%H}" / "calibrated.nc", decode_timedelta=False) as file:
            grid = file[["pm25_raw", "log_mean"]].isel(time=slice(1, 25)).load()
        true_field = truth.sel(time=grid.time, lat=grid.lat, lon=grid.lon, method="nearest").to_numpy()
        linear = np.polyval(np.polyfit(training["raw"], training["observed"], 1), np.log1p(grid["pm25_raw"].to_numpy()))
        errors.append([np.mean((field - true_field) ** 2) for field in (linear, grid["log_mean"].to_numpy())])
    return {"twin: MSE of every cell, at leads 1-24": _tabulate_change("Linear", *np.mean(errors, axis=0))}


def score_split(runner: SkillRunner) -> Tables:
    period = ("--start", "2015-08-13", "--split", "2015-09-12", "--end", "2015-09-17")
    models = ["operational", "thesis", "linear", "persistence"]
    runner.run_evaluation("blank", runner.get_config("blank"), *period, "--models", ",".join(models))
    values = {"Wei's thesis, as published, with BlueSky": (0.243, 0.348, 0.963)}
    scores = runner.read_scores("blank")[["mse", "mad", "coverage"]]
    values |= {f"`{model}`, with no forecast": tuple(scores.loc[model, "all", "all"]) for model in models}
    rows: list[dict[str, object]] = [
        {"Model": name, "MSE": mse, "MAD": mad, "95% intervals cover": f"{coverage:.1%}"}
        for name, (mse, mad, coverage) in values.items()
    ]
    return {"split": rows}
