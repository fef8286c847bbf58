"""The PM2.5 values of a monitor table: their column and rows, their unit, and the flags that invalidate them.

Only means of total PM2.5 over the feed's period are selected. They are converted to ug/m3.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from smokecal.configs.base import get_unit_factor
from smokecal.configs.errors import InputError
from smokecal.ingest.monitors.layouts import MonitorFile, ReadContext
from smokecal.ingest.tables.values import (
    DUPLICATE_HEADER_SUFFIX,
    factorize_text,
    filter_headings,
    find_adjacent_column,
    find_column,
    get_source,
    match_cells,
    parse_numbers,
    raise_for_invalid_rows,
    require_column,
    simplify_heading,
    split_words,
    strip_annotation,
    to_text,
)

MIN_PM25 = -50  # ug/m3; lower values are missing-value codes, such as -999
MILLIGRAM_FLAG = "too low for ug/m3: probably mg/m3"
_MIN_READINGS = 6  # to infer an instrument's unit
_MIN_SUSTAINED_READINGS = 72  # to infer that a level is too low for clean air

_PM25 = re.compile(r"(?i)pm[ _.]?(<sub>)?2[.,_p ]?5(</sub>)?")
_OTHER_QUANTITY = re.compile(r"(?i)pm ?_?10|carbon|volatile|sul(f|ph)ate|nitrate|flow|temp|pressure|humid|count|number")
_OTHER_POLLUTANT = r"pm ?_?10?|o3|ozone|no[2x]|so2"
_SPECIATION_PARAMETER = re.compile(r"(?i)\S+ PM2\.5 (LC|STP)")  # AQS's names for components, such as "Lead PM2.5 LC"
_MASS_UNIT = re.compile(r"(?i)(?<![a-z])[numµμ]g[ _/.]?m\W?[3³]|(?:micro|milli)grams?[^)\]]*")
_OTHER_UNIT = re.compile(r"(?i)(?<![a-z])pp[mbt]v?(?![a-z])|%|particles|counts?\b|\w*/ ?(c?m\W?[3³]|d?l\b|ft3)")

# The next four patterns are applied to lower-case words that are separated by single spaces.
_OTHER_STATISTIC = re.compile(
    r"now ?cast|aqh?i|index|rolling|running|moving|maxim|minim|percentile|deviation"
    r"|\b(roll|rav|ma|max|peak|highest|median|std|stdev|sd)\b|(?<!\d )\bmin\b"
)
_DURATION = re.compile(r"(\d+) (hour|min|day|(?:hrs?|h|d)\b)|\b(daily|davg|day|24$)|\b(hourly|hour|hly|hr)\b")
_MEAN_QUALIFIERS = re.compile(
    r"( ?(\d+|avg?|ave|average|mean|conc|concentration|mass|value|raw|measured|observed|calibrated|corrected|fine"
    r"|particulates?|particles|matter|lc|bam|teom|fem|frm|h|hrs?|hly|hour|hourly|mins?|minutes?|daily|day)\b)*"
)
_TITLE_STATISTIC = re.compile(
    r"now ?cast|\b(rolling|running|moving)( \w+){0,2} (av|mean)\w*|\b(hourly|daily|1 h\w*|type) (max|min)(imum|ima)?\b"
)
_TITLE_DURATION = re.compile(r"\b(3|8|12|24) h\w* (average|avg|mean)s?\b|\btype avg (3|8|12|24) h")

_PARAMETER_HEADINGS = ("type", "variable", "species", "pm", "measurement", "channel", "analyte", "component")
_AVERAGING_HEADING = (
    r"(parameter|sample|data|value|time)?(stat(istic)?s?|agg(regate|regation)?|averag(e|ing)|avg|frequency|interval"
    r"|period|metric|resolution|timebase|measure|type)(type|name|time|period)?"
)
_HOURS_BY_NUMBER = {1: 1, 60: 1, 3600: 1, 24: 24, 1440: 24, 86400: 24}  # durations in hours, minutes or seconds

FLAG_PREFIX = "flagged at source: "
# Words that invalidate a value, whether they are in a flag column or in place of the value.
INVALID_WORDS = (
    r"no ?data|<samp|invld|(in|not )valid.*|bad|suspect.*|questionable|missing|void(ed)?|reject(ed)?|flagged|excluded"
    r"|down|off(line|scan)?|(out of|not in)[ _-]service|out of order|inactive|disabled|power (failure|outage|loss)"
    r"|fail(ed|ure|pwr)?|([a-z]+ )?(fault|error|malfunction)|faulty|alarm|rs232"
    r"|calib(ration|rating)?|zero|span|purge|audit|maint(ain|enance)?"
)
_NEGATED_WORDS = r"no (flags?|faults?|errors?|alarms?)"
_VALID_WORDS = (
    r"|valid(ated)?|ok|good|pass(ed)?|normal|active|online|operational|running|sampling|in service|accepted|approved"
    r"|raw|prelim(inary)?|provisional|final|ratified|(un|not )?verified|unvalidated|v|n/?a|nan|null|none|-+"
    rf"|{_NEGATED_WORDS}|moderate|(very )?unhealthy.*|hazardous"  # "status" or "quality" may contain the AQI category
)
# AQS null codes, such as "AN - Machine Malfunction". Its other qualifiers, such as IT for wildfire, leave data valid.
_AQS_NULL_CODES = r"(A[A-Z]|B[A-R]|CS|DA|DL|EC|FI|MB|MC|SA|SC|ST|SV|TC|TS|XX|1C)(\W.*)?"
_TRUE = r"true|yes|y|t"
_FALSE = r"false|no|n|f"
_ZERO = r"0+(\.0+)?"
_ONE = r"1(\.0+)?"

# Patterns for simplified headings. Under the first, "true" means invalid; under the second, valid.
_INVALID_HEADING = (
    r"invalid(ated)?|notvalid|flagged|suspect|bad|fault[sy]?|errors?|alarms?|exclude[d]?|rejected|offline"
)
_VALID_HEADING = r"valid(ity|ation)?|ok|good|usable|pass(ed)?"
_NEUTRAL_HEADING = r"flags?|q[ac]|status|quality|null|qualifiers?"
FLAG_HEADING = (
    r"(is|has|data|sample|record|instrument|monitor|device|site|station)?"
    rf"({_INVALID_HEADING}|{_VALID_HEADING}|{_NEUTRAL_HEADING}){{1,3}}(codes?|name|indicator)?"
)
# The first entry that is found in a heading gives further patterns for that column's invalid and valid cells.
_CELLS_BY_HEADING = {
    _INVALID_HEADING: (f"{_TRUE}|{_ONE}", f"{_FALSE}|{_ZERO}"),
    _VALID_HEADING: (f"{_FALSE}|{_ZERO}|-1|-99", f"{_TRUE}|{_ONE}"),
    "flag": ("true|yes", f"false|no|n|{_ZERO}"),
    "qualifier": (_AQS_NULL_CODES, ".*"),
    "": (_AQS_NULL_CODES, _ZERO),
}
_FLAG_REMEDY = (
    'List the codes of valid readings, as in valid = ["0", "1"], or ignore the column with columns = { flag = "" }.'
)


def is_pm25_name(text: str) -> bool:
    """Return whether a heading or a parameter names total PM2.5 mass, and no component or diagnostic of it."""
    if re.fullmatch(r"(88101|88502)(\.0)?", text):
        return True
    return bool(_PM25.search(text)) and not (_OTHER_QUANTITY.search(text) or _SPECIATION_PARAMETER.fullmatch(text))


@lru_cache(maxsize=2**12)
def parse_averaging_hours(text: str) -> float | None:
    """Return the longest averaging time in hours that `text` states, as in "pm2_5_1_hr" or "24-HR BLK AVG", or None."""
    if clock := re.fullmatch(r"(\d\d?):(\d\d)(:\d\d)?", text):
        return int(clock[1]) + int(clock[2]) / 60
    durations = []
    for count, unit, daily, _ in _DURATION.findall(_extract_qualifiers(text)):
        hours = 24 if daily else 1
        durations.append(int(count) * {"h": 1, "m": 1 / 60, "d": 24}[unit[0]] if count else hours)
    return max(durations, default=None)


def is_period_mean(text: str, period_hours: int) -> bool:
    """Return False if `text` names a rolling mean, a maximum, an index, or a mean over more than `period_hours`."""
    return not _OTHER_STATISTIC.search(_extract_qualifiers(text)) and (parse_averaging_hours(text) or 0) <= period_hours


def find_value_column(context: ReadContext, table: pd.DataFrame) -> str:
    """Return the column of mean PM2.5.

    The order of preference is: the `columns` key, the layout's heading, a heading that states the feed's period, a
    default heading, and the only other heading of mean PM2.5. Publishers that give both a rolling mean and an hourly
    mean often use the plain heading for the former.
    """
    if context.get_named_heading("pm25") is None and (column := _detect_value_column(context, table)):
        _check_title(context, table, column)
        return column
    column = context.require_column(table, "pm25")
    if not is_period_mean(column, _get_period_hours(context)) or re.search(r"(?i)pm ?_?10", column):
        raise InputError(
            f'{get_source(table)}: "{column}" is not a raw {_format_period(context)} mean of PM2.5. '
            'Name the column that is with columns = { pm25 = "..." }.'
        )
    return column


def select_rows(context: ReadContext, table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows of mean PM2.5, in a table whose rows state their pollutant, statistic or period."""
    period_hours = _get_period_hours(context)
    period = _format_period(context)
    length = "24 hours" if context.file.options.is_daily else "one hour"
    is_selected = np.ones(len(table), bool)

    def restrict_rows(column: str, is_match: np.ndarray, problem: str) -> None:
        """Deselect the rows outside `is_match`. Raise an InputError with `problem` if no row would remain."""
        is_stated = is_selected & table[column].notna().to_numpy()
        if not is_stated.any() or is_match[is_selected].all():
            return
        if not (is_match[is_selected].any() or context.layout.streamed_columns):
            raise_for_invalid_rows(table, column, is_stated, problem)
        context.file.assumptions[f"rows by {column}"] = f"only those of {period} mean PM2.5"
        is_selected[~is_match] = False

    if column := _find_parameter_column(context, table):
        if pattern := context.layout.pm25_parameter:
            is_match = match_cells(table[column], pattern)
        else:
            is_match = _apply_to_cells(
                table[column], lambda cell: is_pm25_name(cell) and is_period_mean(cell, period_hours)
            )
        restrict_rows(column, is_match, "is not PM2.5, and no PM2.5 is in any other row. Export PM2.5.")
    duration_column = context.find_column(table, "duration")
    if duration_column:
        is_match = _match_durations(table[duration_column], period_hours, is_selected)
        advice = "" if context.file.options.is_daily else ', or set period = "24h" for daily samples'
        restrict_rows(
            duration_column, is_match, f"is not {length}, nor is any other row. Export {period} means{advice}."
        )
    if context.layout.format == "csv" and context.get_named_heading("duration") is None:
        for column in filter_headings(table.columns, _AVERAGING_HEADING):
            if table[column].dtype.kind == "O" and not match_cells(table[column], r"[-+]?[\d.,]+").any():
                is_match = _apply_to_cells(table[column], lambda cell: is_period_mean(cell, period_hours))
                restrict_rows(
                    column, is_match, f"is not a mean over {length}, nor is any other row. Export such means."
                )
    if context.file.options.is_daily and (column := find_column(table, "Event Type")):
        # AQS summarizes a day twice if it had an exceptional event, such as smoke: with and without those hours.
        problem = "leaves out the hours of smoke, as does every other row. Export the rows with events included."
        restrict_rows(column, ~match_cells(table[column], ".*excluded.*"), problem)
    return is_selected


