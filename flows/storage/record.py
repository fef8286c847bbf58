"""`record/`: the permanent record of forecasts at monitors as they were issued, and the recent skill scored from it."""

import glob
import logging
import shutil
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr

from smokecal.calibrate.data import History
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.verification.results import (
    LEAD_BAND_ENDS,
    QUANTILES,
    assign_lead_bands,
    compute_forecast_columns,
)
from smokecal.calibrate.verification.scores import score_categories
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT, compute_hash, write_atomically

RECORD_DIRECTORY = "record"
METADATA = {b"smokecal_record": b"2"}  # version 1 had normal distributions, and so no quantiles or `pm25_mean`
SKILL_PERIOD = timedelta(days=7)
_QUANTILE_RESOLUTION = 2.0**-12  # on the log scale; full precision would double the file size
_FORECAST_COLUMNS = ("log_mean", "log_median", "persistence")
_FILES_PER_BATCH = 24  # shares the fixed cost of indexing, and bounds the memory
_NO_ROWS = np.empty((5, 0), np.float32)

logger = logging.getLogger(__name__)


def write_record(output_directory: Path, history: History, forecast: xr.Dataset) -> None:
    """Store one issue's `forecast` on (site, time), with one row for each site and lead.

    The column `persistence` is the site's latest reading in `history`. An earlier version of the same issue is moved
    to `record/_superseded/`, which Parquet readers skip.
    """
    forecast = forecast.transpose(..., "site", "time")
    lead_count = forecast.sizes["time"]
    site_ids = forecast["site"].to_numpy()
    latent = Predictive(forecast["log_quantile"])
    reading = compute_forecast_columns(xr.Dataset({"log_quantile": forecast["reading_log_quantile"]}))
    latest_readings = pd.DataFrame(history.observed, columns=history.ids).ffill().iloc[-1].reindex(site_ids)
    key_columns = {
        "site": pa.array(np.repeat(site_ids, lead_count), pa.string()),
        "issue_time": np.full(lead_count * len(site_ids), history.issue_time.to_datetime64(), "datetime64[ms]"),
        "time_end": np.tile(forecast["time"].to_numpy().astype("datetime64[ms]"), len(site_ids)),
        "lead": np.tile(np.arange(lead_count, dtype=np.int16), len(site_ids)),
    }
    value_columns = {
        "persistence": np.repeat(latest_readings.to_numpy(), lead_count),
        "log_mean": latent.log_mean(),
        "log_sd": latent.log_sd(),
        "reading_sd": reading["log_sd"],
        "pm25_raw": forecast["pm25_raw"],
        "pm25_mean": reading["pm25_mean"],
    }
    value_columns |= {name: np.round(reading[name] / _QUANTILE_RESOLUTION) * _QUANTILE_RESOLUTION for name in QUANTILES}
    columns = key_columns | {name: np.asarray(values, np.float32).ravel() for name, values in value_columns.items()}
    path = output_directory / RECORD_DIRECTORY / f"{history.issue_time:{FILENAME_TIME_FORMAT}}.parquet"
    with write_atomically(path) as new_path:
        pq.write_table(
            pa.table(columns, metadata=METADATA),
            new_path,
            compression="zstd",
            use_dictionary=list(key_columns),
            use_byte_stream_split=list(value_columns),
        )
        if path.exists() and (previous := path.read_bytes()) != new_path.read_bytes():
            superseded_path = path.parent / "_superseded" / f"{path.stem}-{compute_hash(previous)}.parquet"
            with write_atomically(superseded_path) as copy_path:
                shutil.copy2(path, copy_path)


