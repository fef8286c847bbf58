"""The spatially varying additive model, with either preset."""

from typing import Any, Self

import numpy as np
import pandas as pd

from smokecal.calibrate.data import History
from smokecal.calibrate.spatial.base import Analysis, Fit
from smokecal.calibrate.spatial.operational.fit import OperationalFit
from smokecal.calibrate.spatial.postprocessing.analysis import PostprocessedAnalysis
from smokecal.configs.model import ModelSettings
from smokecal.ingest.common.executors import limit_blas_threads
lazy from smokecal.calibrate.spatial import thesis


class SpatialAdditive:
    """Calibrate smoke forecasts against monitors.

    `fit` estimates parameters from a window of history. `update` then assimilates the readings up to an issue time, and
    returns an `Analysis` that predicts at any location.

    Parameters
    ----------
    settings
        The `[model]` table.
    **options
        Keys of that table, which override `settings`.

    Attributes
    ----------
    fit_
        The fitted parameters.
    """

    fit_: Fit

    def __init__(self, settings: ModelSettings | None = None, **options: Any) -> None:
        self.settings = ModelSettings.model_validate(dict(settings or {}) | options)

    @limit_blas_threads()
    def fit(self, history: History) -> Self:
        """Estimate the parameters from the `window` that ends at `history.issue_time`, and return this estimator."""
        window = history.select_window(history.issue_time, self.settings.window)
        fit_preset = thesis.fit if self.settings.preset == "thesis" else OperationalFit.from_history
        self.fit_ = fit_preset(window, self.settings)
        return self

    @limit_blas_threads()
    def update(self, history: History) -> Analysis:
        """Return the forecast issued at `history.issue_time`."""
        if isinstance(self.fit_, OperationalFit):
            return PostprocessedAnalysis.from_history(self.fit_.update, history, self.settings.shape)
        return self.fit_.update(history)

    @limit_blas_threads()
    def hindcast(self, history: History, *, start: pd.Timestamp | None = None) -> Analysis:
        """Return the estimate of each time step of `history` from `start` on, from both earlier and later readings."""
        return self.fit_.hindcast(history, start=start)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the settings and the fit as arrays that `numpy.savez` stores without pickling."""
        return self.fit_.to_arrays() | {"model_settings": np.array(self.settings.model_dump_json())}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Restore a fitted estimator from the result of `to_arrays`."""
        model = cls(ModelSettings.model_validate_json(str(arrays["model_settings"])))
        restore_preset = thesis.from_arrays if model.settings.preset == "thesis" else OperationalFit.from_arrays
        model.fit_ = restore_preset({name: array for name, array in arrays.items() if name != "model_settings"})
        return model
