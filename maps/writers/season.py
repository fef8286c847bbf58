"""The files of a past period, written one day at a time: `season.nc`, `exposure.csv` and `exposure_draws.parquet`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import ndtri

from smokecal.calibrate.aggregation import DAILY_EXCEEDANCE, summarize_draws
from smokecal.calibrate.exposure.analysis import StudyUnits
from smokecal.calibrate.exposure.smoke import PLUME_DENSITIES, AttributedDistribution, SmokeAttribution
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import SECONDS_PER_DAY
from smokecal.ingest.common.executors import run_in_threads
from smokecal.ingest.common.files import write_atomically
from smokecal.ingest.common.grid import Grid
from smokecal.maps import netcdf
from smokecal.maps.captions import format_data_credits
from smokecal.maps.issue import Provenance
from smokecal.maps.localization import ENGLISH
from smokecal.maps.netcdf import PM25_ATTRIBUTES, GridVariable
from smokecal.maps.outlook.tables import get_percentile_levels, summarize_daily_draws
from smokecal.maps.writers.tables import append_csv, format_product_table

SEASON_FILENAME = "season.nc"
SUMMARY = "Each hour is estimated from later monitor readings as well as earlier ones: this is not a forecast."
SMOKE_ATTRIBUTES = {"units": "ug m-3", "comment": "See the attribute smoke_definition. NaN where its input is missing."}
HOURLY_SMOKE_VARIABLES = {"pm25_smoke": GridVariable("part of the median PM2.5 attributed to smoke", SMOKE_ATTRIBUTES)}
DAILY_VARIABLES = {
    "pm25_daily": GridVariable("mean PM2.5 of the local day, posterior median", PM25_ATTRIBUTES),
    "pm25_daily_mean": GridVariable("mean PM2.5 of the local day, posterior mean", PM25_ATTRIBUTES),
    "pm25_daily_percentile": GridVariable("mean PM2.5 of the local day, percentiles", PM25_ATTRIBUTES, ("percentile",)),
    "pm25_daily_smoke": GridVariable("part of pm25_daily attributed to smoke", SMOKE_ATTRIBUTES),
    "pm25_daily_smoke_percentile": GridVariable(
        "percentiles of the daily smoke PM2.5", SMOKE_ATTRIBUTES, ("percentile",)
    ),
    "smoke_day": GridVariable("1 for a smoke day, 0 for none, NaN if unknown", {"units": "1"}),
    DAILY_EXCEEDANCE: GridVariable(DAILY_EXCEEDANCE, {"units": "1"}, ("threshold",)),
}
DAILY_SIGNIFICANT_BITS = 12  # more than for hours, because studies use the days and they take little space

EXPOSURE_FILENAME = "exposure.csv"
DRAWS_FILENAME = "exposure_draws.parquet"
UNIT_COLUMNS = ["kind", "id", "name", "latitude", "longitude", "weighting", "coverage", "population"]
KEY_COLUMNS = ["kind", "id", "date"]
CONCENTRATION_COLUMNS = ["pm25", "pm25_smoke"]
DRAWS_SCHEMA = pa.schema(
    {
        **dict.fromkeys(KEY_COLUMNS, pa.dictionary(pa.int32(), pa.string())),
        "draw": pa.int16(),
        **dict.fromkeys(CONCENTRATION_COLUMNS, pa.float32()),
    },
    {"smokecal_draws": "1"},
)
ROW_GROUP_SIZE = 1_000_000
DRAW_SIGNIFICANT_BITS = 12
# A place's statistics come from evenly spaced quantiles of its distribution, which have no Monte Carlo error.
STRATIFIED_RANKS = xr.DataArray(ndtri(np.clip(np.linspace(0, 1, 201), 0.001, 0.999)).astype(np.float32), dims="draw")


@dataclass(frozen=True)
class SeasonWriter:
    """Appends hours and days to an open season, each in chronological order."""

    path: Path
    settings: Settings

    def append_hours(self, hours: xr.Dataset) -> None:
        """Append `log_quantile`, and `pm25_raw` and `pm25_smoke` in ug/m3, on (time, lat, lon)."""
        with netcdf.open_netcdf(self.path, "a") as file:
            start = len(file.dimensions["time"])
            times = pd.DatetimeIndex(hours.time.values)
            if any(not np.array_equal(file[axis][:], hours[axis]) for axis in ("lat", "lon")):
                raise ValueError("hours must have the lat and lon with which the season was created")
            if start and netcdf.to_epoch_seconds(times)[0] <= file["time"][-1]:
                raise ValueError(f"hours must be appended in order, but {times[0]} is not after the last one written")
            netcdf.write_hours(file, hours, self.settings.output, start)
            file["pm25_smoke"][start:] = netcdf.round_pm25(hours["pm25_smoke"], netcdf.MEDIAN_BITS)

    def append_day(self, date: pd.Timestamp, hour_count: int, cells: AttributedDistribution) -> None:
        """Append `DAILY_VARIABLES` for one local date, from its distribution at the cells in row-major order."""
        total, attribution = cells
        output = self.settings.output
        median = total.median().to_numpy()
        percentiles = np.array([total.quantile(percentile / 100) for percentile in output.percentiles])
        smoke = attribution.compute_smoke(median)
        concentrations: dict[str, ArrayLike] = {
            "pm25_daily": median,
            "pm25_daily_mean": total.mean(),
            "pm25_daily_percentile": percentiles,
            "pm25_daily_smoke": smoke,
            "pm25_daily_smoke_percentile": attribution.compute_smoke(percentiles),
        }
        fields = {name: netcdf.round_pm25(values, DAILY_SIGNIFICANT_BITS) for name, values in concentrations.items()}
        fields["smoke_day"] = attribution.classify_smoke_days(smoke)
        exceedance = [total.exceedance(threshold) for threshold in netcdf.get_thresholds(output)]
        fields[DAILY_EXCEEDANCE] = netcdf.quantize(exceedance, 2**10)
        seconds = netcdf.to_epoch_seconds(pd.DatetimeIndex([date]))[0]
        with netcdf.open_netcdf(self.path, "a") as file:
            index = len(file.dimensions["day"])
            file["day"][index] = seconds
            file["day_bnds"][index] = (seconds, seconds + SECONDS_PER_DAY)
            file["hours_in_day"][index] = hour_count
            for name, values in fields.items():
                file[name][..., index, :, :] = values.reshape(*values.shape[:-1], *file[name].shape[-2:])

    def append_warnings(self, warnings: Sequence[str]) -> None:
        """Add lines to the global attribute `warnings`."""
        if warnings:
            with netcdf.open_netcdf(self.path, "a") as file:
                file.warnings = "\n".join([*getattr(file, "warnings", "").splitlines(), *warnings])


@contextmanager
def open_season_writer(
    directory: Path, grid: Grid, settings: Settings, provenance: Provenance, smoke_definition: str
) -> Iterator[SeasonWriter]:
    """Create `season.nc` in `directory`. It replaces any existing file only if the block ends without an error."""
    output = settings.output
    attributes = {
        "summary": SUMMARY,
        "acknowledgment": format_data_credits(provenance, settings),
        "smoke_definition": smoke_definition,
    }
    day_rule = ENGLISH.format_phrase(f"days_{output.local_day}")
    day_attributes = {
        "standard_name": "time",
        "long_name": "local date",
        "bounds": "day_bnds",
        "comment": f"{day_rule} Dates and bounds are local to {settings.region.timezone}.",
    }
    with write_atomically(directory / SEASON_FILENAME) as temporary_path:
        with netcdf.open_netcdf(temporary_path, "w") as file:
            netcdf.write_global_attributes(file, "Best estimate of past PM2.5", output, provenance, **attributes)
            netcdf.add_coordinates(file, xr.Dataset(coords={"lat": grid.lat, "lon": grid.lon}), output, None)
            file.createDimension("day", None)
            netcdf.add_variable(file, "day", "i8", ("day",), **day_attributes, **netcdf.TIME_ATTRIBUTES)
            netcdf.add_variable(file, "day_bnds", "i8", ("day", "bnds"))
            netcdf.add_variable(file, "hours_in_day", "i4", ("day",), long_name="hours in the daily mean", units="1")
            netcdf.add_grid_variables(file, netcdf.HOURLY_VARIABLES | HOURLY_SMOKE_VARIABLES, "time")
            netcdf.add_grid_variables(file, DAILY_VARIABLES, "day")
        yield SeasonWriter(temporary_path, settings)


class ExposureDay(NamedTuple):
    """One day's rows of `exposure.csv`, the (draw, unit) totals in ug/m3 behind them, and their attribution."""

    table: pd.DataFrame
    total: np.ndarray
    attribution: SmokeAttribution


