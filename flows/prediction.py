"""Predictions of an analysis at the monitors, on the output grid and at arbitrary points."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import xarray as xr
lazy import dask.array

from smokecal.calibrate.data import Places
from smokecal.calibrate.spatial.base import Analysis
from smokecal.configs.timestamps import HOUR
from smokecal.flows.inputs import GridPlaces, UsableRuns
from smokecal.ingest.common.executors import compute_graph, limit_blas_threads, map_tiles, wrap_constant
from smokecal.ingest.common.grid import Grid, Window, split_into_tiles
from smokecal.maps.netcdf import get_tile_shape

MAX_LEAD_HOURS = 120
MONITORS_ONLY_LEAD_HOURS = 48  # the horizon when no run covers the hours ahead
MAX_BATCH_VALUES = 800_000  # cells times hours in one call of `Analysis.predict`
GRID_VARIABLES = ("log_quantile",)
MODEL_RAW_PREFIX = "pm25_raw:"  # followed by a model's name


def get_forecast_times(runs: UsableRuns, issue_time: pd.Timestamp) -> pd.DatetimeIndex:
    """Return the hours from lead 0 to the last that any run covers, at most MAX_LEAD_HOURS."""
    last_time = max(runs.list_covered_hours()[-1:], default=issue_time)
    horizon = (last_time - issue_time) // HOUR if last_time > issue_time else MONITORS_ONLY_LEAD_HOURS
    return pd.date_range(issue_time, periods=min(horizon, MAX_LEAD_HOURS) + 1, freq="h")


def predict_places(
    analysis: Analysis, locations: Places, times: pd.DatetimeIndex, cutoff: pd.Timestamp, names: tuple[str, ...]
) -> xr.Dataset:
    """Return the variables `names` of the prediction, and `pm25_raw` from the runs usable at `cutoff`.

    All are on (time, place). Raises FloatingPointError if a predicted value is not finite.
    """
    if names == GRID_VARIABLES:
        prediction = analysis.predict_distribution(locations, times).log_quantile.to_dataset(name="log_quantile")
    else:
        prediction = analysis.predict(locations, times)
    for name in names:
        if not np.isfinite(prediction[name].to_numpy()).all():
            raise FloatingPointError(f"The model predicted a {name} that is not finite, so nothing was published.")
    return prediction[list(names)].assign(pm25_raw=np.expm1(locations.get_forecast(times, cutoff)))


def predict_monitors(analysis: Analysis, sites: Places, times: pd.DatetimeIndex) -> xr.Dataset:
    """Return the quantiles of the concentration and of a reading, and `pm25_raw`, on (time, site) from lead 0."""
    prediction = predict_places(analysis, sites, times, times[0], (*GRID_VARIABLES, "reading_log_quantile"))
    return prediction.rename(place="site").assign_coords(site=sites.ids)


def predict_grid(
    analysis: Analysis,
    region: GridPlaces,
    times: pd.DatetimeIndex,
    cutoff: pd.Timestamp,
    names: tuple[str, ...] = GRID_VARIABLES,
) -> xr.Dataset:
    """Return `predict_places` for every cell of a region from `load_region`, in memory on (time, lat, lon)."""
    (lazy_grid,) = build_grid_graph([(analysis, times)], region, cutoff, names, is_loaded=True)
    grid = lazy_grid.copy(data={name: np.empty(field.shape, np.float32) for name, field in lazy_grid.items()})

    def fill_tile(window: Window, tiles: dict[str, np.ndarray]) -> None:
        for name, values in tiles.items():
            grid.variables[name].data[..., *window] = values

    with limit_blas_threads():
        fields = {str(name): field for name, field in lazy_grid.items()}
        compute_graph(map_tiles(fill_tile, fields, get_tile_shape(len(times), *region.grid.shape)))
    return grid


def build_grid_graph(
    periods: Sequence[tuple[Analysis, pd.DatetimeIndex]],
    region: GridPlaces,
    cutoff: pd.Timestamp,
    names: tuple[str, ...] = GRID_VARIABLES,
    *,
    is_loaded: bool = False,
) -> list[xr.Dataset]:
    """Return a lazy `predict_places` on (time, lat, lon) for each (analysis, times) of `periods`.

    One task predicts all periods of a tile, so compute the Datasets together. Each also has the raw forecast in ug/m3
    of every model after the first, named by MODEL_RAW_PREFIX and the model. Unless `is_loaded`, the graph starts with
    the tasks that compute the region's covariates from the stored runs.
    """
    grid = region.grid
    predictor = _TilePredictor(tuple(periods), region, cutoff, names)
    chunks = dask.array.core.normalize_chunks(get_tile_shape(len(periods[0][1]), *grid.shape), grid.shape)
    covariates = dask.delayed(len)([] if is_loaded else region.build_tasks())  # a barrier
    token = uuid4().hex
    # Each block is the dict of one tile's arrays.
    tiles = dask.array.map_blocks(
        _predict_tile,
        wrap_constant(predictor),
        covariates,
        name=f"predict-{token}",
        chunks=chunks,
        meta=np.empty((0, 0)),
    )
    first_cell = replace(region, runs=()).at(grid.lat[:1], grid.lon[:1])
    datasets = []
    for index, template in enumerate(predictor.predict(first_cell)):
        variables = {}
        for name, field in template.items():
            dims = (*field.dims[:-1], "lat", "lon")
            blocks = dask.array.blockwise(
                itemgetter((index, name)),
                dims,
                tiles,
                dims[-2:],
                name=f"select-{index}-{name}-{token}",
                new_axes=dict(zip(dims, field.shape[:-1], strict=False)),
                meta=np.empty((0,) * len(dims), np.float32),
            )
            variables[name] = dims, blocks
        datasets.append(xr.Dataset(variables, {**template.coords, "lat": grid.lat, "lon": grid.lon}))
    return datasets


@dataclass(frozen=True)
class _TilePredictor:
    """The arguments of `build_grid_graph`."""

    periods: tuple[tuple[Analysis, pd.DatetimeIndex], ...]
    region: GridPlaces
    cutoff: pd.Timestamp
    names: tuple[str, ...]

    def predict(self, cells: Places) -> Iterator[xr.Dataset]:
        """Yield the variables of each period on (time, place)."""
        for analysis, times in self.periods:
            raw_forecasts = {
                MODEL_RAW_PREFIX + model: np.expm1(cells.get_forecast(times, self.cutoff, model))
                for model in list(self.region.models)[1:]
            }
            yield predict_places(analysis, cells, times, self.cutoff, self.names).assign(raw_forecasts)


def _predict_tile(
    predictor: _TilePredictor, _barrier: int, block_info: dict[Any, Any]
) -> dict[tuple[int, Hashable], np.ndarray]:
    """Return the float32 (..., time, lat, lon) values of one tile, by the period's index and the variable's name."""
    rows, columns = (slice(*span) for span in block_info[None]["array-location"])
    tile = Grid(predictor.region.grid.lat[rows], predictor.region.grid.lon[columns])
    # The covariates are read once, in an order that makes each batch of nearby cells a slice.
    windows = split_into_tiles(tile.shape, MAX_BATCH_VALUES // max(len(times) for _, times in predictor.periods))
    batches = [tile.list_cells(window).ravel() for window in windows]
    cells = predictor.region.at(*tile.get_centers(np.concatenate(batches)))
    arrays: dict[tuple[int, Hashable], np.ndarray] = {}
    for window, span in zip(windows, pairwise(np.cumsum([0, *map(len, batches)])), strict=True):
        for index, prediction in enumerate(predictor.predict(cells.select(slice(*span)))):
            for name, field in prediction.items():
                if (index, name) not in arrays:
                    arrays[index, name] = np.empty((*field.shape[:-1], *tile.shape), np.float32)
                target = arrays[index, name][..., *window]
                target[...] = field.to_numpy().reshape(target.shape)
    return arrays


@dataclass(frozen=True)
class PointSampler:
    """Draws joint ranks at arbitrary points of the region, for the writers of products."""

    analysis: Analysis
    region: GridPlaces
    times: pd.DatetimeIndex

    def __call__(self, latitude: np.ndarray, longitude: np.ndarray, count: int, *, joint: bool = True) -> xr.DataArray:
        """Return (draw, time, place) standard normal scores, as `Analysis.ranks` does."""
        locations = self.region.at(np.asarray(latitude, float), np.asarray(longitude, float))
        return self.analysis.ranks(locations, self.times, count, joint=joint)
