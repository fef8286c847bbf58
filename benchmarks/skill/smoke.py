"""The operational model in real smoke. Prints the tables of docs/shape.md.

    python -m benchmarks.skill.smoke [TABLE ...] [--peer-python PATH]

Run `python -m benchmarks.skill.pretrain` first: each case is forecast by a network that was trained without it. PATH is
a Python that has chronos-forecasting and pyarrow. Chronos-2's forecasts are cached in benchmarks/work/smoke.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measurement import WORK_DIRECTORY, create_scratch_directory, print_header, print_row
from benchmarks.reference_data import get_data_path
from benchmarks.skill.pretrain import get_fold_weights
from smokecal.calibrate import History, Predictive, SpatialAdditive
from smokecal.calibrate.data import FORECAST
from smokecal.configs.hyperparameters import SHIPPED, Hyperparameters, VarianceCoefficients
from smokecal.configs.loading import load_settings
from smokecal.flows.evaluation import evaluate_forecasts
from smokecal.flows.inputs import Inputs
from smokecal.flows.training import read_network_source, read_pairs_source

DIRECTORY = WORK_DIRECTORY / "smoke"
DAY = pd.Timedelta(days=1)
PERCENTS = np.array([5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95])
QUANTILE_COLUMNS = [f"q{percent:02}" for percent in PERCENTS]
BANDS = {"1-6 h": (1, 6), "7-24 h": (7, 24), "25-48 h": (25, 48)}
THRESHOLD = 35.45
CLEAN_PM25 = 20
PEER_WINDOW = 14 * DAY
PEER_ISSUE_STRIDE = 3  # Chronos-2 takes about 0.2 CPU-seconds for each site and issue with a forecast
ABLATION_CASES = ("Montana 2026, HRRR grids", "Central Washington 2021")
ROW_KEYS = ["site", "issue_time", "lead"]


@dataclass(frozen=True)
class Case:
    load: Callable[[], History]
    fold: str
    start: str
    end: str
    every: str
    horizon: int = 48
    refit_every: str = "1D"
    window: str = "30d"


@cache
def load_pairs(name: str) -> History:
    return read_pairs_source(get_data_path(f"pairs/{name}.csv.gz"))


@cache
def load_network(name: str) -> History:
    return read_network_source(get_data_path(name))


def load_northwest() -> History:
    history = load_network("networks/us_2023_08.csv.gz")
    sites = history.sites
    return history.select(np.flatnonzero((abs(sites.latitude - 45.5) <= 3.6) & (abs(sites.longitude + 117.5) <= 7.5)))


@cache
def load_montana_grids() -> History:
    end = pd.Timestamp("2026-09-01")
    with create_scratch_directory() as directory:
        inputs = Inputs(load_settings(get_data_path("montana_2026/config.toml")), Path(directory))
        inputs.refresh(end - 60 * DAY, end)
        return inputs.history(end, 60 * DAY)


def make_pairs_case(name: str, fold: str, start: str, end: str, horizon: int) -> Case:
    return Case(partial(load_pairs, name), fold, start, end, "24h", horizon, refit_every="4D", window="150d")


FORECAST_CASES = {
    "Midwest 2023, NAQFC": make_pairs_case("midwest_naqfc_hourly_2023", "a", "2023-05-15T12", "2023-07-30", 24),
    "Montana 2024, HRRR": make_pairs_case("montana_hrrr_hourly_2024", "a", "2024-07-10T14", "2024-10-15", 40),
    "Montana 2026, RRFS": make_pairs_case("montana_rrfs_hourly_2026", "b", "2026-07-10T14", "2026-08-31", 48),
    "Montana 2026, HRRR grids": Case(load_montana_grids, "b", "2026-07-26T18", "2026-08-30T18", "24h", 24, "3D"),
}
load_state = partial(load_network, "networks/wa_2014_2018.csv.gz")
load_central = partial(load_network, "networks/central_wa_2014_2023.csv.gz")
FIRES = {
    "Washington 2015": Case(partial(load_network, "wa2015/monitors_data.csv"), "a", "2015-08-17", "2015-09-14", "30h"),
    "Washington 2017": Case(load_state, "b", "2017-08-01", "2017-09-14", "54h"),
    "Washington 2018": Case(load_state, "a", "2018-07-28", "2018-08-30", "42h"),
    "Central Washington 2020": Case(load_central, "b", "2020-09-02", "2020-09-26", "30h"),
    "Central Washington 2021": Case(load_central, "a", "2021-07-16", "2021-09-01", "54h"),
    "Central Washington 2022": Case(load_central, "a", "2022-09-01", "2022-10-24", "54h"),
    "The Northwest 2023": Case(load_northwest, "b", "2023-08-12", "2023-08-28", "42h"),
}


@cache
def replay_case(
    case: Case, *, postprocess: bool = True, priors: Hyperparameters = SHIPPED
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the hourly forecasts that have a reading, and the forecasts of the means over leads 1-24 and 25-48."""
    source = case.load()
    readings = pd.DataFrame(source.observed, source.times, source.ids)
    model = SpatialAdditive(shape=get_fold_weights(case.fold), window=case.window, hyperparameters=priors)
    fit_time = None
    hourly = []
    daily = []
    for issue_time in pd.date_range(case.start, case.end, freq=case.every):
        if fit_time != (fit_time := issue_time.floor(case.refit_every)):
            model.fit(source.select_window(fit_time, model.settings.window))
        history = source.select_window(issue_time, 7 * DAY)
        times = pd.date_range(issue_time, periods=case.horizon + 1, freq="h")
        observed = readings.reindex(times).to_numpy()
        indices = np.flatnonzero(np.isfinite(observed[1:]).any(axis=0))
        sites = history.sites.select(indices)
        analysis = model.update(history) if postprocess else model.fit_.update(history)
        distribution = Predictive(analysis.predict(sites, times)["reading_log_quantile"])
        latest = np.expm1(pd.DataFrame(history.observed).ffill().to_numpy()[-1])
        columns = {
            name: distribution.log_quantile_at(percent / 100)
            for name, percent in zip(QUANTILE_COLUMNS, PERCENTS, strict=True)
        }
        columns |= {"chance": distribution.exceedance(THRESHOLD), "raw": sites.get_forecast(times, issue_time)}
        table = {name: values.to_numpy().ravel() for name, values in columns.items()}
        table |= {"observed": observed[:, indices].ravel(), "latest": np.tile(latest[indices], len(times))}
        index = pd.MultiIndex.from_product(
            [[issue_time], range(len(times)), sites.ids], names=["issue_time", "lead", "site"]
        )
        hourly.append(pd.DataFrame(table, index).reset_index().query("lead > 0").dropna(subset="observed"))

        draws = np.expm1(analysis.draw(sites, times, 400, joint=False).to_numpy().clip(0))
        is_smoky_now = (history.observed[-1] >= np.log1p(THRESHOLD)) & (sites.compute_distances(history.sites) <= 200)
        for first in range(1, case.horizon - 22, 24):
            means = draws[:, first : first + 24].mean(axis=1)
            day = pd.DataFrame(np.expm1(observed[first : first + 24, indices]))
            lower, upper = np.quantile(means, [0.05, 0.95], axis=0)
            table = {
                "lower": lower,
                "upper": upper,
                "chance": (means >= THRESHOLD).mean(axis=0),
                "latest": latest[indices],
            }
            table |= {"observed": day.mean().where(day.count() >= 18), "has_smoke_nearby": is_smoky_now.any(axis=1)}
            daily.append(pd.DataFrame(table).dropna(subset="observed"))
    return pd.concat(hourly, ignore_index=True), pd.concat(daily, ignore_index=True)


