"""Runs on disk: the store of downloaded and overwritten runs, and the index of every run's header."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
lazy import netCDF4
lazy import xarray as xr

from smokecal.configs.base import Box
from smokecal.configs.errors import InputError
from smokecal.configs.feeds import ForecastKind, GridOptions
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.executors import get_thread_count, run_in_threads
from smokecal.ingest.common.files import (
    FILENAME_TIME_FORMAT,
    NETCDF_LOCK,
    compute_hash,
    get_file_signature,
    load_state,
    save_state,
    write_atomically,
)
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.download.locations import strip_credentials
from smokecal.ingest.forecasts.errors import GridError
from smokecal.ingest.forecasts.reader import (
    build_outside_error,
    create_step_reader,
    open_grid,
    open_run,
    read_hourly_means,
    select_grid,
)
from smokecal.ingest.forecasts.source import GridSource
lazy from smokecal.ingest.forecasts.formats.cf import STORED_RUN_ATTRIBUTE, STORED_RUN_VERSION

HEADER_INDEX_VERSION = 3
_TIME_PATTERN = "[0-9]" * 10
_REGRIDDED_DECIMALS = 2  # of ug/m3. Models write 1e-25 for clean air, which does not compress


@dataclass(frozen=True)
class ReadArea:
    """Where runs are read, and at what resolution in degrees."""

    region: Box
    region_with_margin: Box
    resolution: float | None
    timezone: str
    weights_directory: Path  # caches regridding weights

    @property
    def key(self) -> str:
        """The hash that ends the name of each run stored for this area."""
        return compute_hash(self.region, self.region_with_margin, self.resolution)


class RunStage(NamedTuple):
    """The extent of a run from one issue time on. A run that arrives lead by lead has several stages."""

    available: pd.Timestamp
    end: pd.Timestamp  # of the last hour with a value in the region


@dataclass(frozen=True)
class RunHeader:
    """The metadata by which a run is listed without reading its values."""

    key: str  # changes with the files, and with how they are read
    init: pd.Timestamp
    init_uncertainty_hours: int
    step_count: int
    stages: tuple[RunStage, ...]
    axes: tuple[tuple[float, float, int], ...]  # the first center, last center and size, for latitude and longitude

    @property
    def grid(self) -> Grid:
        """The cells that the run is read on, unless it shares another model's."""
        return Grid(*(np.linspace(*axis).round(8) for axis in self.axes))


