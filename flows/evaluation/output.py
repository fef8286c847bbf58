"""The result of an evaluation: its tables, its files and the summary that the command prints."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
lazy from shapely import contains_xy

from smokecal import features
from smokecal.calibrate.data import History, Places, label_covariates, to_log
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK
from smokecal.calibrate.spatial.fitted_model import FittedModel, build_monitor_dataset
from smokecal.calibrate.verification.catalog import compare_with_published
from smokecal.calibrate.verification.results import FORECAST_COLUMNS, ForecastResults, compute_forecast_columns
from smokecal.calibrate.verification.scores import BRIER_SCORE, add_daily_hits, compute_scores, score_edits
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import DAY
from smokecal.flows.evaluation.replay import FeedSource, ReplayOutput, ReplayPlan, fit_whole_history
from smokecal.ingest.common.executors import Executor, run_in_threads
from smokecal.ingest.common.files import write_atomically
from smokecal.ingest.common.grid import Grid
from smokecal.maps.aqi import AQI_TABLES, CATEGORIES, AqiTable
from smokecal.maps.report.summary import MAX_MAP_LEAD, FitDiagnostics, ReportContents
from smokecal.maps.writers.tables import write_csv
lazy from smokecal.maps.geography.zones import read_zones
lazy from smokecal.maps.report import write_report

_OPTIONAL_FILES = ("daily_scores.csv", "daily_predictions.parquet", "report.html")
OUTPUT_FILES = ("scores.csv", "predictions.parquet", *_OPTIONAL_FILES)
_PARQUET_METADATA = {b"smokecal_predictions": b"2"}
_SUMMARY_COLUMNS = ["mse", "mad", "bias", "crps", "coverage", BRIER_SCORE, "pinball", "mae"]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate_forecasts`. It unpacks as `scores, predictions`.

    Attributes
    ----------
    scores, predictions
        The contents of `scores.csv` and `predictions.parquet`.
    daily_scores
        The contents of `daily_scores.csv`, or None if no whole day was forecast.
    description
        The protocol, in a few sentences.
    files
        The files that were written.
    """

    scores: pd.DataFrame
    daily_scores: pd.DataFrame | None
    description: str
    aqi: AqiTable
    plan: ReplayPlan
    replay: ReplayOutput
    files: tuple[Path, ...] = ()

    @cached_property
    def predictions(self) -> pd.DataFrame:
        # Built on demand: the command writes one model at a time, which needs far less memory.
        return pa.concat_tables(_iter_prediction_tables(self.replay.results, self.plan.folds)).to_pandas()

    def __getitem__(self, index: int) -> pd.DataFrame:
        return (self.scores, self.predictions)[index]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.scores, self.predictions))

    def __str__(self) -> str:
        """The description and each model's main scores, as plain text."""
        overall = self.scores[self.scores["by"] == "all"].set_index("model")
        table = overall.filter(_SUMMARY_COLUMNS).rename(columns={"mae": "mae ug/m3"})
        bands = self.scores[self.scores["by"] == "band"]
        if "mse" in bands and bands["group"].nunique() > 1:
            mse = bands.pivot(index="model", columns="group", values="mse")
            table = mse.loc[overall.index, bands["group"].unique()].add_prefix("mse ").join(table)
        count = overall["count"].iloc[0]
        lines = [self.description, f"Scores of log(1 + PM2.5), on {count:,} readings:", _format_table(table)]
        variants = compare_with_published(overall)
        if len(variants):
            lines.append("Beside Table 4.3 of Wei's thesis, which had BlueSky's own forecasts:")
            lines.append(_format_table(variants, index=False))
        return "\n".join(lines)


