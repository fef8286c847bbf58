"""`smokecal learn`, from files to a forecast, and the sampling of its training data."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from smokecal.calibrate import Predictive, SpatialAdditive
from smokecal.calibrate.spatial.postprocessing.augmentation import scale_forecast
from smokecal.calibrate.spatial.postprocessing.dataset import (
    TRAINING_LEADS,
    TrainingSamples,
    generate_samples,
    sample_windows,
)
from smokecal.calibrate.spatial.postprocessing.features import (
    LEAD_FEATURE_COUNT,
    MEDIAN_TERM_COUNT,
    RAW_FORECAST_TERM,
    SPREAD_TERM_COUNT,
)
from smokecal.calibrate.spatial.postprocessing.learning import estimate_normal_prior, score_network
from smokecal.configs.errors import InputError
from smokecal.configs.hyperparameters import NormalPrior
from smokecal.configs.model import ModelSettings
from smokecal.flows import training
lazy from smokecal.calibrate.spatial.postprocessing.training import TrainingOptions, train_network


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Readings and pairs of two summers, whose changes persist for hours, unlike those of the model's AR(1) fields."""
    rng = np.random.default_rng(1)
    tables = []
    for year in (2021, 2022):
        times = pd.date_range(f"{year}-08-01", periods=24 * 24, freq="h", tz="UTC")
        waves = pd.DataFrame(rng.normal(size=(len(times), 5))).ewm(span=14).mean().ewm(span=14).mean()
        pm25 = pd.DataFrame(np.exp(3 + 4 * waves.to_numpy()).round(2), pd.Index(times, name="time"))
        tables.append(pm25.rename_axis(columns="site").stack().rename("pm25").reset_index())
    table = pd.concat(tables)
    table = table.assign(latitude=46 + 0.4 * table["site"], longitude=-120.0)
    input_directory = tmp_path_factory.mktemp("training")
    table.to_csv(input_directory / "readings.csv", index=False)
    pairs = table.assign(forecast=table["pm25"] * rng.lognormal(0, 0.5, len(table)))
    pairs.rename(columns={"pm25": "observed"}).to_csv(input_directory / "pairs.csv", index=False)
    return input_directory


