"""Past exposure: skill on held-out real monitors, a simulated health study, and the usage of a large one.

    python -m benchmarks.skill.exposure [skill] [study] [speed] [--case NAME=DIR ...]

`skill` takes `--networks`, and `study` takes `--seeds`. `speed` takes `--points`, and `--seasons 10` for a simulated
period ten times as long.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import minimize
from scipy.sparse import csr_array

from benchmarks.cases import prepare_case
from benchmarks.measurement import (
    SMOKECAL_COMMAND,
    WORK_DIRECTORY,
    create_scratch_directory,
    measure_command,
    print_header,
    print_row,
    simulate_case,
)
from benchmarks.reference_data import get_data_path
from smokecal.calibrate.aggregation import ZoneWeights
from smokecal.calibrate.exposure.analysis import StudyUnits
from smokecal.calibrate.exposure.estimation import WindowData, blend_validation, list_daily_windows, score_validation
from smokecal.calibrate.verification.baselines import OrdinaryKriging
from smokecal.calibrate.verification.folds import assign_site_folds
from smokecal.configs.loading import load_settings
from smokecal.configs.settings import Settings
from smokecal.flows.inputs import Inputs
from smokecal.flows.season_days import DailyEstimator, DailyPlan, estimate_window, load_window
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.reading import read_samples
from smokecal.maps.local_time import get_day_hours
from smokecal.maps.writers.season import ExposureDay

WASHINGTON_PERIOD = ("2015-08-13", "2015-09-16")
AUGUST_PERIOD = ("2023-08-01", "2023-08-30")
WASHINGTON_BOX = [-125, 45.5, -116.9, 49.1]
NETWORKS = {
    "The Northwest, 2023": ("us_2023_08", [-125, 41.9, -110, 49.1], AUGUST_PERIOD),
    "California and Nevada, 2023": ("us_2023_08", [-125, 32, -114, 41.9], AUGUST_PERIOD),
    "The Great Lakes to the Atlantic, 2023": ("us_2023_08", [-90, 35, -70, 46], AUGUST_PERIOD),
    "Washington, 2017": ("wa_2014_2018", WASHINGTON_BOX, ("2017-07-28", "2017-09-15")),
    "Washington, 2018": ("wa_2014_2018", WASHINGTON_BOX, ("2018-07-28", "2018-09-05")),
}
FOLD_COUNT = 10
TRUE_EFFECT = 0.02
STUDY_COUNT = 400
STUDY_DATES = pd.date_range("2015-08-13", "2015-09-14")
STUDY_POINT_COUNT = 1000
PANEL_SIZE = 50
OUTCOME_SD = 5
FAR_DISTANCE_KM = 25
NETWORK_CONFIG = """[region]
bbox = {bbox}
timezone = "America/Los_Angeles"
buffer_km = 0
[[monitors]]
path = '{path}'
timezone = "UTC"
"""


def krige_held_out_sites(data: WindowData) -> pd.Series:
    """Return ordinary kriging of log daily means by (date, site), with its range and nugget tuned in each fold."""
    history = data.history
    distance_km = history.sites.compute_distances(history.sites)
    estimates = np.full(history.observed.shape, np.nan)
    for fold in assign_site_folds(history, FOLD_COUNT):
        training = history.observed.copy()
        training[:, fold] = np.nan

        def compute_mse(log_parameters: np.ndarray, training: np.ndarray = training) -> float:
            predicted = OrdinaryKriging(*np.exp(log_parameters)).predict_leave_one_out(distance_km, training)
            return np.nanmean((predicted - training) ** 2)

        options = {"xatol": 0.2, "fatol": 1e-4, "initial_simplex": np.log([[300, 0.05], [100, 0.05], [300, 0.2]])}
        bounds = np.log([[1, 1e6], [1e-6, 100]])
        result = minimize(compute_mse, np.log([300, 0.05]), method="Nelder-Mead", bounds=bounds, options=options)
        kriging = OrdinaryKriging(*np.exp(result.x))
        for estimate, values in zip(estimates, training, strict=True):
            sites = np.flatnonzero(np.isfinite(values))
            if len(sites):
                distances = (distance_km[np.ix_(fold, sites)], distance_km[np.ix_(sites, sites)])
                estimate[fold] = kriging.predict(*distances, values[sites])
    index = pd.MultiIndex.from_product([data.dates.strftime("%Y-%m-%d"), history.ids], names=["date", "site"])
    return pd.Series(estimates.ravel(), index, name="kriged")


def validate_network(settings: Settings, dates: pd.DatetimeIndex, directory: Path) -> pd.DataFrame:
    """Return the rows of `validation.csv` from monitors alone, with the baseline's log estimate as `kriged`."""
    inputs = Inputs(settings.model_copy(update={"forecasts": ()}), directory)
    windows = list_daily_windows(dates[0], dates[-1], settings.model)
    current_time = windows[-1].end + pd.Timedelta(days=10)
    inputs.refresh(windows[0].start, current_time)
    tables = []
    for window in windows:
        grid = Grid.from_box(settings.region.bbox)
        window_inputs = load_window(inputs, read_samples(settings), grid, window, current_time)
        if window_inputs:
            table = window_inputs.data.cross_validate(window.select_times(dates), FOLD_COUNT)
            if len(table):
                tables.append(table.join(krige_held_out_sites(window_inputs.data), on=["date", "site"]))
    rows = pd.concat(tables)
    sums = rows.assign(kriged=rows["kriged"] * rows["weight"]).groupby(["site", "date"])[["kriged", "weight"]].sum()
    return blend_validation(tables).join((sums["kriged"] / sums["weight"]).rename("kriged"), on=["site", "date"])


