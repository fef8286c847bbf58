import subprocess
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.calibrate.aggregation import iter_zone_paths
from smokecal.ingest.observations import Observations
from smokecal.maps.aqi import AQI_TABLES, CATEGORIES, PROBABILITY_COLUMNS
from smokecal.maps.captions import get_forecaster_note
from smokecal.maps.geography.zones import load_zones
from smokecal.maps.issue import Edit
from smokecal.maps.localization import ENGLISH
from smokecal.maps.outlook.conditions import format_monitor_notices, get_monitor_status
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.products import write_products
from smokecal.maps.streaming import GraphOptions
from smokecal.maps.writers.tables import write_tables
from tests.maps.factories import (
    KITTITAS_ID,
    compute_stored_grid,
    make_issue,
    make_settings,
    set_forecast,
    set_readings,
)


@pytest.fixture
def settings(output_directory):
    return make_settings(output_directory, draws=100)


@pytest.fixture
def write_outlook_table(settings, output_directory, tmp_path):
    """A function that writes an issue's tables in `tmp_path`, and returns outlook.csv by name and date."""

    def write_and_read(issue):
        write_tables(ForecastProducts(issue, settings, output_directory, GraphOptions(has_daily_grid=False)), tmp_path)
        return pd.read_csv(tmp_path / "outlook.csv", dtype={"id": str}).set_index(["name", "date"]).sort_index()

    return write_and_read


@pytest.mark.slow
def test_sites_has_every_monitor_and_agrees_with_the_grid(published_issue):
    _, _, directory = published_issue
    sites = pd.read_csv(directory / "sites.csv", dtype={"id": str})
    assert sites[sites.kind == "monitor"].groupby("id").size().to_dict() == dict.fromkeys(
        ["007", "beyond", "seattle", "yakima"], 49
    )
    assert {"'=1+1", "<script>window.hacked=1</script>"} < set(sites.name)
    town = sites[sites.name == "Wenatchee"]
    cell = xr.load_dataset(directory / "calibrated.nc").sel(lat=47.4235, lon=-120.3103, method="nearest")
    np.testing.assert_allclose(town.pm25_p95, cell.pm25_percentile.sel(percentile=95), atol=0.17, rtol=0.016)
    assert town.local_start.iloc[0] == "2015-08-22T16:00-07:00"
    assert sites[sites.id == "007"].observed.dropna().tolist() == [104]


@pytest.mark.slow
def test_todays_mean_combines_readings_and_forecast(settings, write_outlook_table):
    outlook = write_outlook_table(make_issue(settings, sd=1e-4))
    today = outlook.loc["Wenatchee-Fifth St", "2015-08-22"]
    assert today.pm25 == pytest.approx((16 * 104 + 8 * 204) / 24, abs=0.11)
    assert (today.hours_observed, today.hours_forecast, today.part_day) == (16, 8, False)
    assert (today.category, today.p_very_unhealthy, today.aqi) == ("Very Unhealthy", 1, 213)
    assert outlook.loc["Wenatchee"].hours_observed.tolist() == [16, 0, 0]
    assert outlook.loc["Quincy"].hours_estimated.tolist() == [16, 0, 0]
    assert outlook.loc["Wenatchee"].part_day.tolist() == [False, False, True]
    np.testing.assert_allclose(outlook[list(PROBABILITY_COLUMNS)].sum(axis=1), 1)

    tomorrow = outlook.loc["Wenatchee-Fifth St", "2015-08-23"]
    assert (tomorrow.clears_at, tomorrow.p_clears, tomorrow.p_worsens) == ("2015-08-23T17:00-07:00", 1, 0)
    assert today.worsens_at == "2015-08-22T18:00-07:00"  # from 104 to 204 in the first hour
    assert outlook.loc["Seattle"][["clears_at", "worsens_at"]].isna().all(axis=None)


@pytest.mark.slow
def test_no_change_is_reported_just_below_a_breakpoint(settings, write_outlook_table):
    issue = make_issue(settings)
    set_forecast(issue.grid, 35.3)
    set_forecast(issue.hindcast, 35.3)
    assert write_outlook_table(issue).loc["Quincy"][["clears_at", "worsens_at"]].isna().all(axis=None)


@pytest.mark.parametrize(("issue_time", "expected_pm25"), [("2015-08-22T20", 204), ("2015-08-23T00", None)])
@pytest.mark.slow
def test_unknown_past_hours_never_count_as_clean_air(settings, write_outlook_table, issue_time, expected_pm25):
    """Today has 13 known hours in the first case, and 9 in the second."""
    issue = replace(make_issue(settings, sd=1e-4, issue_time=pd.Timestamp(issue_time)), hindcast=None)
    issue = set_readings(issue, "007", slice(None), np.nan)
    days = write_outlook_table(issue).loc["Wenatchee-Fifth St"]
    assert days.pm25.get("2015-08-22") == pytest.approx(expected_pm25, abs=0.11)
    assert days.part_day.get("2015-08-22", True)


