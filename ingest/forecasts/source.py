"""`GridSource`, the interface between the format readers and everything else, and the rules that all formats share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from smokecal.configs.base import get_unit_factor
from smokecal.configs.feeds import FIRST_FIELD, GridFormat, GridOptions, TimestampPosition
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.forecasts.errors import GridError, check_size
from smokecal.ingest.forecasts.mesh import Mesh

PM25_NAMES = (
    *("pm25", "pm2.5", "pm2_5", "pm2p5"),
    *("pm2p5_conc", "pm25_rh35", "pm25_rh35_gcc", "pm2_5_dry", "pm25_tot"),  # CAMS, GEOS-CF, WRF-Chem, CMAQ
    *("massden", "pmtf"),  # GRIB2
)
_MIN_FILL_MAGNITUDE = 1e14  # undeclared fill values, such as 1e15 and 1e20
_MIN_CONCENTRATION = -0.5  # ug/m3; a negative value above it is numerical noise, and one below it a fill value
_MAX_CONCENTRATION = 1e8  # ug/m3, a tenth of the density of air
_CF_DIALECTS = ("airfire-v2", "wrfout")
# These match lower-case text in which underscores have become spaces.
_STATISTIC_PATTERNS = {
    "maximum": r"(?<![a-z])(pd|pm|day|daily)?max(imum|ima)?(?![a-z])|\bpeak\b|\bmda\d",
    "minimum": r"\bminim(um|a)\b|^(pm|smoke).*\bmin$|^min\b",
    "rolling mean": r"\b(rolling|running|moving|trailing)\b|nowcast",
    "sum": r"\b(accumulat(ed|ion)|cumulative)\b",
    "percentile": r"\b(percentile|quantile)\b",
}
_AVERAGING_HOURS = re.compile(r"(?<![\d.])(\d+)[ -]?h(?:(?:ou)?rs?)?(?:[ -]?(?:mean|ave|avg)|$)")
_STATISTIC_REMEDY = "Supply means of consecutive periods, such as NAQFC's ave_1hr_pm25"


class Periods(NamedTuple):
    """The period of each time step, in naive UTC. A snapshot starts when it ends."""

    starts: pd.DatetimeIndex
    ends: pd.DatetimeIndex
    stamp: TimestampPosition | None  # the end of its period that the file's time marks; None for snapshots

    @classmethod
    def from_bounds(cls, starts: pd.DatetimeIndex, ends: pd.DatetimeIndex, stamp: TimestampPosition = "end") -> Self:
        """Return the periods of a file that stores both bounds."""
        return cls(starts, ends, None if starts.equals(ends) else stamp)

    @classmethod
    def from_snapshots(cls, times: pd.DatetimeIndex) -> Self:
        """Return the periods of instantaneous values."""
        return cls(times, times, None)

    @classmethod
    def from_stamps(cls, times: pd.DatetimeIndex, stamp: TimestampPosition, length: pd.Timedelta) -> Self:
        """Return periods of `length` whose start or end, according to `stamp`, is at `times`."""
        return cls(times, times + length, stamp) if stamp == "start" else cls(times - length, times, stamp)

    @classmethod
    def infer(cls, times: pd.DatetimeIndex, stamp: TimestampPosition | None) -> Self:
        """Return the periods of a file that stores one time for each mean. Its shortest step is their length."""
        length = (times[1:] - times[:-1]).min() if len(times) > 1 else pd.Timedelta(HOUR)
        if (times.minute == 30).all():  # GEOS-CF and MERRA-2 stamp the middle, so an hourly mean starts at that hour
            return cls.from_stamps(times - length / 2, "start", length)
        is_daily = length == 24 * HOUR and (times.hour == 0).all()
        return cls.from_stamps(times, stamp or ("start" if is_daily else "end"), length)

    def validate(self) -> None:
        """Raise GridError unless the periods are ordered and disjoint, and can be reduced to whole hours."""
        starts, ends, _ = self
        if not len(ends):
            raise GridError("it contains no time step. Download the run again once it has finished")
        bounds = starts.append(ends)
        if bounds.hasnans:
            raise GridError("some hours have no time stamp, so the file is incomplete. Download it again")
        is_snapshot = starts == ends
        is_disordered = (ends < starts).any() or (starts[1:] < ends[:-1]).any() or not ends.is_unique
        if is_disordered or is_snapshot.any() != is_snapshot.all():
            raise GridError(
                "its periods overlap, as those of a rolling mean do, or are out of order. "
                "Supply one run per file, with each hour once"
            )
        check_size(max((ends[-1] - starts[0]) // HOUR, 1), 1, 1)
        can_interpolate = is_snapshot.all() and len(ends) > 1
        if ((bounds != bounds.floor("h")).any() and not can_interpolate) or not self.compute_hour_weights():
            raise GridError("its periods are not whole hours. Average it to hours that start on the hour")

    def compute_hour_weights(self) -> dict[pd.Timestamp, dict[int, float]]:
        """Map the end of each covered hour, in order, to the weight of each step in that hour's mean.

        A mean over several hours has weight 1 in each. Snapshots are interpolated linearly and integrated over each
        hour, except that a single snapshot represents the hour that ends at its time.
        """
        if not len(self.ends):
            return {}
        origin = self.starts[0].floor("h")
        starts = ((self.starts - origin) / HOUR).to_numpy()
        ends = ((self.ends - origin) / HOUR).to_numpy()
        weights: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        if starts[0] < ends[0] or len(ends) == 1:
            for step, (start, end) in enumerate(zip(starts.astype(int), ends.astype(int), strict=True)):
                for hour in range(min(start + 1, end), end + 1):
                    weights[hour][step] = 1
        else:
            for hour, step, weight in _integrate_snapshots(ends):
                weights[hour][step] += weight
        return {origin + hour * HOUR: dict(steps) for hour, steps in weights.items() if sum(steps.values()) > 0.999}


@dataclass(frozen=True)
class GridSource:
    """One variable of an open grid file. Geometry and times are in memory, and values are read one step at a time."""

    format: GridFormat
    variable: str
    variables: tuple[str, ...]  # every field that `variable` could have selected
    units: str
    mesh: Mesh
    periods: Periods
    read_field: Callable[[int], np.ndarray]  # the lowest layer at one step, in `units` on `mesh`
    descriptions: tuple[str, ...] = ()  # the file's free text about the variable
    reference_time: pd.Timestamp | None = None  # the run's start, if the file states it
    available_times: pd.DatetimeIndex | None = None  # in a stored run, the first issue time that may use each step
    has_implicit_periods: bool = False  # the file has one time for each step, and no bounds

    @classmethod
    def concatenate(cls, sources: Sequence[Self]) -> Self:
        """Return one run from its files, which are in time order."""
        if len({(source.mesh, source.unit_factor, source.reference_time) for source in sources}) > 1:
            raise GridError("its files differ in grid, units or start. Keep only one run's files under the path")
        steps = [(source, step) for source in sources for step in range(source.step_count)]
        periods = sources[0].periods._replace(
            starts=pd.DatetimeIndex([source.periods.starts[step] for source, step in steps]),
            ends=pd.DatetimeIndex([source.periods.ends[step] for source, step in steps]),
        )
        periods.validate()
        return replace(
            sources[0], periods=periods, read_field=lambda index: steps[index][0].read_field(steps[index][1])
        )

    @property
    def step_count(self) -> int:
        """The number of time steps."""
        return len(self.periods.ends)

    @property
    def init(self) -> pd.Timestamp:
        """The run's stated start, or else the start of its first period."""
        return self.periods.starts[0] if self.reference_time is None else self.reference_time

    @property
    def init_uncertainty_hours(self) -> int:
        """How long before `init` the run may have started. A run's first snapshot may be one step after its start."""
        ends = self.periods.ends
        if self.reference_time is not None or self.periods.stamp:
            return 0
        return max((ends[1] - ends[0]) // HOUR, 1) if len(ends) > 1 else 1

    @property
    def unit_factor(self) -> float:
        """The factor that converts the field to ug/m3."""
        if (factor := get_unit_factor(self.units)) is None:
            raise GridError(
                f"its units, {self.units.strip()!r}, are unknown or not a mass concentration. If it is PM2.5, "
                'set [forecast] units to "ug/m3", "mg/m3", "g/m3" or "kg/m3"'
            )
        return factor

    def validate(self, options: GridOptions) -> None:
        """Raise GridError unless the variable contains means or snapshots on a usable mesh, and matches `options`."""
        check_size(1, *self.mesh.shape)
        self.periods.validate()
        self.mesh.validate()
        period_hours = (self.periods.ends - self.periods.starts).max() / HOUR
        for text in (self.variable, *self.descriptions):
            if statistic := detect_statistic(text, period_hours):
                raise build_statistic_error(self.variable, statistic)
        if options.format not in (None, self.format) and not (options.format == "cf" and self.format in _CF_DIALECTS):
            raise GridError(
                f'its format is "{self.format}", but format = "{options.format}". Correct or remove [forecast] format'
            )
        if options.stamp not in (None, self.periods.stamp):
            marks = f"the {self.periods.stamp} of each period" if self.periods.stamp else "snapshots"
            raise GridError(
                f'its times mark {marks}, so stamp = "{options.stamp}" cannot apply. Remove [forecast] stamp'
            )

    def select_available(self, issue_time: pd.Timestamp) -> Self:
        """Return the steps that `issue_time` may use."""
        if self.available_times is None:
            return self
        steps = np.flatnonzero(self.available_times <= issue_time)
        return replace(
            self,
            periods=self.periods._replace(starts=self.periods.starts[steps], ends=self.periods.ends[steps]),
            available_times=self.available_times[steps],
            read_field=lambda index: self.read_field(int(steps[index])),
        )

    def localize_days(self, timezone: str) -> Self:
        """Shift daily values that state only a date to days in local standard time, as monitors' daily means are."""
        starts, ends, stamp = self.periods
        if not (self.has_implicit_periods and (ends - starts == 24 * HOUR).all() and (starts.hour == 0).all()):
            return self
        local_time = starts[0].to_pydatetime().replace(tzinfo=ZoneInfo(timezone))
        shift = round(((local_time.dst() or 0 * HOUR) - (local_time.utcoffset() or 0 * HOUR)) / HOUR) * HOUR
        return replace(self, periods=Periods(starts + shift, ends + shift, stamp), reference_time=self.init)

    def read_concentrations(self, step: int, window: tuple[slice, slice] = (slice(None), slice(None))) -> np.ndarray:
        """Return one step's `window` of the mesh in ug/m3, as float32 with NaN for fill values."""
        field = self.read_field(step)[window]
        with np.errstate(invalid="ignore", over="ignore"):
            values = np.ma.filled(field.astype(np.float32 if field.itemsize <= 4 else float), np.nan)
            values[~(np.abs(values) < _MIN_FILL_MAGNITUDE)] = np.nan
            values *= self.unit_factor
        values[values < _MIN_CONCENTRATION] = np.nan
        if (values > _MAX_CONCENTRATION).any():
            raise GridError(f"it reaches {np.nanmax(values):.3g} ug/m3, so its units are wrong. Set [forecast] units")
        return np.maximum(values, 0, out=values).astype(np.float32, copy=False)


def detect_statistic(text: str, period_hours: float = np.inf) -> str | None:
    """Return the statistic other than a plain mean that a variable's name or description states, if any.

    A mean over more than `period_hours`, the length of the variable's time steps, is a rolling mean.
    """
    text = text.lower().replace("_", " ").strip()
    for statistic, pattern in _STATISTIC_PATTERNS.items():
        if re.search(pattern, text):
            return statistic
    averaging = _AVERAGING_HOURS.search(text)
    return f"rolling {averaging[1]}-hour mean" if averaging and int(averaging[1]) > max(period_hours, 1) else None


def build_statistic_error(variable: str, statistic: str) -> GridError:
    """Return the error for a variable that is a `statistic` such as "maximum"."""
    return GridError(f"{variable} is a {statistic}, not the mean of each period. {_STATISTIC_REMEDY}")


def select_variable(variables: Sequence[str], requested: str | None, default: str | None = None) -> str:
    """Return the `requested` variable, or else one named as PM2.5, or else `default`. Case is ignored."""
    variables_by_name = {name.lower(): name for name in variables}
    if requested in (None, FIRST_FIELD):
        candidates = [*PM25_NAMES, default or "", *(variables if requested else ())]
        requested = "PM25"
    else:
        candidates = [str(requested)]
    for name in candidates:
        if name.lower() in variables_by_name:
            return variables_by_name[name.lower()]
    if len(variables) == 1 and (statistic := detect_statistic(variables[0])):
        raise build_statistic_error(variables[0], statistic)
    raise GridError(
        f"it contains {', '.join(variables[:40]) or 'no field'}, but no {requested}. "
        "Set [forecast] variable to the name of the PM2.5 field"
    )


def _integrate_snapshots(hours: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield (hour's end, step, weight) terms of each hour's integral of the linear interpolant of snapshots."""
    intervals = np.diff(hours).round(3)
    for step, interval in enumerate(intervals):
        # A long interval that matches neither neighbor is a missing snapshot, not a change of output frequency.
        if interval != intervals.min() and (intervals[max(step - 1, 0) : step + 2] == interval).sum() == 1:
            continue
        start, end = hours[step : step + 2]
        for hour in range(int(start) + 1, int(np.ceil(end)) + 1):
            lower = max(hour - 1, start)
            upper = min(hour, end)
            fraction = ((lower + upper) / 2 - start) / (end - start)
            yield hour, step, (upper - lower) * (1 - fraction)
            yield hour, step + 1, (upper - lower) * fraction
