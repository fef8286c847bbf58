"""Models-3 I/O API NetCDF, as CMAQ and BlueSky write it.

The layout is shared but the conventions differ. CMAQ's origin is the first cell's corner, and it stamps a mean with its
start. BlueSky's origin is that cell's center, and it stamps the end.
"""

import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
lazy import xarray as xr
lazy from pyproj import Proj

from smokecal.configs.feeds import GridOptions
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.forecasts.errors import GridError, check_size
from smokecal.ingest.forecasts.mesh import Mesh, build_regular_axis
from smokecal.ingest.forecasts.source import GridSource, Periods, select_variable

_DIMENSIONS = ("TSTEP", "LAY", "ROW", "COL")
_LATITUDE_LONGITUDE_GDTYP = 1
_PROJECTIONS_BY_GDTYP = {
    2: "+proj=lcc +lat_1={P_ALP} +lat_2={P_BET} +lat_0={YCENT}",
    6: "+proj=stere +lat_0={pole} +lat_ts={P_BET}",
    7: "+proj=merc +lat_ts={P_ALP}",
    9: "+proj=aea +lat_1={P_ALP} +lat_2={P_BET} +lat_0={YCENT}",
}
_CMAQ_SIGNATURE = re.compile(r"cmaq|cctm|conc\b|elmo|combine|concentration file output")
_EARTH_RADIUS_METERS = 6370000  # WRF's and CMAQ's sphere, which the file does not state


def is_ioapi(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` has the I/O API layout."""
    return "GDTYP" in dataset.attrs and "TFLAG" in dataset.variables


def read_ioapi(dataset: xr.Dataset, options: GridOptions) -> GridSource:
    """Return the first layer of one variable of a CMAQ or BlueSky dataset."""
    check_size(1, dataset.sizes["ROW"], dataset.sizes["COL"])
    variables = tuple(str(name) for name, variable in dataset.variables.items() if variable.dims == _DIMENSIONS)
    name = select_variable(variables, options.variable)
    field = dataset.variables[name]
    is_bluesky = _is_bluesky(dataset, options)
    return GridSource(
        format="bluesky" if is_bluesky else "ioapi",
        variable=name,
        variables=variables,
        units=str(field.attrs.get("units", "")),
        mesh=_read_mesh(dataset, is_bluesky),
        periods=_read_periods(dataset, options, is_bluesky),
        read_field=lambda step: field[step, 0].load().to_numpy(),
        descriptions=tuple(str(field.attrs.get(key, "")) for key in ("long_name", "var_desc")),
    )


def _join_attributes(dataset: xr.Dataset, *names: str) -> str:
    return " ".join(str(dataset.attrs.get(name, "")) for name in names).lower()


def _is_midpoint_at(dataset: xr.Dataset, axis: str, cell_count: float) -> bool:
    """Return whether the stated midpoint of `axis`, "X" or "Y", lies `cell_count` cells from the origin."""
    origin, step, midpoint = (float(dataset.attrs.get(axis + name, np.nan)) for name in ("ORIG", "CELL", "CENT"))
    return abs(origin + cell_count * step - midpoint) < 0.05 * step


def _is_bluesky(dataset: xr.Dataset, options: GridOptions) -> bool:
    if dataset.attrs["GDTYP"] != _LATITUDE_LONGITUDE_GDTYP:
        return False
    program = _join_attributes(dataset, "UPNAM", "GDNAM")
    for signature in (program, _join_attributes(dataset, "FILEDESC")):
        if "hysplit" in signature:
            return True
        if options.format == "ioapi" or _CMAQ_SIGNATURE.search(signature):
            return False
    has_centered_origin = _is_midpoint_at(dataset, "X", (dataset.sizes["COL"] - 1) / 2)
    return has_centered_origin or (not program.strip() and options.format == "bluesky")


def _read_mesh(dataset: xr.Dataset, is_bluesky: bool) -> Mesh:
    attributes = dataset.attrs

    def build_axis(axis: str, size: int) -> np.ndarray:
        step = float(attributes[f"{axis}CELL"])
        is_corner = not is_bluesky or _is_midpoint_at(dataset, axis, size / 2)
        return build_regular_axis(float(attributes[f"{axis}ORIG"]) + is_corner * step / 2, step, size)

    y = build_axis("Y", dataset.sizes["ROW"])
    x = build_axis("X", dataset.sizes["COL"])
    grid_type = int(attributes["GDTYP"])
    if grid_type == _LATITUDE_LONGITUDE_GDTYP:
        return Mesh(y, x)
    if grid_type not in _PROJECTIONS_BY_GDTYP:
        raise GridError(
            f"its projection (GDTYP {grid_type}) is not Lambert, polar stereographic, equatorial Mercator or Albers. "
            "Regrid it to one of those, or to latitude and longitude"
        )
    projection = _PROJECTIONS_BY_GDTYP[grid_type].format_map({**attributes, "pole": 90 * attributes["P_ALP"]})
    crs = f"{projection} +lon_0={attributes['P_GAM']} +R={_EARTH_RADIUS_METERS}"
    x_offset, y_offset = Proj(crs)(attributes["XCENT"], attributes["YCENT"])
    return Mesh(y + y_offset, x + x_offset, crs)


def _read_periods(dataset: xr.Dataset, options: GridOptions, is_bluesky: bool) -> Periods:
    """Return the periods. CMAQ's FILEDESC states whether values are averages, and which end is stamped."""
    times = _read_times(dataset)
    length = pd.Timedelta(_parse_hhmmss(int(dataset.attrs["TSTEP"])) or HOUR)
    if is_bluesky:
        return Periods.from_stamps(times, "end", length)
    description = _join_attributes(dataset, "FILEDESC")
    is_instantaneous = re.search("instantaneous|concentration file output", description) and "averag" not in description
    if is_instantaneous and options.stamp is None:
        return Periods.from_snapshots(times)
    return Periods.from_stamps(
        times, options.stamp or ("end" if "represents ending" in description else "start"), length
    )


def _read_times(dataset: xr.Dataset) -> pd.DatetimeIndex:
    flags = np.nan_to_num(dataset["TFLAG"].to_numpy()[:, 0]).astype(int).tolist()  # (YYYYDDD, HHMMSS) by step
    if len(flags) == 1 and flags[0][0] <= 0:
        flags = [[int(dataset.attrs["SDATE"]), int(dataset.attrs["STIME"])]]
        if flags[0][0] <= 0 and not dataset.attrs["TSTEP"]:
            raise GridError("it is a time-independent file, such as a mask. Name the model's concentration file")
    if any(day <= 0 for day, _ in flags):
        raise GridError("some hours have no time stamp, so it is incomplete or not a forecast. Download it again")
    return pd.DatetimeIndex([datetime.strptime(str(day), "%Y%j") + _parse_hhmmss(time) for day, time in flags])


def _parse_hhmmss(hhmmss: int) -> timedelta:
    return timedelta(hours=hhmmss // 10000, minutes=hhmmss // 100 % 100, seconds=hhmmss % 100)
