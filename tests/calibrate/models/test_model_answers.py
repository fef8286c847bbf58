"""The supporting models against independent samplers, published values and known truths."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit, softmax
from scipy.stats import norm

from smokecal.calibrate import AdditiveRegression, HorseshoeProcess, LogisticRegression, QuantileRegression
from smokecal.calibrate.basis import compute_spline_basis

SHORT_CHAINS = {"chains": 2, "draws": 200, "warmup": 50, "random_state": 0}
LONG_CHAINS = {"chains": 2, "draws": 1500, "random_state": 0}
IMPORTANCE_SAMPLE_COUNT = 300_000
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("single_thread")]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same_posterior(draws, prior_draws, log_likelihood):
    """Compare the mean and mean absolute deviation with those from importance sampling."""
    weights = softmax(log_likelihood)
    assert 1 / (weights @ weights) > 500
    mean = weights @ prior_draws
    mean_deviation = weights @ np.abs(prior_draws - mean)
    draws = np.asarray(draws).reshape(-1, len(mean))
    assert np.allclose(draws.mean(axis=0), mean, atol=0.2 * mean_deviation)
    assert np.allclose(np.abs(draws - mean).mean(axis=0), mean_deviation, rtol=0.15)


def standardize(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def test_logistic_posterior_matches_importance_sampling(rng):
    X = standardize(rng.normal(size=(20, 2)))
    y = rng.logistic(size=20) < 1.5 * X[:, 0]
    slopes = rng.laplace(0, rng.gamma(0.1, 2, (IMPORTANCE_SAMPLE_COUNT, 2)) + 1e-300)
    signed = (rng.normal(0, 10, (IMPORTANCE_SAMPLE_COUNT, 1)) + slopes @ X.T) * (2 * y - 1)
    model = LogisticRegression(**LONG_CHAINS).fit(X, y)
    assert_same_posterior(model.posterior_["coef"], slopes, log_expit(signed).sum(axis=1))


def test_quantile_posterior_matches_importance_sampling(rng):
    x = standardize(rng.normal(size=15))
    y = x + rng.normal(size=15)
    scale = np.median(np.sort(np.abs(y - np.median(y)))[1:])
    sds = scale * np.prod(rng.standard_cauchy((2, IMPORTANCE_SAMPLE_COUNT, 1)), axis=0)
    slopes = sds * rng.normal(size=sds.shape)
    residual = (y - rng.uniform(-4, 4, (IMPORTANCE_SAMPLE_COUNT, 1)) - slopes * x) / scale
    marginal = -15.01 * np.log(0.01 + (residual * (0.7 - (residual < 0))).sum(axis=1))
    model = QuantileRegression(0.7, "horseshoe", **LONG_CHAINS).fit(x, y)
    assert_same_posterior(model.posterior_["coef"], slopes, marginal)


def test_additive_posterior_matches_importance_sampling(rng):
    X = np.vstack([[0, 0], [1, 1], rng.random((10, 2))])
    y = standardize(2 * X[:, 0] + rng.normal(0, 0.6, 12))
    basis = compute_spline_basis(X, 4, orthonormal=False).reshape(12, 6)
    noise = np.exp(rng.uniform(-4, 2, (IMPORTANCE_SAMPLE_COUNT, 1)))
    variances = rng.exponential(rng.gamma(0.5, 2, (IMPORTANCE_SAMPLE_COUNT, 2)))
    weights = rng.normal(0, np.sqrt(noise * np.repeat(variances, 3, axis=1)))
    squares = np.square(y - weights @ (basis - basis.mean(axis=0)).T).sum(axis=1)
    log_weight = -(11 / 2 + 0.01) * np.log(noise[:, 0]) - (squares / 2 + 0.01) / noise[:, 0]
    assert_same_posterior(AdditiveRegression(4, **LONG_CHAINS).fit(X, y).posterior_["coef"], weights, log_weight)


def draw_prior_levels(rng, x, first_level_mean):
    """Return (draw, knot) levels of a horseshoe process with a global scale of 0.5, under its bound on increments."""
    global_scales = 0.5 * rng.standard_cauchy((IMPORTANCE_SAMPLE_COUNT, 1))
    sds = np.abs(global_scales * rng.standard_cauchy((IMPORTANCE_SAMPLE_COUNT, len(x) - 1))) * np.sqrt(np.diff(x))
    sds = sds[sds.max(axis=1) < 20]
    return np.column_stack([rng.normal(first_level_mean, 5, len(sds)), rng.normal(0, sds)]).cumsum(axis=1)


def test_poisson_process_posterior_matches_importance_sampling(rng):
    x = np.array([0, 0.1, 0.4, 0.5, 1])
    y = np.array([1, 0, 1, 4, 3])
    levels = draw_prior_levels(rng, x, np.log(y.mean()))
    draws = HorseshoeProcess("poisson", global_scale=0.5, **LONG_CHAINS).fit(x, y).posterior_["curve_0"]
    assert_same_posterior(draws, levels, levels @ y - np.exp(levels).sum(axis=1))


@pytest.mark.parametrize("option", ["at_risk", "offset"])
def test_poisson_process_with_offset_matches_importance_sampling(rng, option):
    x = np.array([0, 0.1, 0.4, 0.5, 1])
    y = np.array([1, 0, 3, 1, 3])
    people = np.array([900, 100, 6000, 2000, 300])
    levels = draw_prior_levels(rng, x, np.log(8 / 9300))
    X = pd.DataFrame({"people": people if option == "at_risk" else np.log(people), "x": x})
    model = HorseshoeProcess("poisson", global_scale=0.5, **LONG_CHAINS, **{option: "people"}).fit(X, y)
    draws = model.posterior_["curve_0"]
    assert_same_posterior(draws, levels, levels @ y - np.exp(levels) @ people)
    assert np.allclose(model.predict(X), people * np.exp(draws).mean(("chain", "draw")))
    assert np.allclose(model.predict_median(X), people * np.exp(draws).median(("chain", "draw")))


def test_at_risk_scales_predictions_when_constant_in_training(rng):
    X = pd.DataFrame({"day": np.arange(60), "people": 5000, "z": rng.normal(size=60)})
    model = HorseshoeProcess("poisson", at_risk="people", **SHORT_CHAINS).fit(X, rng.poisson(50 * np.exp(0.3 * X["z"])))
    assert np.allclose(model.predict(X.assign(people=100, z=0)), 1, rtol=0.1)
    assert np.allclose(model.coef_, [0, 0, 0.3], atol=0.05)


@pytest.mark.parametrize("prior", ["point_mass", "spike_slab", "normal", "lasso", "dl", "horseshoe"])
def test_logistic_recovers_coefficients_in_data_units(rng, prior):
    X = rng.normal([50, 0, 0, 0], [10, 0.1, 1, 1], (600, 4))
    model = LogisticRegression(prior, **SHORT_CHAINS).fit(X, rng.logistic(size=600) < X[:, :2] @ [0.15, -10] - 7)
    assert model.selected_.tolist() == [True, True, False, False]
    assert np.allclose([model.intercept_, *model.coef_[:2]], [-7, 0.15, -10], rtol=0.25)


def test_logistic_selects_true_columns_with_more_columns_than_rows(rng):
    X = rng.normal(size=(120, 300))
    y = rng.logistic(size=120) < 3 * X[:, 7] - 3 * X[:, 200]
    model = LogisticRegression("point_mass", **SHORT_CHAINS).fit(X, y)
    assert np.flatnonzero(model.selected_).tolist() == [7, 200]


@pytest.mark.parametrize("prior", ["dl", "horseshoe", "lasso", "point_mass"])
def test_logistic_converges_under_separation(rng, prior):
    X = rng.normal(size=(60, 3))
    model = LogisticRegression(prior, **SHORT_CHAINS).fit(X, X[:, 0] > 0)
    assert model.diagnostics_.converged
    assert 3 < model.coef_[0] < 150
    assert model.score(X, X[:, 0] > 0) > 0.95


def test_quantile_matches_published_engel_coefficients(shared_directory):
    data = pd.read_csv(shared_directory / "data/models/engel.csv")
    published = pd.read_csv(shared_directory / "data/models/engel_rq_coefficients.csv")
    for level, *exact in published.itertuples(index=False):
        table = QuantileRegression(level, **SHORT_CHAINS).fit(data[["income"]], data["foodexp"]).summary()
        assert (np.abs(table["mean"] - exact) < table["sd"]).all()


def test_adjusted_quantile_sd_matches_asymptotic_sd(rng):
    x = rng.normal(size=3000)
    model = QuantileRegression(0.9, **SHORT_CHAINS).fit(x, x + rng.normal(size=3000))
    asymptotic = np.sqrt(0.9 * 0.1 / 3000) / norm.pdf(norm.ppf(0.9))
    assert model.summary()["sd"].mean() == pytest.approx(asymptotic, rel=0.3)
    assert model.posterior_["coef"].std() < 0.75 * asymptotic


def test_inclusion_map_recovers_simulated_pattern(rng):
    sites = np.array([(north, east) for north in (45, 46, 47) for east in (-123, -122, -119, -118)])
    X = pd.DataFrame(np.column_stack([sites.repeat(50, axis=0), rng.normal(size=(600, 2))]), columns=[*"neab"])
    y = X["a"] * (X["e"] > -120) + rng.normal(0, 0.5, 600)
    model = QuantileRegression(coordinates=("n", "e"), **SHORT_CHAINS).fit(X, y)
    assert np.array_equal(model.inclusion_probability_[:, 2] > 0.5, sites[:, 1] > -120)
    assert model.inclusion_map([46.5, 46.5], [-122.8, -118.2]).round().to_numpy().tolist() == [[0, 0], [1, 0]]
    assert np.allclose(model.predict(np.array([[46.1, -118.1, 2, 0], [46, -123, 2, 0]])), [2, 0], atol=0.5)


def test_additive_recovers_centered_curve_and_interaction(rng):
    X = pd.DataFrame(rng.random((400, 4)), columns=[*"abcd"])
    mean = 10 + np.sin(2 * np.pi * X["a"]) + 8 * (X["b"] - 0.5) * (X["c"] - 0.5)
    model = AdditiveRegression(interactions=True, **SHORT_CHAINS).fit(X, rng.normal(mean, 0.3))
    assert model.selected_effects_ == ["a", "b:c"]
    assert model.selected_.tolist() == [True, True, True, False]
    curve = model.effect("a")
    surface = model.effect("b:c").pivot(index="x", columns="x2", values="mean")
    assert np.allclose(curve["mean"], np.sin(2 * np.pi * curve["x"]), atol=0.2)
    for values, axis in ((curve["mean"], 0), (surface, 0), (surface, 1)):
        assert np.allclose(np.trapezoid(values, axis=axis) / len(values), 0, atol=0.01)
    assert np.abs(model.predict(X) - mean).mean() < 0.1


def test_confounders_are_adjusted_for_and_never_selected(rng):
    age, income = rng.random((2, 400))
    X = pd.DataFrame({"age": age, "proxy": age + rng.normal(0, 0.1, 400), "income": income, "dose": rng.random(400)})
    y = rng.normal(3 * age**2 + 2 * income + 2 * X["dose"], 0.3)
    model = AdditiveRegression(spline_confounders="age", linear_confounders=["income"], **SHORT_CHAINS).fit(X, y)
    assert model.selected_.tolist() == [False, False, False, True]
    assert np.ptp(model.effect("income")["mean"]) == pytest.approx(2, abs=0.15)


def test_rank_transform_is_invariant_to_monotone_transformation(rng):
    X = rng.normal(size=(100, 2))
    y = rng.normal(X[:, 0], 0.3)
    fits = [AdditiveRegression(rank_transform=True, **SHORT_CHAINS).fit(Z, y).predict(Z) for Z in (X, np.exp(5 * X))]
    assert np.allclose(*fits)


def test_shared_curve_reduces_error_of_sparse_response(rng):
    errors = []
    for _ in range(4):  # with 20 rows, the error varies widely between data sets
        X = rng.random((200, 2))
        mean = np.sin(2 * np.pi * X[:, :1]) * [1, 10, 1, 1] + [0, 50, 0, 0]
        y = rng.normal(mean[:, :3], [0.4, 4, 0.4])
        y[20:, 2] = np.nan
        joint_model, single_model = (AdditiveRegression(**SHORT_CHAINS).fit(X, values) for values in (y, y[:, 2]))
        errors.append(np.abs(np.column_stack([joint_model.predict(X), single_model.predict(X)]) - mean))
    first_error, second_error, joint_error, single_error = np.mean(errors, axis=(0, 1))
    assert max(first_error, second_error / 10) < 0.1
    assert joint_error < 0.9 * single_error
    assert joint_model.selected_.tolist() == [True, False]
    assert joint_model.predict_interval(X).shape == (200, 3, 2)
    assert set(joint_model.effect("x0")["response"]) == {"y0", "y1", "y2", "(shared)"}


def test_cross_validation_selects_sufficient_basis_size(rng):
    x = rng.random(150)
    model = AdditiveRegression([4, 12], **SHORT_CHAINS).fit(x, rng.normal(np.sin(6 * np.pi * x), 0.2))
    assert model.basis_size_ == 12
    assert model.cv_results_["r2"].round().tolist() == [0, 1]


def test_process_jumps_are_recovered_and_scale_invariant(rng):
    x = np.arange(80.0)
    y = rng.normal(4.0 * (x >= 20) - 3 * (x >= 55), 0.4)
    model = HorseshoeProcess(**SHORT_CHAINS).fit(x, y)
    rescaled = HorseshoeProcess(**SHORT_CHAINS).fit(x / 977 - 3, 1e4 * y + 7)
    assert model.jumps()["after"].tolist() == [20, 55]
    assert np.allclose(model.jumps()["mean"], [4, -3], atol=0.4)
    assert np.allclose((rescaled.predict(x / 977 - 3) - 7) / 1e4, model.predict(x), atol=0.05)
    assert model.predict([19.25]) == pytest.approx(model.predict([19, 20]) @ [0.75, 0.25], abs=0.03)
    assert np.ptp(model.credible_interval([19.5])) > 3.5
    assert model.predict([200]) == pytest.approx(model.predict([79]))
    assert np.ptp(model.credible_interval([200])) > np.ptp(model.credible_interval([79]))


def test_white_noise_has_no_jumps(rng):
    model = HorseshoeProcess(**SHORT_CHAINS).fit(np.arange(100), rng.normal(size=100))
    assert model.jumps().empty
    assert not model.selected_.any()


def test_noise_free_steps_are_fitted_exactly():
    y = np.repeat([0.0, 5.0], 15)
    assert np.allclose(HorseshoeProcess(**SHORT_CHAINS).fit(np.arange(30), y).predict(np.arange(30)), y, atol=0.01)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "poisson"])
def test_process_recovers_monotone_and_free_terms_with_covariate(rng, family):
    X = pd.DataFrame({"z": rng.normal(5, 2, 600), "a": rng.integers(0, 12, 600), "b": rng.integers(0, 9, 600)})
    link = 0.3 * X["z"] - 1 - 2.0 * (X["a"] > 5) + 1.5 * (X["b"] == 4)
    mean = {"gaussian": link, "bernoulli": expit(link), "poisson": np.exp(link)}[family]
    y = {"gaussian": rng.normal, "bernoulli": lambda p: rng.binomial(1, p), "poisson": rng.poisson}[family](mean)
    model = HorseshoeProcess(family, terms=["a", "b"], monotone={"a": "decreasing"}, grid=5, **SHORT_CHAINS).fit(X, y)
    assert (np.diff(model.posterior_["curve_0"]) <= 0).all()
    assert model.posterior_.sizes["knot_0"] == 15
    assert model.coef_[0] == pytest.approx(0.3, abs=0.1)
    assert np.abs(model.predict(X) - mean).mean() < 0.15 * mean.std()