def check_hourly_durations(context: ReadContext, table: pd.DataFrame) -> None:
    """Raise an InputError if rows that are an hour or more apart state a duration of under an hour."""
    if column := context.find_column(table, "duration"):
        is_shorter = _apply_to_cells(table[column], lambda cell: (parse_averaging_hours(cell) or 1) < 1)
        problem = "is not one hour, and the hour's other samples are absent. Export hourly means, or every sample."
        raise_for_invalid_rows(table, column, is_shorter, problem)


def parse_values(context: ReadContext, table: pd.DataFrame, column: str) -> np.ndarray:
    """Return a column in the file's unit, with NaN for status words and the layout's missing-value codes."""
    try:
        values = parse_numbers(table, column)
    except InputError:  # most columns have no status words, so the search for them is deferred
        status_pattern = "|".join(filter(None, (INVALID_WORDS, context.layout.missing_text)))
        is_status = match_cells(table[column], status_pattern)
        values = parse_numbers(table.assign(**{column: table[column].mask(is_status)}), column)
    return np.where(np.isin(values, context.layout.missing_values), np.nan, values)


def resolve_unit_factors(
    context: ReadContext, table: pd.DataFrame, value_column: str, subheadings: list[str]
) -> tuple[np.ndarray, bool]:
    """Return each row's factor to ug/m3, and whether a key, the file or its layout states the unit.

    `subheadings` are the cells between the header and the first value. The `units` key overrides the file, unless a
    column of units varies by row.
    """
    assumptions = context.file.assumptions
    for text in subheadings:
        if not is_period_mean(text, _get_period_hours(context)):
            raise InputError(
                f'{get_source(table)}: "{value_column}" is marked "{text}", so it is not a '
                f'{_format_period(context)} mean. Name the column that is with columns = {{ pm25 = "..." }}.'
            )
    declared = get_declared_factor(context)
    column = find_adjacent_column(table, value_column, *context.get_headings("unit"))
    if declared and (column is None or table[column].nunique() < 2):
        assumptions["units"] = f"{context.file.options.units}, from the `units` key"
        return np.full(len(table), declared, float), True
    heading_factors = {text: parse_heading_factor(table, text) for text in [value_column, *subheadings] if not declared}
    heading = next((text for text, factor in heading_factors.items() if factor), "")
    default = declared or heading_factors.get(heading) or get_unit_factor(context.layout.units or "ug/m3") or 1
    if column and table[column].notna().any():
        factors = parse_unit_column(table, column, default)
        if heading:
            problem = f'disagrees with "{heading}". Set `units` to the correct one.'
            raise_for_invalid_rows(table, column, factors != default, problem)
        assumptions["units"] = f'from the column "{column}"'
        return factors, True
    if heading:
        assumptions["units"] = f'from the heading "{heading}"'
    elif context.layout.units:
        assumptions["units"] = f"{context.layout.units}, the layout's default"
    else:
        assumptions["units"] = "ug/m3, since none is stated"
    return np.full(len(table), default, float), bool(heading or context.layout.units)