@dataclass(frozen=True)
class RunFile:
    """One model's run on disk."""

    model: str
    kind: ForecastKind
    init: pd.Timestamp
    available: pd.Timestamp  # the first issue time that may use it
    paths: tuple[Path, ...]
    options: GridOptions
    area: ReadArea
    header: RunHeader
    grid: Grid | None = None  # shared by all models; None for the run's native cells
    stage_index: int = -1  # -1 is the whole run

    @property
    def end(self) -> pd.Timestamp:
        """The end of the last hour with a value in the region."""
        return self.header.stages[self.stage_index].end

    @property
    def cell_count(self) -> int:
        """The number of cells in the result of `read`."""
        return (self.grid or self.header.grid).size

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the result of `read` would."""
        axes = (self.grid.lat, self.grid.lon) if self.grid else ()
        return compute_hash(self.header.key, self.init, self.stage_index, *axes)

    def select_available(self, issue_time: pd.Timestamp) -> Self | None:
        """Return the part of the run that had been published by `issue_time`, or None if none had."""
        stage_count = sum(stage.available <= issue_time for stage in self.header.stages)
        if self.available > issue_time or not stage_count:
            return None
        return replace(self, stage_index=-1 if stage_count == len(self.header.stages) else stage_count - 1)

    def read(self, hours: slice = slice(None)) -> xr.DataArray:
        """Return ug/m3 on (time, lat, lon) over the region and its margin, at the positions `hours` of time."""
        area = self.area
        with open_run(self.paths, self.options) as source:
            grid = self.grid or select_grid(source, area.region_with_margin, area.resolution)
            if self.stage_index != -1:
                source = source.select_available(self.header.stages[self.stage_index].available)
            field = read_hourly_means(source.localize_days(area.timezone), grid, area.weights_directory, hours)
        return field.assign_attrs(init=self.init.isoformat())


class HeaderIndex:
    """A persistent cache of headers, so that a run is opened only when it is new or has changed."""

    def __init__(self, path: Path, area: ReadArea) -> None:
        state = load_state(path, HEADER_INDEX_VERSION)
        self._path = path
        self._area = area
        self._records: dict[str, Any] = state.record if state else {}
        self._is_modified = False

    def __len__(self) -> int:
        return len(self._records)

    def get_header(self, paths: tuple[Path, ...], options: GridOptions) -> RunHeader:
        """Return the header of the run in `paths`. Raises InputError if the run is unusable."""
        signatures = (f"{path.parent.name}/{path.name} {get_file_signature(path)}" for path in paths)
        key = compute_hash(*signatures, options, self._area.key, self._area.timezone)
        if key not in self._records:
            with open_run(paths, options) as source:
                self._records[key] = _read_header_record(source.localize_days(self._area.timezone), self._area)
            self._is_modified = True
        record = self._records[key]
        return RunHeader(
            key,
            pd.Timestamp(record["init"]),
            record["init_uncertainty_hours"],
            record["step_count"],
            tuple(RunStage(pd.Timestamp(available), pd.Timestamp(end)) for available, end in record["stages"]),
            tuple(map(tuple, record["axes"])),
        )

    def delete_before(self, time: pd.Timestamp) -> None:
        """Delete the headers of runs that started before `time`, and save."""
        records = {key: record for key, record in self._records.items() if pd.Timestamp(record["init"]) >= time}
        self._is_modified |= len(records) < len(self._records)
        self._records = records
        self.save()

    def save(self) -> None:
        """Write the index if it has changed."""
        if self._is_modified:
            save_state(self._path, HEADER_INDEX_VERSION, self._records)
            self._is_modified = False


@dataclass(frozen=True)
class StoredRun:
    """A file in a RunStore, and the options to read it with."""

    init: pd.Timestamp
    path: Path
    options: GridOptions
    matches_area: bool = True  # False if it was cropped for another region or resolution


class RunStore:
    """Copies of the runs of one location, whose publisher may delete or overwrite them.

    Downloads are cropped to the read area and written as CF NetCDF. Local files that each run overwrites are copied
    whole. Runs are listed from all of `roots`, and written only under the first.
    """

    def __init__(self, roots: Sequence[Path], location: str, options: GridOptions, area: ReadArea) -> None:
        self.added_inits: list[pd.Timestamp] = []  # of the runs that this object has written
        self._options = options
        self._area = area
        identity = strip_credentials(location)
        self._copy_directories = [root / compute_hash(identity) for root in roots]
        # A cropped run depends on how the download was read, so the directory is named by the options too.
        cropped_name = compute_hash(identity, options.variable, options.units, options.stamp)
        self._cropped_directories = [root / cropped_name for root in roots]

    def iter_runs(self) -> Iterator[StoredRun]:
        """Yield every stored file. Of several with the same start, the preferred one comes first."""
        cropped = _glob_all(self._cropped_directories, f"{_TIME_PATTERN}-*.nc")
        matching = [path for path in cropped if path.stem.endswith(self._area.key)]
        for path in matching:
            yield StoredRun(_parse_init(path), path, GridOptions())
        for path in _glob_all(self._copy_directories, _TIME_PATTERN):
            yield StoredRun(_parse_init(path), path, self._options)
        for path in sorted(set(cropped) - set(matching), key=lambda path: -path.stat().st_size):
            yield StoredRun(_parse_init(path), path, GridOptions(), matches_area=False)

    def __contains__(self, path: Path) -> bool:
        return path.parent in (*self._copy_directories, *self._cropped_directories)

    def copy_file(self, path: Path, init: datetime) -> None:
        """Store a whole copy of the run in `path`, unless an identical one is stored."""
        target = self._copy_directories[0] / f"{init:{FILENAME_TIME_FORMAT}}"
        if get_file_signature(target) != get_file_signature(path):
            with write_atomically(target) as temporary_path:
                shutil.copyfile(path, temporary_path)
                os.utime(temporary_path, ns=(path.stat().st_mtime_ns,) * 2)

    def migrate_downloads(self, directory: Path, get_url: Callable[[datetime], str]) -> None:
        """Move runs from the download cache of version 0.1, where each is named by its URL's hash, to the store."""
        for path in directory.glob("[0-9a-f]" * 16):
            with suppress(FileNotFoundError):  # another process moved it
                inits = _read_candidate_inits(path, self._options)
                if init := next((init for init in inits if compute_hash(get_url(init)) == path.name), None):
                    self.copy_file(path, init)
                    path.unlink()

    def add_run(self, source: GridSource, init: pd.Timestamp, available_times: Sequence[pd.Timestamp]) -> None:
        """Store `source` cropped to the read area, with the first issue time that may use each step.

        Latitude-longitude cells are stored exactly, and others are regridded. A step that is already stored retains
        its available time.
        """
        area = self._area
        is_regular = source.mesh.regular is not None
        source = source.localize_days(area.timezone)
        _read_header_record(source, area)  # rejects a run with no value in the region
        grid = source.mesh.build_grid(area.region_with_margin, None if is_regular else area.resolution)
        read_step = create_step_reader(source, grid, area.weights_directory)
        path = self._cropped_directories[0] / f"{init:{FILENAME_TIME_FORMAT}}-{area.key}.nc"
        times_by_end = dict(zip(source.periods.ends, available_times, strict=True))
        with suppress(InputError), open_grid(path, GridOptions()) as stored:
            if stored.available_times is not None:
                times_by_end |= dict(zip(stored.periods.ends, stored.available_times, strict=True))
        merged_times = pd.DatetimeIndex([times_by_end[end] for end in source.periods.ends])
        source = replace(source, reference_time=init, available_times=merged_times)
        with write_atomically(path) as temporary_path:
            try:
                _write_run(temporary_path, source, grid, read_step, None if is_regular else _REGRIDDED_DECIMALS)
            except RuntimeError as error:  # how netCDF4 reports a full disk
                raise OSError(f"{path.parent} cannot be written to ({error})") from None
        self.added_inits.append(init)


