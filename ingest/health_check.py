"""`smokecal check`: tests of each configured feed for availability, plausible values and clock offsets."""

import logging
import warnings
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, computed_field
lazy import xarray as xr

from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.feeds import FireSettings, ForecastSettings, MonitorSettings, is_url
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.download.locations import expand_template, find_local_files, is_template, redact_url
from smokecal.ingest.observations import MAX_LISTED_SITES, Observations
from smokecal.ingest.store.merge import SAME_SITE_KM
lazy from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
lazy from smokecal.ingest.fires import FireFeeds
lazy from smokecal.ingest.forecasts.archive import ForecastArchive
lazy from smokecal.ingest.reading import read_samples
lazy from smokecal.ingest.store import MonitorStore
lazy from smokecal.ingest.store.quality_control import MAX_VALID_VALUE

LOOKBACK = timedelta(days=30)
SAMPLED_SENSOR_COUNT = 3  # of a sensor API, whose requests cost time and points
MIN_SMOKY_SITES = 3  # for an empty smoke forecast to count as a fault
EMPTY_FORECAST_PEAK = 0.1  # ug/m3
# By quantile, the ratio of forecast to observed PM2.5 that indicates wrong units. On any day of three real seasons
# (NAQFC 2023, HRRR 2024, RRFS 2026) the ratios were at most 3.3 and 6.1. The higher quantile catches narrow plumes.
MAX_QUANTILE_RATIOS = {0.9: 20, 0.99: 100}
MIN_OBSERVED_QUANTILE = 5.0  # ug/m3, which keeps the ratio stable in clean air
SCALE_CHECK_WINDOW = timedelta(hours=24)

# Parameters of the detection of clock offsets.
LAGS = np.arange(-12, 13)  # hours; this covers an omitted time zone in the Americas
NEIGHBOR_COUNT = 4
NEIGHBOR_RADIUS_KM = 100
MIN_HOURS = 48
MIN_EVIDENCE = 7  # the gain in Fisher's z over lag 0, times the square root of the number of hours
# Smoke reaches nearby monitors an hour or two apart, so a small lag needs a much higher correlation than a large one.
MIN_LARGE_LAG = 4
MIN_SMALL_LAG_CORRELATION = 0.7
MIN_LARGE_LAG_CORRELATION = 0.3
MIN_LARGE_LAG_SIGN_GAIN = 0.2  # in the correlation of the anomalies' signs, over lag 0

logger = logging.getLogger(__name__)


class FeedStatus(BaseModel):
    """The result of checking one feed."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: str
    kind: Literal["forecast", "monitors", "fires"]
    summary: str = Field(default="nothing", serialization_alias="came")
    bytes: int = 0  # of the files as stored; a downloaded run is cropped to the region
    newest: datetime | None = None  # the start of a run, or the end of an hour
    problems: list[str] = []
    notes: list[str] = []  # findings that are normal in a working network


class HealthReport(BaseModel):
    """The result of checking every feed."""

    issue_time: datetime
    feeds: list[FeedStatus]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Whether no feed has a problem."""
        return not any(feed.problems for feed in self.feeds)

    def format_summary(self) -> str:
        """Return the report as lines of text."""
        lines = []
        for feed in self.feeds:
            size = f" ({feed.bytes / 1e6:.3g} MB)" if feed.bytes else ""
            lines.append(f"{'WRONG' if feed.problems else 'ok':<6}{feed.kind} {feed.name}: {feed.summary}{size}")
            lines += [f"      ! {problem}" for problem in feed.problems]
            lines += [f"      - {note}" for note in feed.notes]
        failed_count = sum(bool(feed.problems) for feed in self.feeds)
        result = f"{failed_count} of {len(self.feeds)} feeds have problems" if failed_count else "Every feed works"
        return "\n".join([*lines, f"{result}, as of {self.issue_time:%Y-%m-%d %H}Z."])


def check_feeds(settings: Settings, issue_time: pd.Timestamp) -> HealthReport:
    """Check every forecast, monitor and fire feed as of `issue_time`. Nothing is written to the output directory."""
    with TemporaryDirectory(prefix="smokecal-check-") as directory:
        monitor_results = [
            _check_monitors(settings, feed, issue_time, Path(directory, f"monitors-{index}"))
            for index, feed in enumerate(settings.monitors)
        ]
        networks = [(status, network) for status, network in monitor_results if network and len(network.sites)]
        _check_clocks(networks)
        observations = [network for _, network in networks]
        forecasts = [
            _check_forecast(settings, model, issue_time, Path(directory, "runs"), observations)
            for model in settings.forecasts
        ]
        fires = [_check_fires(settings, feed, issue_time, Path(directory, "fires")) for feed in settings.fires]
    return HealthReport(issue_time=issue_time, feeds=[*forecasts, *(status for status, _ in monitor_results), *fires])