@pytest.mark.slow
def test_learn_reports_held_out_years_and_its_files_load(input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CPU_COUNT", 1)
    monkeypatch.setattr(training, "STEPS_PER_WINDOW", 1)
    report = training.learn_from_files(
        [input_directory / "readings.csv"], [input_directory / "pairs.csv"], tmp_path, 24, 0, 2, []
    )
    score_rows = [line.split() for line in report.splitlines() if line.startswith("202")]
    assert [row[0] for row in score_rows] == ["2021", "2022"]
    assert all(0.5 < float(row[1]) < 1.5 for row in score_rows), report  # 24 windows are too few to guarantee a gain

    history = training.read_network_source(input_directory / "readings.csv")
    model = SpatialAdditive(shape=tmp_path / "shape.npz", hyperparameters=tmp_path / "hyperparameters.json").fit(
        history
    )
    times = pd.date_range(history.issue_time, periods=3, freq="h")
    trained, restored, shipped = (
        Predictive(estimator.update(history).predict(history.sites, times)["log_quantile"]).median()
        for estimator in (model, SpatialAdditive.from_arrays(model.to_arrays()), SpatialAdditive().fit(history))
    )
    np.testing.assert_allclose(trained, restored, rtol=1e-5)
    assert not np.allclose(trained, shipped)


@pytest.mark.slow
def test_training_recovers_a_known_shift_and_spread_on_new_samples():
    rng = np.random.default_rng(0)

    def simulate_samples(count):
        """The truth has the mean 3 + 0.5 x and the sd 0.3. The model has the mean 3 and the sd 0.6."""
        feature = rng.choice([-1.0, 1.0], (count, 1)).astype(np.float32)
        channel_count = 4 + LEAD_FEATURE_COUNT + MEDIAN_TERM_COUNT + SPREAD_TERM_COUNT
        values = np.zeros((count, channel_count, len(TRAINING_LEADS)), np.float32)
        values[:, 0] = 3 + 0.5 * feature + rng.normal(0, 0.3, (count, len(TRAINING_LEADS)))
        values[:, 1] = 3
        values[:, 2] = 0.6
        values[:, 3] = 10
        return TrainingSamples(("x",), feature, values, np.ones(count))

    network = train_network(simulate_samples(2000), TrainingOptions(step_count=150, batch_size=64, dropout=0), seed=0)
    for ratio in score_network(network, simulate_samples(500)).values():
        assert ratio == pytest.approx(0.3 / 0.6, abs=0.05)  # the CRPS of a normal is proportional to its sd


def test_windows_are_seeded_and_exclude_skipped_years(input_directory):
    source = training.mask_years(training.read_network_source(input_directory / "readings.csv"), [2021])
    first, second = (list(sample_windows([source], 20, np.random.default_rng(3))) for _ in range(2))
    assert [(window.start, window.seed) for window in first] == [(window.start, window.seed) for window in second]
    assert {year for window in first for year in window.years} == {2022}


def test_windows_just_before_an_onset_are_not_oversampled(input_directory):
    source = training.read_network_source(input_directory / "readings.csv")
    source = source.select_window(source.issue_time, pd.Timedelta(days=24))
    onset = source.times[24 * 21]
    observed = np.where(source.times.to_numpy()[:, None] > onset, np.log1p(25), np.full(source.observed.shape, 1.5))
    windows = sample_windows([source.assign_values(log_pm25=observed)], 200, np.random.default_rng(0))
    days_before = np.array([(onset - window.start) / pd.Timedelta(days=1) for window in windows])
    assert np.mean(days_before[days_before > 0] < 4) == pytest.approx(4 / 20, abs=0.1)


@pytest.mark.slow
def test_samples_omit_the_network_size_and_limit_the_weight_of_a_wide_false_plume(input_directory):
    source = training.read_pairs_source(input_directory / "pairs.csv")
    source = source.assign_values(log_pm25=np.where(np.isfinite(source.observed), 1.5, np.nan))
    window = replace(next(sample_windows([source], 1, np.random.default_rng(1))), is_unmodified=True)

    def generate_with_forecast(factor):
        history = replace(window.history, sites=scale_forecast(window.history.sites, factor))
        return generate_samples(replace(window, history=history), ModelSettings())

    clean, smoky = map(generate_with_forecast, (0.01, 100))
    assert not [name for name in clean.feature_names if name.startswith("count")]
    assert smoky.weight.sum() < clean.weight.sum() / 10
    _, by_lead, _ = smoky.get_batch(slice(None))
    raw_pm25 = np.expm1(by_lead.mean + by_lead.median_terms[RAW_FORECAST_TERM])
    assert 500 < np.median(raw_pm25) < 5000  # 100 times a forecast of about 20


def test_empirical_bayes_recovers_the_population_of_coefficients():
    rng = np.random.default_rng(0)
    prior = NormalPrior(mean=0.7, sd=0.4)
    precision = rng.choice([1e-6, 30, 300], 600)  # a third of the windows never test the forecast
    estimates = rng.normal(0.3, 0.25, 600) + rng.normal(size=600) / np.sqrt(precision)
    variances = 1 / (precision + prior.sd**-2)
    result = estimate_normal_prior(prior, variances * (precision * estimates + prior.mean * prior.sd**-2), variances)
    assert (result.mean, result.sd) == pytest.approx((0.3, 0.25), abs=0.04)


def test_too_few_readings_raise_an_input_error(input_directory, tmp_path):
    with pytest.raises(InputError, match="too little to learn from"):
        training.learn_from_files([input_directory / "readings.csv"], [], tmp_path, 4, 0, 0, [2021, 2022])


@pytest.mark.slow
def test_prediction_does_not_import_jax():
    code = "import sys, smokecal.calibrate.spatial.estimator; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
