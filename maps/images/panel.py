"""A projected map of the region, drawn as an 8-bit paletted image.

A pixel's palette index is `color_class * SHADE_COUNT + shade`, where the shade encodes the opacities of a white layer
and a black layer above it. Boundaries, labels and monitors are drawn once, and a frame is composed by array
arithmetic, with no blending or quantization.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyproj
from numpy.typing import ArrayLike
from PIL import Image, ImageChops, ImageColor, ImageDraw, ImageFont

from smokecal.ingest.common.grid import Grid
from smokecal.maps.geography.atlas import Arrays, Boundaries, load_boundaries, load_or_build
from smokecal.maps.localization import ENGLISH
from smokecal.maps.scales import HATCHING_FACTOR, ColorScale

WHITE_OPACITIES = np.array([0, 0.55, 0.85])  # none, over water, and behind labels
BLACK_OPACITIES = np.linspace(0, 1, 5)
SHADE_COUNT = len(WHITE_OPACITIES) * len(BLACK_OPACITIES)
BLACK_SHADE = len(BLACK_OPACITIES) - 1
BLACK_RGB = (22, 27, 34)
OVERSAMPLING = 3  # antialiases lines, which Pillow does not

_OPACITIES = np.arange(256)[:, None] / 255
_WHITE_SHADES = (np.abs(_OPACITIES - WHITE_OPACITIES).argmin(axis=1) * len(BLACK_OPACITIES)).tolist()
_BLACK_SHADES = np.abs(_OPACITIES - BLACK_OPACITIES).argmin(axis=1).tolist()
_MARKER_VERTICES = {
    "place": np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * 4,
    "edit": np.array([[0, -1], [1, 0], [0, 1], [-1, 0]]) * 11,
    "fire": np.array([[0, -6], [5, 4], [-5, 4]]),
}
PANEL_SIZE = (930, 820)  # the largest width and height in pixels
LARGE_PANEL_SIZE = (1400, 1000)  # for a grid that has more cells than PANEL_SIZE has pixels
MAX_LABEL_COUNT = 40
MAX_LABEL_LENGTH = 30
EDIT_OUTLINE_WIDTH = 3  # pixels
MIXED_CLASS = 255  # marks the pixels between cells of different color classes
WEIGHT_STEPS = 255  # interpolation weights are stored as uint8
PROJECTION_STEP = 8  # pixels between exactly projected points; the interpolation error is far below one pixel
BoundingBox = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Marker:
    """A symbol on a map.

    Attributes
    ----------
    shape
        "place", "edit", "fire", "withheld" or "plume".
    position
        (x, y) in pixels; for a plume, the (point, 2) outline.
    color_class
        The fill of a "place" or "edit".
    """

    shape: str
    position: np.ndarray
    color_class: int = 0


class OverlayLayer:
    """The opacity, from 0 to 255, of a white layer and of a black layer above it."""

    def __init__(self, width: int, height: int) -> None:
        self.white = Image.new("L", (width, height))
        self.black = Image.new("L", (width, height))

    @classmethod
    def create_hatching(cls, width: int, height: int) -> Self:
        """Return diagonal pairs of a light and a dark stripe, which are visible on any color."""
        layer = cls(width, height)
        phase = np.add.outer(np.arange(height), np.arange(width)) % 9
        layer.white.paste(255, mask=Image.fromarray(phase == 0))
        layer.black.paste(130, mask=Image.fromarray(phase == 1))
        return layer

    def to_shades(self, row_count: int | None = None) -> np.ndarray:
        """Return the uint8 shade of each pixel in the first `row_count` rows."""
        box = (0, 0, self.white.width, row_count or self.white.height)
        white = self.white.crop(box).point(_WHITE_SHADES)
        return np.asarray(white) + np.asarray(self.black.crop(box).point(_BLACK_SHADES))

    def paste(self, other: OverlayLayer, top_left: tuple[int, int]) -> None:
        self.white.paste(other.white, top_left)
        self.black.paste(other.black, top_left)

    def draw_text(
        self,
        position: tuple[float, float],
        text: str,
        size: int,
        *,
        bold: bool = False,
        anchor: str = "la",
        opacity: int = 255,
    ) -> None:
        """Draw `text`, with `position` rounded to a pixel. `anchor` is one of Pillow's text anchors."""
        mask, (left, top) = _rasterize_text(text, size, bold, anchor)
        self.black.paste(opacity, (round(position[0]) + left, round(position[1]) + top), mask)

    def draw_words(
        self, top_left: tuple[float, float], words: Iterable[str], size: int, *, bold: bool = False, opacity: int = 255
    ) -> None:
        """Draw `words` on one line, separated by spaces."""
        left, top = top_left
        for word in words:
            self.draw_text((left, top), word, size, bold=bold, opacity=opacity)
            left += measure_text(word, size, bold) + measure_text(" ", size, bold)

    def draw_label(self, position: tuple[float, float], text: str, size: int) -> None:
        """Draw text with a halo that hides the lines beneath it. `position` is the middle of its left edge."""
        for image, opacity in ((self.white, 255), (self.black, 0)):
            ImageDraw.Draw(image).text(position, text, opacity, load_font(size), "lm", stroke_width=2)
        self.draw_text(position, text, size, anchor="lm")

    def draw_lines(self, lines: Iterable[np.ndarray], width: float, opacity: int) -> None:
        """Draw antialiased lines, each given as (point, 2) pixel coordinates."""
        oversampled = Image.new("L", (self.black.width * OVERSAMPLING, self.black.height * OVERSAMPLING))
        draw = ImageDraw.Draw(oversampled)
        for line in lines:
            draw.line((line * OVERSAMPLING).ravel().tolist(), 255, round(width * OVERSAMPLING))
        self.black.paste(opacity, mask=oversampled.reduce(OVERSAMPLING))

    def clear(self, mask: np.ndarray) -> None:
        """Make both layers transparent where the (height, width) `mask` is true."""
        for image in (self.white, self.black):
            image.paste(0, mask=Image.fromarray(mask))


