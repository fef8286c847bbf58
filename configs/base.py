"""The base model of configuration tables, and the parsers of their values: durations, names, time zones and units."""

import re
import unicodedata
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

MAX_LABEL_LENGTH = 60
_DURATION_UNITS = {"s": "seconds", "min": "minutes", "m": "minutes", "h": "hours", "d": "days"}
# XML forbids these characters, and they truncate a NetCDF attribute or render as boxes.
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+")
_SI_FACTORS = {"n": 1e-3, "nano": 1e-3, "u": 1, "micro": 1, "m": 1e3, "milli": 1e3, "": 1e6, "k": 1e9, "kilo": 1e9}
_CONCENTRATION_UNIT = re.compile(r"([a-z]*?)g(?:rams?)?(?:/|per)?(?:m-?3|cu(?:bic)?m(?:eter|etre)?)(?:lc?|s|stp)?")
_UNIT_TRANSLATION = str.maketrans("\u00b5\u03bc\u00b3\u207b", "uu3-", " ^*._\u00b7")


class Section(BaseModel):
    """An immutable table of the configuration, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def parse_duration(value: object) -> timedelta:
    """Return a duration written as "90min", "6h" or "30d", or raise ValueError."""
    if isinstance(value, timedelta):
        return value
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*(s|min|m|h|d)", str(value).strip().lower())
    if match is None:
        raise ValueError(f'{value!r} is not a duration; write a number and a unit, such as "90min", "6h" or "30d"')
    return timedelta(**{_DURATION_UNITS[match[2]]: float(match[1])})


def parse_label(value: str) -> str:
    """Return the name of a feed, in any script, in Unicode's composed form, or raise ValueError."""
    label = unicodedata.normalize("NFC", value)
    if not (label[:1].isalnum() and label.isprintable() and len(label) <= MAX_LABEL_LENGTH):
        raise ValueError(
            f"{value!r} is not a valid name; start with a letter or a digit, and use at most {MAX_LABEL_LENGTH} "
            "printable characters on one line"
        )
    return label


def _validate_timezone(name: str) -> str:
    """Return `name` if it is an IANA time zone, or raise a ValueError that suggests the closest one."""
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        suggestions = get_close_matches(name, available_timezones(), 1, 0.7) or ["America/Los_Angeles"]
        raise ValueError(f'{name!r} is not a time zone; use an IANA name such as "{suggestions[0]}"') from None
    return name


def get_unit_factor(units: str) -> float | None:
    """Return the factor that converts `units` to ug/m3, or None if they are not a mass concentration.

    A remark in parentheses, such as "(LC)" for local conditions, is ignored.
    """
    text = re.sub(r"</?sup>|\(.*", "", units.strip().lower().translate(_UNIT_TRANSLATION))
    match = _CONCENTRATION_UNIT.fullmatch(text)
    return _SI_FACTORS.get(match[1]) if match else None


def sanitize_text(text: str) -> str:
    """Return `text` trimmed, with one space for each run of control characters. Line breaks are kept."""
    return _CONTROL_CHARACTERS.sub(" ", text.replace("\r\n", "\n")).strip()


Box = tuple[float, float, float, float]  # west, south, east, north, in degrees
Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Label = Annotated[str, AfterValidator(parse_label)]
TimeZone = Annotated[str, AfterValidator(_validate_timezone)]
