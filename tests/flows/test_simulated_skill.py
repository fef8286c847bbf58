"""Skill on a seeded simulated season, so that a checkout without the reference data still detects a worse model."""

from dataclasses import replace

import pytest

from smokecal.flows.demo.simulation import TINY, simulate
from smokecal.flows.evaluation import evaluate_forecasts

pytestmark = pytest.mark.slow

# Two fires in a region large enough that most hours at most monitors are not smoky.
SCENARIO = replace(TINY, bbox=(-123.0, 45.5, -118.0, 49.0), cell=0.15, days=14, monitors=20)


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """The overall scores by model, for six issues that share one fit."""
    config = simulate(tmp_path_factory.mktemp("season"), SCENARIO)
    config.write_text(f'{config.read_text()}\n[model]\nwindow = "10d"\n')
    options = {"every": "17h", "horizon": 24, "refit_every": "5d", "models": "operational,persistence,raw,linear"}
    evaluation = evaluate_forecasts(config, "2024-08-10T01", "2024-08-13T14", **options)
    return evaluation.scores.query("by == 'all'").set_index("model")


@pytest.mark.parametrize(("baseline", "max_ratio"), [("persistence", 0.92), ("raw", 0.4), ("linear", 0.9)])
def test_quantile_score_is_lower_than_each_baseline(scores, baseline, max_ratio):
    assert scores.quantile_score["operational"] < max_ratio * scores.quantile_score[baseline]


def test_intervals_are_calibrated_and_smoke_probabilities_have_skill(scores):
    operational = scores.loc["operational"]
    assert operational["events_35.5"] > 30
    assert 0.83 < operational.coverage_90 < 0.97
    assert operational.brier_skill > max(0, scores.brier_skill["persistence"])
