"""LightGBM and mgcv on a Washington case, refitted daily on the 30 days before. They share no code with smokecal."""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
lazy from lightgbm import LGBMRegressor

RADII_KM = (10, 20, 30, 40, 50)
HOUR = pd.Timedelta(hours=1)
WINDOW = pd.Timedelta(days=30)
KEY_COLUMNS = ["site", "issue_time", "lead"]
MGCV_SCRIPT = Path(__file__).with_name("mgcv_baseline.R")


def compute_distance_km(lat0, lon0, lat, lon):
    lat0, lon0, lat, lon = map(np.radians, (lat0, lon0, lat, lon))
    haversine = np.sin((lat - lat0) / 2) ** 2 + np.cos(lat0) * np.cos(lat) * np.sin((lon - lon0) / 2) ** 2
    return 2 * 6371.0088 * np.arcsin(np.sqrt(haversine))


def read_run(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return PM2.5 on (time, lat, lon) in ug/m3, and the latitudes and longitudes of the cell centers."""
    with xr.open_dataset(path) as dataset:
        pm25 = dataset.PM25.to_numpy()[:, 0]
        return (
            pm25,
            dataset.YORIG + dataset.YCELL * np.arange(pm25.shape[1]),
            dataset.XORIG + dataset.XCELL * np.arange(pm25.shape[2]),
        )


def compute_site_rings(path: Path, sites: pd.DataFrame) -> np.ndarray:
    """Return the (time, site, 11) ring covariates by brute force, truncated at 150 km."""
    pm25, lat, lon = read_run(path)
    log_pm25 = np.log1p(pm25)
    rings = np.zeros((len(pm25), len(sites), 1 + 2 * len(RADII_KM)), np.float32)
    for index, site in enumerate(sites.itertuples() if log_pm25.any() else ()):
        row = abs(lat - site.latitude).argmin()
        column = abs(lon - site.longitude).argmin()
        distance = compute_distance_km(lat[row], lon[column], lat[:, None], lon)
        others = (distance > 0) & (distance < 150)
        values = log_pm25[:, others]
        covariates = [log_pm25[:, row, column]]
        inner_mean = covariates[0]
        for radius in RADII_KM:
            weight = np.exp(-distance[others] / radius).astype(log_pm25.dtype)
            mean = values @ weight / weight.sum()
            covariates += [mean - inner_mean, (values * weight).max(axis=1)]
            inner_mean = mean
        rings[:, index] = np.transpose(covariates)
    return rings


def build_training_rows(case: Path, end: pd.Timestamp) -> pd.DataFrame:
    """Return the features at every sixth hour from the second run to `end`, with the next 48 hours' log readings."""
    sites = pd.read_csv(case / "monitors_meta.csv", index_col=0)
    readings = pd.read_csv(case / "monitors_data.csv", index_col=0, parse_dates=True).tz_localize(None)
    log_readings = np.log1p(readings[sites.index].clip(lower=0)).asfreq("h").shift(freq="h")
    paths = sorted(case.glob("forecasts/*/smoke_dispersion.nc"))
    inits = pd.to_datetime([path.parent.name for path in paths], format="%Y%m%d%H")
    rings = [compute_site_rings(path, sites) for path in paths[: inits.searchsorted(end, side="right")]]
    names = ["forecast", *(f"{kind}_{radius}" for radius in RADII_KM for kind in ("mean", "max"))]
    lat = sites["latitude"].to_numpy()
    lon = sites["longitude"].to_numpy()
    neighbor_weights = np.exp(-compute_distance_km(lat[:, None], lon[:, None], lat, lon) / 60) - np.eye(len(lat))
    tables = []
    for issue in pd.date_range(inits[1], end, freq="6h"):
        run = inits.searchsorted(issue, side="right") - 1
        age = (issue - inits[run]) // HOUR
        ends = pd.date_range(issue + HOUR, periods=48, freq="h")
        past = log_readings.loc[:issue].iloc[-720:]
        future = rings[run][age : age + 48]
        latest = past.ffill().iloc[-1].fillna(past.stack().median())
        day = past.iloc[-24:].mean().fillna(latest)
        week = past.iloc[-168:]
        by_site = {
            "site": sites.index,
            "latitude": lat,
            "longitude": lon,
            "latest": latest,
            "six_steps": past.iloc[-6:].mean().fillna(latest),
            "last_day": day,
            "median": past.median().fillna(latest),
            "neighbor_latest": neighbor_weights @ latest.to_numpy() / neighbor_weights.sum(axis=1),
            "neighbor_last_day": neighbor_weights @ day.to_numpy() / neighbor_weights.sum(axis=1),
            "forecast_now": (rings[run][age - 1] if age else rings[run - 1][23])[:, 0],
        }
        angle = ends.hour * np.pi / 12
        by_time = {"time_end": ends, "lead": np.arange(1, 49), "hour_sin": np.sin(angle), "hour_cos": np.cos(angle)}
        by_time_and_site = {
            "smooth_forecast": pd.DataFrame(future[..., 0]).rolling(13, center=True, min_periods=1).mean(),
            "same_hour": week.groupby(week.index.hour).mean().reindex(ends.hour).fillna(day),
            "observed": log_readings.reindex(ends),
        } | {name: future[..., index] for index, name in enumerate(names)}
        columns = {name: np.tile(values, len(ends)) for name, values in by_site.items()}
        columns |= {name: np.repeat(values, len(sites)) for name, values in by_time.items()}
        columns |= {name: np.ravel(values) for name, values in by_time_and_site.items()}
        tables.append(pd.DataFrame(columns).assign(issue_time=issue).dropna(subset="observed"))
    return pd.concat(tables, ignore_index=True)


def predict_lightgbm(table: pd.DataFrame, start: pd.Timestamp) -> pd.Series:
    """Return the log forecast of each row from `start`, by a model that is refitted daily."""
    inputs = table.drop(columns=["site", "issue_time", "time_end", "observed"])
    predicted = []
    change = table["observed"] - table["last_day"]
    days = table["issue_time"].dt.floor("D")
    for day in days[days >= start].unique():
        is_training = table["time_end"].between(day - WINDOW, day)
        model = LGBMRegressor(
            learning_rate=0.06, num_leaves=16, min_child_samples=200, colsample_bytree=0.6, n_jobs=1, verbose=-1
        )
        model.fit(inputs[is_training], change[is_training])
        predicted.append(table["last_day"][days == day] + model.predict(inputs[days == day]))
    return pd.concat(predicted)


def create_mgcv_predictor(rscript: str) -> Callable[[pd.DataFrame, pd.Timestamp], pd.Series]:
    def predict(table: pd.DataFrame, start: pd.Timestamp) -> pd.Series:
        days = {name: (table[name] - start) / pd.Timedelta(days=1) for name in ("issue_time", "time_end")}
        with tempfile.TemporaryDirectory() as directory:
            input_path = Path(directory) / "table.csv"
            output_path = Path(directory) / "predicted.csv"
            table.drop(columns="site").assign(**days).round(4).to_csv(input_path, index=False)
            subprocess.run([rscript, MGCV_SCRIPT, input_path, output_path], check=True)
            return pd.read_csv(output_path)["predicted"].dropna()

    return predict


def predict_learned_baselines(
    case: Path, start: pd.Timestamp, end: pd.Timestamp, cache_directory: Path, rscript: str | None
) -> pd.DataFrame:
    """Return one column of log forecasts for each baseline, cached until the case or this code changes.

    mgcv is included if it is cached or `rscript` is given.
    """
    files = [Path(__file__), MGCV_SCRIPT, case / "monitors_data.csv", min(case.glob("forecasts/*/*.nc"))]
    key = hashlib.sha256(b"".join([*(file.read_bytes() for file in files), f"{start} {end}".encode()])).hexdigest()[:16]
    cache_directory.mkdir(parents=True, exist_ok=True)
    table = None
    predictors = {"LightGBM": predict_lightgbm} | ({"mgcv": create_mgcv_predictor(rscript)} if rscript else {})
    for name, predict in predictors.items():
        path = cache_directory / f"{key}-{name}.parquet"
        if not path.exists():
            table = build_training_rows(case, end) if table is None else table
            table[KEY_COLUMNS].assign(**{name: predict(table, start)}).dropna().to_parquet(path)
    paths = sorted(cache_directory.glob(f"{key}-*"))
    return pd.concat([pd.read_parquet(path).set_index(KEY_COLUMNS) for path in paths], axis=1)
