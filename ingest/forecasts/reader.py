"""Opening a grid of any format, and reading it as hourly ug/m3 on latitude-longitude cells."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import netCDF4
lazy import xarray as xr

from smokecal.configs.base import Box
from smokecal.configs.errors import InputError
from smokecal.configs.feeds import FIRST_FIELD, ForecastSettings, GridOptions
from smokecal.configs.loading import parse_keys
from smokecal.configs.settings import RegionSettings
from smokecal.ingest.common.files import NETCDF_LOCK, is_compressed, open_bytes, read_head
from smokecal.ingest.common.grid import GLOBE, Grid
from smokecal.ingest.download.locations import MAX_LEAD_HOURS, has_lead_field
from smokecal.ingest.forecasts.errors import DECODING_ERRORS, MAX_RUN_VALUES, GridError, check_size, translate_errors
from smokecal.ingest.forecasts.formats import cdump, classic, grib, ioapi
from smokecal.ingest.forecasts.mesh import create_regridder
from smokecal.ingest.forecasts.source import GridSource
lazy from smokecal.ingest.forecasts.formats.cf import decode_values, encode_times, read_cf

SIGNATURES = (*classic.SIGNATURES, b"\x89HDF", cdump.SIGNATURE, grib.SIGNATURE)
_FEED_ONLY_KEYS = ("name", "kind", "fallbacks", "mirror", "hours", "delay")  # have no effect on reading one run
_IN_MEMORY_NAME = "The xarray object"
_ISO_FORMAT = "%Y-%m-%dT%H:%M:00Z"


def read_forecast(
    path: str | Path | xr.Dataset | xr.DataArray, bbox: Box | None = None, resolution: float | None = None, **keys: Any
) -> xr.DataArray:
    """Read the lowest layer of one forecast run as hourly means on latitude-longitude cells.

    A mean over several hours is repeated for each of them, snapshots are averaged over each hour, and a single
    snapshot keeps its valid time.

    Parameters
    ----------
    path
        A file, whose format is detected from its content; a file for each lead, as in ``"run/f{lead:02d}.grib2"``; or
        an xarray object with the coordinates and attributes that such a file would have, on any grid.
    bbox
        West, south, east and north in degrees. By default, the whole grid.
    resolution
        The cell size in degrees. By default a latitude-longitude grid keeps its cells, and any other is regridded
        conservatively to cells of about the same size.
    **keys
        The keys of ``[[forecast]]`` that control how a file is read: ``format``, ``variable``, ``units``, ``stamp``,
        ``source`` and ``domain``.

    Returns
    -------
    xarray.DataArray
        ug/m3 on (time, lat, lon), all ascending, where time is the hour's end. Missing cells and hours are NaN.
    """
    is_path = isinstance(path, str | PathLike)
    label = Path(str(path) if is_path else _IN_MEMORY_NAME)
    model = _parse_file_keys(label, keys)
    area = {"bbox": GLOBE if bbox is None else np.ravel(bbox).tolist(), "resolution": resolution}
    region = parse_keys(RegionSettings, "region", {"timezone": "UTC", **area}, label)
    if is_path:
        context = open_run(_find_run_files(label, model), model.options)
    else:
        context = _open_in_memory(path, model.options)
    with context as source:
        return read_hourly_means(source, select_grid(source, None if bbox is None else region.bbox, region.resolution))


def is_grid_file(path: Path) -> bool:
    """Return whether the file has a grid format's signature or a NetCDF suffix."""
    return read_head(path).startswith(SIGNATURES) or ".nc" in path.suffixes


