"""Hourly PM2.5 from PurpleAir's raw channels: averaged, compared with each other, and corrected as EPA does."""

import re

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.monitors.concentrations import FLAG_PREFIX
from smokecal.ingest.monitors.layouts import ReadContext
from smokecal.ingest.monitors.timestamps import (
    MAX_SAMPLE_INTERVAL,
    RowTimes,
    average_to_hours,
    estimate_sample_intervals,
)
from smokecal.ingest.tables import find_column, match_cells, parse_numbers

MIN_COMPLETENESS = 0.9  # of an hour's samples, in each channel
# The channels disagree if their difference exceeds both limits.
MAX_DIFFERENCE = 5  # ug/m3
MAX_RELATIVE_DIFFERENCE = 0.7
DEFAULT_HUMIDITY = 50  # percent; the resulting error is at most 4.3 ug/m3
DEFAULT_SAMPLE_INTERVAL = pd.Timedelta(minutes=2)
# The sensor's cf_1 output equals its atm output in clean air, and is up to 1.5 times as high in smoke.
_SWAPPED_RATIO_RANGE = (1.02, 1.6)
_OUTPUT_SPELLINGS = {"atm": ("atm", "cf_atm"), "cf_1": ("cf_1",)}
_RAW_HEADING = re.compile(r"(?i)atm|cf.?1|alt")


def correct_atm(raw: np.ndarray, humidity: np.ndarray) -> np.ndarray:
    """Return PM2.5 in ug/m3 by the extended correction of EPA's Fire and Smoke Map.

    With x the mean of the `pm2.5_atm` channels and RH in percent, it is s x - 0.0862 RH + 5.75, where the slope s rises
    from 0.524 to 0.786 between x = 30 and 50. From x = 210 to 260 it blends into 2.966 + 0.69 x + 0.000884 x^2.
    """
    linear = np.interp(raw, [30, 50], [0.524, 0.786]) * raw - 0.0862 * humidity + 5.75
    return _blend_curves(linear, 2.966 + 0.69 * raw + 0.000884 * raw**2, np.interp(raw, [210, 260], [0, 1]))


def correct_cf1(raw: np.ndarray, humidity: np.ndarray) -> np.ndarray:
    """Return PM2.5 in ug/m3 by the correction of Barkjohn et al. (2022).

    With x the mean of the `pm2.5_cf_1` channels and RH in percent, it is 0.524 x - 0.0862 RH + 5.75. From x = 570 to
    611 it blends into 3.44 + 0.392 x + 0.000421 x^2.
    """
    linear = 0.524 * raw - 0.0862 * humidity + 5.75
    return _blend_curves(linear, 3.44 + 0.392 * raw + 0.000421 * raw**2, np.interp(raw, [570, 611], [0, 1]))


def select_outdoor_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that `location_type` does not mark as indoor."""
    column = find_column(table, "location_type")
    return table[~match_cells(table[column], r"1(\.0)?|inside|indoors?")] if column else table


def find_channel_columns(context: ReadContext, table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the raw columns by output ("atm" or "cf_1"), starting with the output to correct.

    The `columns` key selects an output, or one channel by its suffix. The result is empty if it names a column that is
    not raw, which is then read as it is.
    """
    named_column = context.find_column(table, "pm25") if context.get_named_heading("pm25") else None
    if named_column and not _RAW_HEADING.search(named_column):
        return {}
    outputs = {}
    selected = None
    for output, spellings in _OUTPUT_SPELLINGS.items():
        # An SD card's channel A has no suffix, and neither has the API's mean of both channels.
        unsuffixed, channel_a, channel_b = (
            find_column(table, *(f"pm2.5_{name}{suffix}" for name in spellings)) for suffix in ("", "_a", "_b")
        )
        if (channel_a or unsuffixed) and channel_b:
            outputs[output] = [channel_a or unsuffixed, channel_b]
        else:
            outputs[output] = [unsuffixed or channel_a or channel_b]
        if named_column and named_column in (unsuffixed, channel_a, channel_b):
            selected = output
            if named_column != unsuffixed:
                outputs[output] = [named_column]
    channels = {output: list(filter(None, columns)) for output, columns in outputs.items() if any(columns)}
    if not channels or (named_column and not selected):
        raise InputError(
            f"{context.file.path}: EPA's correction cannot use these PurpleAir columns. "
            "Download pm2.5_atm_a, pm2.5_atm_b and humidity."
        )
    selected = selected or max(channels, key=lambda output: len(channels[output]))
    return {selected: channels[selected]} | channels


