"""Detection of lasting changes in an hourly forecast: when the air worsens and when it clears."""

from enum import IntEnum
from functools import reduce

import numpy as np

TREND_PERCENTILES = (100 / 3, 50, 200 / 3)  # the lower tercile, the median and the upper tercile
MIN_CHANGE_HOURS = 6  # a shorter change is not reported
MIN_CHANGE_FACTOR = 1.5  # keeps a drift across a nearby breakpoint from being reported


class TrendCode(IntEnum):
    """The type of a trend event. See `detect_trends`."""

    NONE = 0
    WORSENS = 1
    CLEARS = 2
    PERSISTS = 3
    UNCERTAIN = 4
    POSSIBLE = 5


def compute_change_limits(
    level: np.ndarray, breakpoints: tuple[float, ...], smoke_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(clear_limit, worsen_limit)` in ug/m3 for air at the concentration `level`.

    Air at or above `smoke_threshold` clears below it. Other air clears below min(its category's lower breakpoint,
    level / MIN_CHANGE_FACTOR). Air worsens at max(the next breakpoint, level * MIN_CHANGE_FACTOR).
    """
    limits = np.array([-np.inf, *breakpoints, np.inf])
    category = np.searchsorted(breakpoints, level, side="right")
    clear_limit = np.where(
        level >= smoke_threshold, smoke_threshold, np.minimum(limits[category], level / MIN_CHANGE_FACTOR)
    )
    return clear_limit, np.maximum(limits[category + 1], level * MIN_CHANGE_FACTOR)


def compute_change_probabilities(
    paths: np.ndarray, hour_count: int, limits: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractions of paths that clear and that worsen, for MIN_CHANGE_HOURS, within `hour_count` hours.

    `paths` is in ug/m3 on (time, draw, location), and `limits` comes from `compute_change_limits`.
    """
    paths = paths[: hour_count + MIN_CHANGE_HOURS - 1]
    clears, worsens = (
        reduce_windows(np.logical_and, condition).any(axis=0).mean(axis=0)
        for condition in (paths < limits[0], paths >= limits[1])
    )
    return clears, worsens


def detect_trends(
    initial: np.ndarray, percentiles: np.ndarray, breakpoints: tuple[float, ...], smoke_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the trend events of each location, in order of time.

    Starting from the level `initial`, the air WORSENS at the first hour from which the median stays at or above the
    worsen limit for MIN_CHANGE_HOURS, and CLEARS at the first from which the upper tercile stays below the clear
    limit. The level is then reset to the mean median of those hours, and the search continues. Consecutive events
    of one type are reported once.

    If the final level is at least `smoke_threshold`, a last event follows: PERSISTS until the lower tercile falls
    below the threshold, or UNCERTAIN if it does so within MIN_CHANGE_HOURS. Otherwise smoke is POSSIBLE from the
    first hour, if any, at which the upper tercile reaches both the threshold and the worsen limit.

    Parameters
    ----------
    initial
        The current concentration in ug/m3, on (location,).
    percentiles
        The forecast's TREND_PERCENTILES in ug/m3, on (percentile, time, location), from lead 1.
    breakpoints
        The lowest concentration of each category above the first.
    smoke_threshold
        The breakpoint at which air counts as smoky.

    Returns
    -------
    `(codes, hours)`, each on (event, location): a TrendCode, padded with NONE, and hours after the issue time.
    An event in the first forecast hour is timed at the end of that hour.
    """
    lower, median, upper = percentiles
    window_min_median = reduce_windows(np.minimum, median)
    window_max_upper = reduce_windows(np.maximum, upper)
    window_mean_median = reduce_windows(np.add, median) / MIN_CHANGE_HOURS
    level = np.array(initial, float)
    start = np.zeros(len(level), int)  # the hour of the last change
    last_code = np.full(len(level), TrendCode.NONE)
    events = []
    while True:
        clear_limit, worsen_limit = compute_change_limits(level, breakpoints, smoke_threshold)
        search_start = np.where(last_code == TrendCode.NONE, 0, start + MIN_CHANGE_HOURS)
        clear_hour = _find_first(window_max_upper < clear_limit, search_start)
        worsen_hour = _find_first(window_min_median >= worsen_limit, search_start)
        hour = np.minimum(clear_hour, worsen_hour)
        has_change = hour < len(window_min_median)
        if not has_change.any():
            break
        code = np.where(clear_hour < worsen_hour, TrendCode.CLEARS, TrendCode.WORSENS)
        events.append((np.where(has_change & (code != last_code), code, TrendCode.NONE), hour))
        start[has_change] = hour[has_change]
        last_code[has_change] = code[has_change]
        level[has_change] = window_mean_median[hour[has_change], has_change]

    is_smoky = level >= smoke_threshold
    smoke_end = _find_first(lower < smoke_threshold, start)
    smoke_start = _find_first(upper >= np.maximum(worsen_limit, smoke_threshold), start)
    final_code = np.select(
        [is_smoky & (smoke_end - start >= MIN_CHANGE_HOURS), is_smoky, smoke_start < len(upper)],
        [TrendCode.PERSISTS, TrendCode.UNCERTAIN, TrendCode.POSSIBLE],
        TrendCode.NONE,
    )
    events.append((final_code, np.where(is_smoky, smoke_end, smoke_start)))
    codes, hours = np.array(events).transpose(1, 0, 2)
    return codes, np.where(np.isin(codes, (TrendCode.NONE, TrendCode.UNCERTAIN)), 0, np.maximum(hours, 1))


def reduce_windows(operator: np.ufunc, values: np.ndarray, length: int = MIN_CHANGE_HOURS) -> np.ndarray:
    """Return the reduction of each complete window of `length` along the first axis."""
    window_count = max(len(values) - length + 1, 0)
    return reduce(operator, (values[offset : offset + window_count] for offset in range(length)))


def _find_first(condition: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return each column's first row at or after `start` where `condition` holds, or the row count if none does."""
    row_count = len(condition)
    rows = np.arange(row_count, dtype=np.int16)[:, None]
    is_candidate = condition & (rows >= start.astype(np.int16))
    # This maximum is vectorized across columns, which `argmax` is not.
    return row_count - (is_candidate * (row_count - rows)).max(axis=0, initial=0).astype(int)
