"""Merging the series of all feeds into one quality-controlled value for each site and hour."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.configs.settings import Exclusion, Restoration
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.monitors.layouts import MonitorFile
from smokecal.ingest.observations import FLAG_DTYPES, Observations, build_readings_dataset
from smokecal.ingest.store.history import FUTURE_FLAG, SERIES_COLUMNS, StoredRows, encode_readings
from smokecal.ingest.store.quality_control import (
    LOOKBACK_HOURS,
    QualityControl,
    detect_out_of_range,
)

# The maximum distance between two series of one site, if they have:
COLLOCATED_KM = 0.05  # different ids in one feed
SAME_SITE_KM = 0.5  # one id in one feed, or any ids in two feeds
SAME_AQS_CODE_KM = 5.0  # one AQS code in two feeds, which often disagree on its position

SILENT_AFTER_HOURS = 3  # overdue
MAX_UNRESOLVED_HOURS = 24  # from the first of a site's withheld high readings
MAX_FILE_VALUES = 100_000_000  # hours times series
_AQS_ID_PATTERN = re.compile(r"(?:.*_)?(?:840)?(\d{9}|MM\w{7})(?:_\d\d)?")


@dataclass(frozen=True)
class SeriesTable:
    """Stored rows as a dense array, before merging and quality control.

    Attributes
    ----------
    times
        The ends of the hours.
    series
        SERIES_COLUMNS, `feed` (its index) and `due_index` (of the last time that it should have sent).
    values
        (time, series) in ug/m3, NaN where missing or flagged.
    flagged
        The rows that the feeds flag: `time_index`, `series` (its index), `pm25` and `reason`.
    """

    times: pd.DatetimeIndex
    series: pd.DataFrame
    values: np.ndarray
    flagged: pd.DataFrame

    @classmethod
    def from_stored_rows(cls, parts: Sequence[StoredRows], hours: range, last_hour: int | None = None) -> Self:
        """Return a table of `hours`, counted from 1970, with the series that have a row up to `last_hour`.

        Where several `parts` have a row for one series and hour, the last takes precedence.
        """
        last_hour = hours.stop - 1 if last_hour is None else last_hour
        attributes = {key: entry for part in parts for key, entry in part.series.items()}
        keys = pd.Index(sorted(attributes), dtype=int)
        values = np.full((len(hours), len(keys)), np.nan)
        flag_parts = []
        for part in parts:
            block = part.unflagged_values.loc[hours.start : last_hour]
            cells = np.ix_(block.index - hours.start, keys.get_indexer(block.columns))
            values[cells] = np.where(block.isna(), values[cells], block)
            rows = part.flagged_rows
            rows = rows[(rows["hour"] >= hours.start) & (rows["hour"] <= last_hour)]
            values[rows["hour"] - hours.start, keys.searchsorted(rows["series"])] = np.nan
            flag_parts.append(replace(part, rows=rows))

        flagged = _tabulate_flagged_rows(StoredRows.concatenate(flag_parts), keys, hours.start)
        flagged = flagged[np.isnan(values[flagged["time_index"], flagged["series"]])]
        has_rows = np.isfinite(values).any(axis=0)
        has_rows[flagged["series"]] = True

        times = pd.date_range(pd.Timestamp(hours.start, unit="h"), periods=len(hours), freq="h", unit="ns")
        series = pd.DataFrame([attributes[key] for key in keys], columns=SERIES_COLUMNS)
        series = series.assign(feed=0, due_index=last_hour - hours.start)
        return cls(times.rename("time_end"), series, values, flagged).select_series(has_rows)

    @classmethod
    def concatenate_feeds(cls, tables: Sequence[Self]) -> Self:
        """Return the series of `tables`, which have the same times and are in order of preference."""
        series = [table.series.assign(feed=index) for index, table in enumerate(tables)]
        offsets = np.cumsum([0, *map(len, series)])
        flagged = [
            table.flagged.assign(series=table.flagged["series"] + offset)
            for table, offset in zip(tables, offsets[:-1], strict=True)
        ]
        return cls(
            tables[0].times,
            pd.concat([part for part in series if len(part)] or series[:1], ignore_index=True),
            np.hstack([table.values for table in tables]),
            pd.concat(flagged, ignore_index=True),
        )

    def select_series(self, mask: np.ndarray, start: pd.Timestamp | None = None) -> Self:
        """Return the series where `mask` is true, for the times from `start`."""
        first_index = 0 if start is None else int(self.times.searchsorted(start))
        if mask.all() and not first_index:
            return self
        flagged = self.flagged[mask[self.flagged["series"]] & (self.flagged["time_index"] >= first_index)]
        flagged = flagged.assign(
            series=(np.cumsum(mask) - 1)[flagged["series"]], time_index=flagged["time_index"] - first_index
        )
        series = self.series[mask].reset_index(drop=True)
        series["due_index"] -= first_index
        return type(self)(self.times[first_index:], series, self.values[first_index:, mask], flagged)

    def find_last_rows(self) -> np.ndarray:
        """Return the time index of each series' last row, flagged or not."""
        last_indices = _find_last_values(self.values)
        np.maximum.at(last_indices, self.flagged["series"].to_numpy(int), self.flagged["time_index"].to_numpy(int))
        return last_indices

    def get_sensor_mask(self) -> np.ndarray:
        """Return a mask of the low-cost sensors. The class that a feed last gave a site applies to its past too."""
        if not self.series["sensor"].any():
            return np.zeros(len(self.series), bool)
        oldest_first = self.series.assign(last_index=self.find_last_rows()).sort_values(["last_index", "sensor"])
        return oldest_first.groupby(["feed", "site"])["sensor"].transform("last").sort_index().to_numpy(bool)


