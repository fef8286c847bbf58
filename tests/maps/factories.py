"""Factories of a synthetic issue: clean air, and a plume over Wenatchee that ends after lead 24."""

from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from smokecal.calibrate.aggregation import ZoneWeights
from smokecal.calibrate.distribution import KNOT
from smokecal.configs.settings import Settings
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.observations import Observations
from smokecal.maps.issue import Edit, Issue, Plume, Provenance
from smokecal.maps.local_time import get_hindcast_hours, list_forecast_days
from smokecal.maps.streaming import GraphOptions, LocalDays, compute_grid

ISSUE_TIME = pd.Timestamp("2015-08-23T00")
SEATTLE_ID = "geonames-5809844"
WENATCHEE_ID = "geonames-5815342"
KITTITAS_ID = "53037"
BBOX = (-122.8, 46.4, -119.2, 48.4)
SITES = pd.DataFrame(
    {
        "name": ["Wenatchee-Fifth St", "<script>window.hacked=1</script>", "=1+1", "Beyond the box"],
        "latitude": [47.42, 47.6, 46.6, 45.9],
        "longitude": [-120.32, -122.32, -120.52, -119.0],
        "class": "reference",
    },
    index=["007", "seattle", "yakima", "beyond"],
)


def make_settings(directory, bbox=BBOX, timezone="America/Los_Angeles", other_timezones=(), **output):
    return Settings.model_validate(
        {
            "directory": directory,
            "region": {"bbox": bbox, "timezone": timezone, "other_timezones": other_timezones},
            "forecast": {"name": "hrrr", "format": "bluesky", "path": "{init:%Y%m%d%H}.nc"},
            "monitors": [{"format": "airfire", "meta": "meta.csv", "data": "data.csv"}],
            "output": output,
        }
    )


def compute_plume(times, latitude, longitude):
    """Return the raw forecast: 200 ug/m3 at its centre up to lead 24, and none after."""
    lead = np.asarray((times - ISSUE_TIME) / pd.Timedelta(hours=1)).reshape(-1, *[1] * np.ndim(latitude))
    return 200 * np.exp(-((compute_distance_km(47.42, -120.32, latitude, longitude) / 40) ** 2)) * (lead <= 24)


def make_prediction(times, latitude, longitude, dimensions, coordinates, sd, skew=1):
    """Return a prediction that is normal on the log scale, but `skew` times as wide above the median."""
    raw = compute_plume(times, latitude, longitude).astype(np.float32)
    dimensions = ("time", *dimensions)
    knots = np.stack([np.log1p(4 + raw) + step for step in (-sd, 0, sd * skew)])
    variables = {"log_quantile": ((KNOT, *dimensions), knots), "pm25_raw": (dimensions, raw)}
    return xr.Dataset(variables, {KNOT: [-1.0, 0.0, 1.0], "time": times, **coordinates})


def make_grid(times, bbox=BBOX, step=0.08, sd=0.3, skew=1):
    lat, lon = (np.arange(bbox[i], bbox[i + 2] + step / 2, step).round(6) for i in (1, 0))
    return make_prediction(
        times, *np.meshgrid(lat, lon, indexing="ij"), ("lat", "lon"), {"lat": lat, "lon": lon}, sd, skew
    )


def set_forecast(prediction, median, sd=0.3, **indexers):
    """Make part of a grid normal about `median` ug/m3."""
    for score in prediction[KNOT].values:
        prediction.log_quantile.loc[{KNOT: score, **indexers}] = np.log1p(median) + score * sd


def make_sampler(hours, rho=0.9, range_km=100):
    """Return a sampler of standard normal paths: AR(1) in time and exponential in space."""

    def draw(latitude, longitude, count, *, joint=True):
        noise = np.random.default_rng(0).standard_normal((count, hours, len(latitude) if joint else 1), np.float32)
        for hour in range(1, hours):
            noise[:, hour] = rho * noise[:, hour - 1] + np.sqrt(1 - rho**2) * noise[:, hour]
        if not joint:
            return np.repeat(noise, len(latitude), axis=2)
        distances = compute_distance_km(latitude[:, None], longitude[:, None], latitude, longitude)
        return noise @ np.linalg.cholesky(np.exp(-distances / range_km) + 1e-6 * np.eye(len(latitude))).T

    return draw


