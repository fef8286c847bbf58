"""The input of the product writers: one finished forecast. Times are naive UTC and label the end of an hour."""

import datetime as dt
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import RankSampler
from smokecal.configs.base import sanitize_text
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.observations import MAX_SILENCE, Observations

ISO_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


@dataclass(frozen=True)
class Provenance:
    """How a product was made. Every field may be published.

    Attributes
    ----------
    mode
        "normal", "prior", or a `DegradedMode`.
    made_at
        When the product was computed.
    forecast_init
        The start of the newest run of any model.
    warnings
        Public warnings about the inputs.
    details
        Inputs and versions, written as NetCDF attributes.
    models
        The start of the newest run of each model that was used.
    simulated
        Whether the inputs were simulated.
    stale_after
        The age at which the page warns that it is out of date.
    """

    mode: str
    made_at: pd.Timestamp
    forecast_init: pd.Timestamp | None
    warnings: tuple[str, ...] = ()
    details: dict[str, str] = field(default_factory=dict)
    models: dict[str, pd.Timestamp] = field(default_factory=dict)
    simulated: bool = False
    stale_after: dt.timedelta = dt.timedelta(hours=3)


@dataclass(frozen=True)
class Edit:
    """A forecaster's category, a name in CATEGORIES, for a local day of the place, monitor or zone (`kind`, `id`)."""

    id: str
    date: dt.date
    category: str
    reason: str
    kind: str
    aqi: int | None = None


@dataclass(frozen=True)
class Plume:
    """Smoke outlined on a satellite image, which may be aloft.

    Attributes
    ----------
    density
        "light", "medium" or "heavy".
    outline
        (point, 2) longitudes and latitudes.
    """

    density: str
    outline: np.ndarray


@dataclass(frozen=True)
class Issue:
    """The forecast for one issue time, and the forecaster's decisions about it.

    The grids may be lazy, and reading them would run the model. `compute_grid` computes them once, for all products.

    Attributes
    ----------
    issue_time
        The end of lead 0.
    grid
        `log_quantile` and `pm25_raw` (NaN where no run covers) on (time, lat, lon), from lead 0.
    at_monitors
        The same on (time, site), for the monitors that the model used.
    observations
        The readings of at least the last 72 hours.
    draw
        Samples the ranks that join hours and locations into paths.
    provenance
        How the forecast was made.
    skill
        The verification of recent forecasts, by lead band.
    hindcast
        `log_quantile` on the grid for `get_hindcast_hours`.
    edits
        The forecaster's edits, oldest first.
    note
        The forecaster's note, shown before `[output] note`.
    fires
        The `latitude` and `longitude` of the last day's detections, or None without a feed.
    plumes
        The plumes outlined on satellite images.
    raw_forecasts
        Each model's uncalibrated forecast in ug/m3 on (time, lat, lon), by name.
    """

    issue_time: pd.Timestamp
    grid: xr.Dataset
    at_monitors: xr.Dataset
    observations: Observations
    draw: RankSampler
    provenance: Provenance
    skill: pd.DataFrame | None = None
    hindcast: xr.Dataset | None = None
    edits: tuple[Edit, ...] = ()
    note: str = ""
    fires: pd.DataFrame | None = None
    plumes: tuple[Plume, ...] = ()
    raw_forecasts: dict[str, xr.DataArray] = field(default_factory=dict)

    @property
    def times(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.grid.time.values)

    @property
    def path_times(self) -> pd.DatetimeIndex:
        """The hours of `hindcast`, followed by `times`."""
        return self.times if self.hindcast is None else self.times.union(self.hindcast.indexes["time"])

    @cached_property
    def cells(self) -> Grid:
        return Grid.from_dataset(self.grid)

    @cached_property
    def monitors(self) -> pd.DataFrame:
        """The monitors that the model used, and any other on the grid that sent a reading within MAX_SILENCE.

        The columns are `kind`, `id`, `name`, `latitude`, `longitude` and `monitor`, which repeats `id`.
        """
        observations = self.observations
        sites = observations.sites[["name", "latitude", "longitude"]].rename_axis("id").reset_index()
        recently_silent = observations.silent.index[observations.silent > self.issue_time - MAX_SILENCE]
        is_active = sites.id.isin([*observations.flags["site"], *recently_silent])
        is_used = sites.id.isin(self.at_monitors["site"].to_numpy())
        sites = sites[is_used | (is_active & self.cells.covers(sites.latitude, sites.longitude))].reset_index(drop=True)
        sites = sites.assign(kind="monitor", name=[sanitize_text(name) for name in sites.name], monitor=sites.id)
        return sites[["kind", "id", "name", "latitude", "longitude", "monitor"]]
