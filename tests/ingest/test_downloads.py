"""Downloads, the download cache and URL redaction, through a monitor feed on a loopback server."""

import logging
import os
import ssl
import sys
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from smokecal.configs.feeds import SOURCES
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.files import compute_hash, save_state
from smokecal.ingest.download import client
from smokecal.ingest.download.cache import DownloadCache
from smokecal.ingest.download.locations import redact_url
from smokecal.ingest.store import MonitorStore
from tests.publishers import Publishers

START = pd.Timestamp("2015-08-20")
OMAK = ("omak", 48.4, -119.52)


class FeedCycle:
    """Runs the monitor step of a cycle on a loopback feed. The attributes are the results of the last run."""

    def __init__(self, make_settings, server_url, output_directory):
        self._make_settings = make_settings
        self._server_url = server_url
        self._output_directory = output_directory

    def run(self, hours, **feed):
        """Refresh a new store for `hours` after START, and return its values. Paths are relative to the server."""
        feed = feed or {"path": "/a.csv"}
        feed = {key: self._server_url + value if value.startswith("/") else value for key, value in feed.items()}
        self.store = MonitorStore(self._make_settings(feed), self._output_directory)
        self.store.refresh(START, START + hours * HOUR)
        self.warnings = list(map(str, self.store.warnings))
        self.observations = self.store.load_observations(START + hours * HOUR, START)
        return [value for value in self.observations.pm25.to_numpy().T.ravel() if not np.isnan(value)]


@pytest.fixture
def feed_cycle(tmp_path, make_settings, file_server):
    return FeedCycle(make_settings, file_server.url, tmp_path / "out")


def test_an_unchanged_file_gets_a_304(file_server, feed_cycle, format_readings_csv):
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1, 2]})
    assert [feed_cycle.run(1), feed_cycle.run(2)] == [[1], [1, 2]]
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1, 5, 3]})
    assert feed_cycle.run(3) == [1, 5, 3]
    assert [outcome for _, outcome in file_server.log] == [200, 304, 200]


@pytest.mark.parametrize("fault", [503, 429, "cut", "stall"])
def test_a_transient_failure_is_retried(file_server, feed_cycle, format_readings_csv, monkeypatch, fault):
    monkeypatch.setattr(client, "READ_TIMEOUT_SECONDS", 0.4)
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1]})
    file_server.faults["/a.csv"] = [fault]
    assert feed_cycle.run(1) == [1]
    assert not feed_cycle.warnings


@pytest.mark.parametrize(
    ("fault", "request_count", "message"),
    [
        (403, 1, "HTTP 403"),
        (401, 1, "HTTP 401"),
        (500, 3, "HTTP 500"),
        ("cut", 3, "cut off"),
        ("stall", 3, "sent nothing"),
        ("slow", 1, "took longer"),
    ],
)
@pytest.mark.slow
def test_a_persistent_failure_keeps_stored_readings(
    file_server, feed_cycle, format_readings_csv, monkeypatch, fault, request_count, message
):
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1]})
    feed_cycle.run(1)
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1, 22]})
    file_server.faults["/a.csv"] = [fault] * request_count
    file_server.log = []
    with monkeypatch.context() as patch:
        if fault in ("stall", "slow"):
            patch.setattr(client, "READ_TIMEOUT_SECONDS" if fault == "stall" else "TOTAL_TIMEOUT_SECONDS", 0.2)
        assert feed_cycle.run(2) == [1]
    assert len(file_server.log) == request_count
    assert message in feed_cycle.warnings[0]
    assert feed_cycle.run(3) == [1, 22]
    assert not feed_cycle.warnings


@pytest.mark.parametrize("body", ["", "<html>Down</html>", "time,site,latitude,longitude,pm25\n", "x" * 500])
@pytest.mark.slow
def test_an_invalid_download_does_not_replace_the_cached_copy(
    file_server, feed_cycle, format_readings_csv, tmp_path, monkeypatch, body
):
    monkeypatch.setattr(client, "MAX_DOWNLOAD_BYTES", 400)
    valid_content = format_readings_csv({OMAK: [1]})
    file_server.files["/a.csv"] = valid_content
    feed_cycle.run(1)
    file_server.files["/a.csv"] = body
    assert feed_cycle.run(2) == [1]
    assert feed_cycle.warnings[0].startswith(f"{file_server.url}/***.csv: ")
    (cached_path,) = (path for path in tmp_path.glob("out/cache/downloads/*/*") if "ledger" not in path.name)
    assert cached_path.read_text() == valid_content


