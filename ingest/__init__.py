"""Fetching, reading and checking forecast grids and monitor feeds."""

lazy from smokecal.ingest.forecasts import read_forecast
lazy from smokecal.ingest.reading import read_monitors

__all__ = ["read_forecast", "read_monitors"]
