"""Each format is read back with a library other than its writer."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from lxml import etree
from PIL import Image
lazy import geopandas as gpd
lazy import rasterio
lazy import tifffile

from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.writers.gis import write_gis
from tests.maps.factories import make_issue, make_settings, set_forecast

pytestmark = pytest.mark.slow

# The only hazardous cell, in the second hour.
LATITUDE = 48.0
LONGITUDE = -122.24


@pytest.fixture(scope="module")
def gis_directory(tmp_path_factory, output_directory):
    directory = tmp_path_factory.mktemp("gis")
    settings = make_settings(
        directory, gis=["geotiff", "geojson", "kmz"], note="<b>&\x0b", agency="Air\x00Desk", draws=50
    )
    issue = replace(
        make_issue(settings, hours=3, simulated=True, models={"a\x01b": pd.Timestamp(0)}), note="\x1b\uffff."
    )
    set_forecast(issue.grid, 12_000, time=issue.times[1], lat=LATITUDE, lon=LONGITUDE)
    write_gis(ForecastProducts(issue, settings, output_directory), directory)
    return directory


def test_geotiff_is_cloud_optimized_and_georeferenced(gis_directory):
    with tifffile.TiffFile(gis_directory / "hourly.tif") as tiff:
        page = tiff.pages[0]
        geo = tiff.geotiff_metadata
        assert page.is_tiled
        assert page.offset < min(page.dataoffsets)
        assert "Simulated" in page.tags["GDAL_METADATA"].value
        bands = page.asarray()
    assert b"LAYOUT=IFDS_BEFORE_DATA" in (gis_directory / "hourly.tif").read_bytes()[:200]
    band, row, column = np.unravel_index(bands.argmax(), bands.shape)
    (west, north), (width, height) = geo["ModelTiepoint"][3:5], geo["ModelPixelScale"][:2]
    assert (west + (column + 0.5) * width, north - (row + 0.5) * height) == pytest.approx((LONGITUDE, LATITUDE))
    assert (band, geo["GeographicTypeGeoKey"]) == (1, 4326)
    assert bands.max() == pytest.approx(12_000, rel=1e-5)


def test_geojson_polygons_are_valid_and_partition_the_grid(gis_directory):
    contours = gpd.read_file(gis_directory / "hourly.geojson")
    assert contours.is_valid.all()
    containing = contours[contours.contains(shapely.Point(LONGITUDE, LATITUDE))]
    assert containing.category.tolist() == ["Good", "Hazardous", "Good"]
    assert containing.geometry.iloc[1].centroid.coords[0] == pytest.approx((LONGITUDE, LATITUDE), abs=1e-4)
    assert shapely.area(contours.geometry.to_numpy()).sum() == pytest.approx(3 * 3.68 * 2.08)
    assert all(part.exterior.is_ccw for part in shapely.get_parts(contours.geometry.to_numpy()))
    assert gpd.read_file(gis_directory / "daily.geojson").date.astype(str).unique().tolist() == ["2015-08-22"]


def test_kmz_overlay_is_georeferenced_and_escaped(gis_directory):
    with zipfile.ZipFile(gis_directory / "hourly.kmz") as archive:
        document = etree.fromstring(archive.read("doc.kml"))
        overlay = document.findall(".//{http://www.opengis.net/kml/2.2}GroundOverlay")[1]
        image = Image.open(io.BytesIO(archive.read(overlay.findtext(".//{*}href")))).convert("RGB")
    west, south, east, north = (
        float(overlay.findtext(f".//{{*}}{side}")) for side in ("west", "south", "east", "north")
    )
    rows, columns = np.nonzero((np.asarray(image) == (0x7E, 0, 0x23)).all(axis=2))
    assert west + (columns.mean() + 0.5) / image.width * (east - west) == pytest.approx(LONGITUDE)
    assert north - (rows.mean() + 0.5) / image.height * (north - south) == pytest.approx(LATITUDE)
    assert overlay.findtext(".//{*}end") == "2015-08-23T01:00:00Z"
    assert "&lt;b&gt;&amp;" in document.findtext(".//{*}description")


@pytest.mark.parametrize(
    ("position", "day_index", "category", "pm25_range", "reason"),
    [
        ((-120.9, 47.1), 0, "Hazardous", (225.5, 325.4), "New fire near Cle Elum"),
        ((-122.33, 47.6), 1, "Unhealthy", (55.5, 125.4), "East wind <i>expected</i>"),
        ((-122.33, 47.6), 0, "Good", (0, 9), ""),
    ],
)
def test_daily_files_show_edits(published_issue, position, day_index, category, pm25_range, reason):
    directory = published_issue.directory / "gis"
    polygons = gpd.read_file(directory / "daily.geojson")
    polygons = polygons[polygons.date.astype(str) == f"2015-08-{22 + day_index}"]
    assert polygons.is_valid.all()
    assert shapely.area(polygons.geometry.to_numpy()).sum() == pytest.approx(3.68 * 2.08)
    containing = polygons[polygons.contains(shapely.Point(position))]
    assert containing[["category", "edit_reason"]].fillna("").to_numpy().tolist() == [[category, reason]]
    with rasterio.open(directory / "daily.tif") as official, rasterio.open(directory / "daily_model.tif") as model:
        assert pm25_range[0] <= round(float(next(official.sample([position]))[day_index]), 1) <= pm25_range[1]
        assert next(model.sample([position]))[day_index] < 55.5
