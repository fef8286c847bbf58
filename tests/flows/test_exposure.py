"""`exposure`: the daily estimates, their draws and validation, and the definitions of smoke."""

import re
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
lazy import geopandas

from smokecal.calibrate.spatial.operational.fit import OperationalFit
from smokecal.configs.errors import InputError
from smokecal.flows.exposure import estimate_exposure, run_exposure
from smokecal.flows.storage.decisions import MonitorDecision, store_decision
from smokecal.ingest.reading import read_samples

FIRST_DATE = pd.Timestamp("2024-08-03")
LAST_DATE = pd.Timestamp("2024-08-04")
PLACES = "GEOID,latitude,longitude,population,group\n01,47,-120,300,east\n02,47.001,-120,100,east\n03,47.8,-120.9,0,\n"
SAMPLES_HEADER = "Date,Site ID,Daily Mean PM2.5 Concentration,Site Latitude,Site Longitude\n"
Study = namedtuple("Study", ["case", "table", "draws"])

pytestmark = pytest.mark.slow


def read_daily_means(simulated_case):
    table = pd.read_csv(simulated_case.directory / "monitors_data.csv", index_col=0, parse_dates=True).tz_localize(None)
    days = table.shift(freq="-8h").resample("D")
    return days.mean().where(days.count() >= 18)


def read_methods(simulated_case):
    return (simulated_case.output_directory / "methods.txt").read_text()


def add_filter_samples(simulated_case, text, keys=""):
    (simulated_case.directory / "samples.csv").write_text(text)
    simulated_case.append_to_config(f'[[monitors]]\npath = "samples.csv"\nperiod = "24h"\n{keys}')


@pytest.fixture(scope="module")
def exposure_study(base_case, tmp_path_factory):
    """A finished study of two days: its `case`, its `table` by (id, date), and its `draws`."""
    study_case = base_case.copy(tmp_path_factory.mktemp("study") / "case")
    directory = study_case.directory
    monitor = pd.read_csv(directory / "monitors_meta.csv").iloc[0]
    (directory / "places.csv").write_text(f"{PLACES}beside,{monitor.latitude},{monitor.longitude},0,\nfar,10,10,5,\n")
    plume = {"Start": ["2024216 1500"], "End": ["2024216 2000"], "Density": ["Medium"]}
    plumes = geopandas.GeoDataFrame(plume, geometry=[shapely.box(-120.2, 46, -119, 48)], crs=4326)
    plumes.to_file(directory / "0803.shp")
    study_case.configure_output('places = "places.csv"')
    study_case.append_to_config('[[fires]]\nsource = "hms-plumes"\npath = "{time:%m%d}.shp"')
    study_case.append_to_config('[exposure]\nsmoke_definition = "excess"')
    path = run_exposure(study_case.settings, study_case.output_directory, FIRST_DATE, LAST_DATE, draws=400, folds=2)
    table = pd.read_csv(path, dtype={"id": str}).set_index(["id", "date"]).sort_index()
    draws = pd.read_parquet(path.with_name("exposure_draws.parquet"))
    return Study(study_case, table, draws)


def test_output_covers_all_units_and_days_without_replaying_issues(exposure_study):
    simulated_case, table, draws = exposure_study
    assert table.query("kind != 'zone'").index.unique("id").tolist() == ["01", "02", "03", "all", "beside", "east"]
    assert "Chelan County, WA" in set(table.name)
    assert list(draws) == ["kind", "id", "date", "draw", "pm25", "pm25_smoke"]
    assert len(draws) == 400 * len(table)
    season = xr.load_dataset(simulated_case.output_directory / "season.nc")
    assert (season.sizes["time"], season.indexes["day"].tolist()) == (48, [FIRST_DATE, LAST_DATE])
    np.testing.assert_allclose(season.pm25_daily.sel(lat=47, lon=-120, method="nearest"), table.pm25["01"], atol=0.11)
    assert not list(simulated_case.output_directory.glob("[0-9]*"))


def test_table_summarizes_draws_and_smoke_is_excess_of_same_draws(exposure_study):
    _, table, draws = exposure_study
    rows = draws.astype({"id": str, "date": str}).merge(table.reset_index(), on=["id", "date"], suffixes=("", "_table"))
    np.testing.assert_allclose(rows.pm25_smoke, np.maximum(rows.pm25 - rows.pm25_background, 0), atol=0.11, rtol=1e-3)
    assert (rows.pm25 < rows.pm25_table + 0.05).mean() == pytest.approx(0.5, abs=0.04)
    assert (rows.pm25 > rows.pm25_p95 + 0.05).mean() == pytest.approx(0.05, abs=0.02)
    assert not table.smoke_day[table.pm25_smoke < 4.9].any()
    assert table.smoke_day[table.pm25_smoke > 15].dropna().all()