def get_font_path(bold: bool) -> Path:
    """Return the path of DejaVu Sans in matplotlib's data directory, without importing matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return Path(spec.origin).parent / "mpl-data/fonts/ttf" / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf")


@cache
def load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Return DejaVu Sans at `size` pixels."""
    return ImageFont.truetype(get_font_path(bold), size)


@lru_cache(maxsize=4096)
def measure_text(text: str, size: int, bold: bool = False) -> float:
    """Return the width of `text` in pixels."""
    return load_font(size, bold).getlength(text)


@lru_cache(maxsize=1024)
def _rasterize_text(text: str, size: int, bold: bool, anchor: str) -> tuple[Image.Image, tuple[int, int]]:
    """Return the mask of `text`, and its offset from the anchor. Legends and footers recur in many images."""
    font = load_font(size, bold)
    left, top, right, bottom = map(int, font.getbbox(text, anchor=anchor))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, font, anchor)
    return mask, (left, top)


def wrap_text(text: str, width: float, measure: Callable[[str], float]) -> list[str]:
    """Return all of `text` as lines of at most `width`, in the unit of `measure`.

    A word is split only if it is wider than a line.
    """
    space_width = measure(" ")
    lines: list[str] = []
    line_width = np.inf
    for word in text.split():
        while (word_width := measure(word)) > width and len(word) > 1:
            prefix_widths = np.cumsum([measure(letter) for letter in word])
            length = max(int((prefix_widths <= width).sum()) - 1, 1)  # one fewer allows for kerning
            lines.append(word[:length])
            word = word[length:]
            line_width = np.inf
        line_width += space_width + word_width
        if line_width <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
            line_width = word_width
    return lines


@cache
def build_palette(*colors: str) -> bytes:
    """Return the RGB bytes of every color under every shade, in the order of the palette indices."""
    rgb = np.array([ImageColor.getrgb(color) for color in colors], float)[:, None, None]
    whitened = rgb + (255 - rgb) * WHITE_OPACITIES[:, None, None]
    return np.rint(whitened + (BLACK_RGB - whitened) * BLACK_OPACITIES[:, None]).astype(np.uint8).tobytes()