def summarize_grid(path: Path, /, **keys: Any) -> dict[str, Any]:
    """Return a JSON-compatible summary of a file's native cells and steps, in ug/m3 and UTC, for `smokecal inspect`."""
    model = _parse_file_keys(path, keys)
    with open_grid(path, model.options.model_copy(update={"variable": model.variable or FIRST_FIELD})) as source:
        value_count = 0
        nonzero_count = 0
        total = 0.0
        maximum = 0.0
        for step in range(source.step_count):
            field = source.read_concentrations(step)
            values = field[~np.isnan(field)]
            value_count += values.size
            nonzero_count += int(np.count_nonzero(values))
            total += float(values.sum(dtype=float))
            maximum = max(maximum, float(values.max(initial=0)))
        mesh = source.mesh
        row_count, column_count = mesh.shape
        grid = mesh.build_grid(GLOBE)
        return {
            "format": source.format,
            "variable": source.variable,
            "variables": list(source.variables),
            "stored_units": source.units.strip(),
            "init": f"{source.init:{_ISO_FORMAT}}",
            "periods": source.step_count,
            "steps_are": "means" if source.periods.stamp else "snapshots",
            "first_hour_end": f"{source.periods.ends[0]:{_ISO_FORMAT}}",
            "last_hour_end": f"{source.periods.ends[-1]:{_ISO_FORMAT}}",
            "grid": "latitude-longitude" if mesh.regular else "projected" if mesh.crs else "curvilinear",
            "columns": column_count,
            "rows": row_count,
            "centres_bbox": [float(axis[end]) for end in (0, -1) for axis in (grid.lon, grid.lat)],
            "cell_degrees": [round(step, 6) for step in grid.spacing[::-1]],
            "mean": total / value_count if value_count else None,
            "max": maximum if value_count else None,
            "non_zero": nonzero_count,
            "missing": source.step_count * row_count * column_count - value_count,
        }


@contextmanager
def open_grid(path: Path, options: GridOptions) -> Iterator[GridSource]:
    """Yield a validated grid file. A defect, even one detected inside the block, raises InputError with the path."""
    head = read_head(path)
    if not head.startswith(SIGNATURES):
        raise InputError(
            f"{path}: this is not a GRIB2, NetCDF or HYSPLIT cdump file; it starts with {head[:12]!r}. "
            "Check the path, or download the run again."
        )
    with ExitStack() as stack:
        plain_path = stack.enter_context(_decompress(path)) if is_compressed(path) else path
        with translate_errors(path, DECODING_ERRORS), np.errstate(invalid="ignore", over="ignore"):
            if head.startswith(cdump.SIGNATURE):
                source = cdump.read_cdump(stack.enter_context(plain_path.open("rb")), options)
            elif head.startswith(grib.SIGNATURE):
                source = grib.read_grib(plain_path, options)
            else:
                if head.startswith(classic.SIGNATURES):
                    classic.check_length(plain_path)
                source = _read_dataset(stack.enter_context(_open_netcdf(plain_path)), options)
            source.validate(options)

        def read_field(step: int) -> np.ndarray:
            with translate_errors(path, DECODING_ERRORS):
                return source.read_field(step)

        with translate_errors(path):
            yield replace(source, read_field=read_field, units=options.units or source.units)


@contextmanager
def open_run(paths: Sequence[Path], options: GridOptions) -> Iterator[GridSource]:
    """Yield a run that is in one file, or in one file for each lead."""
    with ExitStack() as stack:
        sources = [stack.enter_context(open_grid(path, options)) for path in paths]
        yield GridSource.concatenate(sources) if len(sources) > 1 else sources[0]


def select_grid(source: GridSource, box: Box | None, resolution: float | None) -> Grid:
    """Return the cells within `box` to read `source` on. Raises GridError if there are none or too many."""
    grid = source.mesh.build_grid(box, resolution)
    if not grid.size:
        raise build_outside_error(source, box)
    check_size(1, *grid.shape)
    return grid


def build_outside_error(source: GridSource, box: Box | None) -> GridError:
    """Return the error for a `box` that contains no cell of `source`."""
    bounds = ", ".join(f"{edge:.2f}" for edge in source.mesh.bounds)
    return GridError(
        f"the region {list(box or ())} lies outside the grid, or between its centers; its cells span [{bounds}]. "
        "Check [region] bbox: west, south, east, north"
    )


def create_step_reader(source: GridSource, grid: Grid, weights_directory: Path | None) -> Callable[[int], np.ndarray]:
    """Return a function from a step's index to its (lat, lon) concentrations on `grid`, in ug/m3."""
    regridder = create_regridder(source.mesh, grid, weights_directory)
    return lru_cache(maxsize=2)(lambda step: regridder(source.read_concentrations(step, regridder.window)))


