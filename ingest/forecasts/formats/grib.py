"""GRIB2 files and their `.idx` inventories. GDAL decodes only the messages that may contain the variable."""

import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
lazy from rasterio.io import MemoryFile

from smokecal.configs.feeds import FIRST_FIELD, GridOptions
from smokecal.ingest.forecasts.errors import GridError, check_size
from smokecal.ingest.forecasts.mesh import Mesh
from smokecal.ingest.forecasts.source import GridSource, Periods, build_statistic_error, select_variable

SIGNATURE = b"GRIB"
_INDEX_LINE = re.compile(r"[\d.]+:(\d+):d=\d+:([^:]+):([^:]*):[^:]*:?(.*)")
_TRUNCATED_MESSAGE = "it is cut off or damaged: a GRIB2 message does not have its stated length. Download it again"
_MAX_GAP_BYTES = 4096  # between messages: bulletin headers, padding, or an extra byte from a range request
_AEROSOL_CATEGORIES = (13, 20)
_AEROSOL_TEMPLATES = (44, 45, 46, 48)
_AEROSOL_TYPES = {62000: "Total aerosol", 62001: "Dust dry", 62010: "Particulate organic matter dry"}
# For each product template of a time interval, the offset in section 4 of its statistical process (code table 4.10).
_STATISTIC_OFFSETS = {8: 46, 11: 49, 12: 48, 42: 48, 43: 51, 46: 59}
_STATISTICS = {1: "sum", 2: "maximum", 3: "minimum", 4: "difference", 6: "standard deviation", 11: "sum"}
_SECTION_PREFIX_BYTES = 64
_HRRR_KILOGRAMS_SINCE = pd.Timestamp("2021-12-21 18:00")  # earlier runs wrote ug/m3 under a code whose units are kg/m3

type RecordKey = tuple[str, ...]  # a record's variable, level and any other qualifiers, but not its time


@dataclass(frozen=True)
class IndexRecord:
    """One line of an `.idx`: a record's byte range, whose `stop` is None for the file's last, and its key."""

    start: int
    stop: int | None
    key: RecordKey


def get_index_path(path: Path) -> Path:
    """Return the path of the `.idx` beside a GRIB2 file."""
    return path.with_name(f"{path.name}.idx")


def parse_index(text: str) -> list[IndexRecord]:
    """Return the records of a wgrib2 inventory, in its order."""
    matches = [_INDEX_LINE.fullmatch(line.strip()) for line in text.splitlines() if line.strip()]
    if not matches or None in matches:
        raise GridError("its .idx is not an index of GRIB2 records. Check the address")
    entries = [(int(match[1]), (match[2], match[3], *filter(None, match[4].split(":")))) for match in matches if match]
    starts = sorted({start for start, _ in entries})
    stops = dict(zip(starts, [*starts[1:], None], strict=True))
    return [IndexRecord(start, stops[start], key) for start, key in entries]


def format_index_line(offset: int, key: RecordKey) -> str:
    """Return an inventory line, without a time, that `parse_index` reads back."""
    return f"1:{offset}:d=0:{key[0]}:{key[1]}::{':'.join(key[2:])}\n"


def select_record_key(keys: Iterable[RecordKey], variable: str | None) -> RecordKey:
    """Return the one key that matches `variable`: a name, followed after colons by any of the key's qualifiers."""
    keys = list(dict.fromkeys(keys))
    requested_name, *qualifiers = (part.strip() for part in (variable or "").strip(":").split(":"))
    name = select_variable(list(dict.fromkeys(key[0] for key in keys)), requested_name or None)
    named_keys = [key for key in keys if key[0] == name]
    matches = [key for key in named_keys if set(map(str.lower, qualifiers)) <= set(map(str.lower, key))]
    if len(matches) != 1 and variable != FIRST_FIELD:
        choices = " or ".join(f'"{":".join(key)}"' for key in (matches or named_keys)[:12])
        raise GridError(
            f"{len(matches) or 'none'} of its records match {variable or name!r}. Set [forecast] variable to {choices}"
        )
    return matches[0]