def get_declared_factor(context: ReadContext) -> float | None:
    """Return the factor to ug/m3 that the `units` key gives, or None without that key."""
    units = context.use_option("units")
    if units is None:
        return None
    factor = get_unit_factor(units)
    if factor is None:
        raise InputError(
            f'{context.file.path}: units = "{units}" is not a mass concentration. Write "ug/m3" or "mg/m3".'
        )
    return factor


def parse_heading_factor(table: pd.DataFrame, heading: str) -> float | None:
    """Return the factor to ug/m3 for the unit in a heading of `table`, or None if it states no unit."""
    if match := _MASS_UNIT.search(heading):
        return get_unit_factor(match[0])
    if _OTHER_UNIT.search(heading):
        raise InputError(f'{get_source(table)}: "{heading}" is not a mass concentration. Supply PM2.5 in ug/m3.')
    return None


def parse_unit_column(table: pd.DataFrame, column: str, default: float) -> np.ndarray:
    """Return each row's factor to ug/m3 from a column of units, with `default` for empty cells."""
    codes, units = factorize_text(table[column].mask(match_cells(table[column], "n/?a")))
    factors = np.array([*(get_unit_factor(unit) or np.inf for unit in units), default])[codes]
    problem = "is not a mass concentration. Supply PM2.5 in ug/m3, or set `units`."
    raise_for_invalid_rows(table, column, np.isinf(factors), problem)
    return factors


