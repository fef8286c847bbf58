"""The `exposure` command and `estimate_exposure`: past daily exposure for a study, with no forecast replayed."""

from collections.abc import Callable
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import MIN_DAILY_HOURS
from smokecal.calibrate.exposure.estimation import blend_validation, list_daily_windows, score_validation
from smokecal.calibrate.exposure.smoke import MODEL_SMOKE_THRESHOLD, SMOKE_DAY_THRESHOLD
from smokecal.configs.errors import InputError, log_warnings
from smokecal.configs.loading import load_settings
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import get_current_time, parse_time_argument
from smokecal.flows import cycle
from smokecal.flows.season import (
    SeasonTasks,
    Stage,
    check_period,
    get_ingest_period,
    plan_season,
    run_stages,
    write_season,
)
from smokecal.flows.season_days import DailyPlan, DailySummary, get_smoke_definition, has_plume_feed
from smokecal.flows.steps import Progress
from smokecal.flows.storage.directory import lock_output_directory, resolve_output_directory
from smokecal.flows.storage.issues import recover_interrupted_writes
from smokecal.ingest.common.executors import create_executor
from smokecal.ingest.common.files import reserve_output_files, write_atomically
from smokecal.ingest.reading import read_samples
from smokecal.maps.captions import format_data_credits
from smokecal.maps.geography.places import load_study_places
from smokecal.maps.local_time import get_day_hours
from smokecal.maps.writers.season import DRAWS_FILENAME, EXPOSURE_FILENAME, SEASON_FILENAME, UNIT_COLUMNS
from smokecal.maps.writers.tables import write_csv

METHODS_FILENAME = "methods.txt"
VALIDATION_FILENAME = "validation.csv"
SCORES_FILENAME = "validation_scores.csv"
OUTPUT_FILENAMES = (
    SEASON_FILENAME,
    EXPOSURE_FILENAME,
    DRAWS_FILENAME,
    METHODS_FILENAME,
    VALIDATION_FILENAME,
    SCORES_FILENAME,
)
MAX_DRAW_COUNT = 2_000
MAX_DRAWN_VALUES_PER_DAY = 100_000_000  # draws * places
SMOKE_DEFINITION_PHRASES = {
    "no-fire": "the part above a model run without fires",
    "plume": "the part above the background on days with a plume overhead, and zero on other days",
    "excess": "the part above the background, whatever its source",
}


def estimate_exposure(
    config: str | Path,
    start: str | date,
    end: str | date,
    places: str | Path | pd.DataFrame | None = None,
    out: str | Path | None = None,
    *,
    draws: int = 200,
    holdout_folds: int | None = None,
) -> xr.Dataset:
    """Estimate past daily total and smoke PM2.5, as `smokecal exposure` does, and write the same files.

    Parameters
    ----------
    config
        The configuration file.
    start, end
        The first and last local dates, inclusive.
    places
        A file or a DataFrame of the study's points, in place of `[output] places`.
    out
        The output directory, in place of `[output] dir`.
    draws
        The number of joint draws in `exposure_draws.parquet`.
    holdout_folds
        If given, validate by holding out monitors in this many folds.

    Returns
    -------
    The columns of `exposure.csv`, unrounded, on (date, location), with concentrations in ug/m3. `location` holds the
    ids of the places, groups and zones; `kind`, `name`, `latitude` and so on are coordinates along it. `smoke_day`
    is 1, 0, or NaN if unknown.

    Raises
    ------
    InputError
        Naming the file or argument at fault, the cause and the remedy.
    """
    settings = load_settings(config)
    tables: list[pd.DataFrame] = []
    run_exposure(
        settings,
        resolve_output_directory(settings, None if out is None else Path(out)),
        parse_time_argument(str(start)),
        parse_time_argument(str(end)),
        places=Path(places) if isinstance(places, str) else places,
        draws=draws,
        folds=holdout_folds,
        on_day=tables.append,
    )
    return _build_dataset(tables).assign_attrs(smoke_definition=get_smoke_definition(settings))


