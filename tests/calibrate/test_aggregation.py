import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import interp1d
from scipy.sparse import csr_array

from smokecal.calibrate import aggregation
from smokecal.calibrate.aggregation import (
    DailyMeanSampler,
    GridPaths,
    ZoneWeights,
    compute_daily_means,
    compute_percentiles,
    find_representative_monitors,
    iter_zone_paths,
)
from smokecal.calibrate.trend import TrendCode, detect_trends
from smokecal.ingest.common.grid import Grid

BREAKPOINTS = (9.1, 35.5, 55.5, 125.5, 225.5)


def detect_events(initial, medians, spread=1.1):
    """Return the events of locations whose terciles are a factor `spread` from (time, location) `medians`."""
    percentiles = np.array([medians / spread, medians, medians * spread])
    codes, hours = detect_trends(np.asarray(initial, float), percentiles, BREAKPOINTS, 35.5)
    return [
        [(TrendCode(code).name, hour) for code, hour in zip(*events, strict=True) if code]
        for events in zip(codes.T.tolist(), hours.T.tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    ("initial", "medians", "spread", "expected"),
    [
        (5, [5] * 24, 1.1, []),
        (5, [5] * 4 + [100] * 10 + [5] * 10, 1.1, [("WORSENS", 4), ("CLEARS", 14)]),
        (100, [100] * 4 + [5] * 5 + [100] * 15, 1.1, [("UNCERTAIN", 0)]),
        (100, [100] * 4 + [5] * 8 + [60] * 12, 1.1, [("CLEARS", 4), ("WORSENS", 12), ("PERSISTS", 24)]),
        (100, [100] * 10 + [30] * 14, 1.5, [("PERSISTS", 10)]),
        (5, [5] * 10 + [300] * 3 + [5] * 11, 1.1, [("POSSIBLE", 10)]),
        (5, [20] * 8 + [100] * 16, 1.1, [("WORSENS", 1), ("PERSISTS", 24)]),
        (34, [37] * 24, 1.1, []),
        (100, [], 1.1, [("UNCERTAIN", 0)]),
    ],
)
def test_trend_events(initial, medians, spread, expected):
    assert detect_events([initial], np.array(medians, float)[:, None], spread) == [expected]


@given(st.integers(0, 2**32 - 1))
def test_trend_is_independent_of_other_locations_and_clearing_lasts(seed):
    medians = np.exp(3 + np.random.default_rng(seed).normal(0, 0.5, (49, 5)).cumsum(axis=0))
    trends = detect_events(medians[0], medians[1:])
    for index, events in enumerate(trends):
        assert [events] == detect_events(medians[0, [index]], medians[1:, [index]])
        for hour in (hour for name, hour in events if name == "CLEARS"):
            assert medians[1 + hour : 6 + hour, index].max() < 35.5


@given(st.integers(0, 2**32 - 1))
def test_daily_means_match_pandas(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((60, 3)) < 0.25, np.nan, rng.gamma(2, 10, (60, 3)))
    dates = pd.date_range("2024-08-01", periods=60, freq="h").normalize()
    by_day = pd.DataFrame(values).groupby(dates)
    expected = by_day.mean().where(by_day.count() >= 18)
    np.testing.assert_allclose(compute_daily_means(values, dates), expected)
    np.testing.assert_allclose(compute_daily_means(values, [slice(0, 24), slice(24, 48), slice(48, 60)]), expected)


def test_representative_monitor_is_the_nearest_within_5_km():
    assert find_representative_monitors(np.array([[4.0, 2.0], [5.0, 9.0], [5.1, np.inf]])).tolist() == [1, 0, -1]
    assert find_representative_monitors(np.empty((2, 0))).tolist() == [-1, -1]


def test_percentiles_match_numpy():
    values = np.random.default_rng(0).normal(size=(3, 50, 4))
    np.testing.assert_allclose(compute_percentiles(values, (5, 50, 95), 1), np.percentile(values, (5, 50, 95), 1))


@pytest.mark.parametrize("scores", [[0.0, 1.0], [-2.3, -1.3, -0.5, 0.0, 0.5, 1.3, 2.1, 3.0]])
def test_daily_statistics_are_within_2_percent_of_exact_evaluation(scores, monkeypatch):
    monkeypatch.setattr(aggregation, "DAILY_CHUNK_SIZE", 7)
    rng = np.random.default_rng(0)
    scores = np.array(scores)
    ranks = (0.8 * rng.normal(size=400) + 0.6 * rng.normal(size=(30, 400))).astype(np.float32)
    slopes = rng.uniform(0.1, 1.3, (len(scores), 30, 20))
    knots = (slopes * np.diff(scores, prepend=scores[0])[:, None, None]).cumsum(axis=0) + rng.uniform(-1, 4, 20)
    hours = range(4, 28)
    logs = [interp1d(scores, knots[:, hour], axis=0, fill_value="extrapolate")(ranks[hour]) for hour in hours]
    means = np.expm1(np.maximum(logs, 0)).mean(axis=0)
    sampler = DailyMeanSampler.from_ranks(scores, ranks)
    actual = sampler.compute_statistics(knots.astype(np.float32), slice(4, 28), (5, 50, 95), (0.5, 35.5, 1e9))
    np.testing.assert_allclose(1 + actual[:3], 1 + np.percentile(means, (5, 50, 95), axis=0), rtol=0.02)
    np.testing.assert_allclose(actual[3:], [(means >= limit).mean(axis=0) for limit in (0.5, 35.5, 1e9)], atol=0.02)


@given(st.lists(st.integers(1, 7), max_size=9))
def test_zone_paths_are_weighted_means_of_parts_that_are_drawn_together(part_counts):
    first_part = np.cumsum([0, *part_counts])
    cells = np.arange(first_part[-1])
    weights = np.repeat(1 / np.array(part_counts), part_counts)
    zones = ZoneWeights(csr_array((weights, (cells, cells)), (len(cells), 64)), first_part, cells)
    requested_cells = []

    def draw_ranks(_latitude, longitude, count, *, joint):
        requested_cells.append(longitude[0])
        return np.tile(longitude / 64, (count, 2, 1))

    times = pd.date_range("2024-08-01", periods=2, freq="h")
    paths = GridPaths(Grid(np.zeros(1), np.arange(64.0)), times, np.array([0.0, 1.0]), None, draw_ranks)
    knots = np.broadcast_to(np.array([cells / 16, cells / 16 + 1])[:, None], (2, 2, len(cells)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregation, "ZONE_CHUNK_SIZE", 4)
        patch.setattr(aggregation, "MAX_JOINT_PARTS", 5)
        chunks = list(iter_zone_paths(paths, zones, paths.to_predictive(knots), 3))
    expected = [values.mean() for values in np.split(np.expm1(cells / 16 + cells / 64), first_part[1:])[:-1]]
    np.testing.assert_allclose([mean for chunk in chunks for mean in chunk.values[1, 2]], expected, 1e-5, 1e-6)
    assert set(requested_cells) <= set(first_part)