def check_magnitude(file: MonitorFile, readings: pd.DataFrame, *, has_unit: bool, is_scaled: bool) -> pd.DataFrame:
    """Return hourly `readings` with a flag on reference instruments that appear to report mg/m3.

    A file whose readings are all 1,000 times too low or too high is an InputError. `has_unit` is whether the unit
    was stated, and `is_scaled` whether the values were multiplied to convert it.
    """
    values = readings["pm25"].to_numpy()
    is_checked = (values != 0) & (values > -900) & ~readings["sensor"].to_numpy()
    magnitudes = np.abs(values[is_checked])
    if is_scaled and len(magnitudes) and np.median(magnitudes) >= 1000 and (magnitudes % 1000 == 0).all():
        raise InputError(
            f'{file.path}: as mg/m3 its readings are impossibly high. If they are ug/m3, set units = "ug/m3".'
        )
    if _is_in_milligrams(magnitudes, has_unit):
        alternative = "" if has_unit else ', or "ug/m3" if the air really is that clean'
        raise InputError(
            f"{file.path}: its readings, with a median of {np.median(magnitudes):.3g}, are too low to be ug/m3. "
            f'Set units = "mg/m3" if that is what they are{alternative}.'
        )
    is_low = _detect_milligram_instruments(readings, is_checked)
    if not is_low.any():
        return readings
    site = readings["site"][is_low].iloc[0]
    file.notes.append(
        f"Monitor {site} reads {MILLIGRAM_FLAG}. Those readings are withheld; give them a feed with `units`."
    )
    return readings.assign(flag=np.where(is_low, MILLIGRAM_FLAG, readings["flag"]))


