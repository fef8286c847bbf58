"""The inputs of the post-processor, for one component of the model at some locations and one issue time.

`MonitorFeatures` summarizes the last week of readings at each monitor, and interpolates that to other locations.
`build_features` adds the component's prediction and its forecast model's signals.

Values are on the log scale. Features whose names start with `level` are concentrations, relative to the model's present
estimate at the monitor. A location therefore inherits the recent history of nearby monitors, and keeps the differences
that a forecast or sensors imply. The time scales and radii form geometric series, among which training chooses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.quantile_function import compute_hat_weights
from smokecal.calibrate.spatial.operational.analysis import ComponentPrediction
from smokecal.calibrate.spatial.operational.forecast_effect import RAW_SIGNALS
from smokecal.calibrate.spatial.operational.model_weights import (
    EFFECT_NODES,
    SKILL_STATISTICS,
    TYPICAL_AGE_HOURS,
    compute_node_weights,
)
from smokecal.configs.feeds import ForecastKind
from smokecal.ingest.common.geodesy import EARTH_RADIUS_KM

FEATURE_WINDOW = timedelta(days=7)
HORIZON_HOURS = 48  # the location features summarize the prediction up to this lead
SUMMARY_LEADS = (1, 6, 12, 24, 48)
REGION_RADII_KM = (25, 80, 250)
PROFILE_DAYS = (1, 3, 6)
NEIGHBOR_COUNT = 8  # with inverse-cube weights, further monitors are negligible
KM_PER_HOUR_OF_AGE = 8.0  # an old reading is weighted like a distant one, at a typical transport speed
MIN_DISTANCE_KM = 0.3  # monitors closer than this are collocated, and have equal weights
MONITOR_CELL_KM = 5.0  # about the diagonal of a forecast model's cell
ROUGHNESS_FLOOR = 0.03  # the resolution of a reading on the log scale
MAX_BASE_SD = 1.5  # the model's variance overshoots at an onset after a clean window, so the network starts below this
# The median is at most 1.5 times the highest of the model's mean, the raw forecast and the recent readings. Otherwise a
# plume that has just arrived is counted twice: once as a reading, and once as a forecast rise.
CEILING_MARGIN = 0.4
FIREWORKS_BBOX = (-161, 18, -66, 49)  # west, south, east, north: where July 4 is a holiday
FIREWORKS_SOLAR_HOURS = (19, 27)  # from the start of July 4 or December 31, in mean solar time
# The lengths of the arrays in `LeadArrays`.
LEAD_FEATURE_COUNT = 25
MEDIAN_TERM_COUNT = 23
SPREAD_TERM_COUNT = 6
RAW_FORECAST_TERM = 17  # the index of the median term from the component's mean to the raw forecast
# These features grow with the number of monitors, which is far larger in service than in a training window. They are
# not trained on, and are computed for the weights files that name them.
NETWORK_SIZE_PREFIX = "count_within_"

# (hourly readings without gaps, sites, hours since each site's last reading) -> features by name, each (site,)
type FeatureFunction = Callable[[np.ndarray, Places, np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class NeighborFeatures:
    """The features of the monitors, interpolated to some locations."""

    features: dict[str, np.ndarray]  # each (location,)
    profiles: np.ndarray  # (profile, lead modulo 24, location): see `compute_diurnal_profiles`


@dataclass(frozen=True)
class MonitorFeatures:
    """The features of each monitor that has reported within `FEATURE_WINDOW`."""

    tree: KDTree
    age_hours: np.ndarray  # (site,) time since the last reading
    features: dict[str, np.ndarray]  # each (site,)
    profiles: np.ndarray  # (site, profile * 24)

    @classmethod
    def from_history(
        cls, history: History, log_mean: np.ndarray, effect: np.ndarray, compute_features: FeatureFunction
    ) -> Self:
        """Build from an hourly `history`, and the model's (site,) mean and forecast effect at its issue time."""
        hour_count = FEATURE_WINDOW // history.step
        readings = history.observed[-hour_count:]
        indices = np.flatnonzero(np.isfinite(readings).any(axis=0))
        readings = np.pad(readings[:, indices], ((hour_count - len(readings), 0), (0, 0)), constant_values=np.nan)
        sites = history.sites.positions.select(indices)
        age_hours = np.isfinite(readings)[::-1].argmax(axis=0)
        filled = pd.DataFrame(readings).ffill().bfill().to_numpy(np.float32)
        profiles, profile_features = compute_diurnal_profiles(filled)
        features = compute_features(filled, sites, age_hours) | profile_features
        features = {
            name: values - log_mean[indices] if name.startswith("level") else values
            for name, values in features.items()
        }
        features["completeness"] = np.isfinite(readings[-48:]).mean(axis=0)
        features["log_age"] = np.log1p(age_hours)
        features["unforecast"] = (log_mean - effect)[indices]
        tree = KDTree(EARTH_RADIUS_KM * sites.unit_vectors)
        return cls(tree, age_hours, features, profiles.reshape(-1, len(indices)).T)

    def interpolate(self, locations: Places) -> NeighborFeatures:
        """Return inverse-distance-weighted features at `locations`, with features of the network's geometry."""
        distance_km, neighbors = self.tree.query(
            EARTH_RADIUS_KM * locations.unit_vectors, np.arange(1, NEIGHBOR_COUNT + 2)
        )
        # Weights taper to zero at the first monitor that is left out, so that maps are continuous.
        cutoff_km = np.clip(distance_km[:, -1:], MIN_DISTANCE_KM, 1e9)
        taper = np.nan_to_num(1 - (distance_km[:, :-1] / cutoff_km) ** 2, neginf=0) + 1e-6
        distance_km = np.minimum(distance_km[:, :-1], 1e9)
        neighbors = np.minimum(neighbors[:, :-1], len(self.age_hours) - 1)
        effective_km = np.hypot(np.hypot(distance_km, KM_PER_HOUR_OF_AGE * self.age_hours[neighbors]), MIN_DISTANCE_KM)
        sharp_weights = self._build_weights(taper * effective_km**-3, neighbors)
        broad_weights = self._build_weights(taper * (effective_km + 30) ** -2, neighbors)
        table = np.column_stack([*self.features.values(), self.profiles]).astype(np.float32)
        values = np.ascontiguousarray((sharp_weights @ table).T)
        features = dict(zip(self.features, values, strict=False))
        unforecast = self.features["unforecast"]
        features["contrast"] = np.sqrt(np.maximum(broad_weights @ unforecast**2 - (broad_weights @ unforecast) ** 2, 0))
        features["log_km"] = np.log1p(distance_km[:, 0])
        features["log_distance"] = np.log(effective_km.min(axis=1))
        features["log_density"] = np.log(0.02 + (taper * np.exp(-effective_km / 40)).sum(axis=1))
        return NeighborFeatures(features, values[len(self.features) :].reshape(len(PROFILE_DAYS) + 1, 24, -1))

    def _build_weights(self, kernel: np.ndarray, neighbors: np.ndarray) -> csr_array:
        weights = (kernel / kernel.sum(axis=1, keepdims=True)).astype(np.float32)
        row_starts = np.arange(len(neighbors) + 1) * NEIGHBOR_COUNT
        return csr_array((weights.ravel(), neighbors.ravel(), row_starts), (len(neighbors), len(self.age_hours)))


