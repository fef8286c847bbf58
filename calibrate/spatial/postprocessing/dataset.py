"""Training samples: the operational model is run on past data exactly as in service, and paired with later readings.

The sampling of windows and issue times depends only on the data before them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.spatial.operational.fit import OperationalFit
from smokecal.calibrate.spatial.postprocessing import augmentation
from smokecal.calibrate.spatial.postprocessing.analysis import ReadingScenario
from smokecal.calibrate.spatial.postprocessing.features import (
    FEATURE_WINDOW,
    HORIZON_HOURS,
    LEAD_FEATURE_COUNT,
    MEDIAN_TERM_COUNT,
    NETWORK_SIZE_PREFIX,
    RAW_FORECAST_TERM,
    LeadArrays,
    build_features,
    compute_fireworks_hours,
    has_recent_readings,
    select_leads,
)
from smokecal.configs.model import ModelSettings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.executors import limit_blas_threads
from smokecal.ingest.common.geodesy import KM_PER_DEGREE

TRAINING_LEADS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 14, 18, 22, 27, 33, 39, 45, HORIZON_HOURS])  # among `select_leads`
ISSUE_OFFSETS_HOURS = np.arange(8) * 11  # a step of 11 hours visits every time of day
ONSET_OFFSETS_HOURS = np.array([0, 1, 3, 7, 13, 22, 33, 50])
WINDOW_LENGTH = timedelta(hours=80)
FIT_WINDOW = timedelta(days=30)
SMOKE_LEVEL = np.log1p(20)
WARNING_LEVEL = np.log1p(35.45)
HALF_WEIGHT_WARNING_FRACTION = 0.05  # see `_limit_warning_weight`
MAX_SITE_COUNT = 32
START_STRIDE_HOURS = 5  # between candidate starts of windows
# Fractions of the windows, issues or sites that get each treatment.
UNMODIFIED_FRACTION = 0.35
SHORT_RECORD_FRACTION = 0.1
SIMULATED_FORECAST_FRACTION = 0.3
SCENARIOS = {"new_fires": 0.25, "sudden_plume": 0.45, "valley": 0.15, "scaled": 0.15}  # without a forecast model
SENSOR_FRACTION = 0.1
NOWCAST_FRACTION = 0.25
OUTAGE_FRACTION = 0.06
SITE_RETENTION = {0.0: 0.04, 0.3: 0.24, 1.0: 0.72}  # fraction of a network that is retained: probability
HELD_OUT_FRACTION = 0.2
HELD_OUT_FRACTION_COLLOCATED = 0.7  # only monitors within COLLOCATED_KM of another show how a monitor's cell differs
COLLOCATED_KM = 5.0
CELL_FRACTION = 0.15  # of the monitors that are also predicted from a point up to CELL_OFFSET_KM away
CELL_OFFSET_KM = 3.0
MAX_LEAD_ERROR_SD = 0.9  # on the log scale, at a lead of two days
FIREWORKS_ISSUE_FRACTION = 0.4  # of the hours of a night of fireworks that are further issue times
CELL_LOG_SD = 0.3  # measured between real monitors 1 to 4 km apart, in smoke and in clean air


@dataclass(frozen=True)
class TrainingWindow:
    """A few days at neighboring monitors with at most one forecast model, and the weeks before them."""

    history: History
    start: pd.Timestamp
    source_index: int
    is_unmodified: bool  # it gets no simulated smoke or forecast bias, so it can be used for validation
    seed: int

    @property
    def years(self) -> frozenset[int]:
        """The years of its readings."""
        return frozenset(self.history.times[np.isfinite(self.history.observed).any(axis=1)].year)


class TrainingSamples(NamedTuple):
    """One row for each location and issue time. Arrays by lead hold `TRAINING_LEADS`."""

    feature_names: tuple[str, ...]
    location_features: np.ndarray  # (sample, feature)
    lead_values: np.ndarray  # (sample, channel, lead): the observed value, then the `LeadArrays`
    weight: np.ndarray  # (sample,)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`."""
        return cls(parts[0].feature_names, *(np.concatenate(arrays) for arrays in list(zip(*parts, strict=True))[1:]))

    def get_batch(self, rows: np.ndarray | slice) -> tuple[dict[str, np.ndarray], LeadArrays, np.ndarray]:
        """Return the location features, the arrays by lead, and the (lead, sample) observed values of `rows`."""
        values = self.lead_values[rows].transpose(1, 2, 0).astype(np.float32, order="C")
        by_lead = np.split(values[4:], np.cumsum([LEAD_FEATURE_COUNT, MEDIAN_TERM_COUNT]))
        features = dict(zip(self.feature_names, self.location_features[rows].T, strict=True))
        return features, LeadArrays(*values[1:4], *by_lead), values[0]