def check_forecast_scale(model_name: str, forecast: np.ndarray, observed: np.ndarray) -> ProductWarning | None:
    """Return a warning if a model's values at the monitors are implausibly far above the readings of the same period.

    Both arguments are ug/m3 of any shape, and may contain NaN. Quantiles are compared, so that a plume in the wrong
    place or hour is not reported.
    """
    forecast = forecast[np.isfinite(forecast)]
    observed = observed[np.isfinite(observed)]
    if not (forecast.size and observed.size):
        return None
    for level, max_ratio in MAX_QUANTILE_RATIOS.items():
        forecast_quantile = np.quantile(forecast, level)
        observed_quantile = np.quantile(observed, level)
        if forecast_quantile > max_ratio * max(observed_quantile, MIN_OBSERVED_QUANTILE):
            return ProductWarning(
                f'The forecast "{model_name}" is far too high: its {100 * level:g}th percentile at the monitors is '
                f"{forecast_quantile:,.0f} ug/m3, against {observed_quantile:,.0f} measured.",
                "The likely cause is wrong units, such as ug/m3 read as mg/m3. "
                "Check its [[forecast]] units and variable.",
            )
    return None


def _check_fires(settings: Settings, feed: FireSettings, issue_time: pd.Timestamp, directory: Path) -> FeedStatus:
    fires = FireFeeds(settings.model_copy(update={"fires": (feed,)}), directory).load_recent(issue_time)
    status = FeedStatus(name=feed.source, kind="fires", problems=list(map(str, fires.warnings)))
    for noun, table in {"detections": fires.detections, "plumes": fires.plumes}.items():
        if table is not None:
            status.summary = f"{len(table):,} {noun} near the region"
    return status


def _check_forecast(
    settings: Settings, model: ForecastSettings, issue_time: pd.Timestamp, directory: Path, networks: list[Observations]
) -> FeedStatus:
    """Return the status of a model's longest recent run: its age, its coverage, and its magnitude at the monitors."""
    logger.info("Checking the forecast %s", model.name)
    status = FeedStatus(name=model.name, kind="forecast")
    archive = ForecastArchive(settings.model_copy(update={"forecasts": (model,)}), directory)
    # If the newest run can be a short one, the full-length run before it is checked too.
    max_downloads = 2 if model.source_spec and model.source_spec.long_run_hours else 1
    try:
        runs = archive.list_runs(issue_time, issue_time, limit_downloads=True, max_downloads=max_downloads)
        status.problems += map(str, archive.warnings)
        if not runs:
            return status
        run = max(reversed(runs), key=lambda run: run.end)
        field = run.read()
    except InputError as error:
        status.problems.append(str(error))
        return status
    west, south, east, north = settings.region.bbox
    cell_peaks = field.sel(lat=slice(south, north), lon=slice(west, east)).max("time").to_numpy()
    peak = np.fmax.reduce(cell_peaks, axis=None, initial=0)
    status.newest = runs[-1].init
    status.bytes = sum(path.stat().st_size for path in run.paths)
    status.summary = (
        f"the run of {run.init:%Y-%m-%d %H}Z, {field.sizes['time']} hours on "
        f"{cell_peaks.shape[1]} x {cell_peaks.shape[0]} cells, with a peak of {peak:,.1f} ug/m3 in the region"
    )
    if problem := _check_run_age(settings, model, issue_time - runs[-1].init):
        status.problems.append(problem)
    covered_fraction = np.isfinite(cell_peaks).mean() if cell_peaks.size else 1
    if covered_fraction < 0.99:
        findings = status.problems if covered_fraction < 0.5 else status.notes
        findings.append(f"It covers {covered_fraction:.0%} of the region's cells.")
    # A run that has only just started has few past hours, so its first six count too.
    recent_field = field.sel(time=slice(issue_time - SCALE_CHECK_WINDOW, max(issue_time, run.init + 6 * HOUR)))
    if problem := _check_magnitude(model, peak, recent_field, networks, issue_time):
        status.problems.append(problem)
    return status


def _check_run_age(settings: Settings, model: ForecastSettings, age: timedelta) -> str | None:
    """Return a problem if the `age` of a model's newest run exceeds its delay, its interval and `stale_after`."""
    max_age = model.delay + (model.run_interval or settings.operations.forecast_every) + settings.operations.stale_after
    if age <= max_age:
        return None
    return f"Its newest run is {age // HOUR} hours old, and the limit is {max_age // HOUR}. Check its hours and path."


