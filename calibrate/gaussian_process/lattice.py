"""Evaluation of kriged fields on a lattice, for dense sets of locations such as the cells of a map.

A kriged field has a cusp at each site, and its curvature falls with the distance from the nearest one. Locations near
a site are therefore evaluated exactly. The others are interpolated bilinearly from a latitude-longitude lattice whose
spacing grows with that distance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from smokecal.calibrate.data import Places
from smokecal.ingest.common.geodesy import KM_PER_DEGREE

MIN_LOCATION_COUNT = 1000  # a smaller set is evaluated exactly
MAX_NODE_FRACTION = 0.8  # of the locations; with more nodes, interpolation saves no time
FINEST_SPACING_DEGREES = 1 / 16
LEVEL_COUNT = 3  # the spacing doubles from each level to the next
MIN_SITE_DISTANCE = 3  # in lattice spacings


@dataclass(frozen=True)
class Lattice:
    """The `nodes` at which a field is evaluated, and the sparse (location, node) `weights` that interpolate it."""

    nodes: Places
    weights: csr_array

    @classmethod
    def from_locations(cls, locations: Places, sites: Places) -> Self | None:
        """Return the lattice for fields that are kriged from `sites`, or None if it would save no time."""
        if len(locations) < MIN_LOCATION_COUNT:
            return None
        # Steps and corners are in units of the finest spacing, so that the levels share their nodes.
        site_distance_degrees = locations.compute_nearest_distance(sites) / KM_PER_DEGREE
        max_step = site_distance_degrees / (MIN_SITE_DISTANCE * FINEST_SPACING_DEGREES)
        exact = np.flatnonzero(max_step < 1)
        interpolated = np.flatnonzero(max_step >= 1)
        step = 2 ** np.minimum(np.log2(max_step[interpolated]), LEVEL_COUNT - 1).astype(int)
        degrees = np.array([locations.latitude[interpolated], locations.longitude[interpolated]])
        origin, fraction = np.divmod(degrees / (FINEST_SPACING_DEGREES * step), 1)
        is_upper = np.indices((2, 2)).reshape(2, 4, 1)  # (axis, corner, 1)
        corners = (origin.astype(int)[:, None] + is_upper) * step
        corner_weights = np.where(is_upper, fraction[:, None], 1 - fraction[:, None]).prod(axis=0)
        axis_size = 2 * round(360 / FINEST_SPACING_DEGREES)  # so that negative corners wrap to unused keys
        keys = np.ravel_multi_index(tuple(corners), (axis_size, axis_size), mode="wrap")
        _, first_indices, node_indices = np.unique(keys, return_index=True, return_inverse=True)
        if len(exact) + len(first_indices) > MAX_NODE_FRACTION * len(locations):
            return None
        latitude, longitude = corners.reshape(2, -1)[:, first_indices] * FINEST_SPACING_DEGREES
        nodes = Places(np.r_[latitude, locations.latitude[exact]], np.r_[longitude, locations.longitude[exact]])
        rows = np.r_[np.tile(interpolated, len(corner_weights)), exact]
        columns = np.r_[node_indices.ravel(), len(first_indices) : len(nodes)]
        values = np.r_[corner_weights.ravel(), np.ones(len(exact))].astype(np.float32)
        return cls(nodes, csr_array((values, (rows, columns)), (len(locations), len(nodes))))

    def interpolate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each of the float32 (..., node) `arrays` on (..., location)."""
        location_count, node_count = self.weights.shape
        products = (self.weights @ array.reshape(-1, node_count).T for array in arrays)
        return [
            np.ascontiguousarray(product.T).reshape(*array.shape[:-1], location_count)
            for array, product in zip(arrays, products, strict=True)
        ]
