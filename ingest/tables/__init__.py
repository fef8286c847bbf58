"""The shared reader of users' tables: delimited text, workbooks, JSON, Parquet and data frames.

`read_table` leaves text as text, so that an id such as "007" is preserved, and keeps the numbers and timestamps of a
typed source. The `parse_` functions and `to_text` convert a column of either kind, and an invalid cell raises an
InputError that names its line.
"""

from smokecal.ingest.tables.reader import TableInput, read_table
from smokecal.ingest.tables.values import (
    convert_numeric_columns,
    find_column,
    match_cells,
    normalize_labels,
    parse_numbers,
    parse_positions,
    parse_times,
    raise_for_invalid_rows,
    require_column,
    to_text,
)

__all__ = [
    "TableInput",
    "convert_numeric_columns",
    "find_column",
    "match_cells",
    "normalize_labels",
    "parse_numbers",
    "parse_positions",
    "parse_times",
    "raise_for_invalid_rows",
    "read_table",
    "require_column",
    "to_text",
]