def compute_recent_skill(output_directory: Path, history: History, breakpoints: Sequence[float]) -> pd.DataFrame | None:
    """Score the hourly forecasts of the last SKILL_PERIOD against the readings in `history`.

    Parameters
    ----------
    output_directory
        Contains the record.
    history
        The readings that are known at the current issue time.
    breakpoints
        The lowest concentration of each AQI category after Good, in ug/m3.

    Returns
    -------
    One row for each lead band, such as "1-6 h", or None if nothing can be scored yet. The columns are the fields
    of `CategoryScores` for the median forecast; `persistence_correct_count` and `persistence_missed_count`; and
    `model` and `persistence`, the mean squared errors of log(1 + PM2.5).
    """
    first_name = f"{history.issue_time - SKILL_PERIOD:{FILENAME_TIME_FORMAT}}"
    current_name = f"{history.issue_time:{FILENAME_TIME_FORMAT}}"
    directory = output_directory / RECORD_DIRECTORY
    names = glob.glob("[0-9]*.parquet", root_dir=directory)  # noqa: PTH207 (years of names are filtered as strings)
    paths = [directory / name for name in sorted(names) if first_name <= name < current_name]
    batches = (_read_verifiable_rows(batch, history) for batch in batched(paths, _FILES_PER_BATCH, strict=False))
    rows = np.concatenate([_NO_ROWS, *batches], axis=1)
    bands = assign_lead_bands(rows[0], LEAD_BAND_ENDS[-1])
    scores = {
        f"{bands.labels[code]} h": _score_band(rows[1:, bands.codes == code], breakpoints)
        for code in np.flatnonzero(np.bincount(bands.codes))
    }
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis("lead") if scores else None


def _score_band(values: np.ndarray, breakpoints: Sequence[float]) -> dict[str, float]:
    """Return one row of `compute_recent_skill`, from (4, row) readings, means, medians and persistence, all as logs."""
    observed, mean, median, persistence = values
    observed_pm25 = np.expm1(observed)
    baseline = score_categories(np.expm1(persistence), observed_pm25, breakpoints)
    return {
        "model": float(np.square(mean - observed).mean(dtype=float)),
        "persistence": float(np.square(persistence - observed).mean(dtype=float)),
        **vars(score_categories(np.expm1(median), observed_pm25, breakpoints)),
        "persistence_correct_count": baseline.correct_count,
        "persistence_missed_count": baseline.missed_count,
    }


def _read_forecasts(path: Path) -> pa.Table:
    """Return the columns of one record file that are scored: `site`, `lead` and _FORECAST_COLUMNS."""
    with pq.ParquetFile(path, read_dictionary=["site"], pre_buffer=False) as file:
        median_column = "q50" if "q50" in file.schema_arrow.names else "log_mean"  # equal in version 1
        columns = ["site", "lead", "log_mean", median_column, "persistence"]
        table = file.read(list(dict.fromkeys(columns)), use_threads=False)
    return table.select(columns).rename_columns(["site", "lead", *_FORECAST_COLUMNS])


def _read_verifiable_rows(paths: Sequence[Path], history: History) -> np.ndarray:
    """Return (5, row): the lead, and the log reading, mean, median and persistence of each row that has a reading."""
    tables = {}
    for path in paths:
        try:
            tables[datetime.strptime(path.stem, FILENAME_TIME_FORMAT)] = _read_forecasts(path)
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            logger.warning("Warning: %s is corrupt (%s) and is left out of the recent skill.", path, error)
    if not tables:
        return _NO_ROWS
    table = pa.concat_tables(tables.values(), promote_options="permissive")
    sites = table["site"].combine_chunks()
    leads = table["lead"].to_numpy()
    site_indices = pd.Index(history.ids).get_indexer(sites.dictionary.to_pylist())[sites.indices.to_numpy()]
    issue_indices = (pd.DatetimeIndex(list(tables)) - history.times[0]) // history.step
    time_indices = np.repeat(issue_indices.to_numpy(), list(map(len, tables.values()))) + leads
    is_due = (site_indices >= 0) & (time_indices >= 0) & (time_indices < len(history.times))
    is_due &= (leads > 0) & (leads <= LEAD_BAND_ENDS[-1])
    forecasts = [table[name].to_numpy()[is_due] for name in _FORECAST_COLUMNS]
    observed = history.observed[time_indices[is_due], site_indices[is_due]]
    rows = np.array([leads[is_due], observed, *forecasts], np.float32)
    return rows[:, np.isfinite(rows).all(axis=0)]