def compute_band_scores(rows: pd.DataFrame) -> np.ndarray:
    """Return twice the mean pinball loss on the log scale, in each lead band that has rows."""
    errors = rows[["observed"]].to_numpy() - np.maximum(rows[QUANTILE_COLUMNS].to_numpy(), 0)
    scores = 2 * np.maximum(PERCENTS / 100 * errors, (PERCENTS / 100 - 1) * errors).mean(axis=1)
    return np.array([scores[mask].mean() for leads in BANDS.values() if (mask := rows["lead"].between(*leads)).any()])


def format_bands(values: np.ndarray, digits: int = 3) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in values)


def format_coverage(rows: pd.DataFrame) -> str:
    return f"{rows['observed'].between(rows['q05'], rows['q95']).mean():.0%}"


def print_arrivals() -> None:
    print_header(
        "Case", "Quantile score", "90% intervals cover", "Brier skill", "Observed frequency", "Mean probability"
    )
    for name, case in FORECAST_CASES.items():
        rows = replay_case(case)[0]
        clean = rows[rows["latest"] < CLEAN_PM25]
        is_event = clean["observed"] >= np.log1p(THRESHOLD)
        is_forecast = clean["raw"] >= np.log1p(THRESHOLD)
        brier_skill = 1 - ((clean["chance"] - is_event) ** 2).mean() / is_event.var()
        frequencies = (f"{values[is_forecast].mean():.0%}" for values in (is_event, clean["chance"]))
        print_row(
            name, format_bands(compute_band_scores(rows)), format_coverage(rows), f"{brier_skill:.3f}", *frequencies
        )