def run_exposure(
    settings: Settings,
    output_directory: Path,
    first_date: pd.Timestamp,
    last_date: pd.Timestamp,
    *,
    places: Path | pd.DataFrame | None = None,
    draws: int = 200,
    folds: int | None = None,
    workers: int = 1,
    on_day: Callable[[pd.DataFrame], Any] | None = None,
) -> Path:
    """Write the files of `estimate_exposure`, and return the path of `exposure.csv`.

    `workers` processes, or the cluster at `[dask] scheduler`, estimate the chunks of hours and the windows of days.
    `on_day` receives each day's rows of the table.
    """
    hours = _get_study_hours(first_date, last_date, settings)
    if folds is not None and folds < 2:
        raise InputError(f"--holdout-folds must be at least 2, not {folds}. Omit it for no validation.")
    get_smoke_definition(settings)  # reject an invalid one before the slow work
    with (
        reserve_output_files(output_directory, OUTPUT_FILENAMES),
        create_executor(settings.dask.scheduler, workers) as map_tasks,
        lock_output_directory(output_directory, settings.operations.timeout) as lease,
    ):
        recover_interrupted_writes(output_directory)
        study_places = load_study_places(settings, output_directory, places)
        _check_draw_count(draws, len(study_places))
        read_samples(settings)  # likewise reject an invalid file
        # No issue is written, so its lower limit on the number of places must not apply.
        tasks = SeasonTasks(_remove_places(settings), output_directory, lease)
        inputs = tasks.load_inputs()
        log_warnings(cycle.ingest_period(inputs, *get_ingest_period(hours, settings)))
        plan = plan_season(inputs, hours, study_places, draws, folds)
        start_times = [chunk.hours[0] for chunk in plan.chunks]
        stage = Stage("hours from", tasks.estimate_chunk, plan.chunks, start_times, cost=1)
        run_stages([stage], map_tasks, inputs, lease, Progress.log)
        summary, provenance = write_season(tasks, plan, map_tasks, on_day)

        scores = None
        for name in (VALIDATION_FILENAME, SCORES_FILENAME):
            (output_directory / name).unlink(missing_ok=True)
        if folds:
            rows = blend_validation(summary.validation_tables)
            scores = score_validation(rows)
            write_csv(rows.round(2), output_directory / VALIDATION_FILENAME)
            write_csv(scores.round(3), output_directory / SCORES_FILENAME)
        methods = _format_methods(settings, plan.daily, summary, scores, format_data_credits(provenance, settings))
        with write_atomically(output_directory / METHODS_FILENAME) as temporary_path:
            temporary_path.write_text(methods, encoding="utf-8")
    return output_directory / EXPOSURE_FILENAME


def _build_dataset(tables: list[pd.DataFrame]) -> xr.Dataset:
    """Return each day's rows of `exposure.csv` as variables on (date, location). Boolean columns become floats."""
    rows = pd.concat(tables)
    rows = rows.astype(dict.fromkeys(rows.select_dtypes("boolean"), float))
    shape = (len(tables), len(tables[0]))
    names = rows.columns.drop([*UNIT_COLUMNS, "date"])
    variables = {name: (("date", "location"), rows[name].to_numpy().reshape(shape)) for name in names}
    coords = {"location" if name == "id" else name: ("location", tables[0][name].to_numpy()) for name in UNIT_COLUMNS}
    return xr.Dataset(variables, {"date": pd.to_datetime(rows["date"].unique()), **coords})


def _remove_places(settings: Settings) -> Settings:
    output = settings.output.model_copy(update={"places": None})
    return settings.model_copy(update={"output": output})


def _get_study_hours(first_date: pd.Timestamp, last_date: pd.Timestamp, settings: Settings) -> pd.DatetimeIndex:
    for option, value in (("--start", first_date), ("--end", last_date)):
        if value != value.normalize():
            raise InputError(
                f"--start and --end are local days, but {option} is {value}. Write it as {value:%Y-%m-%d}."
            )
    check_period(first_date, last_date, "%Y-%m-%d")
    hours = get_day_hours(first_date, last_date, settings)
    if hours[-1] > get_current_time():
        raise InputError(f"{last_date:%Y-%m-%d} is not over yet in {settings.region.timezone}. Give an earlier --end.")
    return hours


