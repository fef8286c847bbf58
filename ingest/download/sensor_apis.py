"""Polling of PurpleAir and OpenAQ, within their rate limits and the user's allowance of points.

Readings are written to one CSV table for each UTC day, with the headings of the service's CSV downloads, and are then
read like any other file. Hours are numbered by their start, counted from 1970.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlencode

import numpy as np
import pandas as pd
lazy import httpx

from smokecal.configs.base import Box
from smokecal.configs.feeds import MonitorSettings, MonitorSource
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR, from_epoch_hours, read_clock, to_epoch_hours
from smokecal.ingest.common.files import write_atomically
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.download.cache import MAX_CONSECUTIVE_FAILURES, ApiUsage, DownloadCache, UrlRecord
lazy from smokecal.ingest.download.client import DownloadError, create_client, download_file

MIN_REQUEST_INTERVAL_SECONDS = 1.05  # both services allow about one request a second
MAX_REQUESTS_PER_HOUR = 1800  # OpenAQ allows 2,000
POLL_TIMEOUT_SECONDS = 480.0
MIN_POLL_INTERVAL_SECONDS = 600  # between two polls for the same hours
MAX_RESPONSE_BYTES = 2**26
HISTORY_SPAN = timedelta(days=14)  # before an issue time; a sensor's bias is estimated from it
PRIORITY_HOURS = 6  # the newest hours, which are requested for every sensor before any older ones
LATE_ARRIVAL_HOURS = 4  # for which an hour without a reading is requested again
SENSOR_LIST_MAX_AGE_HOURS = 7 * 24

_PURPLEAIR_REQUEST_POINTS = 5  # these three are upper bounds
_PURPLEAIR_READING_POINTS = 6
_PURPLEAIR_POSITION_POINTS = 2
_PURPLEAIR_MAX_AGE_SECONDS = 900  # a sensor that has been silent for longer has no current value
# Each column of the history endpoint, and the real-time field with its mean over the last hour.
_PURPLEAIR_FIELDS = {"pm2.5_atm_a": "pm2.5_60minute_a", "pm2.5_atm_b": "pm2.5_60minute_b", "humidity": "humidity"}
_OPENAQ_PAGE_SIZE = 1000
_OPENAQ_MAX_PAGES = 20
_REMEDIES = {
    401: "Check the key",
    402: "The key's points are used up",
    403: "Check the key",
    429: "The rate limit was reached; the next run will continue",
}
_TABLE_PATTERN = "[0-9]" * 8 + ".csv"

type Sensor = dict[str, Any]  # has `id`, `latitude` and `longitude`, and may have `provider` and `last_hour`
type Row = dict[str, Any]  # of a daily table


class PollingError(Exception):
    """Ends a poll. The message never contains the key or text from the server."""


class RequestFailedError(PollingError):
    """A failure that may affect one sensor only."""


class ApiSession:
    """Sends one poll's requests to a service, and enforces its rate limit and the daily allowance of points."""

    def __init__(
        self, client: httpx.Client, base_url: str, response_path: Path, usage: ApiUsage, points_per_day: int
    ) -> None:
        self._client = client
        self._base_url = base_url.rstrip("/")
        self._response_path = response_path
        self._usage = usage
        self._points_per_day = points_per_day
        self._deadline = time.monotonic() + POLL_TIMEOUT_SECONDS
        today = int(_get_current_hour() // 24)
        if usage.day != today:
            usage.day = today
            usage.points = 0

    @property
    def remaining_points(self) -> int:
        """The points of today's allowance that have not been spent."""
        return self._points_per_day - self._usage.points

    def can_request(self) -> bool:
        """Return whether the poll's timeout and the hourly request limit allow another request."""
        usage = self._usage
        usage.request_times = [sent_at for sent_at in usage.request_times if sent_at > time.time() - 3600]
        return time.monotonic() < self._deadline and len(usage.request_times) < MAX_REQUESTS_PER_HOUR

    def spend_points(self, points: int) -> None:
        """Charge the cost of a response to today's allowance."""
        self._usage.points += points

    def get_json(self, route: str, query: dict[str, Any], max_points: int = 0) -> Any:
        """Return the parsed response, or None for HTTP 404. `max_points` is the request's maximum cost."""
        if max_points > self.remaining_points:
            raise PollingError(
                f"today's {self._points_per_day:,} points are spent. Raise points_per_day, or lower max_sensors"
            )
        if not self.can_request():
            raise PollingError("the rate limit leaves no time to request every sensor. Lower max_sensors if this lasts")
        elapsed_seconds = max(time.time() - max(self._usage.request_times, default=0), 0)
        time.sleep(max(MIN_REQUEST_INTERVAL_SECONDS - elapsed_seconds, 0))
        self._usage.request_times.append(time.time())
        url = f"{self._base_url}/{route}?{urlencode(query)}"
        try:
            # A retry after a rejection costs points, and can get the key banned.
            download_file(self._client, url, self._response_path, max_attempts=1)
        except DownloadError as error:
            if error.status_code == 404:
                return None
            affects_all_sensors = error.status_code in _REMEDIES or 300 <= error.status_code < 400
            error_type = PollingError if affects_all_sensors else RequestFailedError
            raise error_type(f"{error}. {_REMEDIES.get(error.status_code, 'The next run will try again')}") from None
        if self._response_path.stat().st_size > MAX_RESPONSE_BYTES:
            raise PollingError(f"a response is larger than {MAX_RESPONSE_BYTES >> 20} MiB. Check the address")
        return json.loads(self._response_path.read_bytes())


@contextmanager
def _open_session(feed: MonitorSettings, usage: ApiUsage) -> Iterator[ApiSession]:
    """Yield a session that sends the key in a header. Redirects are not followed, so no other host receives it."""
    key = os.environ.get(feed.api_key_variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise PollingError(f"there is no key. Put yours in the environment variable {feed.api_key_variable}")
    with create_client() as client, TemporaryDirectory() as directory:
        client.headers["X-API-Key"] = key
        client.follow_redirects = False
        yield ApiSession(client, feed.readings_location, Path(directory, "response"), usage, feed.points_per_day)


@dataclass(frozen=True)
class SensorApi:
    """The endpoints of one service."""

    list_sensors: Callable[[ApiSession, Box], list[Sensor]]
    fetch_history: Callable[[ApiSession, Sensor, range], dict[int, Row]]  # one sensor's rows, by hour
    sensor_column: str
    time_column: str
    max_history_hours: int  # in one request
    count_points: Callable[[int], int] = lambda _row_count: 0
    # One request for many sensors' means over the last 60 minutes, as rows of the given hour, by sensor id.
    fetch_current: Callable[[ApiSession, list[Sensor], int], dict[int, Row]] | None = None


def _count_purpleair_points(row_count: int) -> int:
    return _PURPLEAIR_REQUEST_POINTS + _PURPLEAIR_READING_POINTS * row_count


def _parse_purpleair_table(response: Any) -> list[Row]:
    return [dict(zip(response["fields"], values, strict=True)) for values in response["data"]] if response else []


def _list_purpleair_sensors(session: ApiSession, box: Box) -> list[Sensor]:
    query = dict(zip(("nwlng", "selat", "selng", "nwlat"), box, strict=True))
    outdoor_query = query | {"fields": "latitude,longitude", "location_type": 0}
    rows = _parse_purpleair_table(session.get_json("sensors", outdoor_query, _PURPLEAIR_REQUEST_POINTS))
    session.spend_points(_PURPLEAIR_REQUEST_POINTS + _PURPLEAIR_POSITION_POINTS * len(rows))
    return [
        {"id": int(row["sensor_index"]), "latitude": row["latitude"], "longitude": row["longitude"]} for row in rows
    ]


def _fetch_purpleair_readings(session: ApiSession, route: str, query: dict[str, Any], max_rows: int) -> list[Row]:
    readings = _parse_purpleair_table(session.get_json(route, query, _count_purpleair_points(max_rows)))
    session.spend_points(_count_purpleair_points(len(readings)))
    return readings


def _build_purpleair_row(sensor: Sensor, hour: int, values: Row) -> Row:
    position = {"latitude": sensor["latitude"], "longitude": sensor["longitude"]}
    return {"sensor_index": sensor["id"], **position, "time_stamp": _format_hour(hour), **values}


def _fetch_purpleair_history(session: ApiSession, sensor: Sensor, hours: range) -> dict[int, Row]:
    query = {
        "fields": ",".join(_PURPLEAIR_FIELDS),
        "start_timestamp": 3600 * hours.start,
        "end_timestamp": 3600 * hours.stop,
        "average": 60,
    }
    rows = {}
    for reading in _fetch_purpleair_readings(session, f"sensors/{sensor['id']}/history", query, len(hours)):
        hour = int(reading["time_stamp"]) // 3600
        rows[hour] = _build_purpleair_row(sensor, hour, {column: reading[column] for column in _PURPLEAIR_FIELDS})
    return rows


def _fetch_purpleair_current(session: ApiSession, sensors: list[Sensor], hour: int) -> dict[int, Row]:
    sensors_by_id = {sensor["id"]: sensor for sensor in sensors}
    query = {
        "fields": ",".join(_PURPLEAIR_FIELDS.values()),
        "show_only": ",".join(map(str, sensors_by_id)),
        "max_age": _PURPLEAIR_MAX_AGE_SECONDS,
    }
    rows = {}
    for reading in _fetch_purpleair_readings(session, "sensors", query, len(sensors)):
        sensor = sensors_by_id[int(reading["sensor_index"])]
        values = {column: reading[field] for column, field in _PURPLEAIR_FIELDS.items()}
        rows[sensor["id"]] = _build_purpleair_row(sensor, hour, values)
    return rows


def _list_openaq_sensors(session: ApiSession, box: Box) -> list[Sensor]:
    query = {"bbox": ",".join(f"{edge:.4f}" for edge in box), "parameters_id": 2, "limit": _OPENAQ_PAGE_SIZE}
    locations = []
    for page in range(1, _OPENAQ_MAX_PAGES + 1):
        results = (session.get_json("locations", query | {"page": page}) or {}).get("results", [])
        locations += results
        if len(results) < _OPENAQ_PAGE_SIZE:
            break
    return [
        {
            "id": int(sensor["id"]),
            "location_id": location["id"],
            "name": location["name"],
            "latitude": location["coordinates"]["latitude"],
            "longitude": location["coordinates"]["longitude"],
            "isMonitor": bool(location["isMonitor"]),
            "provider": location["provider"]["name"],
            "last_hour": _parse_hour(location["datetimeLast"]["utc"]),
        }
        for location in locations
        if not location["isMobile"] and location["datetimeLast"]
        for sensor in location["sensors"]
        if sensor["parameter"]["name"] == "pm25"
    ]


def _fetch_openaq_history(session: ApiSession, sensor: Sensor, hours: range) -> dict[int, Row]:
    query = {
        "datetime_from": _format_hour(hours.start),
        "datetime_to": _format_hour(hours.stop),
        "limit": _OPENAQ_PAGE_SIZE,
    }
    site = {column: sensor[column] for column in ("location_id", "name", "latitude", "longitude", "isMonitor")}
    return {
        _parse_hour(reading["period"]["datetimeFrom"]["utc"]): {
            **site,
            "sensors_id": sensor["id"],
            "period.datetimeFrom.utc": reading["period"]["datetimeFrom"]["utc"],
            "period.datetimeFrom.local": reading["period"]["datetimeFrom"]["local"],
            "value": reading["value"],
            "parameter.units": reading["parameter"]["units"],
            "flagInfo.hasFlags": bool((reading.get("flagInfo") or {}).get("hasFlags")),
        }
        for reading in (session.get_json(f"sensors/{sensor['id']}/hours", query) or {}).get("results", [])
    }


SENSOR_APIS: dict[MonitorSource, SensorApi] = {
    "purpleair": SensorApi(
        list_sensors=_list_purpleair_sensors,
        fetch_history=_fetch_purpleair_history,
        sensor_column="sensor_index",
        time_column="time_stamp",
        max_history_hours=14 * 24,
        count_points=_count_purpleair_points,
        fetch_current=_fetch_purpleair_current,
    ),
    "openaq": SensorApi(
        list_sensors=_list_openaq_sensors,
        fetch_history=_fetch_openaq_history,
        sensor_column="sensors_id",
        time_column="period.datetimeFrom.utc",
        max_history_hours=40 * 24,
    ),
}


class SensorPoller:
    """Keeps the daily tables of one feed in `directory` up to date, and requests no sensor's hour twice.

    A live poll makes one real-time request for all sensors, where the service has such an endpoint, as PurpleAir's
    guidelines ask. The history endpoint, which takes one request for each sensor, only fills gaps.
    """

    def __init__(self, feed: MonitorSettings, settings: Settings, directory: Path) -> None:
        assert feed.source
        self._feed = feed
        self._settings = settings
        self._api = SENSOR_APIS[feed.source]
        self._cache = DownloadCache(directory.absolute(), LATE_ARRIVAL_HOURS * HOUR)
        self._unsaved_rows: defaultdict[int, list[Row]] = defaultdict(list)  # by days since 1970

    @property
    def template(self) -> str:
        """The location of the daily tables."""
        return str(self._cache.directory).replace("{", "{{").replace("}", "}}") + "/{time:%Y%m%d}.csv"

    def update(self, start: datetime, end: datetime) -> str:
        """Fetch the hours that issue times up to `end` need, where the first one's training window opens at `start`.

        Returns the poll's error message, which is empty on success.
        """
        history_start = start + max(self._settings.model.window - HISTORY_SPAN, timedelta(0))
        first_hour = int(to_epoch_hours(min(history_start, end - PRIORITY_HOURS * HOUR)))
        hours = range(first_hour, int(min(to_epoch_hours(end), _get_current_hour())))
        with self._cache.lock():
            if not self._cache.records:
                self._rebuild_coverage()
            poll = self._cache.get_record("poll")
            is_repeat = any(first <= hours.start and stop == hours.stop for first, stop in poll.covered_hours)
            if is_repeat and 3600 * (_get_current_hour() - poll.requested_at) < MIN_POLL_INTERVAL_SECONDS:
                return poll.error
            earlier_requests = list(self._cache.usage.request_times)
            try:
                with _open_session(self._feed, self._cache.usage) as session:
                    poll.error = self._poll_sensors(session, hours)
            except (PollingError, DownloadError) as error:
                poll.error = f"{error}."
            except LookupError, TypeError, ValueError, AttributeError:
                poll.error = "a response is not in the format that this service uses. Check the address."
            finally:
                self._save_rows()
            poll.covered_hours = [(hours.start, hours.stop)]
            poll.requested_at = _get_current_hour() if self._cache.usage.request_times != earlier_requests else 0
            return poll.error

    def delete_before(self, time: datetime) -> None:
        """Delete the tables of the days before `time`."""
        self._cache.delete_before(time)
        for path in self._cache.directory.glob(_TABLE_PATTERN):
            if path.stem < f"{time:%Y%m%d}":
                path.unlink()

    def _poll_sensors(self, session: ApiSession, hours: range) -> str:
        """Fetch the missing `hours` of the selected sensors, and return an error message, which is empty on success."""
        sensors = self._select_sensors(session, hours)
        if not sensors:
            return "the service lists no outdoor PM2.5 sensor in the region."
        self._poll_current(session, sensors, hours)
        errors: dict[int, RequestFailedError] = {}
        failure_count = 0
        for sensor, gap in self._schedule_history(session, sensors, hours, errors):
            try:
                self._fill_gap(session, sensor, gap)
                failure_count = 0
            except RequestFailedError as error:
                errors[sensor["id"]] = error
                failure_count += 1
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    raise
        if not errors:
            return ""
        first_error = next(iter(errors.values()))
        return f"for {len(errors)} of {len(sensors)} sensors, {first_error}."

    def _select_sensors(self, session: ApiSession, hours: range) -> list[Sensor]:
        """Return up to `max_sensors` active sensors, from a list that is cached for SENSOR_LIST_MAX_AGE_HOURS."""
        box = self._settings.region.bbox
        key = f"sensors?bbox={box}"
        record = self._cache.get_record(key)
        sensors = self._read_cached(key)
        if not sensors or _get_current_hour() - record.requested_at > SENSOR_LIST_MAX_AGE_HOURS:
            sensors = self._api.list_sensors(session, box)
            self._write_cached(key, sensors)
            record.requested_at = _get_current_hour()
        has_airnow_feed = any("airnow" in feed.readings_location.lower() for feed in self._settings.monitors)
        candidates = [
            sensor
            for sensor in sensors
            if None not in (sensor["latitude"], sensor["longitude"])
            and sensor.get("last_hour", np.inf) >= min(hours.start, record.requested_at - 24)
            and not (has_airnow_feed and sensor.get("provider") == "AirNow")
        ]
        polled_ids = {sensor["id"] for sensor in candidates if self._get_sensor_record(sensor["id"]).covered_hours}
        return select_dispersed_sensors(candidates, self._feed.max_sensors, polled_ids)

    def _poll_current(self, session: ApiSession, sensors: list[Sensor], hours: range) -> None:
        """Request the last 60 minutes' means if the poll is live, and add those of hours that have ended to the tables.

        The means are assigned to the clock hour that they overlap most, and are cached until that hour is in `hours`.
        """
        if self._api.fetch_current is None:
            return
        current_hour = round(_get_current_hour()) - 1
        key = f"current/{current_hour}"
        is_live = current_hour <= hours.stop + self._feed.delay / HOUR
        pending = [sensor for sensor in sensors if self._find_gaps(sensor["id"], range(current_hour, current_hour + 1))]
        if is_live and pending and not self._cache.get_path(key).exists():
            rows = self._api.fetch_current(session, pending, current_hour)
            self._write_cached(key, [(sensor["id"], rows.get(sensor["id"])) for sensor in pending])
            self._cache.get_record(key).due_at = current_hour + 1
        for hour in hours[-24:]:
            for sensor_id, row in self._read_cached(f"current/{hour}"):
                self._add_rows(sensor_id, {hour: row} if row else {}, range(hour, hour + 1))
            self._cache.discard(f"current/{hour}")

    def _schedule_history(
        self, session: ApiSession, sensors: list[Sensor], hours: range, failed_ids: Container[int]
    ) -> Iterator[tuple[Sensor, range]]:
        """Yield the gaps to request: every sensor's newest hours, then older ones while points and time remain."""
        for sensor in sensors:
            yield from ((sensor, gap) for gap in self._find_gaps(sensor["id"], hours[-PRIORITY_HOURS:]))
        reserved_points = len(sensors) * self._api.count_points(1) * int(24 - _get_current_hour() % 24)
        while newest_gaps := self._find_newest_gaps(sensors, hours[:-PRIORITY_HOURS], failed_ids):
            for sensor, gap in newest_gaps:
                is_affordable = self._api.count_points(len(gap)) <= session.remaining_points - reserved_points
                if not (is_affordable and session.can_request()):
                    return
                yield sensor, gap

    def _find_newest_gaps(
        self, sensors: list[Sensor], hours: range, failed_ids: Container[int]
    ) -> list[tuple[Sensor, range]]:
        """Return the last gap within `hours` of each sensor that has one, truncated to the length of one request."""
        newest_gaps = []
        for sensor in sensors:
            gaps = self._find_gaps(sensor["id"], hours)
            if gaps and sensor["id"] not in failed_ids:
                newest_gaps.append((sensor, gaps[-1][-self._api.max_history_hours :]))
        return newest_gaps

    def _fill_gap(self, session: ApiSession, sensor: Sensor, gap: range) -> None:
        """Fetch the hours in `gap`. Empty ones within the last LATE_ARRIVAL_HOURS remain a gap."""
        rows = {hour: row for hour, row in self._api.fetch_history(session, sensor, gap).items() if hour in gap}
        final_stop = max(int(_get_current_hour()) - LATE_ARRIVAL_HOURS, max(rows, default=0) + 1)
        self._add_rows(sensor["id"], rows, range(gap.start, min(final_stop, gap.stop)))

    def _get_sensor_record(self, sensor_id: int) -> UrlRecord:
        return self._cache.get_record(f"sensors/{sensor_id}")

    def _find_gaps(self, sensor_id: int, hours: range) -> list[range]:
        """Return the ranges within `hours` that have not been fetched for a sensor, oldest first."""
        gaps = []
        gap_start = hours.start
        for start, stop in [*self._get_sensor_record(sensor_id).covered_hours, (hours.stop, hours.stop)]:
            gaps.append(range(gap_start, min(start, hours.stop)))
            gap_start = max(gap_start, stop)
        return [gap for gap in gaps if gap]

    def _add_rows(self, sensor_id: int, rows: dict[int, Row], covered_hours: range) -> None:
        """Queue `rows` for the tables, and record that `covered_hours` need no further request."""
        for hour, row in rows.items():
            self._unsaved_rows[hour // 24].append(row)
        record = self._get_sensor_record(sensor_id)
        merged: list[tuple[int, int]] = []
        for start, stop in sorted([*record.covered_hours, (covered_hours.start, covered_hours.stop)]):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], stop)
            elif start < stop:
                merged.append((start, stop))
        record.covered_hours = merged

    def _rebuild_coverage(self) -> None:
        """Mark each sensor as covered from its first stored hour to its last, for tables that have no index."""
        columns = [self._api.sensor_column, self._api.time_column]
        tables = [pd.read_csv(path, usecols=columns) for path in self._cache.directory.glob(_TABLE_PATTERN)]
        if tables:
            extents = pd.concat(tables).groupby(columns[0])[columns[1]].agg(["min", "max"])
            for sensor_id, first, last in extents.itertuples():
                self._add_rows(sensor_id, {}, range(_parse_hour(first), _parse_hour(last) + 1))

    def _save_rows(self) -> None:
        key_columns = [self._api.sensor_column, self._api.time_column]
        while self._unsaved_rows:
            day, rows = self._unsaved_rows.popitem()
            path = self._cache.directory / f"{from_epoch_hours(24 * day):%Y%m%d}.csv"
            stored = [pd.read_csv(path, dtype=str, keep_default_na=False)] if path.exists() else []
            table = pd.concat([*stored, pd.DataFrame(rows, dtype=object).fillna("").astype(str)])
            with write_atomically(path) as temporary_path:
                table.drop_duplicates(key_columns, keep="last").to_csv(temporary_path, index=False)

    def _read_cached(self, key: str) -> list[Any]:
        try:
            return list(json.loads(self._cache.get_path(key).read_bytes()))
        except FileNotFoundError, ValueError:
            return []

    def _write_cached(self, key: str, items: list[Any]) -> None:
        with write_atomically(self._cache.get_path(key)) as temporary_path:
            temporary_path.write_text(json.dumps(items), encoding="utf-8")


def select_dispersed_sensors(sensors: list[Sensor], max_count: int, preferred_ids: Container[int]) -> list[Sensor]:
    """Select up to `max_count` sensors by farthest-point sampling: `preferred_ids` first, then reference monitors."""
    latitude = np.array([sensor["latitude"] for sensor in sensors], float)
    longitude = np.array([sensor["longitude"] for sensor in sensors], float)
    # The bonuses exceed any distance in km, so distance only orders sensors of equal priority.
    bonus = np.array([2e6 * (sensor["id"] in preferred_ids) + 1e6 * sensor.get("isMonitor", 0) for sensor in sensors])
    distance_km = np.full(len(sensors), 1e5)
    selected = []
    for _ in range(min(max_count, len(sensors))):
        index = int(np.argmax(bonus + distance_km))
        selected.append(sensors[index])
        bonus[index] = -np.inf
        distance_km = np.minimum(
            distance_km, compute_distance_km(latitude, longitude, latitude[index], longitude[index])
        )
    return selected


def _get_current_hour() -> float:
    """Return the wall clock in hours since 1970."""
    return to_epoch_hours(read_clock())


def _format_hour(hour: int) -> str:
    return f"{from_epoch_hours(hour):%Y-%m-%dT%H:00:00Z}"


def _parse_hour(timestamp: str) -> int:
    return int(datetime.fromisoformat(timestamp).timestamp() // 3600)
