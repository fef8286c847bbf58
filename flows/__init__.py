"""The hourly cycle, its Prefect flows and the command line."""

# Lazy, so that the command line starts quickly.
lazy from smokecal.flows.api import fit_model, forecast, run
lazy from smokecal.flows.evaluation import evaluate_forecasts
lazy from smokecal.flows.exposure import estimate_exposure

__all__ = ["estimate_exposure", "evaluate_forecasts", "fit_model", "forecast", "run"]