def compute_flags(
    context: ReadContext, table: pd.DataFrame, value_column: str, has_value: np.ndarray
) -> pd.Series | str:
    """Return each row's reason to withhold its value, or "". The result is "" alone if no column can flag a row.

    The flag columns are the one that the `columns` key names, or else the layout's, or else any with a flag's heading.
    """
    patterns = _find_flag_patterns(context, table, value_column)
    reasons: dict[str, tuple[np.ndarray, Any]] = {}  # by column: a mask of rows, and one text or a text for each row
    for column, pattern in patterns.items():
        if pattern is None:
            is_flagged = detect_flagged_rows(table, column, has_value, _FLAG_REMEDY)
        else:
            is_flagged = ~match_cells(table[column], rf"|({pattern})(\.0+)?")
        texts = f"{FLAG_PREFIX}{column} " + to_text(table[column]).astype(str).str[:40]
        reasons[column] = is_flagged, texts.array
    for heading, (minimum, maximum) in context.layout.valid_ranges.items():
        if diagnostic_column := find_column(table, heading):
            diagnostics = parse_numbers(table, diagnostic_column, grouping=False)
            is_flagged = (diagnostics < minimum) | (diagnostics > maximum)
            reasons[diagnostic_column] = is_flagged, f"{FLAG_PREFIX}{diagnostic_column} out of range"
    if not reasons:
        return ""
    context.file.assumptions["flags"] = "values are withheld by " + ", ".join(f'"{column}"' for column in reasons)
    flags = pd.Series("", table.index, str)
    for is_flagged, reason in reasons.values():
        flags = flags.mask(is_flagged, reason)
    if has_value.any() and (flags[has_value] != "").all():
        context.file.notes.append(f"Every reading is withheld ({flags[has_value].iloc[0]}).")
    return flags


def find_flag_columns(table: pd.DataFrame, value_column: str) -> list[str]:
    """Return the columns whose heading marks them as flags of `value_column`, and not of another quantity."""
    subject = f"({simplify_heading(value_column)}|{strip_annotation(value_column)}|pm25)?"
    pattern = re.compile(f"{subject}{FLAG_HEADING}{subject}")
    headings = [
        heading
        for heading in table.columns.drop(value_column)
        if DUPLICATE_HEADER_SUFFIX not in heading and pattern.fullmatch(simplify_heading(heading))
    ]
    columns = filter(None, (find_adjacent_column(table, value_column, heading) for heading in headings))
    # Fractional numbers are a measurement, such as a standard error, and not a code.
    return [column for column in columns if not match_cells(table[column], r"-?\d*[.,]\d*[1-9]\d*").any()]


def detect_flagged_rows(table: pd.DataFrame, column: str, has_value: np.ndarray, remedy: str) -> np.ndarray:
    """Return a mask of the rows that a flag column invalidates in words, as a Boolean or with an AQS null code.

    A cell of unknown meaning in a row that `has_value` is an InputError that ends in `remedy`.
    """
    heading = simplify_heading(column)
    invalid, valid = next(cells for pattern, cells in _CELLS_BY_HEADING.items() if re.search(pattern, heading))
    codes, cells = factorize_text(table[column])
    words = pd.Series([unicodedata.normalize("NFKC", cell).rstrip(".!") for cell in (*cells, "")])
    is_invalid = match_cells(words, f"(?!{_NEGATED_WORDS})({INVALID_WORDS}|{_AQS_NULL_CODES}|{invalid})")[codes]
    is_recognized = is_invalid | match_cells(words, f"{_VALID_WORDS}|{valid}")[codes]
    raise_for_invalid_rows(table, column, has_value & ~is_recognized, f"may flag the reading. {remedy}")
    return is_invalid