def sample_windows(sources: Sequence[History], count: int, rng: np.random.Generator) -> Iterator[TrainingWindow]:
    """Yield `count` windows from hourly `sources`, more often where smoke was observed or forecast at their start."""
    candidates = [
        (index, model, _compute_start_weights(source, model))
        for index, source in enumerate(sources)
        for model in tuple(source.sites.models) or (None,)
    ]
    # A long record repeats itself, so its share grows more slowly than its size.
    shares = np.array([weights.sum() ** 0.25 for _, _, weights in candidates])
    if not shares.any():
        return
    for choice in rng.choice(len(candidates), count, p=shares / shares.sum()):
        index, model, weights = candidates[choice]
        source = sources[index]
        row, site = np.divmod(rng.choice(weights.size, p=weights.ravel() / weights.sum()), weights.shape[1])
        retention = rng.choice(list(SITE_RETENTION), p=list(SITE_RETENTION.values()))
        eligible = np.union1d(np.flatnonzero((rng.random(len(source.sites)) < retention) & (weights[row] > 0)), [site])
        positions = source.sites.positions
        distance_km = positions.select(np.array([site])).compute_distances(positions.select(eligible))[0]
        start = source.times[row * START_STRIDE_HOURS]
        end = start + WINDOW_LENGTH + HORIZON_HOURS * HOUR
        local = _select_sites_and_model(source, eligible[np.argsort(distance_km)[:MAX_SITE_COUNT]], model, start, end)
        yield TrainingWindow(local, start, index, rng.random() < UNMODIFIED_FRACTION, int(rng.integers(2**32)))


@limit_blas_threads()
def generate_samples(window: TrainingWindow, settings: ModelSettings) -> TrainingSamples | None:
    """Forecast through `window` with some monitors held out, and return the samples; None if there are none."""
    rng = np.random.default_rng(window.seed)
    truth, issue_times = _augment_window(window, rng)
    observed = truth.observed.copy()
    held_out = _sample_held_out_sites(truth.sites, rng)
    observed[:, held_out] = np.nan
    if rng.random() < SHORT_RECORD_FRACTION:
        observed[truth.times < window.start - int(rng.integers(12, 240)) * HOUR] = np.nan
    for row in truth.times.get_indexer(issue_times):
        if rng.random() < OUTAGE_FRACTION:
            is_silent = rng.random(observed.shape[1]) < rng.choice([0.3, 1])
            observed[max(row - int(rng.geometric(0.15)), 0) + 1 : row + 1, is_silent] = np.nan
    visible = truth.assign_values(log_pm25=observed)
    if len(held_out) and not window.is_unmodified and rng.random() < SENSOR_FRACTION:
        visible = replace(visible, sensors=augmentation.simulate_sensors(truth.select(held_out), rng))

    fit = OperationalFit.from_history(
        visible.select_window(issue_times[0] - int(rng.integers(24)) * HOUR, FIT_WINDOW), settings
    )
    locations, site_indices, cell_sd = _add_cell_centers(truth.sites, rng)
    kinds = list(truth.sites.models.values())
    leads = select_leads(HORIZON_HOURS)
    training_rows = leads.searchsorted(TRAINING_LEADS)
    parts = []
    warning_fractions = []
    for issue_time in issue_times:
        history = visible.select_window(issue_time, FEATURE_WINDOW)
        if not has_recent_readings(history):
            continue
        scenario = ReadingScenario.from_history(fit.update(history), history)
        times = issue_time.to_datetime64() + leads * np.timedelta64(1, "h")
        components = scenario.analysis.predict_components(locations, pd.DatetimeIndex(times), with_signals=True)
        features, by_lead = build_features(
            components, 0, kinds, scenario.monitors.interpolate(locations), locations, times
        )
        row = truth.times.get_loc(issue_time)
        target = truth.observed[row + leads][:, site_indices] + cell_sd * rng.normal(size=len(locations))
        # A reading at lead 0 is an input, so the target is what a second, collocated instrument would read.
        is_input = np.isfinite(observed[row, site_indices]) & (cell_sd == 0)
        target[0] += is_input * np.sqrt(2 * components.noise_variance[0, 0]) * rng.normal(size=len(locations))
        channels = np.concatenate([[np.maximum(target, 0), *by_lead[:3]], *by_lead[3:]])[:, training_rows]
        has_target = np.isfinite(target[training_rows])
        raw = by_lead.mean + by_lead.median_terms[RAW_FORECAST_TERM]
        is_clean = features["now"] + features["level_now"] < SMOKE_LEVEL
        is_warning = (raw >= WARNING_LEVEL)[training_rows] & is_clean & has_target & (TRAINING_LEADS[:, None] > 0)
        names = tuple(name for name in features if not name.startswith(NETWORK_SIZE_PREFIX))
        table = np.column_stack([features[name] for name in names]).astype(np.float32)
        weight = _compute_rarity(features) / np.sqrt(len(locations))
        is_sample = has_target.any(axis=0)
        arrays = table, channels.transpose(2, 0, 1).astype(np.float16), weight
        parts.append(TrainingSamples(names, *(array[is_sample] for array in arrays)))
        warning_fractions.append(is_warning.mean(axis=0)[is_sample])
    if not parts:
        return None
    samples = TrainingSamples.concatenate(parts)
    return _limit_warning_weight(samples, np.concatenate(warning_fractions)) if window.history.sites.models else samples


