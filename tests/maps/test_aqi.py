import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokecal.calibrate.trend import reduce_windows
from smokecal.maps.aqi import AQI_TABLES, compute_nowcast, truncate_pm25

ROWS = {
    "2024": "0 9 0 50, 9.1 35.4 51 100, 35.5 55.4 101 150, 55.5 125.4 151 200, 125.5 225.4 201 300, "
    "225.5 325.4 301 500",
    "2012": "0 12 0 50, 12.1 35.4 51 100, 35.5 55.4 101 150, 55.5 150.4 151 200, 150.5 250.4 201 300, "
    "250.5 350.4 301 400, 350.5 500.4 401 500",
}
MISSING = np.nan


@pytest.mark.parametrize("year", ROWS)
def test_every_tenth_matches_exact_arithmetic(year):
    rows = [[Fraction(number) for number in row.split()] for row in ROWS[year].split(",")]
    values = [Fraction(tenths, 10) for tenths in range(8000)]
    row_indices = [max(n for n, row in enumerate(rows) if row[0] <= value) for value in values]
    expected = [
        math.floor((top - bottom) / (high - low) * (value - low) + bottom + Fraction(1, 2))
        for value, (low, high, bottom, top) in zip(values, (rows[n] for n in row_indices), strict=True)
    ]
    for dtype in (np.float32, np.float64):
        stored = np.array(values, float).astype(dtype)
        assert AQI_TABLES[year].compute_aqi(stored).tolist() == expected
        assert AQI_TABLES[year].classify(stored).tolist() == np.minimum(row_indices, 5).tolist()


def test_published_examples():
    values = [-3, 9.09, 9.1, 12, 35.49, 35.5, 35.9, 100, 150.4, 325.4, 425.4]
    assert AQI_TABLES["2012"].compute_aqi(values).tolist() == [0, 38, 38, 50, 100, 101, 102, 174, 200, 375, 450]
    assert AQI_TABLES["2024"].compute_aqi(values).tolist() == [0, 50, 51, 56, 100, 101, 102, 182, 226, 500, 699]


def test_nan_has_no_aqi_or_category():
    assert np.isnan(AQI_TABLES["2024"].compute_aqi(np.nan))
    assert AQI_TABLES["2024"].classify(np.nan) == -1


def test_nowcast_matches_all_published_cases(shared_directory):
    cases = pd.read_csv(shared_directory / "data/feeds/wa_2024041712_vectors.csv")
    assert len(cases) == 90
    latest = compute_nowcast(cases.filter(regex=r"^h\d\d").to_numpy().T)[-1]
    np.testing.assert_allclose(latest, cases.nowcast, atol=1e-6)
    assert AQI_TABLES["2012"].compute_aqi(latest).tolist() == cases.aqi_published.tolist()
    assert AQI_TABLES["2024"].compute_aqi(latest).tolist() == cases.aqi_2024_computed.tolist()


@pytest.mark.parametrize(
    ("hours", "expected"),
    [
        ([34.9, 43, 50, 64.9, 69.2, 66.2, 53.7, 48.6, 49.2, 35, MISSING, 21], 28.409801),
        ([2, -1, 0, 1, -2, 0, 3, 5, 2, 0, 1, 0], 0.572405),
        ([20] * 11 + [25], 21.073790),
        ([900] + [10] * 9 + [40, 30, MISSING], 27.508549),
        ([10] * 9 + [40, MISSING, MISSING], MISSING),
        ([0] * 12, 0),
    ],
)
def test_nowcast_with_gaps_and_negatives(hours, expected):
    np.testing.assert_allclose(compute_nowcast(hours)[-1], expected, atol=1e-6)


@given(st.floats(0, 20_000))
def test_truncation_loses_less_than_a_tenth(value):
    assert -1e-4 <= value - truncate_pm25(value) < 0.1


@pytest.mark.parametrize("table", AQI_TABLES.values(), ids=AQI_TABLES)
def test_compute_pm25_inverts_compute_aqi(table):
    aqi = np.arange(700)
    np.testing.assert_array_equal(table.compute_aqi(table.compute_pm25(aqi)), aqi)


@pytest.mark.parametrize("length", [3, 12])
@pytest.mark.parametrize("operator", [np.add, np.fmin])
def test_window_reduction_counts_each_hour_once(operator, length):
    values = np.random.default_rng(0).random((20, 2))
    expected = [operator.reduce(values[start : start + length]) for start in range(21 - length)]
    np.testing.assert_allclose(reduce_windows(operator, values, length), expected)