def merge_series(
    table: SeriesTable,
    start: pd.Timestamp,
    exclusions: Sequence[Exclusion] = (),
    sensor_start: pd.Timestamp | None = None,
) -> Observations:
    """Return the monitors from `start`, and the low-cost sensors from `sensor_start` if that is given.

    Earlier hours of `table` only inform the checks. Collocated instruments of one feed are averaged. Across feeds,
    the first that has a value is used.
    """
    is_sensor = table.get_sensor_mask()
    sites, control = _prepare_quality_control(table.select_series(~is_sensor), exclusions, "reference")
    control.check_monitors()
    monitors = _build_observations(sites, control, table.times)
    if sensor_start is None or not is_sensor.any():
        return monitors.drop_before(start)

    sensor_table = table.select_series(is_sensor, sensor_start - pd.Timedelta(hours=LOOKBACK_HOURS))
    sites, control = _prepare_quality_control(sensor_table, exclusions, "sensor")
    sites.index = sites.index.where(~sites.index.isin(monitors.sites.index), sites.index + " (sensor)")
    control.check_sensors(monitors.sites, monitors.pm25.loc[sensor_table.times].to_numpy())
    sensors = _build_observations(sites, control, sensor_table.times)
    return replace(monitors.drop_before(start), sensors=sensors.drop_before(sensor_start))


def build_file_observations(chunks: Iterable[pd.DataFrame], file: MonitorFile) -> Observations:
    """Return one file's readings, from its first hour to its last past hour, merged and checked as a feed's are."""
    readings = encode_readings(chunks, file, None)
    is_future = readings.rows["flag"] == FUTURE_FLAG
    if is_future.any():
        file.notes.append(f"{is_future.sum()} readings are stamped in the future, and were left out. Check timezone.")
    past_hours = readings.rows["hour"][~is_future]
    if not len(past_hours):
        raise InputError(f"{file.path}: it contains no PM2.5 reading of a past hour. Check the file, and timezone.")
    hours = range(int(past_hours.min()), int(past_hours.max()) + 1)
    if len(hours) * len(readings.series) > MAX_FILE_VALUES:
        raise InputError(
            f"{file.path}: its {len(readings.series):,} monitors over {len(hours):,} hours make more than "
            f"{MAX_FILE_VALUES:,} values. Look for a wrong year, or split the file."
        )
    table = SeriesTable.from_stored_rows([readings], hours)
    return merge_series(table, table.times[0], sensor_start=table.times[0])


