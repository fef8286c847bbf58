"""Daily estimates from overlapping windows of data: fitting a window, blending windows, and cross-validation.

Windows are anchored to the calendar, so that an estimate does not depend on the period requested. Window k starts
k * (length - overlap) time steps after 1970-01-01. Across an overlap the weight passes linearly from one window to the
next, so the weights at any time sum to 1.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import compute_daily_means
from smokecal.calibrate.data import History, Places, to_log
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.exposure.analysis import INSTRUMENT_VARIANCE, NORMAL_SCORES, DailyAnalysis, DailyPrediction
from smokecal.calibrate.sensors import pool_sensors
from smokecal.calibrate.spatial.base import Analysis
from smokecal.calibrate.spatial.estimator import SpatialAdditive
from smokecal.calibrate.verification.folds import assign_site_folds
from smokecal.configs.errors import InputError
from smokecal.configs.model import ModelSettings
from smokecal.configs.timestamps import DAY, HOUR
from smokecal.features.static_covariates import compute_log_population
from smokecal.ingest.common.grid import is_inside_box

EPOCH = pd.Timestamp(0)
MIN_WINDOW_DAYS = 14
MAX_WINDOW_DAYS = 90
MIN_MODEL_HOURS = 12  # for a forecast model's daily mean
PREDICTION_CHUNK_SIZE = 100_000
VALIDATION_LEVELS = {"pm25": 0.5, "pm25_p05": 0.05, "pm25_p95": 0.95}
HIGH_ESTIMATE_THRESHOLD = 35  # ug/m3
DISTANCE_BANDS_KM = {"under 10 km": 10, "10-25 km": 25, "25-50 km": 50, "50-100 km": 100, "over 100 km": np.inf}


@dataclass(frozen=True)
class CalendarWindow:
    """`length` time steps from `start`, whose first and last `overlap` steps are shared with the adjacent windows."""

    start: pd.Timestamp
    step: timedelta
    length: int
    overlap: int

    @property
    def end(self) -> pd.Timestamp:
        """The last time step."""
        return self.start + (self.length - 1) * self.step

    def compute_weights(self, times: pd.DatetimeIndex) -> np.ndarray:
        """Return the trapezoidal weight at each time: 1 outside the overlaps, and 0 outside the window."""
        offsets = np.asarray((times - self.start) // self.step)
        return np.clip(np.minimum(offsets + 1, self.length - offsets) / (self.overlap + 1), 0, 1)

    def select_times(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        """Return those of `times` that lie in the window."""
        return times[(times >= self.start) & (times <= self.end)]


def list_windows(
    first: pd.Timestamp, last: pd.Timestamp, step: timedelta, length: int, overlap: int
) -> list[CalendarWindow]:
    """Return, in order, the windows that contain any time step from `first` to `last`."""
    if not 0 <= 2 * overlap <= length:
        raise ValueError(f"overlap must be from 0 to half of length={length}, got {overlap}")
    stride = length - overlap
    first_index = ((first - EPOCH) // step - length) // stride + 1
    last_index = (last - EPOCH) // step // stride
    return [
        CalendarWindow(EPOCH + index * stride * step, step, length, overlap)
        for index in range(first_index, last_index + 1)
    ]


def list_daily_windows(first_date: pd.Timestamp, last_date: pd.Timestamp, model: ModelSettings) -> list[CalendarWindow]:
    """Return the windows that contribute to these dates. Each is `[model] window` long, and overlaps by a third."""
    length = min(max(model.window.days, MIN_WINDOW_DAYS), MAX_WINDOW_DAYS)
    return list_windows(first_date, last_date, DAY, length, length // 3)


def compute_daily_field(
    runs: Iterable[xr.DataArray], hours: pd.DatetimeIndex, days: Sequence[slice]
) -> xr.DataArray | None:
    """Return a model's (time, lat, lon) daily means on the first run's cells, or None if there is no run.

    Each of the consecutive `hours` comes from the first of `runs` that has it, and `days` slices `hours`. Only one
    run is in memory at a time. A day with fewer than `MIN_MODEL_HOURS` is NaN.
    """
    day_indices = np.repeat(np.arange(len(days)), [day.stop - day.start for day in days])
    is_filled = np.zeros(len(hours), bool)
    axes = None
    for run in runs:
        if axes is None:
            axes = {axis: run[axis].to_numpy() for axis in ("lat", "lon")}
            sums, counts = np.zeros((2, len(days), *run.shape[1:]), np.float32)
        rows = ((run.indexes["time"] - hours[0]) // HOUR).to_numpy()
        steps = np.flatnonzero((rows >= 0) & (rows < len(hours)) & ~is_filled[np.clip(rows, 0, len(hours) - 1)])
        tolerance = max(np.diff(run[axis]).max(initial=0) for axis in axes) / 2 + 1e-4
        fields = run.isel(time=steps).reindex(axes, method="nearest", tolerance=tolerance, copy=False).to_numpy()
        for row, field in zip(rows[steps], fields, strict=True):
            is_finite = np.isfinite(field)
            is_filled[row] = is_finite.any()
            sums[day_indices[row]] += np.where(is_finite, field, 0)
            counts[day_indices[row]] += is_finite
    if axes is None:
        return None
    means = np.where(counts >= MIN_MODEL_HOURS, sums / np.maximum(counts, 1), np.nan)
    return xr.DataArray(means, axes, ("time", "lat", "lon"))


class DailyEstimate(NamedTuple):
    """The estimate for one day at a set of locations."""

    distribution: Predictive  # on (place)
    background: np.ndarray  # (place,) ug/m3


def blend_predictions(
    parts: Sequence[tuple[float, DailyPrediction, int]], noise_variance: float = 0.0
) -> DailyEstimate:
    """Return the weighted mean of several windows' log quantiles and log backgrounds for one day.

    Each part is a window's weight, its prediction, and the day's index in that prediction. Weights are normalized.
    """
    total_weight = sum(weight for weight, _, _ in parts)
    quantiles = sum(
        weight / total_weight * prediction.compute_log_quantiles(day, noise_variance)
        for weight, prediction, day in parts
    )
    log_background = sum(weight / total_weight * prediction.log_background for weight, prediction, _ in parts)
    distribution = Predictive(xr.DataArray(quantiles, {KNOT: NORMAL_SCORES}, (KNOT, "place")))
    return DailyEstimate(distribution, np.expm1(log_background))


@dataclass(frozen=True)
class WindowFit:
    """The models fitted to one window of daily means."""

    additive: Analysis  # predicts the forecast models' effect at any location
    analysis: DailyAnalysis
    site_ids: list[str]  # of the analysis's monitors and sensors
    converged: bool
    towns: pd.DataFrame

    def predict(self, latitude: np.ndarray, longitude: np.ndarray, effect: np.ndarray, days: slice) -> DailyPrediction:
        """Return `DailyAnalysis.predict` for `days`, in chunks, given the window's (day, location) `effect`."""
        parts = []
        for start in range(0, max(len(latitude), 1), PREDICTION_CHUNK_SIZE):
            chunk = slice(start, start + PREDICTION_CHUNK_SIZE)
            log_population = compute_log_population(self.towns, latitude[chunk], longitude[chunk])
            part = self.analysis.predict(latitude[chunk], longitude[chunk], effect[:, chunk], log_population, days)
            parts.append(part)
        medians, variances, standard_quantiles, backgrounds = zip(*parts, strict=True)
        return DailyPrediction(np.hstack(medians), np.hstack(variances), standard_quantiles[0], np.hstack(backgrounds))


