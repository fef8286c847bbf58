"""Forecast grids: file readers, regridding, downloads, and the archive of runs."""

from smokecal.ingest.forecasts.reader import read_forecast

__all__ = ["read_forecast"]