def test_draws_are_joint_and_groups_are_population_weighted(exposure_study):
    _, table, draws = exposure_study
    draws_by_unit = draws.astype({"id": str, "date": str}).pivot_table("pm25", "draw", ["id", "date"])
    np.testing.assert_allclose(
        draws_by_unit["east"], 0.75 * draws_by_unit["01"] + 0.25 * draws_by_unit["02"], rtol=2e-3, atol=0.01
    )
    assert table.population["all"].tolist() == [400, 400]
    distance_km = table.km_to_monitor
    np.testing.assert_allclose(distance_km["east"], 0.75 * distance_km["01"] + 0.25 * distance_km["02"], atol=0.1)
    assert table.query("kind == 'zone'").km_to_monitor.between(1, 300).all()
    first = draws_by_unit["01"].iloc[:, 0]
    nearby_correlation, next_day_correlation, distant_correlation = (
        first.corr(draws_by_unit[name].iloc[:, day], "spearman") for name, day in [("02", 0), ("01", 1), ("03", 0)]
    )
    assert nearby_correlation > 0.9 > next_day_correlation > 0.25 > abs(distant_correlation)


def test_plume_columns_are_missing_without_plume_file(exposure_study):
    flags = exposure_study.table.loc[["01", "03"], ["hms_plume", "smoke_day_hms"]].fillna("").to_numpy().tolist()
    assert flags == [["medium", True], ["", ""], ["none", False], ["", ""]]


def test_estimate_at_monitor_equals_its_reading(exposure_study):
    simulated_case, table, _ = exposure_study
    np.testing.assert_allclose(
        table.pm25["beside"], read_daily_means(simulated_case)["sim0001"][FIRST_DATE:LAST_DATE], rtol=0.1
    )
    assert table.km_to_monitor["beside"].tolist() == [0, 0]


def test_held_out_estimate_is_independent_of_its_monitor(exposure_study, tmp_path):
    simulated_case = exposure_study.case.copy(tmp_path / "changed")
    before = pd.read_csv(simulated_case.output_directory / "validation.csv").set_index(["site", "date"])
    assert list(before)[:4] == ["observed", "pm25", "pm25_p05", "pm25_p95"]
    np.testing.assert_allclose(
        before.observed["sim0001"], read_daily_means(simulated_case)["sim0001"][FIRST_DATE:LAST_DATE], atol=0.05
    )
    r2 = pd.read_csv(simulated_case.output_directory / "validation_scores.csv").r2[0]
    assert f"daily R2 was {r2:.2f}" in read_methods(simulated_case)
    simulated_case.change_readings(lambda table: table.update(table[["sim0001"]] * 1.5))
    run_exposure(simulated_case.settings, simulated_case.output_directory, FIRST_DATE, LAST_DATE, draws=3, folds=2)
    after = pd.read_csv(simulated_case.output_directory / "validation.csv").set_index(["site", "date"])
    pd.testing.assert_frame_equal(*(rows.loc["sim0001"].drop(columns="observed") for rows in (before, after)))
    assert not before.pm25.equals(after.pm25)


def test_filter_samples_alone_determine_days_and_scale_hours(simulated_case):
    text = simulated_case.config.read_text()
    simulated_case.replace_in_config(text[text.index("[[monitors]]") : text.index("[operations]")], "")
    add_filter_samples(
        simulated_case, SAMPLES_HEADER + "08/01/2024,A,5,47,-120\n08/03/2024,A,180,47,-120\n08/13/2024,A,-999,47,-120\n"
    )
    run_exposure(simulated_case.settings, simulated_case.output_directory, FIRST_DATE, LAST_DATE, draws=2)
    cell = xr.load_dataset(simulated_case.output_directory / "season.nc").sel(lat=47, lon=-120, method="nearest")
    np.testing.assert_allclose([cell.pm25_daily[0], cell.pm25[:24].mean()], 180, rtol=0.1)
    sampled, unsampled = cell.pm25_daily_percentile[-1] / cell.pm25_daily
    assert sampled < 1.4 < 2 < unsampled
    assert "No monitor has a daily mean on 1 days from 2024-08-04" in read_methods(simulated_case)


