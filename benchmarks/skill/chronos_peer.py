"""Forecasts by Amazon's Chronos-2 (Apache 2.0). Run it with a Python that has chronos-forecasting.

    python chronos_peer.py INPUT.npz OUTPUT.npy

INPUT holds `levels`, and log values: `readings` on (issue, site, past hour), and optionally `forecasts` on
(issue, site, past or future hour). OUTPUT holds quantiles on (issue, site, lead, level). Without forecasts, all sites
are forecast together. With them, each site is forecast with its local smoke forecast as a covariate.
"""

import sys

import numpy as np
from chronos import Chronos2Pipeline

MAX_HORIZON = 48
MIN_READING_COUNT = 13


def main(input_path: str, output_path: str) -> None:
    arrays = dict(np.load(input_path))
    readings = arrays["readings"]
    past_count = readings.shape[2]
    horizon = arrays["forecasts"].shape[2] - past_count if "forecasts" in arrays else MAX_HORIZON
    levels = arrays["levels"].tolist()
    model = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    quantiles = np.full((*readings.shape[:2], horizon, len(levels)), np.nan, np.float32)
    for issue_index, past in enumerate(readings):
        if not len(indices := np.flatnonzero(np.isfinite(past).sum(axis=1) >= MIN_READING_COUNT)):
            continue
        tasks = [past[indices]]
        if "forecasts" in arrays:
            tasks = [
                {
                    "target": target,
                    "past_covariates": {"forecast": forecast[:past_count]},
                    "future_covariates": {"forecast": forecast[past_count:]},
                }
                for target, forecast in zip(past[indices], arrays["forecasts"][issue_index, indices], strict=True)
            ]
        results = model.predict_quantiles(tasks, prediction_length=horizon, quantile_levels=levels, batch_size=400)[0]
        quantiles[issue_index, indices] = np.concatenate(results)
    np.save(output_path, quantiles)


if __name__ == "__main__":
    main(*sys.argv[1:])
