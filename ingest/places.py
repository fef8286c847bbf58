"""Readers of users' places and zones: tables of points, and vector files in any format that GDAL reads."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import geopandas as gpd
lazy from pyogrio.errors import DataLayerError, DataSourceError
lazy from pyproj.exceptions import ProjError
lazy from shapely.errors import ShapelyError

from smokecal.configs.base import sanitize_text
from smokecal.configs.errors import InputError, ProductWarning
from smokecal.ingest.tables.reader import read_table
from smokecal.ingest.tables.values import (
    concatenate_columns,
    filter_headings,
    find_column,
    find_coordinate_column,
    get_source,
    normalize_labels,
    parse_numbers,
    parse_positions,
    raise_for_invalid_rows,
    require_column,
    split_subheadings,
    to_text,
)

VERSION = 2  # incremented when an unchanged file would be read differently
ALL_GROUP_ID = "all"  # reserved for the group of all places
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".xlsx", ".parquet"}
_POINT_NAME_HEADINGS = ("name", "place", "town", "city", "location", "place name", "site name", "site", "label")
_SHAPE_NAME_HEADINGS = ("name", "namelsad", "place", "town", "city", "zone", "county", "site", "label", "title")
# The patterns apply to simplified headings. The Census Bureau appends a vintage, as in GEOID20.
_CENSUS_ID_HEADINGS = (r"geoid(\d\d)*", r"geoidfq(\d\d)?|gisjoin|dguid", r"(tract|county|blockgroup)?fips(code)?")
_OTHER_ID_HEADING = r".*(id|code|cd|fips)\d*|zcta5?(ce)?\d*|zip|(census)?tract"
_CENSUS_ID_PARTS = {"statefp": 2, "countyfp": 3, "tractce": 6, "blockce": 4, "blkgrpce": 1}
_POPULATION_HEADING = (
    r"(e|est|estimated|tot|total|census|resident)*(population|pop|persons|people|residents)(tot|total|count|est|estimate)*"
    r"(\d\d|100|(19|20)\d\d)?|p1001n|p0010001|b01003001e|b01003e001"  # the last four are Census table cells
)


class _PointTable(NamedTuple):
    """The rows of a file of places, with the id and the position in degrees of each."""

    table: pd.DataFrame
    name_column: str | None
    ids: pd.Series
    latitude: np.ndarray
    longitude: np.ndarray


def read_places(source: Path | pd.DataFrame, *, weights: bool = False) -> tuple[pd.DataFrame, list[ProductWarning]]:
    """Read points from a table, or a representative point for each shape of a vector file.

    Parameters
    ----------
    source
        The file, or a table in memory. All kinds name their columns in the same way.
    weights
        Whether to read the columns of population and group, if the file has them.

    Returns
    -------
    places
        `id`, `name`, `latitude` and `longitude`, and optionally `population` and `group`. Ids are unique.
    warnings
        About renumbered ids, and about a column of weights that is not used.
    """
    if isinstance(source, pd.DataFrame) or _is_table(source):
        table, name_column, ids, latitude, longitude = _read_point_table(source)
    else:
        table, name_column, ids, latitude, longitude = _read_shape_points(source)
    label_column = name_column or str(ids.name)
    names = to_text(table[name_column]).fillna(ids) if name_column else ids
    raise_for_invalid_rows(table, label_column, names.isna(), "should name the place. Fill it in, or delete the row.")
    problem = "has no latitude or longitude. Fill them in, or delete the row."
    raise_for_invalid_rows(table, label_column, np.isnan(latitude + longitude), problem)
    places = pd.DataFrame({"id": ids.fillna(names), "name": names}).map(sanitize_text).astype(str)
    places = places.assign(latitude=latitude, longitude=longitude)

    warnings = []
    if weights:
        places = places.assign(**_parse_weights(table))
        unused_columns = filter_headings(table.columns, r".*(population|weight).*|pop.*")
        if "population" not in places and unused_columns:
            message = f'{get_source(table)}: "{unused_columns[0]}" is not used.'
            warnings.append(ProductWarning(message, 'To weight by it, rename it to "population".'))
    places, id_warnings = _number_repeated_ids(places.drop_duplicates(), get_source(table))
    return places, warnings + id_warnings


def read_features(path: Path, name_column: str | None = None) -> gpd.GeoSeries:
    """Return a vector file's shapes in longitude and latitude, indexed by name.

    Shapes that share a name but have different Census ids, such as counties of two states, get that id in parentheses.
    """
    table, shapes = _read_vector_file(path)
    column = find_column(table, name_column) if name_column else _find_shape_name_column(table)
    if column is None:
        raise InputError(
            f"{path} has no column {name_column or 'name'!r} to name its shapes; it has "
            f"{', '.join(table.columns) or 'none'}. Add one or, for zones, set `zone_name` under [output]."
        )
    names = to_text(table[column]).fillna("").map(sanitize_text)
    if (names == "").any():
        raise InputError(f"{path}: shape {names.eq('').argmax() + 1} has no {column!r}. Give every shape a name.")
    if not name_column and (ids := _find_census_ids(table)) is not None:
        names = names.mask(ids.groupby(names).transform("nunique") > 1, names + " (" + ids.fillna("") + ")")
    return shapes.set_axis(names.tolist())


def _read_point_table(source: Path | pd.DataFrame) -> _PointTable:
    table = read_table(source)
    position_columns = _find_position_columns(table)
    _, table = split_subheadings(table, *position_columns)
    if table.empty:
        raise InputError(f"{get_source(table)}: the table has no rows. Add one for each place.")
    latitude, longitude = parse_positions(table, *position_columns)
    name_column = find_column(table, *_POINT_NAME_HEADINGS, *filter_headings(table.columns, r"name(lsad)?\d*"))
    return _PointTable(table, name_column, _find_ids(table, name_column, prefer_census=False), latitude, longitude)


def _read_shape_points(path: Path) -> _PointTable:
    table, shapes = _read_vector_file(path)
    points = shapes.representative_point()
    name_column = _find_shape_name_column(table)
    ids = _find_ids(table, name_column, prefer_census=True)  # GDAL presents a feature's row number as "id"
    return _PointTable(table, name_column, ids, points.y.to_numpy().round(5), points.x.to_numpy().round(5))


def _number_repeated_ids(places: pd.DataFrame, label: str) -> tuple[pd.DataFrame, list[ProductWarning]]:
    """Return `places` with " (2)", " (3)" and so on appended to repeated ids, and a warning if there are any."""
    ids = places["id"]
    occurrences = ids.groupby(ids).cumcount() + 1
    is_repeat = occurrences > 1
    if not is_repeat.any():
        return places, []
    warning = ProductWarning(
        f'{label}: {is_repeat.sum()} ids repeat an earlier one, and are numbered like "{ids[is_repeat].iloc[0]} (2)".',
        'Add a column "id" of unique values to join the results to this file.',
    )
    return places.assign(id=ids.mask(is_repeat, ids + " (" + occurrences.astype(str) + ")")), [warning]


def _is_table(path: Path) -> bool:
    """Return whether the suffix of the file, or of the only file in a zip, is that of a table."""
    names = [path.name]
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names += archive.namelist() if len(archive.namelist()) == 1 else []
    return any(_TABLE_SUFFIXES & set(Path(name.lower()).suffixes) for name in names)


def _read_vector_file(path: Path) -> tuple[pd.DataFrame, gpd.GeoSeries]:
    """Return the attributes, indexed by feature number from 1, and the valid shapes in WGS 84."""
    try:
        layers = gpd.list_layers(path).dropna()["name"].tolist()
        if len(layers) > 1:
            raise InputError(f"{path} contains several layers ({', '.join(layers)}). Save the one you want by itself.")
        frame = gpd.read_file(path, layer=layers[0]) if layers else None
    except (DataSourceError, DataLayerError, ShapelyError, UnicodeError) as error:
        raise InputError(
            f"{path} cannot be read as a vector file ({error}). Save it as GeoJSON, a GeoPackage or a shapefile."
        ) from error
    if frame is not None:
        frame = frame[~(frame.geometry.isna() | frame.geometry.is_empty)]
    if frame is None or frame.empty:
        raise InputError(f"{path} contains no shapes. Name a file of points or polygons, or save places as CSV.")
    if frame.crs is None:
        raise InputError(f"{path} does not state its coordinate system. Assign one; a shapefile needs its .prj file.")
    try:
        shapes = frame.geometry.force_2d().to_crs(4326)
    except ProjError as error:
        raise InputError(f"{path} has a coordinate system that is not on the globe. Save it in WGS 84.") from error
    if not (np.abs(shapes.bounds.to_numpy()) <= [360, 90, 360, 90]).all():
        raise InputError(f"{path} has coordinates that do not fit its stated system, {frame.crs.name}. Correct that.")
    attributes = pd.DataFrame(frame.drop(columns=frame.geometry.name))
    line_numbers = range(2, len(frame) + 2)  # as from `read_table`, which drops the rows that have no attribute
    table = read_table(attributes).reindex(line_numbers).set_axis(frame.index + 1)
    table.attrs["source"] = str(path)
    return table, shapes.make_valid()


def _find_shape_name_column(table: pd.DataFrame) -> str | None:
    return find_column(table, *_SHAPE_NAME_HEADINGS, *filter_headings(table.columns, ".*name.*"))


def _find_position_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of latitude and longitude, which a table exported from a GIS may head Y and X."""
    return [
        find_coordinate_column(table, name) or require_column(table, name, axis, f"point {axis}", f"{axis} coord")
        for name, axis in (("latitude", "y"), ("longitude", "x"))
    ]