def test_samples_are_merged_by_site_and_position_and_can_be_excluded(simulated_case):
    rows = ["01,A,4,47,-120,88101", "01,A,6,47,-120,88101", "01,A,70,47,-120,81102", "01,A,9,47.5,-120,88101"]
    rows += ["02,A,8,47,-120,88101", "01,B,8,20,-120,88101"]
    lines = "date,site,pm25,lat,lon,Parameter Code\n" + "".join(f"2024-08-{row}\n" for row in rows)
    add_filter_samples(simulated_case, lines, '[[exclude]]\nsite = "A"\nstart = "2024-08-02T12"')
    assert read_samples(simulated_case.settings).set_index("site").pm25.to_dict() == {"A": 5, "A (2)": 9}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2024-08-01 05:00,A,5,47,-120", "a date alone"),
        ("2024-08-01,A,0.012,47,-120", "mg/m3"),
        ("2024-08-01,A,5,,", "position"),
    ],
)
def test_invalid_samples_raise_input_error(simulated_case, row, message):
    add_filter_samples(simulated_case, f"{SAMPLES_HEADER}{row}\n")
    with pytest.raises(InputError, match=message):
        read_samples(simulated_case.settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--start 2024-08-05 --end 2024-08-04", "before --start"),
        ("--start 2024-08-03T06 --end 2024-08-04", "local days"),
        ("--start 2199-08-03 --end 2199-08-04", "not over yet"),
        ("--start 2024-08-03 --end 2024-08-04 --draws 0", "--draws must be"),
        ("--start 2024-08-03 --end 2024-08-04 --holdout-folds 1", "at least 2"),
        ("--start 2024-08-03 --end 2024-08-04 --places nowhere.csv", "nowhere.csv"),
        ("--start 2020-08-03 --end 2020-08-03", "No monitor"),
    ],
)
def test_invalid_arguments_exit_with_status_2_and_write_nothing(simulated_case, run_cli, options, message):
    exit_status, _, stderr = run_cli("exposure", simulated_case.config, *options.split())
    assert exit_status == 2
    assert message in stderr.splitlines()[-1]
    assert not list(simulated_case.output_directory.glob("[es]*.*"))


def test_sensors_affect_estimates_but_are_not_validated(exposure_study, tmp_path):
    simulated_case = exposure_study.case.copy(tmp_path / "sensors")
    readings = pd.read_csv(simulated_case.directory / "monitors_data.csv", index_col=0)["sim0001"].dropna()
    noise = np.random.default_rng(0).lognormal(0, 0.1, (3, len(readings)))
    sensors = (
        pd.DataFrame(
            {"site": f"s{k}", "latitude": 47 + k / 200, "longitude": -120, "pm25": (readings * factors).round(1)}
        )
        for k, factors in enumerate(noise)
    )
    pd.concat(sensors).rename_axis("time").to_csv(simulated_case.directory / "sensors.csv")
    simulated_case.append_to_config('[[monitors]]\npath = "sensors.csv"\nclass = "sensor"')
    run_exposure(simulated_case.settings, simulated_case.output_directory, FIRST_DATE, LAST_DATE, draws=2, folds=2)
    after = pd.read_csv(simulated_case.output_directory / "exposure.csv", dtype={"id": str}).query("id == '01'")
    assert (after.pm25.to_numpy() != exposure_study.table.pm25["01"].to_numpy()).any()
    assert "low-cost sensors" in read_methods(simulated_case)
    assert pd.read_csv(simulated_case.output_directory / "validation.csv").site.str.startswith("sim").all()


def test_estimates_do_not_depend_on_requested_dates_or_stored_fits(
    exposure_study, shared_issued_case, tmp_path, monkeypatch
):
    """A new window of days starts on 5 August, and a new chunk of hours on that day's first UTC hour.

    The chunks' fit does not converge, and only one of the directories contains an earlier fit that does.
    """
    monkeypatch.setattr(OperationalFit, "converged", property(lambda fit: fit.issue_time < pd.Timestamp("2024-08-06")))
    shutil.copytree(shared_issued_case.output_directory / "fits", tmp_path / "long" / "fits")
    simulated_case = exposure_study.case.copy(tmp_path / "case")
    periods = {"long": ("2024-08-04", "2024-08-05"), "short": ("2024-08-05", "2024-08-05")}
    for name, period in periods.items():
        run_exposure(simulated_case.settings, tmp_path / name, *map(pd.Timestamp, period), draws=5)
    for filename, read in (("exposure.csv", pd.read_csv), ("exposure_draws.parquet", pd.read_parquet)):
        long, short = (read(tmp_path / name / filename).astype({"date": str}) for name in periods)
        pd.testing.assert_frame_equal(long[long.date == "2024-08-05"].reset_index(drop=True), short, check_dtype=False)
    long, short = (xr.load_dataset(tmp_path / name / "season.nc") for name in periods)
    xr.testing.assert_allclose(long.sel(time=short.time, day=short.day), short, rtol=0.01, atol=0.01)
    assert "calibration has not converged" in long.attrs["warnings"]
    table = pd.read_csv(tmp_path / "long" / "exposure.csv", dtype={"id": str}).set_index(["id", "date"])
    assert table.pm25["01", "2024-08-04"] == exposure_study.table.pm25["01", "2024-08-04"]


