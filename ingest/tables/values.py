"""Access to a table's columns and cells, in the notations that spreadsheets and loggers write.

The module has four parts: column lookup by heading; cells as text, and errors that name a cell; numbers and positions;
and timestamps.
"""

import datetime as dt
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import DateOrder
from smokecal.configs.timestamps import DAY, HOUR

type Timezone = str | dt.tzinfo

TEXT_DTYPE = pd.StringDtype("pyarrow", np.nan)
DUPLICATE_HEADER_SUFFIX = "\u200b"  # appended once for each earlier column with the same heading
_MAX_LISTED_HEADINGS = 12
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ANNOTATION = re.compile(r"(?i)[(\[].*|//.*|[ _][numµμ]g[ _/.]?m.?[3³]$")

_COORDINATE_HEADINGS = {
    "latitude": ("latitude", "lat", "site latitude"),
    "longitude": ("longitude", "lon", "long", "lng", "site longitude"),
}
_COORDINATE_SUFFIX = r"(dd|deg(rees)?|wgs84|nad83|\d\d)?"
_COORDINATE_PREFIX = r"(intpt|geo|gps|location|station|site|monitor|sensor|coordinates|cent(roid|er|re)|decimal)?"

_MAX_SUBHEADING_ROWS = 3
_MISSING_NUMBER = re.compile(
    r"n/?a|n\.a\.|nan|null|none|nil|missing|n/?d|no data|[-.?\u2013\u2014]+|#[a-z/0]+[!?]?", re.IGNORECASE
)
_MISSING_LABELS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")  # "none" may be a category
_NUMBER_TRANSLATION = str.maketrans({"\u2212": "-", "\u2013": "-", "°": None, "'": None, "\u2019": None})
_GROUPING_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}\b)")
_GROUPED_NUMBER = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d)[^{mark}]*") for mark in ",."}
_OTHER_MARK = {",": ".", ".": ","}
_AMBIGUITY_ERRORS = {
    ",": "could have a decimal comma or a thousands comma. Write numbers like 1234.5.",
    ".": "could have a thousands point, as other columns have decimal commas. Remove it.",
}

_YEAR_LAST = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d\d)(?!\d)(.*)")
_COMPLETE_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|^\d{8}|[A-Z]{3}\D*\d\d?\D+\d{4}|\d\W*[A-Z]{3,9}\W+\d\d")
_ZONE = r"Z|UTC|GMT|(?:[ECMP]|AK)[SD]T|(?:UTC|GMT)? ?[-+]\d\d?(?::?\d\d)?"
_TIME_WITH_ZONE = re.compile(rf"(.*[T ]\d[\d:.,]*(?: ?[AP]M)?) ?({_ZONE})")
_ISO_TIMESTAMP = re.compile(r"(\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d(?::\d\d)?)(Z|[-+]\d\d:\d\d)?")
_HOUR_24 = re.compile(r"(?<=[T ])24(?=:00|00$|$)")
_CLOCK = re.compile(r"(\d\d?)(?:\.0+|:?([0-5]\d)(?::([0-5]\d)(?:\.\d+)?)?)? ?(?:(?P<meridiem>[AP])\.?M\.?)?")
_YYMMDDHHMM = re.compile(r"\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-4])[0-5]\d")
_YYYYMMDDHH = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-4])")
_STANDARD_OFFSET_HOURS = {"E": -5, "C": -6, "M": -7, "P": -8, "AK": -9}
_SPREADSHEET_EPOCH = pd.Timestamp("1899-12-30")
_MAX_OFFSET = pd.Timedelta(hours=14)


@lru_cache(maxsize=2**14)
def simplify_heading(heading: str) -> str:
    """Return `heading` in lower case, without spaces, punctuation and subscript tags."""
    return re.sub(r"</?su[bp]>|[\W_]", "", heading.casefold())


@lru_cache(maxsize=2**14)
def strip_annotation(heading: str) -> str:
    """Return the simplified `heading` without its unit, bracketed remark or "//" translation."""
    return simplify_heading(_ANNOTATION.sub("", heading))


def split_words(text: str) -> list[str]:
    """Return the lower-case words and numbers of `text`: "geoLat_1h" gives ["geo", "lat", "1", "h"]."""
    return [word.lower() for word in _WORD.findall(text)]