def test_a_mostly_empty_download_deletes_no_stored_value(file_server, feed_cycle, format_readings_csv):
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1, 2, 3, 4]})
    feed_cycle.run(4)
    file_server.files["/a.csv"] = format_readings_csv({OMAK: ["", "", "", 9]})
    assert feed_cycle.run(5) == [1, 2, 3, 9]


def test_a_response_without_content_length_loses_its_unterminated_line(file_server, feed_cycle, format_readings_csv):
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [240.0, 257.0]})
    file_server.faults["/a.csv"] = ["disconnect"]
    assert feed_cycle.run(2) == [240]
    assert "may be cut off" in feed_cycle.warnings[0]
    assert feed_cycle.run(3) == [240, 257]
    assert not feed_cycle.warnings


@pytest.fixture
def set_proxies(monkeypatch):
    def set_only(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_only


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_loopback_requests_bypass_the_proxy(file_server, feed_cycle, format_readings_csv, set_proxies, scheme):
    set_proxies(all_proxy=file_server.url.replace("http", scheme))
    file_server.files["/a.csv"] = format_readings_csv({OMAK: [1]})
    assert feed_cycle.run(1) == [1]
    assert file_server.log == [("/a.csv", 200)]


def test_other_hosts_are_reached_through_the_proxy(file_server, feed_cycle, format_readings_csv, set_proxies):
    file_server.files["http://feed.invalid/a.csv"] = format_readings_csv({OMAK: [1, 2]})
    set_proxies(http_proxy=file_server.url.replace("http", "socks4"))
    assert feed_cycle.run(1, path="http://feed.invalid/a.csv") == []
    assert "the proxy cannot be used" in feed_cycle.warnings[0]
    set_proxies(http_proxy=file_server.url.removeprefix("http://"))
    assert feed_cycle.run(2, path="http://feed.invalid/a.csv") == [1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="only OpenSSL's trust store can be redirected by a test")
def test_a_private_certificate_authority_in_the_system_store_is_trusted(
    feed_cycle, format_readings_csv, tmp_path, monkeypatch
):
    authority = trustme.CA()
    tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    authority.cert_pem.write_to_path(tmp_path / "system.pem")
    with Publishers(tls_context=tls_context, files={"/a.csv": format_readings_csv({OMAK: [1, 2]})}) as server:
        assert feed_cycle.run(1, path=f"{server.url}/a.csv") == []
        assert "certificate is not trusted" in feed_cycle.warnings[0]

        def load_system_store(context):
            context.load_verify_locations(tmp_path / "system.pem")

        # Replaces the system's store. SSL_CERT_FILE would not show that it is used, since httpx reads that itself.
        monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", load_system_store)
        assert feed_cycle.run(2, path=f"{server.url}/a.csv") == [1, 2]


@pytest.mark.parametrize(
    "template",
    [
        "http://me:{token}@{host}/a.csv",
        "http://{host}/a.csv?api_key={token}",
        "http://{host}/{token}/a.csv",
        "http://{host}/feeds/{token}.csv",
    ],
)
def test_tokens_appear_in_no_message_log_or_file(
    file_server, make_settings, format_readings_csv, tmp_path, caplog, template
):
    caplog.set_level(logging.DEBUG)
    url = template.format(token="SECRET123", host=file_server.url.removeprefix("http://"))
    store = MonitorStore(make_settings({"path": url}), tmp_path)
    messages = []
    for hour, body in enumerate([None, "Bad key SECRET123", format_readings_csv({OMAK: [1]})]):
        file_server.files = {urlsplit(url).path: body} if body else {}
        store.refresh(START, START + hour * HOUR)
        messages += map(str, store.warnings)
    assert len(messages) == 2
    files = [f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file()]
    assert "secret" not in " ".join([*messages, *store.find_latest_times(START), caplog.text, *files]).lower()


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("https://example.org/token/data.csv.gz?key=1#part", "https://example.org/***.csv.gz"),
        ("https://me:password@example.org:8443/token", "https://example.org:8443/***"),
        ("https://me:pass/word@example.org/data.csv", "https://***"),
        ("https://me:pass?word@example.org/data.csv", "https://***"),
        (
            "https://files.airnowtech.org/airnow/{time:%Y}.dat?key=1",
            "https://files.airnowtech.org/airnow/{time:%Y}.dat",
        ),
        ("data/monitors.csv", "data/monitors.csv"),
    ],
)
def test_redact_url(location, expected):
    assert redact_url(location) == expected