def parse_aqs_code(site_id: str) -> str:
    """Return the AQS site code within an AQS, AirNow or AirFire id. Any other id is returned unchanged."""
    return match[1] if (match := _AQS_ID_PATTERN.fullmatch(site_id)) else site_id


def match_exclusion(exclusion: Exclusion, site_ids: Iterable[str]) -> np.ndarray:
    """Return a mask of the ids that equal `exclusion.site` or, if that is a bare AQS code, contain it."""
    spellings = ((site_id, parse_aqs_code(site_id), f"840{parse_aqs_code(site_id)}") for site_id in site_ids)
    return np.array([exclusion.site in spelling for spelling in spellings], bool)


def _tabulate_flagged_rows(flags: StoredRows, keys: pd.Index, first_hour: int) -> pd.DataFrame:
    """Return `SeriesTable.flagged` for the series `keys`, with the last of any rows for one series and hour."""
    columns = {
        "time_index": flags.rows["hour"].astype(int) - first_hour,
        "series": keys.searchsorted(flags.rows["series"]),
        "pm25": flags.rows["pm25"],
        "reason": pd.Series(flags.rows["flag"]).map(flags.reasons).astype(str),
    }
    return pd.DataFrame(columns).drop_duplicates(["time_index", "series"], keep="last")


def _prepare_quality_control(
    table: SeriesTable, exclusions: Sequence[Exclusion], site_class: str
) -> tuple[pd.DataFrame, QualityControl]:
    """Return the sites, and their instruments with the feeds' flags, the exclusions and the range check applied."""
    series = table.series.assign(age=-table.find_last_rows())
    series = series.sort_values(["feed", "site", "age", "instrument", "name", "latitude"])
    columns = (tuple(series[name].tolist()) for name in ("feed", "site", "name", "latitude", "longitude"))
    series["site_index"], sites = _group_series_into_sites(site_class == "sensor", *columns)
    due_indices = series.groupby("site_index")["due_index"].max().to_numpy(int)
    sites = sites.assign(**{"class": site_class}, due_index=due_indices)

    control = QualityControl(*_join_instrument_series(series, table.values))
    control.apply_feed_flags(table.flagged.join(series[["site_index", "feed"]], on="series"))
    for exclusion in exclusions:
        if not isinstance(exclusion, Restoration):
            control.withhold(_select_cells(exclusion, control, table.times), "excluded")
    control.withhold(detect_out_of_range(control.values), "out of range")
    for exclusion in exclusions:
        if isinstance(exclusion, Restoration):
            control.is_exempt |= _select_cells(exclusion, control, table.times)
    return sites, control


def _select_cells(exclusion: Exclusion, control: QualityControl, times: pd.DatetimeIndex) -> np.ndarray:
    """Return a (time, instrument) mask of the values that an exclusion or a restoration applies to."""
    is_selected = match_exclusion(exclusion, control.instruments["site"])
    feeds = control.instruments["feed"].to_numpy()
    for site_index in np.unique(control.site_indices[is_selected]):
        # Another feed may carry the same instrument under another id.
        is_at_site = control.site_indices == site_index
        is_selected |= is_at_site & ~np.isin(feeds, feeds[is_at_site & is_selected])
    is_active = (times > (exclusion.start or pd.Timestamp.min)) & (times - HOUR < (exclusion.end or pd.Timestamp.max))
    return is_active[:, None] & is_selected & np.isfinite(control.values)