def match_heading(headings: Iterable[str], *names: str) -> str | None:
    """Return the heading that matches the first of `names` to have one, or None.

    For each name, an exact match is preferred to a simplified one, and that to one without its annotation.
    """
    headings = list(headings)
    for name in names:
        if name in headings:
            return name
        simplified = simplify_heading(name)
        for normalize in (simplify_heading, strip_annotation):
            if match := next((heading for heading in headings if normalize(heading) == simplified), None):
                return match
    return None


def filter_headings(headings: Iterable[str], pattern: str) -> list[str]:
    """Return the distinct headings that match `pattern` in full once simplified and stripped of annotations."""
    return [
        heading
        for heading in headings
        if DUPLICATE_HEADER_SUFFIX not in heading and re.fullmatch(pattern, strip_annotation(heading))
    ]


def find_column(table: pd.DataFrame, *names: str) -> str | None:
    """Return the column for the first of `names` that matches, ignoring case, spacing and unit, or None."""
    column = match_heading(table.columns, *names)
    if column is not None:
        raise_for_duplicate_column(table, column)
    return column


def require_column(table: pd.DataFrame, *names: str, remedy: str = "") -> str:
    """Return `find_column(table, *names)`, or raise an InputError that lists the headings and ends in `remedy`."""
    if (column := find_column(table, *names)) is not None:
        return column
    headings = ", ".join(heading[:40] for heading in table.columns[:_MAX_LISTED_HEADINGS])
    if len(table.columns) > _MAX_LISTED_HEADINGS:
        headings += ", ..."
    if not remedy:
        similar = get_close_matches(names[0], list(table.columns), 1)
        remedy = f'Did you mean "{similar[0]}"?' if similar else "Add it, or rename the column that contains it."
    raise InputError(f'{get_source(table)}: no column is headed "{names[0]}"; the headings are {headings}. {remedy}')


def find_adjacent_column(table: pd.DataFrame, value_column: str, *names: str) -> str | None:
    """Return the column, such as a unit or a flag, that describes `value_column`, or None.

    If the heading is repeated for several pollutants, the column must be one of the two after `value_column`.
    """
    column = match_heading(table.columns, *names)
    if column is None or column + DUPLICATE_HEADER_SUFFIX not in table.columns:
        return column
    following = table.columns[table.columns.get_loc(value_column) + 1 :][:2]
    return next((heading for heading in following if heading.rstrip(DUPLICATE_HEADER_SUFFIX) == column), None)


def format_cell(cell: object) -> str:
    """Return a typed cell as a spreadsheet displays it: 7.0 as "7", and a duration of one day as "24:00"."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, dt.timedelta):
        return "{}:{:02}".format(*divmod(round(cell.total_seconds() / 60), 60))
    return str(cell)


def factorize_text(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's code, which is -1 for an empty cell, and the distinct cells as text."""
    codes, cells = pd.factorize(column)
    is_text = isinstance(column.dtype, pd.StringDtype)
    return codes, cells.tolist() if is_text else list(map(format_cell, cells.tolist()))


def to_text(column: pd.Series) -> pd.Series:
    """Return a column of ids or labels as text, whichever type the source gave it. Empty cells stay NaN."""
    if isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype):
        return column
    codes, cells = factorize_text(column)
    return pd.Series(pd.array(cells, TEXT_DTYPE).take(codes, allow_fill=True), column.index, name=column.name)


def match_cells(column: pd.Series, pattern: str) -> np.ndarray:
    """Return a mask of the cells that match `pattern` in full, ignoring case. An empty cell is matched as ""."""
    codes, cells = factorize_text(column)
    expression = re.compile(pattern, re.IGNORECASE | re.DOTALL)
    return np.array([expression.fullmatch(cell) is not None for cell in (*cells, "")])[codes]


def normalize_labels(labels: pd.Series, *keys: np.ndarray) -> pd.Series:
    """Return `labels` as text, with the modal spelling for those that differ only in case or a final full stop.

    Labels are merged only between rows that also agree in all of `keys`.
    """
    labels = to_text(labels)
    if _fold_spelling(labels.drop_duplicates()).is_unique:
        return labels
    groupers = [_fold_spelling(labels), *keys]
    # A column of ids has as many groups as rows, so only the groups with several spellings are visited.
    is_varied = labels.groupby(groupers, dropna=False).transform("nunique").to_numpy() > 1
    groups = labels[is_varied].groupby([grouper[is_varied] for grouper in groupers], dropna=False)
    return labels.mask(is_varied, groups.transform(lambda spellings: spellings.mode().iloc[0]))