def score_replay(plan: ReplayPlan, replay: ReplayOutput) -> Evaluation:
    """Return the scores of a replay, by the configured AQI breakpoints or, for pairs, those of 2024."""
    description = plan.description
    if plan.folds:
        description += f" Each site is forecast without its own readings, in {len(plan.folds)} folds."
    aqi = AQI_TABLES["2024"]
    if isinstance(plan.source, FeedSource):
        aqi = AQI_TABLES[plan.source.settings.output.aqi_table]
        if plan.source.settings.operations.simulated:
            description += " The smoke and the monitors are simulated."
    scores = compute_scores(replay.results, aqi.breakpoints)
    daily_scores = compute_scores(replay.daily_results, aqi.breakpoints) if replay.daily_results else None
    scores = add_daily_hits(scores, scores if replay.results.averaging_period == DAY else daily_scores)
    return Evaluation(scores, daily_scores, description, aqi, plan, replay)


def write_evaluation(evaluation: Evaluation, directory: Path, executor: Executor, *, report: bool) -> Evaluation:
    """Write those of `OUTPUT_FILES` that apply, delete an earlier evaluation's others, and return it with `files`.

    `executor` draws the report's figures.
    """
    for name in _OPTIONAL_FILES:
        (directory / name).unlink(missing_ok=True)
    tasks = [partial(_write_tables, evaluation, directory)]
    if report:
        tasks.append(partial(_write_report, evaluation, directory, executor))
    run_in_threads(*tasks)
    return replace(evaluation, files=tuple(directory / name for name in OUTPUT_FILES if (directory / name).exists()))


def _write_tables(evaluation: Evaluation, directory: Path) -> None:
    replay = evaluation.replay
    outputs = {"": (replay.results, evaluation.scores), "daily_": (replay.daily_results, evaluation.daily_scores)}
    for prefix, (results, scores) in outputs.items():
        if results is not None and scores is not None:
            write_csv(scores.round(6), directory / f"{prefix}scores.csv")
            tables = _iter_prediction_tables(results, evaluation.plan.folds)
            _write_parquet(tables, directory / f"{prefix}predictions.parquet")


def _write_report(evaluation: Evaluation, directory: Path, executor: Executor) -> None:
    plan = evaluation.plan
    replay = evaluation.replay
    contents = ReportContents(
        results=replay.results,
        scores=evaluation.scores,
        daily_results=replay.daily_results,
        daily_scores=evaluation.daily_scores,
        description=evaluation.description,
        warnings=replay.warnings,
        aqi=evaluation.aqi,
        site_names=plan.site_names,
        is_held_out=bool(plan.folds),
        fit=_diagnose_fit(plan, replay),
        edits=_verify_edits(plan, evaluation.aqi),
    )
    write_report(directory / "report.html", contents, executor)


def _diagnose_fit(plan: ReplayPlan, replay: ReplayOutput) -> FitDiagnostics | None:
    """Return the diagnostics of the fit that fit `plan.peak_issue_time`; None without a spatial model.

    With held-out sites no fit used every monitor, so one is made here.
    """
    spec = plan.spatial_model
    if spec is None or spec.settings is None:
        return None
    source = plan.source
    issue_time = plan.peak_issue_time
    fit = replay.peak_fit
    if fit is None:
        fit = fit_whole_history(spec.settings, source.load_training_history(source.get_fit_time(issue_time)))
    training = source.load_training_history(fit.time)
    times = pd.date_range(issue_time, periods=min(plan.leads[-1], MAX_MAP_LEAD) + 1, freq=training.step)
    monitors = build_monitor_dataset(plan.truth, times)
    if not isinstance(source, FeedSource):
        return FitDiagnostics(FittedModel(fit.model, training, training, times), monitors)
    history = source.attach_sensors(source.load_update_history(issue_time, fit.time))
    grid = source.inputs.get_output_grid(issue_time, source.settings.model.window)
    load_locations = partial(_load_cell_forecasts, plan.truth, source, times)
    fitted_model = FittedModel(fit.model, training, history, times, grid, load_locations)
    return FitDiagnostics(fitted_model, monitors, source.output_directory)