def _check_draw_count(draw_count: int, place_count: int) -> None:
    max_count = min(MAX_DRAW_COUNT, MAX_DRAWN_VALUES_PER_DAY // max(place_count, 1))
    if not 1 <= draw_count <= max_count:
        raise InputError(f"--draws must be from 1 to {max_count:,} for {place_count:,} places, not {draw_count:,}.")


def _format_methods(
    settings: Settings, plan: DailyPlan, summary: DailySummary, scores: pd.DataFrame | None, credits: str
) -> str:
    """Return a paragraph for a paper, describing the inputs that this run used."""
    west, south, east, north = settings.region.bbox
    descriptions = {False: f"means of at least {MIN_DAILY_HOURS} quality-controlled hours", True: "24-hour samples"}
    kinds = " and ".join(descriptions[is_daily] for is_daily in sorted({feed.is_daily for feed in settings.monitors}))
    sensors = ", with low-cost sensors corrected against them" if summary.has_sensors else ""
    models = ", ".join(f'"{model.name}"' for model in settings.forecasts if model.name in summary.model_names)
    effect = f"an additive function of model output ({models}), under a Dirichlet-Laplace prior, " if models else ""
    window = list_daily_windows(plan.dates[0], plan.dates[0], settings.model)[0]
    definition = get_smoke_definition(settings)
    sentences = [
        "These inputs were simulated, not measured." if settings.operations.simulated else "",
        f"Daily mean PM2.5 (midnight to midnight, {settings.output.local_day} time, {settings.region.timezone}) was "
        f"estimated for {plan.dates[0]:%Y-%m-%d} to {plan.dates[-1]:%Y-%m-%d}, within latitudes {south:g} to {north:g} "
        f"and longitudes {west:g} to {east:g}, with smokecal {version('smokecal')}.",
        f"Those days had {summary.site_day_count:,} observed values at {len(summary.site_ids):,} monitors "
        f"({kinds}){sensors}.",
        f"The model was fitted to fixed {window.length}-day calendar windows, whose estimates were blended linearly "
        f"over their {window.overlap}-day overlaps.",
        "log(1 + PM2.5) was modeled as the sum of linear terms in log nearby population and valley depth, "
        f"{effect}and a daily anomaly.",
        "Anomalies, and the monitors' background levels, were kriged with powered exponential covariances that "
        "depend on terrain (Mapzen's elevations at 5 arc-minutes), and the variance and shape of the errors were "
        "calibrated by leaving each monitor out in turn.",
        f'Smoke PM2.5 is {SMOKE_DEFINITION_PHRASES[definition]} (the "{definition}" definition).',
        f"A smoke day has a median smoke PM2.5 of at least {SMOKE_DAY_THRESHOLD:g} ug/m3 and at least the background, "
        f"and a plume overhead or at least {MODEL_SMOKE_THRESHOLD:g} ug/m3 of modeled smoke; with neither, such a day "
        "is unknown.",
        "Plumes overhead are from NOAA's Hazard Mapping System." if has_plume_feed(settings) else "",
        f"Uncertainty is given by {plan.draw_count:,} conditional simulations, joint over places and days.",
        "The estimates were not validated in this run." if scores is None else _format_validation(scores, plan),
        *summary.warnings,
        credits,
    ]
    return " ".join(filter(None, sentences)) + "\n"


def _format_validation(scores: pd.DataFrame, plan: DailyPlan) -> str:
    overall = scores.iloc[0]
    return (
        f"In {min(plan.fold_count or 0, overall.sites)}-fold cross-validation that held out whole monitors "
        f"({overall.days:,} days at {overall.sites:,}), daily R2 was {overall.r2:.2f} ({overall.r2_within_sites:.2f} "
        f"within sites), RMSE {overall.rmse:.1f} ug/m3 and bias {overall.bias:+.1f} ug/m3, and 90% intervals contained "
        f"{overall.coverage_90:.0%} of the measured values."
    )