@dataclass(frozen=True)
class _Message:
    """A byte range of a file. Its position is not compared, so that a moved file matches in `_read_metadata`."""

    path: Path = field(compare=False)
    start: int = field(compare=False)
    length: int
    product_section: bytes  # the first _SECTION_PREFIX_BYTES of section 4

    def read_content(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)

    @contextmanager
    def open_raster(self) -> Iterator[Any]:
        with MemoryFile(self.read_content(), ext="grib2") as memory_file, memory_file.open(driver="GRIB") as raster:
            yield raster

    @property
    def template(self) -> int:
        return int.from_bytes(self.product_section[7:9])

    @property
    def statistic(self) -> str | None:
        """The statistical process, if it is one of _STATISTICS."""
        offset = _STATISTIC_OFFSETS.get(self.template)
        return _STATISTICS.get(self.product_section[offset]) if offset else None

    @property
    def aerosol_qualifiers(self) -> RecordKey:
        """The aerosol's type and size, spelled as in an `.idx`."""
        if self.template not in _AEROSOL_TEMPLATES:
            return ()
        aerosol_type, interval_type, scale, size = struct.unpack_from(">HBBI", self.product_section, 11)
        size_limit = [f"aerosol_size <{size / 10**scale:g}"] if interval_type == 0 else []
        return f"aerosol={_AEROSOL_TYPES.get(aerosol_type, aerosol_type)}", *size_limit


@dataclass(frozen=True)
class _Band:
    message: _Message
    number: int
    key: RecordKey
    description: str
    units: str
    mesh: Mesh
    reference_time: pd.Timestamp
    start: pd.Timestamp
    end: pd.Timestamp

    def read_values(self) -> np.ndarray:
        with self.message.open_raster() as raster:
            values = raster.read(self.number, out_dtype=np.float32)
            if (fill_value := raster.nodatavals[self.number - 1]) is not None:
                values[values == np.float32(fill_value)] = np.nan
        return values


def read_grib(path: Path, options: GridOptions) -> GridSource:
    """Return the records that `options.variable` selects, in time order."""
    with path.open("rb") as file:
        messages = list(_scan_messages(path, file))
    messages, variable = _filter_by_index(path, messages, options.variable)
    try:  # opening a message is slow, so the aerosol categories are tried first
        bands = _read_bands([message for message in messages if message.product_section[9] in _AEROSOL_CATEGORIES])
        key = select_record_key((band.key for band in bands), variable)
    except GridError:
        bands = _read_bands(messages)
        key = select_record_key((band.key for band in bands), variable)
    matches = sorted((band for band in bands if band.key == key), key=lambda band: band.end)
    steps = [band for band in matches if band.message.statistic is None]
    if not steps:
        raise build_statistic_error(key[0], str(matches[0].message.statistic))
    if len({(band.mesh, band.reference_time) for band in steps}) > 1:
        raise GridError("it contains several runs or grids. Supply one run per file")
    return GridSource(
        format="grib2",
        variable=key[0],
        variables=tuple(dict.fromkeys(":".join(band.key) for band in bands)),
        units=steps[0].units,
        mesh=steps[0].mesh,
        periods=Periods.from_bounds(
            pd.DatetimeIndex([band.start for band in steps]), pd.DatetimeIndex([band.end for band in steps])
        ),
        read_field=lambda step: steps[step].read_values(),
        descriptions=(steps[0].description,),
        reference_time=steps[0].reference_time,
    )


