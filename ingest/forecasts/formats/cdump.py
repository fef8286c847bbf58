"""HYSPLIT's binary concentration file: big-endian Fortran records, packed or unpacked."""

import os
import struct
from datetime import datetime
from typing import BinaryIO

import numpy as np
import pandas as pd

from smokecal.configs.feeds import GridOptions
from smokecal.ingest.forecasts.errors import GridError, check_size
from smokecal.ingest.forecasts.mesh import Mesh, build_regular_axis
from smokecal.ingest.forecasts.source import GridSource, Periods, select_variable

SIGNATURE = struct.pack(">i", 32)  # the length of the first record
DEPOSITION_ONLY_MESSAGE = "it contains deposition only (level 0). Run HYSPLIT with a level above the ground"
_PACKED_CELL = np.dtype([("column", ">i2"), ("row", ">i2"), ("value", ">f4")])
_BAD_RECORD_MESSAGE = "it is cut off or damaged: a record does not have its stated length. Download it again"


class _RecordReader:
    """Reads Fortran records, each of which lies between two copies of its length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self._position = 0

    @property
    def is_at_end(self) -> bool:
        return self._position >= self._size

    def skip_record(self) -> tuple[int, int]:
        """Advance over one record, and return the offset and length of its content."""
        marker = self.read_bytes(self._position, 4)
        offset = self._position + 4
        length = int.from_bytes(marker)
        if self.read_bytes(offset + length, 4) != marker:
            raise GridError(_BAD_RECORD_MESSAGE)
        self._position = offset + length + 4
        return offset, length

    def read_record(self) -> bytes:
        return self.read_bytes(*self.skip_record())

    def read_bytes(self, offset: int, length: int) -> bytes:
        if offset + length > self._size:
            raise GridError(_BAD_RECORD_MESSAGE)
        self._file.seek(offset)
        return self._file.read(length)


def read_cdump(file: BinaryIO, options: GridOptions) -> GridSource:
    """Return one pollutant's lowest level above the ground. `file` must stay open while the source is read."""
    reader = _RecordReader(file)
    release_count, is_packed = struct.unpack_from(">2i", reader.read_record(), 24)
    for _ in range(release_count):
        reader.skip_record()
    row_count, column_count, lat_step, lon_step, south, west = struct.unpack(">2i4f", reader.read_record())
    check_size(1, row_count, column_count)
    levels = np.frombuffer(reader.read_record(), ">i4")[1:]
    pollutants = [_decode_name(name) for (name,) in struct.iter_unpack("4s", reader.read_record()[4:])]
    if not (levels > 0).any():
        raise GridError(DEPOSITION_ONLY_MESSAGE)
    lowest_level = levels[levels > 0].min()

    starts = []
    ends = []
    extents = {}  # the offset and length of the values, by pollutant and step
    while not reader.is_at_end:
        starts.append(_decode_time(reader.read_record()))
        ends.append(_decode_time(reader.read_record()))
        for _ in range(len(pollutants) * len(levels)):
            offset, length = reader.skip_record()
            name, level = struct.unpack(">4si", reader.read_bytes(offset, min(length, 8)))
            if level == lowest_level:
                extents[_decode_name(name), len(ends) - 1] = offset + 8, length - 8
    if set(extents) != {(name, step) for name in pollutants for step in range(len(ends))}:
        raise GridError("it is damaged: its records do not match its pollutants and levels. Download it again")

    variable = select_variable(pollutants, options.variable, pollutants[0] if len(pollutants) == 1 else None)
    # A run that starts from a particle dump opens with a period of zero length.
    steps = [step for step in range(len(ends)) if starts[step] != ends[step]] or list(range(len(ends)))

    def read_field(step: int) -> np.ndarray:
        data = reader.read_bytes(*extents[variable, steps[step]])
        if is_packed:
            return _unpack_field(data, row_count, column_count)
        return np.frombuffer(data, ">f4").reshape(row_count, column_count)

    return GridSource(
        format="cdump",
        variable=variable,
        variables=tuple(pollutants),
        units="g/m3",  # the file stores none, and BlueSky emits grams
        mesh=Mesh(build_regular_axis(south, lat_step, row_count), build_regular_axis(west, lon_step, column_count)),
        periods=Periods.from_bounds(pd.DatetimeIndex(starts)[steps], pd.DatetimeIndex(ends)[steps]),
        read_field=read_field,
    )


def _decode_name(name: bytes) -> str:
    return name.decode("latin-1").strip()


def _decode_time(record: bytes) -> datetime:
    year, month, day, hour, minute, _ = struct.unpack(">6i", record)
    return datetime(year + (2000 if year < 40 else 1900 if year < 100 else 0), month, day, hour, minute)


def _unpack_field(data: bytes, row_count: int, column_count: int) -> np.ndarray:
    """Return the (row, column) field of a packed record, which lists only the non-zero cells."""
    cells = np.frombuffer(data, _PACKED_CELL, offset=4)
    rows = cells["row"].astype(int) - 1
    columns = cells["column"].astype(int) - 1
    is_outside = (rows < 0) | (rows >= row_count) | (columns < 0) | (columns >= column_count)
    if len(cells) != int.from_bytes(data[:4]) or is_outside.any():
        raise GridError("it is damaged: a packed record lists cells that are not on its grid. Download it again")
    field = np.zeros((row_count, column_count), np.float32)
    field[rows, columns] = cells["value"]
    return field
