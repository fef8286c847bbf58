"""The official outlook: edits, the NowCast, days, yesterday's verification, and its stored forms."""

import json
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
lazy import geopandas as gpd
lazy import jsonschema

from smokecal.maps.aqi import CATEGORIES
from smokecal.maps.issue import Edit
from smokecal.maps.localization import ENGLISH
from smokecal.maps.outlook import read_outlook
from smokecal.maps.outlook.official import build_schema, format_trend
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.products import write_products
from tests.maps.factories import (
    KITTITAS_ID,
    SEATTLE_ID,
    WENATCHEE_ID,
    add_incidents,
    make_issue,
    make_settings,
    set_forecast,
    set_readings,
)

TODAY = date(2015, 8, 22)
TOMORROW = date(2015, 8, 23)
CHELAN_COUNTY_ID = "53007"
KING_COUNTY_ID = "53033"


def get_place(outlook, name):
    return next(area for area in outlook.areas if (area.kind, area.name) == ("place", name))


def list_trend_types(trend):
    return [event.type for event in trend]


@pytest.fixture(scope="module")
def settings(output_directory):
    return make_settings(output_directory, draws=50)


@pytest.fixture(scope="module")
def products(settings, output_directory):
    return ForecastProducts(make_issue(settings), settings, output_directory)


def test_zone_edit_sets_category_aqi_and_advice_inside_the_zone(products):
    outlook = products.outlook.apply_edits([Edit(KING_COUNTY_ID, TODAY, "Hazardous", "New fire", "zone")])
    seattle = get_place(outlook, "Seattle")
    today = seattle.days[0]
    assert (today.category, today.aqi, today.model.category, seattle.advice_category) == (5, 301, 0, 5)
    assert (today.edit.name, today.edit.reason) == ("King County, WA", "New fire")
    assert format_trend(seattle.trend, ENGLISH) == "The forecaster expects Hazardous on Sat 22 Aug."
    assert list_trend_types(seattle.model_trend) == ["steady"]
    assert outlook.get_area("monitor", "seattle").days[0].category == 5
    assert seattle.days[1].edit is None
    assert get_place(outlook, "Tacoma") == get_place(products.outlook, "Tacoma")


def test_place_edit_overrides_a_later_zone_edit(products):
    edits = [
        Edit(SEATTLE_ID, TODAY, "Moderate", "Sea breeze", "place", aqi=77),
        Edit(KING_COUNTY_ID, TODAY, "Hazardous", "New fire", "zone"),
    ]
    outlook = products.outlook.apply_edits(edits)
    assert [get_place(outlook, name).days[0].aqi for name in ("Seattle", "Kent")] == [77, 301]


def test_edit_to_a_lower_category_takes_its_highest_aqi_and_keeps_measured_advice(products):
    outlook = products.outlook.apply_edits([Edit(CHELAN_COUNTY_ID, TODAY, "Moderate", "Rain", "zone")])
    measured = get_place(outlook, "Wenatchee")
    estimated = get_place(outlook, "Entiat")
    assert (measured.days[0].aqi, measured.advice_category) == (100, CATEGORIES.index("Unhealthy"))
    assert (estimated.days[0].aqi, estimated.advice_category) == (100, CATEGORIES.index("Moderate"))


@pytest.mark.parametrize(
    ("day", "category", "expected"),
    [
        (22, "Very Unhealthy", ["worsens", "clears", "edit"]),  # the model's own category
        (22, "Good", ["edit"]),
        (24, "Hazardous", ["worsens", "edit"]),
        (24, "Moderate", ["worsens", "clears", "edit"]),
    ],
)
def test_edit_removes_only_the_statements_that_it_contradicts(products, day, category, expected):
    outlook = products.outlook.apply_edits([Edit(WENATCHEE_ID, date(2015, 8, day), category, "Reason", "place")])
    assert list_trend_types(get_place(outlook, "Wenatchee").trend) == expected


@given(
    st.lists(
        st.tuples(
            st.sampled_from([("zone", KING_COUNTY_ID), ("place", SEATTLE_ID), ("monitor", "007"), ("place", "absent")]),
            st.dates(date(2015, 8, 20), date(2015, 8, 28)),
            st.sampled_from(CATEGORIES),
        ),
        max_size=6,
    )
)
def test_any_edits_keep_aqi_in_its_category_and_can_be_undone(products, choices):
    edits = [Edit(area_id, day, category, "Reason", kind) for (kind, area_id), day, category in choices]
    outlook = products.outlook.apply_edits(edits)
    for area in outlook.areas:
        assert tuple(day.date for day in area.days) == outlook.dates
        for day in area.days:
            assert day.category == (None if day.aqi is None else np.searchsorted([50, 100, 150, 200, 300], day.aqi))
    assert outlook.apply_edits([]) == products.outlook


