"""Readers of monitor files. `read_file` yields any file's PM2.5 values as tables with the columns of `build_readings`.

| Module | Job |
|---|---|
| `reader` | Format detection, reshaping, and the steps that turn a table into readings |
| `layouts` | Publishers' conventions, from `layouts.toml`, and the record of which configuration keys were applied |
| `concentrations`, `stations`, `timestamps` | The parsing of values and flags, positions and times, for all formats |
| `airnow`, `purpleair`, `pairs` | Logic that is specific to those sources |
"""

from smokecal.ingest.monitors.layouts import MonitorFile
from smokecal.ingest.monitors.reader import read_file
from smokecal.ingest.monitors.stations import is_airnow_site_list, read_sites

VERSION = 4  # incremented when an unchanged file would be read differently

__all__ = ["VERSION", "MonitorFile", "is_airnow_site_list", "read_file", "read_sites"]
