"""Checks that withhold the faults of an instrument and keep real smoke.

Each `detect_*` function takes (time, instrument) hourly values in ug/m3 with NaN gaps, and returns a mask of that
shape. No check caps a value, and each accepts one that independent evidence confirms.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.ingest.common.geodesy import find_nearest_neighbors

LOOKBACK_HOURS = 48  # the history that the checks need, except for runs at full scale
MIN_VALID_VALUE = -20  # many instruments read slightly negative in clean air
MAX_VALID_VALUE = 10_000
HEAVY_SMOKE_THRESHOLD = 55.5
MIN_EXTREME_VALUE = 500
MAX_GAP_HOURS = 3  # between two readings that count as consecutive

# The checks use the NEIGHBOR_COUNT nearest sites that report, out of this many nearest candidates.
NEIGHBOR_COUNT = 8
MONITOR_CANDIDATE_COUNT = 32
SENSOR_CANDIDATE_COUNT = 12
MIN_NEIGHBOR_COUNT = 3  # for a neighborhood's quantile to be used
REGIONAL_RADIUS_KM = 300
# A value is confirmed if a site within CONFIRMATION_RADIUS_KM reports at least value / CONFIRMATION_RATIO.
CONFIRMATION_RADIUS_KM = 50
CONFIRMATION_RATIO = 5

NEGATIVE_CODES = (-9.9, -9.99)  # other loggers' negative codes are below MIN_VALID_VALUE
MISSING_CODES = (999, 999.9, 9999)  # these mean "no reading" more often than full scale
CEILING_CODES = (985, 995, *MISSING_CODES, *range(1000, 10_001, 1000))  # sent both at full scale and after a fault
MIN_PLATEAU_HOURS = 3  # for any other extreme value to count as a ceiling
MAX_FULL_SCALE_HOURS = 7 * 24  # without confirmation: an instrument may fail in the smoke that saturated it
MIN_FULL_SCALE_HOURS = 12  # the longest real run above 900 ug/m3 in four networks lasted 10 hours
FULL_SUPPORT_FRACTION = 0.3  # of the ceiling: smoke at this level supports a run of MAX_FULL_SCALE_HOURS
MAX_FRACTIONAL_CEILING_HOURS = 24  # a ceiling that is not a whole number may be a frozen logger
MAX_SUSTAINED_RISE = 20  # ratio of a ceiling that lasts several hours to the readings before it

SPIKE_RATIO = 15
MAX_FAULT_PROBABILITY = 0.4  # that an error code or a stuck value is correct, if smoke preceded it
CLEAN_AIR_LEVEL = 5  # assumed before a fault if no higher reading is known

STUCK_HOURS = 6
STUCK_INTEGER_HOURS = 12  # an instrument that reports whole numbers repeats itself in haze
STUCK_INTEGER_LIMIT = 100
STUCK_CLEAN_HOURS = 48
HAZE_THRESHOLD = 20

# A value is flat if it repeats for FLAT_HOURS while the neighbors' lower quartile is FLAT_RATIO times as high, or for
# LONG_FLAT_HOURS while their median is LONG_FLAT_RATIO times as high.
FLAT_HOURS = 4
FLAT_RATIO = 10
LONG_FLAT_HOURS = 12
LONG_FLAT_RATIO = 3
NO_SIGNAL_LIMIT = 1  # a stopped pump reads noise around zero
NO_SIGNAL_HOURS = 6
CLEARING_RATIO = 2  # a neighbor that clears from level / CLEARING_RATIO confirms a fall from `level` to zero

SENSOR_RADIUS_KM = 150
MIN_SENSOR_RADIUS_KM = 5
SENSOR_RADIUS_FACTOR = 3  # times the distance to the third-nearest site
OUTLIER_RATIO = 4
OUTLIER_OFFSET = 5  # ug/m3 added before taking the ratio, which would be unstable in clean air
MAX_OUTLIER_HOURS = 6  # within LOOKBACK_HOURS
INDOOR_RATIO = 2.5
MIN_INDOOR_HOURS = 3
MIN_INDOOR_FRACTION = 0.6

_GATHER_CHUNK_SIZE = 2**22  # values


class Neighbors:
    """The nearest instruments at other sites. A second series at the same site may be the same instrument."""

    def __init__(self, latitude: np.ndarray, longitude: np.ndarray, site_indices: np.ndarray, count: int) -> None:
        """The arrays have one entry for each instrument. `count` is the number of candidates for each."""
        self._latitude = latitude
        self._longitude = longitude
        self._site_indices = site_indices
        self._count = count

    @cached_property
    def _candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """(instrument, candidate) distances in km, infinite for unusable candidates, and instrument indices."""
        has_no_position = np.isnan(self._latitude + self._longitude)
        distance_km, indices = find_nearest_neighbors(
            np.nan_to_num(self._latitude), np.nan_to_num(self._longitude), self._count + 1
        )
        is_same_site = self._site_indices[indices] == self._site_indices[:, None]
        distance_km[is_same_site | has_no_position[indices] | has_no_position[:, None]] = np.inf
        return distance_km, indices

    def get_distance_km(self, rank: int) -> np.ndarray:
        """Return (instrument, 1) distances to the neighbor of `rank`, counted from 0. Infinite if there is none."""
        distance_km = np.sort(self._candidates[0], axis=1)
        return distance_km[:, min(rank, distance_km.shape[1] - 1), None]

    def compute_quantile(
        self, values: np.ndarray, mask: np.ndarray, level: float, radius_km: np.ndarray | float, min_count: int = 1
    ) -> np.ndarray:
        """Return the `level` quantile of the same hour's NEIGHBOR_COUNT nearest values within `radius_km`.

        The result is (time, instrument). It is NaN outside `mask`, and where there are fewer than `min_count` values.
        """
        quantiles = np.full(values.shape, np.nan, values.dtype)
        if not mask.any():
            return quantiles
        distance_km, candidates = self._candidates
        cell_times, cell_instruments = np.nonzero(mask)
        chunk_size = _GATHER_CHUNK_SIZE // self._count
        for start in range(0, len(cell_times), chunk_size):
            times = cell_times[start : start + chunk_size]
            instruments = cell_instruments[start : start + chunk_size]
            neighbor_values = values[times[:, None], candidates[instruments]]
            is_used = np.isfinite(neighbor_values) & (distance_km <= radius_km)[instruments]
            is_used &= is_used.cumsum(axis=1, dtype=np.int8) <= NEIGHBOR_COUNT
            neighbor_values[~is_used] = np.inf
            neighbor_values.sort(axis=1)
            counts = is_used.sum(axis=1)
            ranks = (level * (counts - 1)).astype(int)
            selected = neighbor_values[np.arange(len(times)), ranks]
            quantiles[times, instruments] = np.where(counts >= min_count, selected, np.nan)
        return quantiles


class QualityControl:
    """Applies the checks to a set of instruments in place, and records why each value was withheld.

    Attributes
    ----------
    instruments
        A row for each instrument: `feed`, `site` (the feed's id), `site_index`, `latitude`, `longitude`.
    values
        (time, instrument) in ug/m3. A withheld value becomes NaN.
    is_exempt
        A mask of the values that no check may withhold.
    is_lower_bound
        A mask of the values at an instrument's full scale.
    withheld
        Tables of `site_index`, `time_index`, `pm25`, `reason` and `probability` that the value is correct.
    doubtful
        A table of `site_index`, `time_index` and `probability` for jumps that are kept but unconfirmed.
    """

    def __init__(self, instruments: pd.DataFrame, values: np.ndarray) -> None:
        self.instruments = instruments
        self.site_indices = instruments["site_index"].to_numpy(int)
        self.values = values
        self.is_exempt = np.zeros(values.shape, bool)
        self.is_lower_bound = np.zeros(values.shape, bool)
        self.withheld: list[pd.DataFrame] = []
        self.doubtful = self._tabulate_cells(self.is_exempt, 1)

    def withhold(self, mask: np.ndarray, reason: str, probability: np.ndarray | float = 0) -> None:
        """Withhold the values in `mask` that are not exempt, with the `probability` that each is correct."""
        mask = mask & ~self.is_exempt
        if mask.any():
            self.withheld.append(self._tabulate_cells(mask, probability).assign(reason=reason))
            self.values[mask] = np.nan

    def apply_feed_flags(self, flagged: pd.DataFrame) -> None:
        """Record the rows that feeds flag, and withhold the same values where another feed carries them unflagged."""
        self.withheld.append(flagged[["site_index", "time_index", "pm25", "reason"]].assign(probability=0.0))
        if flagged.empty:
            return
        instruments = self.instruments[["site_index", "feed"]].reset_index(names="instrument")
        copies = flagged.merge(instruments, on="site_index", suffixes=("_flagged", ""))
        copies = copies[copies["feed"] != copies["feed_flagged"]]
        cells = (copies["time_index"].to_numpy(int), copies["instrument"].to_numpy(int))
        self.values[cells] = np.where(np.isclose(self.values[cells], copies["pm25"]), np.nan, self.values[cells])

    def check_monitors(self) -> None:
        """Apply the checks for reference monitors. Each check applies to the values that the earlier ones accepted."""
        latitude, longitude = _get_positions(self.instruments)
        neighbors = Neighbors(latitude, longitude, self.site_indices, MONITOR_CANDIDATE_COUNT)
        self.is_lower_bound = detect_full_scale(self.values, neighbors)
        self.is_exempt |= self.is_lower_bound
        is_code = detect_ceiling_codes(self.values) | np.isin(self.values, NEGATIVE_CODES)
        self.withhold(is_code, "error code", estimate_fault_probability(self.values, is_code & ~self.is_exempt))
        self.withhold(detect_flat_in_smoke(self.values, neighbors), "flat while nearby sites read smoke")
        self.withhold(detect_signal_loss(self.values, neighbors), "zero straight after heavy smoke")
        is_stuck = detect_stuck_values(self.values)
        self.withhold(is_stuck, "stuck", estimate_fault_probability(self.values, is_stuck & ~self.is_exempt))
        probability = estimate_jump_probability(self.values, neighbors, self.site_indices)
        self.withhold(probability < 0.5, "unconfirmed spike", probability)
        self.doubtful = self._tabulate_cells((probability >= 0.5) & (probability < 1) & ~self.is_exempt, probability)

    def check_sensors(self, monitors: pd.DataFrame, monitor_values: np.ndarray) -> None:
        """Apply the checks for low-cost sensors, given the monitors' positions and checked (time, monitor) values."""
        self.withhold(detect_stuck_values(self.values), "stuck")
        latitude, longitude = np.hstack([_get_positions(self.instruments), _get_positions(monitors)])
        site_indices = np.concatenate([self.site_indices, -1 - np.arange(len(monitors))])
        neighbors = Neighbors(latitude, longitude, site_indices, SENSOR_CANDIDATE_COUNT)
        values = np.hstack([self.values, monitor_values], dtype=np.float32)
        is_sensor = site_indices >= 0
        sensor_columns = np.s_[:, : len(self.instruments)]

        def withhold_sensors(mask: np.ndarray, reason: str) -> None:
            self.withhold(mask[sensor_columns], reason)
            values[sensor_columns] = self.values

        withhold_sensors(detect_flat_in_smoke(values, neighbors), "flat while nearby sites read smoke")
        withhold_sensors(detect_repeated_outliers(values, neighbors, is_sensor), "often far above nearby sites")
        withhold_sensors(detect_spatial_outliers(values, neighbors, is_sensor), "far above nearby sites")
        withhold_sensors(estimate_jump_probability(values, neighbors, site_indices) < 0.5, "unconfirmed spike")
        withhold_sensors(detect_indoor_sensors(values, neighbors, is_sensor), "far below nearby sites, as if indoors")

    def _tabulate_cells(self, mask: np.ndarray, probability: np.ndarray | float) -> pd.DataFrame:
        times, instruments = np.nonzero(mask)
        return pd.DataFrame(
            {
                "site_index": self.site_indices[instruments],
                "time_index": times,
                "pm25": self.values[times, instruments],
                "probability": np.broadcast_to(probability, mask.shape)[times, instruments].astype(float),
            }
        )


def detect_out_of_range(values: np.ndarray) -> np.ndarray:
    """Detect values that no instrument can measure."""
    return (values < MIN_VALID_VALUE) | (values > MAX_VALID_VALUE)


def detect_ceiling_codes(values: np.ndarray) -> np.ndarray:
    """Detect values in CEILING_CODES, allowing for the rounding error of a unit conversion."""
    is_code = values >= min(CEILING_CODES) - 1
    is_code[is_code] = np.isin(values[is_code].round(3), CEILING_CODES)
    return is_code


def detect_full_scale(values: np.ndarray, neighbors: Neighbors) -> np.ndarray:
    """Detect values at an instrument's ceiling that it reached through smoke. They are lower bounds."""
    is_ceiling = detect_ceiling_codes(values)
    extreme_columns = np.flatnonzero((values >= MIN_EXTREME_VALUE).any(axis=0))
    extreme = values[:, extreme_columns]
    is_plateau = _expand_to_runs(extreme, _count_repeats(extreme) >= MIN_PLATEAU_HOURS)
    is_ceiling[:, extreme_columns] |= (extreme >= MIN_EXTREME_VALUE) & is_plateau
    is_full_scale = np.zeros(values.shape, bool)
    if not is_ceiling.any():
        return is_full_scale

    measured = np.where(is_ceiling, np.nan, values)
    neighbor_max = neighbors.compute_quantile(measured, is_ceiling, 1, CONFIRMATION_RADIUS_KM)
    for column in np.flatnonzero(is_ceiling.any(axis=0)):
        for times in _iter_ceiling_runs(is_ceiling[:, column], values[:, column]):
            is_full_scale[times, column] = _evaluate_ceiling_run(
                times, values[times, column], measured[:, column], neighbor_max[times, column]
            )
    return is_full_scale


def _iter_ceiling_runs(is_ceiling: np.ndarray, values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the time indices of each run at a ceiling. A measured value or a gap of over 24 hours ends a run."""
    times = np.flatnonzero(is_ceiling)
    measured_counts = np.cumsum(np.isfinite(values) & ~is_ceiling)[times]
    yield from np.split(times, 1 + np.flatnonzero((np.diff(measured_counts) > 0) | (np.diff(times) > 24)))


def _evaluate_ceiling_run(
    times: np.ndarray, ceiling: np.ndarray, measured: np.ndarray, neighbor_max: np.ndarray
) -> np.ndarray:
    """Return a mask of the run's `times` that are at full scale. `measured` is the instrument's whole series.

    The run must be approached through smoke or confirmed by a neighbor. After its start, or its last confirmation, it
    is supported for

        MAX_FULL_SCALE_HOURS * min(1, (level / (FULL_SUPPORT_FRACTION * ceiling))^2)

    hours, where `level` is the highest of: the mean of the three readings before it, the readings after it, and the
    neighbors' readings. Hours beyond that are kept only while the run is within MIN_FULL_SCALE_HOURS.
    """
    previous_day = measured[max(times[0] - 24, 0) : times[0]]
    before = previous_day[np.isfinite(previous_day)][-3:]
    after = np.fmax.reduce(measured[times[-1] + 1 : times[-1] + 3], initial=0)
    is_confirmed = neighbor_max * CONFIRMATION_RATIO >= ceiling
    is_sustained = len(times) > 1 and round(ceiling[0], 3) not in MISSING_CODES
    max_rise = MAX_SUSTAINED_RISE if is_sustained else CONFIRMATION_RATIO
    if not is_confirmed.any() and max(before.max(initial=0) * max_rise, after * CONFIRMATION_RATIO) < ceiling[0]:
        return np.zeros(len(times), bool)

    level = np.fmax(neighbor_max, max(before.mean() if len(before) else 0, after))
    support = np.clip(level / (FULL_SUPPORT_FRACTION * ceiling), 0, 1) ** 2
    is_typical = detect_ceiling_codes(ceiling) | (ceiling == ceiling.round())
    supported_hours = support * np.where(is_typical, MAX_FULL_SCALE_HOURS, MAX_FRACTIONAL_CEILING_HOURS)
    last_confirmed = np.maximum.accumulate(np.where(is_confirmed, times, times[0]))
    elapsed_hours = times - last_confirmed + 1
    has_expired = np.isin(last_confirmed, last_confirmed[elapsed_hours > MIN_FULL_SCALE_HOURS])
    return (elapsed_hours <= supported_hours) | ~has_expired


def detect_stuck_values(values: np.ndarray) -> np.ndarray:
    """Detect the repeats of a value that has not changed for too long. The limit is longer in clean air."""
    repeat_counts = _count_repeats(values)
    is_small_integer = (values == np.round(values)) & (values < STUCK_INTEGER_LIMIT)
    limits = np.select(
        [values < HAZE_THRESHOLD, is_small_integer], [STUCK_CLEAN_HOURS, STUCK_INTEGER_HOURS], STUCK_HOURS
    )
    return (repeat_counts > 1) & _expand_to_runs(values, repeat_counts >= limits)


def detect_flat_in_smoke(values: np.ndarray, neighbors: Neighbors) -> np.ndarray:
    """Detect a constant low value, or noise around zero, while the neighbors read smoke. Real clean air varies."""
    has_smoke = (values >= SENSITIVE_GROUPS_THRESHOLD).any(axis=1, keepdims=True)
    if not has_smoke.any():
        return np.zeros(values.shape, bool)
    repeat_counts = _count_repeats(values)
    has_no_signal = values <= NO_SIGNAL_LIMIT
    denoised = np.where(has_no_signal, 0, values)
    follows_heavy_smoke = _get_previous(values, MAX_GAP_HOURS) >= HEAVY_SMOKE_THRESHOLD
    is_dead = has_no_signal & ((_count_repeats(denoised) >= NO_SIGNAL_HOURS) | follows_heavy_smoke)
    is_constant = repeat_counts >= FLAT_HOURS
    lower_quartile = neighbors.compute_quantile(
        values, has_smoke & (is_dead | is_constant), 0.25, REGIONAL_RADIUS_KM, MIN_NEIGHBOR_COUNT
    )
    median = neighbors.compute_quantile(values, has_smoke & (repeat_counts >= LONG_FLAT_HOURS), 0.5, REGIONAL_RADIUS_KM)
    is_flat = is_constant & (lower_quartile >= np.maximum(SENSITIVE_GROUPS_THRESHOLD, FLAT_RATIO * values))
    is_flat |= median >= np.maximum(SENSITIVE_GROUPS_THRESHOLD, LONG_FLAT_RATIO * values)
    is_dead &= lower_quartile >= HEAVY_SMOKE_THRESHOLD
    return _expand_to_runs(values, is_flat) | _expand_to_runs(denoised, is_dead)


def detect_signal_loss(values: np.ndarray, neighbors: Neighbors) -> np.ndarray:
    """Detect values of NO_SIGNAL_LIMIT or less that directly follow smoke: a feed may send 0 for no reading.

    They stay withheld until the instrument reads more, or a nearby site clears from similar smoke. A site that was
    clean all along is no evidence, because it was outside the plume.
    """
    has_no_signal = values <= NO_SIGNAL_LIMIT
    if not (values >= SENSITIVE_GROUPS_THRESHOLD).any():
        return np.zeros(values.shape, bool)
    signal = np.where(has_no_signal, np.nan, values)
    previous = _get_previous(values, 24)
    # The mean of two readings, so that the end of a brief peak is not misclassified as a fault.
    second_previous = _get_previous(np.where(np.isfinite(values), previous, np.nan), 24)
    level = np.where(np.isnan(second_previous), previous, (previous + second_previous) / 2)
    is_drop = has_no_signal & (previous >= HAZE_THRESHOLD) & (level >= SENSITIVE_GROUPS_THRESHOLD)
    if not is_drop.any():
        return is_drop

    last_drop = _find_latest(is_drop)
    is_lost = has_no_signal & (last_drop > _find_latest(np.isfinite(signal)))
    cleared_from = np.where(signal < HAZE_THRESHOLD, np.fmax(previous, second_previous), np.nan)
    neighbor_level = neighbors.compute_quantile(cleared_from, is_lost, 1, CONFIRMATION_RADIUS_KM)
    is_confirmed = neighbor_level * CLEARING_RATIO >= np.take_along_axis(level, last_drop, 0)
    return is_lost & (last_drop > _find_latest(is_confirmed))


def estimate_jump_probability(values: np.ndarray, neighbors: Neighbors, site_indices: np.ndarray) -> np.ndarray:
    """Return the probability that each value is correct, from its ratio to the readings around it.

        excess = value / max(MIN_EXTREME_VALUE, SPIKE_RATIO * adjacent reading, CONFIRMATION_RATIO * nearby maximum)
        probability = 1 / (1 + max(0, log4(2 * excess))^3)

    This is 1 up to an excess of 1/2, and 1/2 at an excess of 2. Once the next reading has arrived, or if a collocated
    instrument contradicts the value, the probability is 0 for an excess above 1. Gaps have a probability of 1.
    """
    probability = np.ones(values.shape, np.float32)
    is_high = values > MIN_EXTREME_VALUE / 2
    neighbor_max = neighbors.compute_quantile(values, is_high, 1, CONFIRMATION_RADIUS_KM)
    for column in np.flatnonzero(is_high.any(axis=0)):
        series = values[:, [column]]
        following = _get_previous(series[::-1], MAX_GAP_HOURS)[::-1]
        adjacent = np.fmax(_get_previous(series, 24), following)
        limit = np.fmax(SPIKE_RATIO * adjacent, CONFIRMATION_RATIO * neighbor_max[:, [column]])
        excess = series / np.fmax(limit, MIN_EXTREME_VALUE)
        collocated = values[:, site_indices == site_indices[column]]
        is_contradicted = (CONFIRMATION_RATIO * collocated < series).any(axis=1, keepdims=True)
        is_refuted = (np.isfinite(following) | is_contradicted) & (excess > 1)
        log_excess = np.log(np.fmax(2 * excess, 1)) / np.log(4)
        probability[:, [column]] = np.where(is_refuted, 0, 1 / (1 + log_excess**3))
    return probability


def estimate_fault_probability(values: np.ndarray, is_fault: np.ndarray) -> np.ndarray:
    """Return the probability that each high value in `is_fault` is correct nonetheless, and 0 elsewhere.

    probability = MAX_FAULT_PROBABILITY * min(1, CONFIRMATION_RATIO * last valid reading / value)
    """
    probability = np.zeros(values.shape, np.float32)
    is_high = is_fault & (values >= HEAVY_SMOKE_THRESHOLD)
    columns = np.flatnonzero(is_high.any(axis=0))
    last_valid = _get_previous(np.where(is_fault[:, columns], np.nan, values[:, columns]), LOOKBACK_HOURS)
    high_values = np.where(is_high[:, columns], values[:, columns], np.inf)
    support = CONFIRMATION_RATIO * np.fmax(last_valid, CLEAN_AIR_LEVEL) / high_values
    probability[:, columns] = MAX_FAULT_PROBABILITY * np.minimum(support, 1)
    return probability


def detect_spatial_outliers(values: np.ndarray, neighbors: Neighbors, is_sensor: np.ndarray) -> np.ndarray:
    """Detect a sensor's smoke that is over OUTLIER_RATIO times the maximum of its neighbors."""
    is_high = is_sensor & (values >= SENSITIVE_GROUPS_THRESHOLD)
    # In a dense network, smoke far beyond the nearest sites confirms nothing.
    local_radius_km = SENSOR_RADIUS_FACTOR * neighbors.get_distance_km(MIN_NEIGHBOR_COUNT - 1)
    local_radius_km = np.clip(local_radius_km, MIN_SENSOR_RADIUS_KM, SENSOR_RADIUS_KM)
    local_max = neighbors.compute_quantile(values, is_high, 1, local_radius_km, MIN_NEIGHBOR_COUNT)
    min_count = MIN_NEIGHBOR_COUNT if is_sensor.all() else 1  # one or two other sensors are insufficient evidence
    regional_max = neighbors.compute_quantile(values, is_high & np.isnan(local_max), 1, SENSOR_RADIUS_KM, min_count)
    return values + OUTLIER_OFFSET > OUTLIER_RATIO * (np.fmax(local_max, regional_max) + OUTLIER_OFFSET)


def detect_repeated_outliers(values: np.ndarray, neighbors: Neighbors, is_sensor: np.ndarray) -> np.ndarray:
    """Detect every value of a sensor that has recently had MAX_OUTLIER_HOURS spatial outliers."""
    outlier_counts = _count_recent_events(detect_spatial_outliers(values, neighbors, is_sensor))
    return np.isfinite(values) & (outlier_counts >= MAX_OUTLIER_HOURS)


def detect_indoor_sensors(values: np.ndarray, neighbors: Neighbors, is_sensor: np.ndarray) -> np.ndarray:
    """Detect every value of a sensor that has recently missed most of the haze that its neighbors measured."""
    is_testable = is_sensor & np.isfinite(values) & (values >= HAZE_THRESHOLD).any(axis=1, keepdims=True)
    lower_quartile = neighbors.compute_quantile(values, is_testable, 0.25, SENSOR_RADIUS_KM, MIN_NEIGHBOR_COUNT)
    is_hazy = lower_quartile >= HAZE_THRESHOLD
    miss_counts = _count_recent_events(is_hazy & (INDOOR_RATIO * values < lower_quartile))
    min_miss_counts = np.maximum(MIN_INDOOR_HOURS, MIN_INDOOR_FRACTION * _count_recent_events(is_hazy))
    return np.isfinite(values) & (miss_counts >= min_miss_counts)


def _get_positions(table: pd.DataFrame) -> np.ndarray:
    return table[["latitude", "longitude"]].to_numpy(float).T


def _find_latest(mask: np.ndarray) -> np.ndarray:
    """Return, for each cell, the time index of the latest true cell of its column so far, or -1."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask), dtype=np.int32)[:, None], -1))


def _get_previous(values: np.ndarray, max_age_hours: int) -> np.ndarray:
    """Return each cell's latest earlier value, or NaN if that is over `max_age_hours` old."""
    times = np.arange(len(values), dtype=np.int32)[:, None]
    latest = np.maximum(_find_latest(np.isfinite(values)), 0)
    previous = np.concatenate([latest[:1], latest[:-1]])
    is_recent = (times > previous) & (times - previous <= max_age_hours)
    return np.where(is_recent, np.take_along_axis(values, previous, 0), np.nan)


def _count_repeats(values: np.ndarray) -> np.ndarray:
    """Return each value's position in its run of consecutive equal values, from 1. Gaps are 0."""
    is_repeat = values == _get_previous(values, MAX_GAP_HOURS)
    total_repeats = np.cumsum(is_repeat, axis=0, dtype=np.int32)
    repeats_before_run = np.maximum.accumulate(np.where(np.isfinite(values) & ~is_repeat, total_repeats, 0))
    return np.where(np.isfinite(values), 1 + total_repeats - repeats_before_run, 0)


def _expand_to_runs(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a mask of the runs of consecutive equal values that contain a cell of `mask`."""
    columns = np.flatnonzero(mask.any(axis=0))
    repeat_counts = _count_repeats(values[:, columns])
    run_ids = np.cumsum(repeat_counts == 1, axis=0) + (len(values) + 1) * np.arange(len(columns))
    expanded = np.zeros(values.shape, bool)
    expanded[:, columns] = (repeat_counts > 0) & np.isin(run_ids, run_ids[mask[:, columns]])
    return expanded


def _count_recent_events(mask: np.ndarray) -> np.ndarray:
    """Return the number of true cells in the LOOKBACK_HOURS up to each time."""
    counts = np.cumsum(mask, axis=0, dtype=np.int32)
    counts[LOOKBACK_HOURS:] -= counts[:-LOOKBACK_HOURS].copy()
    return counts