def _find_flag_patterns(context: ReadContext, table: pd.DataFrame, value_column: str) -> dict[str, str | None]:
    """Return the flag columns, each with a pattern for its valid cells, or None if its words are to be interpreted."""
    patterns: dict[str, str | None]
    if context.get_named_heading("flag") is not None:
        named_column = context.find_column(table, "flag")
        if named_column is None:
            return {}
        patterns = {named_column: None}
    else:
        layout_patterns: dict[str, str | None] = {}
        for heading, pattern in context.layout.valid_flags.items():
            if column := find_adjacent_column(table, value_column, heading):
                layout_patterns[column] = pattern
        patterns = layout_patterns or dict.fromkeys(find_flag_columns(table, value_column))
    if codes := context.use_option("valid"):
        patterns |= _apply_valid_codes(table, list(patterns), codes)
    return patterns


def _apply_valid_codes(table: pd.DataFrame, columns: list[str], codes: Sequence[str | int]) -> dict[str, str]:
    """Return the `valid` key as a pattern for the first of `columns` that has one of its codes, or else the first."""
    pattern = "|".join(re.escape(str(code)) for code in codes)
    columns = columns or [require_column(table, "flag", remedy='Name it with columns = { flag = "..." }.')]
    column = next((name for name in columns if match_cells(table[name], rf"({pattern})(\.0+)?").any()), columns[0])
    return {column: pattern}


def _get_period_hours(context: ReadContext) -> int:
    return 24 if context.file.options.is_daily else 1


def _format_period(context: ReadContext) -> str:
    return "daily" if context.file.options.is_daily else "hourly"


@lru_cache(maxsize=2**12)
def _extract_qualifiers(text: str) -> str:
    """Return the words of `text`, without "PM2.5", the unit, and the "AQI &" in AQS's name for parameter 88502."""
    return " ".join(split_words(_MASS_UNIT.sub(" ", _PM25.sub(" ", text.replace("AQI &", "")))))


def _apply_to_cells(column: pd.Series, predicate: Callable[[str], bool]) -> np.ndarray:
    codes, cells = factorize_text(column)
    return np.array([predicate(cell) for cell in (*cells, "")])[codes]


def _detect_value_column(context: ReadContext, table: pd.DataFrame) -> str | None:
    """Return the column of mean PM2.5 according to the headings, or None. Raises InputError if two are as likely."""
    period_hours = _get_period_hours(context)
    usable = [name for name in table if is_period_mean(name, period_hours) and not _OTHER_QUANTITY.search(name)]
    header = table.iloc[:0][usable]
    candidates = [
        name
        for name in usable
        if is_pm25_name(name)
        and DUPLICATE_HEADER_SUFFIX not in name
        and _MEAN_QUALIFIERS.fullmatch(_extract_qualifiers(name))
    ]
    explicit = [name for name in candidates if parse_averaging_hours(name) == period_hours]
    layout_column = find_column(header, *context.layout.columns.get("pm25", []))
    if column := layout_column or context.find_column(header[explicit] if explicit else header, "pm25"):
        return column
    choices = explicit or candidates
    if len(choices) > 1:
        raise InputError(
            f'{get_source(table)}: "{choices[0]}" and "{choices[1]}" may both contain PM2.5. '
            'Name the one to read with columns = { pm25 = "..." }.'
        )
    return find_column(header, *choices)


def _check_title(context: ReadContext, table: pd.DataFrame, column: str) -> None:
    """Raise an InputError if the title of a configurable export implies that `column` is not mean PM2.5."""
    if not context.layout.configurable:
        return
    words = " ".join(split_words(context.title))
    match = None
    # The title may describe another column, if the table also has another statistic of PM2.5.
    other_headings = (name for name in table if is_pm25_name(name) or "nowcast" in name.lower())
    if all(is_period_mean(name, _get_period_hours(context)) for name in other_headings):
        match = _TITLE_STATISTIC.search(words)
        if not context.file.options.is_daily:
            match = match or _TITLE_DURATION.search(words)
    if not (is_pm25_name(column) or _PM25.search(context.title) or _find_parameter_column(context, table)):
        match = match or re.search(rf"(?i)\b({_OTHER_POLLUTANT})\b", context.title)
    if match:
        raise InputError(
            f'{get_source(table)}: its title contains "{match[0]}". Export raw {_format_period(context)} means of '
            f'PM2.5, or if "{column}" contains them, set columns = {{ pm25 = "{column}" }}.'
        )


