"""The Bayesian engine, the models built on it, and their verification."""

# Lazy, so that the hourly cycle never pays for scikit-learn.
lazy from smokecal.calibrate.data import History, Places, Run
lazy from smokecal.calibrate.distribution import Predictive
lazy from smokecal.calibrate.models.additive import AdditiveRegression
lazy from smokecal.calibrate.models.horseshoe_process import HorseshoeProcess
lazy from smokecal.calibrate.models.logistic import LogisticRegression
lazy from smokecal.calibrate.models.quantile import QuantileRegression
lazy from smokecal.calibrate.spatial.estimator import SpatialAdditive

__all__ = [
    "AdditiveRegression",
    "History",
    "HorseshoeProcess",
    "LogisticRegression",
    "Places",
    "Predictive",
    "QuantileRegression",
    "Run",
    "SpatialAdditive",
]