def _fold_spelling(labels: pd.Series) -> pd.Series:
    return labels.astype(str).str.normalize("NFKC").str.casefold().str.rstrip(".")


def concatenate_columns(table: pd.DataFrame, widths: dict[str, int], separator: str = "") -> pd.Series:
    """Return the columns in `widths` joined as categorical text, each padded with zeros to its width."""
    parts = pd.DataFrame({column: to_text(table[column]).fillna("").array for column in widths})
    # Equal rows are usually adjacent, so the text is built once for each run of them.
    is_first = (parts != parts.shift()).any(axis="columns").to_numpy()
    first, *others = (
        parts[column][is_first].str.removesuffix(".0").str.zfill(width) for column, width in widths.items()
    )
    labels = pd.Categorical(first.str.cat(others, separator))
    return pd.Series(labels[np.cumsum(is_first) - 1], table.index)


def get_source(table: pd.DataFrame) -> str:
    """Return the name of the file that `table` was read from, for messages."""
    return table.attrs.get("source", "the table")


def raise_for_duplicate_column(table: pd.DataFrame, column: str) -> None:
    """Raise an InputError if another column has the heading `column`."""
    if column + DUPLICATE_HEADER_SUFFIX in table.columns:
        raise InputError(f'{get_source(table)}: two columns are headed "{column}". Rename or remove one.')


def raise_for_invalid_rows(
    table: pd.DataFrame,
    column: str,
    is_invalid: np.ndarray | pd.Series,
    problem: str,
    error_type: type[InputError] = InputError,
) -> None:
    """Raise `error_type` for the first row where `is_invalid` is true: its line and cell, followed by `problem`."""
    rows = np.flatnonzero(is_invalid)
    if len(rows):
        cell = table[column].iloc[rows[0]]
        text = "an empty cell" if pd.isna(cell) else repr(format_cell(cell)[:60])
        raise error_type(f'{get_source(table)}, line {table.index[rows[0]]}: {text} under "{column}" {problem}')


def parse_numbers(table: pd.DataFrame, column: str, *, grouping: bool | None = None) -> np.ndarray:
    """Return a column as floats, with NaN for empty cells and for markers such as NA.

    Parameters
    ----------
    table, column
        The cells. Their decimal mark may be a point or a comma, and is inferred from the column and then the table.
    grouping
        Whether the mark in a cell such as "1,234" or "1.234" groups thousands, if the table leaves that ambiguous:
        True for counts, and False for values that cannot reach 1,000. With None, such a cell is an InputError.
    """
    if table[column].dtype.kind in "iuf":
        numbers = table[column].to_numpy(float, na_value=np.nan, copy=True)
    else:
        numbers = _parse_number_text(table, column, grouping)
    raise_for_invalid_rows(table, column, np.isinf(numbers), "is not a number. Correct it, or leave the cell empty.")
    return numbers


def convert_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its numeric columns as floats and the others as labels.

    A column in which over 80% of the cells are numbers is numeric, and any other cell in it is an InputError.
    """
    converted = table.copy()
    for column in table:
        raise_for_duplicate_column(table, column)
        try:
            converted[column] = parse_numbers(table, column)
        except InputError:
            labels = to_text(table[column]).dropna()
            labels = labels[~labels.isin(_MISSING_LABELS)]
            if labels.str.fullmatch(r"[-+]?[\d,]*\.?\d*([eE][-+]?\d+)?").mean() > 0.8:
                raise
            converted[column] = normalize_labels(labels)
    return converted


def split_subheadings(table: pd.DataFrame, *columns: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the leading rows that continue the header, such as a row of units, and the data rows.

    `columns` are those of numbers or times. In a subheading row none of them has a number, and at least one has a word,
    or a dash if the row's first cell is empty.
    """
    head = table.iloc[:_MAX_SUBHEADING_ROWS]

    def match_columns(pattern: str) -> np.ndarray:
        return np.array([match_cells(head[column], pattern) for column in columns])

    has_word = match_columns(rf"(?!({_MISSING_NUMBER.pattern})$).*[a-z°].*").any(axis=0)
    has_dash = match_columns("-+").any(axis=0) & head.iloc[:, 0].isna().to_numpy()
    has_no_number = match_columns(r"\D*|.*m\W*3\W*").all(axis=0)  # the 3 of "ug/m3" is not one
    row_count = np.cumprod(has_no_number & (has_word | has_dash)).sum()
    return table.iloc[:row_count], table.iloc[row_count:]


