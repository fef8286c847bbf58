"""PurpleAir's downloads, and both sensor APIs against a loopback server with their formats and limits."""

import json
import logging
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR, to_epoch_hours
from smokecal.ingest import read_monitors
from smokecal.ingest.download import sensor_apis
from smokecal.ingest.monitors.purpleair import correct_atm, correct_cf1
from smokecal.ingest.reading import inspect_file
from smokecal.ingest.store import MonitorStore

KEY = "0A1B2C3D-made-up-for-the-test"
ISSUE_TIME = pd.Timestamp("2024-08-10 12:00")
DAY = 24 * HOUR


def test_the_corrections_give_their_published_values():
    actual = correct_atm(np.array([10, 40, 100, 235, 500, 0]), np.array([50, 50, 50, 50, 50, 90]))
    np.testing.assert_allclose(actual, [6.68, 27.64, 80.04, 200.04245, 568.966, 0])
    np.testing.assert_allclose(correct_cf1(np.array([100, 570, 1000]), np.full(3, 50)), [53.84, 300.12, 816.44])
    for correct in (correct_atm, correct_cf1):
        steps = np.diff(correct(np.arange(0, 1000, 0.1), np.full(10_000, 50)))
        assert 0 < steps.min() <= steps.max() < 0.3


def test_a_download_is_averaged_checked_and_corrected(tmp_path):
    times = pd.date_range("2024-08-01 00:00:40", periods=120, freq="2min")
    table = pd.DataFrame({"UTCDateTime": times.strftime("%Y/%m/%dT%H:%M:%Sz"), "mac_address": "8:3a"})
    table = table.assign(current_humidity=50, pm2_5_cf_1=55, pm2_5_atm=36.0, pm2_5_atm_b=44.0)
    table.loc[30:59, "pm2_5_atm_b"] = 2  # a failing laser
    table.loc[60:63, "pm2_5_atm"] = np.nan
    table.loc[90:, ["pm2_5_atm", "pm2_5_atm_b"]] = 1, 5  # far apart only in proportion
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "sd.csv", index=False)
    for keys in ({}, {"columns": {"pm25": "pm2_5_atm"}}):
        actual = read_monitors(tmp_path / "sd.csv", **keys)
        np.testing.assert_allclose(actual["pm25"][:, 0], [27.64, np.nan, np.nan, 3.012])
        assert (actual["time"][0], actual["class"].item()) == (np.datetime64("2024-08-01T01"), "sensor")


def test_indoor_sensors_and_columns_that_cannot_be_corrected(tmp_path):
    rows = "1722470400,1,0,50,10,10\n1722470400,2,1,50,90,90\n"
    (tmp_path / "a.csv").write_text(f"time_stamp,sensor_index,location_type,humidity,pm2.5_cf_1_a,pm2.5_cf_1_b\n{rows}")
    assert read_monitors(tmp_path / "a.csv")["pm25"].to_series().droplevel(0).round(2).to_dict() == {"1": 6.68}
    (tmp_path / "a.csv").write_text("time_stamp,pm2.5_alt\n1722470400,1\n")
    with pytest.raises(InputError, match=r"Download pm2\.5_atm_a"):
        read_monitors(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "samples"), [("purpleair_history_159997_10min.csv", 6), ("purpleair_ab_channels_converted.csv", 27)]
)
def test_real_purpleair_downloads_match_a_direct_computation(shared_directory, name, samples):
    path = shared_directory / "data/formats" / name
    table = pd.read_csv(path, index_col=0, parse_dates=True)
    hours = table.filter(regex=r"humidity|pm2\.5").resample("h")
    means = hours.mean()[hours.count().filter(like="pm2").min(axis="columns") >= samples]
    if "pm2.5_cf_1_a" in means:
        gap = (means["pm2.5_cf_1_a"] - means["pm2.5_cf_1_b"]).abs()
        means = means[(gap <= 5) | (gap <= 0.7 * means["pm2.5_cf_1"])]
    expected = (0.524 * means["pm2.5_cf_1"] - 0.0862 * means["humidity"].fillna(50) + 5.75).clip(lower=0)
    actual = inspect_file(path)
    assert (actual["format"], actual["values"]) == ("purpleair", len(expected))
    assert actual["mean"] == pytest.approx(expected.mean(), abs=1e-3)


def get_level(hour):
    return 10.0 + hour % 7


