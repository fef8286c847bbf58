"""Max(r) = max(w Z) at the target cells, by branch and bound: a quadtree for many targets, and blocks for few."""

from typing import NamedTuple

import numba
import numpy as np

from smokecal.features.rings import RADII_KM
from smokecal.features.rings.layout import MIN_DISTANCE_KM, CellLayout
from smokecal.ingest.common.geodesy import EARTH_RADIUS_KM, compute_distance_km
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.common.jit import cached_jit

_MIN_MAXIMUM = 1e-6  # a smaller maximum may be returned as zero
_LOG_MIN_MAXIMUM = float(np.log(_MIN_MAXIMUM))
_HALO = 3  # rows and columns around a target that are searched exhaustively; `_apply_near_sources` is unrolled for it
_SECTOR_COUNT = 32
_BLOCK_SIDE = 8  # cells
_LARGE_VALUE = np.float32(1e4)
_MIN_SQUARED_CHORD = np.float32(1e-6)  # km^2; a source this close is the target itself
_LEAF_SIDE = 8  # cells
_MAX_EARLY_LEAF_SIZE = 2  # a node with so few targets is not split
_MAX_PLANAR_RADIUS_KM = 500.0  # wider nodes are too curved for the bound in `_prune_sources`
_NO_SCORE = np.float32(-1e6)  # its exponential is zero at any radius


class QuadTree(NamedTuple):
    """Nodes in depth-first order. A node's targets are `order[start:stop]`."""

    start: np.ndarray
    stop: np.ndarray
    depth: np.ndarray
    max_depth: int
    is_leaf: np.ndarray
    center: np.ndarray  # (node, 3), Cartesian, on the sphere
    radius: np.ndarray
    order: np.ndarray
    offsets: np.ndarray  # (3, target) from its leaf's center, in `order`
    row_factors: np.ndarray  # (row, 2): R cos and R sin of the latitude
    column_factors: np.ndarray  # (column, 2): cos and sin of the longitude


class SourceBlocks(NamedTuple):
    """Square blocks of cells in Cartesian km, ordered by the z of their centers."""

    centers: np.ndarray  # (3, block)
    radii: np.ndarray  # (block,) the distance from the center to the farthest cell
    max_radius: float
    offsets: np.ndarray  # (block, 3, cell) from the center