def correct_samples(
    context: ReadContext,
    table: pd.DataFrame,
    samples: pd.DataFrame,
    times: RowTimes,
    series: np.ndarray,
    channels: dict[str, list[str]],
) -> pd.DataFrame:
    """Return corrected hourly readings for the rows of `table`, which `samples`, `times` and `series` describe."""
    output, selected = next(iter(channels.items()))
    raw_columns = [column for columns in channels.values() for column in columns]
    humidity_column = find_column(table, "humidity", "humidity_a", "current_humidity", "rh")
    humidity = parse_numbers(table, humidity_column) if humidity_column else np.nan
    samples = samples.assign(humidity=humidity, **{column: parse_numbers(table, column) for column in raw_columns})
    intervals = _estimate_intervals(context, times.utc, series)
    hours, completeness = average_to_hours(samples, times.stamp, intervals, [*raw_columns, "humidity"])

    means = {name: hours[columns].mean(axis="columns").to_numpy() for name, columns in channels.items()}
    is_swapped = _detect_swapped_labels(hours, channels)
    other_output = next((name for name in channels if name != output), output)
    # Unless a key names the column, the intended output is read from whichever column contains it.
    reads_other = is_swapped & (not context.get_named_heading("pm25"))
    raw = np.where(reads_other, means[other_output], means[output])
    is_atm = (output == "atm") ^ is_swapped ^ reads_other
    humidity = hours["humidity"].where(hours["humidity"].between(0, 100)).fillna(DEFAULT_HUMIDITY).to_numpy()
    pm25 = np.where(is_atm, correct_atm(raw, humidity), correct_cf1(raw, humidity))

    context.file.assumptions["correction"] = (
        f"EPA's for {output}, on the hourly mean of {' and '.join(selected)}"
        + ("" if humidity_column else f", at {DEFAULT_HUMIDITY}% humidity")
        + ("" if len(selected) > 1 else "; with one column there is no A/B check")
    )
    if is_swapped.any():
        context.file.assumptions["labels"] = f"atm and cf_1 are swapped in {is_swapped.sum()} hours, as in old firmware"
    flags = _compute_channel_flags(hours, completeness, selected, has_value=~np.isnan(raw))
    return hours.assign(pm25=pm25, flag=flags).drop(columns=[*raw_columns, "humidity"])


def _blend_curves(low: np.ndarray, high: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.maximum((1 - weight) * low + weight * high, 0)


def _compute_channel_flags(
    hours: pd.DataFrame, completeness: pd.DataFrame, columns: list[str], has_value: np.ndarray
) -> np.ndarray:
    """Return each hour's flag: the file's, or else the first check that the channels in `columns` fail, if any."""
    mean = hours[columns].mean(axis="columns").to_numpy()
    difference = (hours[columns[0]] - hours[columns[-1]]).abs().to_numpy()
    is_unchecked = ~has_value | (hours["flag"] != "").to_numpy()
    is_inconsistent = (difference > MAX_DIFFERENCE) & (difference > MAX_RELATIVE_DIFFERENCE * mean)
    is_incomplete = completeness[columns].min(axis="columns").to_numpy() < MIN_COMPLETENESS
    return np.select(
        [is_unchecked, is_inconsistent, is_incomplete],
        [
            hours["flag"].to_numpy(str),
            f"{FLAG_PREFIX}channel check found A and B apart",
            f"{FLAG_PREFIX}channel check found the hour incomplete",
        ],
        "",
    )


def _detect_swapped_labels(hours: pd.DataFrame, channels: dict[str, list[str]]) -> np.ndarray:
    """Return a mask of the hours in which atm exceeds cf_1. Files from before late 2019 have those labels swapped."""
    if len(channels) < 2:
        return np.zeros(len(hours), bool)
    atm = _average_common_channels(hours, channels, "atm")
    cf_1 = _average_common_channels(hours, channels, "cf_1")
    min_ratio, max_ratio = _SWAPPED_RATIO_RANGE
    return (atm > min_ratio * cf_1) & (atm < max_ratio * cf_1)


def _average_common_channels(hours: pd.DataFrame, channels: dict[str, list[str]], output: str) -> np.ndarray:
    """Return the hourly mean of `output` over the channels, A or B, that both outputs have. It is NaN if none."""

    def is_channel_b(column: str) -> bool:
        return re.search(r"(?i)[ _]b\b", column) is not None

    shared = set.intersection(*({is_channel_b(column) for column in columns} for columns in channels.values()))
    columns = [column for column in channels[output] if is_channel_b(column) in shared]
    return hours[columns].mean(axis="columns").to_numpy()


def _estimate_intervals(context: ReadContext, times: pd.DatetimeIndex, series: np.ndarray) -> pd.TimedeltaIndex:
    """Return each sample's nominal interval. A sensor whose samples all fall on the hour reports hourly means."""
    intervals = estimate_sample_intervals(times, series)
    gaps = np.diff(times.unique().sort_values())
    if len(gaps) > 2 and gaps.min() >= 6 * HOUR and intervals.min() in (6 * HOUR, 24 * HOUR):
        raise InputError(f"{context.file.path}: these are means of several hours. Download hourly or finer data.")
    is_hourly = pd.Series(times == times.floor("h")).groupby(series).transform("all")
    clipped = pd.Series(intervals).clip(upper=MAX_SAMPLE_INTERVAL).fillna(DEFAULT_SAMPLE_INTERVAL)
    return pd.TimedeltaIndex(clipped.mask(is_hourly.to_numpy(), HOUR))
