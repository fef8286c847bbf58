"""An issue's computed grid, stored by tile in memory or on disk, and read by window or by cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from smokecal.calibrate.aggregation import GridPaths, RankSampler
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.quantile_function import compute_hat_weights
from smokecal.ingest.common.grid import Grid, Window

_ALL = slice(None)

type TileArray = np.ndarray | Path


class StoredTile(NamedTuple):
    """The float32 values of a tile, as arrays or `.npy` files on (layer, time, row, column)."""

    window: Window
    knots: TileArray
    hindcast_knots: TileArray  # at the hindcast's normal scores
    raw: TileArray  # `pm25_raw`, followed by each model's forecast


@dataclass(frozen=True)
class TileLayout:
    """The coordinates of the tiles' arrays. `resampling` is the (knot, hindcast knot) map to the forecast's scores."""

    grid: Grid
    times: pd.DatetimeIndex
    path_times: pd.DatetimeIndex
    scores: np.ndarray
    resampling: np.ndarray
    models: list[str]

    def join_knots(self, hindcast_knots: np.ndarray, knots: np.ndarray) -> np.ndarray:
        """Return the log quantiles on (knot, path time, ...), from those of the hindcast and of the forecast."""
        return np.concatenate([np.tensordot(self.resampling, hindcast_knots, 1), knots], axis=1)


@dataclass(frozen=True)
class StoredGrid:
    """The computed grid of an issue. Concentrations are in ug/m3, and reading is thread-safe.

    Attributes
    ----------
    layout
        The coordinates.
    tiles
        The hourly values, in row-major order.
    draw
        As in `Issue`.
    raw_coverage
        The fraction of the cells that have a raw forecast, on (model, time).
    has_raw_forecast
        Whether a smoke model covers any hour after the issue time.
    zone_raw
        The zone means of the raw forecasts, on (model, time, zone).
    zone_parts
        The distribution of the mean of each part of a zone, on (path time, place). The cells of a part
        are comonotonic, so each quantile of the part is the weighted mean of the cells' quantiles.
    daily
        On (day, lat, lon), in each cell's time zone: the median `pm25_daily`, `pm25_daily_percentile`,
        DAILY_EXCEEDANCE at the AQI breakpoints, and `cell_part_day`. Values are NaN where a time zone lacks the
        day. The coordinates `hours_in_day` and `part_day` describe each date's shortest day in any time zone.
    """

    layout: TileLayout
    tiles: Sequence[StoredTile]
    draw: RankSampler
    raw_coverage: xr.DataArray
    has_raw_forecast: bool
    zone_raw: xr.DataArray
    zone_parts: Predictive
    daily: xr.Dataset

    @cached_property
    def paths(self) -> GridPaths:
        """The hindcast, followed by the forecast."""

        def select_knots(cells: np.ndarray) -> np.ndarray:
            return self.layout.join_knots(self._take_cells("hindcast_knots", cells), self._take_cells("knots", cells))

        return GridPaths(self.layout.grid, self.layout.path_times, self.layout.scores, select_knots, self.draw)

    def read(self, time: int | slice = _ALL, lat: slice = _ALL, lon: slice = _ALL) -> xr.Dataset:
        """Return `log_quantile`, `pm25_raw` and `raw_forecast` (by `model`) at these positions, as `isel` would.

        `time` counts from lead 0. The steps of `lat` and `lon` must be positive.
        """
        grid = self.layout.grid
        hours = time if isinstance(time, slice) else slice(time, time + 1 or None)
        knots = self._read_window("knots", _ALL, hours, lat, lon)
        raw = self._read_window("raw", _ALL, hours, lat, lon)
        coordinates = {"time": self.layout.times[hours], "lat": grid.lat[lat], "lon": grid.lon[lon]}
        dataset = self._build_dataset(knots, raw, ("time", "lat", "lon"), coordinates)
        return dataset if isinstance(time, slice) else dataset.isel(time=0)

    def read_log_quantiles(
        self, levels: Sequence[float], time: slice = _ALL, lat: slice = _ALL, lon: slice = _ALL
    ) -> np.ndarray:
        """Return `Predictive.log_quantile_at` of `read` on (level, time, lat, lon), from the adjacent knots alone."""
        weights = self._compute_knot_weights(levels)
        layers = np.flatnonzero(weights.any(axis=0))
        return _interpolate_knots(weights[:, layers], self._read_window("knots", layers, time, lat, lon))

    def read_raw(self, lead: int) -> np.ndarray:
        """Return `pm25_raw` of one hour on (lat, lon)."""
        return self._read_window("raw", slice(1), slice(lead, lead + 1), _ALL, _ALL)[0, 0]

    def compute_percentiles(self, cells: np.ndarray, percentiles: Sequence[float]) -> np.ndarray:
        """Return the hourly `percentiles` of the hindcast and the forecast, on (percentile, path time, cell)."""
        forecast_weights = self._compute_knot_weights([percentile / 100 for percentile in percentiles])
        periods = []
        for name, weights in ("hindcast_knots", forecast_weights @ self.layout.resampling), ("knots", forecast_weights):
            layers = np.flatnonzero(weights.any(axis=0))
            periods.append(_interpolate_knots(weights[:, layers], self._take_cells(name, cells, layers)))
        log_quantiles = np.concatenate(periods, axis=1)
        return np.expm1(log_quantiles, out=log_quantiles)

    def select_cells(self, cells: np.ndarray) -> xr.Dataset:
        """Return the variables of `read` at `cells`, on (time, place) from lead 0."""
        knots = self._take_cells("knots", cells)
        raw = self._take_cells("raw", cells)
        return self._build_dataset(knots, raw, ("time", "place"), {"time": self.layout.times})

    def _compute_knot_weights(self, levels: Sequence[float]) -> np.ndarray:
        """Return the (level, knot) weights of the quantiles at the probabilities `levels`."""
        return compute_hat_weights(self.layout.scores, ndtri(levels)).astype(np.float32)

    def _read_window(self, name: str, layers: slice | np.ndarray, time: slice, lat: slice, lon: slice) -> np.ndarray:
        """Return `layers` of the array `name` of `StoredTile`, on (layer, time, lat, lon)."""
        rows = range(len(self.layout.grid.lat))[lat]
        columns = range(len(self.layout.grid.lon))[lon]
        leading_shape = _open_array(getattr(self.tiles[0], name))[layers, time, :0].shape[:2]
        values = np.empty((*leading_shape, len(rows), len(columns)), np.float32)
        for tile in self.tiles:
            target_rows, tile_rows = _intersect_range(rows, tile.window[0])
            target_columns, tile_columns = _intersect_range(columns, tile.window[1])
            if rows[target_rows] and columns[target_columns]:
                array = _open_array(getattr(tile, name))
                values[..., target_rows, target_columns] = array[layers, time, tile_rows, tile_columns]
        return values

    def _take_cells(self, name: str, cells: np.ndarray, layers: slice | np.ndarray = _ALL) -> np.ndarray:
        """Return `layers` of the array `name` of `StoredTile`, on (layer, time, cell)."""
        rows, columns = np.unravel_index(cells, self.layout.grid.shape)
        height, width = (span.stop for span in self.tiles[0].window)
        tile_indices = rows // height * -(-len(self.layout.grid.lon) // width) + columns // width
        layer_count, hour_count = _open_array(getattr(self.tiles[0], name)).shape[:2]
        layer_indices = np.arange(layer_count)[layers]
        # Cells are gathered by tile and then put back in order, because `take` is much faster than a scattered write.
        blocks = [np.empty((len(layer_indices), hour_count, 0), np.float32)]
        for tile_index in np.unique(tile_indices):
            is_in_tile = tile_indices == tile_index
            array = _open_array(getattr(self.tiles[tile_index], name))
            offsets = rows[is_in_tile] % height * array.shape[-1] + columns[is_in_tile] % width
            fields = array.reshape(layer_count, hour_count, array.shape[2] * array.shape[3])
            blocks.append(np.stack([fields[layer].take(offsets, axis=-1) for layer in layer_indices]))
        return np.concatenate(blocks, axis=-1).take(np.argsort(tile_indices, kind="stable").argsort(), axis=-1)

    def _build_dataset(
        self, knots: np.ndarray, raw: np.ndarray, dims: tuple[str, ...], coordinates: dict[str, object]
    ) -> xr.Dataset:
        variables = {
            "log_quantile": ((KNOT, *dims), knots),
            "pm25_raw": (dims, raw[0]),
            "raw_forecast": (("model", *dims), raw[1:]),
        }
        return xr.Dataset(variables, {KNOT: self.layout.scores, "model": self.layout.models, **coordinates})


def _interpolate_knots(weights: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the log quantiles on (level, ...), at least 0, from (level, knot) `weights` and (knot, ...) `knots`."""
    log_quantiles = np.tensordot(weights, knots, 1)
    return np.maximum(log_quantiles, 0, out=log_quantiles)


def _intersect_range(selection: range, span: slice) -> tuple[slice, slice]:
    """Return the indices that `selection` and `span` share, as positions within each."""
    first = len(range(selection.start, span.start, selection.step))
    stop = len(range(selection.start, span.stop, selection.step))
    shared = selection[first:stop]
    return slice(first, stop), slice(shared.start - span.start, shared.stop - span.start, shared.step)


def _open_array(array: TileArray) -> np.ndarray:
    """Return the values of a tile. A file is mapped anew, so that its pages are released after each read."""
    return np.asarray(np.load(array, mmap_mode="r")) if isinstance(array, Path) else array