@dataclass(frozen=True)
class SensorHours:
    """Hourly readings of low-cost sensors, before they are corrected against the monitors of a fit."""

    sensors: xr.Dataset
    monitors: xr.Dataset  # the reference readings, with a coordinate `site`
    hours: pd.DatetimeIndex
    days: list[slice]  # of `hours`
    bounds: tuple[float, float, float, float]  # sensors outside this box are dropped
    get_places: Callable[[np.ndarray, np.ndarray], Places]  # the daily forecasts at a latitude and longitude

    def to_daily_history(self, history: History) -> History | None:
        """Return the pooled sensors' daily means, corrected against only the monitors in `history`; None if empty."""
        references = self.monitors.isel(site=np.isin(self.monitors["site"], history.ids))
        pooled = pool_sensors(self.sensors, references)
        pooled = pooled.isel(site=is_inside_box(self.bounds, pooled["latitude"].values, pooled["longitude"].values))
        pooled = pooled.reindex(time=self.hours)
        means = to_log(compute_daily_means(np.expm1(pooled["log_pm25"]), self.days))
        sites = self.get_places(pooled["latitude"].values, pooled["longitude"].values)
        daily = History.from_array(replace(sites, ids=pooled["site"].values), history.times, means, DAY)
        daily = daily.assign_values(variance=compute_daily_means(pooled["variance"], self.days)).drop_empty_sites()
        return daily if len(daily.sites) else None