def _find_ids(table: pd.DataFrame, name_column: str | None, *, prefer_census: bool) -> pd.Series:
    """Return each row's id: `id` or the Census id, else unique names, else another unique code, else the names."""
    id_column = find_column(table, "id")
    unprefixed_ids = to_text(table[id_column]) if id_column else None
    census_ids = _find_census_ids(table)
    for ids in (census_ids, unprefixed_ids) if prefer_census else (unprefixed_ids, census_ids):
        if ids is not None:
            return ids
    columns = list(filter(None, [name_column, *filter_headings(table.columns, _OTHER_ID_HEADING)]))
    if not columns:
        raise InputError(
            f'{get_source(table)}: no column is headed "id", "GEOID" or "name"; the headings are '
            f"{', '.join(table.columns[:12])}. Add one to identify the places."
        )
    rows = table.drop_duplicates()
    unique_columns = [name for name in columns if rows[name].nunique() == len(rows)]
    return to_text(table[(unique_columns or columns)[0]])


def _find_census_ids(table: pd.DataFrame) -> pd.Series | None:
    """Return the GEOID or a similar id, or compose it from the state, county, tract and block (group) codes."""
    for pattern in _CENSUS_ID_HEADINGS:
        if columns := filter_headings(table.columns, pattern):
            ids = to_text(table[columns[0]])
            problem = "has lost digits in a spreadsheet. Format the column as text, and export the file again."
            raise_for_invalid_rows(table, columns[0], ids.str.fullmatch(r"\d[.,]\d+[eE]\+\d+"), problem)
            if pattern != _CENSUS_ID_HEADINGS[-1] or ids.is_unique:  # a FIPS code may be that of the enclosing county
                return ids
    parts = {part: filter_headings(table.columns, rf"{part}(\d\d)?") for part in _CENSUS_ID_PARTS}
    if not (parts["statefp"] and parts["countyfp"]):
        return None
    if parts["blockce"]:  # its first digit is the block group
        del parts["blkgrpce"]
    widths = {columns[0]: _CENSUS_ID_PARTS[part] for part, columns in parts.items() if columns}
    ids = concatenate_columns(table, widths).astype(str).rename(next(iter(widths)))
    return ids if parts["tractce"] or ids.is_unique else None


