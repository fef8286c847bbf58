"""Deleting products, fits and downloads that are no longer needed. Only files that smokecal wrote are deleted."""

from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd

from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK
from smokecal.configs.settings import Settings
from smokecal.flows.fitting import FitStore
from smokecal.flows.inputs import Inputs
from smokecal.flows.publishing import prune_destination
from smokecal.flows.storage.issues import (
    GRID_NAME,
    Manifest,
    delete_issue_files,
    delete_old_drafts,
    find_published_issue,
    list_issue_names,
)
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT
from smokecal.ingest.fires import FireFeeds
from smokecal.ingest.forecasts.archive import ForecastArchive
from smokecal.ingest.store import MonitorStore

MAX_RUN_LENGTH = timedelta(days=16)
COVARIATE_RETENTION = FORECAST_LOOKBACK + timedelta(days=1)  # an issue also estimates the earlier hours of its day


def apply_retention(inputs: Inputs, manifest: Manifest) -> None:
    """Delete expired covariates and drafts; with `[operations] keep_products`, old products, fits and downloads too."""
    issue_time = pd.Timestamp(manifest.issue_time)
    settings = inputs.settings
    output_directory = inputs.output_directory
    inputs.cache.delete_regions_before(end_time=issue_time - COVARIATE_RETENTION)
    delete_old_drafts(output_directory)
    retention = settings.operations.keep_products
    if retention is None:
        return
    delete_old_products(settings, output_directory, issue_time - retention)
    # While monitors are silent, the training window of the fit in use can be up to one window older.
    input_cutoff = issue_time - max(retention, 2 * settings.model.window + settings.model.refit_every + MAX_RUN_LENGTH)
    FitStore(inputs).delete_before(before=issue_time - retention, keep=pd.Timestamp(manifest.fit_time))
    inputs.cache.delete_cells_before(init_time=input_cutoff)
    ForecastArchive(settings, output_directory).delete_before(input_cutoff)
    FireFeeds(settings, output_directory).delete_before(input_cutoff)
    MonitorStore(settings, output_directory).delete_before(input_cutoff)


def delete_old_products(settings: Settings, output_directory: Path, cutoff: datetime) -> None:
    """Delete the large files of the issues before `cutoff`, in `output_directory` and at `[publish] url`.

    The newest published issue is exempt, because the front page shows it for as long as no draft is approved.
    """
    if (published := find_published_issue(output_directory)) is None:
        return
    cutoff_name = min(f"{cutoff:{FILENAME_TIME_FORMAT}}", published.directory.name)
    for name in list_issue_names(output_directory):
        directory = output_directory / name
        if name < cutoff_name and (directory / GRID_NAME).exists() and (manifest := Manifest.read(directory)):
            delete_issue_files(directory, manifest.list_expiring_files())
    if settings.publish.url:
        prune_destination(settings, output_directory, cutoff_name)
