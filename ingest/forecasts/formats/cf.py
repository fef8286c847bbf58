"""CF NetCDF on any grid, and its dialects: wrfout, CAMS, GEOS-CF and AirFireModeling's v2."""

import re
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
lazy from netCDF4 import default_fillvals
lazy from pyproj import CRS

from smokecal.configs.feeds import GridFormat, GridOptions, TimestampPosition
from smokecal.ingest.forecasts.errors import GridError, check_size
from smokecal.ingest.forecasts.formats.cdump import DEPOSITION_ONLY_MESSAGE
from smokecal.ingest.forecasts.mesh import Mesh
from smokecal.ingest.forecasts.source import GridSource, Periods, build_statistic_error, select_variable

STORED_RUN_ATTRIBUTE = "smokecal_run_format"  # marks a run that smokecal stored, with the format's version
STORED_RUN_VERSION = 1
_PM25_STANDARD_NAME = re.compile(r"mass_concentration_of_pm2[p.]5")
_COORDINATE_NAMES_AND_UNITS = {
    "latitude": (("lat", "latitude", "xlat"), r"degrees?[ _]?n(orth)?"),
    "longitude": (("lon", "longitude", "xlong"), r"degrees?[ _]?e(ast)?"),
}
_VERTICAL_DIMENSION = re.compile(r"z|layers?|lay|lev(el)?s?|elevation|height|alt(itude)?|bottom_top")
_TOP_DOWN_LEVELS = re.compile(r"sigma|model.level")  # ECMWF numbers its levels downwards, and may omit `positive`
_METER_UNITS = ("m", "meter", "meters", "metre", "metres")
_PRESSURE_UNITS = ("pa", "hpa", "mb", "millibar", "millibars")
_REFERENCE_TIME_NAMES = ("forecast_reference_time", "reftime", "reference_time")
_CAMS_EUROPE_TIME = re.compile(r"(FORECAST|ANALYSIS) time from (\d{4})(\d\d)(\d\d)")  # its long_name
_SNAPSHOT_METHOD = re.compile(r"time: (\w+: )*point")
_STATISTIC_METHOD = re.compile(r"\b(?:\w*time\w*|t|step): (?:\w+: )*(?!(?:mean|point|average)\b)([a-z_]+)\b(?!:)")
_GRIB_STEP_STATISTICS = {"max": "maximum", "min": "minimum", "accum": "sum", "diff": "difference"}


def encode_times(dataset: xr.Dataset) -> xr.Dataset:
    """Return a shallow copy of an in-memory dataset with its times as numbers and its references as attributes."""
    dataset = dataset.copy()
    encoded = {}
    for name, variable in dataset.variables.items():
        variable.attrs |= {
            key: variable.encoding[key] for key in ("bounds", "grid_mapping") if key in variable.encoding
        }
        if variable.dtype.kind in "MmO":
            times = xr.Variable(variable.dims, variable.to_numpy(), variable.attrs)
            encoded[name] = xr.coders.CFTimedeltaCoder().encode(xr.coders.CFDatetimeCoder().encode(times))
    return dataset.drop_vars(encoded).assign(encoded)