def read_hourly_means(
    source: GridSource, grid: Grid, weights_directory: Path | None = None, hours: slice = slice(None)
) -> xr.DataArray:
    """Return `source` in ug/m3 on (time, lat, lon), as `read_forecast` does, but only the positions `hours` of time."""
    weights = source.periods.compute_hour_weights()
    all_times = pd.date_range(min(weights), max(weights), freq="h", unit="ns")
    check_size(len(all_times), *grid.shape)
    times = all_times[hours]
    read_step = create_step_reader(source, grid, weights_directory)
    values = np.empty((len(times), *grid.shape), np.float32)
    for time, field in zip(times, values, strict=True):
        field[:] = 0 if time in weights else np.nan
        for step, weight in weights.get(time, {}).items():
            field += read_step(step) if weight == 1 else np.float32(weight) * read_step(step)
    if len(times) == len(all_times) and all(np.isnan(field).all() for field in values):
        raise GridError("every value is missing. Download the run again once it has finished")
    coordinates = {"time": times, "lat": grid.lat, "lon": grid.lon}
    return xr.DataArray(values, coordinates, name="pm25", attrs={"units": "ug m-3", "init": source.init.isoformat()})


def _parse_file_keys(path: Path, keys: dict[str, Any]) -> ForecastSettings:
    if unused := [key for key in _FEED_ONLY_KEYS if key in keys]:
        raise InputError(f"{path}: [forecast] {unused[0]} has no effect on reading one run. Remove it.")
    return parse_keys(
        ForecastSettings, "forecast", {"path": str(path) if has_lead_field(str(path)) else "run", **keys}, path
    )


def _find_run_files(path: Path, model: ForecastSettings) -> list[Path]:
    if not has_lead_field(str(path)):
        return [path]
    lead_paths = (Path(model.format_location(model.path, datetime.min, lead)) for lead in range(MAX_LEAD_HOURS + 1))
    if paths := [lead_path for lead_path in lead_paths if lead_path.is_file()]:
        return paths
    raise InputError(f"{path}: no file has such a name. Check the path, and write the run's start in it.")


def _read_dataset(dataset: xr.Dataset, options: GridOptions) -> GridSource:
    dataset = decode_values(dataset)
    return ioapi.read_ioapi(dataset, options) if ioapi.is_ioapi(dataset) else read_cf(dataset, options)


@contextmanager
def _open_in_memory(data: object, options: GridOptions) -> Iterator[GridSource]:
    if not isinstance(data, xr.Dataset | xr.DataArray):
        raise InputError(f"path must be a file name or an xarray Dataset or DataArray, not {type(data).__name__}.")
    init = data.attrs.get("init")  # as `read_forecast` sets it
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=str(data.name or "pm25"))
        options = options.model_copy(update={"variable": options.variable or str(*data.data_vars)})
    with translate_errors(_IN_MEMORY_NAME):
        try:
            source = _read_dataset(encode_times(data), options)
            source.validate(options)
            reference_time = source.reference_time if init is None else pd.Timestamp(init)
        except DECODING_ERRORS as error:
            raise GridError(f"its coordinates or attributes cannot be interpreted ({error}). Correct them") from None
        yield replace(source, units=options.units or source.units, reference_time=reference_time)


@contextmanager
def _open_netcdf(path: Path) -> Iterator[xr.Dataset]:
    """Yield a file as an undecoded, lazy dataset. The NetCDF lock is held until the block ends."""
    with NETCDF_LOCK, netCDF4.Dataset(path.absolute()) as file:
        for dimension in file.dimensions.values():  # before xarray loads the index coordinates
            check_size(1, 1, max(len(dimension), 1))
        yield xr.open_dataset(xr.backends.NetCDF4DataStore(file), engine="store", decode_cf=False, cache=False)


@contextmanager
def _decompress(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="smokecal-") as directory:
        plain_path = Path(directory, "grid")
        with open_bytes(path, 4 * MAX_RUN_VALUES) as source, plain_path.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield plain_path
