"""The writer of calibrated.nc, and the CF layout that it shares with season.nc."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, cast

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from smokecal.calibrate import quantile_function
from smokecal.calibrate.distribution import KNOT
from smokecal.configs.base import sanitize_text
from smokecal.configs.settings import OutputSettings, Settings
from smokecal.ingest.common.executors import compute_graph, map_tiles, run_in_threads
from smokecal.ingest.common.files import NETCDF_LOCK
from smokecal.ingest.common.grid import Window
from smokecal.maps.aqi import AQI_TABLES, get_thresholds
from smokecal.maps.captions import format_data_credits, get_forecaster_note
from smokecal.maps.issue import ISO_TIME_FORMAT, Issue, Provenance
from smokecal.maps.localization import ENGLISH

FORMAT_VERSION = 1
PM25_ATTRIBUTES = {"standard_name": "mass_concentration_of_pm2p5_ambient_aerosol_particles_in_air", "units": "ug m-3"}
TIME_ATTRIBUTES = {"units": "seconds since 1970-01-01 00:00:00", "calendar": "standard"}
CRS_ATTRIBUTES: dict[str, Any] = {
    "grid_mapping_name": "latitude_longitude",
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
    "longitude_of_prime_meridian": 0.0,
    # GDAL identifies the datum only from the WKT.
    "crs_wkt": 'GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],'
    'UNIT["degree",0.0174532925199433],AUTHORITY["EPSG","4326"]]',
}
EXCEEDANCE = "probability_of_pm25_above_threshold"
MEDIAN_BITS = 8  # significant bits of the median and the raw forecast
PERCENTILE_BITS = 6  # significant bits of the mean and the percentiles
ROUNDING_OFFSET = np.float32(4)  # ug/m3; limits the absolute precision of low concentrations
STEPS_PER_UNIT = 64  # of probabilities and log-scale variables
MAX_TABULATED_RANK = 3  # beyond it a stored probability is 0 or 1
RANK_STEPS_PER_UNIT = 4096
POINT_CHUNK_SIZE = 2**15  # small enough for the CPU cache, and large enough that threads rarely wait for the GIL
FILL_VALUE = np.float32(-9999)
MAX_SMALL_GRID_VALUES = 4_000_000  # hours times cells
SMALL_CHUNK_SIDE = 22  # cells; chunks that span all hours make a small grid's file a quarter smaller
SMALL_TILE_SHAPE = (2 * SMALL_CHUNK_SIDE, 3 * SMALL_CHUNK_SIDE)
LARGE_TILE_SHAPE = (128, 128)
SLAB_SIZE = 500_000  # values per variable that `write_hours` computes and compresses at once


@dataclass(frozen=True)
class GridVariable:
    """The metadata of a variable on (*leading, time or day, lat, lon)."""

    long_name: str
    attributes: dict[str, str]
    leading: tuple[str, ...] = ()


HOURLY_VARIABLES = {
    "pm25": GridVariable("calibrated PM2.5, predictive median", PM25_ATTRIBUTES),
    "pm25_mean": GridVariable("calibrated PM2.5, predictive mean", PM25_ATTRIBUTES),
    "pm25_raw": GridVariable("uncalibrated smoke forecast; missing where no run covers", PM25_ATTRIBUTES),
    "pm25_percentile": GridVariable("calibrated PM2.5, predictive percentiles", PM25_ATTRIBUTES, ("percentile",)),
    EXCEEDANCE: GridVariable(EXCEEDANCE, {"units": "1"}, ("threshold",)),
    "log_mean": GridVariable("predictive mean of log(1 + PM2.5 in ug m-3)", {"units": "1"}),
    "log_sd": GridVariable("predictive standard deviation of log(1 + PM2.5 in ug m-3)", {"units": "1"}),
}


def create_calibrated(issue: Issue, settings: Settings, path: Path) -> None:
    """Create calibrated.nc at `path`, with everything but the values that `write_tile` stores."""
    note = get_forecaster_note(issue, settings)
    credits = format_data_credits(issue.provenance, settings)
    with open_netcdf(path, "w") as file:
        _define_forecast(file, issue.issue_time, issue.grid, issue.provenance, settings.output, note, credits)


def write_tile(path: Path, window: Window, fields: dict[str, np.ndarray]) -> None:
    """Store the result of `compute_hourly_variables` for the rows and columns `window` in the file at `path`."""
    with open_netcdf(path, "a") as file:
        for name, values in fields.items():
            file[name].set_var_chunk_cache(size=1)
            file[name][..., *window] = values


def build_calibrated_dataset(
    issue_time: pd.Timestamp, grid: xr.Dataset, provenance: Provenance, output: OutputSettings | None = None
) -> xr.Dataset:
    """Return the Dataset that calibrated.nc would contain, without writing a file. `grid` is as in `Issue`."""
    output = output or OutputSettings()
    with NETCDF_LOCK, netCDF4.Dataset("calibrated.nc", "w", memory=0) as file:
        _define_forecast(file, issue_time, grid, provenance, output, output.note, format_data_credits(provenance))
        dataset = xr.open_dataset(xr.backends.NetCDF4DataStore(file), decode_timedelta=False)
        for name in HOURLY_VARIABLES:
            dataset[name].data = np.empty(dataset[name].shape, np.float32)
        dataset.load().set_close(None)
    scores = grid[KNOT].to_numpy()

    def fill_tile(window: Window, tiles: dict[str, np.ndarray]) -> None:
        for name, values in compute_hourly_variables(scores, tiles["log_quantile"], tiles["pm25_raw"], output).items():
            dataset.variables[name].data[..., *window] = np.where(values == FILL_VALUE, np.nan, values)

    arrays = {name: grid[name] for name in ("log_quantile", "pm25_raw")}
    compute_graph(map_tiles(fill_tile, arrays, get_tile_shape(*grid["pm25_raw"].shape)))
    return dataset


def get_tile_shape(hour_count: int, row_count: int, column_count: int) -> tuple[int, int]:
    """Return the shape of the tiles in which a grid is computed. Each consists of whole chunks of the file."""
    return SMALL_TILE_SHAPE if hour_count * row_count * column_count <= MAX_SMALL_GRID_VALUES else LARGE_TILE_SHAPE


def to_epoch_seconds(times: pd.DatetimeIndex) -> np.ndarray:
    """Return naive UTC `times` as int64 seconds since 1970."""
    return times.to_numpy("datetime64[s]").astype(np.int64)


@contextmanager
def open_netcdf(path: Path, mode: Literal["w", "a"]) -> Iterator[netCDF4.Dataset]:
    """Open a file for writing under NETCDF_LOCK. HDF5 write failures, such as a full disk, are raised as OSError."""
    try:
        with NETCDF_LOCK, netCDF4.Dataset(path, mode) as file:
            yield file
    except RuntimeError as error:
        if not str(error).startswith("NetCDF: HDF error"):
            raise
        raise OSError(f"Writing a NetCDF file in {path.parent} failed ({error}). The disk may be full.") from error


def write_global_attributes(
    file: netCDF4.Dataset, title: str, output: OutputSettings, provenance: Provenance, **attributes: str
) -> None:
    """Write the CF and provenance attributes, and those of `attributes` that are not empty."""
    source = f"smokecal {version('smokecal')}"
    runs = (f"{name} {init_time:{ISO_TIME_FORMAT}}" for name, init_time in provenance.models.items())
    optional = {
        "institution": output.agency,
        "forecast_models": ", ".join(runs),
        "warnings": "\n".join(provenance.warnings),
        "forecast_init": "" if provenance.forecast_init is None else f"{provenance.forecast_init:{ISO_TIME_FORMAT}}",
        **provenance.details,
        **attributes,
    }
    made_at = f"{provenance.made_at:{ISO_TIME_FORMAT}}"
    file.setncatts({name: sanitize_text(value) for name, value in optional.items() if value})
    file.setncatts(
        {
            "Conventions": "CF-1.9",
            "title": f"{title} (simulated data)" if provenance.simulated else title,
            "source": source,
            "history": f"{made_at} written by {source}",
            "comment": ENGLISH.format_phrase("simulated" if provenance.simulated else "preliminary"),
            "date_created": made_at,
            "mode": provenance.mode,
            "aqi_table": AQI_TABLES[output.aqi_table].label,
            "format_version": np.int32(FORMAT_VERSION),
        }
    )


def add_variable(
    file: netCDF4.Dataset, name: str, dtype: str, dimensions: tuple[str, ...], values: Any = None, **attributes: Any
) -> None:
    """Create an uncompressed variable, such as a coordinate, and store `values` if they are given."""
    variable = file.createVariable(name, dtype, dimensions)
    variable.setncatts(attributes)
    if values is not None:
        variable[...] = values


def add_coordinates(file: netCDF4.Dataset, grid: xr.Dataset, output: OutputSettings, hour_count: int | None) -> None:
    """Create the dimensions and coordinates of the hourly variables. Time is unlimited if `hour_count` is None."""
    thresholds = get_thresholds(output)
    sizes = {"time": hour_count, "bnds": 2, "percentile": len(output.percentiles), "threshold": len(thresholds)}
    for name, size in (sizes | {"lat": grid.sizes["lat"], "lon": grid.sizes["lon"]}).items():
        file.createDimension(name, size)
    time = {"standard_name": "time", "long_name": "end of the hour", "axis": "T", "bounds": "time_bnds"}
    add_variable(file, "time", "i8", ("time",), **time, **TIME_ATTRIBUTES)
    add_variable(file, "time_bnds", "i8", ("time", "bnds"))
    add_variable(
        file, "lat", "f8", ("lat",), grid.lat.values, standard_name="latitude", units="degrees_north", axis="Y"
    )
    add_variable(
        file, "lon", "f8", ("lon",), grid.lon.values, standard_name="longitude", units="degrees_east", axis="X"
    )
    add_variable(file, "percentile", "f8", ("percentile",), output.percentiles, long_name="percentile", units="%")
    threshold = {"spp__relative_to_threshold": "greater_than_or_equal_to", **PM25_ATTRIBUTES}
    add_variable(file, "threshold", "f8", ("threshold",), thresholds, **threshold)
    add_variable(file, "crs", "i4", (), 0, **CRS_ATTRIBUTES)


def add_grid_variables(
    file: netCDF4.Dataset, variables: dict[str, GridVariable], time_dimension: str, **attributes: str
) -> None:
    """Create compressed variables on (`time_dimension`, lat, lon).

    A chunk is one map if time is unlimited, all steps of a small square in a small grid, and else one step of a tile.
    """
    step_count, *shape = (len(file.dimensions[name]) for name in (time_dimension, "lat", "lon"))
    is_small = step_count > 0 and get_tile_shape(step_count, *shape) == SMALL_TILE_SHAPE
    if is_small:
        chunk_shape = (step_count, *np.minimum(shape, SMALL_CHUNK_SIDE))
    else:
        chunk_shape = (1, *(np.minimum(shape, LARGE_TILE_SHAPE) if step_count else shape))
    for name, metadata in variables.items():
        variable = file.createVariable(
            name,
            "f4",
            (*metadata.leading, time_dimension, "lat", "lon"),
            compression="zlib",
            complevel=1,
            shuffle=True,
            chunksizes=(*[1] * len(metadata.leading), *chunk_shape),
            fill_value=FILL_VALUE if name == "pm25_raw" else False,
        )
        variable.set_var_chunk_cache(size=1)  # each chunk is written once and whole, so a cache only costs memory
        variable.setncatts({"long_name": metadata.long_name, "grid_mapping": "crs"} | metadata.attributes | attributes)
        if "standard_name" in metadata.attributes:
            variable.cell_methods = f"{time_dimension}: mean"


def write_hours(file: netCDF4.Dataset, grid: xr.Dataset, output: OutputSettings, start: int = 0) -> None:
    """Compute HOURLY_VARIABLES from `grid` and store them from time index `start` on.

    One slab of hours is compressed while the next is computed.
    """
    hour_count = grid.sizes["time"]
    _write_times(file, grid, start)
    slab_hours = max(SLAB_SIZE // (grid.sizes["lat"] * grid.sizes["lon"]), 1)
    scores = grid[KNOT].to_numpy()
    knots = grid["log_quantile"].transpose(KNOT, ...).to_numpy()
    raw = grid["pm25_raw"].to_numpy()

    def compute_slab(offset: int) -> dict[str, np.ndarray]:
        hours = slice(offset, offset + slab_hours)
        return compute_hourly_variables(scores, knots[:, hours], raw[hours], output) if offset < hour_count else {}

    def store_slab(offset: int, slab: dict[str, np.ndarray]) -> None:
        for name, values in slab.items():
            file[name][..., start + offset : start + offset + values.shape[-3], :, :] = values

    slab = compute_slab(0)
    for offset in range(0, hour_count, slab_hours):
        results = run_in_threads(partial(store_slab, offset, slab), partial(compute_slab, offset + slab_hours))
        slab = cast(dict[str, np.ndarray], results[1])


def compute_hourly_variables(
    scores: np.ndarray, knots: np.ndarray, raw: np.ndarray, output: OutputSettings
) -> dict[str, np.ndarray]:
    """Return HOURLY_VARIABLES as they are stored, from (knot, time, lat, lon) log quantiles and `raw` in ug/m3."""
    flat_knots = knots.reshape(len(knots), -1)
    flat_raw = raw.reshape(-1)
    leading_sizes = {"percentile": len(output.percentiles), "threshold": len(get_thresholds(output))}
    fields = {
        name: np.empty((*map(leading_sizes.__getitem__, variable.leading), raw.size), np.float32)
        for name, variable in HOURLY_VARIABLES.items()
    }
    for start in range(0, raw.size, POINT_CHUNK_SIZE):
        chunk = slice(start, start + POINT_CHUNK_SIZE)
        chunk_knots = np.ascontiguousarray(flat_knots[:, chunk], np.float32)
        for name, values in _compute_statistics(scores, chunk_knots, flat_raw[chunk], output).items():
            fields[name][..., chunk] = values
    return {name: values.reshape(*values.shape[:-1], *raw.shape) for name, values in fields.items()}


def _compute_statistics(
    scores: np.ndarray, knots: np.ndarray, raw: np.ndarray, output: OutputSettings
) -> dict[str, np.ndarray]:
    """Return HOURLY_VARIABLES on (..., point), from float32 (knot, point) log quantiles."""
    if not np.isfinite(knots).all():
        raise ValueError("log_quantile has values that are not finite, so nothing was published")
    weights = quantile_function.compute_hat_weights(scores, ndtri(np.array([50, *output.percentiles]) / 100))
    quantiles = np.expm1((weights.astype(np.float32) @ knots).clip(0, np.inf))
    median = round_pm25(quantiles[0], MEDIAN_BITS)
    percentiles = round_pm25(quantiles[1:], PERCENTILE_BITS)
    for level, values in zip(output.percentiles, percentiles, strict=True):
        # A percentile is rounded more coarsely than the median, and must not cross it.
        values[:] = median if level == 50 else (np.minimum if level < 50 else np.maximum)(values, median)
    log_thresholds = np.log1p(get_thresholds(output)).astype(np.float32)[:, None]
    ranks = quantile_function.compute_ranks(scores, knots, log_thresholds)
    table_indices = ((ranks + MAX_TABULATED_RANK) * RANK_STEPS_PER_UNIT + 0.5).astype(np.intp)
    return {
        "pm25": median,
        "pm25_mean": round_pm25(quantile_function.compute_mean(scores, knots), PERCENTILE_BITS),
        "pm25_raw": np.where(np.isfinite(raw), round_pm25(raw, MEDIAN_BITS), FILL_VALUE),
        "pm25_percentile": percentiles,
        EXCEEDANCE: _tabulate_exceedance().take(table_indices, mode="clip"),
        "log_mean": quantize(quantile_function.compute_log_mean(scores, knots)),
        "log_sd": np.maximum(quantize(quantile_function.compute_log_sd(scores, knots)), 1 / STEPS_PER_UNIT),
    }


@cache
def _tabulate_exceedance() -> np.ndarray:
    """Return the stored P(Z > rank) at evenly spaced ranks. A lookup is ten times as fast as `ndtr`."""
    last_step = MAX_TABULATED_RANK * RANK_STEPS_PER_UNIT
    return quantize(ndtr(-np.arange(-last_step, last_step + 1) / RANK_STEPS_PER_UNIT))


def round_pm25(pm25: ArrayLike, significant_bits: int) -> np.ndarray:
    """Return float32 concentrations with ROUNDING_OFFSET + pm25 rounded to `significant_bits`, for compression."""
    bits = (np.asarray(pm25, np.float32) + ROUNDING_OFFSET).view(np.uint32)
    dropped_bits = 24 - significant_bits
    return ((bits + (1 << dropped_bits - 1)) >> dropped_bits << dropped_bits).view(np.float32) - ROUNDING_OFFSET


def quantize(values: ArrayLike, steps_per_unit: int = STEPS_PER_UNIT) -> np.ndarray:
    """Return float32 `values` rounded to multiples of 1 / `steps_per_unit`, which must be a power of two."""
    return np.rint(np.asarray(values, np.float32) * steps_per_unit) / steps_per_unit + 0  # adding 0 turns -0 into 0


def _define_forecast(
    file: netCDF4.Dataset,
    issue_time: pd.Timestamp,
    grid: xr.Dataset,
    provenance: Provenance,
    output: OutputSettings,
    note: str,
    credits: str,
) -> None:
    reference_time = to_epoch_seconds(pd.DatetimeIndex([issue_time]))[0]
    leads = to_epoch_seconds(pd.DatetimeIndex(grid.time.values)) - reference_time
    title = "Calibrated PM2.5 forecast"
    write_global_attributes(file, title, output, provenance, forecaster_note=note, acknowledgment=credits)
    file.issue_time = f"{issue_time:{ISO_TIME_FORMAT}}"
    add_coordinates(file, grid, output, len(leads))
    reference = {"standard_name": "forecast_reference_time", "long_name": "issue time"}
    add_variable(file, "forecast_reference_time", "i8", (), reference_time, **reference, **TIME_ATTRIBUTES)
    period = {"standard_name": "forecast_period", "units": "seconds", "bounds": "forecast_period_bnds"}
    add_variable(file, "forecast_period", "i4", ("time",), leads, **period)
    add_variable(file, "forecast_period_bnds", "i4", ("time", "bnds"), np.column_stack([leads - 3600, leads]))
    add_grid_variables(file, HOURLY_VARIABLES, "time", coordinates="forecast_reference_time forecast_period")
    _write_times(file, grid, 0)


def _write_times(file: netCDF4.Dataset, grid: xr.Dataset, start: int) -> None:
    hour_ends = to_epoch_seconds(pd.DatetimeIndex(grid.time.values))
    file["time"][start : start + len(hour_ends)] = hour_ends
    file["time_bnds"][start : start + len(hour_ends)] = np.column_stack([hour_ends - 3600, hour_ends])
