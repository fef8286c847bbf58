"""The refit schedule, the stored fits, and the choice of the fit that serves an issue."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from smokecal.calibrate.data import History
from smokecal.calibrate.spatial.base import REVISION_WINDOW
from smokecal.calibrate.spatial.estimator import SpatialAdditive
from smokecal.configs.errors import ProductWarning
from smokecal.configs.settings import Settings
from smokecal.features.covariate_cache import get_cache_file_pattern
from smokecal.flows.inputs import Inputs, compute_settings_key, find_latest_reading_time
from smokecal.flows.storage.issues import ISSUE_DIRECTORY_PATTERN
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT, compute_hash, load_state, save_state

FIT_FORMAT_VERSION = 3

logger = logging.getLogger(__name__)


def get_fit_time(issue_time: pd.Timestamp, settings: Settings) -> pd.Timestamp:
    """Return the cut-off of the fit that is scheduled for an issue. It does not depend on the clock."""
    return issue_time.floor(settings.model.refit_every)


def get_history_span(issue_time: pd.Timestamp, fit_time: pd.Timestamp, settings: Settings) -> timedelta:
    """Return the length of the history for an update: the fit's window plus the hours since `fit_time`."""
    return max(settings.model.window, REVISION_WINDOW) + min(issue_time - fit_time, settings.model.window)


def get_issue_span(issue_time: pd.Timestamp, settings: Settings) -> timedelta:
    """Return `get_history_span` for the scheduled fit."""
    return get_history_span(issue_time, get_fit_time(issue_time, settings), settings)


def select_training_window(
    load_history: Callable[[pd.Timestamp], History], issue_time: pd.Timestamp, settings: Settings
) -> History:
    """Return the scheduled training window or, if all monitors have stopped, the last one with a new reading."""
    training = load_history(get_fit_time(issue_time, settings))
    if reading_time := find_latest_reading_time(training):
        max_delay = max(feed.delay for feed in settings.monitors)
        last_cutoff = (reading_time + max_delay).ceil(settings.model.refit_every)
        if last_cutoff < training.issue_time:
            return load_history(last_cutoff)
    return training


@dataclass(frozen=True)
class ServingFit:
    """The fitted model that an issue uses.

    Attributes
    ----------
    model
        The fitted model.
    time
        The cut-off of its training window.
    refitted
        Whether it was fitted in this call, and not loaded.
    warnings
        The reason if it is not the scheduled fit, or has not converged.
    """

    model: SpatialAdditive
    time: pd.Timestamp
    refitted: bool = False
    warnings: tuple[ProductWarning, ...] = ()

    @property
    def is_prior(self) -> bool:
        """Whether the model was fitted to no readings."""
        return self.model.fit_.summary()["readings"] == 0


def select_serving_fit(
    training: History,
    settings: Settings,
    fit_model: Callable[[History], ServingFit],
    find_earlier_fit: Callable[[pd.Timestamp], ServingFit | None] | None = None,
) -> ServingFit:
    """Return a converged fit to `training` or else, in this order, an earlier fit, an unconverged fit or the prior.

    A numerical failure of `fit_model` causes a fallback. Any other exception propagates.
    """
    scheduled = None
    cutoff = f"{training.issue_time:%Y-%m-%d %H}Z"
    if find_latest_reading_time(training) is None:
        cause = f"There are no monitor readings to fit to before {cutoff}."
    else:
        try:
            scheduled = fit_model(training)
            if scheduled.model.fit_.converged:
                return scheduled
            summary = scheduled.model.fit_.summary()
            cause = f"The fit of {cutoff} has not converged (R-hat {summary['r_hat']}, ESS {summary['ess']})."
        except (np.linalg.LinAlgError, FloatingPointError) as error:
            logger.debug("The refit failed", exc_info=True)
            cause = f"The refit of {cutoff} failed ({type(error).__name__}: {error})."

    if fallback := find_earlier_fit and find_earlier_fit(training.issue_time):
        message = f"The calibration could not be renewed, so that of {fallback.time:%Y-%m-%d %H}Z is used."
    elif scheduled:
        fallback = scheduled
        message = "The calibration has not converged: treat this product with care."
    else:
        prior = SpatialAdditive(settings.model, preset="operational").fit(training.select(np.empty(0, int)))
        fallback = ServingFit(prior, training.issue_time)
        message = "Nothing has been learnt from this region's monitors yet, so the model's prior is used."
    return replace(fallback, warnings=(ProductWarning(message, cause),))