def _verify_edits(plan: ReplayPlan, aqi: AqiTable) -> pd.DataFrame | None:
    """Return the result of `score_edits` for the edits of the evaluated days, or None if there is none."""
    if not isinstance(plan.source, FeedSource):
        return None
    dates = plan.dates[plan.truth.times >= plan.issue_times[0]].strftime("%Y-%m-%d")
    edits = plan.source.decisions.tabulate_categories()
    edits = edits[edits["date"].isin(dates)].sort_values(["date", "name"])
    if edits.empty:
        return None
    zone_sites = _find_zone_sites(plan.source.settings, plan.truth.sites) if (edits["kind"] == "zone").any() else {}
    categories = dict(zip(CATEGORIES, (0, *aqi.breakpoints), strict=True))
    return score_edits(edits, plan.truth, plan.dates, zone_sites, categories)


def _load_cell_forecasts(
    truth: History, source: FeedSource, times: pd.DatetimeIndex, latitude: np.ndarray, longitude: np.ndarray
) -> Places:
    """Return the points with the runs usable at `times[0]`. Covariates are computed for their cells only."""
    start = times[0] - FORECAST_LOOKBACK
    usable_files = source.inputs.list_runs(truth.issue_time, truth.issue_time - start)
    files = {(file.model, file.init): file for file in usable_files}
    runs = []
    for run in truth.sites.runs:
        file = files.get((run.model, run.init))
        if file is None or run.available > times[0] or run.times[0] > times[-1]:
            continue
        field = file.read().sel(time=slice(start, times[-1]))
        rows, columns = Grid.from_dataset(field).locate_cells(latitude, longitude)
        is_inside = rows >= 0
        log_field = field.copy(data=to_log(field.to_numpy()))
        values = np.full((field.sizes["time"], len(latitude), len(truth.sites.covariate_names)), np.nan, np.float32)
        values[:, is_inside] = features.compute_cell_covariates(log_field, rows[is_inside], columns[is_inside])
        runs.append(replace(run, covariates=label_covariates(values, pd.DatetimeIndex(field["time"].to_numpy()))))
    return Places(latitude, longitude, tuple(runs), models=truth.sites.models)


def _find_zone_sites(settings: Settings, sites: Places) -> dict[str, np.ndarray]:
    """Return the indices of the sites inside each zone, by zone id."""
    path = settings.directory / settings.output.zones if settings.output.zones else None
    zones = read_zones(path, settings.output.zone_name, settings.region.bbox)
    return {
        str(zone_id): np.flatnonzero(contains_xy(shape, sites.longitude, sites.latitude))
        for zone_id, shape in zip(zones["id"], zones["shape"], strict=True)
    }


def _iter_prediction_tables(results: ForecastResults, folds: list[np.ndarray]) -> Iterator[pa.Table]:
    """Yield each model's predictions, all with the same schema. A column that a model lacks is NaN."""
    rows = results.rows
    keys = {
        "site": pa.array(rows["site"]).cast(pa.string()),
        **{name: pa.array(rows[name].to_numpy("datetime64[ms]")) for name in ("issue_time", "time_end")},
        **({"date": pa.array(rows["date"].to_numpy("datetime64[D]"))} if "date" in rows else {}),
        **{name: pa.array(rows[name].to_numpy()) for name in ("lead", "observed")},
    }
    if folds:
        site_fold = pd.Series({site: index for index, fold in enumerate(folds) for site in fold})
        keys["fold"] = pa.array(site_fold[rows["site"].cat.codes].to_numpy())
    missing = np.full(len(rows), np.nan, np.float32)
    for model, forecast in results.forecasts.items():
        columns = compute_forecast_columns(forecast)
        values = {name: columns.get(name, missing).astype(np.float32, copy=False) for name in FORECAST_COLUMNS}
        yield pa.table({"model": pa.repeat(model, len(rows)), **keys, **values}, metadata=_PARQUET_METADATA)


def _write_parquet(tables: Iterator[pa.Table], path: Path) -> None:
    first = next(tables)
    keys = [name for name in first.column_names if name not in FORECAST_COLUMNS]
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, first.schema, use_dictionary=keys, write_statistics=keys) as writer,
    ):
        for table in chain([first], tables):
            writer.write_table(table)


def _format_table(table: pd.DataFrame, *, index: bool = True) -> str:
    return table.rename_axis(index=None, columns=None).to_string(float_format="{:.3f}".format, na_rep="", index=index)