def has_recent_readings(history: History) -> bool:
    """Return whether any monitor has reported within `FEATURE_WINDOW`."""
    return bool(np.isfinite(history.observed[-(FEATURE_WINDOW // history.step) :]).any())


def compute_site_features(readings: np.ndarray, sites: Places, age_hours: np.ndarray) -> dict[str, np.ndarray]:
    """Return levels, roughness and regional means from (hour, site) `readings`.

    Extremes and roughness are exponentially weighted, so no feature jumps when an event leaves a fixed window.
    """
    features = compute_mean_levels(readings)
    for hours in (2, 6, 24, 96):
        features[f"level_decayed_{hours}h"] = _average_exponentially(readings, hours)
        features[f"level_soft_max_{hours}h"] = np.log(_average_exponentially(np.exp(readings), hours))
        features[f"level_soft_min_{hours}h"] = -np.log(_average_exponentially(np.exp(-readings), hours))
    for lag, hours in ((1, 4), (1, 12), (1, 72), (4, 24), (12, 48), (24, 48)):
        mean_change = _average_exponentially(np.abs(readings[lag:] - readings[:-lag]), hours)
        features[f"roughness_lag_{lag}_decayed_{hours}h"] = np.log(mean_change + ROUGHNESS_FLOOR)
    # Readings that are running means, such as NowCasts, lag the air: their changes are positively autocorrelated.
    changes = np.diff(readings, axis=0)
    products = np.array([changes[1:] * changes[:-1], np.square(changes[1:])]).sum(axis=1)
    pooling_weights = np.exp(-sites.approximate_distances(sites) / REGION_RADII_KM[-1])
    for name, (covariance, variance) in {"site": products, "network": products @ pooling_weights}.items():
        features[f"smoothness_{name}"] = covariance / (variance + ROUGHNESS_FLOOR)
    regional = {
        "level_now": features["level_now"],
        "level_24h": features["level_24h"],
        "trend_2h": features["level_now"] - features["level_decayed_2h"],
        "trend_6h": features["level_now"] - features["level_decayed_6h"],
        "trend_day": features["level_decayed_24h"] - features["level_decayed_96h"],
        "variability": features["roughness_lag_12_decayed_48h"],
    }
    return features | compute_regional_features(regional, readings, sites, age_hours)


def compute_mean_levels(readings: np.ndarray) -> dict[str, np.ndarray]:
    """Return the last two readings, means over recent periods, and the autocorrelation of hourly changes."""
    features = {
        "level_now": readings[-1],
        "level_lag_1": readings[-2],
        "level_yesterday": readings[-48:-24].mean(axis=0),
    }
    features |= {f"level_{hours}h": readings[-hours:].mean(axis=0) for hours in (24, 72, 168)}
    changes = np.diff(readings[-49:], axis=0)
    features["momentum"] = (changes[1:] * changes[:-1]).sum(axis=0) / (np.square(changes).sum(axis=0) + 0.05)
    return features


def compute_regional_features(
    site_features: dict[str, np.ndarray], readings: np.ndarray, sites: Places, age_hours: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the means of `site_features` over the other monitors in each radius, and the excess at upwind monitors."""
    distance_km = sites.compute_distances(sites) + np.diag(np.full(len(sites), np.inf))
    table = np.column_stack([*site_features.values(), np.exp(readings[-6:].mean(axis=0))])
    features: dict[str, np.ndarray] = {}
    for radius_km in REGION_RADII_KM:
        # The small weight on the diagonal makes an isolated monitor use its values alone.
        weights = np.exp(-distance_km / radius_km - age_hours / 3) + 0.02 * np.eye(len(sites))
        total_weight = weights.sum(axis=1)
        *means, concentration = (weights @ table).T / total_weight
        features |= {f"{name}_within_{radius_km}": mean for name, mean in zip(site_features, means, strict=True)}
        features[f"level_smoke_within_{radius_km}"] = np.log(concentration)
        features[f"{NETWORK_SIZE_PREFIX}{radius_km}"] = np.log(total_weight)
    # A monitor is upwind if its excess over this one has recently been followed by a rise here.
    for lag in (3, 12):
        rise = (readings[lag:] - readings[:-lag])[-120:]
        earlier = readings[:-lag][-120:]
        cross = rise.T @ earlier
        gram = earlier.T @ earlier
        slopes = (cross - np.diag(cross)[:, None]) / (np.diag(gram) + np.diag(gram)[:, None] - 2 * gram + 10)
        weights = np.maximum(slopes, 0) ** 2 * np.exp(-distance_km / 150 - age_hours / 3)
        excess = readings[-1] - readings[-1][:, None]
        features[f"upwind_{lag}"] = (weights * slopes * excess).sum(axis=1) / (weights.sum(axis=1) + 1e-3)
    return features


def compute_diurnal_profiles(readings: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return (profile, lead modulo 24, site) deviations from the running daily mean, and features of their regularity.

    There is one profile for each of `PROFILE_DAYS`, and a last one that is shrunk by its recent predictive skill.
    """
    cumulative = np.cumsum(np.pad(readings, ((1, 0), (0, 0))), axis=0)
    starts = np.clip(np.arange(len(readings)) - 12, 0, len(readings) - 24)
    days = (readings - (cumulative[starts + 24] - cumulative[starts]) / 24).reshape(-1, 24, readings.shape[1])
    smoothed = 0.6 * days + 0.2 * (np.roll(days, 1, axis=1) + np.roll(days, -1, axis=1))
    day_weights = np.tril(0.7 ** np.subtract.outer(np.arange(len(days)), np.arange(len(days))))
    running = np.tensordot(day_weights / day_weights.sum(axis=1, keepdims=True), smoothed, 1)
    features = {}
    for name, lag in (("level", 0), ("change", 3)):
        observed, predicted = (part - (lag > 0) * np.roll(part, lag, axis=1) for part in (days[1:], running[:-1]))
        products = np.array([observed * predicted, predicted**2, observed**2]).sum(axis=2)
        for period, weights in (("day", np.eye(len(observed))[-1]), ("week", day_weights[-1, 1:])):
            cross, predicted_power, observed_power = weights @ products
            features[f"regularity_{name}_{period}"] = cross / np.sqrt(predicted_power * observed_power + 0.05)
    shrunk = running[-1] * np.maximum(features["regularity_change_week"], 0)
    means = [smoothed[-day_count:].mean(axis=0) for day_count in PROFILE_DAYS]
    profiles = np.roll(np.stack([*means, shrunk], dtype=np.float32), 1, axis=1)
    features["roughness_profile"] = np.log(np.abs(profiles[2]).mean(axis=0) + ROUGHNESS_FLOOR)
    features["roughness_profile_change"] = np.log(np.abs(profiles[0] - profiles[1]).mean(axis=0) + ROUGHNESS_FLOOR)
    features["profile_now"] = profiles[1, 0]
    features["profile_ahead"] = profiles[1, 3] - profiles[1, 0]
    return profiles, features


def _average_exponentially(values: np.ndarray, hours: float) -> np.ndarray:
    """Return the mean over the first axis, with weights that decay into the past with the time scale `hours`."""
    weights = np.exp(-np.arange(len(values))[::-1] / hours)
    return weights @ values / weights.sum()


class LeadArrays(NamedTuple):
    """Arrays that end in (lead, location). They are NumPy arrays in prediction, and JAX arrays in training."""

    mean: Any  # of the component, on the log scale
    sd: Any  # of a reading, saturating at MAX_BASE_SD
    ceiling: Any  # the upper limit of the median
    features: Any  # (LEAD_FEATURE_COUNT, lead, location), each of order 1
    median_terms: Any  # (MEDIAN_TERM_COUNT, lead, location): the median moves by a learned multiple of each
    spread_terms: Any  # (SPREAD_TERM_COUNT, lead, location): likewise for the log of the spread


class FeatureSet(NamedTuple):
    """Everything that the network receives."""

    location_features: dict[str, np.ndarray]  # each (location,)
    by_lead: LeadArrays


def select_leads(last_lead: int) -> np.ndarray:
    """Return the leads in hours at which the network is evaluated, up to at least `last_lead` and `HORIZON_HOURS`.

    They are every hour to 6, every second to 24, and every third from then on, as smoke gets harder to time.
    """
    return np.r_[0:6, 6:24:2, 24 : max(last_lead, HORIZON_HOURS) + 3 : 3]


class _Component(NamedTuple):
    """One component of the model, as arrays that end in (lead, location) unless stated otherwise."""

    background: np.ndarray
    effect: np.ndarray
    mean: np.ndarray
    sd: np.ndarray  # of a reading
    kind: ForecastKind | None  # None for the component with no forecast, whose following arrays are zero
    coverage: np.ndarray
    signals: dict[str, np.ndarray]  # `RAW_SIGNALS`
    presence: np.ndarray  # (location,): 1 unless runs cover less than a tenth of the next two days
    skill: np.ndarray  # (statistic, location), times `presence`

    @classmethod
    def from_prediction(
        cls, prediction: ComponentPrediction, index: int, kinds: list[ForecastKind], chunk: slice
    ) -> Self:
        mean = prediction.mean[index, :, chunk]
        sd = np.sqrt(prediction.variance[index, :, chunk] + prediction.noise_variance[index, :, chunk])
        if index < len(kinds):
            kind = kinds[index]
            coverage = prediction.forecasts.coverage[index, :, chunk]
            signals = prediction.forecasts.raw_signals[index, :, :, chunk]
            skill = prediction.site_parameters.skill[index, :, chunk]
        else:
            kind = None
            coverage = np.zeros_like(mean)
            signals = np.zeros((len(RAW_SIGNALS), *mean.shape), np.float32)
            skill = np.zeros((prediction.site_parameters.skill.shape[1], mean.shape[1]), np.float32)
        presence = np.minimum(10 * _average_leads(coverage, 0, HORIZON_HOURS), 1)
        return cls(
            background=prediction.background[:, chunk],
            effect=prediction.effect[index, :, chunk],
            mean=mean,
            sd=sd,
            kind=kind,
            coverage=coverage,
            signals=dict(zip(RAW_SIGNALS, signals, strict=True)),
            presence=presence,
            skill=presence * skill,
        )

    @property
    def cycle(self) -> np.ndarray:
        """The background minus its daily mean."""
        return self.background - _average_leads(self.background, 0, 23)

    @property
    def effect_change(self) -> np.ndarray:
        """The effect minus its value at lead 0."""
        return self.effect - self.effect[0]


class _Calendar(NamedTuple):
    """The inputs that depend only on the valid times and the positions."""

    leads: np.ndarray  # (lead,) hours
    solar_waves: list[np.ndarray]  # each (lead, location)
    fireworks: np.ndarray  # (lead, location)


def build_features(
    prediction: ComponentPrediction,
    component_index: int,
    kinds: list[ForecastKind],
    neighbors: NeighborFeatures,
    locations: Places,
    times: np.ndarray,
    chunk: slice = slice(None),
) -> FeatureSet:
    """Return the features of one component of `prediction` at `locations[chunk]`.

    `kinds` are those of the forecast models. `prediction` must hold raw signals at the datetime64 `times`, which are
    those of `select_leads`.
    """
    component = _Component.from_prediction(prediction, component_index, kinds, chunk)
    longitude = locations.longitude[chunk]
    calendar = _Calendar(
        leads=(times - times[0]) // np.timedelta64(1, "h"),
        solar_waves=_compute_solar_waves(times, longitude),
        fireworks=compute_fireworks_hours(times, locations.latitude[chunk], longitude),
    )
    features = {name: values[chunk] for name, values in neighbors.features.items()}
    # The model lets a single monitor's smoke decay within 2 km, but real pairs of monitors are more alike than that.
    in_monitor_cell = 1 / (1 + (np.expm1(features["log_km"]) / MONITOR_CELL_KM) ** 4)
    unforecast = prediction.mean[:, 0, chunk] - prediction.effect[:, 0, chunk]
    mixture_unforecast = (prediction.weight[:, 0, chunk] * unforecast).sum(axis=0)
    features["unforecast"] = in_monitor_cell * (features["unforecast"] - mixture_unforecast)
    features |= _summarize_component(component, calendar)
    profiles = neighbors.profiles[..., chunk][:, calendar.leads % 24]
    return FeatureSet(features, _build_lead_arrays(component, calendar, features, profiles))


def _summarize_component(component: _Component, calendar: _Calendar) -> dict[str, np.ndarray]:
    """Return the (location,) features of the component's prediction and of its forecast model."""
    background, effect, mean, sd = component[:4]
    cycle = component.cycle
    change = component.effect_change
    features = {"now": mean[0], "smoke": mean[0] - background[0] + cycle[0], "effect": effect[0], "sd": np.log(sd[0])}
    features |= {"cycle": cycle[0], "cycle_size": np.sqrt(_average_leads(np.square(cycle), 0, 23))}
    features |= {f"solar_{index}": wave[0] for index, wave in enumerate(calendar.solar_waves)}
    for lead, row in zip(SUMMARY_LEADS, calendar.leads.searchsorted(SUMMARY_LEADS), strict=True):
        features[f"sd_{lead}"] = np.log(sd[row])
        features[f"effect_{lead}"] = _average_leads(change, lead // 2 + 1, lead)
        features[f"residual_{lead}"] = mean[row] - background[row] - effect[row]
    features["effect_range"] = np.ptp(effect[calendar.leads <= HORIZON_HOURS], axis=0)
    features |= dict(list(zip(SKILL_STATISTICS, component.skill, strict=False))[len(TYPICAL_AGE_HOURS) :])
    features |= {f"{name}_now": values[0] for name, values in component.signals.items()}
    for name in ("local_short", "regional_short"):
        features[f"{name}_next_day"] = _average_leads(component.signals[name], 1, 24)
    features |= {f"is_{kind}_model": component.presence * (component.kind == kind) for kind in ("smoke", "total")}
    features["fireworks"] = calendar.fireworks[0]
    return features


def _build_lead_arrays(
    component: _Component, calendar: _Calendar, features: dict[str, np.ndarray], profiles: np.ndarray
) -> LeadArrays:
    """Return the inputs that vary with the lead, given the location `features` and the diurnal `profiles` by lead."""
    background, effect, mean, sd = component[:4]
    signals = component.signals
    raw = signals["local_short"]
    change = component.effect_change
    solar_waves = calendar.solar_waves
    profile_changes = profiles[[1, 3]] - profiles[[1, 3], :1]
    persistence = [features[name] + mean[0] + change - mean for name in ("level_now", "level_24h", "level_72h")]
    # The recent errors and their evidence, where the model forecast as much smoke as it does at each lead.
    node_values = component.skill[len(SKILL_STATISTICS) :].reshape(-1, len(EFFECT_NODES), mean.shape[1])
    conditional_errors = np.einsum("skp,klp->slp", node_values, compute_node_weights(raw))
    corrected = raw + conditional_errors[::2]

    # New terms and features are appended, so that the weights of an earlier version can be padded with zeros.
    median_terms = [
        *persistence,
        *profiles,
        *profile_changes,
        features["level_now"] - features["level_lag_1"],
        features["unforecast"],
        component.cycle,
        change,
        *solar_waves,
        background + raw - mean,
        background + signals["regional_day"] - mean,
        raw - signals["local_hourly"][0],
        *(component.presence * (background + corrected - mean)),
        corrected[-1] - corrected[-1, 0],
    ]
    spread_terms = [profiles[1], np.abs(profile_changes[0]), change, np.abs(change), *solar_waves[:2]]
    lead_features = [
        *(np.exp(-calendar.leads[:, None] / hours) for hours in (3, 12, 36)),
        *signals.values(),
        component.coverage,
        effect,
        change,
        mean - background,
        np.log(sd),
        *solar_waves[:2],
        calendar.fireworks,
        *persistence[:2],
        *conditional_errors,
        *profile_changes,
    ]
    observed_level = np.maximum(features["level_now"], features["level_smoke_within_80"])
    observed_level = np.maximum(observed_level, features["level_24h"] + np.maximum(profiles[0], 0))
    observed_level += mean[0] + np.maximum(features["unforecast"], 0)
    return LeadArrays(
        mean=mean,
        sd=sd / np.sqrt(1 + np.square(sd / MAX_BASE_SD)),
        ceiling=np.maximum(np.maximum(mean, background + raw), observed_level) + CEILING_MARGIN,
        features=_stack_broadcast(lead_features, mean.shape),
        median_terms=_stack_broadcast(median_terms, mean.shape),
        spread_terms=_stack_broadcast(spread_terms, mean.shape),
    )


def compute_fireworks_hours(times: np.ndarray, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return a (time, location) weight that is 1 in the nights of New Year's Eve and, in the United States, July 4.

    It decays to 0 over the following morning, as the smoke of fireworks does. `times` are increasing datetime64 values.
    """
    west, south, east, north = FIREWORKS_BBOX
    is_united_states = (longitude > west) & (longitude < east) & (latitude > south) & (latitude < north)
    weight = np.zeros((len(times), len(longitude)), np.float32)
    start, end = FIREWORKS_SOLAR_HOURS
    first_year, last_year = (time.astype("datetime64[D]").item().year for time in times[[0, -1]])
    for year in range(first_year - 1, last_year + 1):
        for date, is_celebrated in ((f"{year}-07-04", is_united_states), (f"{year}-12-31", True)):
            utc_hours = (times - np.datetime64(date)) / np.timedelta64(1, "h")
            if (rows := (utc_hours > 0) & (utc_hours < 48)).any():
                solar_hours = utc_hours[rows, None] + longitude / 15
                weight[rows] = is_celebrated * np.interp(
                    solar_hours, [start - 1, start + 1, end, end + 8], [0, 1, 1, 0]
                )
    return weight


def _compute_solar_waves(times: np.ndarray, longitude: np.ndarray) -> list[np.ndarray]:
    """Return the cosine and sine of the first two harmonics of mean solar time, each (time, location)."""
    utc_hours = times.astype("datetime64[h]").astype(np.int64) % 24
    angle = np.radians(15 * utc_hours[:, None].astype(np.float32) + longitude.astype(np.float32))
    cosine = np.cos(angle)
    sine = np.sin(angle)
    return [cosine, sine, cosine**2 - sine**2, 2 * sine * cosine]


def _average_leads(values: np.ndarray, first_lead: int, last_lead: int) -> np.ndarray:
    """Return the hourly mean from `first_lead` to `last_lead` of (lead, location) `values` at `select_leads`."""
    weights = _compute_mean_weights(first_lead, last_lead)
    return weights @ values[: len(weights)]


@cache
def _compute_mean_weights(first_lead: int, last_lead: int) -> np.ndarray:
    hours = np.arange(first_lead, last_lead + 1, dtype=np.float32)
    return compute_hat_weights(select_leads(HORIZON_HOURS), hours).mean(axis=0)


def _stack_broadcast(arrays: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    stacked = np.empty((len(arrays), *shape), np.float32)
    for index, array in enumerate(arrays):
        stacked[index] = array
    return stacked