def _check_magnitude(
    model: ForecastSettings, peak: float, field: xr.DataArray, networks: list[Observations], issue_time: pd.Timestamp
) -> str | None:
    """Return a problem if the run's `peak` in the region, or its `field` at the monitors, is implausible."""
    min_peak = EMPTY_FORECAST_PEAK if model.kind == "total" else 0
    max_peak = 100 * MAX_VALID_VALUE
    if not min_peak <= peak <= max_peak:
        return (
            f'The forecast "{model.name}" has a maximum of {peak:.3g} ug/m3, outside the plausible range {min_peak:g} '
            f'to {max_peak:g} for kind = "{model.kind}". Check its [[forecast]] units and variable.'
        )
    for network in networks:
        recent = network.pm25[network.pm25.index > issue_time - SCALE_CHECK_WINDOW]
        smoky_count = int((recent[recent.index > issue_time - 6 * HOUR].mean() >= SENSITIVE_GROUPS_THRESHOLD).sum())
        if peak < EMPTY_FORECAST_PEAK and smoky_count >= MIN_SMOKY_SITES:
            return f"It shows no smoke, though {smoky_count} monitors do. Check units and variable, and its fires."
        sites = network.sites.loc[recent.columns]
        rows, columns = Grid.from_dataset(field).locate_cells(
            sites["latitude"].to_numpy(), sites["longitude"].to_numpy()
        )
        is_covered = rows >= 0
        forecast = field.to_numpy()[:, rows[is_covered], columns[is_covered]]
        if warning := check_forecast_scale(model.name, forecast, recent.to_numpy()[:, is_covered]):
            return str(warning)
    return None


def _check_monitors(
    settings: Settings, feed: MonitorSettings, issue_time: pd.Timestamp, directory: Path
) -> tuple[FeedStatus, Observations | None]:
    """Return a feed's status, and its last LOOKBACK of hourly readings if it has any."""
    status = FeedStatus(name=feed.name or redact_url(feed.readings_location), kind="monitors")
    logger.info("Checking the monitors %s", status.name)
    # AirFire's live feeds add temporary monitors to the first feed, and a region often has none deployed.
    is_optional = (
        feed is not settings.monitors[0] and feed.options.format == "airfire" and is_url(feed.readings_location)
    )
    feed = feed.model_copy(update={"max_sensors": min(feed.max_sensors, SAMPLED_SENSOR_COUNT)})
    settings = settings.model_copy(update={"monitors": (feed,)})
    try:
        if not feed.is_daily:
            return status, _check_hourly_readings(status, settings, issue_time, directory, is_optional)
        samples = read_samples(settings)
        status.summary = f"{len(samples):,} 24-hour samples from {samples['site'].nunique():,} sites"
        if not len(samples):
            status.problems.append("No sample lies in or near the region. Check [region] bbox.")
    except InputError as error:
        status.problems.append(str(error))
    return status, None


def _check_hourly_readings(
    status: FeedStatus, settings: Settings, issue_time: pd.Timestamp, directory: Path, is_optional: bool
) -> Observations | None:
    """Fill in `status` for the only feed of `settings`, and return its readings.

    If the feed `is_optional`, a lack of current readings is a note and not a problem.
    """
    (feed,) = settings.monitors
    store = MonitorStore(settings, directory)
    is_costly = feed.source or (is_url(feed.readings_location) and is_template(feed.readings_location))
    start = issue_time if is_costly else issue_time - LOOKBACK  # the store adds the lookback of quality control
    store.refresh(start, issue_time)
    status.problems += map(str, store.warnings)
    status.bytes = _measure_feed_bytes(settings, feed, start, issue_time, directory)
    (latest_time,) = store.find_latest_times(issue_time).values()
    findings = status.notes if is_optional else status.problems
    if latest_time is None:
        if not status.problems:
            findings.append("No reading lies in or near the region. Check the path and [region] bbox.")
        return None
    # Counted from the latest reading, so that an archive is examined too.
    network = store.load_observations(latest_time + feed.delay, latest_time - LOOKBACK, timedelta(days=2))
    status.newest = latest_time
    status.summary = f"{_format_counts(network)}, up to {latest_time:%Y-%m-%d %H}Z"
    status.notes += map(str, network.format_notes())
    if feed.source:
        status.notes.append(f"Only {SAMPLED_SENSOR_COUNT} of its sensors were requested.")
    if issue_time - latest_time > feed.delay + settings.operations.stale_after:
        findings.append(
            f"Its newest reading is {(issue_time - latest_time) // HOUR:,} hours old. Check its timezone and delay; "
            "for an archive, give --issue-time."
        )
    reasons = network.flags["reason"][~network.flags["reason"].str.startswith("excluded")]
    if len(reasons) > network.pm25.count().sum() / 4:
        status.problems.append(f"{len(reasons):,} readings are withheld, most of them as: {reasons.mode().iloc[0]}.")
    return network