def print_alerts() -> None:
    days = pd.concat(replay_case(case)[1] for case in FORECAST_CASES.values())
    is_event = days["observed"] >= THRESHOLD
    is_onset = is_event & (days["latest"] < CLEAN_PM25)
    print(f"{len(days):,} site-days, {is_event.sum()} smoky, {is_onset.sum()} of them from clean air\n")
    print_header(
        "Chance", "Smoky days warned of", "From clean air", "Warnings that were false", "Critical success index"
    )
    for chance in (0.1, 0.2, 0.3, 0.4, 0.5):
        is_warned = days["chance"] >= chance
        success = (is_warned & is_event).sum() / (is_warned | is_event).sum()
        rates = is_warned[is_event].mean(), is_warned[is_onset].mean(), 1 - is_event[is_warned].mean()
        print_row(chance, *(f"{rate:.0%}" for rate in rates), f"{success:.2f}")


def load_peer_forecasts(name: str, case: Case, peer_python: str) -> pd.DataFrame:
    """Return Chronos-2's quantiles by `ROW_KEYS`, from the last 14 days and from the case's forecast if it has one."""
    source = case.load()
    issue_times = pd.date_range(case.start, case.end, freq=case.every)
    if source.sites.models:
        issue_times = issue_times[::PEER_ISSUE_STRIDE]
    path = DIRECTORY / f"{name}.npy"
    if not path.exists():
        windows = [source.select_window(issue_time, PEER_WINDOW) for issue_time in issue_times]
        arrays = {"readings": np.stack([window.observed.T for window in windows], dtype=np.float32)}
        if source.sites.models:
            hour_count = len(windows[0].times) + case.horizon
            arrays["forecasts"] = np.stack(
                [
                    window.sites.get_forecast(
                        pd.date_range(window.times[0], periods=hour_count, freq="h"), window.issue_time
                    ).T
                    for window in windows
                ]
            )
        np.savez(DIRECTORY / "input.npz", levels=PERCENTS / 100, **arrays)
        script = Path(__file__).with_name("chronos_peer.py")
        subprocess.run([peer_python, script, DIRECTORY / "input.npz", path], check=True)
    quantiles = np.load(path)
    keys = [issue_times, source.ids, range(1, quantiles.shape[2] + 1)]
    index = pd.MultiIndex.from_product(keys, names=["issue_time", "site", "lead"])
    return pd.DataFrame(quantiles.reshape(len(index), -1), index, QUANTILE_COLUMNS).dropna().reset_index()


