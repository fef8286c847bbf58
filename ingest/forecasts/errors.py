"""The error that grid readers raise, and the limits on a grid's size."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from smokecal.configs.errors import InputError

MAX_RUN_VALUES = 2**29  # 2 GiB of float32: five times a 72-hour run on a 1751 x 751 grid
MAX_GRID_CELLS = 2**25  # the globe at 0.05 degrees has 26 million
MAX_DIMENSION_SIZE = 2**15
# The exceptions that the decoding libraries raise on malformed bytes.
DECODING_ERRORS = (
    OSError,
    RuntimeError,
    ValueError,
    LookupError,
    AttributeError,
    TypeError,
    ArithmeticError,
    struct.error,
)


class GridError(Exception):
    """A defect in a grid and its remedy, without the file's name, which `translate_errors` adds."""


def check_size(hour_count: int, row_count: int, column_count: int) -> None:
    """Raise GridError if a run of this shape is empty or exceeds the limits."""
    shape = hour_count, row_count, column_count
    cell_count = row_count * column_count
    is_too_large = hour_count * cell_count > MAX_RUN_VALUES or cell_count > MAX_GRID_CELLS
    if is_too_large or min(shape) < 1 or max(shape) > MAX_DIMENSION_SIZE:
        raise GridError(
            f"it has {hour_count} hours of {column_count} x {row_count} cells; the limits are {MAX_GRID_CELLS:,} cells "
            f"and {MAX_RUN_VALUES:,} values. Download it again, or crop it to your region"
        )


@contextmanager
def translate_errors(name: Path | str, decoding_errors: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Re-raise a GridError, a MemoryError or any of `decoding_errors` as an InputError that starts with `name`."""
    try:
        yield
    except GridError as error:
        raise InputError(f"{name}: {error}.") from None
    except MemoryError:
        raise InputError(f"{name}: it does not fit in memory. Crop it to your region.") from None
    except InputError:
        raise
    except decoding_errors as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name}: the file is cut off or damaged ({cause}). Download it again.") from None