@given(st.text("QWXZ0123456789-_.~%/?#@:=&", max_size=20))
def test_redact_url_removes_any_token_from_any_component(token):
    for url in (f"https://u:Q{token}Q@host/a", f"https://host/Q{token}Q/a.csv", f"https://host/a?key=Q{token}Q"):
        assert "Q" not in redact_url(url)


def test_every_public_source_keeps_its_path_in_messages():
    templates = [template for spec in SOURCES.values() for template in (spec.path, *spec.fallbacks)]
    assert list(map(redact_url, templates)) == templates


def test_an_index_from_version_0_2_prevents_repeated_requests(tmp_path):
    url = "http://127.0.0.1/a.csv"
    due_hours = START.timestamp() / 3600
    record = {"due": due_hours, "asked": due_hours + 99, "misses": 0, "failed": False, "problem": "", "absent": False}
    save_state(
        tmp_path / "ledger.zip", 2, {compute_hash(url): record | {"state": "", "checksum": "", "conditions": {}}}
    )
    cache = DownloadCache(tmp_path, 75 * HOUR)
    with cache.lock():
        due_times = {url: START, f"{url}?new": START}
        assert cache.select_stale_urls(due_times, START + 100 * HOUR, lambda _: True) == [f"{url}?new"]


def format_airnow_row(hour, value):
    return f"{START + hour * HOUR:%m/%d/%y|%H:%M}|530470013|Omak|-8|PM2.5|UG/M3|{value}|Tribe\n"


def format_site_list(latitude):
    return f"530470013|PM2.5|0013|Omak|Active|X|Tribe|R10|{latitude}|-119.5|0|-8|US||||||||||\n"


@pytest.mark.slow
def test_hourly_files_are_requested_only_within_the_revision_window(file_server, feed_cycle):
    feed = {"format": "airnow-hourly", "path": "/{time:%Y%m%d%H}.dat", "sites": "/{time:%Y%m%d}/sites.dat"}
    file_server.files = {
        "/2015082000.dat": format_airnow_row(0, 1),
        "/2015082100.dat": format_airnow_row(24, 2),
        "/20150820/sites.dat": format_site_list(48),
    }
    file_server.files["/20150821/sites.dat"] = ""  # invalid, so the previous day's list is used
    assert feed_cycle.run(25, **feed) == [1, 2]
    file_server.files["/2015082000.dat"] = format_airnow_row(0, 7)
    assert feed_cycle.run(80, **feed) == [7, 2]
    feed_cycle.store.delete_before(START + 2 * HOUR)
    file_server.take_log()
    assert feed_cycle.run(81, **feed) == [7, 2]
    requested_paths = [path for path, _ in file_server.log]
    assert "/2015082000.dat" not in requested_paths
    assert len(requested_paths) <= 77


def test_a_new_site_list_does_not_move_stored_hours(file_server, feed_cycle):
    feed = {"format": "airnow-hourly", "path": "/{time:%Y%m%d%H}.dat", "sites": "/sites.dat"}
    file_server.files = {"/2015082000.dat": format_airnow_row(0, 1), "/sites.dat": format_site_list(48)}
    feed_cycle.run(1, **feed)
    file_server.files |= {"/2015082001.dat": format_airnow_row(1, 2), "/sites.dat": format_site_list(48.1)}
    assert feed_cycle.run(2, **feed) == [2, 1]
    assert feed_cycle.observations.sites["latitude"].tolist() == [48.1, 48]


def test_requests_stop_after_three_consecutive_failures(file_server, feed_cycle, format_readings_csv):
    file_server.default = 500
    assert feed_cycle.run(5, path="/{time:%Y%m%d%H}.csv") == []
    assert len(file_server.take_log()) == 9
    file_server.default = 404
    file_server.files["/2015082000.csv"] = format_readings_csv({OMAK: [1]})
    assert feed_cycle.run(5, path="/{time:%Y%m%d%H}.csv") == [1]


def test_airfire_columns_missing_from_the_meta_file_are_read_once_listed(file_server, feed_cycle):
    file_server.files["/data"] = "datetime,a_1,b_2\n2015-08-20T00:00:00Z,1,2\n"
    file_server.files["/meta"] = "deviceDeploymentID,latitude,longitude\nc_3,47,-121\na_1,48,-120\n"
    assert feed_cycle.run(1, format="airfire", meta="/meta", data="/data") == [1]
    assert "b_2" in feed_cycle.warnings[0]
    file_server.files["/meta"] += "b_2,47.5,-120\n"
    assert feed_cycle.run(2, format="airfire", meta="/meta", data="/data") == [1, 2]