def report_skill(cases: dict[str, Path], options: argparse.Namespace) -> None:
    print_header("Network", "Monitors", "MSE, log", "Kriging's", "Gain", "90% intervals hold", "Above 35", "R2", "RMSE")
    with create_scratch_directory() as directory:
        studies = [("Washington, 2015", cases["blank"] / "config.toml", WASHINGTON_PERIOD)]
        for name, (file, bbox, period) in NETWORKS.items():
            config = Path(directory, f"{name}.toml")
            config.write_text(NETWORK_CONFIG.format(path=get_data_path(f"networks/{file}.csv.gz"), bbox=bbox))
            studies.append((name, config, period))
        for name, config, period in studies:
            if options.networks and not any(word in name for word in options.networks):
                continue
            rows = validate_network(load_settings(config), pd.date_range(*period), Path(directory, name))
            overall = score_validation(rows).iloc[0]
            high_rows = rows[rows["pm25"] > 35]
            baseline_mse = np.mean((rows["kriged"] - np.log1p(rows["observed"])) ** 2)
            errors = f"{overall.mse_log:.3f}", f"{baseline_mse:.3f}", f"{1 - overall.mse_log / baseline_mse:.1%}"
            coverage = (
                f"{overall.coverage_90:.1%}",
                f"{high_rows.observed.between(high_rows.pm25_p05, high_rows.pm25_p95).sum()} of {len(high_rows)}",
            )
            print_row(name, overall.sites, *errors, *coverage, f"{overall.r2:.2f}", f"{overall.rmse:.1f}")


def sample_places(config: Path, count: int) -> pd.DataFrame:
    """Return `count` points with ids, uniformly distributed over the region."""
    west, south, east, north = load_settings(config).region.bbox
    latitude, longitude = np.random.default_rng(0).uniform([south, west], [north, east], (count, 2)).round(5).T
    return pd.DataFrame({"id": [f"p{n:06d}" for n in range(count)], "latitude": latitude, "longitude": longitude})


def report_study(cases: dict[str, Path], options: argparse.Namespace) -> None:
    """Print the bias of the exposure, and the bias and coverage of each analysis of a health study, by season."""
    print_header("Season", "Quantity", "Estimate / truth", "Coverage")
    for season, case in cases.items():
        points = sample_places(case / "config.toml", STUDY_POINT_COUNT)
        days = estimate_days(case / "config.toml", points)
        truth = read_true_exposure(case, points)
        rows = pd.concat(day.table for day in days).assign(truth=truth.ravel())
        is_far = rows["km_to_monitor"] > FAR_DISTANCE_KM
        for name, subset in {"near monitors": rows[~is_far], "far from monitors": rows[is_far], "all": rows}.items():
            coverage = subset["truth"].between(subset["pm25_p05"], subset["pm25_p95"]).mean()
            ratio = subset["pm25_mean"].mean() / subset["truth"].mean()
            print_row(season, f"Mean exposure, {name}", f"{ratio:.2f}", f"{coverage:.0%} of 90%")
        for name, results in simulate_studies(truth, np.array([day.total.T for day in days], float)).items():
            slopes, variances = np.transpose(results)
            coverage = np.mean(abs(slopes - TRUE_EFFECT) < 1.96 * variances**0.5)
            print_row(season, name, f"{slopes.mean() / TRUE_EFFECT:.2f}", f"{coverage:.0%} of 95%")


def estimate_days(config: Path, points: pd.DataFrame) -> list[ExposureDay]:
    """Return what `smokecal exposure` estimates at `points` on STUDY_DATES, without its hours and zones."""
    settings = load_settings(config)
    current_time = STUDY_DATES[-1] + pd.Timedelta(days=60)
    with create_scratch_directory() as directory:
        inputs = Inputs(settings, Path(directory))
        inputs.refresh(STUDY_DATES[0] - settings.model.window, current_time)
        grid = inputs.get_output_grid(STUDY_DATES[-1], settings.model.window)
        no_zones = ZoneWeights(csr_array((0, grid.size)), np.zeros(1, int), np.empty(0, int))
        plan = DailyPlan(STUDY_DATES, current_time, StudyUnits(points, no_zones, grid, "all"), points)
        estimator = DailyEstimator(inputs, plan, partial(map, partial(estimate_window, inputs, plan)))
        return [estimator.estimate_day(date, 24).exposure for date in STUDY_DATES]