def delete_runs_before(root: Path, time: datetime) -> None:
    """Delete the runs of every location under `root` that started before `time`."""
    for path in root.glob(f"*/{_TIME_PATTERN}*"):
        if path.name < f"{time:{FILENAME_TIME_FORMAT}}":
            path.unlink(missing_ok=True)


def resolve_init(run: GridSource | RunHeader, matches_location: Callable[[datetime], bool]) -> pd.Timestamp:
    """Return the start that agrees with both the run's content and its location.

    Raises GridError if there is none: a run filed under another start is shifted in time, and could reveal the future.
    """
    for init in _list_candidate_inits(run):
        if matches_location(init):
            return init
    raise GridError(
        f"its first hour starts at {run.init:%Y-%m-%d %H}Z, which is not the start that its path gives. "
        'Move it to the path of that start; for CF times that mark the start of the hour, set stamp = "start"'
    )


def _list_candidate_inits(run: GridSource | RunHeader) -> list[pd.Timestamp]:
    return [run.init.floor("h") - hours * HOUR for hours in range(run.init_uncertainty_hours + 1)]


@cache  # the files of a location that is no longer configured are never moved, and would be opened at every listing
def _read_candidate_inits(path: Path, options: GridOptions) -> list[pd.Timestamp]:
    with suppress(InputError), open_grid(path, options) as source:
        return _list_candidate_inits(source)
    return []


def _glob_all(directories: Sequence[Path], pattern: str) -> list[Path]:
    return [path for directory in directories for path in sorted(directory.glob(pattern))]


def _parse_init(path: Path) -> pd.Timestamp:
    return pd.Timestamp(datetime.strptime(path.name[:10], FILENAME_TIME_FORMAT))