@pytest.mark.slow
def test_category_is_that_of_the_median_for_a_wide_forecast(settings, write_outlook_table, tmp_path):
    issue = make_issue(settings)
    set_forecast(issue.grid, 31, sd=1.2)
    quincy = write_outlook_table(issue).loc["Quincy", "2015-08-23"]
    assert quincy.category == "Unhealthy for Sensitive Groups"
    assert quincy.p_sensitive < max(quincy.p_moderate, quincy.p_unhealthy)
    for name in ("outlook.csv", "zone_outlook.csv"):
        table = pd.read_csv(tmp_path / name)
        category = AQI_TABLES["2024"].classify(table.pm25)
        assert table.category.tolist() == table.model_category.tolist() == [CATEGORIES[index] for index in category]
        worse = (table[list(PROBABILITY_COLUMNS)] * (np.arange(6) >= category[:, None])).sum(axis=1)
        np.testing.assert_allclose(table.p_category_or_worse, worse, atol=0.003)
        assert (table.p_category_or_worse >= 0.5).all()


@pytest.mark.slow
def test_peak_hour_is_empty_unless_the_paths_agree(settings, write_outlook_table):
    issue = make_issue(settings)
    for lead, time in enumerate(issue.times):
        set_forecast(issue.grid, 60 * 0.99**lead, sd=0.8, time=time)
    set_forecast(issue.grid, 900, time=issue.times[20], lon=slice(-121, -119))
    tomorrow = write_outlook_table(issue).xs("2015-08-23", level="date")
    assert tomorrow.loc["Seattle", ["worst_hour", "best_hour"]].isna().all()
    assert tomorrow.worst_hour["Quincy"] == "2015-08-23T12:00-07:00"


@pytest.mark.slow
def test_edited_rows_have_the_official_values_beside_the_models(published_issue):
    directory = published_issue.directory
    table = pd.concat(pd.read_csv(directory / name) for name in ("outlook.csv", "zone_outlook.csv"))
    edited = table.query("edited")
    assert edited[["name", "date", "category", "aqi", "edit_reason"]].to_numpy().tolist() == [
        ["Seattle", "2015-08-23", "Unhealthy", 151, "East wind <i>expected</i>"],
        ["Ellensburg", "2015-08-22", "Hazardous", 301, "New fire near Cle Elum"],
        ["Cle Elum", "2015-08-22", "Hazardous", 301, "New fire near Cle Elum"],
        ["<script>window.hacked=1</script>", "2015-08-23", "Unhealthy", 151, "East wind <i>expected</i>"],
        ["Kittitas County, WA", "2015-08-22", "Hazardous", 301, "New fire near Cle Elum"],
    ]
    assert table.model_aqi.tolist() == AQI_TABLES["2024"].compute_aqi(table.pm25).tolist()
    assert edited.iloc[0][["model_category", "p_category_or_worse"]].tolist() == ["Good", 0]
    assert table.query("name == 'Ellensburg'").clears_at.isna().all()


@pytest.mark.slow
def test_edit_past_the_horizon_has_a_row_without_model_values(settings, write_outlook_table):
    edit = Edit(KITTITAS_ID, date(2015, 8, 26), "Unhealthy", "Stagnant air", "zone")
    rows = write_outlook_table(replace(make_issue(settings), edits=(edit,))).loc["Ellensburg"]
    assert rows.index.tolist() == ["2015-08-22", "2015-08-23", "2015-08-24", "2015-08-26"]
    assert rows.iloc[-1][["category", "aqi", "hours_forecast"]].tolist() == ["Unhealthy", 175, 0]
    assert rows.iloc[-1][["model_category", "model_aqi", "pm25", "p_good"]].isna().all()


@pytest.mark.slow
def test_withheld_readings_and_silent_monitors_are_published_but_no_sensor(published_issue):
    directory = published_issue.directory
    withheld = pd.read_csv(directory / "withheld.csv")
    assert withheld[["id", "withheld", "reason", "unresolved"]].to_numpy().tolist() == [["yakima", 600, "spike", True]]
    now = pd.read_csv(directory / "sites.csv").query("lead == 0").set_index("name")
    assert now.loc["Yakima", ["monitor_status", "withheld", "withheld_reason"]].tolist() == ["unresolved", 600, "spike"]
    assert now.monitor_status[["Beyond the box", "Wenatchee"]].tolist() == ["silent", "reporting"]
    assert "600" in pd.read_csv(directory / "outlook.csv").query("name == 'Yakima'").monitor_note.iloc[0]
    texts = [path.read_text("utf-8") for path in (*directory.glob("*.csv"), directory / "index.html")]
    assert not any(word in text for text in texts for word in ("sensor-1", "Back porch", "777.7"))


