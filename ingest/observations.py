"""Merged, quality-controlled monitor readings, which the store returns and the model and the products consume."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import xarray as xr

from smokecal.configs.timestamps import HOUR

FLAG_DTYPES: dict[str, Any] = {
    "site": str,
    "time_end": "datetime64[ns]",
    "pm25": float,
    "reason": str,
    "unresolved": bool,
}
VARIABLE_ATTRIBUTES = {
    "pm25": {"units": "ug m-3", "long_name": "hourly mean PM2.5"},
    "lower_bound": {"long_name": "at the instrument's full scale"},
    "unresolved": {"units": "ug m-3", "long_name": "high reading that is not confirmed yet"},
    "unresolved_probability": {"units": "1", "long_name": "probability that it is correct"},
}
RECENT_WINDOW = timedelta(hours=24)  # for which a withheld value is reported
MAX_SILENCE = timedelta(days=7)  # after which a monitor counts as removed, and is no longer reported
MAX_LISTED_SITES = 5

type ReadingsDataset = xr.Dataset  # unlike a field's annotation, an alias does not resolve the lazy import


class _Priority(IntEnum):
    """The sort order of the notes on sites."""

    UNRESOLVED = 0
    FULL_SCALE = 1
    WITHHELD = 2
    SILENT = 3


type _SiteNote = tuple[_Priority, Hashable, str]  # with the site's id and the text


def build_readings_dataset(sites: pd.DataFrame, times: pd.Index, **variables: np.ndarray) -> ReadingsDataset:
    """Return `Observations.readings` from (time, site) arrays. An omitted variable is all NaN, or all false."""
    shape = len(times), len(sites)
    data_variables = {}
    for name, attributes in VARIABLE_ATTRIBUTES.items():
        values = variables[name] if name in variables else np.full(shape, False if name == "lower_bound" else np.nan)
        data_variables[name] = (("time", "site"), values, attributes)
    coordinates = {
        "time": ("time", times.to_numpy("datetime64[ns]"), {"long_name": "end of the hour, UTC"}),
        "site": sites.index.to_numpy(str),
        "name": ("site", sites["name"].to_numpy(str)),
        "latitude": ("site", sites["latitude"].to_numpy(float), {"units": "degrees_north"}),
        "longitude": ("site", sites["longitude"].to_numpy(float), {"units": "degrees_east"}),
        "class": ("site", sites["class"].to_numpy(str)),
    }
    return xr.Dataset(data_variables, coordinates)


@dataclass(frozen=True)
class Observations:
    """The hourly readings that are available at one issue time, with the report of their quality control.

    Attributes
    ----------
    readings
        The dataset that `read_monitors` returns, and that a `History` stores on the log scale. `time` is the end of an
        hour in naive UTC. `site` is the feed's id, with `name`, `latitude`, `longitude` and `class`. On (time, site):

        - `pm25`: ug/m3. Negative values are preserved; missing and withheld ones are NaN.
        - `lower_bound`: true where the instrument was at full scale, so that the concentration was at least `pm25`.
        - `unresolved`: high values in ug/m3 that are neither confirmed nor refuted yet, and NaN elsewhere.
        - `unresolved_probability`: that such a value is correct. The value is in `pm25` if this is at least 1/2, and
          otherwise in `flags`.
    flags
        A row for each withheld value: `site`, `time_end`, `pm25`, `reason`, and whether it is `unresolved`.
    silent
        The time of the last reading of each monitor that has stopped sending, indexed by site.
    sensors
        The low-cost sensors. They are never used as truth, and their readings are never published.
    """

    readings: ReadingsDataset
    flags: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(FLAG_DTYPES)).astype(FLAG_DTYPES))
    silent: pd.Series = field(default_factory=lambda: pd.Series([], pd.Index([], str), "datetime64[ns]"))
    sensors: Observations | None = None

    @classmethod
    def from_tables(cls, sites: pd.DataFrame, pm25: pd.DataFrame, **fields: Any) -> Self:
        """Return the observations of `sites`, by id, with `pm25` in ug/m3 by time (index) and site (columns)."""
        values = pm25.reindex(columns=sites.index).to_numpy(float)
        return cls(build_readings_dataset(sites, pm25.index, pm25=values), **fields)

    @cached_property
    def sites(self) -> pd.DataFrame:
        """The coordinates `name`, `latitude`, `longitude` and `class`, indexed by site."""
        columns = {name: self.readings[name].to_numpy() for name in ("name", "latitude", "longitude", "class")}
        return pd.DataFrame(columns, pd.Index(self.readings["site"].to_numpy(), str, name="site"))

    @cached_property
    def pm25(self) -> pd.DataFrame:
        """A view of `readings["pm25"]` in ug/m3, by time (index) and site (columns)."""
        times = self.readings.indexes["time"].rename("time_end")
        return pd.DataFrame(self.readings["pm25"].to_numpy(), times, self.sites.index, copy=False)

    def select(self, site_ids: Iterable[str]) -> Self:
        """Return the given monitors, in that order, with all the sensors."""
        site_ids = list(site_ids)
        return replace(
            self,
            readings=self.readings.sel(site=site_ids),
            flags=self.flags[self.flags["site"].isin(site_ids)],
            silent=self.silent[self.silent.index.isin(site_ids)],
        )

    def drop_before(self, start: pd.Timestamp) -> Self:
        """Return the times from `start`, without the sites that have no value and no flag in them."""
        readings = self.readings.sel(time=slice(start, None))
        flags = self.flags[self.flags["time_end"] >= start].reset_index(drop=True)
        has_rows = np.isfinite(readings["pm25"].to_numpy()).any(axis=0) | self.sites.index.isin(flags["site"].unique())
        recent = replace(self, readings=readings, flags=flags)
        return recent if has_rows.all() else recent.select(self.sites.index[has_rows])

    def to_dataset(self, *, sensors: bool = False) -> xr.Dataset:
        """Return `readings`, with those of the sensors after the monitors if `sensors` is true."""
        if sensors and self.sensors is not None:
            return xr.concat([self.readings, self.sensors.readings], "site", join="exact")
        return self.readings

    def get_site_notes(self) -> pd.Series:
        """Return a text for each site that is silent, or had withheld or full-scale values within RECENT_WINDOW.

        The order is: unresolved, at full scale, withheld, silent.
        """
        if self.pm25.index.empty:
            return pd.Series([], dtype=str)
        notes = [*self._iter_withheld_notes(), *self._iter_full_scale_notes(), *self._iter_silence_notes()]
        table = pd.DataFrame(notes, columns=["priority", "site", "note"]).sort_values("priority", kind="stable")
        return table.groupby("site", sort=False)["note"].agg("; ".join).astype(str)

    def format_notes(self, max_count: int = MAX_LISTED_SITES) -> list[str]:
        """Return the first `max_count` site notes as sentences, then counts of the other monitors and the sensors."""
        notes = self.get_site_notes()
        sentences = [f"{self._format_label(str(site))}: {note}." for site, note in notes.iloc[:max_count].items()]
        if len(notes) > max_count:
            sentences.append(f"Monitors with withheld readings or silent, besides these: {len(notes) - max_count}.")
        if self.sensors is not None and len(self.sensors.flags):
            flagged_count = self._select_recent(self.sensors.flags)["site"].nunique()
            if flagged_count:
                sentences.append(
                    f"Low-cost sensors with withheld readings: {flagged_count} of {len(self.sensors.sites)}."
                )
        return sentences

    def _iter_withheld_notes(self) -> Iterator[_SiteNote]:
        flags = self._select_recent(self.flags).sort_values("pm25", ascending=False, kind="stable")
        for (site, reason), rows in flags.groupby(["site", "reason"], sort=False):
            priority = _Priority.UNRESOLVED if rows["unresolved"].any() else _Priority.WITHHELD
            yield priority, site, f"{_format_readings(rows)} withheld ({reason})"

    def _iter_full_scale_notes(self) -> Iterator[_SiteNote]:
        time_indices, site_indices = np.nonzero(self.readings["lower_bound"].to_numpy())
        bounds = pd.DataFrame({"site": self.sites.index[site_indices], "time_end": self.pm25.index[time_indices]})
        for site, time in self._select_recent(bounds).groupby("site")["time_end"].max().items():
            note = f"at full scale at {time:%Y-%m-%d %H}Z, so PM2.5 was at least {self.pm25.loc[time, site]:g} ug/m3"
            yield _Priority.FULL_SCALE, site, note

    def _iter_silence_notes(self) -> Iterator[_SiteNote]:
        last_time = self.pm25.index[-1]
        for site, time in self.silent[self.silent > last_time - MAX_SILENCE].items():
            yield _Priority.SILENT, site, f"silent for {(last_time - time) // HOUR} hours, since {time:%Y-%m-%d %H}Z"

    def _select_recent(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table["time_end"] > self.pm25.index[-1] - RECENT_WINDOW]

    def _format_label(self, site: str) -> str:
        name = self.sites["name"].get(site, site)
        return f"Monitor {site}" if name == site else f"Monitor {name} ({site})"


def _format_readings(flags: pd.DataFrame) -> str:
    minimum = flags["pm25"].min()
    maximum = flags["pm25"].max()
    value_range = f"{minimum:g}" if minimum == maximum else f"{minimum:g} to {maximum:g}"
    values = "" if np.isnan(maximum) else f" of {value_range} ug/m3"
    last_time = f"{flags['time_end'].max():%Y-%m-%d %H}Z"
    if len(flags) == 1:
        return f"a reading{values} at {last_time}"
    return f"{len(flags)} readings{values} up to {last_time}"