@dataclass(frozen=True)
class WindowData:
    """The daily means that one window is fitted to."""

    window: CalendarWindow
    history: History  # each day is labeled by its end, which is the next date
    sensors: SensorHours | None
    towns: pd.DataFrame
    model: ModelSettings

    @property
    def dates(self) -> pd.DatetimeIndex:
        return self.history.times - DAY

    def select_days(self, dates: pd.DatetimeIndex) -> slice:
        """Return the slice of the window's days that the consecutive `dates` cover."""
        first_day = (dates[0] - self.dates[0]).days
        return slice(first_day, first_day + len(dates))

    def fit(self, held_out: Sequence[int] | np.ndarray = ()) -> WindowFit:
        """Fit the additive model and the analysis to all monitors but those at the indices `held_out`."""
        history = self.history.select(np.setdiff1d(np.arange(len(self.history.sites)), held_out).astype(int))
        span = len(history.times) * DAY
        model = SpatialAdditive(self.model, preset="operational", window=span).fit(history)
        additive = model.hindcast(history)
        site_ids = list(history.ids)
        sensor_inputs = None
        sensors = self.sensors and self.sensors.to_daily_history(history)
        if sensors:
            site_ids += [f"sensors {name}" for name in sensors.ids]
            sensor_inputs = self._build_analysis_inputs(additive, sensors)
        analysis = DailyAnalysis.fit(self._build_analysis_inputs(additive, history), sensor_inputs)
        return WindowFit(additive, analysis, site_ids, model.fit_.converged, self.towns)

    def compute_monitor_distance(
        self, date: pd.Timestamp, locations: Places, held_out: Sequence[int] | np.ndarray = ()
    ) -> np.ndarray:
        """Return the km from each location to the nearest monitor with a mean on `date`; NaN if there is none."""
        reporting = np.flatnonzero(np.isfinite(self.history.observed[self.dates.get_loc(date)]))
        monitors = self.history.sites.positions.select(np.setdiff1d(reporting, held_out).astype(int))
        return np.nan_to_num(locations.compute_nearest_distance(monitors), nan=np.nan, posinf=np.nan)

    def cross_validate(self, dates: pd.DatetimeIndex, fold_count: int) -> pd.DataFrame:
        """Predict each monitor's readings on `dates` from fits without its fold.

        Returns
        -------
        A row for each `site` and `date` with a reading: `observed` and the quantiles in `VALIDATION_LEVELS`, which
        include instrument noise, in ug/m3; `km_to_monitor`; and the window's `weight`. Empty if there is one fold.
        """
        history = self.history
        folds = assign_site_folds(history, fold_count)
        days = self.select_days(dates)
        tables = []
        for fold in folds if len(folds) > 1 else ():
            fit = self.fit(fold)
            sites = history.sites.select(fold)
            effect = fit.additive.predict(sites, history.times)["effect"].to_numpy()
            prediction = fit.predict(sites.latitude, sites.longitude, effect, days)
            for day, (date, weight) in enumerate(zip(dates, self.window.compute_weights(dates), strict=True)):
                distribution = blend_predictions([(1.0, prediction, day)], INSTRUMENT_VARIANCE).distribution
                columns = {
                    "site": history.ids[fold],
                    "date": f"{date:%Y-%m-%d}",
                    "observed": np.expm1(history.observed[days][day, fold]),
                    **{name: distribution.quantile(level).to_numpy() for name, level in VALIDATION_LEVELS.items()},
                    "km_to_monitor": self.compute_monitor_distance(date, sites, fold),
                    "weight": weight,
                }
                tables.append(pd.DataFrame(columns).dropna(subset="observed"))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def _build_analysis_inputs(self, additive: Analysis, history: History) -> xr.Dataset:
        sites = history.sites
        predicted = additive.predict(sites, history.times)
        inputs = history.readings.assign(effect=predicted["effect"], background=predicted["background"].median("time"))
        if "variance" in inputs:
            inputs["variance"] = inputs["variance"].mean("time")
        return inputs.assign(
            latitude=("place", sites.latitude),
            longitude=("place", sites.longitude),
            log_population=("place", compute_log_population(self.towns, sites.latitude, sites.longitude)),
        )


