"""A loopback HTTP server that imitates NOAA's and ECCC's paths, indexes, byte ranges, schedules and errors.

    with Publishers(smoke, now=datetime(2025, 8, 1, 2)) as server:
        ...  # [[forecast]] source = "hrrr", mirror = server.url

`smoke(latitude, longitude, time)` gives ug/m3. Files are generated on request, at full size unless `coarsen` is set.
"""

import re
import threading
import time
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path

import numpy as np

from tests.grib_files import DUST, HRRR_GRID, NAQFC_GRID, PMTF, RAQDPS_GRID, SMOKE, TEMPERATURE, encode_message

PATHS = {
    "hrrr": r"/hrrr\.(?P<day>\d{8})/conus/hrrr\.t(?P<hour>\d\d)z\.wrfsfcf(?P<lead>\d\d)\.grib2(\.idx)?",
    "rrfs": r"/rrfs\.(?P<day>\d{8})/(?P<hour>00|03|06|09|12|15|18|21)/"
    r"rrfs\.t(?P=hour)z\.2dfld\.3km\.f(?P<lead>\d{3})\.conus\.grib2(\.idx)?",
    "naqfc": r"/AQMv(?P<version>\d)/CS/(?P<day>\d{8})/(?P<hour>06|12)/"
    r"aqm\.t(?P=hour)z\.ave_1hr_pm25\.(?P=day)\.227\.grib2",
    "nomads": r"/pub/data/nccf/com/aqm/prod/aqm\.(?P<day>\d{8})/(?P<hour>06|12)/"
    r"aqm\.t(?P=hour)z\.ave_1hr_pm25\.227\.grib2",
    "raqdps": r"/(?P<day>\d{8})/WXO-DD/model_raqdps/10km/grib2/(?P<hour>00|12)/(?P<lead>\d{3})/"
    r"(?P=day)T(?P=hour)Z_MSC_RAQDPS_PM2\.5-WildfireSmokePlume_Sfc_RLatLon0\.09_PT(?P=lead)H\.grib2",
}
GRIDS = {"hrrr": HRRR_GRID, "rrfs": HRRR_GRID, "naqfc": NAQFC_GRID, "raqdps": RAQDPS_GRID}
LAST_LEAD = {"hrrr": 48, "rrfs": 84, "naqfc": 72, "raqdps": 72}
# Minutes from a run's start to its first lead, and from one lead to the next. A long RRFS run takes 212.
SCHEDULES = {"hrrr": (51, 1.35), "rrfs": (100, 4 / 3), "naqfc": (300, 0), "raqdps": (200, 0.5)}
BACKGROUND_PM25 = 5  # ug/m3, which NAQFC adds to the smoke


def simulate_plume(latitude, longitude, time):
    """Return ug/m3 of a plume over Missoula that peaks at 18Z."""
    distance = np.hypot(latitude - 46.9, (longitude + 114) * 0.7)
    return (110 + 90 * np.cos((time.hour - 18) * np.pi / 12)) * np.exp(-distance)


def to_bytes(body):
    """Return a response body that is given as bytes, text or a Path."""
    if isinstance(body, Path):
        return body.read_bytes()
    return body.encode() if isinstance(body, str) else body


