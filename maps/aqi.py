"""EPA's Air Quality Index (AQI) for PM2.5: categories, breakpoints, colors and the NowCast."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from smokecal.calibrate.trend import reduce_windows
from smokecal.configs.settings import OutputSettings
from smokecal.maps.localization import ENGLISH

CATEGORIES = ENGLISH.categories
SENSITIVE_CATEGORY = 2  # index of the lowest category that carries a health warning
NO_CATEGORY = -1
# Inclusive AQI range of each category. It is the same in both breakpoint tables.
AQI_RANGES = ((0, 50), (51, 100), (101, 150), (151, 200), (201, 300), (301, 500))
PROBABILITY_COLUMNS = ("p_good", "p_moderate", "p_sensitive", "p_unhealthy", "p_very_unhealthy", "p_hazardous")
PALETTES = {
    "standard": ("#00E400", "#FFFF00", "#FF7E00", "#FF0000", "#8F3F97", "#7E0023"),
    "assist": ("#9EFF91", "#FFC905", "#FF8205", "#F02200", "#890997", "#640015"),
}
LABEL_RED = "#D60000"  # replaces EPA's red behind text, where white needs a contrast ratio of 4.5
NOWCAST_HOURS = 12
NOWCAST_CHUNK_SIZE = 1024  # series, so that their hours fit in the CPU cache
ROUNDING_TOLERANCE = 5e-5  # ug/m3; 35.5 that was stored as 35.499998 stays in its category


@dataclass(frozen=True)
class AqiTable:
    """A breakpoint table.

    Attributes
    ----------
    year
        The year of EPA's rule.
    upper_tenths
        The highest concentration of each row, in units of 0.1 ug/m3.
    upper_aqi
        The highest AQI of each row.
    """

    year: str
    upper_tenths: tuple[int, ...]
    upper_aqi: tuple[int, ...]

    @property
    def label(self) -> str:
        return f"EPA {self.year} AQI breakpoints"

    @property
    def breakpoints(self) -> tuple[float, ...]:
        """The lowest concentration of each category above Good, in ug/m3."""
        return tuple((upper + 1) / 10 for upper in self.upper_tenths[: len(CATEGORIES) - 1])

    def classify(self, pm25: ArrayLike) -> np.ndarray:
        """Return the index into CATEGORIES of each concentration in ug/m3, or NO_CATEGORY where it is NaN."""
        tenths = _to_tenths(pm25)
        category = np.searchsorted(self.upper_tenths[: len(CATEGORIES) - 1], tenths)
        return np.where(np.isnan(tenths), NO_CATEGORY, category)

    def compute_aqi(self, pm25: ArrayLike) -> np.ndarray:
        """Return the AQI of each concentration in ug/m3, or NaN where it is NaN.

        AQI = I_low + (I_high - I_low) (C - C_low) / (C_high - C_low), rounded half up. The last row is extrapolated.
        """
        tenths = _to_tenths(pm25)
        row = np.searchsorted(self.upper_tenths[:-1], tenths)
        lower_tenths, lower_aqi, tenths_span, aqi_span = self._get_rows(row)
        return lower_aqi + (2 * aqi_span * (tenths - lower_tenths) + tenths_span) // (2 * tenths_span)

    def compute_pm25(self, aqi: ArrayLike) -> np.ndarray:
        """Return the concentration in ug/m3, to 0.1, whose AQI is nearest to `aqi`. This inverts `compute_aqi`."""
        row = np.searchsorted(self.upper_aqi[:-1], aqi)
        lower_tenths, lower_aqi, tenths_span, aqi_span = self._get_rows(row)
        return (lower_tenths + np.rint((aqi - lower_aqi) * tenths_span / aqi_span)) / 10

    def _get_rows(self, row: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the lowest concentration and AQI of each row, and the spans to its highest."""
        lower_tenths = np.array([-1, *self.upper_tenths])[row] + 1
        lower_aqi = np.array([-1, *self.upper_aqi])[row] + 1
        tenths_span = np.array(self.upper_tenths)[row] - lower_tenths
        return lower_tenths, lower_aqi, tenths_span, np.array(self.upper_aqi)[row] - lower_aqi