def read_true_exposure(case: Path, points: pd.DataFrame) -> np.ndarray:
    """Return the simulation's (day, point) means in ug/m3."""
    hours = get_day_hours(STUDY_DATES[0], STUDY_DATES[-1], load_settings(case / "config.toml"))
    field = xr.load_dataset(case / "truth.nc")["pm25"].sel(time=hours)
    at_points = field.sel(lat=points.latitude.to_xarray(), lon=points.longitude.to_xarray(), method="nearest")
    return at_points.to_numpy().reshape(len(STUDY_DATES), 24, -1).mean(axis=1)


def simulate_studies(truth: np.ndarray, draws: np.ndarray) -> dict[str, list[tuple[float, float]]]:
    """Return each analysis's slopes and variances, from (day, point) `truth` and (day, point, draw) `draws`.

    Each study has PANEL_SIZE homes, whose outcome is TRUE_EFFECT times the true exposure plus normal noise.
    """
    rng = np.random.default_rng(1)
    results: dict[str, list[tuple[float, float]]] = {}
    for _ in range(STUDY_COUNT):
        panel = rng.choice(truth.shape[1], PANEL_SIZE, replace=False)
        exposure = truth[:, panel].reshape(-1, 1)
        panel_draws = draws[:, panel].reshape(-1, draws.shape[2])
        outcome = TRUE_EFFECT * exposure + rng.normal(0, OUTCOME_SD, exposure.shape)
        slopes, variances = fit_slopes(panel_draws, outcome)
        analyses = {
            "Effect of the true exposure": fit_slopes(exposure, outcome),
            "Effect of the median": fit_slopes(np.median(panel_draws, axis=1, keepdims=True), outcome),
            "Effect of the mean": fit_slopes(panel_draws.mean(axis=1, keepdims=True), outcome),
            "Effect by Rubin's rules": (slopes.mean(), variances.mean() + (1 + 1 / len(slopes)) * slopes.var(ddof=1)),
        }
        for name, (slope, variance) in analyses.items():
            results.setdefault(name, []).append((slope.item(), variance.item()))
    return results


def fit_slopes(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares slope of each column, and its variance."""
    x = x - x.mean(axis=0)
    y = y - y.mean(axis=0)
    slope = (x * y).sum(axis=0) / (x**2).sum(axis=0)
    return slope, ((y - slope * x) ** 2).sum(axis=0) / (len(x) - 2) / (x**2).sum(axis=0)


def report_speed(cases: dict[str, Path], options: argparse.Namespace) -> None:
    print_header("Days", "Points", "Draws", "Time and peak memory", "CPU")
    with create_scratch_directory() as directory:
        config = cases["real"] / "config.toml"
        dates = pd.date_range(*WASHINGTON_PERIOD)
        if options.seasons > 1:
            dates = pd.date_range("2023-01-03", periods=options.seasons * len(dates))
            config = simulate_case(
                Path(directory, "case"), f"Scenario(start=datetime(2023, 1, 1), days={len(dates) + 4})"
            )
        places = Path(directory, "points.csv")
        sample_places(config, options.points).to_csv(places, index=False)
        period = "--start", dates[0].date(), "--end", dates[-1].date()
        usage = measure_command(
            *SMOKECAL_COMMAND, "exposure", config, *period, "--places", places, "--out", Path(directory, "out")
        )
        print_row(len(dates), f"{options.points:,}", 200, usage, f"{usage.cpu_seconds:.0f} s")


def main() -> None:
    parts = {"skill": (report_skill, "blank"), "study": (report_study, "twin"), "speed": (report_speed, "real")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--case", action="append", default=[], metavar="NAME=DIR", help="a case that is already written"
    )
    parser.add_argument("--networks", nargs="+", help="words of the networks' names; by default all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seasons", type=int, default=1)
    parser.add_argument("--points", type=int, default=10_000)
    options = parser.parse_args()
    case_directories = dict(argument.split("=", 1) for argument in options.case)
    for part, case in (parts[name] for name in options.parts):
        names = {f"{case}{seed or ''}": seed for seed in (options.seeds if case == "twin" else [0])}
        directories = {name: Path(case_directories.get(name, WORK_DIRECTORY / name)) for name in names}
        part({name: prepare_case(case, directories[name], seed) for name, seed in names.items()}, options)
        print()


if __name__ == "__main__":
    main()