class FitStore:
    """Fits on disk, by cut-off time. Each depends only on the history at its cut-off, so any process may compute it."""

    def __init__(self, inputs: Inputs, directory: Path | None = None) -> None:
        self._inputs = inputs
        self._settings = inputs.settings
        self._directory = directory or inputs.output_directory / "fits"
        self._settings_key = compute_settings_key(inputs.settings)

    def get_serving_fit(
        self, issue_time: pd.Timestamp, *, has_pending_runs: bool = False, allow_earlier_fit: bool = True
    ) -> ServingFit:
        """Return the fit for an issue, fitting it if necessary.

        While older runs are still being downloaded (`has_pending_runs`), each one that arrives causes a refit. With
        `allow_earlier_fit`, a fit that has not converged is replaced by the newest stored one that has.
        """
        load_history = partial(self._inputs.history, span=self._settings.model.window)
        training = select_training_window(load_history, issue_time, self._settings)
        load_or_fit = partial(self._load_or_fit, has_pending_runs=has_pending_runs)
        find_earlier_fit = self._find_converged_fit if allow_earlier_fit else None
        return select_serving_fit(training, self._settings, load_or_fit, find_earlier_fit)

    def delete_before(self, before: pd.Timestamp, keep: pd.Timestamp) -> None:
        """Delete the fits with a cut-off earlier than `before`, except that of `keep`."""
        for path in self._directory.glob(get_cache_file_pattern("npz")):
            if path.name < f"{before:{FILENAME_TIME_FORMAT}}" and path != self._get_path(keep):
                path.unlink(missing_ok=True)

    def _load_or_fit(self, training: History, has_pending_runs: bool) -> ServingFit:
        cutoff = training.issue_time
        data_key = compute_hash(_hash_settled_data(training), has_pending_runs and len(training.sites.runs))
        if model := _load_model(self._get_path(cutoff), data_key):
            return ServingFit(model, cutoff)
        logger.info("Fitting to %d monitors up to %s", len(training.sites), f"{cutoff:%Y-%m-%d %H}Z")
        arrays = SpatialAdditive(self._settings.model).fit(training).to_arrays()
        # The deserialized copy is served, so that a later process that loads it predicts identical values.
        model = SpatialAdditive.from_arrays(arrays)
        save_state(self._get_path(cutoff), FIT_FORMAT_VERSION, {"data": data_key}, arrays)
        return ServingFit(model, cutoff, refitted=True)

    def _find_converged_fit(self, before: pd.Timestamp) -> ServingFit | None:
        for path in sorted(self._directory.glob(f"{ISSUE_DIRECTORY_PATTERN}-{self._settings_key}.npz"), reverse=True):
            cutoff = pd.to_datetime(path.name.partition("-")[0], format=FILENAME_TIME_FORMAT)
            if cutoff < before and (model := _load_model(path)) and model.fit_.converged:
                return ServingFit(model, cutoff)
        return None

    def _get_path(self, cutoff: pd.Timestamp) -> Path:
        return self._directory / f"{cutoff:{FILENAME_TIME_FORMAT}}-{self._settings_key}.npz"


def _hash_settled_data(training: History) -> str:
    """Return a hash of the part of the window that feeds no longer revise. It changes when inputs are corrected."""
    settled_span = len(training.times) * training.step - REVISION_WINDOW
    settled = training.select_window(training.issue_time - REVISION_WINDOW, settled_span).drop_empty_sites()
    sites = settled.sites
    forecasts = (run.forecast.to_numpy() for run in sites.runs)
    return compute_hash(np.nan_to_num(settled.observed, nan=-1), sites.latitude, sites.longitude, *forecasts)


def _load_model(path: Path, data_key: str | None = None) -> SpatialAdditive | None:
    """Return a stored model, or None if it is unreadable or was not fitted to the data of `data_key`."""
    state = load_state(path, FIT_FORMAT_VERSION)
    if state is None or data_key not in (None, state.record["data"]):
        return None
    try:
        return SpatialAdditive.from_arrays(state.get_arrays())
    except (KeyError, ValueError) as error:
        logger.warning("Warning: %s cannot be restored (%r) and is not used.", path, error)
        return None