def find_coordinate_column(table: pd.DataFrame, coordinate: str) -> str | None:
    """Return the column of "latitude" or "longitude", also under a heading such as INTPTLAT or geo.lon, or None."""
    names = _COORDINATE_HEADINGS[coordinate]
    variants = filter_headings(table.columns, f"{_COORDINATE_PREFIX}({'|'.join(names)}){_COORDINATE_SUFFIX}")
    return find_column(table, *names, *variants)


def parse_positions(
    table: pd.DataFrame, latitude_column: str | None = None, longitude_column: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's latitude and longitude (-180 to 180) in degrees, NaN where empty.

    A column that is not given is found by `find_coordinate_column`.
    """
    latitude_column = _require_coordinate_column(table, "latitude", latitude_column)
    longitude_column = _require_coordinate_column(table, "longitude", longitude_column)
    latitude = parse_numbers(table, latitude_column, grouping=False)
    longitude = parse_numbers(table, longitude_column, grouping=False)
    problem = "is not a latitude from -90 to 90. Use decimal degrees; are the columns swapped?"
    raise_for_invalid_rows(table, latitude_column, np.abs(latitude) > 90, problem)
    problem = "is not a longitude from -180 to 360. Use decimal degrees."
    raise_for_invalid_rows(table, longitude_column, (longitude < -180) | (longitude > 360), problem)
    return latitude, np.where(longitude > 180, longitude - 360, longitude)


def _require_coordinate_column(table: pd.DataFrame, coordinate: str, heading: str | None) -> str:
    return require_column(table, heading or find_coordinate_column(table, coordinate) or coordinate)


def _parse_number_text(table: pd.DataFrame, column: str, grouping: bool | None) -> np.ndarray:
    """Return a column of text, or of text and numbers, as floats. A cell that is not a number gives infinity."""
    codes, distinct = pd.factorize(table[column])
    cells = [cell if isinstance(cell, int | float) else _normalize_number(cell) for cell in distinct.tolist()]
    decimal_mark, ambiguous_mark = _infer_decimal_mark([cell for cell in cells if isinstance(cell, str)], table)
    if ambiguous_mark and grouping is None:
        is_ambiguous = [isinstance(cell, str) and ambiguous_mark in cell for cell in cells]
        raise_for_invalid_rows(table, column, np.append(is_ambiguous, False)[codes], _AMBIGUITY_ERRORS[ambiguous_mark])
    elif ambiguous_mark:
        decimal_mark = _OTHER_MARK[ambiguous_mark] if grouping else ambiguous_mark
    values = [_parse_number(cell, decimal_mark) if isinstance(cell, str) else cell for cell in cells]
    return np.array([*values, np.nan], float)[codes]


def _normalize_number(cell: object) -> str:
    return _GROUPING_SPACE.sub("", unicodedata.normalize("NFKC", str(cell)).translate(_NUMBER_TRANSLATION))


def _infer_decimal_mark(cells: list[str], table: pd.DataFrame) -> tuple[str, str | None]:
    """Return the decimal mark of `cells`, and the mark that may be either decimal or grouping, if there is one."""
    with_comma = [cell for cell in cells if "," in cell]
    with_point = [cell for cell in cells if "." in cell]
    if with_both := next((cell for cell in with_comma if "." in cell), None):
        return max(",.", key=with_both.rfind), None
    if not all(map(_GROUPED_NUMBER[","].fullmatch, with_comma)):
        return ",", None
    if with_point:
        may_group = all(map(_GROUPED_NUMBER["."].fullmatch, with_point)) and "," in _find_decimal_marks(table)
        return ".", "." if may_group else None
    if not with_comma:
        return ".", None
    marks = _find_decimal_marks(table)
    if table.attrs.get("separator") == ";":
        return ",", "," if "." in marks else None
    return ".", None if marks == {"."} else ","


def _find_decimal_marks(table: pd.DataFrame) -> set[str]:
    """Return the marks that the text in the table's first rows and columns uses as decimal marks."""
    cells = {cell for cell in table.iloc[:100, :50].to_numpy().ravel() if isinstance(cell, str)}
    default_mark = "," if table.attrs.get("separator") == ";" else "."
    marks = set()
    for cell in cells:
        if match := re.fullmatch(r"[-+]?\d+([.,])\d+", cell):
            mark = match[1]
            if mark == default_mark or not _GROUPED_NUMBER[mark].fullmatch(cell):
                marks.add(mark)
    return marks


def _parse_number(cell: str, decimal_mark: str) -> float:
    """Return the cell's value, NaN for a missing-value marker, or infinity if it is not a number."""
    grouping_mark = _OTHER_MARK[decimal_mark]
    if _GROUPED_NUMBER[grouping_mark].fullmatch(cell):
        cell = cell.replace(grouping_mark, "")
    try:
        return np.inf if "_" in cell else float(cell.replace(decimal_mark, "."))
    except ValueError:
        return np.nan if _MISSING_NUMBER.fullmatch(cell) else np.inf


class UnknownZoneError(InputError):
    """Timestamps have no UTC offset, and nothing states their time zone."""


@dataclass(frozen=True)
class WallTimes:
    """Timestamps as written, one for each row.

    Attributes
    ----------
    times
        Naive wall-clock times, to the second. 24:00 is the next day's 00:00.
    offsets
        The UTC offset that each cell states, or NaT.
    has_hour_24
        Whether any cell reads 24:00.
    """

    times: pd.DatetimeIndex
    offsets: pd.TimedeltaIndex
    has_hour_24: bool = False


def parse_times(
    table: pd.DataFrame, column: str, timezone: Timezone | None = "UTC", date_order: DateOrder | None = None
) -> pd.DatetimeIndex:
    """Return a column as naive UTC, rounded to the minute. Cells without an offset are in `timezone`."""
    return convert_to_utc(table, column, parse_wall_times(table, column, date_order), timezone).round("min")


def parse_wall_times(
    table: pd.DataFrame,
    column: str,
    date_order: DateOrder | None = None,
    default_order: DateOrder | None = None,
    *,
    strict: bool = True,
) -> WallTimes:
    """Return a column's timestamps as written.

    Parameters
    ----------
    table, column
        The cells.
    date_order
        The order in dates such as 08/09/2015. By default it is inferred from the dates.
    default_order
        The order to use if it cannot be inferred. Without it, an ambiguous date is an InputError.
    strict
        If False, a cell that is not a timestamp gives NaT and no error.
    """
    if strict:
        problem = "should contain a time. Fill it in, or delete the row."
        raise_for_invalid_rows(table, column, table[column].isna(), problem)
    if table[column].dtype.kind == "M":
        wall = _split_timestamps(pd.DatetimeIndex(table[column]))
    else:
        wall = _parse_time_text(table, column, date_order, default_order)
    is_in_range = (wall.times >= "1800") & (wall.times < "2200") & ~(abs(wall.offsets) > _MAX_OFFSET)
    times = wall.times.where(is_in_range)
    if strict:
        raise_for_invalid_rows(table, column, times.isna(), "is not a date and time. Write it like 2015-08-23 14:00.")
    return WallTimes(times.round("s"), wall.offsets, wall.has_hour_24)


def parse_clock_times(column: pd.Series) -> pd.TimedeltaIndex | None:
    """Return times of day, such as 5, 0500, 05:00 or 5 AM, as durations. Return None if any cell is something else."""
    codes, cells = factorize_text(column)
    matches = []
    for cell in cells:
        match = _CLOCK.fullmatch(cell.upper())
        if match is None:
            return None
        matches.append(match)
    # Beside 100 and 2300, the cells 0 and 30 are HHMM without their leading zeros.
    is_hhmm = any(cell.isdigit() and len(cell) > 2 for cell in cells)
    seconds = []
    for match in matches:
        hour, minute, second = (int(part or 0) for part in match.groups()[:3])
        if is_hhmm and match[0].isdigit():
            hour, minute = divmod(int(match[0]), 100)
        if match["meridiem"] and hour <= 12:
            hour = hour % 12 + 12 * (match["meridiem"] == "P")
        seconds.append(3600 * hour + 60 * minute + second)
    if not seconds or max(seconds) > DAY.total_seconds():
        return None
    return pd.TimedeltaIndex(np.array([*seconds, "NaT"], "timedelta64[s]")[codes])


def convert_to_utc(
    table: pd.DataFrame, column: str, wall: WallTimes, timezone: Timezone | None, series: np.ndarray | None = None
) -> pd.DatetimeIndex:
    """Return `wall`, which was parsed from `column`, as naive UTC.

    Times without an offset are in `timezone`, and raise UnknownZoneError if it is None. When clocks go back, the first
    occurrence of a repeated time in each of the `series` is the earlier instant.
    """
    is_naive = wall.offsets.isna()
    stated = wall.times - wall.offsets.fillna(pd.Timedelta(0))
    if timezone is None:
        problem = (
            'is in an unknown zone. Set timezone: "UTC", "Etc/GMT+8" for Pacific Standard Time all year, '
            'or "America/Los_Angeles" for clocks that change.'
        )
        raise_for_invalid_rows(table, column, is_naive, problem, UnknownZoneError)
    if timezone == "UTC" or not is_naive.any():
        return stated
    is_first = ~pd.DataFrame({"time": wall.times, "series": 0 if series is None else series}).duplicated().to_numpy()
    converted = wall.times.tz_localize(timezone, ambiguous=is_first, nonexistent="NaT").tz_convert(None)
    problem = f'never happened in {timezone}. For standard time all year, use a zone such as "Etc/GMT+8" (Pacific).'
    raise_for_invalid_rows(table, column, is_naive & converted.isna(), problem)
    return converted.where(is_naive, stated)


@lru_cache(maxsize=2**10)
def parse_utc_offset(text: str) -> dt.timedelta | None:
    """Return the offset for Z, UTC, a North American abbreviation such as PST, or a form such as UTC-8 or -08:00."""
    text = text.upper().replace(" ", "")
    if text in ("Z", "UTC", "GMT"):
        return dt.timedelta(0)
    if match := re.fullmatch(r"([ECMP]|AK)([SD])T", text):
        return dt.timedelta(hours=_STANDARD_OFFSET_HOURS[match[1]] + (match[2] == "D"))
    if match := re.fullmatch(r"(?:UTC|GMT)?([-+]?)(\d\d?)(?::?([0-5]\d))?", text):
        return (-1 if match[1] == "-" else 1) * dt.timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return None


def find_heading_timezone(heading: str) -> dt.timezone | None:
    """Return the fixed time zone that a heading names, as in "Time (PST)" or "time UTC-8", or None."""
    # CST is not accepted, because it is also China's.
    pattern = r"(UTC|GMT) ?[-+] ?(0?\d|1[0-4])(:?[0-5]\d)?\b|\b([EMP]|AK)[SD]T\b"
    match = re.search(pattern, heading.upper().replace("_", " "))
    offset = parse_utc_offset(match[0]) if match else None
    return None if offset is None else dt.timezone(offset)


def is_yymmddhhmm(column: pd.Series) -> bool:
    """Return whether ten-digit timestamps are YYMMDDhhmm, and can be neither Unix hours nor YYYYMMDDhh."""
    if column.empty or not _YYMMDDHHMM.fullmatch(str(to_text(column.iloc[:1]).iloc[0])):
        return False
    cells = factorize_text(column)[1]
    return (
        all(map(_YYMMDDHHMM.fullmatch, cells))
        and any(int(cell) % 3600 for cell in cells)
        and not all(map(_YYYYMMDDHH.fullmatch, cells))
    )


def create_missing_offsets(row_count: int) -> pd.TimedeltaIndex:
    """Return the `WallTimes.offsets` of timestamps that state no UTC offset."""
    return pd.TimedeltaIndex(np.full(row_count, "NaT", "timedelta64[s]"))


def _split_timestamps(timestamps: pd.DatetimeIndex) -> WallTimes:
    """Return typed timestamps as wall times and UTC offsets."""
    times = timestamps.tz_localize(None).as_unit("us")
    if timestamps.tz is None:
        return WallTimes(times, create_missing_offsets(len(times)))
    return WallTimes(times, times - timestamps.tz_convert(None).as_unit("us"))


def _parse_time_text(
    table: pd.DataFrame, column: str, date_order: DateOrder | None, default_order: DateOrder | None
) -> WallTimes:
    """Return a column of text as timestamps, with NaT for invalid cells. Each distinct cell is parsed once."""
    codes, cells = factorize_text(table[column])
    century = "20" if is_yymmddhhmm(table[column]) else ""
    cells = [century + " ".join(cell.upper().split()) for cell in cells]
    cells.append("")  # for the code -1
    date_order = date_order or _infer_date_order(cells) or default_order
    if date_order is None:
        is_ambiguous = [bool(match and int(match[1]) != int(match[3])) for match in map(_YEAR_LAST.match, cells)]
        problem = "could have the day or the month first. Write dates as 2015-08-23, or set date_order for a feed."
        raise_for_invalid_rows(table, column, np.array(is_ambiguous)[codes], problem)

    texts, stated_offsets = zip(*(_normalize_timestamp(cell, date_order) for cell in cells), strict=True)
    times, has_hour_24 = _parse_normalized_times(texts)
    offset_codes, distinct_offsets = pd.factorize(np.array(stated_offsets, object))
    offsets = pd.TimedeltaIndex(np.array([*distinct_offsets, None], "timedelta64[s]")[offset_codes])
    # "05:00-06:00" is an interval, and not a UTC offset, if every cell's second part is the following hour.
    interval_errors = (times + offsets + HOUR - times.normalize())[:-1] % DAY
    if offsets.nunique() > 1 and (interval_errors == pd.Timedelta(0)).all():
        offsets = create_missing_offsets(len(offsets))
    return WallTimes(times[codes], offsets[codes], has_hour_24)


def _parse_normalized_times(texts: Sequence[str]) -> tuple[pd.DatetimeIndex, bool]:
    """Return the wall times from `_normalize_timestamp` as timestamps, and whether any of them is 24:00."""
    wrapped_texts = pd.Series([_HOUR_24.sub("00", text) for text in texts], dtype=object)
    is_hour_24 = wrapped_texts.to_numpy() != np.array(texts, object)
    values = _to_datetime(wrapped_texts, "ISO8601")
    is_unparsed = np.isnat(values) & (wrapped_texts != "").to_numpy()
    if is_unparsed.any():
        values[is_unparsed] = _to_datetime(wrapped_texts[is_unparsed], "mixed")
    return pd.DatetimeIndex(values + is_hour_24.astype("timedelta64[D]")), bool(is_hour_24.any())


def _infer_date_order(cells: list[str]) -> DateOrder | None:
    """Return the order that the first unambiguous date implies. Dates with points have the day first."""
    for match in filter(None, map(_YEAR_LAST.match, cells)):
        if int(match[3]) > 12:
            return "month-first"
        if int(match[1]) > 12 or match[2] == ".":
            return "day-first"
    return None


@lru_cache(maxsize=2**14)  # each chunk of a national year holds the same hours
def _normalize_timestamp(cell: str, date_order: DateOrder | None) -> tuple[str, dt.timedelta | None]:
    """Return the wall time with its year first, or "" if it has no complete date, and the cell's UTC offset."""
    if match := _ISO_TIMESTAMP.fullmatch(cell):  # the common case, which needs none of the tests below
        return match[1], parse_utc_offset(match[2] or "")
    if re.fullmatch(r"(19|20)\d{6}(\d\d){1,3}", cell):  # YYYYMMDDhh[mm[ss]]
        return f"{cell[:8]}T{cell[8:]}", None
    if re.fullmatch(r"1[0-8]\d{8}(000)?", cell):  # Unix time in seconds or milliseconds
        return pd.Timestamp(int(cell[:10]), unit="s").isoformat(), dt.timedelta(0)
    if serial := re.fullmatch(r"([2-6]\d{4}(?:[.,]\d+)?)( \d\d?:.*)?", cell):  # a spreadsheet's day number
        time = (_SPREADSHEET_EPOCH + pd.Timedelta(days=float(serial[1].replace(",", ".")))).round("s")
        cell = f"{time:%Y-%m-%d}{serial[2] or f'{time: %H:%M:%S}'}"
    if match := _YEAR_LAST.match(cell):
        day, month = (match[1], match[3]) if date_order == "day-first" else (match[3], match[1])
        century = "" if len(match[4]) == 4 else "19" if match[4] >= "69" else "20"
        cell = f"{century}{match[4]}-{month:0>2}-{day:0>2}{match[5].lstrip(',')}"
    if not _COMPLETE_DATE.search(cell):
        return "", None
    match = _TIME_WITH_ZONE.fullmatch(cell)
    return (match[1], parse_utc_offset(match[2])) if match else (cell, None)


def _to_datetime(texts: pd.Series, time_format: str) -> np.ndarray:
    times = pd.to_datetime(texts, format=time_format, utc=True, errors="coerce").dt.tz_convert(None)
    return np.array(times, "datetime64[us]")