@lru_cache(maxsize=4)  # the series seldom change from one issue to the next
def _group_series_into_sites(by_id_only: bool, *columns: tuple) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each series' site index, and the sites, which take their id, name and position from their first series.

    `columns` are feed, id, name, latitude and longitude. Low-cost sensors are grouped `by_id_only`, because one of
    two at an address may be indoors.
    """
    feeds, ids, names, latitude, longitude = map(np.array, columns)
    representatives = _find_first_series(feeds, ids, latitude, longitude, by_id_only)
    first_series, site_indices = np.unique(representatives, return_inverse=True)
    site_latitude = latitude[first_series].astype(float)
    site_longitude = longitude[first_series].astype(float)
    site_ids = ids[first_series].tolist()
    is_old_position = pd.Index(site_ids).duplicated()  # a moved monitor's newest position keeps the id
    for index in np.flatnonzero(is_old_position).tolist():
        site_ids[index] += f"@{site_latitude[index]:.4f},{site_longitude[index]:.4f}"
    site_names = [name or site_id for name, site_id in zip(names[first_series].tolist(), site_ids, strict=True)]
    sites = {"name": site_names, "latitude": site_latitude, "longitude": site_longitude}
    return site_indices, pd.DataFrame(sites, pd.Index(site_ids, name="site", dtype=str))


def _find_first_series(
    feeds: np.ndarray, ids: np.ndarray, latitude: np.ndarray, longitude: np.ndarray, by_id_only: bool
) -> np.ndarray:
    """Return for each series the index of the first series of its site, by greedy clustering in the given order."""
    codes = pd.factorize(np.array([parse_aqs_code(site_id) for site_id in ids], object))[0]
    is_aqs = np.array([bool(_AQS_ID_PATTERN.fullmatch(site_id)) for site_id in ids], bool)
    representatives = np.arange(len(ids))
    candidates_by_group: dict[str | None, np.ndarray] = {}
    for index in range(len(ids)):
        group = ids[index] if by_id_only or np.isnan(latitude[index]) else None
        candidates = candidates_by_group.get(group)
        if candidates is None:
            candidates_by_group[group] = np.array([index])
            continue
        has_same_code = codes[candidates] == codes[index]
        is_other_feed = feeds[candidates] != feeds[index]
        # Two different AQS codes are two sites, unless they are collocated.
        may_be_same_site = has_same_code | (is_other_feed & ~(is_aqs[candidates] & is_aqs[index]))
        radius_km = np.where(may_be_same_site, SAME_SITE_KM, COLLOCATED_KM)
        radius_km[has_same_code & is_other_feed & is_aqs[index]] = SAME_AQS_CODE_KM
        distance_km = compute_distance_km(
            latitude[candidates], longitude[candidates], latitude[index], longitude[index]
        )
        relative_distance = np.nan_to_num(distance_km) / radius_km
        if relative_distance.min() <= 1:
            representatives[index] = candidates[relative_distance.argmin()]
        else:
            candidates_by_group[group] = np.append(candidates, index)
    return representatives


def _join_instrument_series(series: pd.DataFrame, values: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the instruments and their (time, instrument) values, joining series that differ in name or position."""
    key_columns = ["feed", "site_index", "site", "instrument"]
    is_duplicate = series.duplicated(key_columns).to_numpy()
    joined = values[:, series.index[~is_duplicate]]
    if is_duplicate.any():
        instrument_indices = series.groupby(key_columns, sort=False).ngroup()
        for series_index, instrument_index in instrument_indices[is_duplicate].items():
            target = joined[:, instrument_index]
            np.copyto(target, values[:, series_index], where=np.isnan(target))
    return series[~is_duplicate].reset_index(drop=True), joined


def _build_observations(sites: pd.DataFrame, control: QualityControl, times: pd.DatetimeIndex) -> Observations:
    """Return the result of `control` by site, with the withheld values and the silent sites."""
    pm25, is_lower_bound = _average_instruments(control, len(sites))
    last_valid = _find_last_values(pm25)
    withheld = _tabulate_withheld_values(control, last_valid)
    unresolved_variables = _build_unresolved_variables(control, withheld, pm25, last_valid)

    site_indices = withheld["site_index"].to_numpy(int)
    time_indices = withheld["time_index"].to_numpy(int)
    last_received = last_valid.copy()
    np.maximum.at(last_received, site_indices, np.where(withheld["pm25"].notna(), time_indices, -1))
    is_silent = (last_received >= 0) & (sites["due_index"].to_numpy() - last_received >= SILENT_AFTER_HOURS)
    flags = withheld.assign(site=sites.index[site_indices], time_end=times[time_indices])
    return Observations(
        readings=build_readings_dataset(sites, times, pm25=pm25, lower_bound=is_lower_bound, **unresolved_variables),
        flags=flags[list(FLAG_DTYPES)].astype(FLAG_DTYPES),
        silent=pd.Series(times[last_received[is_silent]], sites.index[is_silent]),
    )