def _read_header_record(source: GridSource, area: ReadArea) -> dict[str, Any]:
    """Return a run's header in JSON-compatible form. Raises GridError if the run has no value in the region."""
    grid = source.mesh.build_grid(area.region_with_margin, area.resolution)
    if not grid.crop(area.region).size:
        raise build_outside_error(source, area.region)
    if source.available_times is None:
        stage_times = [source.init - timedelta(days=1)]
    else:
        stage_times = sorted(set(source.available_times))
    ends = {time: _find_last_hour_with_values(source.select_available(time), grid, area) for time in stage_times}
    if not any(ends.values()):
        raise GridError("every value is missing in the region. Download the run again once it has finished")
    return {
        "init": str(source.init),
        "init_uncertainty_hours": source.init_uncertainty_hours,
        "step_count": source.step_count,
        "stages": [[str(time), str(end)] for time, end in ends.items() if end],
        "axes": [[float(axis[0]), float(axis[-1]), len(axis)] for axis in (grid.lat, grid.lon)],
    }


def _find_last_hour_with_values(source: GridSource, grid: Grid, area: ReadArea) -> pd.Timestamp | None:
    read_step = create_step_reader(source, grid, area.weights_directory)
    window = grid.get_window(area.region)
    for time, steps in reversed(source.periods.compute_hour_weights().items()):
        if np.isfinite(sum(read_step(step)[window] for step in steps)).any():
            return time
    return None


def _write_run(
    path: Path, source: GridSource, grid: Grid, read_step: Callable[[int], np.ndarray], decimals: int | None
) -> None:
    """Write CF NetCDF a few steps at a time, so that the run is never wholly in memory."""

    def to_minutes(times: Any) -> np.ndarray:
        return np.asarray((times - source.init) // pd.Timedelta(minutes=1))

    starts, ends, stamp = source.periods
    time_units = {"units": f"minutes since {source.init}"}
    coordinates = {
        "time": (("time",), to_minutes(ends), time_units | {"standard_name": "time", "bounds": "time_bounds"}),
        "time_bounds": (("time", "side"), np.stack([to_minutes(starts), to_minutes(ends)], axis=1), {}),
        "published": (("time",), to_minutes(source.available_times), time_units),
        "forecast_reference_time": ((), np.array(0), time_units),
        "lat": (("lat",), grid.lat, {"units": "degrees_north"}),
        "lon": (("lon",), grid.lon, {"units": "degrees_east"}),
    }
    sizes = {"time": source.step_count, "side": 2, "lat": len(grid.lat), "lon": len(grid.lon)}
    with NETCDF_LOCK, netCDF4.Dataset(path, "w") as file:
        file.setncatts({"Conventions": "CF-1.9", STORED_RUN_ATTRIBUTE: STORED_RUN_VERSION})
        for name, size in sizes.items():
            file.createDimension(name, size)
        for name, (dimensions, values, attributes) in coordinates.items():
            variable = file.createVariable(name, values.dtype, dimensions)
            variable.setncatts(attributes)
            variable[...] = values
        encoding = {"complevel": 1, "chunksizes": (1, *grid.shape), "least_significant_digit": decimals}
        field = file.createVariable("pm25", "f4", ("time", "lat", "lon"), "zlib", **encoding)  # type: ignore[call-overload]
        field.setncatts({"units": "ug m-3", "cell_methods": f"time: {'mean' if stamp else 'point'}"})

        def write_steps(start: int, values: Sequence[Any]) -> None:
            for step, step_values in enumerate(values, start):
                field[step] = step_values

        # Each batch is compressed while the next is decoded, unless decoding also needs the NetCDF library.
        thread_count = get_thread_count() if source.format == "grib2" else 1
        write_previous = partial(write_steps, 0, ())
        for steps in batched(range(source.step_count), 2 * thread_count, strict=False):
            reads: list[Callable[[], Any]] = [partial(read_step, step) for step in steps]
            _, *batch = run_in_threads(write_previous, *reads, max_workers=thread_count)
            write_previous = partial(write_steps, steps[0], batch)
        write_previous()