@dataclass
class SensorServices:
    """Sensors 1 to 4 lie ever farther east; 5 is indoors, or for OpenAQ mobile. OpenAQ's 1 is a reference monitor."""

    url: str = ""
    points: int = 0
    calls: list = field(default_factory=list)  # (time, path)
    reject_after: tuple = (10**9, 0)  # calls, and the status from then on
    failing_path: str = "none"  # a part of the paths that fail
    offline_id: int = 0  # a sensor that the real-time endpoint omits

    def build_response(self, path, query):
        positions = {number: (47.0, -122 + 0.1 * 2**number) for number in range(1, 6)}
        match path.strip("/").split("/"):
            case ["v1", "sensors"] if "show_only" in query:
                current_level = get_level(round(to_epoch_hours(sensor_apis.read_clock())) - 1)
                rows = [[int(number), current_level, current_level, 50] for number in query["show_only"].split(",")]
                rows = [row for row in rows if row[0] != self.offline_id]
                self.points += 5 + 6 * len(rows)
                return {"fields": ["sensor_index", "pm2.5_60minute_a", "pm2.5_60minute_b", "humidity"], "data": rows}
            case ["v1", "sensors"]:
                rows = [[number, *position] for number, position in positions.items()]
                if query["location_type"] == "0":
                    del rows[-1]
                self.points += 5 + 2 * (len(rows) + 1)
                return {"fields": ["sensor_index", "latitude", "longitude"], "data": [*rows, [6, None, None]]}
            case ["v1", "sensors", number, "history"] if query["average"] == "60":
                timestamps = range(int(query["start_timestamp"]), int(query["end_timestamp"]), 3600)
                levels = {timestamp: get_level(timestamp // 3600) for timestamp in timestamps}
                rows = [[timestamp, 50, level, 900 if number == "2" else level] for timestamp, level in levels.items()]
                self.points += 5 + 6 * len(rows)
                return {"fields": ["time_stamp", "humidity", "pm2.5_atm_a", "pm2.5_atm_b"], "data": rows[::-1]}
            case ["v3", "locations"]:
                return {"results": [self.build_location(number, *position) for number, position in positions.items()]}
            case ["v3", "sensors", _, "hours"]:
                starts = pd.date_range(query["datetime_from"], query["datetime_to"], freq="h")
                return {"results": [self.build_hour(start) for start in starts]}

    def build_location(self, number, latitude, longitude):
        kinds = [
            {"id": 10 * number + offset, "parameter": {"name": name}} for offset, name in enumerate(["pm10", "pm25"])
        ]
        return {
            "id": number,
            "name": f"Site {number}",
            "isMobile": number == 5,
            "isMonitor": number == 1,
            "coordinates": {"latitude": latitude, "longitude": longitude},
            "provider": {"name": "Example"},
            "sensors": kinds,
            "datetimeLast": {"utc": "2020-01-01T00:00:00Z" if number == 4 else f"{ISSUE_TIME:%FT%T}Z"},
        }

    def build_hour(self, start):
        timestamps = {"utc": f"{start:%FT%T}Z", "local": start.tz_convert("America/Los_Angeles").isoformat()}
        return {
            "value": get_level(int(start.timestamp()) // 3600),
            "parameter": {"name": "pm25", "units": "µg/m³"},
            "period": {"datetimeFrom": timestamps},
            "flagInfo": {"hasFlags": start.hour == 9},
        }


class SensorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        sensor_services = self.server.sensor_services
        url = urlsplit(self.path)
        sensor_services.calls.append((time.time(), self.path))
        status = (
            200 if len(sensor_services.calls) <= sensor_services.reject_after[0] else sensor_services.reject_after[1]
        )
        status = status if self.headers["X-API-Key"] == KEY else 403
        status = 500 if sensor_services.failing_path in url.path else status
        response = (
            sensor_services.build_response(url.path, dict(parse_qsl(url.query)))
            if status == 200
            else self.headers["X-API-Key"]
        )
        body = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def sensor_services(monkeypatch):
    for name, value in {"no_proxy": "127.0.0.1", "PURPLEAIR_API_KEY": KEY, "OPENAQ_API_KEY": KEY}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sensor_apis, "MIN_REQUEST_INTERVAL_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), SensorHandler) as server:
        server.sensor_services = SensorServices(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.sensor_services
        server.shutdown()


@pytest.fixture
def poll_feed(sensor_services, tmp_path):
    def poll_feed(source, issue_time=ISSUE_TIME, **keys):
        """Return an issue's observations and warnings. With the store's lookback, the poll covers 54 hours."""
        feed = {"source": source, "path": f"{sensor_services.url}/{'v1' if source == 'purpleair' else 'v3'}", **keys}
        region = {"bbox": [-124, 45, -116, 49], "timezone": "UTC"}
        store = MonitorStore(
            Settings(directory=tmp_path, region=region, monitors=[feed], model={"window": "14d"}), tmp_path / "out"
        )
        store.refresh(issue_time - 6 * HOUR, issue_time)
        return store.load_observations(issue_time, issue_time - DAY, DAY), list(map(str, store.warnings))

    return poll_feed


def get_last_level(issue_time):
    return get_level(int(issue_time.timestamp()) // 3600 - 1)


@pytest.mark.slow
def test_purpleair_requests_each_hour_once(poll_feed, sensor_services, monkeypatch):
    monkeypatch.setattr(sensor_apis, "MIN_POLL_INTERVAL_SECONDS", 0)
    observations, warnings = poll_feed("purpleair")
    assert (warnings, len(observations.sites)) == ([], 0)
    newest = observations.sensors.pm25.loc[ISSUE_TIME]
    assert newest.dropna().to_dict() == dict.fromkeys("134", pytest.approx(0.524 * get_last_level(ISSUE_TIME) + 1.44))
    assert set(observations.sensors.flags.query("site == '2'")["reason"]) == {
        "flagged at source: channel check found A and B apart"
    }
    spent = sensor_services.points
    poll_feed("purpleair")
    assert sensor_services.points == spent
    assert poll_feed("purpleair", ISSUE_TIME + HOUR)[0].sensors.pm25.loc[ISSUE_TIME + HOUR].count() == 3
    assert sensor_services.points == spent + 4 * (5 + 6)


@pytest.mark.slow
def test_points_go_to_the_newest_hours_of_dispersed_sensors(poll_feed, sensor_services):
    observations, warnings = poll_feed("purpleair", max_sensors=2, points_per_day=100)
    assert (warnings, observations.sensors.pm25.count().to_dict()) == ([], {"1": 6, "4": 6})
    observations, warnings = poll_feed("purpleair", ISSUE_TIME + HOUR, max_sensors=2, points_per_day=100)
    assert "points are spent" in warnings[0]
    assert sensor_services.points <= 100


def test_openaq_classifies_monitors_and_obeys_the_rate_limit(poll_feed, sensor_services, monkeypatch):
    monkeypatch.setattr(sensor_apis, "MIN_REQUEST_INTERVAL_SECONDS", 0.05)
    observations, warnings = poll_feed("openaq")
    assert (warnings, observations.pm25.loc[ISSUE_TIME].to_dict()) == ([], {"1": get_last_level(ISSUE_TIME)})
    assert observations.flags["time_end"].tolist() == [ISSUE_TIME - 2 * HOUR]
    assert list(observations.sensors.sites.index) == ["2", "3"]
    assert sensor_services.calls[-1][0] - sensor_services.calls[0][0] > 0.05 * (len(sensor_services.calls) - 3)
    assert all(path.split("/")[3].endswith("1") for _, path in sensor_services.calls[1:])  # never PM10


@pytest.mark.parametrize(
    ("status", "expected_text"), [(429, "rate limit"), (402, "used up"), (403, "Check the key"), (302, "HTTP 302")]
)
def test_a_rejection_ends_the_poll_without_leaking_the_key(
    poll_feed, sensor_services, tmp_path, caplog, status, expected_text
):
    sensor_services.reject_after = 2, status
    with caplog.at_level(logging.DEBUG):
        observations, warnings = poll_feed("purpleair")
        assert poll_feed("purpleair")[1] == warnings
    assert (len(sensor_services.calls), observations.sensors.pm25.count().sum()) == (3, 6)
    assert expected_text in warnings[0]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in f"{warnings} {caplog.text} {written} {sensor_services.calls}"


def test_one_failing_sensor_does_not_block_the_rest(poll_feed, sensor_services):
    sensor_services.failing_path = "/1/history"
    observations, (warning,) = poll_feed("purpleair")
    assert "1 of 4 sensors, the server answered HTTP 500" in warning
    assert observations.sensors.pm25.count().to_dict() == {"2": 0, "3": 24, "4": 24}


def test_no_request_is_sent_without_a_key(poll_feed, sensor_services, monkeypatch):
    monkeypatch.delenv("OPENAQ_API_KEY")
    assert "environment variable OPENAQ_API_KEY" in poll_feed("openaq")[1][0]
    with pytest.raises(ValidationError, match="never write the key itself"):
        poll_feed("openaq", key_variable=KEY)
    assert not sensor_services.calls


@pytest.mark.slow
def test_live_purpleair_polls_make_one_request_and_use_history_only_for_gaps(poll_feed, sensor_services, monkeypatch):
    def poll_live(hours):
        now = ISSUE_TIME + hours * HOUR + pd.Timedelta(minutes=50)
        monkeypatch.setattr(sensor_apis, "read_clock", lambda: now)
        sensor_services.calls = []
        observations, warnings = poll_feed("purpleair", ISSUE_TIME + hours * HOUR)
        assert not warnings
        return observations.sensors.pm25, sorted(
            urlsplit(path).path.split("/")[-1] for _, path in sensor_services.calls
        )

    poll_live(0)
    sensor_services.offline_id = 4
    for hours in (1, 2):
        pm25, routes = poll_live(hours)
        assert routes == ["sensors"]
        assert pm25.loc[ISSUE_TIME + hours * HOUR, "1"] == pytest.approx(
            0.524 * get_last_level(ISSUE_TIME + hours * HOUR) + 1.44
        )
    assert np.isnan(pm25.loc[ISSUE_TIME + 2 * HOUR, "4"])
    pm25, routes = poll_live(5)  # after two missed cycles
    assert routes == ["history"] * 4 + ["sensors"]
    assert pm25["1"].notna().all()


@pytest.mark.slow
def test_tables_without_an_index_are_not_requested_again(poll_feed, sensor_services, tmp_path):
    poll_feed("purpleair")
    next(tmp_path.glob("out/store/polled/*/ledger.zip")).unlink()
    sensor_services.calls = []
    assert poll_feed("purpleair")[0].sensors.pm25.loc[ISSUE_TIME].count() == 3
    assert not [path for _, path in sensor_services.calls if "history" in path]
