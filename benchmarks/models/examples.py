"""Worked examples of the supporting models. Each prints its report and draws NAME.png."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.reference_data import get_data_path
from smokecal.calibrate import AdditiveRegression, HorseshoeProcess, LogisticRegression, QuantileRegression
from smokecal.features import COVARIATE_NAMES, compute_cell_covariates
from smokecal.features.rings import subtract_inner_means
from smokecal.ingest import read_forecast
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.maps.model_plots import plot_model


def fit_rain(_):
    march = pd.read_csv(get_data_path("models/sydney_monthly_1950_2021.csv")).query("month == 3").dropna()
    X = march[["soi", "dmi", "sam"]].apply(lambda index: (index - index.mean()) / index.std())
    for name in ("soi:dmi", "soi:sam", "dmi:sam", "soi:dmi:sam"):
        X[name] = X[name.split(":")].prod(axis=1)
    return QuantileRegression(0.9, random_state=0).fit(X, march["rain_mm"])


def fit_temperature(_):
    chart = pd.read_csv(get_data_path("models/bbt_data.csv")).query("Name == 'Tracy'")
    return HorseshoeProcess(random_state=0).fit(chart[["Day"]], chart["Temperature"])


def read_log_readings(directory):
    """Return log(1 + PM2.5) on (hour end, site)."""
    readings = pd.read_csv(directory / "monitors_data.csv", index_col=0)
    readings.index = pd.to_datetime(readings.index, utc=True).tz_localize(None) + pd.Timedelta(hours=1)
    return np.log1p(readings.clip(lower=0))


def fit_onsets(_):
    readings = read_log_readings(get_data_path("wa2015"))
    record = readings.loc["2015-08-19":"2015-08-25", "530630047_01"].rename("log PM2.5")
    return HorseshoeProcess(random_state=0).fit(record.index.to_frame(name="hour ending (UTC)"), record)


def fit_step(_):
    """Fit one monitor less the median of its five nearest neighbors, which removes the smoke that they share."""
    readings = read_log_readings(get_data_path("wa2015"))
    site = "530330080_01"
    sites = pd.read_csv(get_data_path("wa2015/monitors_meta.csv"), index_col=0)
    position = sites.loc[site, ["latitude", "longitude"]]
    distance_km = compute_distance_km(*position, sites["latitude"].to_numpy(), sites["longitude"].to_numpy())
    neighbors = readings[sites.index[np.argsort(distance_km)[1:6]]]
    excess = (readings[site] - neighbors.median(axis=1)).resample("D").mean().rename("log ratio to the neighbors")
    return HorseshoeProcess(random_state=0).fit(excess.index.to_frame(name="day"), excess)


def build_ring_table(case):
    """Return the ring covariates and log readings at each monitor, every sixth hour of the first day of ten runs."""
    readings = read_log_readings(case)
    sites = pd.read_csv(case / "monitors_meta.csv", index_col=0)
    parts = []
    for path in sorted(case.glob("forecasts/*/*.nc"))[7:17]:
        field = np.log1p(read_forecast(path).isel(time=slice(5, 24, 6)))
        cells = [field.indexes[axis[:3]].get_indexer(sites[axis], "nearest") for axis in ("latitude", "longitude")]
        covariates = compute_cell_covariates(field, *cells).reshape(-1, len(COVARIATE_NAMES))
        subtract_inner_means(covariates.T)
        part = pd.DataFrame(covariates, columns=COVARIATE_NAMES)
        parts.append(part.assign(reading=readings.reindex(field.indexes["time"])[sites.index].to_numpy().ravel()))
    table = pd.concat(parts).dropna()
    return table.drop(columns="reading"), table["reading"]


def fit_rings(case):
    return AdditiveRegression(5, rank_transform=True, random_state=0).fit(*build_ring_table(case))


def fit_exceedance(case):
    X, y = build_ring_table(case)
    return LogisticRegression(random_state=0).fit(X, y >= np.log1p(35.5))


def fit_high_end(case):
    return QuantileRegression(0.9, random_state=0).fit(*build_ring_table(case))


def main():
    functions = (fit_rain, fit_temperature, fit_onsets, fit_step, fit_rings, fit_exceedance, fit_high_end)
    examples = {function.__name__.removeprefix("fit_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=examples)
    parser.add_argument("--case", type=Path, default=Path("case"), help="a benchmark case, for the last three")
    parser.add_argument("--out", type=Path, default=Path())
    arguments = parser.parse_args()
    for name in arguments.names:
        model = examples[name](arguments.case)
        print(f"\n{name}: {model.report()}", flush=True)
        plot_model(model).savefig(arguments.out / f"{name}.png")


if __name__ == "__main__":
    main()