def decode_values(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` with fill values masked and packing undone, lazily. Times stay numbers."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        if variable.ndim >= 2 and variable.dtype in ("i2", "u2"):  # or unwritten cells would unpack to ordinary values
            variable.attrs.setdefault("_FillValue", variable.dtype.type(default_fillvals[variable.dtype.str[1:]]))
    with warnings.catch_warnings(action="ignore"):
        return xr.decode_cf(dataset, decode_times=False, decode_timedelta=False, decode_coords=False)


def read_cf(dataset: xr.Dataset, options: GridOptions) -> GridSource:
    """Return the lowest layer of one variable of a dataset from `decode_values`."""
    if dataset.attrs.get(STORED_RUN_ATTRIBUTE, STORED_RUN_VERSION) != STORED_RUN_VERSION:
        raise GridError("a later version of smokecal stored it. Upgrade smokecal")
    dialect = _detect_dialect(dataset)
    for variable in dataset.variables.values():
        _normalize_time_units(variable)
    names = _list_fields(dataset)
    likely_names = [name for name in names if _PM25_STANDARD_NAME.match(_get_text(dataset[name], "standard_name"))]
    likely_names = likely_names or [name for name in names if "smoke" in name.lower()]
    name = select_variable(names, options.variable, likely_names[0] if len(likely_names) == 1 else None)
    field = dataset[name]
    if statistic := _find_declared_statistic(field):
        raise build_statistic_error(name, statistic)
    mesh, plane = _read_mesh(dataset, field)
    time_dimension, periods, reference_time = _read_time_axis(dataset, field, options.stamp)
    layer = {dim: _find_lowest_level(field, dim) for dim in field.dims if dim not in (*plane, time_dimension)}
    valid_range = _get_valid_range(field)

    def read_field(step: int) -> np.ndarray:
        indexers = layer | ({time_dimension: step} if time_dimension else {})
        values = field.variable.isel(indexers).compute().transpose(*plane).to_numpy()
        return np.ma.masked_outside(values, *valid_range) if valid_range else values

    has_time_bounds = any(_is_bounds(dataset, key) and time_dimension in dataset[key].dims for key in dataset.variables)
    return GridSource(
        format=dialect,
        variable=name,
        variables=tuple(names),
        units=_get_text(field, "units"),
        mesh=mesh,
        periods=periods,
        read_field=read_field,
        descriptions=tuple(_get_text(field, key) for key in ("long_name", "description", "cell_methods")),
        reference_time=reference_time,
        available_times=_decode_times(dataset["published"]) if STORED_RUN_ATTRIBUTE in dataset.attrs else None,
        has_implicit_periods=not has_time_bounds,
    )


def _get_text(variable: xr.Variable | xr.DataArray, attribute: str) -> str:
    return str(variable.attrs.get(attribute, "")).strip()


def _is_bounds(dataset: xr.Dataset, name: Hashable) -> bool:
    return any(_get_text(variable, "bounds") == name for variable in dataset.variables.values())


def _detect_dialect(dataset: xr.Dataset) -> GridFormat:
    if {"Times", "XLAT"} <= set(dataset.variables):
        return "wrfout"
    is_airfire = any(" from " in _get_text(variable, "units") for variable in dataset.variables.values())
    return "airfire-v2" if is_airfire else "cf"


def _list_fields(dataset: xr.Dataset) -> list[str]:
    """Return the names of the numeric variables of two or more dimensions that are not coordinates or bounds."""
    coordinate_names = {
        coordinate.name for axis in _COORDINATE_NAMES_AND_UNITS for coordinate in _find_coordinates(dataset, axis)
    }
    return [
        str(name)
        for name, field in dataset.data_vars.items()
        if field.ndim >= 2 and field.dtype.kind in "fiu" and name not in coordinate_names
        if not _is_bounds(dataset, name)
    ]


def _find_declared_statistic(field: xr.DataArray) -> str | None:
    """Return the statistic over time, other than a mean, that `cell_methods` or cfgrib's step type declares."""
    if match := _STATISTIC_METHOD.search(_get_text(field, "cell_methods").lower()):
        return match[1].replace("_", " ")
    return _GRIB_STEP_STATISTICS.get(_get_text(field, "GRIB_stepType"))


def _get_valid_range(field: xr.DataArray) -> tuple[float, float] | None:
    """Return the unpacked limits of valid values, which xarray does not apply, or None if there are none."""
    attributes: dict[Any, Any] = field.attrs
    limits = attributes.get("valid_range", (attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)))
    low, high = np.asarray(limits, float) * field.encoding.get("scale_factor", 1) + field.encoding.get("add_offset", 0)
    if np.isinf(low) and np.isinf(high):
        return None
    return low - 1e-6 * abs(low), high + 1e-6 * abs(high)


def _find_coordinates(dataset: xr.Dataset, axis: str) -> list[xr.DataArray]:
    """Return the variables that may contain `axis`, "latitude" or "longitude", with matches by name first."""
    names, units = _COORDINATE_NAMES_AND_UNITS[axis]
    variables = dataset.variables
    matches = [name for name in variables if str(name).lower() in names]
    matches += [name for name in variables if re.fullmatch(units, _get_text(variables[name], "units").lower())]
    return [
        dataset[name]
        for name in matches
        if variables[name].ndim and not _get_text(variables[name], "standard_name").startswith(("grid_", "projection_"))
    ]


def _read_mesh(dataset: xr.Dataset, field: xr.DataArray) -> tuple[Mesh, tuple[Hashable, ...]]:
    """Return the field's mesh, and its row and column dimensions."""

    def find_coordinate(axis: str) -> xr.DataArray | None:
        candidates = _find_coordinates(dataset, axis)
        return next((candidate for candidate in candidates if set(candidate.dims) <= set(field.dims)), None)

    latitude = find_coordinate("latitude")
    longitude = find_coordinate("longitude")
    if latitude is None or longitude is None:
        return _read_projected_mesh(dataset, field)
    if latitude.ndim == longitude.ndim == 1 and latitude.dims != longitude.dims:
        # Converted through text, so that the float32 nearest to 46.04 becomes 46.04.
        y, x = (axis.to_numpy().astype(str).astype(float).round(8) for axis in (latitude, longitude))
        return Mesh(y, x), latitude.dims + longitude.dims
    if latitude.ndim < 2 or set(latitude.dims) != set(longitude.dims):
        raise GridError("it contains points, not rows and columns of cells. Supply a gridded field")
    check_size(1, *latitude.shape[-2:])
    plane = latitude.dims[-2:]
    first_time = dict.fromkeys(latitude.dims[:-2], 0)  # WRF repeats its coordinates for each time
    y, x = (axis.isel(first_time).transpose(*plane).to_numpy().astype(float) for axis in (latitude, longitude))
    return Mesh.from_points(y, x), plane


def _read_projected_mesh(dataset: xr.Dataset, field: xr.DataArray) -> tuple[Mesh, tuple[Hashable, ...]]:
    def find_axis(letter: str, rotated_name: str) -> xr.DataArray | None:
        labels = {letter, f"projection_{letter}_coordinate", f"grid_{rotated_name}", f"r{rotated_name[:3]}"}
        for axis in (dataset[dim] for dim in field.dims if dim in dataset.variables):
            if labels & {axis.name, _get_text(axis, "axis").lower(), _get_text(axis, "standard_name")}:
                return axis
        return None

    y = find_axis("y", "latitude")
    x = find_axis("x", "longitude")
    mapping_name = _get_text(field, "grid_mapping")
    if y is None or x is None or mapping_name not in dataset.variables:
        raise GridError(
            "it has neither latitudes and longitudes nor a grid_mapping with x and y, so its cells cannot be placed. "
            "Add one or the other"
        )
    crs = CRS.from_cf(dataset[mapping_name].attrs)
    is_in_kilometers = _get_text(x, "units").lower().startswith(("km", "kilomet"))
    scale = 1000 / crs.axis_info[0].unit_conversion_factor if is_in_kilometers else 1
    return Mesh(y.to_numpy().astype(float) * scale, x.to_numpy().astype(float) * scale, crs.to_wkt()), y.dims + x.dims


def _find_lowest_level(field: xr.DataArray, dimension: Hashable) -> int:
    """Return the index along `dimension` of the layer next to the ground."""
    coordinate = field[dimension]
    levels = coordinate.to_numpy()
    units = _get_text(coordinate, "units").lower()
    direction = _get_text(coordinate, "positive")
    # In HYSPLIT's NetCDF output level 0 is deposition, whereas in CAMS it is the air at the ground.
    may_be_hysplit = units in _METER_UNITS and not _get_text(field, "standard_name")
    if may_be_hysplit and (dimension == "levels" or (len(levels) > 1 and not _get_text(field, "units"))):
        if not (levels > 0).any():
            raise GridError(DEPOSITION_ONLY_MESSAGE)
        return int(np.argmin(np.where(levels > 0, levels, np.inf)))
    if len(levels) == 1:
        return 0
    if direction == "down" or units in _PRESSURE_UNITS:
        return int(np.argmax(levels))
    is_vertical = _VERTICAL_DIMENSION.fullmatch(str(dimension).lower())
    is_sigma = is_vertical and levels.dtype.kind == "f" and ((levels > 0) & (levels <= 1)).all()
    labels = f"{dimension} {_get_text(coordinate, 'standard_name')} {_get_text(coordinate, 'long_name')}".lower()
    if not direction and units not in (*_METER_UNITS, "km") and (is_sigma or _TOP_DOWN_LEVELS.search(labels)):
        return int(np.argmax(levels))
    if direction == "up" or is_vertical:
        return int(np.argmin(levels))
    raise GridError(f'its field also varies along "{dimension}", which is not a height. Supply one run per file')


def _normalize_time_units(variable: xr.Variable) -> None:
    """Rewrite the time units of AirFireModeling and CAMS Europe in CF's syntax, in place."""
    units = _get_text(variable, "units")
    if " from " in units:
        variable.attrs["units"] = units.replace(" from ", " since ")
    elif " since " not in units and (match := _CAMS_EUROPE_TIME.fullmatch(_get_text(variable, "long_name"))):
        variable.attrs["units"] = f"{units} since {'-'.join(match.groups()[1:])}"


def _has_name(variable: xr.DataArray, *names: str) -> bool:
    return (_get_text(variable, "standard_name") or str(variable.name).lower()) in names


def _read_time_axis(
    dataset: xr.Dataset, field: xr.DataArray, stamp: TimestampPosition | None
) -> tuple[Hashable | None, Periods, pd.Timestamp | None]:
    """Return the field's time dimension if it has one, its periods, and the run's start if the file states it."""
    if "Times" in dataset.variables and dataset["Times"].dtype.kind in "SUO":  # WRF's snapshots
        times = _parse_wrf_times(dataset["Times"])
        periods = Periods.infer(times, stamp) if stamp else Periods.from_snapshots(times)
        return next(iter(dataset["Times"].dims), None), periods, None

    coordinates = [
        dataset[name] for name, variable in dataset.variables.items() if set(variable.dims) <= set(field.dims)
    ]
    dates = [variable for variable in coordinates if " since " in _get_text(variable, "units").lower()]
    references = [variable for variable in dates if _has_name(variable, *_REFERENCE_TIME_NAMES)]
    reference_times = _decode_times(references[0]).unique() if references else pd.DatetimeIndex([])
    if len(reference_times) > 1:
        raise GridError(f"it contains {len(reference_times)} runs. Supply one run per file")
    reference_time = reference_times[0] if len(reference_times) else None
    valid_times = [variable for variable in dates if not _has_name(variable, *_REFERENCE_TIME_NAMES)]
    leads = [variable for variable in coordinates if _has_name(variable, "forecast_period", "step", "leadtime")]
    if valid_times:
        coordinate = max(
            valid_times, key=lambda time: (time.name == "valid_time", _has_name(time, "time"), time.name in field.dims)
        )
        times = _decode_times(coordinate)
        if (match := _CAMS_EUROPE_TIME.fullmatch(_get_text(coordinate, "long_name"))) and match[1] == "FORECAST":
            reference_time = pd.Timestamp("-".join(match.groups()[1:]))
    elif leads and reference_time is not None:
        coordinate = leads[0]
        times = _decode_times(coordinate.assign_attrs(units=f"{_get_text(coordinate, 'units')} since {reference_time}"))
    else:
        raise GridError('its times cannot be read. Give it valid times with units like "hours since 2015-08-22"')

    dimensions = [dim for dim in coordinate.dims if coordinate.sizes[dim] != 1] or list(coordinate.dims)
    time_dimension = next(iter(dimensions), None)
    if len(times) != coordinate.sizes.get(time_dimension, 1):
        raise GridError("it contains several runs. Supply one run per file")
    return time_dimension, _read_periods(dataset, field, coordinate, times, stamp), reference_time


def _parse_wrf_times(variable: xr.DataArray) -> pd.DatetimeIndex:
    labels = np.atleast_1d(variable.to_numpy().astype(str))  # strings, or arrays of characters
    return pd.DatetimeIndex(["".join(label).replace("_", "T") for label in labels]).round("min")


def _read_periods(
    dataset: xr.Dataset,
    field: xr.DataArray,
    coordinate: xr.DataArray,
    times: pd.DatetimeIndex,
    stamp: TimestampPosition | None,
) -> Periods:
    if _SNAPSHOT_METHOD.search(_get_text(field, "cell_methods")) or _get_text(field, "GRIB_stepType") == "instant":
        return Periods.from_snapshots(times)
    bounds_name = _get_text(coordinate, "bounds")
    if bounds_name in dataset.variables and " since " in _get_text(coordinate, "units"):
        bounds = _decode_times(dataset[bounds_name].assign_attrs(coordinate.attrs | dataset[bounds_name].attrs))
        if len(bounds) == 2 * len(times) and (bounds[1::2] > bounds[::2]).all():
            return Periods.from_bounds(bounds[::2], bounds[1::2], "end" if times.equals(bounds[1::2]) else "start")
    return Periods.infer(times, stamp)


def _decode_times(variable: xr.DataArray) -> pd.DatetimeIndex:
    """Return a variable's values, flattened and rounded to minutes. Dates of any CF calendar are taken as written."""
    values = variable.to_numpy().ravel()
    if not (np.abs(values.astype(float)) < 9e18).all():
        raise GridError("some hours have no time stamp, so the file is incomplete. Download it again")
    attributes = {name: _get_text(variable, name) for name in ("units", "calendar") if _get_text(variable, name)}
    try:
        with warnings.catch_warnings(action="ignore"):
            dates = xr.decode_cf(xr.Dataset({"dates": ("step", values, attributes)}))["dates"].to_numpy()
        times = pd.DatetimeIndex([date.isoformat() for date in dates] if dates.dtype == object else dates)
        return times.as_unit("ns").round("min")
    except ValueError, OverflowError:
        raise GridError(
            f"its times, in {attributes.get('units')!r}, cannot be read as real dates. "
            'Give them units like "hours since 2015-08-22"'
        ) from None