def load_noaa_correction() -> pd.DataFrame:
    """Return NOAA's bias correction of NAQFC on the log scale, by site and the end of the hour."""
    table = pd.read_parquet(get_data_path("pairs/us_2023.parquet"), columns=["site", "time", "naqfc_corrected"])
    return table.assign(site=table["site"].astype(str), noaa=np.log1p(table.pop("naqfc_corrected").clip(lower=0)))


def print_peers(peer_python: str) -> None:
    """Quantile scores on the rows that every forecast has. That of a single value is its mean absolute error."""
    print_header("Case", "Readings", "Raw model", "NOAA's correction", "Chronos-2", "smokecal", "Over Chronos-2")
    for name, case in FORECAST_CASES.items():
        peer = load_peer_forecasts(name, case, peer_python)
        rows = replay_case(case)[0].dropna(subset="raw").merge(peer[ROW_KEYS])
        if "NAQFC" in name:
            rows["time"] = rows["issue_time"] + pd.to_timedelta(rows["lead"], unit="h")
            rows = rows.merge(load_noaa_correction()).dropna(subset="noaa")
        point_scores = [
            format_bands(compute_band_scores(rows.assign(**dict.fromkeys(QUANTILE_COLUMNS, rows[column]))))
            if column in rows
            else ""
            for column in ("raw", "noaa")
        ]
        peer_scores = compute_band_scores(peer.merge(rows[[*ROW_KEYS, "observed"]]))
        scores = compute_band_scores(rows)
        ratios = format_bands(scores / peer_scores, 2)
        print_row(name, f"{len(rows):,}", *point_scores, format_bands(peer_scores), format_bands(scores), ratios)


def print_fires(peer_python: str) -> None:
    print_header("Fire", "Readings", *BANDS, "90% intervals cover", "Daily, clean with smoke nearby")
    ratios = []
    covered_days = []
    for name, case in FIRES.items():
        rows, days = replay_case(case)
        peer = load_peer_forecasts(name, case, peer_python).merge(rows[[*ROW_KEYS, "observed"]])
        rows = rows.merge(peer[ROW_KEYS])
        ratios.append(compute_band_scores(rows) / compute_band_scores(peer))
        days = days[(days["latest"] < CLEAN_PM25) & days["has_smoke_nearby"]]
        covered_days.append(days["observed"].between(days["lower"], days["upper"]))
        daily_coverage = f"{covered_days[-1].mean():.0%} of {len(days)}"
        print_row(
            name, f"{len(rows):,}", *(f"{ratio:.2f}" for ratio in ratios[-1]), format_coverage(rows), daily_coverage
        )
    means = (f"{ratio:.2f}" for ratio in np.mean(ratios, axis=0))
    print_row(f"All: **{np.mean(ratios):.3f}**", "", *means, "", f"{pd.concat(covered_days).mean():.0%}")


def change_priors(group: str, **values: Any) -> Hyperparameters:
    return SHIPPED.model_copy(update={group: getattr(SHIPPED, group).model_copy(update=values)})


def print_ablations() -> None:
    """Each variant's quantile score over that of the full model, averaged over the lead bands."""
    constant_variance = VarianceCoefficients(smoke=0, innovations=0)
    variants = {
        "No post-processor": SHIPPED,
        "And no splines": change_priors("effect", spline_sd=1e-4),
        "And no outlier rule": change_priors("residuals", outlier_threshold_sd=1e3),
        "And no inflation of the slow field": change_priors("residuals", slow_inflation=1),
        "And no variance multipliers for each monitor": change_priors("residuals", site_ratio_sd=0),
        "And no variance multiplier for smoke": change_priors("variance", coefficients=constant_variance),
        "And no estimated priors": Hyperparameters(),
    }
    cases = {name: (FORECAST_CASES | FIRES)[name] for name in ABLATION_CASES}
    print_header("Variant", *cases)
    for name, priors in variants.items():
        ratios = [
            compute_band_scores(replay_case(case, postprocess=False, priors=priors)[0])
            / compute_band_scores(replay_case(case)[0])
            for case in cases.values()
        ]
        print_row(name, *(f"{ratio.mean():.3f}" for ratio in ratios))


