"""Input types of the spatial models: forecast runs, locations and monitor histories.

Timestamps are naive UTC and label the end of a time step. Concentrations are on the log scale, log(1 + PM2.5 in ug/m3).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
import pandas as pd
import xarray as xr
lazy from scipy.spatial import KDTree

from smokecal.configs.feeds import ForecastKind
from smokecal.configs.timestamps import HOUR
from smokecal.features.rings import COVARIATE_NAMES
from smokecal.ingest.common.geodesy import EARTH_RADIUS_KM, compute_distance_km, to_unit_vectors

type Indexer = np.ndarray | slice

COVARIATE_DIMS = ("time", "place", "covariate")
FORECAST = (
    "forecast"  # the covariate that holds the forecast of a location's cell, and the name of a single unnamed model
)
SITE_MEAN = "mean_of_sites"  # the covariate that `add_site_means` adds
SITE_MEAN_RANGE_KM = 100.0


def to_log(pm25: np.ndarray) -> np.ndarray:
    """Return log(1 + pm25). Negative concentrations count as 0, and NaN is preserved."""
    return np.log1p(np.maximum(pm25, 0))


def to_seconds(times: pd.DatetimeIndex) -> np.ndarray:
    """Return Unix timestamps in seconds."""
    return times.values.astype("datetime64[s]").view(np.int64)  # several times faster than `to_numpy`


def infer_forecast_kind(log_forecast: np.ndarray) -> ForecastKind:
    """Return "total" if the lower quartile of a long record exceeds 1 ug/m3, because smoke alone is often zero."""
    finite = log_forecast[np.isfinite(log_forecast)]
    return "total" if len(finite) and np.quantile(finite, 0.25) > np.log1p(1) else "smoke"


def label_covariates(
    values: np.ndarray, times: pd.DatetimeIndex, names: tuple[str, ...] = COVARIATE_NAMES
) -> xr.DataArray:
    """Return (time, place, covariate) values as a DataArray with time and covariate coordinates."""
    return xr.DataArray(values, {"time": times, "covariate": list(names)}, COVARIATE_DIMS)


class RunArrays(NamedTuple):
    """The covariates of a run without labels, for use in inner loops."""

    seconds: np.ndarray
    values: np.ndarray  # (time, place, covariate)
    names: tuple[str, ...]


class MergedRuns(NamedTuple):
    """One time series assembled from overlapping runs. Both arrays are NaN where no run has a value."""

    values: np.ndarray  # (time, place, covariate)
    age_hours: np.ndarray  # (time, place): valid time minus the initialization time of the run that was used


@dataclass(frozen=True)
class Run:
    """One run of one forecast model, sampled at a set of locations.

    Parameters
    ----------
    init
        The initialization time.
    available
        The first issue time that may use the run.
    covariates
        Unscaled covariates on (time, place, covariate); NaN outside the domain of the run.
    model
        The name of the forecast model.
    availability_lead
        For a rolling record of forecasts: each time step becomes available this long before its valid time.
    """

    init: pd.Timestamp
    available: pd.Timestamp
    covariates: xr.DataArray
    model: str = FORECAST
    availability_lead: pd.Timedelta | None = None

    @cached_property
    def times(self) -> pd.DatetimeIndex:
        return cast(pd.DatetimeIndex, self.covariates.get_index("time"))

    @property
    def forecast(self) -> xr.DataArray:
        """The log forecast on (time, place)."""
        return self.covariates.sel(covariate=FORECAST, drop=True)

    @cached_property
    def arrays(self) -> RunArrays:
        variable = self.covariates.variable
        values = variable.data.transpose(variable.get_axis_num(COVARIATE_DIMS))
        names = self.covariates.get_index("covariate").to_numpy().tolist()
        return RunArrays(to_seconds(self.times), values, tuple(names))


@dataclass(frozen=True)
class Places:
    """Monitors, towns or grid cells, with the forecast runs at them.

    Parameters
    ----------
    latitude, longitude
        Coordinates in degrees.
    runs
        The runs of all models, oldest first.
    ids
        String identifiers, for monitors.
    covariate_names
        The covariates that the runs hold.
    models
        The kind of each forecast model, by name, including models that have no run.
    """

    latitude: np.ndarray
    longitude: np.ndarray
    runs: tuple[Run, ...] = ()
    ids: np.ndarray | None = None
    covariate_names: tuple[str, ...] = COVARIATE_NAMES
    models: Mapping[str, ForecastKind] = field(default_factory=lambda: {FORECAST: "smoke"})

    def __post_init__(self) -> None:
        object.__setattr__(self, "runs", tuple(run for run in self.runs if len(run.covariates)))

    def __len__(self) -> int:
        return len(self.latitude)

    @property
    def positions(self) -> Self:
        """The same locations without runs, which are expensive to index."""
        return replace(self, runs=())

    def select(self, indices: Indexer) -> Self:
        """Return the locations at `indices`, with their runs."""
        if not isinstance(indices, slice) and np.array_equal(indices, np.arange(len(self))):
            return self
        runs = tuple(replace(run, covariates=run.covariates.isel(place=indices)) for run in self.runs)
        ids = None if self.ids is None else self.ids[indices]
        return replace(self, latitude=self.latitude[indices], longitude=self.longitude[indices], runs=runs, ids=ids)

    def get_indices(self, sites: Places) -> np.ndarray:
        """Return the index of each of `sites` among these locations, or -1. The id and position must both match."""
        indices = {key: index for index, key in enumerate(zip(*self._keys, strict=True))}
        return np.array([indices.get(key, -1) for key in zip(*sites._keys, strict=True)], int)

    def append_sites(self, sites: Places) -> Places:
        """Return the positions and ids of these locations followed by those of `sites`, without runs."""
        latitude, longitude, ids = map(np.concatenate, zip(self._keys, sites._keys, strict=True))
        return Places(latitude, longitude, ids=ids)

    def compute_distances(self, other: Places) -> np.ndarray:
        """Return great-circle distances in km from these locations (rows) to `other` (columns)."""
        return compute_distance_km(self.latitude[:, None], self.longitude[:, None], other.latitude, other.longitude)

    def approximate_distances(self, other: Places) -> np.ndarray:
        """Return `compute_distances` in float32, accurate to about 1 m and several times faster on a grid."""
        haversine = np.maximum(0.5 - (self.unit_vectors / 2) @ other.unit_vectors.T, 0).astype(np.float32)
        return np.arcsin(np.sqrt(np.minimum(haversine, 1))) * (2 * EARTH_RADIUS_KM)

    def find_candidate_neighbors(self, other: Places, margin_km: float) -> np.ndarray:
        """Return the indices of `other` that can be within `margin_km` of being the nearest to one of these."""
        if not len(self) or not len(other):
            return np.arange(len(other))
        center = Places(self.latitude[[len(self) // 2]], self.longitude[[len(self) // 2]])
        distance_km = center.approximate_distances(other)[0]
        radius_km = center.approximate_distances(self).max()
        return np.flatnonzero(distance_km <= distance_km.min() + 2 * radius_km + margin_km + 1)

    def compute_nearest_distance(self, other: Places) -> np.ndarray:
        """Return the distance in km from each location to the nearest of `other`; infinite if `other` is empty."""
        if not len(other):
            return np.full(len(self), np.inf)
        nearest = KDTree(other.unit_vectors).query(self.unit_vectors)[1]
        return compute_distance_km(self.latitude, self.longitude, other.latitude[nearest], other.longitude[nearest])

    def get_covariates(
        self, times: pd.DatetimeIndex, issue_time: pd.Timestamp, model: str | None = None
    ) -> xr.DataArray:
        """Return (time, place, covariate) values from the newest run available at `issue_time` that covers each time.

        Values that no run covers are NaN. `model` defaults to the first forecast model.
        """
        merged = self.merge_runs(to_seconds(times), int(issue_time.timestamp()), model, self.covariate_names)
        return label_covariates(merged.values, times, self.covariate_names)

    def get_forecast(self, times: pd.DatetimeIndex, issue_time: pd.Timestamp, model: str | None = None) -> xr.DataArray:
        """Return the (time, place) log forecast, selected as in `get_covariates`."""
        merged = self.merge_runs(to_seconds(times), int(issue_time.timestamp()), model, (FORECAST,))
        return xr.DataArray(merged.values[:, :, 0], {"time": times}, COVARIATE_DIMS[:2])

    def merge_runs(
        self,
        seconds: np.ndarray,
        issue_seconds: int,
        model: str | None,
        names: tuple[str, ...],
        chunk: slice = slice(None),
        min_age_hours: float = -np.inf,
    ) -> MergedRuns:
        """Return the unlabeled covariates `names` from the newest usable run at each time and location.

        Parameters
        ----------
        seconds
            Increasing valid times, as Unix timestamps.
        issue_seconds
            The issue time. Runs that become available later are ignored.
        model
            The forecast model; the first one if None.
        names
            The covariates to return. A run has a value wherever the first of them is finite.
        chunk
            The locations to return.
        min_age_hours
            Ignore values whose valid time is less than this long after the initialization time of their run.
        """
        model = model or next(iter(self.models), "")
        available, first, last = self._run_bounds
        starts = seconds.searchsorted(first)
        stops = seconds.searchsorted(last, "right")
        is_usable = (available <= issue_seconds) & (starts < stops)
        values = np.empty((len(seconds), len(range(len(self))[chunk]), len(names)), np.float32)
        age_hours = np.full(values.shape[:2], np.nan, np.float32)
        has_gap = np.ones(len(seconds), bool)
        has_value = ~has_gap
        for index in np.flatnonzero(is_usable)[::-1]:
            run = self.runs[index]
            if run.model != model:
                continue
            rows = starts[index] + np.flatnonzero(has_gap[starts[index] : stops[index]])
            if not len(rows):  # newer runs have filled this one's span
                continue
            row_seconds = seconds[rows]
            steps = run.arrays.seconds.searchsorted(row_seconds)
            is_selected = run.arrays.seconds[steps] == row_seconds
            if run.availability_lead is None:
                run_age = (row_seconds - run.init.timestamp()) / 3600
                is_selected &= run_age >= min_age_hours
            else:
                run_age = np.maximum(row_seconds - issue_seconds, 0) / 3600
                is_selected &= row_seconds <= issue_seconds + run.availability_lead.total_seconds()
            if not len(rows := rows[is_selected]):
                continue
            block = run.arrays.values[_to_slice(steps[is_selected]), chunk]
            if run.arrays.names != names:
                block = block[:, :, [run.arrays.names.index(name) for name in names]]
            is_missing = np.isnan(block[:, :, 0])
            block_age = np.where(is_missing, np.nan, run_age[is_selected, None].astype(np.float32))
            if has_value[rows].any():
                is_filled = np.isfinite(age_hours[rows])
                block = np.where(is_filled[:, :, None], values[rows], block)
                block_age = np.where(is_filled, age_hours[rows], block_age)
                is_missing &= ~is_filled
            values[_to_slice(rows)] = block
            age_hours[_to_slice(rows)] = block_age
            has_gap[rows] = is_missing.any(axis=1)
            has_value[rows] = True
        values[~has_value] = np.nan
        return MergedRuns(values, age_hours)

    @cached_property
    def unit_vectors(self) -> np.ndarray:
        return to_unit_vectors(self.latitude, self.longitude)

    @property
    def _keys(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.latitude, self.longitude, np.asarray(self.ids, str)

    @cached_property
    def _run_bounds(self) -> np.ndarray:
        bounds = [(run.available.timestamp(), run.arrays.seconds[0], run.arrays.seconds[-1]) for run in self.runs]
        return np.array(bounds, np.int64).reshape(-1, 3).T


@dataclass(frozen=True)
class History:
    """Monitor readings up to an issue time, which is the last of their times.

    Parameters
    ----------
    sites
        The monitors, with ids.
    readings
        Variables on (time, place), with every time step present and NaN for a gap:

        - `log_pm25`: the accepted readings.
        - `lower_bound`, optional: 1 where `log_pm25` is censored, because the instrument was at full scale.
        - `unresolved`, optional: high log readings that quality control has neither confirmed nor rejected.
        - `unresolved_probability`, with it: the probability that such a reading is correct. From 0.5 on, the reading
          is also in `log_pm25`.
        - `variance`, optional: the error variance of `log_pm25`, where it is known.
    step
        The interval between readings.
    sensors
        Bias-corrected low-cost sensors. They inform an update, and are never fitted to or scored against.
    """

    sites: Places
    readings: xr.Dataset
    step: pd.Timedelta = pd.Timedelta(HOUR)  # noqa: RUF009 (immutable)
    sensors: History | None = None

    @classmethod
    def from_array(cls, sites: Places, times: pd.DatetimeIndex, observed: np.ndarray, step: timedelta = HOUR) -> Self:
        """Build a history from (time, site) log readings."""
        return cls(sites, xr.Dataset({"log_pm25": (("time", "place"), observed)}, {"time": times}), pd.Timedelta(step))

    @cached_property
    def times(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.readings.indexes["time"])

    @cached_property
    def observed(self) -> np.ndarray:
        """`log_pm25` as a (time, site) array."""
        return self.get_values("log_pm25")

    @property
    def issue_time(self) -> pd.Timestamp:
        return self.times[-1]

    @property
    def steps_per_day(self) -> int:
        return max(pd.Timedelta(days=1) // self.step, 1)

    @property
    def ids(self) -> np.ndarray:
        if self.sites.ids is None:
            raise ValueError("History.sites.ids is None, but the sites of a history need ids")
        return self.sites.ids

    def get_values(self, name: str) -> np.ndarray:
        """Return one variable of `readings` as a (time, site) array; all NaN if the variable is absent."""
        if name not in self.readings:
            return np.full(self.observed.shape, np.nan)
        return self.readings.variables[name].transpose("time", "place").to_numpy()

    def assign_values(self, **values: np.ndarray) -> Self:
        """Return a copy with variables of `readings` added or replaced by (time, site) arrays."""
        variables = {name: (("time", "place"), array) for name, array in values.items()}
        return replace(self, readings=self.readings.assign(variables))

    def select(self, indices: Indexer) -> Self:
        """Return the monitors at `indices`, with all the sensors."""
        return replace(self, sites=self.sites.select(indices), readings=self.readings.isel(place=indices))

    def drop_empty_sites(self) -> Self:
        """Return only the monitors that have at least one reading."""
        return self.select(np.flatnonzero(np.isfinite(self.observed).any(axis=0)))

    def select_window(self, issue_time: pd.Timestamp, window: timedelta) -> Self:
        """Return the time steps of the `window` that ends at `issue_time`, and the runs available by then."""
        times = pd.date_range(end=issue_time, periods=max(window // self.step, 1), freq=self.step)
        rows = self.times.get_indexer(times)
        variables = {
            name: (("time", "place"), np.where(rows[:, None] >= 0, self.get_values(str(name))[rows], np.nan))
            for name in self.readings.data_vars
        }
        start = times[0]
        runs = tuple(run for run in self.sites.runs if run.available <= issue_time and run.times[-1] >= start)
        return replace(
            self,
            sites=replace(self.sites, runs=runs),
            readings=xr.Dataset(variables, {"time": times}),
            sensors=self.sensors and self.sensors.select_window(issue_time, window),
        )


def add_site_means(sites: Places) -> Places:
    """Return `sites` with the covariate `mean_of_sites`, which replaces the ring covariates where there is no grid.

    It is the mean log forecast over the sites that have one, weighted by exp(-distance / 100 km).
    """
    if len(sites) < 2:
        return sites
    distance_km = sites.compute_distances(sites)
    runs = []
    for run in sites.runs:
        means = compute_site_means(run.arrays.values[:, :, run.arrays.names.index(FORECAST)], distance_km)
        covariates = label_covariates(np.dstack([run.arrays.values, means]), run.times, (*run.arrays.names, SITE_MEAN))
        runs.append(replace(run, covariates=covariates))
    return replace(sites, runs=tuple(runs), covariate_names=(*sites.covariate_names, SITE_MEAN))


def compute_site_means(log_forecast: np.ndarray, distance_km: np.ndarray) -> np.ndarray:
    """Return the (time, site) values of `mean_of_sites`, from the (site, site) distances."""
    weights = np.exp(-distance_km / SITE_MEAN_RANGE_KM).astype(np.float32)
    is_finite = np.isfinite(log_forecast)
    return np.nan_to_num(log_forecast) @ weights / np.where(is_finite, is_finite @ weights, np.nan)


def _to_slice(indices: np.ndarray) -> Indexer:
    """Return consecutive indices as a slice, so that indexing makes no copy."""
    return slice(indices[0], indices[-1] + 1) if indices[-1] - indices[0] == len(indices) - 1 else indices
