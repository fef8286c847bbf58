"""The download of the reference data, against a local server."""

import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pandas as pd
import pytest

from benchmarks import reference_data
from benchmarks.reference_data import (
    ORIGINS,
    Origin,
    compute_checksum,
    convert_los_angeles_pairs,
    download_table,
    get_data_path,
)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_keeps_only_a_table_with_the_expected_checksum(server_url, tmp_path):
    (tmp_path / "source.csv").write_text(
        "timestamp_utc,airnow_pm25_obs_ug_m3,"
        + ",".join(f"{model}_pm25_fcst_tplus1_ug_m3" for model in ("geoscf", "naqfc", "cams"))
        + "".join(f"\n2023-01-01 0{hour}:00:00+00:00,{hour}.12345,1{hour},2{hour},3{hour}" for hour in range(3))
    )
    expected = (
        b"time,site,latitude,longitude,observed,forecast_naqfc,forecast_geoscf,forecast_cams\n"
        b"2023-01-01 01:00:00,Los Angeles,33.985,-118.122,0.123,,,\n"
        b"2023-01-01 02:00:00,Los Angeles,33.985,-118.122,1.123,20,10,30\n"
    )
    origin = Origin("source.csv", compute_checksum(expected), convert_los_angeles_pairs)
    assert pd.read_csv(download_table("pairs/a.csv", origin, tmp_path, server_url)).forecast_naqfc[1] == 20
    with pytest.raises(ValueError, match="does not give the table"):
        download_table(
            "b.csv",
            replace(origin, sha256=compute_checksum(expected.replace(b"1.123", b"1.124"))),
            tmp_path,
            server_url,
        )
    with pytest.raises(httpx.HTTPStatusError):
        download_table("b.csv", replace(origin, url_path="gone.csv"), tmp_path, server_url)
    assert not (tmp_path / "b.csv").exists()


@pytest.mark.parametrize("name", ORIGINS)
def test_checksums_match_the_shared_tables(shared_directory, name):
    assert compute_checksum((shared_directory / "data" / name).read_bytes()) == ORIGINS[name].sha256


def test_missing_data_error_states_whether_it_is_downloadable(tmp_path, monkeypatch):
    for directory in ("SHARED_DIRECTORY", "DOWNLOAD_DIRECTORY"):
        monkeypatch.setattr(reference_data, directory, tmp_path / directory)
    with pytest.raises(FileNotFoundError, match="downloads it"):
        get_data_path("wa2015")
    with pytest.raises(FileNotFoundError, match="cannot be rebuilt"):
        get_data_path("pairs/montana_hrrr.csv")
