"""Quality control of monitors and sensors, on synthetic series and on a real network."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smokecal.configs.settings import Exclusion, Restoration
from smokecal.ingest.monitors.layouts import MonitorFile, build_readings
from smokecal.ingest.store.history import encode_readings
from smokecal.ingest.store.merge import SeriesTable, merge_series

START = pd.Timestamp("2015-08-20")
HOUR = pd.Timedelta(hours=1)
NAN = np.nan
SPIKE = "unconfirmed spike"
FLAT = "flat while nearby sites read smoke"
SIGNAL_LOSS = "zero straight after heavy smoke"
PLUME = [180, 215, 190, 205]


def make_series(site, values, north_km=0, **columns):
    starts = pd.date_range(START, periods=len(values), freq="h")
    position = {"latitude": 47 + north_km / 111.2, "longitude": -120.0}
    return build_readings(site=site, start=starts, pm25=np.array(values, float), **position, **columns)


def make_neighbors(level, hour_count, count=9, spacing_km=10, prefix="n", **columns):
    noise = np.exp(np.random.default_rng(count).normal(0, 0.1, (count, hour_count)))
    return [
        make_series(f"{prefix}{index}", level * noise[index], spacing_km * (index + 1), **columns)
        for index in range(count)
    ]


def run_checks(*series, exclusions=()):
    readings = encode_readings([pd.concat(series, ignore_index=True)], MonitorFile(Path()), None)
    hours = readings.rows["hour"]
    table = SeriesTable.from_stored_rows([readings], range(hours.min(), hours.max() + 1))
    return merge_series(table, table.times[0], exclusions, table.times[0])


def get_time_indices(cells):
    return ((cells["time_end"] - START) // HOUR - 1).tolist()


def find_marked_hours(observations, name):
    """Return the indices of the hours in which any site has a nonzero value of the variable `name`."""
    return np.flatnonzero(observations.readings[name].fillna(0).any("site")).tolist()


def list_values(observations, name):
    return observations.readings[name].to_series().dropna()


def get_last_probability(*series):
    return run_checks(*series).readings["unresolved_probability"].fillna(1).sel(site="a")[-1].item()


@pytest.mark.parametrize(
    ("values", "expected_reasons"),
    [
        ([5, -999, 99999, 6], {1: "out of range", 2: "out of range"}),
        ([5, 985, 985, 6, 2000], {1: "error code", 2: "error code", 4: "error code"}),
        ([25, -9.9, -9.99, -4], {1: "error code", 2: "error code"}),
        ([60, 985, 60], {1: "error code"}),
        ([60, 999, 999, 999], dict.fromkeys([1, 2, 3], "error code")),
        ([400, 700, 985, 1000, 800], {}),
        ([5, 6, 1234, 5], {2: SPIKE}),
        ([5, 6, 600, 5], {2: SPIKE}),
        ([5, 6, 1234], {2: SPIKE}),
        ([5, 6, 1234, 600], {}),
        ([5, 6, 450, 5], {}),
        ([700, *[NAN] * 6, 764], {}),
        ([4321], {0: SPIKE}),
        ([3, *[87.5] * 5], {}),
        ([3, *[87.5] * 6, 4], dict.fromkeys(range(2, 7), "stuck")),
        ([3, *[25] * 11], {}),
        ([3, *[0] * 47], {}),
        ([3, *[0] * 48], dict.fromkeys(range(2, 49), "stuck")),
        ([2, 56, -1, 0, 4], {}),
        ([200, 210, 3, 0, 1], {}),
    ],
)
def test_single_instrument_flags(values, expected_reasons):
    observations = run_checks(make_series("a", values))
    flags = observations.flags
    assert dict(zip(get_time_indices(flags), flags["reason"], strict=True)) == expected_reasons
    expected = [NAN if index in expected_reasons else value for index, value in enumerate(values)]
    np.testing.assert_array_equal(observations.pm25["a"], expected)


@pytest.mark.parametrize(
    ("before", "ceiling", "after"),
    [
        ([40, 250], [985] * 7, []),
        ([60, 180, 420, 760], [985] * 96, []),
        ([20, 60], [985, NAN, 985], []),
        ([6, 6, 55], [985] * 12, []),
        ([300], [0.985 * 1000 + 1e-10] * 30, [400]),
        ([90, 400], [500] * 30, []),
        ([300], [999.9] * 30, []),
        ([5], [985] * 2, [700]),
    ],
)
def test_full_scale_reached_through_smoke_is_a_lower_bound(before, ceiling, after):
    values = [*before, *ceiling, *after]
    observations = run_checks(make_series("a", values), *make_neighbors(5, len(values)))
    assert observations.flags.empty
    expected_indices = [len(before) + index for index, value in enumerate(ceiling) if value > 0]
    assert find_marked_hours(observations, "lower_bound") == expected_indices
    assert "at least" in observations.format_notes()[0]


@pytest.mark.parametrize(("peak", "code", "max_accepted_hours"), [(55, 985, 0), (120, 995, 3), (250, 985, 15)])
def test_days_of_a_code_after_one_smoky_hour_are_withheld(peak, max_accepted_hours, code):
    values = [6, 6, peak, *[code] * 120]
    observations = run_checks(make_series("a", values), *make_neighbors(6, len(values)))
    assert observations.readings["lower_bound"].sum() <= max_accepted_hours
    assert observations.pm25["a"].iloc[3 + max_accepted_hours :].isna().all()
    assert set(observations.flags["reason"]) == {"error code"}
    assert max(find_marked_hours(observations, "unresolved")) < 48


def test_full_scale_for_over_a_week_needs_smoke_nearby():
    saturated = make_series("a", [300, *[985] * 170])
    assert get_time_indices(run_checks(saturated, *make_neighbors(5, 171)).flags.query("unresolved")) == [169, 170]
    assert run_checks(saturated, *make_neighbors(400, 171)).flags.empty


def test_neighbors_sending_the_same_code_do_not_confirm_it():
    network = (make_series(f"s{index}", [5 + index, 999], index) for index in range(4))
    assert run_checks(*network).pm25.iloc[1].isna().all()


@pytest.mark.parametrize(
    ("values", "expected_indices"),
    [
        ([3, 1600], [1]),
        ([3, 1600, NAN, NAN], [1]),
        ([3, 1600, 4], []),
        ([3, *[985] * 30], [*range(1, 25)]),
        ([3, *[187.5] * 6], [*range(2, 7)]),
        ([3, 99999], []),
    ],
)
def test_withheld_high_reading_is_unresolved_until_a_valid_one_arrives(values, expected_indices):
    observations = run_checks(make_series("a", values))
    assert find_marked_hours(observations, "unresolved") == expected_indices
    probability = list_values(observations, "unresolved_probability")
    assert probability.between(0, 0.5, inclusive="neither").all()
    assert (probability.diff().dropna() < 0).all()
    assert observations.format_notes()[0].startswith("Monitor a: ")
    assert " withheld (" in observations.format_notes()[0]


@pytest.mark.parametrize(("value", "expected"), [(240, 1), (500, 8 / 9), (1000.5, 1 / 2), (4000.5, 1 / 9)])
def test_jump_probability_matches_its_equation(value, expected):
    assert get_last_probability(make_series("a", [5, 6, value])) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@settings(max_examples=8)
@given(previous=st.floats(2, 100), value=st.integers(100, 8000), neighbor=st.floats(2, 400))
def test_jump_probability_is_continuous_and_decreasing(previous, value, neighbor):
    neighbor_series = make_series("b", [neighbor, neighbor + 1], 20)
    lower, higher = (
        get_last_probability(make_series("a", [previous, factor * (value + 0.123)]), neighbor_series)
        for factor in (1, 1.05)
    )
    assert 0 <= lower - higher < 0.04


@pytest.mark.parametrize(("values", "unresolved"), [([5, 520], [520]), ([5, 520, NAN], [520]), ([5, 520, 400], [])])
def test_probable_jump_is_kept_and_unresolved_until_confirmed(values, unresolved):
    observations = run_checks(make_series("a", values))
    np.testing.assert_array_equal(observations.pm25["a"], values)
    assert list_values(observations, "unresolved").tolist() == unresolved


def test_collocated_instrument_refutes_a_jump():
    observations = run_checks(make_series("a", [5, 700]), make_series("b", [6, 7]))
    assert observations.pm25["a"].tolist() == [5.5, 7]
    assert list_values(observations, "unresolved").empty


@pytest.mark.parametrize(("north_km", "is_accepted"), [(45, True), (55, False), (0, False)])
def test_only_another_site_within_50_km_confirms_a_spike(north_km, is_accepted):
    assert run_checks(make_series("a", [5, 1200]), make_series("b", [30, 300], north_km)).flags.empty == is_accepted


@pytest.mark.parametrize(
    ("values", "is_withheld"),
    [
        ([0] * 36, True),
        ([7] * 4, True),
        ([0, 1, -1, 0.4, 0, -2], True),
        ([3, 2, 2, 2, 4, 1, 0, 3] * 5, False),  # a clean valley
    ],
)
def test_flat_instrument_is_withheld_only_among_smoky_neighbors(values, is_withheld):
    observations = run_checks(make_series("a", values), *make_neighbors(150, len(values), spacing_km=25))
    assert observations.flags["reason"].tolist() == [FLAT] * len(values) * is_withheld
    assert run_checks(make_series("a", values), *make_neighbors(8, len(values))).flags.empty


@pytest.mark.parametrize(
    ("fault", "spacing_km"),
    [
        ([0], 10),
        ([0], 100),
        ([-9.9], 10),
        ([-15] * 3, 10),
        ([0] * 60, 10),
        ([0.3, -2, 0, 1], 100),
        ([*[NAN] * 8, 0, 0], 10),
        ([0, *[NAN] * 5, 0], 10),
        ([-999, 0], 100),
    ],
)
def test_no_signal_after_a_local_plume_is_withheld_despite_clean_neighbors(fault, spacing_km):
    values = [*PLUME, *fault, 8]
    observations = run_checks(make_series("a", values), *make_neighbors(6, len(values), spacing_km=spacing_km))
    np.testing.assert_array_equal(observations.pm25["a"], [*PLUME, *[NAN] * len(fault), 8])


@pytest.mark.parametrize(
    ("neighbor_values", "north_km", "is_accepted"),
    [([150, 150, 10], 20, True), ([150, 150, 10], 100, False), ([40, 40, 10], 20, False), ([150] * 3, 20, False)],
)
def test_fall_to_zero_is_confirmed_by_a_nearby_site_clearing_from_similar_smoke(neighbor_values, north_km, is_accepted):
    observations = run_checks(make_series("a", [140, 150, 0]), make_series("b", neighbor_values, north_km))
    assert observations.flags.empty == is_accepted


def test_feed_outage_that_sends_zeros_for_all_sites_is_withheld():
    outage = [make_series(f"n{index}", [140 + index, 150 + index, 0, 0, 0], 10 * index) for index in range(4)]
    observations = run_checks(*outage)
    assert observations.pm25.iloc[2:].isna().all(axis=None)
    assert set(observations.flags["reason"]) == {SIGNAL_LOSS}


def test_feed_flags_are_withheld_with_their_reason():
    observations = run_checks(make_series("a", [4, 80, NAN, 5], flag=["", "agency flag: Invalid", "Calib", ""]))
    np.testing.assert_array_equal(observations.pm25["a"], [4, NAN, NAN, 5])
    assert observations.flags["reason"].tolist() == ["agency flag: Invalid", "Calib"]
    assert not observations.flags["unresolved"].any()


def test_restoration_overrides_checks_but_not_exclusions():
    series = make_series("a", [3, 600, 4, 1700])
    restoration = Restoration(site="a", start="2015-08-20T02")
    restored = run_checks(series, exclusions=[restoration])
    np.testing.assert_array_equal(restored.pm25["a"], [3, NAN, 4, 1700])
    assert list_values(restored, "unresolved").empty
    assert run_checks(series, exclusions=[restoration, Exclusion(site="a")]).pm25["a"].isna().all()


def test_sensors_neither_fill_gaps_nor_confirm_spikes_of_monitors():
    sensors = [make_series(site, [30, 20, 500], sensor=True) for site in ("p1", "p2")]
    observations = run_checks(make_series("a", [5, NAN, 1200]), *sensors)
    np.testing.assert_array_equal(observations.pm25, [[5], [NAN], [NAN]])
    assert observations.sensors.pm25.to_dict("list") == {"p1": [30, 20, 500], "p2": [30, 20, 500]}
    assert observations.readings["site"].values.tolist() == ["a"]
    assert observations.to_dataset(sensors=True)["class"].values.tolist() == ["reference", "sensor", "sensor"]


def test_isolated_sensor_gets_the_monitor_spike_check():
    sensors = run_checks(make_series("p", [50, 10, 100, 450, 8, 9, 2500], sensor=True)).sensors
    assert get_time_indices(sensors.flags) == [6]


@pytest.mark.slow
def test_faulty_sensors_are_withheld_and_a_narrow_plume_is_kept():
    hour_count = 30
    rng = np.random.default_rng(0)
    truth = np.repeat([6.0, 90.0], hour_count // 2)
    noise = np.exp(rng.normal(0, 0.1, (5, hour_count)))
    faulty = {
        "stuck": np.full(hour_count, 33.3),
        "indoor": truth / 5 * noise[0],
        "erratic": rng.uniform(500, 3000, hour_count),
    }
    plume = truth * noise[1:4] * np.where(np.arange(hour_count) < 12, 50, 1)
    sensors = run_checks(
        *make_neighbors(truth, hour_count, count=40, spacing_km=1, sensor=True),
        *(make_series(site, faulty[site], 3.5 + 5 * index, sensor=True) for index, site in enumerate(faulty)),
        *(make_series(f"plume{index}", values, 35.1 + index / 5, sensor=True) for index, values in enumerate(plume)),
    ).sensors
    assert set(sensors.flags["site"]) == set(faulty)
    assert sensors.pm25[list(faulty)].iloc[-12:].isna().all(axis=None)
    assert sensors.pm25["erratic"].isna().all()


@pytest.mark.slow
def test_real_network_has_only_low_and_stuck_values_withheld(shared_directory):
    table = pd.read_csv(shared_directory / "data/networks/us_2023_08.csv.gz", dtype={"site": str})
    table = table[table["latitude"].between(41, 49.1) & table["longitude"].between(-125, -110)]
    flags = run_checks(build_readings(start=pd.to_datetime(table.pop("time")).dt.tz_localize(None), **table)).flags
    assert flags["pm25"].max() < 10
    is_signal_loss = flags["reason"] == SIGNAL_LOSS
    assert is_signal_loss.sum() < 10
    assert set(flags["site"][~is_signal_loss]) == {"160671011", "840410390100"}  # each repeats one value for days