@dataclass
class Publishers:
    """The server's settings and its request log. Use it as a context manager."""

    smoke: object = simulate_plume
    now: datetime | None = None  # the publishers' clock; None when everything has long been published
    coarsen: int = 1
    late: dict = field(default_factory=dict)  # (source, run start): the extra delay
    faults: dict = field(default_factory=dict)  # a pattern in the path: a status, "cut", or "no ranges"
    files: dict = field(default_factory=dict)  # other paths: bytes, text or a Path
    latency: float = 0  # seconds
    sends_last_modified: bool = True  # whether responses have Last-Modified
    log: list = field(default_factory=list)  # (path, status, bytes sent)
    tls_context: object = None  # an ssl.SSLContext, to serve HTTPS
    port: int = 0  # any free one
    url: str = ""

    def __enter__(self):
        self._get_records = lru_cache(16)(self._encode_records)
        self._encoding_lock = threading.Lock()
        self._grids = {source: grid.coarsen(self.coarsen) for source, grid in GRIDS.items()}
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.publishers = self
        if self.tls_context:
            self._server.socket = self.tls_context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self.tls_context else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def take_log(self):
        log = self.log
        self.log = []
        return log

    def get_content(self, path):
        """Return a file's bytes and publication time, or None if it does not exist yet."""
        if path in self.files:
            return to_bytes(self.files[path]), None
        source = next((source for source, pattern in PATHS.items() if re.fullmatch(pattern, path)), None)
        if source is None:
            return None
        match = re.fullmatch(PATHS[source], path)
        source = "naqfc" if source == "nomads" else source
        init = datetime.strptime(match["day"] + match["hour"], "%Y%m%d%H")
        lead = int(match.groupdict().get("lead", 0))
        first_minutes, minutes_per_lead = SCHEDULES[source]
        published = (
            init
            + timedelta(minutes=first_minutes + minutes_per_lead * lead)
            + self.late.get((source, init), timedelta(0))
        )
        version = 7 if init >= datetime(2024, 5, 14) else 6 if init >= datetime(2021, 7, 20) else 5
        exists = (
            lead <= (18 if init.hour % 6 else LAST_LEAD[source])
            and int(match.groupdict().get("version", version)) == version
        )
        if not exists or (self.now and published > self.now):
            return None
        with self._encoding_lock:
            records = self._get_records(source, init, lead)
        if not path.endswith(".idx"):
            return b"".join(records.values()), published
        starts = accumulate(map(len, records.values()), initial=0)
        lines = (
            f"{n + 1}:{start}:d={init:%Y%m%d%H}:{name}\n"
            for n, (name, start) in enumerate(zip(records, starts, strict=False))
        )
        return "".join(lines).encode(), published

    def _encode_records(self, source, init, lead):
        """Return the GRIB2 messages of a file, by their description in its index."""
        grid = self._grids[source]

        def get_smoke(hours):
            return self.smoke(*grid.centers, init + timedelta(hours=hours))

        if source == "naqfc":
            masked = np.where(grid.centers[0] < 20, np.nan, BACKGROUND_PM25)
            means = (
                (hour, masked + (get_smoke(hour - 1) + get_smoke(hour)) / 2) for hour in range(1, LAST_LEAD[source] + 1)
            )
            return {hour: encode_message(grid, values, init, hour, PMTF, mean=True) for hour, values in means}
        if source == "raqdps":
            return {"": encode_message(grid, get_smoke(lead) / 1e9, init, lead, center=54)}
        lead_text = f"{lead} hour fcst" if lead else "anl"
        stored = get_smoke(lead) / (1e9 if init >= datetime(2021, 12, 21, 18) else 1)
        temperature = encode_message(grid.coarsen(4), np.arange(grid.columns // 4) + 280.0, init, lead, TEMPERATURE)
        records = {f"TMP:{height} m above ground:{lead_text}:": temperature for height in range(2 + min(lead, 2))}
        name = f"MASSDEN:8 m above ground:{lead_text}:"
        if source == "hrrr":
            return records | {
                name: encode_message(grid, stored, init, lead),
                f"UGRD:10 m above ground:{lead_text}:": temperature,
            }
        return records | {
            f"{name}aerosol=Dust dry:aerosol_size <2.5e-06": encode_message(grid, 7e-7, init, lead, aerosol=DUST),
            f"{name}aerosol=Particulate organic matter dry:aerosol_size <2.5e-06": encode_message(
                grid, stored, init, lead, aerosol=SMOKE
            ),
        }


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        pass  # a client that disconnects


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server.publishers
        path = self.path.partition("?")[0]
        time.sleep(server.latency)
        fault = next((fault for pattern, fault in server.faults.items() if re.search(pattern, self.path)), None)
        content = None if isinstance(fault, int) else server.get_content(path)
        status = fault if isinstance(fault, int) else 404
        body = b"<?xml version='1.0'?><Error/>"
        headers = {}
        if content:
            status = 200
            body, published = content
            headers["ETag"] = f'"{zlib.crc32(body)}"'
            if published and server.sends_last_modified:
                headers["Last-Modified"] = format_datetime(published.replace(tzinfo=UTC), usegmt=True)
            byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            if self.headers["If-None-Match"] == headers["ETag"]:
                status = 304
                body = b""
            elif byte_range and fault != "no ranges":
                first = int(byte_range[1])
                last = min(int(byte_range[2] or len(body)), len(body) - 1)
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                status = 206
                body = body[first : last + 1]
        server.log.append((path, status, len(body)))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = fault == "cut"
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass
