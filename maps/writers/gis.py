"""GIS files: cloud-optimized GeoTIFF, category polygons as GeoJSON, and KMZ overlays.

Hourly files hold the model's median. Daily files hold the official outlook, with the forecaster's edits.
"""

import datetime as dt
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from html import escape
from itertools import chain, pairwise, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast
from xml.etree import ElementTree

import contourpy
import numpy as np
import pandas as pd
from PIL import Image, ImageColor
from pydantic_core import to_json
lazy import rasterio.shutil
lazy import shapely

from smokecal.calibrate.aggregation import MONITOR_RADIUS_KM
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.geodesy import KM_PER_DEGREE
from smokecal.ingest.common.grid import Grid
from smokecal.maps import captions
from smokecal.maps.aqi import CATEGORIES
from smokecal.maps.issue import ISO_TIME_FORMAT
from smokecal.maps.localization import ENGLISH
from smokecal.maps.outlook import AppliedEdit
from smokecal.maps.outlook.official import NO_EDIT, format_edits
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.scales import ColorScale, build_aqi_scale

MAX_READ_VALUES = 1_000_000  # hours times cells that are read at once
COG_BLOCK_SIDE = 256  # pixels
GDAL_CACHE_BYTES = 2**28  # the default is 5% of the machine's memory
MIN_OVERLAY_SIZE = 1000  # pixels; a small grid is enlarged toward this, so that Google Earth does not blur its cells


class Period(NamedTuple):
    """An hour or a day: its `label` in words, and its `times` in ISO 8601, of which the first identifies it."""

    label: str
    times: dict[str, str]


@dataclass(frozen=True)
class GisFrame:
    """The fields of one period.

    Attributes
    ----------
    period
        The hour or day.
    log_pm25
        The published log(1 + PM2.5) on (lat, lon), NaN where there is no forecast.
    log_model_pm25
        The same before edits.
    edits
        The edits of zones and places, in the order of application.
    """

    period: Period
    log_pm25: np.ndarray
    log_model_pm25: np.ndarray
    edits: Sequence[AppliedEdit] = ()


type FrameWriter = Callable[[int, GisFrame], None]  # takes the frame's index and the frame


def write_gis(products: ForecastProducts, directory: Path) -> None:
    """Write `hourly` and `daily` files in each format of `[output] gis`."""
    directory.mkdir(parents=True, exist_ok=True)
    issue = products.issue
    settings = products.settings
    scale = build_aqi_scale(settings.output)
    metadata = _build_metadata(products)
    grid = issue.cells
    formats = settings.output.gis
    hours = [_describe_hour(hour_end, settings.region.timezone) for hour_end in issue.times]
    daily_frames = [_build_daily_frame(products, date) for date in products.mapped_dates]
    days = [frame.period for frame in daily_frames]
    for name, periods, frames in (
        ("hourly", hours, _iter_hourly_frames(products, hours)),
        ("daily", days, daily_frames),
    ):
        if not periods:
            continue
        title = f"Calibrated PM2.5, {name}. {captions.format_issue_line(issue, settings)}"
        kml = _build_kml(periods, grid, scale, title, metadata["comment"])
        contexts = {
            "geotiff": _open_geotiff(directory / f"{name}.tif", len(periods), grid, metadata),
            "geojson": _open_geojson(directory / f"{name}.geojson", products, scale, metadata),
            "kmz": _open_kmz(directory / f"{name}.kmz", kml, grid, scale),
        }
        _write_frames(frames, [context for gis_format, context in contexts.items() if gis_format in formats])
    if days and "geotiff" in formats:
        model_frames = [replace(frame, log_pm25=frame.log_model_pm25) for frame in daily_frames]
        _write_frames(model_frames, [_open_geotiff(directory / "daily_model.tif", len(days), grid, metadata)])


def _build_metadata(products: ForecastProducts) -> dict[str, str]:
    """Return the attributes of every file. `comment` has the cautions, the note, the credits and the edits."""
    issue = products.issue
    remarks = [
        *captions.list_cautions(issue.provenance),
        products.outlook.note,
        captions.format_footer(issue, products.settings),
        *format_edits(products.outlook.list_edits(), ENGLISH),
    ]
    return {
        "issue_time": f"{issue.issue_time:{ISO_TIME_FORMAT}}",
        "mode": issue.provenance.mode,
        "aqi_table": products.aqi_table.label,
        "comment": " ".join(filter(None, remarks)),
    }


def _describe_hour(hour_end: pd.Timestamp, timezone: str) -> Period:
    times = {"end": f"{hour_end:{ISO_TIME_FORMAT}}", "begin": f"{hour_end - HOUR:{ISO_TIME_FORMAT}}"}
    return Period(ENGLISH.format_hour_range(hour_end, timezone), times)


def _write_frames(frames: Iterable[GisFrame], contexts: Sequence[AbstractContextManager[FrameWriter]]) -> None:
    """Pass each frame to every writer, so that the frames need not all be in memory."""
    with ExitStack() as stack:
        writers = [stack.enter_context(context) for context in contexts]
        for index, frame in enumerate(frames):
            for write_frame in writers:
                write_frame(index, frame)


def _iter_hourly_frames(products: ForecastProducts, periods: Sequence[Period]) -> Iterator[GisFrame]:
    hour_count = max(MAX_READ_VALUES // products.issue.cells.size, 1)
    for start in range(0, len(periods), hour_count):
        hours = slice(start, start + hour_count)
        (medians,) = products.grid.read_log_quantiles([0.5], hours)
        yield from map(GisFrame, periods[hours], medians, medians, strict=True)


def _build_daily_frame(products: ForecastProducts, date: dt.date) -> GisFrame:
    """Return the frame of `date`. An edited cell holds the concentration that has its official AQI."""
    cells = products.cell_outlooks
    index = products.outlook.dates.index(date)
    model_pm25 = cells.model_pm25[index]
    pm25 = np.where(cells.edit_index[index] == NO_EDIT, model_pm25, products.aqi_table.compute_pm25(cells.aqi[index]))
    fields = products.get_daily_fields(date)
    label = ENGLISH.format_date(date) + (" (part day)" if fields is not None and fields.part_day else "")
    shape = products.issue.cells.shape
    edits = [edit for edit in cells.edits if edit.date == date]
    period = Period(label, {"date": f"{date}"})
    return GisFrame(period, np.log1p(pm25).reshape(shape), np.log1p(model_pm25).reshape(shape), edits)


@contextmanager
def _open_geotiff(path: Path, band_count: int, grid: Grid, metadata: dict[str, str]) -> Iterator[FrameWriter]:
    """Yield a writer of bands. GDAL makes a cloud-optimized file only as a copy, so they go to a plain file first."""
    height, width = grid.shape
    profile = {
        "width": width,
        "height": height,
        "count": band_count,
        "crs": "EPSG:4326",
        "transform": rasterio.Affine(*grid.raster_transform),
        "dtype": "float32",
        "nodata": np.nan,
    }
    with TemporaryDirectory(dir=path.parent) as directory, rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        plain_path = Path(directory, path.name)
        with rasterio.open(plain_path, "w", "GTiff", interleave="band", **profile) as raster:
            raster.update_tags(**metadata)
            raster.units = ["ug m-3"] * band_count

            def write_band(index: int, frame: GisFrame) -> None:
                label, times = frame.period
                raster.write(np.expm1(frame.log_pm25)[::-1].astype(np.float32), index + 1)
                raster.set_band_description(index + 1, next(iter(times.values())))
                raster.update_tags(index + 1, label=label, **times)

            yield write_band
        options = {"compress": "deflate", "level": 1, "overview_resampling": "average", "blocksize": COG_BLOCK_SIDE}
        rasterio.shutil.copy(plain_path, path, driver="COG", interleave="band", **options)


@contextmanager
def _open_geojson(
    path: Path, products: ForecastProducts, scale: ColorScale, metadata: dict[str, str]
) -> Iterator[FrameWriter]:
    """Yield a writer that appends each frame's features to one FeatureCollection."""
    head = json.dumps({"type": "FeatureCollection", **metadata, "features": []}, separators=(",", ":"))
    grid = products.issue.cells
    separators = chain([b""], repeat(b","))
    with path.open("wb") as file:
        file.write(head.removesuffix("]}").encode())

        def write_features(_index: int, frame: GisFrame) -> None:
            for feature in _iter_features(frame, grid, products, scale):
                file.writelines([next(separators), to_json(feature, fallback=np.ndarray.tolist)])

        yield write_features
        file.write(b"]}")


def _iter_features(
    frame: GisFrame, grid: Grid, products: ForecastProducts, scale: ColorScale
) -> Iterator[dict[str, Any]]:
    """Yield disjoint features: one for each edit, and one for each of the model's categories outside the edits."""

    def build_feature(category: int, polygons: list, edit: AppliedEdit | None) -> dict[str, Any]:
        properties: dict[str, Any] = frame.period.times | {
            "category": CATEGORIES[category],
            "pm25": scale.ranges[category],
            "label": frame.period.label,
            "fill": scale.colors[category],
        }
        if "date" in frame.period.times:
            properties |= {"edited": edit is not None, "edit_reason": edit.reason if edit else None}
        geometry = {"type": "MultiPolygon", "coordinates": polygons}
        return {"type": "Feature", "properties": properties, "geometry": geometry}

    edited_shape = None
    for edit in reversed(frame.edits):
        shape = shapely.intersection(_build_edit_shape(edit, products), shapely.box(*grid.bounds))
        if polygons := _to_rings(shape if edited_shape is None else shape - edited_shape):
            yield build_feature(edit.category, polygons, edit)
        edited_shape = shape if edited_shape is None else shape | edited_shape
    for category, polygons in enumerate(_iter_contours(frame.log_model_pm25, grid, scale)):
        if edited_shape is not None:
            shapes = shapely.make_valid([shapely.Polygon(rings[0], rings[1:]) for rings in polygons])
            polygons = _to_rings(shapely.difference(shapes, edited_shape))
        if polygons:
            yield build_feature(category, polygons, None)


def _iter_contours(field: np.ndarray, grid: Grid, scale: ColorScale) -> Iterator[list[list[np.ndarray]]]:
    """Yield the polygons of each class of `scale`, each as a list of (point, 2) rings."""
    west, south, east, north = grid.bounds
    x = np.r_[west, grid.lon, east]
    y = np.r_[south, grid.lat, north]
    generator = contourpy.contour_generator(x, y, np.pad(field, 1, "edge"), fill_type="OuterOffset")
    minimum = np.fmin.reduce(field, axis=None)
    maximum = np.fmax.reduce(field, axis=None)
    for low, high in pairwise([-np.inf, *scale.breaks, np.inf]):
        if high < minimum or low > maximum:
            yield []
            continue
        points, offsets = cast(tuple[list[np.ndarray], list[np.ndarray]], generator.filled(low, high))
        yield [np.split(np.round(rings, 6), ends[1:-1]) for rings, ends in zip(points, offsets, strict=True)]


def _build_edit_shape(edit: AppliedEdit, products: ForecastProducts) -> shapely.Geometry:
    """Return a zone's polygon, or a circle of MONITOR_RADIUS_KM around a place."""
    if edit.kind == "zone":
        zones = products.zones
        return shapely.geometry.shape(zones.geometries[zones.table.id.tolist().index(edit.id)])
    place = products.outlook.get_area(edit.kind, edit.id)
    assert place is not None
    circle = shapely.Point(place.longitude, place.latitude).buffer(MONITOR_RADIUS_KM / KM_PER_DEGREE)
    return shapely.affinity.scale(circle, xfact=1 / np.cos(np.radians(place.latitude)))


def _to_rings(shapes: shapely.Geometry | np.ndarray) -> list[list[np.ndarray]]:
    """Return the polygons in `shapes` as lists of (point, 2) rings, oriented as RFC 7946 requires."""
    parts = shapely.get_parts(shapely.get_parts(shapes))  # a collection can hold multipolygons
    polygons = shapely.orient_polygons(parts[shapely.area(parts) > 0])
    return [[shapely.get_coordinates(ring) for ring in shapely.get_rings(polygon)] for polygon in polygons]


def _build_kml(periods: Sequence[Period], grid: Grid, scale: ColorScale, title: str, comment: str) -> bytes:
    """Return a KML document with a legend, and a ground overlay `<index>.png` for each of `periods`."""

    def add_element(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for name, value in children.items():
            ElementTree.SubElement(element, name).text = str(value)
        return element

    legend = "".join(
        f'<tr><td bgcolor="{color}" width="30"></td><td>{name}</td><td>{value_range}</td></tr>'
        for color, name, value_range in zip(scale.colors, CATEGORIES, scale.ranges, strict=True)
    )
    root = ElementTree.Element("kml", xmlns="http://www.opengis.net/kml/2.2")
    description = f"<p>{escape(comment)}</p><p>{scale.title}</p><table>{legend}</table>"
    document = add_element(root, "Document", name=title, description=description)
    west, south, east, north = grid.bounds
    for index, (label, times) in enumerate(periods):
        is_hourly = "begin" in times  # hours follow the time slider, and days are switched on one at a time
        overlay = add_element(document, "GroundOverlay", name=label, visibility=int(is_hourly or index == 0))
        if is_hourly:
            add_element(overlay, "TimeSpan", begin=times["begin"], end=times["end"])
        add_element(overlay, "color").text = "a0ffffff"
        add_element(overlay, "Icon", href=f"{index:03d}.png")
        add_element(overlay, "LatLonBox", north=north, south=south, east=east, west=west)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


@contextmanager
def _open_kmz(path: Path, kml: bytes, grid: Grid, scale: ColorScale) -> Iterator[FrameWriter]:
    """Yield a writer of the PNG overlays that the document `kml` refers to."""
    zoom = max(MIN_OVERLAY_SIZE // max(grid.shape), 1)
    palette = [channel for color in (*scale.colors, "#000000") for channel in ImageColor.getrgb(color)]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("doc.kml", kml)

        def write_overlay(index: int, frame: GisFrame) -> None:
            image = Image.fromarray(scale.classify(frame.log_pm25)[::-1].repeat(zoom, 1).repeat(zoom, 0))
            image.putpalette(palette)
            buffer = io.BytesIO()
            image.save(buffer, "png", transparency=len(scale.colors), compress_level=2)
            archive.writestr(f"{index:03d}.png", buffer.getvalue())

        yield write_overlay
