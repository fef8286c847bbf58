"""GRIB2 messages encoded from the WMO's tables, independently of the library that reads them."""

import struct
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

import numpy as np
from pyproj import Proj

EARTH_RADIUS_METERS = 6371229


def encode_signed(value, width=4):
    """Return `value` in GRIB2's sign-and-magnitude form."""
    return (abs(round(value)) | (value < 0) << (8 * width - 1)).to_bytes(width)


def encode_degrees(*values):
    return b"".join(encode_signed(value * 1e6) for value in values)


@dataclass(frozen=True)
class ModelGrid:
    """Rows run south to north from the first centre. Lambert, or rotated if it has a southern pole."""

    columns: int
    rows: int
    step: float  # metres, or rotated degrees
    first: tuple[float, float]  # latitude and longitude
    parallel: float = 0
    meridian: float = 0
    pole: tuple[float, float] | None = None

    def coarsen(self, factor):
        return replace(self, columns=self.columns // factor, rows=self.rows // factor, step=self.step * factor)

    @cached_property
    def centers(self):
        """The latitude and longitude of each cell, on (row, column)."""
        x, y = np.meshgrid(self.step * np.arange(self.columns), self.step * np.arange(self.rows))
        if self.pole is None:
            plane = Proj(
                proj="lcc", lat_1=self.parallel, lat_0=self.parallel, lon_0=self.meridian, R=EARTH_RADIUS_METERS
            )
            west, south = plane(*self.first[::-1])
            return plane(west + x, south + y, inverse=True)[::-1]
        lat = np.radians(self.first[0] + y)
        lon = np.radians(self.first[1] + x)
        tilt = np.radians(90 + self.pole[0])
        out = np.cos(lat) * np.cos(lon)
        east = np.cos(lat) * np.sin(lon)
        up = np.sin(lat)
        out, up = out * np.cos(tilt) - up * np.sin(tilt), out * np.sin(tilt) + up * np.cos(tilt)
        return np.degrees(np.arcsin(up)), (np.degrees(np.arctan2(east, out)) + self.pole[1] + 180) % 360 - 180

    def encode_section(self):
        head = struct.pack(">BIBBH", 0, self.rows * self.columns, 0, 0, 1 if self.pole else 30)
        head += b"\x06" + bytes(15) + struct.pack(">II", self.columns, self.rows)
        first = encode_degrees(self.first[0], self.first[1] % 360) + b"\x38"
        if self.pole is None:
            steps = encode_signed(self.step * 1000) * 2
            plane = encode_degrees(self.parallel, self.meridian % 360) + steps + b"\x00\x40"
            return head + first + plane + encode_degrees(self.parallel, self.parallel, 0, 0)
        last = self.first[0] + self.step * (self.rows - 1), (self.first[1] + self.step * (self.columns - 1)) % 360
        spacing = encode_degrees(*last, self.step, self.step) + b"\x40"
        return head + bytes(4) + b"\xff" * 4 + first + spacing + encode_degrees(self.pole[0], self.pole[1] % 360, 0)


HRRR_GRID = ModelGrid(1799, 1059, 3000, (21.138123, -122.719528), 38.5, -97.5)
NAQFC_GRID = ModelGrid(1473, 1025, 5079, (12.19, -133.459), 25, -95)
RAQDPS_GRID = ModelGrid(729, 599, 0.09, (-32, -39.5), pole=(-31.758312, -92.402969))
MASSDEN = (20, 0)
PMTF = (13, 193)
TEMPERATURE = (0, 0)
SMOKE = 62010
DUST = 62001


def encode_message(grid, values, init, lead, parameter=MASSDEN, mean=False, aerosol=None, center=7, statistic=0):
    """Return one simply packed field at 8 m: a snapshot, or with `mean` the `statistic` of the hour up to `lead`."""
    level = struct.pack(">BBBHBBI", 2, 0, 83, 0, 0, 1, lead - mean) + struct.pack(">BBIBBI", 103, 0, 8, 255, 0, 0)
    template = 0
    product = bytes(parameter) + level
    if mean:
        end = struct.pack(">H5B", *(init + timedelta(hours=lead)).timetuple()[:6])
        template = 8
        product = product + end + struct.pack(">BIBBBIBI", 1, 0, statistic, 2, 1, 1, 255, 0)
    elif aerosol:
        sizes = struct.pack(">HBBIBI", aerosol, 0, 7, 25, 0, 0) + b"\xff" + bytes(10)
        template = 48
        product = bytes(parameter) + sizes + level

    values = np.broadcast_to(values, (grid.rows, grid.columns))
    is_finite = np.isfinite(values)
    present = values[is_finite]
    low = np.float32(present.min())
    bits = 16 if present.max() > present.min() else 0
    exponent = int(np.ceil(np.log2((present.max() - low) / 65000))) if bits else 0
    packed = np.rint((present - low) / 2.0**exponent).clip(0).astype(">u2").tobytes() if bits else b""
    sections = {
        1: struct.pack(">HHBBBH5BBB", center, 0, 2, 1, 1, *init.timetuple()[:6], 0, 1),
        3: grid.encode_section(),
        4: struct.pack(">HH", 0, template) + product,
        5: struct.pack(">IHf", len(present), 0, low) + encode_signed(exponent, 2) + struct.pack(">HBB", 0, bits, 0),
        6: b"\xff" if is_finite.all() else b"\x00" + np.packbits(is_finite).tobytes(),
        7: packed,
    }
    body = b"".join(struct.pack(">IB", len(content) + 5, number) + content for number, content in sections.items())
    return b"GRIB\0\0\0\x02" + struct.pack(">Q", len(body) + 20) + body + b"7777"