AQI_TABLES = {
    "2024": AqiTable("2024", (90, 354, 554, 1254, 2254, 3254), (50, 100, 150, 200, 300, 500)),
    "2012": AqiTable("2012", (120, 354, 554, 1504, 2504, 3504, 5004), (50, 100, 150, 200, 300, 400, 500)),
}


def get_thresholds(output: OutputSettings) -> tuple[float, ...]:
    """Return the thresholds of the exceedance probabilities in ug/m3: `[output] thresholds` or the AQI breakpoints."""
    return output.thresholds or AQI_TABLES[output.aqi_table].breakpoints


def get_label_colors(palette: str) -> list[tuple[str, str]]:
    """Return the `(background, text)` colors of each category's label."""
    backgrounds = [*PALETTES[palette][:3], LABEL_RED, *PALETTES[palette][4:]]
    return [
        (background, "#000000" if category <= SENSITIVE_CATEGORY else "#FFFFFF")
        for category, background in enumerate(backgrounds)
    ]


def truncate_pm25(pm25: ArrayLike) -> np.ndarray:
    """Return concentrations truncated to 0.1 ug/m3, with negative values raised to 0."""
    return _to_tenths(pm25) / 10


def round_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its concentrations truncated as the AQI requires, and its probabilities rounded to 0.001."""
    concentrations = {name: truncate_pm25(table[name]) for name in table if "pm25" in name}
    probabilities = {name: table[name].astype(float).round(3) for name in table if name.startswith("p_")}
    return table.assign(**concentrations, **probabilities)


def compute_nowcast(pm25: ArrayLike, first_hour: int = 0) -> np.ndarray:
    """Return EPA's NowCast in ug/m3, before truncation, for the hours `first_hour:` of the first axis.

    NowCast = sum(w^k c_k) / sum(w^k) over the last 12 hours, where c_k is the concentration k hours ago and
    w = clip(min(c) / max(c), 0.5, 1). Negative concentrations are kept. The result is NaN unless two of the last
    three hours have a value.
    """
    pm25 = np.asarray(pm25)
    padding = np.full((NOWCAST_HOURS - 1, *pm25.shape[1:]), np.nan, np.result_type(pm25, np.float32))
    padded = np.concatenate([padding, pm25])[first_hour:]
    series = padded.reshape(len(padded), math.prod(padded.shape[1:]))
    nowcast = np.empty_like(series[len(padding) :])
    for start in range(0, series.shape[1], NOWCAST_CHUNK_SIZE):
        chunk = slice(start, start + NOWCAST_CHUNK_SIZE)
        nowcast[:, chunk] = _compute_window_nowcasts(np.ascontiguousarray(series[:, chunk]))
    return nowcast.reshape(len(nowcast), *padded.shape[1:])


def _compute_window_nowcasts(series: np.ndarray) -> np.ndarray:
    """Return the NowCast of each window of NOWCAST_HOURS in the (time, location) `series`."""
    window_count = len(series) - NOWCAST_HOURS + 1
    hours = [slice(offset, offset + window_count) for offset in range(NOWCAST_HOURS)]
    is_valid = ~np.isnan(series)
    masks = [is_valid[hour] for hour in hours]
    zero_filled = np.where(is_valid, series, 0)
    maximum = reduce_windows(np.fmax, series, NOWCAST_HOURS)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        weight = (reduce_windows(np.fmin, series, NOWCAST_HOURS) / maximum).clip(0.5, 1)
        weight[~(maximum > 0)] = 1
        nowcast = _evaluate_polynomial((zero_filled[hour] for hour in hours), weight)
        # A scalar is faster than a mask that is true everywhere.
        nowcast /= _evaluate_polynomial((mask.all() or mask for mask in masks), weight)
    nowcast[np.add(masks[-1], masks[-2], dtype=np.int8) + masks[-3] < 2] = np.nan
    return nowcast


def _evaluate_polynomial(coefficients: Iterable[ArrayLike], x: np.ndarray) -> np.ndarray:
    """Return `np.polyval(coefficients, x)` for array coefficients, computed in place and in the type of `x`."""
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total *= x
        total += coefficient
    return total


def _to_tenths(pm25: ArrayLike) -> np.ndarray:
    """Return concentrations as non-negative whole numbers of 0.1 ug/m3, rounded down."""
    return np.floor((np.maximum(np.asarray(pm25, float), 0) + ROUNDING_TOLERANCE) * 10)