def _parse_weights(table: pd.DataFrame) -> dict[str, np.ndarray | pd.Series]:
    """Return the columns `population` and `group`, of those that `table` has."""
    weights: dict[str, np.ndarray | pd.Series] = {}
    column = find_column(table, "population", "weight", "weights", "people", "pop")
    if column is None and (candidates := filter_headings(table.columns, _POPULATION_HEADING)):
        if len(candidates) > 1:
            raise InputError(
                f'{get_source(table)}: "{candidates[0]}" and "{candidates[1]}" may both be the population. '
                'Rename the one to weight by to "population".'
            )
        column = candidates[0]
    if column:
        may_be_fractional = column.lower().startswith("weight")
        counts = parse_numbers(table, column, grouping=None if may_be_fractional else True)
        raise_for_invalid_rows(table, column, ~(counts >= 0), "should be a number of people. Write 0 for none.")
        weights["population"] = counts
    if column := find_column(table, "group", "groups", "group name", "group id"):
        groups = normalize_labels(to_text(table[column]).dropna().map(sanitize_text).astype(str)).reindex(table.index)
        problem = "is the name reserved for all the places. Rename that group."
        raise_for_invalid_rows(table, column, groups == ALL_GROUP_ID, problem)
        weights["group"] = groups
    return weights
