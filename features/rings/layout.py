"""The target cells of a grid, whose covariates are computed from all of its cells."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from smokecal.features.rings import RADII_KM
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.common.grid import Grid

# Beyond this many radii lies 2e-6 of a mean's weight, and no weighted value above 2e-6.
CUTOFF_RADII = 16
MIN_DISTANCE_KM = 1e-6  # a source this close is the target itself


@dataclass(frozen=True)
class CellLayout:
    """Target cells as row segments of equal width: the rows of a window, or single cells."""

    grid: Grid
    rows: tuple[int, ...]  # of each segment
    first_columns: tuple[int, ...]
    width: int

    def get_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the column of each target, both (segment, width)."""
        columns = np.array(self.first_columns)[:, None] + np.arange(self.width)
        return np.broadcast_to(np.array(self.rows)[:, None], columns.shape), columns

    def take_targets(self, field: np.ndarray) -> np.ndarray:
        """Return the (hour, segment, width) values of a (hour, lat, lon) field."""
        segments = np.lib.stride_tricks.sliding_window_view(field, self.width, axis=-1)
        return segments[:, list(self.rows), list(self.first_columns)]

    def crop_grid(self) -> tuple[Self, slice, slice]:
        """Return the same targets on only the rows and columns that can affect them, and those rows and columns."""
        lat = self.grid.lat
        lon = self.grid.lon
        rows = _extend_span(min(self.rows), max(self.rows), compute_distance_km(0, 0, lat - lat[0], 0))
        max_latitude = np.abs(lat[rows]).max()
        column_distances = compute_distance_km(max_latitude, 0, max_latitude, lon - lon[0])
        columns = _extend_span(min(self.first_columns), max(self.first_columns) + self.width - 1, column_distances)
        layout = type(self)(
            Grid(lat[rows], lon[columns]),
            tuple(row - rows.start for row in self.rows),
            tuple(column - columns.start for column in self.first_columns),
            self.width,
        )
        return layout, rows, columns


def find_cutoff_offset(distances_km: np.ndarray, radius_km: float) -> int:
    """Return the largest offset along an axis within CUTOFF_RADII of the adjacent cell, given their distances."""
    adjacent_km = distances_km[min(1, len(distances_km) - 1)]
    return int(np.flatnonzero(distances_km <= adjacent_km + CUTOFF_RADII * radius_km)[-1])


def _extend_span(first: int, last: int, distances_km: np.ndarray) -> slice:
    margin = find_cutoff_offset(distances_km, RADII_KM[-1])
    return slice(max(first - margin, 0), min(last + margin + 1, len(distances_km)))
