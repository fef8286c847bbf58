import json

import numpy as np
import pandas as pd
import pytest
import shapely
from pyproj import Transformer
lazy import geopandas as gpd
lazy import rasterio

from smokecal.configs.errors import InputError
from smokecal.configs.loading import load_settings
from smokecal.configs.presets import find_region_preset, load_region_presets, load_us_states, write_region_config
from smokecal.ingest.common.grid import Grid
from smokecal.maps.geography import check_geography
from smokecal.maps.geography.atlas import load_boundaries, load_or_build
from smokecal.maps.geography.places import (
    disambiguate_names,
    find_home_states,
    load_gazetteer,
    load_places,
    load_study_places,
)
from smokecal.maps.geography.zones import load_zones
from smokecal.maps.local_time import find_timezone_indices
from tests.maps.factories import make_settings

GRID = Grid(np.linspace(46.4, 48.4, 21), np.linspace(-122.8, -119.2, 37))
VALLEY = shapely.box(-120.55, 47.35, -120.3, 47.45).segmentize(0.01)  # two and a half cells


def save_shapes(path, shapes, crs=4326, **columns):
    gpd.GeoDataFrame(columns, geometry=shapes, crs=4326).to_crs(crs).to_file(path)


def save_population(path, people, background=0):
    """A 1 km grid in UTM with the given number of people at each (lon, lat)."""
    counts = np.full((200, 200), background, np.float32)
    for position, count in people.items():
        x, y = Transformer.from_crs(4326, 32610, always_xy=True).transform(*position)
        counts[int((5_350_000 - y) // 1000), int((x - 600_000) // 1000)] = count
    transform = rasterio.Affine(1000, 0, 600_000, 0, -1000, 5_350_000)
    with rasterio.open(path, "w", "GTiff", 200, 200, 1, "EPSG:32610", transform, "float32", nodata=-1) as raster:
        raster.write(counts, 1)


def get_cell_weights(zones):
    weights = zones.weights.parts.sum(axis=0)
    return {round(float(GRID.get_centers(cell)[1]), 1): weights[cell] for cell in np.flatnonzero(weights > 1e-4)}


@pytest.fixture(scope="module")
def county_zones(tmp_path_factory):
    directory = tmp_path_factory.mktemp("counties")
    return load_zones(make_settings(directory), directory, GRID)


@pytest.mark.slow
def test_default_zones_are_the_counties_mostly_inside(county_zones):
    counties = county_zones.table.set_index("name")
    assert counties.loc["Kittitas County, WA"][["id", "coverage"]].tolist() == ["53037", 1]
    assert "Whatcom County, WA" not in counties.index
    weights = county_zones.weights
    np.testing.assert_allclose(np.add.reduceat(weights.parts.sum(axis=1), weights.first_part[:-1]), 1)


@pytest.mark.slow
def test_county_outlines_are_simplified_without_gaps_or_overlaps(county_zones):
    exact = shapely.from_geojson([json.dumps(geometry) for geometry in county_zones.geometries])
    outlines = shapely.from_geojson([json.dumps(geometry) for geometry in county_zones.outlines.values()])
    assert shapely.get_num_coordinates(outlines).sum() < 0.5 * shapely.get_num_coordinates(exact).sum()
    assert shapely.hausdorff_distance(outlines, exact).max() < 0.015
    assert shapely.coverage_is_valid(outlines, gap_width=0.001)


@pytest.mark.parametrize(("file", "crs"), [("z.shp", 2927), ("z.gpkg", 3857), ("z.geojson", 4326)])
def test_custom_zones_in_any_crs_are_weighted_by_area(tmp_path, file, crs):
    save_shapes(tmp_path / file, [VALLEY], crs, Basin=["Valley"])
    zones = load_zones(make_settings(tmp_path, zones=file, zone_name="basin", zone_weights="area"), tmp_path, GRID)
    assert get_cell_weights(zones) == pytest.approx({-120.5: 0.4, -120.4: 0.4, -120.3: 0.2}, abs=1e-3)
    assert zones.outlines == {"Valley": zones.geometries[0]}


@pytest.mark.slow
def test_counties_are_weighted_by_town_population(county_zones, tmp_path):
    """Nearly all of King County lives in its western third, which is under half of its area."""
    western_fractions = {}
    for zones in (county_zones, load_zones(make_settings(tmp_path, zone_weights="area"), tmp_path, GRID)):
        king = zones.table.id.tolist().index("53033")
        western = (GRID.get_points()[1] < -121.95)[None].astype(float)
        western_fractions[zones.table.weighting[king]] = zones.weights.mean(western)[0, king]
    assert western_fractions["towns"] > 0.9 > 0.5 > western_fractions["area"]


@pytest.mark.slow
def test_duplicate_town_names_are_disambiguated(tmp_path):
    towns = load_gazetteer(make_settings(tmp_path, bbox=(-124, 45, -119, 50)), tmp_path)
    assert sorted(towns.area[towns.name == "Vancouver"]) == ["Canada", "WA"]
    assert {"Twisp", "Pasco"} < set(towns.name)
    duplicates = pd.DataFrame({"name": ["A", "B", "A"], "latitude": [47.0, 1, -3.5], "longitude": [-120.0, 1, 8]})
    assert disambiguate_names(duplicates).tolist() == ["A (47.00°N 120.00°W)", "B", "A (3.50°S 8.00°E)"]


def test_population_weights_fall_back_to_area_in_an_unpopulated_zone(tmp_path):
    save_shapes(tmp_path / "z.gpkg", [VALLEY, shapely.box(-121, 48, -120.9, 48.1)], name=["Valley", "Peaks"])
    save_population(tmp_path / "people.tif", {(-120.5, 47.4): 100, (-120.4, 47.4): 300}, background=-1)
    zones = load_zones(make_settings(tmp_path, zones="z.gpkg", population="people.tif"), tmp_path, GRID)
    assert zones.table.weighting.tolist() == ["population", "area"]
    weights = get_cell_weights(zones)
    assert (weights[-120.5], weights[-120.4]) == pytest.approx((0.25, 0.75), abs=0.01)


def test_places_are_read_from_a_spreadsheet_and_again_after_it_changes(tmp_path):
    path = tmp_path / "Places.CSV"
    settings = make_settings(tmp_path, places="Places.CSV")
    path.write_text("Our schools\n\nTown;Lat;Long\nTwisp;48,36;-120,12\nTwisp;48,3;-120,1\nBoise;43,6;-116,2\n")
    assert "Boise" in check_geography(settings, tmp_path)[0].message
    table = load_places(settings, tmp_path).table
    assert table[["id", "latitude"]].to_numpy().tolist() == [["Twisp", 48.36], ["Twisp (2)", 48.3]]
    path.write_text("name,latitude,longitude\nChelan,47.84,-120.02\n")
    assert load_places(settings, tmp_path).table.name.tolist() == ["Chelan"]


@pytest.mark.parametrize(
    ("spellings", "groups"),
    [(["OMAK", "Omak", "", "Omak.", "Omak"], ["Omak", "Omak", "?", "Omak", "Omak"]), (["", ""], ["?", "?"])],
)
def test_group_spellings_are_normalized(tmp_path, spellings, groups):
    rows = "".join(f"{number},48.36,-120.12,{group}\n" for number, group in enumerate(spellings))
    (tmp_path / "p.csv").write_text(f"id,latitude,longitude,group\n{rows}")
    assert load_study_places(make_settings(tmp_path, places="p.csv"), tmp_path)["group"].fillna("?").tolist() == groups


def test_study_places_from_a_table_in_memory_omit_those_outside(tmp_path):
    places = pd.DataFrame({"name": ["Twisp", "Boise"], "latitude": [48.36, 43.6], "longitude": [-120.12, -116.2]})
    assert load_study_places(make_settings(tmp_path), tmp_path, places).name.tolist() == ["Twisp"]


def test_places_from_a_projected_vector_file(tmp_path):
    save_shapes(tmp_path / "p.gpkg", [shapely.Point(-120.12, 48.36), VALLEY], 32610, NAME=["Twisp", "Valley"])
    table = load_places(make_settings(tmp_path, places="p.gpkg"), tmp_path).table
    assert (table.longitude[0], table.latitude[0]) == (-120.12, 48.36)
    assert VALLEY.contains(shapely.Point(table.longitude[1], table.latitude[1]))


def save_without_prj(path):
    save_shapes(path, [VALLEY], name=["a"])
    path.with_suffix(".prj").unlink()


@pytest.mark.parametrize(
    ("key", "file", "content", "message"),
    [
        ("places", "p.csv", lambda path: None, "does not exist"),
        ("places", "p.csv", "name,lat,lon\nTwisp,48.36,120.12\n", "western longitudes are negative"),
        ("places", "p.csv", "name,lat,lon\nTwisp,-120.12,48.36\n", "line 2"),
        ("places", "p.csv", "name,lat,lon\nTwisp,,-120\nOmak,48,-120\n", "no latitude or longitude"),
        ("places", "p.csv", "name,lat,lon\n", "no rows"),
        ("zones", "z.geojson", "<html>Not found</html>", "cannot be read"),
        ("zones", "z.csv", "name,size\na,1\n", "no shapes"),
        ("zones", "z.shp", save_without_prj, "coordinate system"),
        ("zones", "z.gpkg", lambda path: save_shapes(path, [VALLEY], acres=[1]), "zone_name"),
        ("zones", "z.gpkg", lambda path: save_shapes(path, [VALLEY.centroid], name=["a"]), "not a polygon"),
        ("zones", "z.gpkg", lambda path: save_shapes(path, [shapely.box(0, 0, 1, 1)], name=["a"]), "no zone inside"),
        ("logo", "logo.svg", "<svg/>", "PNG or JPEG"),
        ("logo", "logo.png", lambda path: None, "PNG or JPEG"),
        ("population", "people.tif", "nonsense", "cannot be read"),
        ("population", "people.tif", lambda path: save_population(path, {}), "no population"),
        ("population", "people.tif", lambda path: save_population(path, {}, -9999), "negative"),
    ],
)
def test_invalid_file_raises_an_error_that_names_it(tmp_path, key, file, content, message):
    if callable(content):
        content(tmp_path / file)
    else:
        (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message) as error:
        check_geography(make_settings(tmp_path, **{key: file}), tmp_path)
    assert file in str(error.value)


def test_corrupt_cache_is_rebuilt(tmp_path):
    def build():
        return {"values": np.arange(5)}

    load_or_build(tmp_path, "test", 1, build)
    assert load_or_build(tmp_path, "test", 1, dict)["values"].tolist() == [0, 1, 2, 3, 4]
    path = tmp_path / "cache/geography/test.zip"
    original = path.read_bytes()
    for offset in range(0, len(original), 23):
        for corrupted in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 0xFF]) + original[offset + 1 :],
        ):
            path.write_bytes(corrupted)
            assert load_or_build(tmp_path, "test", 1, build)["values"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("bounds", "sea", "land", "border"),
    [
        ((-124, 46.5, -121, 49.5), (-122.45, 47.7), (-122.3, 47.6), (-122, 49)),  # Puget Sound
        ((-130, 50, -112, 58), (-129.5, 51), (-122.7, 53.9), (-120, 56)),  # British Columbia
        ((140, -40, 152, -33), (151, -39), (146, -35), (141, -36)),  # Victoria, Australia
        ((-5, 41, 5, 45), (-3, 44.5), (0, 42), (0, 42.7)),  # across the prime meridian
    ],
)
def test_water_and_border_positions(tmp_path, bounds, sea, land, border):
    lines = load_boundaries(tmp_path, bounds)
    is_water = [
        sum(shapely.contains_xy(shapely.Polygon(ring), *point) for ring in lines.water) % 2 for point in (sea, land)
    ]
    assert is_water == [1, 0]
    assert shapely.MultiLineString(lines.states).distance(shapely.Point(border)) < 0.06