def build_unit_table(units: StudyUnits, zone_table: pd.DataFrame) -> pd.DataFrame:
    """Return `UNIT_COLUMNS` for the places, the groups and the zones."""
    names = units.group_totals.index
    latitude, longitude = (units.average_groups(values).round(5) for values in units.place_positions)
    groups = pd.DataFrame({"kind": "group", "id": names, "name": names, "latitude": latitude, "longitude": longitude})
    if "population" in units.places:
        groups = groups.assign(weighting="population", population=units.group_totals.to_numpy())
    else:
        groups = groups.assign(weighting="equal")
    tables = [table for table in (units.places, groups, zone_table) if len(table)]
    return pd.concat(tables or [units.places], ignore_index=True).reindex(columns=UNIT_COLUMNS)


def summarize_exposure(
    labels: pd.DataFrame,
    units: StudyUnits,
    places: AttributedDistribution,
    cells: AttributedDistribution,
    ranks: np.ndarray,
    settings: Settings,
) -> ExposureDay:
    """Return one day's draws, and `labels` (a row for each unit) joined with their statistics.

    `ranks` are (draw, position) normal scores at `units.rank_positions`.
    """
    total = units.draw_totals(places.total, cells.total, ranks)
    area_attribution = units.attribute_areas(places, cells)

    def summarize_places(chunk: slice) -> dict[str, np.ndarray]:
        quantiles = places.total.isel(place=chunk).sample(STRATIFIED_RANKS).to_numpy()
        return _summarize_units(quantiles, places.attribution.select_locations(chunk), settings)

    statistics = units.map_place_chunks(summarize_places)
    statistics.append(_summarize_units(total[:, len(units.places) :], area_attribution, settings))
    table = labels.assign(**{name: np.concatenate([part[name] for part in statistics]) for name in statistics[0]})
    attribution = places.attribution.append_locations(area_attribution)
    return ExposureDay(table.astype({"smoke_day": "boolean"}), total, attribution)