def test_separate_output_directory_uses_service_store_and_desk_exclusions(simulated_case, tmp_path):
    monitors = pd.read_csv(simulated_case.directory / "monitors_meta.csv", index_col=0)
    places = monitors[["latitude", "longitude"]].rename_axis("id")
    issue_time = pd.Timestamp("2024-08-05T12")
    simulated_case.run(issue_time)
    expected = read_daily_means(simulated_case)["sim0002"][FIRST_DATE]
    decision = {"site": "sim0001", "action": "exclude", "start": pd.Timestamp("2024-08-01"), "reason": "faulty"}
    exclusion = MonitorDecision(made_at=issue_time, author="", issue_time=issue_time, **decision)
    store_decision(simulated_case.output_directory, exclusion)
    feed_path = simulated_case.directory / "monitors_data.csv"
    pd.read_csv(feed_path).tail(12).to_csv(feed_path, index=False)  # earlier hours are now only in the store

    day = estimate_exposure(simulated_case.config, FIRST_DATE, FIRST_DATE, places, tmp_path / "study").squeeze("date")
    assert day.km_to_monitor.sel(location="sim0001") > 1
    assert day.km_to_monitor.sel(location="sim0002") == 0
    assert day.pm25.sel(location="sim0002").item() == pytest.approx(expected, rel=0.1)


def test_plume_definition_is_default_with_plume_feed(exposure_study, tmp_path):
    simulated_case = exposure_study.case.copy(tmp_path / "case")
    simulated_case.replace_in_config('smoke_definition = "excess"', "")
    exposure = estimate_exposure(simulated_case.config, FIRST_DATE.date(), LAST_DATE.date(), draws=2)
    assert (exposure.attrs["smoke_definition"], exposure.pm25.dims) == ("plume", ("date", "location"))
    smoke = exposure.pm25_smoke.sel(location=["01", "03"])
    np.testing.assert_allclose(smoke, [[exposure_study.table.pm25_smoke["01"].iloc[0], 0], [np.nan, np.nan]], atol=0.1)
    assert exposure.smoke_day[1].isnull().all()
    season = xr.load_dataset(simulated_case.output_directory / "season.nc")
    outside_plume = season.pm25_smoke.sel(lat=47.8, lon=-120.9, method="nearest")
    np.testing.assert_array_equal(outside_plume, [0] * 24 + [np.nan] * 24)
    assert "on days with a plume overhead" in read_methods(simulated_case)


def test_no_fire_definition_subtracts_configured_run(exposure_study, tmp_path):
    simulated_case = exposure_study.case.copy(tmp_path / "case")
    coords = {
        "time": pd.date_range("2024-08-01T01", "2024-08-04T08", freq="h"),
        "lat": np.arange(44.0, 50),
        "lon": np.arange(-124.0, -116),
    }
    no_fire = xr.DataArray(
        np.full([len(axis) for axis in coords.values()], 2.0), coords, name="pm25", attrs={"units": "ug/m3"}
    )
    no_fire.to_netcdf(simulated_case.directory / "no_fire.nc")
    simulated_case.replace_in_config(
        'smoke_definition = "excess"', '[exposure.no_fire]\npath = "no_fire.nc"\nstamp = "end"'
    )
    exposure = estimate_exposure(simulated_case.config, FIRST_DATE, LAST_DATE, draws=2)
    np.testing.assert_allclose(exposure.pm25_smoke[0], np.maximum(exposure.pm25[0] - 2, 0), atol=1e-2)
    assert exposure.pm25_smoke[1].isnull().all()  # the run ends before this day
    assert "a model run without fires" in read_methods(simulated_case)


def test_high_readings_without_model_or_plume_are_not_smoke_days(simulated_case):
    text = simulated_case.config.read_text()
    simulated_case.replace_in_config(text[text.index("[forecast]") : text.index("[[monitors]]")], "")
    exposure = estimate_exposure(simulated_case.config, FIRST_DATE, LAST_DATE, draws=2)
    is_high = exposure.pm25_smoke >= np.maximum(5, exposure.pm25_background)
    assert is_high.any()
    np.testing.assert_array_equal(exposure.smoke_day, np.where(is_high, np.nan, 0))


def test_documented_pooling_example_recovers_simulated_effect(exposure_study, tmp_path, monkeypatch):
    simulated_case, table, _ = exposure_study
    shutil.copytree(simulated_case.output_directory, tmp_path / "study")
    health = (
        table.query("kind == 'place'")
        .reset_index()
        .rename(columns={"pm25_mean": "exposure"})[["id", "date", "exposure"]]
    )
    health = health.loc[health.index.repeat(20)]
    health.assign(outcome=np.random.default_rng(0).normal(0.5 * health.exposure)).to_csv(tmp_path / "health.csv")
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "exposure.md").read_text()
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], namespace)
    assert abs(namespace["effect"] - 0.5) < 2 * namespace["standard_error"] < 0.5