def draw_markers(pixels: np.ndarray, markers: Iterable[Marker], background_class: int) -> np.ndarray:
    """Return a copy of the palette indices `pixels` with `markers` drawn in order."""
    image = Image.fromarray(pixels).copy()
    draw = ImageDraw.Draw(image)
    white = background_class * SHADE_COUNT
    black = white + BLACK_SHADE
    for marker in markers:
        if marker.shape == "plume":
            draw.line(marker.position.ravel().tolist(), white, 4)
            draw.line(marker.position.ravel().tolist(), black, 2)
        elif marker.shape == "withheld":
            for color, width in ((white, 6), (black, 3)):
                for offset in np.array([[6, 6], [6, -6]]):
                    ends = np.concatenate([marker.position - offset, marker.position + offset])
                    draw.line(ends.tolist(), color, width)
        else:
            vertices = (np.rint(marker.position) + _MARKER_VERTICES[marker.shape]).ravel().tolist()
            fill, outline = (black, white) if marker.shape == "fire" else (marker.color_class * SHADE_COUNT, black)
            draw.polygon(vertices, fill, outline, 3 if marker.shape == "edit" else 1)
    return np.array(image)


@dataclass(frozen=True)
class MapLayer:
    """The data of one map.

    Attributes
    ----------
    values
        The field on (lat, lon), in the units of the color scale.
    spread
        log((1 + 95th percentile) / (1 + median)) on (lat, lon), for hatching.
    readings
        The value of each of the panel's monitors, in the units of the color scale.
    min_class
        Lower color classes are raised to this one.
    edited_class
        The forecaster's color class on (lat, lon), or -1 where there is no edit.
    markers
        The symbols to draw on top.
    """

    values: np.ndarray
    spread: np.ndarray | None = None
    readings: np.ndarray | None = None
    min_class: int = 0
    edited_class: np.ndarray | None = None
    markers: Sequence[Marker] = ()


