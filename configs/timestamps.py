"""Timestamp parsing, time constants and the wall clock. All timestamps are naive UTC."""

import re
import time
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator
lazy import pandas as pd

from smokecal.configs.errors import InputError

HOUR = timedelta(hours=1)
DAY = timedelta(days=1)
SECONDS_PER_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)


def parse_timestamp(value: object) -> datetime:
    """Return an ISO 8601 date or time, or YYYYMMDDHH, as naive UTC. A value without an offset is taken as UTC."""
    text = re.sub(r"\s*(UTC|GMT)$", "Z", str(value).strip().upper())
    try:
        timestamp = datetime.fromisoformat(re.sub(r"^(\d{8})(\d\d)$", r"\1T\2", text))
    except ValueError:
        timestamp = datetime.min
    if not 1900 <= timestamp.year < 2200:
        raise ValueError(f"{str(value)!r} is not a time; write it in UTC, such as 2015-08-23T00 or 2015-08-23")
    return timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp


UtcDatetime = Annotated[datetime, BeforeValidator(parse_timestamp)]


def parse_time_argument(text: object) -> pd.Timestamp:
    """Return a timestamp argument as naive UTC. Raises InputError if `parse_timestamp` rejects it."""
    try:
        return pd.Timestamp(parse_timestamp(text))
    except ValueError as error:
        raise InputError(f"{error}.") from None


def read_clock() -> datetime:
    """Return the current time as naive UTC, to the microsecond. It does not import pandas."""
    return datetime.fromtimestamp(time.time(), UTC).replace(tzinfo=None)


def get_current_time() -> pd.Timestamp:
    """Return `read_clock` as a timestamp, rounded down to a second."""
    return pd.Timestamp(read_clock().replace(microsecond=0))


def to_epoch_hours(timestamp: datetime) -> float:
    """Return a naive UTC time as hours since 1970."""
    return (timestamp - _EPOCH) / HOUR


def from_epoch_hours(hours: float) -> datetime:
    """Return hours since 1970 as a naive UTC time."""
    return _EPOCH + hours * HOUR


def check_issue_time(issue_time: pd.Timestamp) -> None:
    """Raise InputError unless `issue_time` is a whole hour that is not in the future."""
    if issue_time != issue_time.floor("h"):
        raise InputError(
            f"{issue_time:%Y-%m-%d %H:%M:%S} UTC is not a whole hour. Give one such as {issue_time:%Y-%m-%dT%H}."
        )
    if issue_time > (now := get_current_time()):
        raise InputError(
            f"{issue_time:%Y-%m-%d %H}:00 UTC has not come yet. An issue time is a cut-off for data: give the current "
            f"hour, {now:%Y-%m-%dT%H}, or an earlier one."
        )