def label_plumes(density: np.ndarray) -> dict[str, pd.Series]:
    """Return the columns `hms_plume` and `smoke_day_hms` for `compute_plume_density`; both are missing where it is."""
    indices = pd.Series(density)
    return {
        "hms_plume": indices.map(dict(enumerate(PLUME_DENSITIES))).astype(object),
        "smoke_day_hms": indices.clip(upper=1).astype("boolean"),
    }


def _summarize_units(total: np.ndarray, attribution: SmokeAttribution, settings: Settings) -> dict[str, np.ndarray]:
    smoke = attribution.compute_smoke(total)
    smoke_columns = summarize_draws(smoke, get_percentile_levels(settings), "pm25_smoke")
    smoke_day = attribution.classify_smoke_days(smoke_columns["pm25_smoke"])
    return {
        **summarize_daily_draws(total, settings),
        **smoke_columns,
        "pm25_background": attribution.background,
        "smoke_day": smoke_day,
        "p_smoke_day": np.where(np.isnan(smoke_day), np.nan, attribution.exceeds_threshold(smoke).mean(axis=0)),
    }


@dataclass(frozen=True)
class ExposureWriter:
    """Appends days to the table and, if `draw_count` is positive, their first draws to the Parquet file."""

    table_path: Path
    parquet_writer: pq.ParquetWriter | None
    draw_count: int
    settings: Settings
    provenance: Provenance

    def append_day(self, day: ExposureDay) -> None:
        """Append to both files at once. The Parquet writer releases the GIL, which the CSV writer holds."""
        table = format_product_table(day.table, self.settings, self.provenance)
        run_in_threads(partial(append_csv, table, self.table_path), partial(self._append_draws, day))

    def _append_draws(self, day: ExposureDay) -> None:
        if self.parquet_writer is None:
            return
        chunk_size = max(ROW_GROUP_SIZE // self.draw_count, 1)
        for start in range(0, len(day.table), chunk_size):
            chunk = slice(start, start + chunk_size)
            units = day.table.iloc[chunk]
            total = day.total[: self.draw_count, chunk]
            smoke = day.attribution.select_locations(chunk).compute_smoke(total)
            columns = [
                *(self._repeat_labels(units[name]) for name in KEY_COLUMNS),
                np.tile(np.arange(self.draw_count, dtype=np.int16), len(units)),
                *(netcdf.round_pm25(values.T.ravel(), DRAW_SIGNIFICANT_BITS) for values in (total, smoke)),
            ]
            self.parquet_writer.write_table(pa.table(columns, schema=DRAWS_SCHEMA))

    def _repeat_labels(self, labels: pd.Series) -> pa.DictionaryArray:
        codes, uniques = pd.factorize(labels)
        indices = np.repeat(codes.astype(np.int32), self.draw_count)
        return pa.DictionaryArray.from_arrays(indices, pa.array(uniques.tolist(), pa.string()), safe=False)


@contextmanager
def open_exposure_writer(
    directory: Path, draw_count: int, settings: Settings, provenance: Provenance
) -> Iterator[ExposureWriter]:
    """Create the files in `directory`. They replace any existing ones only if the block ends without an error."""
    with ExitStack() as stack:
        table_path = stack.enter_context(write_atomically(directory / EXPOSURE_FILENAME))
        table_path.touch()
        parquet_writer = None
        if draw_count:
            parquet_writer = pq.ParquetWriter(
                stack.enter_context(write_atomically(directory / DRAWS_FILENAME)),
                DRAWS_SCHEMA,
                compression="zstd",
                write_statistics=["date"],
                use_dictionary=[*KEY_COLUMNS, "draw"],
                use_byte_stream_split=CONCENTRATION_COLUMNS,
            )
            stack.enter_context(parquet_writer)
        yield ExposureWriter(table_path, parquet_writer, draw_count, settings, provenance)
        if not table_path.stat().st_size:
            append_csv(pd.DataFrame(columns=[*UNIT_COLUMNS, "date"]), table_path)