def test_edit_applies_to_the_points_and_cells_inside_it(settings, output_directory):
    edits = (
        Edit(WENATCHEE_ID, TODAY, "Hazardous", "Fire in town", "place"),
        Edit(KITTITAS_ID, date(2015, 8, 26), "Unhealthy", "Stagnant air", "zone"),
    )
    products = ForecastProducts(replace(make_issue(settings), edits=edits), settings, output_directory)
    # 3 km and 8 km north of Wenatchee, and Roslyn in Kittitas County.
    latitude = np.array([47.45, 47.495, 47.2235])
    longitude = np.array([-120.31, -120.31, -120.993])
    cells = products.issue.cells.find_nearest_cells(np.array([47.42, 47.6, 47.2235]), longitude)
    for points in (products.select_points(latitude, longitude), products.select_cells(cells)):
        assert (points.edit_index[0] >= 0).tolist() == [True, False, False]
        assert (points.category[0, 0], points.aqi[0, 0], points.advice_category[0]) == (5, 301, 5)
        assert list_trend_types(points.trends[points.trend_index[0]]) == ["edit"]
        assert points.category[3].tolist() == [-1, -1, -1]
        assert points.aqi[4].tolist() == [-1, -1, 175]


@pytest.mark.slow
def test_listed_place_and_its_point_have_the_same_nowcast_and_trend(settings, output_directory):
    issue = add_incidents(make_issue(settings, sd=0.6))
    issue.grid.log_quantile.values += np.random.default_rng(0).normal(0, 0.3, issue.grid.pm25_raw.shape)
    products = ForecastProducts(issue, settings, output_directory)
    places = products.outlook.rank_areas("place")
    points = products.select_points(*np.array([(place.latitude, place.longitude) for place in places]).T)
    assert len({place.trend for place in places}) > 5
    assert [points.trends[index] for index in points.trend_index] == [place.trend for place in places]
    assert points.now_aqi.tolist() == [place.now.aqi for place in places]


def test_now_is_the_monitors_nowcast_and_not_the_last_hour(settings, output_directory):
    issue = make_issue(settings, hours=2)
    readings = [34.9, 43, 50, 64.9, 69.2, 66.2, 53.7, 48.6, 49.2, 35, np.nan, 21]
    issue = set_readings(issue, "007", issue.observations.pm25.index[-12:], readings)
    products = ForecastProducts(issue, settings, output_directory)
    now = get_place(products.outlook, "Wenatchee").now
    assert (now.pm25, now.aqi, now.is_measured) == (28.4, 87, True)  # EPA's worked example
    assert products.hourly.query("lead == 0").nowcast_aqi.tolist() == [area.now.aqi for area in products.outlook.areas]


@pytest.mark.slow
def test_unconfirmed_reading_sets_the_advice_and_replaces_steady(settings, output_directory):
    issue = add_incidents(make_issue(settings))
    yakima = get_place(ForecastProducts(issue, settings, output_directory).outlook, "Yakima")
    assert (yakima.now.unconfirmed_pm25, yakima.advice_category) == (600, 5)
    assert list_trend_types(yakima.trend) == ["unconfirmed"]


@pytest.mark.parametrize(
    ("median", "sd", "expected"),
    [
        (200, 0.2, "Smoke is likely until at least Monday 5 pm; it is too soon to say when it will clear."),
        (36, 0.8, "It is too uncertain to say when the smoke will clear."),
        (20, 0.2, "Likely to clear by Saturday 6 pm."),
    ],
)
@pytest.mark.slow
def test_trend_of_a_smoky_place_states_whether_it_clears(settings, output_directory, median, sd, expected):
    issue = make_issue(settings)
    set_forecast(issue.hindcast, 150)
    set_forecast(issue.grid, median, sd=sd)
    set_forecast(issue.grid, 150, time=issue.issue_time)
    quincy = get_place(ForecastProducts(issue, settings, output_directory).outlook, "Quincy")
    assert format_trend(quincy.trend, ENGLISH) == expected


def test_forecast_from_monitors_alone_states_its_limit_and_never_steady(settings, output_directory):
    issue = make_issue(settings, mode="monitors only")
    issue.grid.pm25_raw[:] = np.nan
    outlook = ForecastProducts(issue, settings, output_directory).outlook
    assert list_trend_types(get_place(outlook, "Seattle").trend) == ["monitors_only"]
    assert {area.trend[-1].type for area in outlook.areas} == {"monitors_only"}


@pytest.mark.parametrize(
    ("issue_time", "hour_count", "expected_days"),
    [
        ("2015-08-23T00", 40, [22, 23]),  # seven hours of the 24th
        ("2015-08-23T00", 45, [22, 23, 24]),  # twelve
        ("2015-08-23T06", 27, [22, 23]),  # 11 pm daylight time
        ("2015-08-23T07", 26, [23]),  # midnight, when the standard-time day has one hour left
    ],
)
@pytest.mark.slow
def test_days_start_today_and_need_twelve_hours(settings, output_directory, issue_time, hour_count, expected_days):
    issue = make_issue(settings, hours=hour_count, issue_time=pd.Timestamp(issue_time))
    products = ForecastProducts(issue, settings, output_directory)
    assert [day.day for day in products.outlook.dates] == expected_days
    assert products.daily_grid.indexes["day"].day.tolist() == expected_days