@pytest.mark.parametrize(("days", "expected"), [(6, ["beyond"]), (8, [])])
def test_silent_monitor_is_reported_for_seven_days(tmp_path, days, expected):
    settings = make_settings(tmp_path)
    issue = make_issue(settings, hours=1)
    observations = replace(issue.observations, silent=pd.Series({"beyond": issue.issue_time - pd.Timedelta(days=days)}))
    status = get_monitor_status(replace(issue, observations=observations))
    assert status.status["beyond"] == "silent"
    assert (
        list(format_monitor_notices(status, issue.issue_time, settings, ENGLISH))
        == observations.get_site_notes().index.tolist()
        == expected
    )


@pytest.mark.parametrize(("note_until", "expected"), [("2015-08-22", "Desk\nStanding"), ("2015-08-21", "Desk")])
def test_configured_note_expires_after_note_until(tmp_path, note_until, expected):
    settings = make_settings(tmp_path, note="Standing", note_until=note_until)
    assert get_forecaster_note(replace(make_issue(settings, hours=1), note="Desk"), settings) == expected


@pytest.mark.slow
def test_zone_means_match_skewed_draws_at_every_cell(settings, output_directory):
    issue = replace(make_issue(settings, hours=24, sd=0.4, skew=2), hindcast=None)
    zones = load_zones(settings, output_directory, issue.cells)
    stored = compute_stored_grid(issue, settings, zones.weights, has_daily_grid=False)
    paths = next(iter_zone_paths(stored.paths, zones.weights, stored.zone_parts, 2000))
    zone = zones.table.name.tolist().index("Chelan County, WA")
    weights = zones.weights.parts[slice(*zones.weights.first_part[zone : zone + 2])].sum(axis=0)
    cells = np.flatnonzero(weights)
    scores = issue.draw(*issue.cells.get_centers(cells), 2000)
    raw = issue.grid.pm25_raw.values.reshape(24, -1)[:, cells]
    cell_draws = np.expm1(np.log1p(4 + raw) + np.where(scores < 0, 0.4, 0.8) * scores)
    expected = np.percentile((cell_draws @ weights[cells]).mean(axis=1), [5, 50, 95])
    np.testing.assert_allclose(np.percentile(paths.sel(zone=zone).mean("time"), [5, 50, 95]), expected, rtol=0.08)


@pytest.mark.parametrize("hours", [1, 3])
@pytest.mark.slow
def test_region_without_towns_counties_or_monitors_is_written(tmp_path, hours):
    settings = make_settings(tmp_path, bbox=(-140.0, 40.0, -139.99, 40.2), gis=["geotiff", "geojson", "kmz"])
    issue = make_issue(settings, hours=hours, mode="prior")
    observations = issue.observations
    no_observations = Observations.from_tables(observations.sites.iloc[:0], observations.pm25.iloc[:, :0])
    issue = replace(issue, observations=no_observations, at_monitors=issue.at_monitors.isel(site=[]), skill=None)
    write_products(issue, settings, tmp_path / "issue", maps=True)
    assert pd.read_csv(tmp_path / "issue/outlook.csv").empty
    assert "Not calibrated" in (tmp_path / "issue/index.html").read_text()


RUN_WITHOUT_MAPS = """
import sys
from pathlib import Path
from smokecal.maps.products import write_products
from tests.maps.factories import make_issue, make_settings
directory, output_directory = map(Path, sys.argv[1:])
settings = make_settings(directory)
write_products(make_issue(settings, hours=2), settings, directory, maps=False, output_directory=output_directory)
print(*{"matplotlib", "PIL", "geopandas", "shapely", "pyproj", "rasterio"} & set(sys.modules))
"""


@pytest.mark.slow
def test_cached_run_without_maps_imports_no_plotting_or_gis_library(settings, output_directory, tmp_path):
    write_products(make_issue(settings, hours=2), settings, tmp_path, maps=False, output_directory=output_directory)
    command = [sys.executable, "-c", RUN_WITHOUT_MAPS, tmp_path, output_directory]
    result = subprocess.run(command, capture_output=True, check=True, cwd=Path(__file__).parents[2])
    assert result.stdout.strip() == b""
