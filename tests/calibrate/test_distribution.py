"""`Predictive` against SciPy's lognormal, and against numerical integration for any shape."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.mixture import compute_mixture_knots

SCORES = np.array([-2.3, -1.0, 0.0, 0.7, 1.6, 3.0])


def build_distribution(first_knot, slopes):
    """Return a distribution, and its log values and probability masses on a fine grid."""
    knots = first_knot + np.r_[0, np.cumsum(np.diff(SCORES) * slopes)]
    ranks = np.linspace(-10, 10, 200_001)
    extended_knots = np.r_[knots[0] - 20 * slopes[0], knots, knots[-1] + 20 * slopes[-1]]
    values = np.interp(ranks, np.r_[SCORES[0] - 20, SCORES, SCORES[-1] + 20], extended_knots)
    return Predictive(xr.DataArray(knots, {KNOT: SCORES}, KNOT)), values, stats.norm.pdf(ranks) * 1e-4


def test_two_knots_equal_a_lognormal():
    normal = Predictive.normal(xr.DataArray([3.0, 5.0], dims="place"), np.array([0.4, 0.9]))
    lognormal = stats.lognorm([0.4, 0.9], loc=-1, scale=np.exp([3, 5]))
    np.testing.assert_allclose(normal.mean(), lognormal.mean(), 1e-4)
    np.testing.assert_allclose(normal.quantile(0.03), lognormal.ppf(0.03))
    np.testing.assert_allclose(normal.exceedance(35.5), lognormal.sf(35.5))
    np.testing.assert_allclose([normal.log_mean(), normal.log_sd()], [[3, 5], [0.4, 0.9]], 1e-6)


@given(st.floats(-2, 4), st.lists(st.floats(0.02, 1.3), min_size=5, max_size=5), st.floats(0, 6))
def test_statistics_match_numerical_integration(first_knot, slopes, observed):
    distribution, values, mass = build_distribution(first_knot, slopes)
    mean = mass @ values
    assert distribution.log_mean() == pytest.approx(mean, abs=1e-5)
    assert distribution.log_sd() == pytest.approx(np.sqrt(mass @ (values - mean) ** 2), abs=1e-5)
    assert distribution.mean() == pytest.approx(mass @ np.expm1(values.clip(0, 14)), rel=1e-3, abs=0.01)
    assert distribution.cdf(np.expm1(observed)) == pytest.approx(mass @ (values <= observed), abs=2e-4)
    errors = values.clip(0) - observed
    crps = 2 * mass @ (((errors > 0) - np.cumsum(mass) + mass / 2) * errors)
    assert distribution.crps(np.array(observed)) == pytest.approx(crps, abs=1e-4)
    for level in (0.001, 0.3, 0.5, 0.9999):
        expected = max(np.interp(level, np.cumsum(mass) - mass / 2, values), 0)
        assert distribution.log_quantile_at(level) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("dims", [("draw", "time", "place"), ("time", "draw", "place")])
def test_samples_preserve_ranks_with_and_without_broadcasting(dims):
    rng = np.random.default_rng(0)
    knots = np.cumsum(rng.random((len(SCORES), 3, 4)), axis=0)
    distribution = Predictive(xr.DataArray(knots, {KNOT: SCORES, "time": [1, 2, 3]}, (KNOT, "time", "place")))
    ranks = xr.DataArray(2 * rng.normal(size=(5, 3)), dims=("draw", "time")).transpose(*dims[:2])
    sample = distribution.log_sample(ranks.expand_dims(place=4).transpose(*dims))
    xr.testing.assert_allclose(sample, distribution.log_sample(ranks))
    xr.testing.assert_allclose(distribution.sample(ranks), np.expm1(sample.clip(0)))
    np.testing.assert_allclose(distribution.rank(sample.isel(draw=2))[:, 0], ranks.isel(draw=2))


def test_nan_propagates_to_every_statistic():
    missing = Predictive.normal(xr.DataArray([np.nan], dims="place"), 1.0)
    ranks = xr.DataArray([0.3], dims="draw")
    statistics = (missing.median(), missing.mean(), missing.cdf(5), missing.sample(ranks))
    assert all(statistic.isnull().all() for statistic in statistics)


@pytest.mark.slow
@given(st.floats(0, 1), st.floats(-1, 5), st.floats(0.2, 1.5))
def test_mixture_knots_have_the_probabilities_of_a_mixture_of_normals(weight, mean, sd):
    components = np.stack([1 + 0.3 * SCORES, mean + sd * SCORES])
    knots = compute_mixture_knots(SCORES, components, np.array([1 - weight, weight]))
    probabilities = (1 - weight) * stats.norm.cdf(knots, 1, 0.3) + weight * stats.norm.cdf(knots, mean, sd)
    np.testing.assert_allclose(probabilities, stats.norm.cdf(SCORES), atol=0.01)