def _scan_messages(path: Path, file: BinaryIO) -> Iterator[_Message]:
    """Yield each message, checking its length, because GDAL silently skips a truncated last message."""
    file_size = path.stat().st_size

    def read_bytes(offset: int, count: int) -> bytes:
        file.seek(min(offset, file_size))
        return file.read(count)

    start = 0
    while (gap := read_bytes(start, _MAX_GAP_BYTES).find(SIGNATURE)) >= 0:
        start += gap
        indicator = read_bytes(start, 16)
        if indicator[7:8] == b"\x01":
            raise GridError("it is GRIB edition 1. Convert it to GRIB2 or NetCDF")
        length = int.from_bytes(indicator[8:])
        if length < 20 or read_bytes(start + length - 4, 4) != b"7777":
            raise GridError(_TRUNCATED_MESSAGE)
        position = start + 16
        sections = {}
        while 4 not in sections:
            section = read_bytes(position, _SECTION_PREFIX_BYTES)
            section_length = int.from_bytes(section[:4])
            position += section_length
            if section_length < 5 or position >= start + length:
                raise GridError(_TRUNCATED_MESSAGE)
            sections[section[4]] = section
        side = int(int.from_bytes(sections[3][6:10]) ** 0.5)
        check_size(1, side, side)
        yield _Message(path, start, length, sections[4])
        start += length
    if file_size - start > _MAX_GAP_BYTES:
        raise GridError(_TRUNCATED_MESSAGE)


def _filter_by_index(path: Path, messages: list[_Message], variable: str | None) -> tuple[list[_Message], str | None]:
    """Return the messages that the file's `.idx` selects, and `variable` without the qualifiers that it resolved.

    Without an `.idx` whose offsets match the file, both are returned unchanged.
    """
    records = []
    with suppress(OSError, GridError):
        records = parse_index(get_index_path(path).read_text("ascii", "replace"))
    if {record.start for record in records} != {message.start for message in messages}:
        return messages, variable
    key = select_record_key((record.key for record in records), variable)
    starts = {record.start for record in records if record.key == key}
    name = variable and variable.strip(":").partition(":")[0]
    return [message for message in messages if message.start in starts], name


def _read_bands(messages: list[_Message]) -> list[_Band]:
    bands = []
    for message in messages:
        mesh, tags_by_number = _read_metadata(message, sha256(message.read_content()).digest())
        bands += [_parse_band(message, number, tags, mesh) for number, tags in tags_by_number.items()]
    return bands


@lru_cache(maxsize=256)
def _read_metadata(message: _Message, _content_hash: bytes) -> tuple[Mesh, dict[int, dict[str, str]]]:
    """Return the mesh and each band's tags. GDAL decodes a message to open it, and a download is opened twice."""
    with message.open_raster() as raster:
        check_size(1, *raster.shape)
        return _read_mesh(raster), {number: raster.tags(number) for number in raster.indexes}


def _parse_band(message: _Message, number: int, tags: dict[str, str], mesh: Mesh) -> _Band:
    def parse_seconds(tag: str) -> int:
        return int(tags[tag].split()[0])

    reference_time = pd.Timestamp(parse_seconds("GRIB_REF_TIME"), unit="s")
    name = tags["GRIB_ELEMENT"]
    level = tags["GRIB_SHORT_NAME"]
    level = "surface" if level == "0-SFC" else re.sub(r"-HTGL$", " m above ground", level)
    units = re.sub(r"[][()]", "", tags.get("GRIB_UNIT", "")).replace("10^-6g", "ug")
    is_ncep = tags.get("GRIB_IDS", "").startswith("CENTER=7(")
    if name == "MASSDEN" and is_ncep and reference_time < _HRRR_KILOGRAMS_SINCE:
        units = "ug/m3"
    return _Band(
        message,
        number,
        key=(name, level, *message.aerosol_qualifiers),
        description=tags.get("GRIB_COMMENT", ""),
        units=units,
        mesh=mesh,
        reference_time=reference_time,
        start=reference_time + pd.Timedelta(seconds=parse_seconds("GRIB_FORECAST_SECONDS")),
        end=pd.Timestamp(parse_seconds("GRIB_VALID_TIME"), unit="s"),
    )


def _read_mesh(raster: Any) -> Mesh:
    if raster.crs is None:
        raise GridError("its kind of grid is not known. Regrid it to latitude and longitude")
    transform = raster.transform
    y = transform.f + transform.e * (np.arange(raster.height) + 0.5)
    x = transform.c + transform.a * (np.arange(raster.width) + 0.5)
    crs = raster.crs.to_wkt()
    is_unrotated = raster.crs.is_geographic and "rotation" not in crs.lower() and "ob_tran" not in crs
    return Mesh(y.round(6), x.round(6)) if is_unrotated else Mesh(y, x, crs)