@pytest.mark.slow
def test_default_place_is_in_the_regions_state(tmp_path):
    settings = make_settings(tmp_path, bbox=(-124.8, 45.5, -116.9, 49.0), draws=50, zone_weights="area")
    issue = make_issue(settings, hours=2, step=0.2)
    set_forecast(issue.grid, 900, lat=slice(45, 45.6))
    outlook = ForecastProducts(issue, settings, tmp_path).outlook
    assert not outlook.rank_areas("place")[0].in_jurisdiction
    assert outlook.default_area.name == "Wenatchee"
    assert not get_place(outlook, "Portland").in_jurisdiction


@pytest.mark.slow
def test_yesterday_is_the_last_forecast_before_the_day_and_counts_a_monitor_once(settings, tmp_path, output_directory):
    (tmp_path / "cache").symlink_to(output_directory / "cache")
    # Friday the 21st begins at 08Z in standard time.
    for issue_time, category in (("2015-08-21T08", "Moderate"), ("2015-08-21T09", "Hazardous")):
        issue = make_issue(settings, hours=26, issue_time=pd.Timestamp(issue_time))
        edit = Edit(WENATCHEE_ID, date(2015, 8, 21), category, "Reason", "place")
        write_products(replace(issue, edits=(edit,)), settings, tmp_path / f"{issue.issue_time:%Y%m%d%H}", maps=False)
    issue = make_issue(settings, hours=2)
    issue = set_readings(issue, "yakima", slice("2015-08-21T09", "2015-08-21T15"), np.nan)  # leaves 17 hours
    verified = ForecastProducts(issue, settings, tmp_path).outlook.list_verified_areas()
    assert [area.name for area in verified] == ["Seattle", "Wenatchee", "Beyond the box"]
    yesterday = verified[1].yesterday
    assert (yesterday.category, yesterday.observed_category, yesterday.observed_pm25) == (1, 3, 104)


@pytest.mark.slow
def test_json_is_valid_under_the_documented_schema_and_round_trips(published_issue):
    directory = published_issue.directory
    schema = json.loads((directory / "outlook.schema.json").read_text())
    document = json.loads((directory / "outlook.json").read_text())
    jsonschema.validate(document, schema, format_checker=jsonschema.FormatChecker())
    assert json.loads(read_outlook(directory, published_issue.settings).model_dump_json()) == document
    assert (document["issue_time"], document["areas"][0]["days"][1]["category"]) == (
        "2015-08-23T00:00:00Z",
        "Unhealthy",
    )
    document["areas"][0]["days"][0]["category"] = 3
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


def test_schema_equals_the_documented_one():
    """If this fails, regenerate the file, and raise `schema_version` unless fields were only added."""
    assert build_schema() == json.loads((Path(__file__).parents[2] / "docs/outlook.schema.json").read_text())


@pytest.mark.slow
def test_geojson_has_place_points_and_zone_polygons_with_official_values(published_issue):
    layer = gpd.read_file(published_issue.directory / "outlook.geojson").set_index("name")
    zones = layer[layer.kind == "zone"]
    assert set(layer[layer.kind == "place"].geom_type) == {"Point"}
    assert zones.is_valid.all()
    assert all(polygon.exterior.is_ccw for polygon in shapely.get_parts(zones.geometry.to_numpy()))
    assert zones.geometry["Kittitas County, WA"].contains(layer.geometry["Ellensburg"])
    columns = ["day1_category", "day1_aqi", "day1_color", "day1_edited", "day2_edited"]
    for name in ("Kittitas County, WA", "Ellensburg"):
        assert layer.loc[name, columns].tolist() == ["Hazardous", 301, "#7E0023", True, False]
    assert layer.day5_category.isna().all()


def test_tables_of_an_older_issue_are_migrated(settings, tmp_path):
    directory = tmp_path / "2015082100"
    directory.mkdir()
    (directory / "outlook.csv").write_text(
        "kind,id,name,latitude,longitude,monitor,date,category,aqi,pm25,pm25_p05,pm25_p95,p_good,p_moderate,"
        "p_sensitive,p_unhealthy,p_very_unhealthy,p_hazardous,part_day,worst_hour,model_category,edited,edit_reason\n"
        "place,007,'=A,47.4,-120.3,,2015-08-21,Hazardous,72,20.5,10,30,0,1,0,0,0,0,False,,Moderate,True,New fire\n"
    )
    (area,) = read_outlook(directory, settings).areas
    (day,) = area.days
    assert (area.id, area.name, day.category, day.aqi, day.edit.reason) == ("007", "=A", 5, 301, "New fire")
    assert (day.model.category, day.model.aqi, day.model.part_day) == (1, 72, False)


def test_unreadable_outlook_is_none_with_a_warning(settings, tmp_path, caplog):
    assert read_outlook(tmp_path, settings) is None
    (tmp_path / "outlook.json").write_text('{"schema_version": 1, "iss')
    assert read_outlook(tmp_path, settings) is None
    assert str(tmp_path) in caplog.text
