import hashlib
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import netCDF4
import numpy as np
import pandas as pd
import pytest

from smokecal.configs.settings import Settings
from smokecal.ingest.download import client
from smokecal.ingest.monitors import read_file
from smokecal.ingest.reading import resolve_monitor_file
from tests.publishers import to_bytes


@pytest.fixture
def make_settings(tmp_path):
    def make_settings(*monitors, forecast=None, exclude=(), **region):
        return Settings(
            directory=tmp_path,
            region={"bbox": [-124.8, 45.5, -116.9, 49.0], "timezone": "America/Los_Angeles", **region},
            forecast={"format": "bluesky", "path": "{init:%Y%m%d%H}/run.nc", "delay": "0h", **(forecast or {})},
            monitors=[
                feed if "format" in feed else {"timezone": "UTC", **feed}
                for feed in monitors or [{"path": "monitors.csv"}]
            ],
            exclude=exclude,
        )

    return make_settings


@pytest.fixture(scope="session")
def format_readings_csv():
    def format_readings(sites, start="2015-08-20"):
        """`sites` maps (id, latitude, longitude) to hourly values; the first hour ends an hour after `start`."""
        rows = [
            f"{time:%Y-%m-%d %H:%M},{site},{latitude},{longitude},{value}\n"
            for (site, latitude, longitude), values in sites.items()
            for time, value in zip(pd.date_range(start, periods=len(values), freq="h"), values, strict=True)
        ]
        return "time,site,latitude,longitude,pm25\n" + "".join(rows)

    return format_readings


@pytest.fixture(scope="session")
def parse_hours():
    def parse_hours(path, **keys):
        """Return the unflagged readings of a file with one monitor, by the hour's start, without quality control."""
        file, _ = resolve_monitor_file(path, keys)
        readings = pd.concat(read_file(file))
        assert readings["site"].nunique() == 1
        assert not file.notes
        return readings[readings["flag"] == ""].set_index("start")["pm25"].dropna().sort_index()

    return parse_hours


@pytest.fixture(scope="session")
def write_bluesky():
    def write(path, init="2015-08-22", values=None, units="ug/m^3", west=-121.0, **attributes):
        """`values` is (time, layer, row, column)."""
        values = np.arange(72.0).reshape(3, 1, 4, 6) if values is None else values
        steps, layers, rows, columns = values.shape
        ends = pd.date_range(init, periods=steps + 1, freq="h")[1:]
        flags = np.stack([ends.year * 1000 + ends.day_of_year, ends.hour * 10000], axis=1).astype("i4")
        geometry = {"XORIG": west, "YORIG": 46, "XCELL": 0.04, "YCELL": 0.04}
        geometry |= {"XCENT": west + (columns - 1) * 0.02, "YCENT": 46 + (rows - 1) * 0.02}
        path.parent.mkdir(parents=True, exist_ok=True)
        with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
            sizes = {"TSTEP": None, "DATE-TIME": 2, "LAY": layers, "VAR": 1, "ROW": rows, "COL": columns}
            for name, size in sizes.items():
                file.createDimension(name, size)
            file.setncatts({name: float(np.float32(value)) for name, value in geometry.items()})
            file.setncatts({"GDTYP": 1, "TSTEP": 10000 * (steps > 1), "SDATE": flags[0, 0], "STIME": flags[0, 1]})
            file.setncatts(attributes)
            file.createVariable("TFLAG", "i4", ("TSTEP", "VAR", "DATE-TIME"))[:] = flags[:, None] * (steps > 1)
            file.createVariable("PM25", "f4", ("TSTEP", "LAY", "ROW", "COL"))[:] = values
            file["PM25"].units = units.ljust(16)
        return path

    return write


@pytest.fixture(scope="session")
def encode_cdump():
    def encode(grams, packed, levels=(100,)):
        """`grams` is (time, level, row, column), from 2015-08-22 00Z."""
        records = [
            struct.pack(">4s7i", b"AWRF", 15, 8, 21, 12, 0, 1, packed),
            struct.pack(">4i3fi", 15, 8, 22, 0, 46, -121, 10, 0),
            struct.pack(">2i4f", *grams.shape[2:], 0.04, 0.04, 46, -121),
            struct.pack(f">{len(levels) + 1}i", len(levels), *levels),
            struct.pack(">i4s", 1, b"PM25"),
        ]
        for hour, layers in enumerate(grams):
            records += [struct.pack(">6i", 15, 8, 22, hour + later, 0, 0) for later in (0, 1)]
            for level, layer in zip(levels, layers, strict=True):
                cells = [struct.pack(">2hf", i + 1, j + 1, layer[j, i]) for j, i in np.argwhere(layer)]
                data = struct.pack(">i", len(cells)) + b"".join(cells) if packed else layer.astype(">f4").tobytes()
                records.append(struct.pack(">4si", b"PM25", level) + data)
        return b"".join(struct.pack(f">i{len(record)}si", len(record), record, len(record)) for record in records)

    return encode


@dataclass
class FileServer:
    """The state of a loopback file server. `faults` lists, for a path, the outcomes of its next requests."""

    url: str = ""
    files: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    default: object = 404
    log: list = field(default_factory=list)  # (path, outcome)

    def take_log(self):
        log = self.log
        self.log = []
        return log


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        file_server = self.server.state
        path = self.path.partition("?")[0]
        body = to_bytes(file_server.files.get(path, b""))
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        if file_server.faults.get(path):
            outcome = file_server.faults[path].pop(0)
        elif path not in file_server.files:
            outcome = file_server.default
        else:
            outcome = 304 if self.headers["If-None-Match"] == etag else 200
        file_server.log.append((path, outcome))
        if outcome == "stall":
            time.sleep(0.5)
            return
        if outcome == "disconnect":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nETag: " + etag.encode() + b"\r\n\r\n" + body[:-5])
            return
        self.send_response(outcome if isinstance(outcome, int) else 200)
        body = body if outcome in (200, "cut", "slow") else b""
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if outcome == "slow":
            for byte in body:
                self.wfile.write(bytes([byte]))
                time.sleep(0.02)
        else:
            self.wfile.write(body[: len(body) // 2] if outcome == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def file_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "BACKOFF_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.state = FileServer(f"http://127.0.0.1:{server.server_port}")
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.state
        server.shutdown()