def test_home_state_is_found_for_every_state_preset_and_not_for_other_regions():
    assert [code for code, state in load_us_states().items() if find_home_states(state.box) != (code,)] == []
    assert find_home_states((-116.1, 44.3, -104.0, 49.0)) == ("MT",)
    assert find_home_states((-125, 42, -110, 50)) == ()
    assert len(find_home_states(load_region_presets()["US"].box)) == 51


@pytest.mark.slow
def test_national_preset_assigns_each_place_and_county_its_time_zone(tmp_path):
    settings = load_settings(write_region_config(find_region_preset("us"), tmp_path))
    expected = {
        (47.61, -122.33): "America/Los_Angeles",
        (47.68, -116.78): "America/Los_Angeles",  # Coeur d'Alene, in Idaho
        (44.03, -116.96): "America/Denver",  # Ontario, in Oregon
        (33.45, -112.07): "America/Phoenix",
        (31.76, -106.49): "America/Denver",  # El Paso
        (30.42, -87.22): "America/Chicago",  # Pensacola
        (41.59, -87.35): "America/Chicago",  # Gary
        (39.77, -86.16): "America/New_York",  # Indianapolis
        (43.65, -79.38): "America/New_York",  # Toronto
        (46.75, -115.2): "America/Los_Angeles",  # Clearwater County, Idaho, whose nearest town is in Montana
        (36.1, -109.6): "America/Denver",  # the Navajo Nation, which has daylight saving time
        (44.0, -126.0): "America/Los_Angeles",  # at sea
    }
    latitude, longitude = np.array(list(expected)).T
    indices = find_timezone_indices(settings.region.timezones, latitude, longitude)
    assert [settings.region.timezones[index] for index in indices] == list(expected.values())
    assert {"El Paso, TX", "Seattle, WA", "Memphis, TN"} < set(load_places(settings, tmp_path).table.name)
    tennessee = Grid(np.arange(35, 36.7, 0.1), np.arange(-87.5, -83.4, 0.1))
    timezones = load_zones(settings, tmp_path, tennessee).table.set_index("name").timezone
    counties = ["Davidson County, TN", "Cumberland County, TN", "Roane County, TN", "Hamilton County, TN"]
    assert timezones[counties].tolist() == ["America/Chicago"] * 2 + ["America/New_York"] * 2
