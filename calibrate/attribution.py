"""Additive attribution of a forecast in ug/m3 to its background, each forecast model and the monitors."""

import numpy as np
import xarray as xr
from scipy.special import exprel

from smokecal.calibrate.distribution import Predictive


def attribute_median(prediction: xr.Dataset) -> xr.DataArray:
    """Split each predicted median into parts that sum to it.

    The model is additive on the log scale: y = b + sum_k e_k + r, with the median y, the background b, each forecast
    model's effect e_k, and the remainder r, which comes from the monitors and the post-processor. With the
    logarithmic mean L = (exp(y) - exp(b)) / (y - b), the parts are exp(b) - 1, L e_k and L r. This is the logarithmic
    mean Divisia index, which does not depend on the order of the terms.

    Parameters
    ----------
    prediction
        The result of `Analysis.predict(..., by_model=True)`.

    Returns
    -------
    Concentrations in ug/m3 along a new first dimension `part`: "background", "part_<model>" for each model, and
    "part_monitors".
    """
    median = Predictive(prediction["log_quantile"]).log_quantile_at(0.5)
    background = prediction["background"].clip(0)
    logarithmic_mean = np.exp(background) * exprel(median - background)
    effects = prediction["model_effect"]
    parts = {
        "background": np.expm1(background),
        **{
            f"part_{model}": logarithmic_mean * effects.sel(model=model, drop=True) for model in effects["model"].values
        },
        "part_monitors": logarithmic_mean * (median - background - effects.sum("model")),
    }
    return xr.Dataset(parts).to_dataarray("part")


def attribute_daily_value(
    forecast_parts: np.ndarray, past_fraction: np.ndarray, past_mean: np.ndarray, total: np.ndarray
) -> np.ndarray:
    """Return parts that sum to a published daily value.

    A day's past hours are known from monitors, so their excess over the background is added to the monitors' part:
    with the fraction f of past hours, each forecast part is weighted by 1 - f, the background is unchanged, and the
    monitors' part gains f (past_mean - background).

    These parts p_i sum to a mean of hourly medians. The published value is the median of the daily mean, which is
    higher when the hours are skewed. The difference d is shared by magnitude: p_i + d |p_i| / sum_j |p_j|. For
    positive parts that is a rescaling, and unlike a rescaling it stays bounded when parts cancel.

    Parameters
    ----------
    forecast_parts
        (day, part) means of `attribute_median` over each day's forecast hours, in ug/m3. The background is first and
        the monitors' part is last.
    past_fraction
        (day,) fraction of each day's hours that are at or before the issue time.
    past_mean
        (day,) mean of those hours in ug/m3; any finite value where `past_fraction` is 0.
    total
        (day,) published values in ug/m3.

    Returns
    -------
    (day, part) concentrations in ug/m3.
    """
    parts = forecast_parts * (1 - past_fraction[:, None])
    parts[:, 0] = forecast_parts[:, 0]
    parts[:, -1] += past_fraction * (past_mean - parts[:, 0])
    magnitudes = np.abs(parts)
    magnitudes[magnitudes.sum(axis=1) == 0, 0] = 1
    difference = total - parts.sum(axis=1)
    return parts + difference[:, None] * magnitudes / magnitudes.sum(axis=1, keepdims=True)