def _tabulate_withheld_values(control: QualityControl, last_valid: np.ndarray) -> pd.DataFrame:
    """Return `control.withheld` as one table, with the column `unresolved`. `last_valid` is a time index by site.

    A withheld value that may be correct is unresolved until its site sends a valid one. Its probability decays linearly
    to 0 within MAX_UNRESOLVED_HOURS of the site's first unresolved value.
    """
    key_columns = ["site_index", "time_index", "pm25", "reason"]
    withheld = pd.concat(control.withheld).drop_duplicates(key_columns).sort_values(key_columns, ignore_index=True)
    site_indices = withheld["site_index"].to_numpy(int)
    time_indices = withheld["time_index"].to_numpy(int)
    is_pending = (withheld["probability"].to_numpy() > 0) & (time_indices > last_valid[site_indices])
    first_pending = pd.Series(np.where(is_pending, time_indices, np.nan)).groupby(site_indices).transform("min")
    withheld["probability"] *= 1 - (time_indices - first_pending) / MAX_UNRESOLVED_HOURS
    withheld["unresolved"] = is_pending & (withheld["probability"] > 0)
    return withheld


def _build_unresolved_variables(
    control: QualityControl, withheld: pd.DataFrame, pm25: np.ndarray, last_valid: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the (time, site) arrays `unresolved` and `unresolved_probability` of `Observations.readings`."""
    doubtful = control.doubtful[control.doubtful["time_index"] == last_valid[control.doubtful["site_index"]]]
    doubtful = doubtful.assign(pm25=pm25[doubtful["time_index"], doubtful["site_index"]])
    unresolved = pd.concat([withheld[withheld["unresolved"]], doubtful])
    cells = unresolved["time_index"].to_numpy(int), unresolved["site_index"].to_numpy(int)
    variables = {}
    for name, column in (("unresolved", "pm25"), ("unresolved_probability", "probability")):
        variables[name] = np.full(pm25.shape, np.nan)
        np.fmax.at(variables[name], cells, unresolved[column].to_numpy(float))  # over collocated instruments
    return variables


def _average_instruments(control: QualityControl, site_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (time, site) means from the first feed that has a value, and a mask of those that are lower bounds."""
    pm25 = np.full((len(control.values), site_count), np.nan)
    is_lower_bound = np.zeros(pm25.shape, bool)
    for _, instruments in control.instruments.groupby("feed"):
        site_indices = instruments["site_index"].to_numpy()
        values = control.values[:, instruments.index]
        counts = _sum_by_site(np.isfinite(values), site_indices, site_count)
        is_used = np.isnan(pm25) & (counts > 0)
        np.divide(_sum_by_site(np.nan_to_num(values), site_indices, site_count), counts, out=pm25, where=is_used)
        time_indices, columns = np.nonzero(control.is_lower_bound[:, instruments.index])
        is_lower_bound[time_indices, site_indices[columns]] |= is_used[time_indices, site_indices[columns]]
    return pm25, is_lower_bound


def _sum_by_site(values: np.ndarray, site_indices: np.ndarray, site_count: int) -> np.ndarray:
    """Return (time, site) sums of (time, instrument) values."""
    sums = np.zeros((site_count, len(values)))
    for site_index, column in zip(site_indices, values.T, strict=True):
        sums[site_index] += column
    return sums.T


def _find_last_values(values: np.ndarray) -> np.ndarray:
    """Return the row index of each column's last finite value, or -1."""
    row_indices = np.arange(len(values), dtype=np.int32)[:, None]
    return np.where(np.isfinite(values), row_indices, -1).max(axis=0, initial=-1)