class DenseMaxima:
    """The maxima at every radius, for a layout with many targets.

    Sources within _HALO cells are searched exhaustively. A more distant source can be the maximum only in a direction
    in which none of its neighbors dominates it, which leaves a thin outline of each plume to search by quadtree.
    """

    def __init__(self, layout: CellLayout) -> None:
        lat_step, lon_step = layout.grid.spacing
        self._tree = _build_quadtree(layout)
        self._rows = np.array(layout.rows)
        self._first_columns = np.array(layout.first_columns)
        distance, bearing = _compute_neighbor_geometry(layout.grid)
        # For each row, a lower bound on the distance to any cell outside the halo.
        far_km = np.minimum(distance[:, :, 0].min(axis=1), compute_distance_km(0, 0, (_HALO + 1) * lat_step, 0))
        if layout.grid.lon.size * lon_step > 180:  # the two ends of a row may be adjacent
            far_km[:] = 0
        distance = distance[:, 1:-1, 1:-1]
        bearing = bearing[:, 1:-1, 1:-1]
        # One of a cell's four adjacent cells lies within about 45 degrees of any direction.
        adjacent_km = distance[:, [[_HALO + 1, _HALO - 1], [_HALO, _HALO]], [[_HALO, _HALO], [_HALO + 1, _HALO - 1]]]
        coarse_km = _compute_min_approach(far_km[:, None, None], adjacent_km, np.radians(45 + lon_step)).min(axis=-1)
        sector_bearings = 2 * np.pi * np.arange(_SECTOR_COUNT) / _SECTOR_COUNT
        angle = np.abs((bearing[..., None] - sector_bearings + np.pi) % (2 * np.pi) - np.pi)
        max_angle = np.minimum(angle + np.pi / _SECTOR_COUNT, np.pi)
        sector_km = _compute_min_approach(far_km[:, None, None, None], distance[..., None], max_angle)
        is_other = distance > MIN_DISTANCE_KM
        self._weights = [(np.exp(-distance / radius) * is_other).astype(np.float32) for radius in RADII_KM]
        self._coarse_gains = [np.exp(np.float32(coarse_km) / radius) for radius in RADII_KM]
        self._sector_gains = [np.exp(np.float32(sector_km) / radius) for radius in RADII_KM]

    def __call__(self, field: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, which is (radius, hour, segment, width), from a (hour, lat, lon) field."""
        padded = np.zeros(np.add(field.shape[1:], 2 * _HALO), np.float32)
        source_buffer = np.empty(field[0].size, np.int64)
        scores = np.empty(out.shape[2:], np.float32)
        for hour, values in enumerate(field):
            padded[_HALO:-_HALO, _HALO:-_HALO] = values
            nonzero_rows = np.flatnonzero(values.max(axis=1) > _MIN_MAXIMUM)
            for index, radius in enumerate(RADII_KM):
                weights = self._weights[index]
                count = _find_far_sources(
                    padded, nonzero_rows, weights, self._coarse_gains[index], self._sector_gains[index], source_buffer
                )
                sources = source_buffer[:count]
                # max(w Z) = exp(max(r log Z - d) / r)
                levels = radius * np.log(values.ravel()[sources], dtype=float)
                _fill_best_scores(self._tree, sources, levels, radius * _LOG_MIN_MAXIMUM, scores.ravel())
                scores *= np.float32(1 / radius)
                np.exp(scores, out=out[index, hour])
                _apply_near_sources(padded, self._rows, self._first_columns, weights, out[index, hour])


class SparseMaxima:
    """The maxima at every radius, for a layout of a few single cells.

    Each block of sources is bounded by its largest value and its distance, and is read only if it can be the maximum.
    """

    def __init__(self, layout: CellLayout) -> None:
        grid = layout.grid
        height, width = grid.shape
        # The last blocks of each row and column are padded with copies of the edge.
        padding = (0, -height % _BLOCK_SIDE), (0, -width % _BLOCK_SIDE)
        cells = np.pad(np.arange(grid.size).reshape(grid.shape), padding, "edge")
        blocks = cells.reshape(len(cells) // _BLOCK_SIDE, _BLOCK_SIDE, -1, _BLOCK_SIDE).swapaxes(1, 2)
        block_cells = blocks.reshape(-1, _BLOCK_SIDE**2)
        positions = _compute_cell_positions(grid, *np.divmod(block_cells, width))
        order = np.argsort(positions[2].mean(axis=1), kind="stable")
        positions = positions[:, order]
        self._block_cells = block_cells[order]
        centers = np.ascontiguousarray(positions.mean(axis=2))
        offsets = np.ascontiguousarray((positions - centers[..., None]).swapaxes(0, 1), np.float32)
        radii = np.linalg.norm(offsets, axis=1).max(axis=1) + 1e-3
        self._blocks = SourceBlocks(centers, radii, float(radii.max()), offsets)
        self._targets = _compute_cell_positions(grid, np.array(layout.rows), np.array(layout.first_columns))
        self._start_blocks = centers[2].searchsorted(self._targets[2])

    def __call__(self, field: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, which is (radius, hour, target, 1), from a (hour, lat, lon) field."""
        logs = field.reshape(len(field), -1).take(self._block_cells, axis=1)
        np.log(np.maximum(logs, np.float32(_MIN_MAXIMUM / 10), out=logs), out=logs)
        best = np.full(out.shape[:3], _LOG_MIN_MAXIMUM, np.float32)
        rates = 1 / np.array(RADII_KM, np.float32)
        block_maxima = np.ascontiguousarray(logs.max(axis=2).T)
        hour_maxima = block_maxima.max(axis=0)
        _search_blocks(logs, block_maxima, hour_maxima, self._blocks, self._targets, self._start_blocks, rates, best)
        out[..., 0] = np.exp(best) * (best > np.log(2 * _MIN_MAXIMUM))


def _compute_neighbor_geometry(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance and bearing to the cells within _HALO + 1, as (row, row offset, column offset)."""
    offsets = np.arange(-_HALO - 1, _HALO + 2)
    lat = grid.lat[:, None, None]
    neighbor_lat = np.clip(lat + grid.spacing[0] * offsets[:, None], -90, 90)
    lon_offsets = grid.spacing[1] * offsets
    phi, neighbor_phi, delta_lambda = map(np.radians, (lat, neighbor_lat, lon_offsets))
    north = np.cos(phi) * np.sin(neighbor_phi) - np.sin(phi) * np.cos(neighbor_phi) * np.cos(delta_lambda)
    east = np.sin(delta_lambda) * np.cos(neighbor_phi)
    return compute_distance_km(lat, 0, neighbor_lat, lon_offsets), np.arctan2(east, north)


def _compute_min_approach(min_distance: np.ndarray, step: np.ndarray, max_angle: np.ndarray) -> np.ndarray:
    """Return a lower bound on how much a `step` reduces the distance to a point beyond `min_distance`.

    The point is within `max_angle` of the step's direction. The planar law of cosines is conservative on a sphere.
    """
    squared_distance = min_distance**2 - 2 * min_distance * step * np.cos(max_angle) + step**2
    return min_distance - np.sqrt(np.maximum(squared_distance, 0))


@cached_jit(nogil=True, fastmath=True)
def _find_far_sources(
    padded: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    coarse_gains: np.ndarray,
    sector_gains: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write the flat indices of the cells that can be the maximum outside their halo, and return their number.

    A neighbor dominates a cell if its value times its gain is greater. The coarse gains apply to all directions
    and exclude most cells quickly, and each sector gain applies to one sector.
    """
    width = padded.shape[1] - 2 * _HALO
    count = 0
    is_candidate = np.empty(width, np.uint8)
    sector_bounds = np.empty(_SECTOR_COUNT, np.float32)
    for row in rows:
        previous = padded[row + _HALO - 1]
        current = padded[row + _HALO]
        following = padded[row + _HALO + 1]
        previous_weight = weights[row, _HALO - 1, _HALO]
        following_weight = weights[row, _HALO + 1, _HALO]
        side_weight = weights[row, _HALO, _HALO + 1]
        previous_corner_weight = weights[row, _HALO - 1, _HALO + 1]
        following_corner_weight = weights[row, _HALO + 1, _HALO + 1]
        row_gain = coarse_gains[row, 0]
        column_gain = coarse_gains[row, 1]
        for column in range(width):
            c = column + _HALO
            # By the triangle inequality, a neighbor whose weighted value here is greater dominates everywhere.
            triangle_bound = max(
                max(
                    previous_weight * previous[c],
                    following_weight * following[c],
                    side_weight * max(current[c - 1], current[c + 1]),
                ),
                previous_corner_weight * max(previous[c - 1], previous[c + 1]),
                following_corner_weight * max(following[c - 1], following[c + 1]),
            )
            coarse_bound = min(
                row_gain * min(previous[c], following[c]), column_gain * min(current[c - 1], current[c + 1])
            )
            is_candidate[column] = current[c] >= max(triangle_bound, coarse_bound, np.float32(_MIN_MAXIMUM))
        for column in range(width):
            if not is_candidate[column]:
                continue
            for sector in range(_SECTOR_COUNT):  # a slice assignment would be slower to compile
                sector_bounds[sector] = 0
            for i in range(2 * _HALO + 1):
                for sector in range(sector_gains.shape[3]):
                    bound = sector_bounds[sector]
                    for j in range(2 * _HALO + 1):
                        bound = max(bound, padded[row + i, column + j] * sector_gains[row, i, j, sector])
                    sector_bounds[sector] = bound
            open_sector_count = 0
            for sector in range(sector_gains.shape[3]):
                open_sector_count += sector_bounds[sector] <= current[column + _HALO] * np.float32(1 + 1e-6)
            out[count] = row * width + column
            count += open_sector_count > 0
    return count


@cached_jit(nogil=True, fastmath=True)
def _apply_near_sources(
    padded: np.ndarray, rows: np.ndarray, first_columns: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Raise each target's value in `out` to the largest weighted value within its halo."""
    for segment in range(len(rows)):
        best = out[segment]
        for row_offset in range(2 * _HALO + 1):
            values = padded[rows[segment] + row_offset, first_columns[segment] :]
            weight_0 = weights[rows[segment], row_offset, _HALO]  # by column distance
            weight_1 = weights[rows[segment], row_offset, _HALO + 1]
            weight_2 = weights[rows[segment], row_offset, _HALO + 2]
            weight_3 = weights[rows[segment], row_offset, _HALO + 3]
            for c in range(len(best)):
                best[c] = max(
                    max(best[c], weight_0 * values[c + 3]),
                    weight_1 * max(values[c + 2], values[c + 4]),
                    weight_2 * max(values[c + 1], values[c + 5]),
                    weight_3 * max(values[c], values[c + 6]),
                )


@cached_jit(nogil=True, fastmath=True, error_model="numpy")
def _search_blocks(
    logs: np.ndarray,
    block_maxima: np.ndarray,
    hour_maxima: np.ndarray,
    blocks: SourceBlocks,
    targets: np.ndarray,
    start_blocks: np.ndarray,
    rates: np.ndarray,
    best: np.ndarray,
) -> None:
    """Raise best[rate, hour, target] to the largest logs[hour, block, i] - rate * distance over all other cells.

    Blocks are searched in bands of doubling distance, until even an hour's largest value could not raise `best`.
    The blocks of a band are adjacent in z to `start_blocks[target]`.
    """
    hour_count, block_count, block_size = logs.shape
    centers, radii, max_radius, offsets = blocks
    distances = np.empty(block_size, np.float32)
    for target in range(targets.shape[1]):
        target_x = targets[0, target]
        target_y = targets[1, target]
        target_z = targets[2, target]
        band_start = np.float32(0)
        band_stop = np.float32(RADII_KM[0])
        max_distance = _LARGE_VALUE
        first_block = start_blocks[target]
        stop_block = start_blocks[target]
        while band_start < max_distance:
            while first_block > 0 and centers[2, first_block - 1] > target_z - band_stop - max_radius:
                first_block -= 1
            while stop_block < block_count and centers[2, stop_block] < target_z + band_stop + max_radius:
                stop_block += 1
            for block in range(first_block, stop_block):
                x = np.float32(target_x - centers[0, block])
                y = np.float32(target_y - centers[1, block])
                z = np.float32(target_z - centers[2, block])
                min_distance = max(np.sqrt(x * x + y * y + z * z) - radii[block], np.float32(0))
                if not (min_distance < band_stop and min_distance >= band_start):
                    continue
                has_distances = False
                for hour in range(hour_count):
                    if block_maxima[block, hour] < _LOG_MIN_MAXIMUM:
                        continue
                    for rate_index in range(len(rates)):
                        rate = rates[rate_index]
                        maximum = best[rate_index, hour, target]
                        if block_maxima[block, hour] - rate * min_distance <= maximum:
                            continue
                        if not has_distances:
                            for i in range(block_size):
                                squared_chord = (offsets[block, 0, i] - x) ** 2 + (offsets[block, 1, i] - y) ** 2
                                squared_chord += (offsets[block, 2, i] - z) ** 2
                                distances[i] = (
                                    _compute_arc_km(squared_chord)
                                    if squared_chord > _MIN_SQUARED_CHORD
                                    else _LARGE_VALUE
                                )
                            has_distances = True
                        for i in range(block_size):
                            value = logs[hour, block, i] - rate * distances[i]
                            maximum = maximum if maximum > value else value
                        best[rate_index, hour, target] = maximum
            band_start = band_stop
            band_stop += band_stop
            max_distance = np.float32(0)
            for hour in range(hour_count):
                for rate_index in range(len(rates)):
                    max_gain = hour_maxima[hour] - best[rate_index, hour, target]
                    max_distance = max(max_distance, max_gain / rates[rate_index])


def _compute_cell_positions(grid: Grid, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the cells' Cartesian x, y and z on a new first axis."""
    row_factors, column_factors = _compute_position_factors(grid)
    axis_distance = row_factors[rows, 0]
    x = axis_distance * column_factors[columns, 0]
    y = axis_distance * column_factors[columns, 1]
    return np.stack([x, y, row_factors[rows, 1]])


def _compute_position_factors(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    lat = np.radians(grid.lat)
    lon = np.radians(grid.lon)
    return EARTH_RADIUS_KM * np.stack([np.cos(lat), np.sin(lat)], axis=1), np.stack([np.cos(lon), np.sin(lon)], axis=1)


def _build_quadtree(layout: CellLayout) -> QuadTree:
    """Return the tree of the layout's targets, which are sorted by the Morton code of their leaf."""
    rows, columns = (indices.ravel() for indices in layout.get_cells())
    leaf_rows = (rows - rows.min()) // _LEAF_SIDE
    leaf_columns = (columns - columns.min()) // _LEAF_SIDE
    max_depth = int(max(leaf_rows.max(), leaf_columns.max())).bit_length()
    codes = np.zeros(len(rows), np.int64)
    for bit in range(max_depth):
        codes |= ((leaf_rows >> bit & 1) << 2 * bit + 1) | ((leaf_columns >> bit & 1) << 2 * bit)
    order = np.argsort(codes, kind="stable")
    codes = codes[order]
    positions = _compute_cell_positions(layout.grid, rows[order], columns[order])

    levels = []
    leaf_offsets = np.empty(positions.shape, np.float32)
    has_leaf = np.zeros(len(codes), bool)
    for depth in range(max_depth + 1):
        start = np.flatnonzero(np.diff(codes >> 2 * (max_depth - depth), prepend=-1))
        size = np.diff(start, append=len(codes))
        center = np.add.reduceat(positions, start, axis=1)
        center *= EARTH_RADIUS_KM / np.linalg.norm(center, axis=0)
        offsets = positions - np.repeat(center, size, axis=1)
        chord = np.sqrt(np.maximum.reduceat(np.einsum("ij,ij->j", offsets, offsets), start))
        radius = 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(chord / (2 * EARTH_RADIUS_KM), 1))
        is_node = ~has_leaf[start]
        is_leaf = is_node & ((depth == max_depth) | ((size <= _MAX_EARLY_LEAF_SIZE) & (radius < _MAX_PLANAR_RADIUS_KM)))
        is_in_leaf = np.repeat(is_leaf, size)
        np.copyto(leaf_offsets, offsets, where=is_in_leaf, casting="same_kind")
        has_leaf |= is_in_leaf
        level = (start, start + size, np.full(len(start), depth), is_leaf, center.T, radius)
        levels.append([values[is_node] for values in level])
    fields = [np.concatenate(values) for values in zip(*levels, strict=True)]
    depth_first = np.lexsort((fields[2], fields[0]))
    start, stop, depths, is_leaf, center, radius = (np.ascontiguousarray(values[depth_first]) for values in fields)
    factors = _compute_position_factors(layout.grid)
    return QuadTree(start, stop, depths, max_depth, is_leaf, center, radius, order, leaf_offsets, *factors)


@cached_jit(nogil=True, fastmath=True, error_model="numpy")
def _fill_best_scores(tree: QuadTree, cells: np.ndarray, levels: np.ndarray, min_score: float, out: np.ndarray) -> None:
    """Set `out` to each target's largest `level - distance` over the other `cells`, if that is above `min_score`."""
    candidates = np.empty((tree.max_depth + 2, 4, len(cells) + 1))  # x, y, z and level, for each depth
    counts = np.empty(len(candidates), np.int64)
    counts[0] = len(cells)
    for i in range(len(cells)):
        row, column = divmod(cells[i], len(tree.column_factors))
        candidates[0, 0, i] = tree.row_factors[row, 0] * tree.column_factors[column, 0]
        candidates[0, 1, i] = tree.row_factors[row, 0] * tree.column_factors[column, 1]
        candidates[0, 2, i] = tree.row_factors[row, 1]
        candidates[0, 3, i] = levels[i]
    scratch = np.empty((4, len(cells)))
    best = np.empty(len(out), np.float32)
    for node in range(len(tree.start)):
        depth = tree.depth[node]
        center = tree.center[node]
        sources = candidates[depth + 1]
        counts[depth + 1] = _prune_sources(
            candidates[depth], counts[depth], center, tree.radius[node], min_score, scratch, sources
        )
        if not tree.is_leaf[node]:
            continue
        start = tree.start[node]
        stop = tree.stop[node]
        x = tree.offsets[0, start:stop]
        y = tree.offsets[1, start:stop]
        z = tree.offsets[2, start:stop]
        for j in range(stop - start):
            best[j] = _NO_SCORE
        for i in range(counts[depth + 1]):
            source_x = np.float32(sources[0, i] - center[0])
            source_y = np.float32(sources[1, i] - center[1])
            source_z = np.float32(sources[2, i] - center[2])
            level = np.float32(sources[3, i])
            for j in range(len(x)):
                squared = (x[j] - source_x) ** 2 + (y[j] - source_y) ** 2 + (z[j] - source_z) ** 2
                best[j] = max(best[j], level - _compute_arc_km(squared) if squared > _MIN_SQUARED_CHORD else _NO_SCORE)
        for j in range(stop - start):
            out[tree.order[start + j]] = best[j]


@numba.njit(inline="always")
def _compute_arc_km(squared_chord: float) -> float:
    """Return the great-circle distance by a series, which is within a meter at 2,000 km and never too long."""
    ratio = squared_chord * np.float32(1 / EARTH_RADIUS_KM**2)
    higher_terms = np.float32(3 / 640) + ratio * np.float32(5 / 7168)
    return np.sqrt(squared_chord) * (np.float32(1) + ratio * (np.float32(1 / 24) + ratio * higher_terms))


@cached_jit(nogil=True, fastmath=True, error_model="numpy")
def _prune_sources(
    sources: np.ndarray,
    count: int,
    center: np.ndarray,
    radius: float,
    min_score: float,
    scratch: np.ndarray,
    out: np.ndarray,
) -> int:
    """Copy to `out` the sources that can score best within `radius` of `center`, and return their number.

    The reference is the source outside the node that scores best at its center; one inside is no source for itself.
    Within the node another source gains at most `radius * |u - u_ref| + radius^2 / (2 d_ref)` on it, where u is a
    source's unit direction from the center and d_ref is the reference's distance.
    """
    x = sources[0]
    y = sources[1]
    z = sources[2]
    level = sources[3]
    distance = scratch[0]
    tangential = scratch[1]  # R sin(distance / R): a source's distance from the axis through the center
    keep_mask = scratch[2].view(np.uint64)
    indices = scratch[3].view(np.uint64)
    center_x = center[0]
    center_y = center[1]
    center_z = center[2]
    for i in range(count):
        distance[i] = _compute_arc_km((x[i] - center_x) ** 2 + (y[i] - center_y) ** 2 + (z[i] - center_z) ** 2)
        squared_angle = (distance[i] * (1 / EARTH_RADIUS_KM)) ** 2
        higher_terms = 1 / 120 - squared_angle * (1 / 5040)
        tangential[i] = distance[i] * (1 - squared_angle * (1 / 6 - squared_angle * higher_terms))
    reference = -1
    reference_score = min_score
    if radius < _MAX_PLANAR_RADIUS_KM:
        for i in range(count):
            if level[i] - distance[i] > reference_score and distance[i] > radius + 0.01:
                reference = i
                reference_score = level[i] - distance[i]
    direction_x = 0.0
    direction_y = 0.0
    direction_z = 0.0
    curvature_gain = 2 * radius
    score_floor = min_score - radius
    if reference >= 0:
        radial = (x[reference] * center_x + y[reference] * center_y + z[reference] * center_z) / EARTH_RADIUS_KM**2
        direction_x = (x[reference] - radial * center_x) / tangential[reference]
        direction_y = (y[reference] - radial * center_y) / tangential[reference]
        direction_z = (z[reference] - radial * center_z) / tangential[reference]
        curvature_gain = radius**2 / (2 * distance[reference])
        score_floor = max(score_floor, reference_score - 2 * radius)
    score_floor -= 1e-6
    for i in range(count):
        score = level[i] - distance[i]
        deficit = reference_score - score - curvature_gain
        # (radius * |u - u_ref|)^2, multiplied by `tangential` to avoid a division.
        squared_gain = 2 * radius**2 * (tangential[i] - (x[i] * direction_x + y[i] * direction_y + z[i] * direction_z))
        can_gain = deficit**2 * tangential[i] <= squared_gain + 1e-6
        keep_mask[i] = (score > score_floor) & ((deficit <= 1e-6) | can_gain)
    survivor_count = np.uint64(0)
    for i in range(count):
        indices[survivor_count] = i
        survivor_count += keep_mask[i]
    for component in range(4):
        for k in range(survivor_count):
            out[component, k] = sources[component, indices[k]]
    return int(survivor_count)