def _compute_rarity(features: dict[str, np.ndarray]) -> np.ndarray:
    """Return the weight of each location. It is above 1 for smoke that is new or local, and for cleaner air near smoke.

    It depends only on the inputs, so the weighted loss remains proper.
    """
    local_excess = features["level_now"] - np.minimum(features["level_now_within_80"], features["level_24h"])
    nearby_excess = features["level_smoke_within_250"] - features["level_now"]
    return (1 + 3 * np.maximum(local_excess - 1, 0)) * (1 + 2 * np.clip(nearby_excess - 0.3, 0, 2))


def _limit_warning_weight(samples: TrainingSamples, warning_fractions: np.ndarray) -> TrainingSamples:
    """Return one window's `samples`, with less weight on forecasts of smoke over clean air if it has many of them.

    Those forecasts mostly concern one plume, so they verify or fail together. Otherwise a few wide plumes would set
    the probability for all. `warning_fractions` is the fraction of each sample's leads that has such a forecast.
    """
    window_fraction = warning_fractions @ samples.weight / max(samples.weight.sum(), np.finfo(float).tiny)
    divisor = 1 + (warning_fractions > 0) * window_fraction / HALF_WEIGHT_WARNING_FRACTION
    return samples._replace(weight=samples.weight / divisor)