def _find_parameter_column(context: ReadContext, table: pd.DataFrame) -> str | None:
    """Return the column of pollutants. One with a vague heading counts only if a cell names a pollutant."""
    column = context.find_column(table, "parameter")
    if column or context.get_named_heading("parameter") is not None:
        return column
    for heading in _PARAMETER_HEADINGS:
        column = find_column(table, heading)
        if column and match_cells(table[column], rf"pm ?_?[12].*|{_OTHER_POLLUTANT}").any():
            return column
    return None


def _match_durations(column: pd.Series, period_hours: int, is_selected: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that last `period_hours` or, if there is none, of those to be averaged to hours."""

    def parse_hours(cell: str) -> float:
        if number := re.fullmatch(r"(\d+)(\.0)?", cell):
            return _HOURS_BY_NUMBER.get(int(number[1]), np.nan)
        return (parse_averaging_hours(cell) or np.nan) if is_period_mean(cell, period_hours) else np.nan

    codes, cells = factorize_text(column)
    hours = np.array([*map(parse_hours, cells), period_hours])[codes]
    is_match = hours == period_hours
    if period_hours == 1 and not is_match[is_selected].any():
        return hours < 1
    return is_match


def _detect_milligram_instruments(readings: pd.DataFrame, is_checked: np.ndarray) -> np.ndarray:
    """Return a mask of the `readings` in `is_checked` that appear to be in mg/m3, testing each instrument alone."""
    magnitudes = np.abs(readings["pm25"].to_numpy())
    is_low = np.zeros(len(readings), bool)
    fractions = magnitudes[is_checked & (magnitudes < 1)]
    if (fractions < 0.1).sum() < _MIN_READINGS and _has_more_decimals(fractions, 2).sum() < _MIN_READINGS / 2:
        return is_low
    time_order = np.argsort(readings["start"].to_numpy()[is_checked], kind="stable")
    rows = np.flatnonzero(is_checked)[time_order]
    for indices in readings.iloc[rows].groupby(["site", "instrument"], observed=True).indices.values():
        is_low[rows[indices]] = _detect_milligram_readings(magnitudes[rows[indices]])
    return is_low


def _detect_milligram_readings(magnitudes: np.ndarray) -> np.ndarray:
    """Return a mask over one instrument's readings, in time order, of those that appear to be in mg/m3.

    These are either all of them, or the runs of values under 1 with more decimals than the instrument otherwise writes.
    """
    is_small = magnitudes < 1
    is_precise = _has_more_decimals(magnitudes, 2)
    if (~is_small).sum() < _MIN_READINGS or is_precise[~is_small].mean() > 0.05:
        return np.full(len(magnitudes), len(magnitudes) >= _MIN_READINGS and _is_in_milligrams(magnitudes, True))
    run_ids = np.cumsum(~is_small)
    precise_counts = np.bincount(run_ids, is_small & is_precise)[run_ids]
    run_lengths = np.bincount(run_ids, is_small)[run_ids]
    # Three significant figures also add decimals under 1, but then the level does not jump.
    is_jump = (is_small[1:] != is_small[:-1]) & (np.abs(np.diff(np.log10(magnitudes))) > 1.5)
    is_precise_run = (precise_counts >= _MIN_READINGS / 2) & (precise_counts > run_lengths / 2)
    return is_small & is_precise_run & np.isin(run_ids, run_ids[:-1][is_jump])


def _is_in_milligrams(magnitudes: np.ndarray, has_unit: bool) -> bool:
    """Return whether readings are too low for ug/m3. Clean air reads under 1, but not for days, nor in thousandths."""
    if len(magnitudes) < (3 if has_unit else 1):
        return False
    median = np.median(magnitudes)
    if median >= 1:
        return False
    has_hundredths, has_thousandths, is_unrounded = (
        _has_more_decimals(magnitudes, decimals).mean() > 0.5 for decimals in (1, 2, 4)
    )
    stays_low = len(magnitudes) >= _MIN_SUSTAINED_READINGS and np.quantile(magnitudes, 0.99) < 2
    if has_unit:
        return bool(has_thousandths and (median < 0.1 or (stays_low and median < 0.5)))
    return bool(
        median < 0.1 or (has_hundredths and stays_low) or (has_thousandths and median < (0.3 if is_unrounded else 1))
    )


def _has_more_decimals(values: np.ndarray, decimals: int) -> np.ndarray:
    return np.abs(values - values.round(decimals)) > 1e-7