def blend_validation(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Combine the windows' `cross_validate` tables into one row per site and date, weighted as in the estimates."""
    rows = pd.concat(tables or [pd.DataFrame()], ignore_index=True)
    if rows.empty:
        raise InputError("--holdout-folds needs monitors at two or more positions, with readings on those days.")
    keys = [rows["site"], rows["date"]]
    weights = rows["weight"] / rows["weight"].groupby(keys).transform("sum")
    log_quantiles = np.log1p(rows[list(VALIDATION_LEVELS)].astype(float))
    quantiles = np.expm1(log_quantiles.mul(weights, axis=0).groupby(keys).sum())
    distance_km = (rows["km_to_monitor"] * weights).groupby(keys).sum(min_count=1)
    return rows[["observed"]].groupby(keys).first().join(quantiles).assign(km_to_monitor=distance_km).reset_index()


def score_validation(rows: pd.DataFrame) -> pd.DataFrame:
    """Return scores of `blend_validation` rows: overall, for high estimates, and by distance to a monitor."""
    bands = pd.cut(rows["km_to_monitor"], [-1, *DISTANCE_BANDS_KM.values()], labels=list(DISTANCE_BANDS_KM))
    groups = {"all": rows, f"estimate above {HIGH_ESTIMATE_THRESHOLD}": rows[rows["pm25"] > HIGH_ESTIMATE_THRESHOLD]}
    groups |= {f"{band} from a monitor": group for band, group in rows.groupby(bands, observed=True)}
    return pd.DataFrame([{"group": name, **_compute_scores(group)} for name, group in groups.items() if len(group)])


def _compute_scores(rows: pd.DataFrame) -> dict[str, float]:
    pairs = rows[["observed", "pm25"]]
    errors = pairs["pm25"] - pairs["observed"]
    by_site = pairs.groupby(rows["site"])
    site_means = by_site.transform("mean")
    return {
        "days": len(rows),
        "sites": rows["site"].nunique(),
        "r2": _compute_r2(pairs),
        "r2_within_sites": _compute_r2(pairs - site_means),
        "r2_between_sites": _compute_r2(by_site.mean()),
        "rmse": np.sqrt(np.mean(errors**2)),
        "rmse_within_sites": np.sqrt(np.mean((errors - site_means["pm25"] + site_means["observed"]) ** 2)),
        "bias": errors.mean(),
        "mse_log": np.mean((to_log(pairs["pm25"].to_numpy()) - to_log(pairs["observed"].to_numpy())) ** 2),
        "coverage_90": rows["observed"].clip(lower=0).between(rows["pm25_p05"], rows["pm25_p95"]).mean(),
    }


def _compute_r2(pairs: pd.DataFrame) -> float:
    """Return 1 - MSE / observed variance, which unlike a squared correlation penalizes bias."""
    variance = np.var(pairs["observed"].to_numpy())
    return 1 - np.mean((pairs["pm25"] - pairs["observed"]) ** 2) / variance if variance > 1e-9 else np.nan