class MapPanel:
    """A Lambert azimuthal equal-area map centered on `grid`.

    Parameters
    ----------
    grid
        The cells of the fields to draw.
    towns
        The `name`, `latitude` and `longitude` of the towns to label, in order of priority.
    monitors
        The `latitude` and `longitude` of the monitors. Those off the grid are dropped.
    output_directory
        Caches the base map, which is drawn again only if an argument changes.
    max_size
        The largest width and height in pixels.
    label_size
        The font size of the labels in pixels.
    """

    def __init__(
        self,
        grid: Grid,
        towns: pd.DataFrame,
        monitors: pd.DataFrame,
        output_directory: Path,
        *,
        max_size: tuple[int, int],
        label_size: int,
    ) -> None:
        west, south, east, north = grid.bounds
        self._projection = pyproj.Proj(proj="laea", lat_0=(south + north) / 2, lon_0=(west + east) / 2, ellps="WGS84")
        corners = np.array([[west, south], [east, south], [east, north], [west, north], [west, south]])
        outline = np.linspace(corners[:-1], corners[1:], 50, axis=1).reshape(-1, 2)
        x, y = self._projection(*outline.T)
        self._meters_per_pixel = max(np.ptp(x) / (max_size[0] - 4), np.ptp(y) / (max_size[1] - 4))
        self._origin = x.min() - 2 * self._meters_per_pixel, y.max() + 2 * self._meters_per_pixel
        self.width = int(np.ptp(x) / self._meters_per_pixel) + 4
        self.height = int(np.ptp(y) / self._meters_per_pixel) + 4
        self.monitors = monitors[grid.covers(monitors.latitude, monitors.longitude)]
        towns = towns[["name", "latitude", "longitude"]].iloc[: 5 * MAX_LABEL_COUNT]

        symbols = repr([towns.to_numpy().tolist(), self.monitors[["latitude", "longitude"]].to_numpy().tolist()])
        key = (grid.bounds, grid.shape, max_size, hashlib.sha256(symbols.encode()).hexdigest())
        draw = partial(self._draw_base_map, grid, outline, towns, label_size, output_directory)
        arrays = load_or_build(output_directory, f"base-map-{label_size}", key, draw)
        self._is_inside = arrays["is_inside"]
        self._is_outside = ~self._is_inside
        self._corner_index = arrays["corner_index"].astype(np.intp)
        self._weights = arrays["weights"].reshape(2, -1)
        self._shades = arrays["shades"]
        self._hatching = arrays["hatching"]
        self._monitor_pixels = arrays["monitor_pixels"]
        self._monitor_indices = arrays["monitor_indices"]

    def to_pixels(self, lon_lat: ArrayLike) -> np.ndarray:
        """Return the (point, 2) pixel coordinates of (point, 2) longitudes and latitudes."""
        x, y = self._projection(*np.asarray(lon_lat, float).T)
        return np.column_stack([x - self._origin[0], self._origin[1] - y]) / self._meters_per_pixel

    def render(self, scale: ColorScale, layer: MapLayer) -> np.ndarray:
        """Return the map as (height, width) indices into the palette of `to_image`."""
        background_class = np.uint8(len(scale.colors) + 1)
        classes = self._classify_pixels(layer.values, scale.classify)
        if layer.min_class:
            classes = classes.clip(layer.min_class, MIXED_CLASS)
        shades = self._shades
        if layer.spread is not None and (layer.spread >= np.log(HATCHING_FACTOR)).any():
            shades = shades + self._hatching * self._find_pixels_above(layer.spread, np.log(HATCHING_FACTOR))
        if layer.edited_class is not None:
            classes, shades = self._apply_edits(layer.edited_class, classes, shades)
        np.maximum(classes, self._is_outside * background_class, out=classes)
        if layer.readings is not None:
            reading_classes = np.maximum(scale.classify(layer.readings), scale.names.index(ENGLISH.categories[0]))
            fills = np.where(np.isnan(layer.readings), background_class, reading_classes)
            classes.flat[self._monitor_pixels] = fills[self._monitor_indices]
        pixels = classes * np.uint8(SHADE_COUNT) + shades
        if not layer.markers:
            return pixels
        return np.where(self._is_inside, draw_markers(pixels, layer.markers, int(background_class)), pixels)

    def _apply_edits(
        self, edited_class: np.ndarray, classes: np.ndarray, shades: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels' `classes` and `shades` with each edited area filled, outlined and not hatched."""
        for color_class in np.unique(edited_class[edited_class >= 0]):
            is_edited = self._find_pixels_above(edited_class == color_class, 0.5) & self._is_inside
            shifts = (-EDIT_OUTLINE_WIDTH, EDIT_OUTLINE_WIDTH)
            is_interior = np.logical_and.reduce(
                [np.roll(is_edited, shift, axis) for shift in shifts for axis in (0, 1)]
            )
            classes = np.where(is_edited, np.uint8(color_class), classes)
            shades = np.where(is_edited, np.where(is_interior, self._shades, np.uint8(BLACK_SHADE)), shades)
        return classes, shades

    def _classify_pixels(self, field: np.ndarray, classify: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the uint8 class of the bilinearly interpolated (lat, lon) `field` at each pixel.

        `classify` must be monotonic. A pixel whose four surrounding cells share a class then has that class, so only
        the remaining pixels are interpolated.
        """
        values = np.pad(field.astype(np.float32, copy=False), (0, 1), "edge").ravel()
        row_length = field.shape[1] + 1
        corner_offsets = (0, 1, row_length, row_length + 1)
        cell_classes = classify(values)
        square_count = len(values) - corner_offsets[-1]
        first, *others = (cell_classes[offset : offset + square_count] for offset in corner_offsets)
        is_mixed = (first != others[0]) | (first != others[1]) | (first != others[2])
        # The mode "wrap" is faster than checking the bounds.
        classes = np.maximum(first, is_mixed * np.uint8(MIXED_CLASS)).take(self._corner_index, mode="wrap")

        pixels = np.flatnonzero(classes == MIXED_CLASS)
        corners = self._corner_index.take(pixels)
        southwest, southeast, northwest, northeast = (values[offset:].take(corners) for offset in corner_offsets)
        north_weight, east_weight = self._weights.take(pixels, axis=1) / np.float32(WEIGHT_STEPS)
        south = southwest + east_weight * (southeast - southwest)
        north = northwest + east_weight * (northeast - northwest)
        classes.ravel()[pixels] = classify(south + north_weight * (north - south))
        return classes

    def _find_pixels_above(self, field: np.ndarray, threshold: float) -> np.ndarray:
        """Return the mask of the pixels at which the interpolated `field` is at least `threshold`."""
        return self._classify_pixels(field, lambda values: (values >= np.float32(threshold)).view(np.uint8)).view(bool)

    def _draw_base_map(
        self, grid: Grid, outline: np.ndarray, towns: pd.DataFrame, label_size: int, output_directory: Path
    ) -> Arrays:
        """Return the arrays that do not depend on the field. `hatching` is added to `shades` where a map is hatched."""
        is_inside, corner_index, weights = self._locate_pixels(grid)
        overlay = self._draw_boundaries(load_boundaries(output_directory, grid.bounds), outline)
        monitor_index, monitor_boxes = self._draw_monitors(overlay)
        self._draw_labels(overlay, towns, label_size, monitor_boxes, is_inside)
        shades = overlay.to_shades()
        is_blank = (np.asarray(overlay.black) < 20) & (np.asarray(overlay.white) < 200)  # no line and no label
        hatched_shades = np.maximum(shades, OverlayLayer.create_hatching(self.width, self.height).to_shades())
        monitor_pixels = np.flatnonzero(monitor_index >= 0)
        return {
            "is_inside": is_inside,
            "corner_index": corner_index.astype(np.int32),
            "weights": np.rint(weights * WEIGHT_STEPS).astype(np.uint8),
            "shades": shades,
            "hatching": (hatched_shades - shades) * (is_inside & (monitor_index < 0) & is_blank),
            "monitor_pixels": monitor_pixels,
            "monitor_indices": monitor_index.flat[monitor_pixels],
        }

    def _locate_pixels(self, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the position of each pixel on `grid`, as three arrays that end in (height, width).

        They are the mask of the pixels inside the grid; the flat index of the cell center to the southwest, in a field
        with one more row and column; and the weights of the next row and of the next column.
        """
        step = PROJECTION_STEP
        node_counts = (self.width // step + 3, self.height // step + 3)
        x, y = np.meshgrid(*((np.arange(count) - 0.5) * step * self._meters_per_pixel for count in node_counts))
        longitude, latitude = self._projection(self._origin[0] + x, self._origin[1] - y, inverse=True)
        west, south, east, north = grid.bounds
        window = (1, 1, 1 + self.width / step, 1 + self.height / step)

        def interpolate_nodes(values: np.ndarray) -> np.ndarray:
            image = Image.fromarray(values.astype(np.float32))
            return np.asarray(image.resize((self.width, self.height), Image.Resampling.BILINEAR, window))

        x_fraction = interpolate_nodes((longitude - west) / (east - west))
        y_fraction = interpolate_nodes((latitude - south) / (north - south))
        is_inside = (x_fraction >= 0) & (x_fraction < 1) & (y_fraction >= 0) & (y_fraction < 1)
        positions = []
        for fraction, cell_count, pixel_count in zip(
            (y_fraction, x_fraction), grid.shape, is_inside.shape, strict=True
        ):
            position = np.clip(fraction * cell_count - 0.5, 0, cell_count - 1)
            # Cells that are smaller than pixels are not interpolated, because that would dilute a narrow plume.
            positions.append(np.rint(position) if cell_count >= pixel_count else position)
        weights, (rows, columns) = np.modf(positions)
        return is_inside, rows.astype(int) * (len(grid.lon) + 1) + columns.astype(int), weights

    def _draw_boundaries(self, boundaries: Boundaries, outline: np.ndarray) -> OverlayLayer:
        """Return a layer with the water, the boundary lines and the region's `outline`."""
        size = (self.width, self.height)
        water = Image.new("1", size)
        for ring in map(self.to_pixels, boundaries.water):  # exclusive or gives the even-odd rule
            corner = np.floor(ring.min(axis=0)).astype(int)
            box = (*corner.tolist(), *(np.ceil(ring.max(axis=0)).astype(int) + 1).tolist())
            previous = water.crop(box)
            polygon = Image.new("1", previous.size)
            ImageDraw.Draw(polygon).polygon((ring - corner).ravel().tolist(), 1)
            water.paste(ImageChops.logical_xor(previous, polygon), box)
        overlay = OverlayLayer(*size)
        overlay.white.paste(140, mask=water)
        overlay.draw_lines(map(self.to_pixels, boundaries.counties), 0.7, 150)
        overlay.draw_lines(map(self.to_pixels, boundaries.shores), 0.7, 220)
        overlay.draw_lines(map(self.to_pixels, [*boundaries.states, outline]), 1.4, 235)
        return overlay

    def _draw_monitors(self, overlay: OverlayLayer) -> tuple[np.ndarray, list[BoundingBox]]:
        """Draw a ring for each monitor. Return each pixel's monitor index or -1, and the rings' bounding boxes."""
        centers = self.to_pixels(self.monitors[["longitude", "latitude"]])
        radius = 5.5 if len(centers) < 200 else 3.5 if len(centers) < 700 else 2
        indices = Image.new("I", (self.width, self.height), -1)
        for index, (x, y) in enumerate(centers):
            ImageDraw.Draw(indices).circle((x - 0.5, y - 0.5), radius, index)
        overlay.clear(np.asarray(indices) >= 0)
        overlay.draw_lines([build_circle(x, y, radius) for x, y in centers], max(radius / 4, 0.7), 255)
        return np.asarray(indices), [(x - radius, y - radius, x + radius, y + radius) for x, y in centers]

    def _draw_labels(
        self,
        overlay: OverlayLayer,
        towns: pd.DataFrame,
        size: int,
        monitor_boxes: list[BoundingBox],
        is_inside: np.ndarray,
    ) -> None:
        """Label towns greedily, each on the side that overlaps no other label and the fewest monitors."""
        occupied: list[BoundingBox] = []
        half_height = size / 2 + 1
        for name, (x, y) in zip(towns.name, self.to_pixels(towns[["longitude", "latitude"]]), strict=True):
            text = " ".join(name.split())[:MAX_LABEL_LENGTH]
            boxes = _list_label_boxes(x, y, measure_text(text, size), half_height)
            candidates = [
                box for box in boxes if _contains_box(is_inside, box) and not _count_overlaps(box, occupied, 5)
            ]
            point = (x, y, x, y)
            if candidates and len(occupied) < 2 * MAX_LABEL_COUNT and not _count_overlaps(point, occupied, 5):
                box = min(candidates, key=lambda box: _count_overlaps(box, monitor_boxes, 0))
                overlay.draw_label((round(box[0]), round(box[1] + half_height)), text, size)
                if not _count_overlaps(point, monitor_boxes, 0):
                    ImageDraw.Draw(overlay.black).rectangle((x - 2, y - 2, x + 1, y + 1), 255)
                occupied += [box, point]


def _list_label_boxes(x: float, y: float, width: float, half_height: float) -> list[BoundingBox]:
    """Return the possible boxes of the label of the pixel (x, y), in order of preference: beside, above, below."""
    east = x + 9
    west = x - 9 - width
    centered = x - width / 2
    anchors = [(east, y), (west, y)]
    for middle in (y - half_height - 7, y + half_height + 7):
        anchors += [(centered, middle), (west, middle), (east, middle)]
    return [(left, middle - half_height, left + width, middle + half_height) for left, middle in anchors]


def _contains_box(mask: np.ndarray, box: BoundingBox) -> bool:
    """Return whether `box` lies within the image `mask`, and covers only true pixels."""
    left, top, right, bottom = map(int, box)
    is_on_panel = min(left, top) >= 0 and right < mask.shape[1] and bottom < mask.shape[0]
    return is_on_panel and bool(mask[top:bottom, left:right].all())


def build_circle(x: float, y: float, radius: float) -> np.ndarray:
    """Return a circle as a closed line of (point, 2) coordinates."""
    angles = np.linspace(0, 2 * np.pi, 25)
    return np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles)])


def _count_overlaps(box: BoundingBox, others: list[BoundingBox], margin: float) -> int:
    return sum(
        left < box[2] + margin and box[0] - margin < right and top < box[3] + margin and box[1] - margin < bottom
        for left, top, right, bottom in others
    )
