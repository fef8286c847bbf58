"""Behavior common to the four models: scikit-learn's conventions, interval coverage and input validation."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
lazy import arviz
lazy from sklearn.base import clone
lazy from sklearn.exceptions import ConvergenceWarning, NotFittedError
lazy from sklearn.model_selection import KFold, cross_val_score

from smokecal.calibrate import AdditiveRegression, HorseshoeProcess, LogisticRegression, QuantileRegression
from smokecal.configs.errors import InputError

ESTIMATORS = [AdditiveRegression, LogisticRegression, QuantileRegression, HorseshoeProcess]
pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.usefixtures("single_thread")]


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return request.param(chains=2, draws=120, warmup=40, random_state=0)


def simulate_table(model, row_count=90, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"dose": rng.integers(0, 15, row_count) / 5, "noise": rng.normal(size=row_count)})
    X["kind"] = rng.choice(["rural", "town"], row_count)
    y = pd.Series(rng.normal(2 * X["dose"] + 3 * (X["kind"] == "town"), 0.7), name="level")
    return X, (y > 4.3).map({True: "high", False: "low"}) if isinstance(model, LogisticRegression) else y


def predict_mean(model, X):
    return model.predict_proba(X)[:, 1] if isinstance(model, LogisticRegression) else model.predict(X)


@pytest.mark.slow
def test_cross_validation_accepts_text_and_missing_values(model):
    X, y = simulate_table(model)
    X.loc[::17, "noise"] = np.nan
    assert cross_val_score(model, X, y, cv=KFold(2), error_score="raise").min() > 0.55


@pytest.mark.slow
def test_fit_is_deterministic_and_follows_sklearn_conventions(model):
    X, y = simulate_table(model)
    with pytest.raises(NotFittedError):
        model.predict(X)
    options = model.get_params()
    expected = predict_mean(model.fit(X, y), X)
    assert model.get_params() == options
    assert np.array_equal(expected, predict_mean(clone(model).fit(X.to_numpy(), y.to_numpy()), X.to_numpy()))
    assert np.array_equal(expected, predict_mean(model, X[["kind", "noise", "dose"]]))
    assert model.selected_.tolist() == [True, False, True]
    assert arviz.rhat(model.posterior_, var_names="coef")["coef"].max() < 1.1
    assert "kind" in model.report()
    with pytest.raises(InputError, match="'dose', which is missing"):
        model.predict(X.drop(columns="dose"))


@pytest.mark.slow
def test_unusable_columns_and_incomplete_rows_do_not_affect_fit(model):
    X, y = simulate_table(model)
    padded = X.assign(flat=1.0, empty=np.nan, copy=X["dose"], name=[f"row {i}" for i in X.index])
    padded = pd.concat([padded, padded[:2].assign(noise=[np.nan, 0.0])], ignore_index=True)
    fitted = clone(model).fit(padded, pd.concat([y, y[:1], pd.Series([np.nan])]))
    predictions = predict_mean(fitted, padded)
    assert np.allclose(predictions[:-2], predict_mean(model.fit(X, y), X))
    assert np.isnan(predictions[-2])
    assert np.isnan(fitted.predict_interval(padded[-2:-1])).all()
    assert np.isnan(predict_mean(fitted, padded.assign(kind="new"))).all()
    assert fitted.selected_.tolist() == [True, False, True, False, False, False, False]
    assert len(fitted.notes_) == 5
    if hasattr(model, "coef_"):
        assert np.allclose(fitted.coef_, [*model.coef_, 0, 0, 0, 0])


@pytest.mark.parametrize("estimator_class", [AdditiveRegression, QuantileRegression, HorseshoeProcess])
@pytest.mark.slow
def test_predictive_intervals_cover_new_rows(estimator_class):
    model = estimator_class(chains=2, random_state=0)
    X, y = simulate_table(model, 3000, 1)
    lower, upper = model.fit(*simulate_table(model, 500)).predict_interval(X, 0.9).T
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.035)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda X, y: (X[:3], y[:3]), "only 3 of 3 rows"),
        (lambda X, y: (X[:0], y[:0]), "only 0 of 0 rows"),
        (lambda X, y: (X.assign(noise=X["noise"][:4]), y), "drop 'noise'"),
        (lambda X, y: (X, y[:-1]), "90 rows of predictors but 89"),
        (lambda X, y: (X.assign(dose=[np.inf, *X["dose"][1:]]), y), "'dose' contains 'inf'"),
        (lambda X, y: (X.assign(dose=["<2", *X["dose"][1:]]), y), "'dose' contains '<2'"),
        (lambda X, y: (X, np.ones(90)), "is constant|2 classes but has 1"),
        (lambda X, y: (np.ones((90, 2)), y), "no predictor is usable"),
        (lambda X, y: (X[["dose", "dose"]], y), "two columns are named"),
    ],
)
def test_invalid_table_raises_input_error(model, corrupt, message):
    with pytest.raises(InputError, match=message):
        model.fit(*corrupt(*simulate_table(model)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression("ridge"), "choose from dl, horseshoe"),
        (QuantileRegression(90), "between 0 and 1"),
        (QuantileRegression(prior="lasso", coordinates=(0, 1)), "needs prior 'spike_slab'"),
        (QuantileRegression(coordinates=("dose", "noise")), "smallest with 1 rows"),
        (AdditiveRegression(3), "basis_size"),
        (AdditiveRegression(interactions=[("dose", "dose")]), "pair of different columns"),
        (AdditiveRegression(100, interactions=True, interaction_size=100), "over the limit"),
        (AdditiveRegression(linear_confounders="age"), "'age', which is not a column"),
        (HorseshoeProcess("poisson"), "must be a count"),
        (HorseshoeProcess(terms="kind"), "'kind' cannot have a curve"),
        (HorseshoeProcess(monotone="up"), "choose from None, increasing"),
        (HorseshoeProcess(draws=0), "at least 20"),
    ],
)
def test_invalid_option_raises_input_error(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(*simulate_table(model))


@pytest.mark.slow
def test_unconverged_fit_warns(model):
    with pytest.warns(ConvergenceWarning):
        model.set_params(chains=1, draws=20).fit(*simulate_table(model))
    assert "NOT CONVERGED" in model.report()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator_class", ESTIMATORS)
@settings(max_examples=12)
@given(st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 2, 1e-9, -3.5, 1e9, np.nan])] * 3), min_size=8, max_size=25))
@pytest.mark.slow
def test_any_small_table_gives_finite_intervals_or_input_error(estimator_class, rows):
    X = np.array(rows)[:, :2]
    y = np.array(rows)[:, 2]
    try:
        model = estimator_class(chains=1, draws=20, warmup=10, random_state=0).fit(
            X, y > 0 if estimator_class is LogisticRegression else y
        )
    except InputError:
        return
    assert np.isfinite(model.predict_interval(X[np.isfinite(X).all(axis=1)])).all()


@pytest.mark.slow
def test_documented_example_runs():
    page = (Path(__file__).parents[3] / "docs/supporting-models.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    namespace = {}
    exec(example, namespace)
    assert 0.85 < (namespace["y"] < namespace["upper_quantile"]).mean() < 0.95
