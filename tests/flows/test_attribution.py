"""The parts of why.csv against hand-computed cases and the published outlook."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from smokecal.calibrate.attribution import attribute_daily_value, attribute_median
from smokecal.calibrate.distribution import KNOT


def test_excess_over_background_is_shared_in_proportion_to_log_effects():
    # The median of 4 * 2 * 4 * 2 - 1 = 63 is 60 above the background, and the log effects are in the ratio 1 : 2 : 1.
    prediction = xr.Dataset(
        {
            "log_quantile": ((KNOT, "place"), np.log(64) + np.array([[-0.5], [0], [0.5]])),
            "background": ("place", [np.log(4)]),
            "model_effect": (("model", "place"), np.log([[2], [4]])),
        },
        {KNOT: [-1.0, 0.0, 1.0], "model": ["a", "b"]},
    )
    parts = attribute_median(prediction).isel(place=0).to_series().to_dict()
    assert parts == pytest.approx({"background": 3, "part_a": 15, "part_b": 30, "part_monitors": 15})


def test_past_hours_count_toward_the_monitors_and_skew_scales_every_part():
    # A quarter of the day read 104 and the rest has a median of 4 + 40 + 0, so the mean is 59.
    parts = attribute_daily_value(
        np.array([[4.0, 40, 0]] * 2), np.full(2, 0.25), np.full(2, 104.0), total=np.array([59.0, 118])
    )
    np.testing.assert_allclose(parts, [[4, 30, 25], [8, 60, 50]])


@given(
    background=st.floats(0, 50),
    effects=st.lists(st.floats(-500, 500), min_size=1, max_size=4),
    past_fraction=st.floats(0, 0.96),
    total=st.floats(0, 1000),
)
def test_daily_parts_sum_to_the_total(background, effects, past_fraction, total):
    parts = attribute_daily_value(
        np.array([[background, *effects]]), np.array([past_fraction]), np.array([20.0]), np.array([total])
    )
    assert parts.sum() == pytest.approx(total, abs=1e-6)


@pytest.mark.slow
def test_every_published_row_is_the_sum_of_its_parts(shared_issued_case):
    directory = shared_issued_case.get_issue_directory("2024-08-05T06")
    tables = [pd.read_csv(directory / name, dtype={"id": str}) for name in ("outlook.csv", "zone_outlook.csv")]
    published = pd.concat(tables).dropna(subset="model_category").set_index(["kind", "id", "date"])
    why = pd.read_csv(directory / "why.csv", dtype={"id": str}).set_index(["kind", "id", "date"])
    assert set(why.index.get_level_values("kind")) == {"place", "monitor", "zone"}
    pd.testing.assert_series_equal(why.pm25, published.pm25)
    np.testing.assert_allclose(why.background + why.part_bluesky + why.part_monitors, published.pm25, atol=1e-9)

    hourly = pd.read_csv(directory / "sites.csv", dtype={"id": str})
    tomorrow = hourly[hourly.time_end.between("2024-08-05T09", "2024-08-06T09")]  # a standard-time day
    expected_raw = tomorrow.groupby(["kind", "id"]).pm25_raw.mean()
    actual_raw = why.xs("2024-08-05", level="date").raw_bluesky[expected_raw.index]
    np.testing.assert_allclose(actual_raw, expected_raw, atol=0.16)
