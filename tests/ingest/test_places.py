"""Places keep their ids, groups and weights, in tables and in vector files."""

import zipfile
from pathlib import Path

import geopandas as gpd
import pandas as pd
import pytest

from smokecal.configs.errors import InputError
from smokecal.ingest.places import read_features, read_places

EXPORTS = Path(__file__).with_name("exports")
TWO_COUNTIES = ["06997000100", "06999000100"]
ONE_COUNTY = ["06999000100", "06999000200"]
POPULATION = {"population": [1200, 3400]}
GROUP = {"group": ["Valley", "Valley"]}


@pytest.fixture
def read_columns(tmp_path):
    def read_columns(header, first, second):
        (tmp_path / "a.csv").write_text(f"lat,lon,{header}\n39.4,-120.3,{first}\n39.5,-120.4,{second}\n")
        return read_places(tmp_path / "a.csv", weights=True)

    return read_columns


@pytest.mark.parametrize(
    ("number", "ids", "weights"),
    [
        (40, TWO_COUNTIES, POPULATION | GROUP),
        (41, TWO_COUNTIES, {}),
        (42, ONE_COUNTY, POPULATION | GROUP),
        (48, ONE_COUNTY, {}),
        (49, ONE_COUNTY, {}),
        (50, ONE_COUNTY, POPULATION),
        (53, ONE_COUNTY, {"population": [783, 3400]}),
    ],
)
def test_export_gives_the_expected_places(number, ids, weights):
    places, warnings = read_places(next(EXPORTS.glob(f"{number}-*")), weights=True)
    expected = {"id": ids, "latitude": [39.4, 39.5], "longitude": [-120.3, -120.4]} | weights
    assert (places.drop(columns="name").to_dict("list"), warnings) == (expected, [])


@pytest.mark.parametrize(
    ("columns", "ids"),
    [
        (("STATEFP,COUNTYFP,TRACTCE,BLKGRPCE", "6,999,100,1", "6,999,100,2"), ["069990001001", "069990001002"]),
        (("STATEFP10,COUNTYFP10,COUNAME", "06,997,Lake", "41,997,Lake"), ["06997", "41997"]),
        (("name,school_code", "Lincoln,007", "Lincoln,008"), ["007", "008"]),
        (("name,county_fips", "Omak,53047", "Twisp,53047"), ["Omak", "Twisp"]),
        (("ZCTA5CE20", "01001", "01002"), ["01001", "01002"]),
        (("id,GEOID", "a,01", "b,02"), ["a", "b"]),
    ],
)
def test_id_column_is_found_or_composed(read_columns, columns, ids):
    assert read_columns(*columns)[0]["id"].tolist() == ids


@pytest.mark.parametrize("heading", ["POP20", "E_TOTPOP", "Population 2020", "P1_001N", "B01003_001E"])
def test_population_headings(read_columns, heading):
    assert read_columns(f"id,pop_density,{heading}", "a,9,1200", "b,9,3400")[0]["population"].tolist() == [1200, 3400]


def test_repeated_ids_and_unused_population_columns_warn(read_columns):
    places, warnings = read_columns("name,pop_over_65", "Twisp,1", "Twisp,2")
    assert (places["id"].tolist(), "population" in places) == (["Twisp", "Twisp (2)"], False)
    assert '"pop_over_65" is not used' in warnings[0].message
    assert "1 ids repeat" in warnings[1].message


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (("id,pop2010,pop2020", "a,1,2", "b,1,2"), "may both be the population"),
        (("GEOID", "6.999E+09", "6.999E+09"), "has lost digits"),
        (("area", "1", "2"), 'no column is headed "id", "GEOID" or "name"'),
    ],
)
def test_ambiguous_columns_raise(read_columns, columns, message):
    with pytest.raises(InputError, match=message):
        read_columns(*columns)


def test_row_of_units_and_gis_coordinates(tmp_path):
    (tmp_path / "a.csv").write_text("name,POINT_X,POINT_Y\n,degrees,degrees\nTwisp,-120.1,48.4\n")
    assert read_places(tmp_path / "a.csv")[0].to_numpy().tolist() == [["Twisp", "Twisp", 48.4, -120.1]]


def test_table_without_rows_raises():
    with pytest.raises(InputError, match="has no rows"):
        read_places(pd.DataFrame(columns=["name", "lat", "lon"]))


def test_zipped_gazetteer(tmp_path):
    with zipfile.ZipFile(tmp_path / "tracts.zip", "w") as archive:
        archive.write(EXPORTS / "49-gazetteer-tracts.txt", "tracts.txt")
    assert read_places(tmp_path / "tracts.zip")[0]["id"].tolist() == ONE_COUNTY


def test_vector_file_prefers_geoid_to_feature_numbers(tmp_path):
    (tmp_path / "a.geojson").write_text(gpd.read_file(EXPORTS / "40-tracts-as-vectors.geojson").to_json())
    assert read_places(tmp_path / "a.geojson")[0]["id"].tolist() == TWO_COUNTIES
    assert read_features(tmp_path / "a.geojson").index.tolist() == [f"1 ({code})" for code in TWO_COUNTIES]


def test_places_are_read_from_a_data_frame():
    places, warnings = read_places(pd.DataFrame({"id": ["007", "007"], "lat": [47.5, 48], "lon": -120.25}))
    assert places[["id", "latitude", "longitude"]].values.tolist() == [["007", 47.5, -120.25], ["007 (2)", 48, -120.25]]
    assert warnings[0].message.startswith("DataFrame: 1 ids repeat")
