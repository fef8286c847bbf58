"""The file that `[model] hyperparameters` names."""

import json

import pytest

from smokecal.configs.errors import InputError
from smokecal.configs.hyperparameters import Hyperparameters
from smokecal.configs.loading import load_settings

CONFIG = """
[region]
bbox = [-124.8, 45.5, -116.9, 49.0]
timezone = "America/Los_Angeles"
[[monitors]]
format = "airfire"
meta = "meta.csv"
data = "data.csv"
[model]
hyperparameters = "priors.json"
"""


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    return tmp_path / "config.toml"


def test_saved_file_round_trips_through_a_configuration(config_path):
    expected = Hyperparameters(residuals={"fast_local_hours": {"median": 6, "log_sd": 0.3}})
    expected.save(config_path.with_name("priors.json"))
    assert load_settings(config_path).model.hyperparameters == expected != Hyperparameters()


def test_version_1_keys_are_renamed_and_retired_keys_are_reported(config_path, caplog):
    document = {
        "version": 1,
        "effect": {"face_value": {"mean": 0.5}, "dense_weight": 0.9},
        "residuals": {"shock_sds": 2, "fast_local_hours": {"median": 6}},
    }
    config_path.with_name("priors.json").write_text(json.dumps(document))
    priors = load_settings(config_path).model.hyperparameters
    assert (priors.effect.smoke_identity.mean, priors.effect.total_identity.mean) == (0.5, 0.5)
    assert (priors.residuals.outlier_threshold_sd, priors.residuals.fast_local_hours.median) == (2, 6)
    assert "effect.dense_weight" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("hours = 3", "not JSON"),
        ('{"version": 99}', "version"),
        ('{"version": 1, "residuals": {"local_km": -1}}', "residuals.local_km"),
        ('{"version": 2, "weights": {"exponnent": 2}}', "weights.exponnent"),
    ],
)
def test_invalid_file_is_named_with_the_cause(config_path, text, cause):
    if text:
        config_path.with_name("priors.json").write_text(text)
    with pytest.raises(InputError, match=f"priors.json.*{cause}"):
        load_settings(config_path)