def make_issue(settings, hours=49, step=0.08, sd=0.3, skew=1, issue_time=ISSUE_TIME, **provenance):
    times = pd.date_range(issue_time, periods=hours, freq="h")
    past_times = pd.date_range(end=issue_time, periods=72, freq="h")
    latitude = SITES.latitude.to_numpy()
    longitude = SITES.longitude.to_numpy()
    bbox = settings.region.bbox
    readings = pd.DataFrame(4 + compute_plume(past_times, latitude, longitude) / 2, past_times, SITES.index)
    fields = {
        "mode": "normal",
        "made_at": issue_time + pd.Timedelta(minutes=40),
        "forecast_init": issue_time,
    } | provenance
    grid = make_grid(times, bbox, step, sd, skew)
    return Issue(
        issue_time=issue_time,
        grid=grid,
        raw_forecasts={"hrrr": grid.pm25_raw},
        at_monitors=make_prediction(
            times, latitude, longitude, ("site",), {"site": SITES.index.to_numpy(str)}, sd, skew
        ),
        observations=Observations.from_tables(SITES, readings),
        draw=make_sampler(hours),
        provenance=Provenance(**fields),
        skill=pd.DataFrame({"model": [0.15, 0.3], "persistence": [0.2, 0.5], "count": [600, 1800]}, ["1-6", "7-24"]),
        hindcast=make_grid(get_hindcast_hours(issue_time, settings), bbox, step, sd, skew),
    )


def compute_stored_grid(issue, settings, zones=None, **options):
    """Return the `StoredGrid` of `issue` in one time zone, with the `ZoneWeights` `zones` or with none."""
    if zones is None:
        zones = ZoneWeights(csr_array((0, issue.cells.size)), np.zeros(1, int), np.empty(0, int))
    days = list_forecast_days(issue.path_times, issue.issue_time, settings)
    local_days = LocalDays([days], lambda latitude, _: np.zeros(len(latitude), int))
    return compute_grid(issue, settings, zones, local_days, GraphOptions(**options))


def add_incidents(issue):
    """Add an unresolved reading of 600 at Yakima, a silent monitor, a sensor, edits, a fire and a plume."""
    observations = issue.observations
    now = issue.issue_time
    pm25 = observations.pm25.copy()
    last_reading_time = now - pd.Timedelta(hours=9)
    pm25.loc[now, "yakima"] = pm25.loc[last_reading_time + pd.Timedelta(hours=1) :, "beyond"] = np.nan
    flags = pd.DataFrame({"site": ["yakima"], "time_end": now, "pm25": 600.0, "reason": "spike", "unresolved": True})
    sensor = SITES.iloc[:1].set_axis(["sensor-1"]).assign(name="Back porch")
    sensors = Observations.from_tables(sensor, pd.DataFrame({"sensor-1": 777.7}, pm25.index))
    return replace(
        issue,
        observations=Observations.from_tables(
            SITES, pm25, flags=flags, silent=pd.Series({"beyond": last_reading_time}), sensors=sensors
        ),
        edits=(
            Edit(SEATTLE_ID, date(2015, 8, 23), "Moderate", "An earlier thought", "place"),
            Edit(SEATTLE_ID, date(2015, 8, 23), "Unhealthy", "East wind <i>expected</i>", "place"),
            Edit(KITTITAS_ID, date(2015, 8, 22), "Hazardous", "New fire\x07near Cle Elum", "zone"),
        ),
        fires=pd.DataFrame({"latitude": [48.0], "longitude": [-121.2]}),
        plumes=(Plume("heavy", np.array([[-121.4, 47.9], [-121.0, 47.9], [-121.2, 48.2], [-121.4, 47.9]])),),
    )


def set_readings(issue, site, times, pm25):
    """Return `issue`, which has no incidents, with the readings of `site` at `times` replaced by `pm25`."""
    readings = issue.observations.pm25.copy()
    readings.loc[times, site] = pm25
    return replace(issue, observations=Observations.from_tables(issue.observations.sites, readings))