def _format_counts(network: Observations) -> str:
    """Return the numbers of readings and sites, for the monitors and for the low-cost sensors."""
    counts = [
        f"{group.pm25.count().sum():,} readings from {len(group.sites):,} {noun}"
        for noun, group in {"monitors": network, "sensors": network.sensors}.items()
        if group is not None and len(group.sites)
    ]
    return " and ".join(counts) or "no usable reading"


def _measure_feed_bytes(
    settings: Settings, feed: MonitorSettings, start: datetime, end: datetime, directory: Path
) -> int:
    """Return the total size of the feed's local files from `start` to `end`, or of its downloads in `directory`."""
    if is_url(feed.readings_location):
        paths = [*directory.glob("cache/downloads/*/" + "[0-9a-f]" * 16), *directory.glob("store/polled/*/*.csv")]
    else:
        locations = expand_template(feed.readings_location, start, end)
        paths = [path for location in locations for path in find_local_files(location, settings)]
    return sum(path.stat().st_size for path in set(paths))


def _check_clocks(networks: list[tuple[FeedStatus, Observations]]) -> None:
    """Compare each feed's clock with the feeds before it, then each monitor's with its neighbors in agreeing feeds."""
    all_pm25 = pd.DataFrame()
    all_sites = pd.DataFrame()
    for index, (status, network) in enumerate(networks):
        pm25 = network.pm25.add_prefix(f"{index} ")
        site_ids = network.pm25.columns
        sites = network.sites.loc[site_ids].assign(feed=index, id=site_ids).set_axis(pm25.columns)
        lag = estimate_feed_lag(pm25, sites, all_pm25.reindex(pm25.index), all_sites) if len(all_sites) else 0
        if lag:
            status.problems.append(
                f"Its hours seem {_format_lag(lag)} relative to the feeds before it. Check timezone and stamp."
            )
        else:
            all_pm25 = pd.concat([all_pm25, pm25], axis="columns", sort=True)
            all_sites = pd.concat([all_sites, sites])
    if not len(all_sites):
        return
    hours = pd.date_range(end=all_pm25.index.max(), periods=LOOKBACK // HOUR, freq="h")
    lags = estimate_monitor_lags(all_pm25.reindex(hours), all_sites)
    for key, lag in lags.iloc[: 4 * MAX_LISTED_SITES].items():
        site = all_sites.loc[key]
        label = site["id"] if site["name"] == site["id"] else f"{site['name']} ({site['id']})"
        status, _ = networks[site["feed"]]
        status.problems.append(
            f"The clock of monitor {label} seems {_format_lag(lag)} relative to its neighbors. "
            "Check its time zone, or leave it out with [[exclude]]."
        )


def _format_lag(hours: int) -> str:
    return f"{abs(hours)} hour{'s' * (abs(hours) > 1)} {'late' if hours > 0 else 'early'}"


def estimate_monitor_lags(pm25: pd.DataFrame, sites: pd.DataFrame) -> pd.Series:
    """Return by site id the hours by which a monitor's timestamps are late, omitting monitors with no lag.

    `pm25` is (hour, site) in ug/m3, without gaps in the index, and `sites` has each site's position.
    """
    anomalies = compute_anomalies(pm25)
    reference = compute_neighbor_median(anomalies, sites)
    lags = {site: estimate_lag(anomalies[:, [index]], reference[:, [index]]) for index, site in enumerate(sites.index)}
    return pd.Series({site: lag for site, lag in lags.items() if lag}, dtype=int)


def estimate_feed_lag(
    pm25: pd.DataFrame, sites: pd.DataFrame, other_pm25: pd.DataFrame, other_sites: pd.DataFrame
) -> int:
    """Return the hours by which a feed's timestamps are late, relative to other feeds' monitors in the same hours."""
    reference = compute_neighbor_median(compute_anomalies(other_pm25), other_sites, sites)
    return estimate_lag(compute_anomalies(pm25), reference)


def compute_anomalies(pm25: pd.DataFrame) -> np.ndarray:
    """Return log(4 + pm25) minus its centered 25-hour mean, which would correlate at any lag, as (hour, site)."""
    log_pm25 = np.log1p(pm25.clip(lower=0) + 3)  # the offset damps the noise of clean air
    return (log_pm25 - log_pm25.rolling(25, center=True, min_periods=12).mean()).to_numpy()


def compute_neighbor_median(
    anomalies: np.ndarray, sites: pd.DataFrame, targets: pd.DataFrame | None = None
) -> np.ndarray:
    """Return the median of `anomalies` over the sites nearest to each target, as (hour, target).

    By default the targets are the sites, each of which is left out of its own median. The median is robust to one
    neighbor with a wrong clock.
    """
    positions = sites[["latitude", "longitude"]].to_numpy(float)
    target_positions = positions if targets is None else targets[["latitude", "longitude"]].to_numpy(float)
    medians = np.full((len(anomalies), len(target_positions)), np.nan)
    for index, (latitude, longitude) in enumerate(target_positions):
        distance_km = compute_distance_km(positions[:, 0], positions[:, 1], latitude, longitude)
        if targets is None:
            distance_km[index] = np.inf
        neighbors = np.argsort(distance_km)[:NEIGHBOR_COUNT]
        neighbors = neighbors[distance_km[neighbors] <= NEIGHBOR_RADIUS_KM]
        if targets is not None and (distance_km[neighbors] < SAME_SITE_KM).any():  # one monitor in two feeds
            neighbors = neighbors[:1]
        if len(neighbors):
            with warnings.catch_warnings(action="ignore"):  # hours in which no neighbor reports
                medians[:, index] = np.nanmedian(anomalies[:, neighbors], axis=1)
    return medians


def estimate_lag(anomalies: np.ndarray, reference: np.ndarray) -> int:
    """Return the lag in hours at which `anomalies` correlate best with `reference`, or 0 if it is not significant.

    Both arguments are (hour, site). With r the correlation at a lag and n the number of paired hours, significance
    requires (artanh r_best - artanh r_0) sqrt(n) > MIN_EVIDENCE, a single peak, and a gain in the signs' correlation.
    """
    if len(anomalies) < MIN_HOURS:
        return 0
    correlations = np.zeros(len(LAGS))
    for index, lag in enumerate(LAGS.tolist()):
        pairs = _pair_values(anomalies, reference, lag)
        if pairs.shape[1] < MIN_HOURS - LAGS[-1]:
            return 0
        correlations[index] = _correlate_pairs(pairs)
    best_lag = int(LAGS[correlations.argmax()])
    is_large_lag = abs(best_lag) >= MIN_LARGE_LAG

    best = correlations.max()
    unshifted = max(correlations[LAGS == 0][0], 0)
    paired_hours = np.isfinite(anomalies + reference).any(axis=1).sum()
    evidence = (np.arctanh(min(best, 0.999)) - np.arctanh(min(unshifted, 0.999))) * np.sqrt(paired_hours)
    min_correlation = MIN_LARGE_LAG_CORRELATION if is_large_lag else MIN_SMALL_LAG_CORRELATION
    if best < min_correlation or evidence <= MIN_EVIDENCE or not _has_single_peak(correlations):
        return 0

    # A few plumes that reach a monitor hours after its neighbors dominate the correlation, but not that of the signs.
    best_signs = _correlate_pairs(np.sign(_pair_values(anomalies, reference, best_lag)))
    unshifted_signs = _correlate_pairs(np.sign(_pair_values(anomalies, reference, 0)))
    min_gain = MIN_LARGE_LAG_SIGN_GAIN if is_large_lag else 0
    return best_lag if best_signs - max(unshifted_signs, 0) > min_gain else 0


def _has_single_peak(correlations: np.ndarray) -> bool:
    """Return whether only one local maximum is within 5% of the highest. Periodic readings have several."""
    is_peak = (correlations > np.append(correlations[1:], -1)) & (correlations >= np.append(-1, correlations[:-1]))
    return (correlations[is_peak] > 0.95 * correlations.max()).sum() == 1


def _pair_values(anomalies: np.ndarray, reference: np.ndarray, lag: int) -> np.ndarray:
    """Return (2, pair): each finite value of `anomalies`, and the finite value of `reference` `lag` hours earlier."""
    hour_count = len(anomalies)
    shifted = anomalies[max(lag, 0) : hour_count + min(lag, 0)]
    aligned = reference[max(-lag, 0) : hour_count - max(lag, 0)]
    is_paired = np.isfinite(shifted + aligned)
    return np.array([shifted[is_paired], aligned[is_paired]])


def _correlate_pairs(pairs: np.ndarray) -> float:
    """Return the uncentered correlation x.y / (|x| |y|) of the two rows of `pairs`."""
    x, y = pairs
    return x @ y / max(np.sqrt((x @ x) * (y @ y)), 1e-12)