def print_rings() -> None:
    case = FORECAST_CASES["Montana 2026, HRRR grids"]
    source = case.load()
    nearest_cell = replace(source, sites=replace(source.sites, covariate_names=(FORECAST,)))
    print_header("Covariates", "Quantile score", "Before post-processing")
    for name, variant in {"Nearest cell": replace(case, load=lambda: nearest_cell), "11 ring covariates": case}.items():
        tables = replay_case(variant)[0], replay_case(variant, postprocess=False, priors=SHIPPED)[0]
        print_row(name, *(format_bands(compute_band_scores(rows)) for rows in tables))
    fit_times = pd.date_range(case.start, case.end, freq=case.refit_every)
    fits = [SpatialAdditive().fit(source.select_window(time, 30 * DAY)).fit_ for time in fit_times]
    counts = pd.Series([name for fit in fits for name in fit.summary()["selected"]]).value_counts()
    print(f"\nSelected, of {len(fits)} fits: {counts.to_dict()}")


def print_fireworks() -> None:
    """Puget Sound, issued at midnight after July 4: the category of the median of each of the next two days."""
    source = load_state()
    source = source.select(np.flatnonzero((source.sites.longitude < -121.5) & (source.sites.latitude > 46.9)))
    print_header(
        "Year", "Highest reading at midnight", "Highest daily median", "Highest daily mean", "Correct categories"
    )
    for year, fold in ((2015, "a"), (2017, "b"), (2018, "a")):
        issue_time = pd.Timestamp(f"{year}-07-05T08")
        history = source.select_window(issue_time, 30 * DAY).drop_empty_sites()
        times = pd.date_range(issue_time, periods=49, freq="h")
        analysis = SpatialAdditive(shape=get_fold_weights(fold)).fit(history).update(history)
        draws = np.expm1(analysis.draw(history.sites, times, 400).to_numpy().clip(0))
        medians = np.median(draws[:, 1:].reshape(len(draws), 2, 24, -1).mean(axis=2), axis=0)
        readings = np.expm1(pd.DataFrame(source.observed, source.times, source.ids).loc[times[1:], history.ids])
        by_day = readings.groupby(np.arange(48) // 24)
        means = by_day.mean().where(by_day.count() >= 18).to_numpy()
        categories = [
            np.digitize(values[np.isfinite(means)], [9.05, 35.45, 55.45, 125.45]) for values in (medians, means)
        ]
        peaks = (f"{np.nanmax(values):.0f}" for values in (np.expm1(history.observed[-1]), medians, means))
        print_row(year, *peaks, f"{np.sum(categories[0] == categories[1])} of {len(categories[0])}")


def print_sensors() -> None:
    """Los Angeles in January 2025, which trained nothing: lead 0 at held-out monitors."""
    settings = load_settings(get_data_path("los_angeles_2025/config.toml"))
    variants = {"Monitors": settings.model_copy(update={"monitors": settings.monitors[:1]}), "With sensors": settings}
    print_header("Inputs", "Readings", "MSE", "90% intervals cover")
    for name, variant in variants.items():
        options: dict[str, Any] = {"every": "7h", "horizon": 0, "holdout_folds": 4, "refit_every": "4d"}
        rows = evaluate_forecasts(variant, "2025-01-07", "2025-01-14", models="operational", **options).predictions
        rows = rows.dropna(subset="observed")
        print_row(name, len(rows), f"{((rows['log_mean'] - rows['observed']) ** 2).mean():.3f}", format_coverage(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument("--peer-python", default=sys.executable)
    options = parser.parse_args()
    tables: dict[str, Callable[[], None]] = {
        "arrivals": print_arrivals,
        "peers": partial(print_peers, options.peer_python),
        "alerts": print_alerts,
        "ablations": print_ablations,
        "rings": print_rings,
        "fires": partial(print_fires, options.peer_python),
        "fireworks": print_fireworks,
        "sensors": print_sensors,
    }
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in options.tables or tables:
        print(f"\n## {name}\n")
        tables[name]()


if __name__ == "__main__":
    main()
