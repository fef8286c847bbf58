"""Truncation check for classic NetCDF. netCDF-C reads a missing end as zeros, which would pass for clean air."""

import math
import os
from pathlib import Path
from typing import BinaryIO

from smokecal.ingest.forecasts.errors import GridError

SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TYPE_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))  # bytes, by nc_type


class _HeaderParser:
    def __init__(self, file: BinaryIO, file_size: int) -> None:
        version = file.read(4)[3]
        self._file = file
        self._file_size = file_size
        self._count_width = 8 if version == 5 else 4
        self._offset_width = 4 if version == 1 else 8

    def compute_required_size(self) -> int:
        """Return the offset at which the last variable's data end."""
        record_count = self._read_count()
        dimension_sizes = []
        for _ in range(self._read_list_length()):
            self._skip_padded(self._read_count())
            dimension_sizes.append(self._read_count())
        self._skip_attributes()
        fixed_ends = [0]
        record_variables = []  # the end and size of each one's first record
        for _ in range(self._read_list_length()):
            self._skip_padded(self._read_count())
            shape = [dimension_sizes[self._read_count()] for _ in range(self._read_count())]
            self._skip_attributes()
            size = _TYPE_SIZES[self._read_integer(4)] * math.prod(length or 1 for length in shape)
            self._read_count()
            end = self._read_integer(self._offset_width) + size
            if shape[:1] == [0]:
                record_variables.append((end, size))
            else:
                fixed_ends.append(end)
        record_size = sum(size + -size % 4 * (len(record_variables) > 1) for _, size in record_variables)
        record_ends = [end + (record_count - 1) * record_size for end, _ in record_variables if record_count]
        return max(fixed_ends + record_ends)

    def _read_integer(self, width: int) -> int:
        if len(data := self._file.read(width)) < width:
            raise EOFError
        return int.from_bytes(data)

    def _read_count(self) -> int:
        return self._read_integer(self._count_width)

    def _read_list_length(self) -> int:
        self._read_integer(4)  # the list's tag
        return self._read_count()

    def _skip_padded(self, size: int) -> None:
        self._file.seek(min(size + -size % 4, self._file_size), os.SEEK_CUR)

    def _skip_attributes(self) -> None:
        for _ in range(self._read_list_length()):
            self._skip_padded(self._read_count())
            self._skip_padded(_TYPE_SIZES[self._read_integer(4)] * self._read_count())


def check_length(path: Path) -> None:
    """Raise GridError if the file is shorter than its header requires."""
    file_size = path.stat().st_size
    try:
        with path.open("rb") as file:
            is_complete = _HeaderParser(file, file_size).compute_required_size() <= file_size
    except EOFError, LookupError:
        is_complete = False
    if not is_complete:
        raise GridError(f"it is cut off: its {file_size:,} bytes are fewer than its header requires. Download it again")