def _compute_start_weights(source: History, model: str | None) -> np.ndarray:
    """Return (candidate start, site) sampling weights, from the readings and forecasts known at the start."""

    def score_smoke(log_pm25: np.ndarray) -> np.ndarray:
        return np.clip(np.nan_to_num(log_pm25) - SMOKE_LEVEL, 0, 2) ** 2

    readings = pd.DataFrame(source.observed)
    starts = source.times[::START_STRIDE_HOURS]
    recent_smoke = score_smoke(readings.rolling(6, min_periods=1).mean().to_numpy()[::START_STRIDE_HOURS])
    season_smoke = pd.DataFrame(recent_smoke).ewm(halflife=120 / START_STRIDE_HOURS).mean().to_numpy()
    fireworks = compute_fireworks_hours((starts + 30 * HOUR).to_numpy(), source.sites.latitude, source.sites.longitude)
    weights = 0.01 + recent_smoke + 2 * season_smoke + 4 * fireworks
    # A window needs a day of readings before it, and the record must not have ended.
    is_usable = readings.rolling(FEATURE_WINDOW // HOUR, min_periods=1).count().to_numpy()[::START_STRIDE_HOURS] >= 24
    is_usable &= readings.notna().rolling(24, min_periods=1).max().to_numpy(bool)[::START_STRIDE_HOURS]
    if model is not None:
        for row, start in enumerate(starts):
            forecast = source.sites.get_forecast(pd.date_range(start, periods=8, freq="6h"), start, model).to_numpy()
            is_usable[row] &= np.isfinite(forecast).any(axis=0)
            weights[row] += score_smoke(np.nan_to_num(forecast).max(axis=0))
    # Otherwise a dense network would be sampled once for each of its monitors.
    return is_usable * weights / np.maximum(is_usable.sum(axis=1, keepdims=True), 1) ** 0.75


def _select_sites_and_model(
    source: History, indices: np.ndarray, model: str | None, start: pd.Timestamp, end: pd.Timestamp
) -> History:
    """Return the sites `indices` of `source` from `FIT_WINDOW` before `start` to `end`, with the runs of `model`."""
    first = start - FIT_WINDOW
    runs = tuple(
        replace(run, covariates=run.covariates.sel(time=slice(first, end)))
        for run in source.sites.runs
        if run.model == model and run.available <= end and run.times[-1] >= first
    )
    models = {} if model is None else {model: source.sites.models[model]}
    history = replace(source, sites=replace(source.sites, runs=runs, models=models))
    return history.select(indices).select_window(end, end - first)


def _augment_window(window: TrainingWindow, rng: np.random.Generator) -> tuple[History, pd.DatetimeIndex]:
    """Return the readings and forecasts to train on, and the issue times."""
    history = window.history
    offsets = ISSUE_OFFSETS_HOURS
    hours = pd.date_range(window.start, window.start + WINDOW_LENGTH, freq="h")
    fireworks = compute_fireworks_hours(hours.to_numpy(), history.sites.latitude[:1], history.sites.longitude[:1])[:, 0]
    is_modified = not window.is_unmodified and not fireworks.any()  # a simulated plume would outlast the fireworks
    if history.sites.models:
        history = _augment_pairs(history, is_modified, rng)
    elif is_modified:
        scenario = str(rng.choice(list(SCENARIOS), p=list(SCENARIOS.values())))
        history = _simulate_scenario(history, scenario, int(history.times.searchsorted(window.start)), rng)
        if scenario == "sudden_plume":
            offsets = ONSET_OFFSETS_HOURS  # issues before the onset would teach that clean air often ends suddenly
    if is_modified and rng.random() < NOWCAST_FRACTION:
        history = augmentation.smooth_readings(history)
    issue_times = window.start + pd.to_timedelta(offsets, unit="h")
    return history, issue_times.union(hours[rng.random(len(hours)) < FIREWORKS_ISSUE_FRACTION * fireworks])


def _augment_pairs(history: History, is_modified: bool, rng: np.random.Generator) -> History:
    """Return `history` with runs of its one forecast model and, if `is_modified`, another fire size and bias."""
    (kind,) = history.sites.models.values()
    forecast_scale = 1.0
    if is_modified:
        fire_size = augmentation.sample_fire_size(rng) if kind == "smoke" else 1
        forecast_scale = fire_size * augmentation.sample_fire_size(rng)
        history = augmentation.scale_smoke(history, fire_size)
    if all(run.availability_lead is None for run in history.sites.runs):
        return replace(history, sites=augmentation.scale_forecast(history.sites, forecast_scale))
    # A rolling record holds only the newest forecast of each hour, so the errors of longer leads are simulated.
    series = forecast_scale * np.expm1(history.sites.get_forecast(history.times, history.issue_time).to_numpy())
    error_sd = rng.uniform(0, MAX_LEAD_ERROR_SD)
    return replace(history, sites=augmentation.simulate_runs(history, series, kind, error_sd, rng))


def _simulate_scenario(history: History, scenario: str, start_row: int, rng: np.random.Generator) -> History:
    """Return `history`, which has no forecast model, with one of `SCENARIOS` and possibly a simulated forecast."""
    match scenario:
        case "new_fires":
            return augmentation.simulate_new_fires(history, start_row + ISSUE_OFFSETS_HOURS, rng)
        case "sudden_plume":
            history = augmentation.simulate_sudden_plume(history, start_row, rng)
        case "valley":
            factor = augmentation.sample_fire_size(rng) * augmentation.simulate_valley_cycle(history, rng)
            history = augmentation.scale_smoke(history, factor)
        case _:
            history = augmentation.scale_smoke(history, augmentation.sample_fire_size(rng))
    if rng.random() >= SIMULATED_FORECAST_FRACTION:
        return history
    forecast, error_sd = augmentation.simulate_forecast(history, rng)
    return replace(history, sites=augmentation.simulate_runs(history, forecast, "smoke", error_sd, rng))


def _add_cell_centers(sites: Places, rng: np.random.Generator) -> tuple[Places, np.ndarray, np.ndarray]:
    """Return the sites followed by points near some of them, the site of each, and the sd of their difference."""
    duplicated = np.flatnonzero(rng.random(len(sites)) < CELL_FRACTION)
    site_indices = np.r_[np.arange(len(sites)), duplicated]
    offset_km = np.r_[np.zeros(len(sites)), rng.uniform(0, CELL_OFFSET_KM, len(duplicated))]
    locations = sites.select(site_indices)
    locations = replace(locations, latitude=locations.latitude + offset_km / KM_PER_DEGREE, ids=None)
    return locations, site_indices, -CELL_LOG_SD * np.expm1(-offset_km)


def _sample_held_out_sites(sites: Places, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the monitors to hide from the model. At least one monitor remains."""
    distance_km = sites.compute_distances(sites) + np.triu(np.full((len(sites), len(sites)), np.inf))
    probability = np.where(distance_km.min(axis=1) < COLLOCATED_KM, HELD_OUT_FRACTION_COLLOCATED, HELD_OUT_FRACTION)
    return np.flatnonzero(rng.random(len(sites)) < probability)[: len(sites) - 1]
