"""The `smokecal` command. Each subcommand parses its options and calls one job, which it imports lazily."""

import atexit
import gc
import json
import logging
import os
import sys
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer

from smokecal.configs.errors import InputError
from smokecal.configs.presets import DEFAULT_PRESET, PRESETS, find_region_preset, write_preset, write_region_config
from smokecal.ingest.common.executors import set_blas_thread_defaults
lazy from smokecal.configs.base import parse_duration
lazy from smokecal.configs.loading import load_settings
lazy from smokecal.configs.timestamps import check_issue_time, get_current_time, parse_time_argument, read_clock
lazy from smokecal.flows import server
lazy from smokecal.flows.alerts.advisory import update_alerts
lazy from smokecal.flows.backfill import run_backfill
lazy from smokecal.flows.cycle import run_cycle
lazy from smokecal.flows.demo import run_demo
lazy from smokecal.flows.desk.server import DeskServer
lazy from smokecal.flows.evaluation import evaluate_forecasts, reject_options
lazy from smokecal.flows.exposure import run_exposure
lazy from smokecal.flows.modeling import fit_table_model
lazy from smokecal.flows.notifications import DEFAULT_URL_VARIABLE, has_status_recipients, notify_status_change
lazy from smokecal.flows.orchestration import backfill_flow, run_flow, serve_hourly
lazy from smokecal.flows.review import Cell, Review
lazy from smokecal.flows.status import read_status
lazy from smokecal.flows.storage.directory import lock_output_directory, resolve_output_directory
lazy from smokecal.flows.storage.issues import get_issue_directory
lazy from smokecal.flows.training import learn_from_files
lazy from smokecal.ingest.health_check import check_feeds
lazy from smokecal.ingest.reading import format_summary, inspect_file

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="The configuration file.")]
OutputOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The output directory, in place of [output] dir.")
]
NoMapsOption = Annotated[bool, typer.Option("--no-maps", help="Write only the NetCDF file and the tables.")]


app = typer.Typer(
    help="Calibrate wildfire-smoke forecasts against air monitors.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to write.")] = Path("smokecal-demo"),
) -> None:
    """Simulate a few smoky weeks and calibrate them; needs no network."""
    typer.echo("The smoke and the monitors in this demo are simulated: nothing here was measured.")
    typer.echo(f"Open this page in a browser:\n{run_demo(out, warm_up=True)}")


@app.command()
def init(
    preset: Annotated[
        str | None, typer.Argument(metavar="PRESET", help=f"One of {', '.join(PRESETS)}. [default: {DEFAULT_PRESET}]")
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help="A US state's name or code, or US for the country: ready to run.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to write it in.")] = Path(),
) -> None:
    """Write a commented config.toml. Never overwrites one."""
    if region is None:
        path = write_preset(preset or DEFAULT_PRESET, out)
        typer.echo(f"Wrote {path}. Edit it, then run: smokecal run {path}")
        return
    if preset:
        raise InputError(f'--region writes its own configuration. Leave out the preset "{preset}".')
    region_preset = find_region_preset(region)
    path = write_region_config(region_preset, out)
    if region_preset.caveat:
        typer.secho(region_preset.caveat, fg="yellow", err=True)
    typer.echo(
        f"Wrote {path} for {region_preset.name}. Try its feeds with: smokecal check {path}\n"
        f"Then run: smokecal serve {path}\nIts first month of history is about 10 GB of downloads."
    )


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A forecast grid or a monitor file, in any format.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of a feed, as in units=mg/m3 or columns.pm25=Conc."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe the content of a grid or monitor file, and how it is parsed."""
    summary = inspect_file(file, **_parse_assignments(assignments or []))
    typer.echo(json.dumps(summary, indent=2) if as_json else format_summary(summary))


def _parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Return the values of `--set` as the keys of a feed."""
    keys: dict[str, Any] = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        if key.startswith("columns."):
            keys.setdefault("columns", {})[key.removeprefix("columns.")] = value
        elif key == "columns":
            raise typer.BadParameter("write columns.ROLE=HEADING, as in columns.pm25=Conc")
        else:
            keys[key] = value.split(",") if key == "valid" else value
    return keys


@app.command()
def check(
    config: ConfigArgument,
    issue_time: Annotated[
        str | None, typer.Option(metavar="T", help="Check as of this hour in UTC. [default: the newest that is due]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Read every feed once and report its problems; exit 1 if there are any."""
    settings = load_settings(config)
    newest_due_time = (get_current_time() - timedelta(minutes=settings.operations.minute)).floor("h")
    cutoff = newest_due_time if issue_time is None else parse_time_argument(issue_time)
    check_issue_time(cutoff)
    report = check_feeds(settings, cutoff)
    typer.echo(report.model_dump_json(indent=2) if as_json else report.format_summary())
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def run(
    config: ConfigArgument,
    issue_time: Annotated[
        str | None,
        typer.Option(metavar="T", help="The data cut-off in UTC, such as 2015-08-23T00. [default: this hour]"),
    ] = None,
    out: OutputOption = None,
    no_maps: NoMapsOption = False,
) -> None:
    """Run one cycle: ingest, fit or update, and write the products."""
    settings = load_settings(config)
    output_directory = resolve_output_directory(settings, out)
    cutoff = get_current_time().floor("h") if issue_time is None else parse_time_argument(issue_time)
    if server.connect_to_server():
        manifest = run_flow(config.resolve(), cutoff.to_pydatetime(), output_directory, not no_maps)
    else:
        manifest = run_cycle(settings, output_directory, cutoff, maps=not no_maps)
    for warning in manifest.warnings:
        typer.secho(f"Warning: {warning}", fg="yellow", err=True)
    typer.echo(manifest.format_summary())
    if settings.operations.review:
        typer.echo(
            f"This is the draft {manifest.id}. "
            f"Approve it with `smokecal desk` or `smokecal approve --draft {manifest.id}`."
        )
    typer.echo(get_issue_directory(settings, output_directory, cutoff) / ("" if no_maps else "index.html"))


@app.command()
def serve(
    config: ConfigArgument,
    out: OutputOption = None,
    no_maps: NoMapsOption = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For the Prefect server that is started if none is configured.")
    ] = 4200,
) -> None:
    """Run the cycle every hour, on a Prefect schedule."""
    settings = load_settings(config)
    output_directory = resolve_output_directory(settings, out)
    with server.require_server(port):
        serve_hourly(config.resolve(), output_directory, settings.operations.minute, maps=not no_maps)


@app.command()
def status(
    config: ConfigArgument,
    out: OutputOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a monitoring system.")] = False,
    notify: Annotated[bool, typer.Option("--notify", help="Send any change of status, and unsent alerts.")] = False,
) -> None:
    """Show the age of the inputs, fit and product; exit 1 when stale."""
    settings = load_settings(config)
    output_directory = resolve_output_directory(settings, out)
    report = read_status(settings, output_directory, read_clock())
    typer.echo(report.model_dump_json(indent=2) if as_json else report.format_summary())
    if notify:
        if not has_status_recipients(settings):
            raise InputError(
                f"--notify has no recipient. Set {DEFAULT_URL_VARIABLE} to an Apprise URL, or PREFECT_API_URL to the "
                "address of a Prefect server."
            )
        notify_status_change(settings, output_directory, set(report.problems), report.format_summary())
        if "alerts" in report.problems:
            with lock_output_directory(output_directory, settings.operations.timeout):
                update_alerts(settings, output_directory)
    raise typer.Exit(1 if report.stale else 0)


@app.command()
def desk(
    config: ConfigArgument,
    out: OutputOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1; if it is in use, any free port.")] = 4300,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Review, edit and approve the newest issue in a browser."""

    def print_url(url: str) -> None:
        typer.echo(f"The desk is open to whoever has this address, on this machine only. Ctrl-C closes it.\n{url}")

    # Without a display, a text browser would occupy the terminal.
    has_display = sys.platform == "darwin" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    desk_server = DeskServer(config.resolve(), resolve_output_directory(load_settings(config), out))
    desk_server.serve(port, print_url, open_browser=has_display and not no_browser)


@app.command()
def edit(
    config: ConfigArgument,
    name: Annotated[list[str] | None, typer.Option(help="A place or zone, by name or id. May repeat.")] = None,
    date: Annotated[
        list[str] | None,
        typer.Option(metavar="DAY", help="A local day, such as 2015-08-24, today or tomorrow. May repeat."),
    ] = None,
    category: Annotated[str | None, typer.Option(help='An AQI category, or "model" to revert an edit.')] = None,
    aqi: Annotated[
        int | None, typer.Option(metavar="N", help="The AQI, within the category. [default: nearest to the model's]")
    ] = None,
    reason: Annotated[str, typer.Option(help="Published with the category.", show_default=False)] = "",
    kind: Annotated[str | None, typer.Option(help="place, zone or monitor, where they share a name.")] = None,
    note: Annotated[
        str | None, typer.Option(help='A note for every product, to the end of --date or of today; "" removes it.')
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Revert the last change.")] = False,
    out: OutputOption = None,
) -> None:
    """Set the category of places or zones for some days, or a note, from the next product on."""
    settings = load_settings(config)
    review = Review(settings, resolve_output_directory(settings, out))
    days = date or []
    has_category_options = bool(name or category or reason or kind) or aqi is not None
    if undo and not (has_category_options or days) and note is None:
        typer.echo(review.undo())
    elif note is not None and not (has_category_options or undo) and len(days) <= 1:
        typer.echo(review.set_note(note, *days))
    elif name and days and category and note is None and not undo:
        cells = [Cell(kind, area, day) for area in name for day in days]
        typer.echo(review.set_categories(cells, category, reason, aqi))
    else:
        raise InputError(
            "Give --name, --date, --category and --reason to set a category, or else --note and at most one --date "
            "to set a note, or else --undo alone."
        )


@app.command()
def approve(
    config: ConfigArgument,
    draft: Annotated[str | None, typer.Option(metavar="ID", help="The id that `run` or `status` printed.")] = None,
    issue_time: Annotated[
        str | None, typer.Option(metavar="T", help="The draft's hour. [default: the newest draft]")
    ] = None,
    out: OutputOption = None,
) -> None:
    """Publish a draft, if [operations] review is set."""
    settings = load_settings(config)
    review = Review(settings, resolve_output_directory(settings, out))
    if draft and issue_time:
        raise InputError(f"--draft {draft} already identifies the issue time. Omit --issue-time.")
    if draft is None:
        # Selected before waiting for the lock: a cycle in progress is making a draft that has not been reviewed.
        issue = review.select_draft(None if issue_time is None else parse_time_argument(issue_time))
        if issue.is_draft and sys.stdin.isatty():
            made_at = f"{issue.manifest.made_at:%Y-%m-%d %H:%M}Z"
            typer.confirm(f"Publish {issue.directory}, the draft {issue.id} made at {made_at}?", abort=True)
        draft = issue.id
    typer.echo(review.approve(draft))


@app.command()
def backfill(
    config: ConfigArgument,
    start: Annotated[str, typer.Option(metavar="T", help="The first issue time, in UTC.")],
    end: Annotated[str, typer.Option(metavar="T", help="The last issue time, in UTC.")],
    every: Annotated[str, typer.Option(metavar="DURATION", help="The time between issues.")] = "24h",
    out: OutputOption = None,
    no_maps: NoMapsOption = False,
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="Processes, each with the memory of a run.")] = 1,
) -> None:
    """Replay a season and write season.nc; run it again to resume."""
    settings = load_settings(config)
    output_directory = resolve_output_directory(settings, out)
    first_time = parse_time_argument(start)
    last_time = parse_time_argument(end)
    try:
        interval = parse_duration(every)
    except ValueError as error:
        raise InputError(f"--every: {error}") from error
    if server.connect_to_server():
        period = first_time.to_pydatetime(), last_time.to_pydatetime()
        season_path = backfill_flow(config.resolve(), *period, interval, output_directory, not no_maps, workers)
    else:
        season_path = run_backfill(
            settings, output_directory, first_time, last_time, interval, maps=not no_maps, workers=workers
        )
    typer.echo(season_path)


@app.command()
def exposure(
    config: ConfigArgument,
    start: Annotated[str, typer.Option(metavar="DAY", help="The first local day, such as 2015-08-13.")],
    end: Annotated[str, typer.Option(metavar="DAY", help="The last local day, included.")],
    draws: Annotated[int, typer.Option(metavar="N", help="Joint draws for each place and day.")] = 200,
    holdout_folds: Annotated[
        int | None, typer.Option(metavar="K", help="Validate by holding monitors out, in this many folds.")
    ] = None,
    places: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The study's points, in place of [output] places.")
    ] = None,
    out: OutputOption = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, help="Processes for the fits and the hourly estimates.")
    ] = 1,
) -> None:
    """Estimate past daily exposure for places and zones, with joint draws."""
    settings = load_settings(config)
    output_directory = resolve_output_directory(settings, out)
    dates = (parse_time_argument(start), parse_time_argument(end))
    table_path = run_exposure(
        settings, output_directory, *dates, places=places, draws=draws, folds=holdout_folds, workers=workers
    )
    typer.echo(table_path)


@app.command()
def evaluate(
    start: Annotated[str, typer.Option(metavar="T", help="The first issue time; with --split, where the fit begins.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the scores, predictions and report.")],
    config: Annotated[Path | None, typer.Argument(metavar="CONFIG", help="The configuration file.")] = None,
    end: Annotated[
        str | None, typer.Option(metavar="T", help="The last issue time; with --split or --pairs, where scoring ends.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="T", help="Fit up to here, and test on the hours after.")] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="In place of CONFIG, a table time,site,latitude,longitude,observed,forecast. It may have a "
            "forecast_NAME for each model, and an issue_time.",
        ),
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="The time between issues. [default: 6h; one step of --pairs]")
    ] = None,
    horizon: Annotated[
        int | None, typer.Option(metavar="N", help="The last lead. [default: 48 hours; 1 step of --pairs]")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="From operational, thesis, variants (the thesis's sixteen), raw, persistence, linear, kalman, emos, "
            "kriging, baselines (those six), logistic, quantile, and without (the preset less each forecast in turn). "
            "[default: the configured preset and the baselines]",
        ),
    ] = None,
    holdout_folds: Annotated[
        int | None, typer.Option(metavar="K", min=2, help="Forecast each site without its own readings, in K folds.")
    ] = None,
    refit_every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="[default: as configured; longer with over 8 folds]")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", min=1, help="Processes. [default: one a core]")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A dask cluster to work on. [default: as configured]")
    ] = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Leave out report.html.")] = False,
) -> None:
    """Score the model and the baselines on forecasts made out of sample."""
    if pairs is not None:
        reject_options("--pairs", {"CONFIG": config})
    config_or_pairs = load_settings(config) if config else pairs
    if config_or_pairs is None:
        raise InputError("There is nothing to evaluate. Give a configuration file, or a table with --pairs.")
    evaluation = evaluate_forecasts(
        config_or_pairs,
        start,
        end,
        split=split,
        every=every,
        horizon=horizon,
        models=models,
        holdout_folds=holdout_folds,
        refit_every=refit_every,
        out=out,
        report=not no_report,
        workers=workers,
        scheduler=scheduler,
    )
    typer.echo(evaluation)
    typer.echo("\n".join(map(str, evaluation.files)))


@app.command()
def learn(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the priors and the weights.")],
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE", help="Hourly monitor readings.")] = None,
    pairs: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Hourly readings beside forecasts. May be repeated.")
    ] = None,
    spells: Annotated[int, typer.Option(min=1, max=5000, help="The number of training windows.")] = 1600,
    folds: Annotated[int, typer.Option(min=0, help="Cross-validate on this many sets of years.")] = 2,
    skip_year: Annotated[
        list[int] | None, typer.Option(metavar="YEAR", help="A year not to train on. May be repeated.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 0,
) -> None:
    """Estimate the model's priors and train its post-processor on past fires."""
    typer.echo(learn_from_files(files or [], pairs or [], out.resolve(), spells, seed, folds, skip_year or []))


class ModelKind(StrEnum):
    """The supporting models of `smokecal model`."""

    additive = "additive"
    logistic = "logistic"
    quantile = "quantile"
    hpr = "hpr"


def _build_columns_option(description: str) -> Any:
    return typer.Option(metavar="A,B", help=description)


@app.command()
def model(
    kind: Annotated[ModelKind, typer.Argument(case_sensitive=False, help="The model.")],
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A table with a header row, such as a CSV file.")],
    response: Annotated[
        list[str], typer.Option(metavar="COLUMN", help="The response column. The additive model takes several.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")],
    predict: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="Also predict the rows of this table, into new_predictions.csv."),
    ] = None,
    predictors: Annotated[
        list[str] | None, _build_columns_option("The columns to use. [default: all the others]")
    ] = None,
    ignore: Annotated[list[str] | None, _build_columns_option("Columns to leave out.")] = None,
    prior: Annotated[str | None, typer.Option(help="logistic, quantile: such as horseshoe or spike_slab.")] = None,
    alpha: Annotated[
        list[float] | None,
        typer.Option(metavar="X", help="additive, logistic: smaller is sparser. Repeat to cross-validate."),
    ] = None,
    basis_size: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="additive: B-splines per curve. Repeat to cross-validate. [default: 10]"),
    ] = None,
    interactions: Annotated[bool | None, typer.Option("--interactions", help="additive: add all pairs.")] = None,
    rank_transform: Annotated[bool | None, typer.Option("--rank-transform", help="additive: fit on ranks.")] = None,
    linear_confounders: Annotated[
        list[str] | None, _build_columns_option("additive: adjust for these by lines.")
    ] = None,
    spline_confounders: Annotated[
        list[str] | None, _build_columns_option("additive: adjust for these by curves.")
    ] = None,
    above: Annotated[float | None, typer.Option(help="logistic: model whether the response exceeds this.")] = None,
    quantile: Annotated[float | None, typer.Option(help="quantile: between 0 and 1. [default: 0.5]")] = None,
    coordinates: Annotated[
        list[str] | None, _build_columns_option("quantile: latitude and longitude, for an inclusion map.")
    ] = None,
    family: Annotated[str | None, typer.Option(help="hpr: gaussian, bernoulli or poisson.")] = None,
    terms: Annotated[
        list[str] | None, _build_columns_option("hpr: the columns that get a curve. [default: the first]")
    ] = None,
    monotone: Annotated[str | None, typer.Option(help="hpr: increasing or decreasing.")] = None,
    grid: Annotated[int | None, typer.Option(help="hpr: evenly spaced points to add to each curve.")] = None,
    at_risk: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="hpr, poisson: people or person-time, to model a rate.")
    ] = None,
    offset: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="hpr, poisson: as --at-risk, but already a logarithm.")
    ] = None,
    draws: Annotated[int | None, typer.Option(help="Draws per chain. [default: 250]")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 0,
) -> None:
    """Fit a supporting model to any table, and write its summary, predictions, draws and plot.

    An option that names columns takes several, separated by commas, and may be repeated.
    """
    options = dict(locals())
    typer.echo(fit_table_model(**options))


class _ConsoleHandler(logging.Handler):
    """Writes log messages to standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        typer.secho(record.getMessage(), fg="yellow" if record.levelno >= logging.WARNING else None, err=True)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"smokecal {version('smokecal')}")
        raise typer.Exit


@app.callback()
def _configure_process(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    set_blas_thread_defaults()
    gc.set_threshold(100_000)  # the default threshold scans the imports' long-lived objects repeatedly
    logger = logging.getLogger("smokecal")
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main() -> None:
    """Run the command line. An InputError exits with status 2 and an OSError with status 1, each with one message."""
    atexit.register(gc.freeze)  # otherwise the interpreter takes half a second to collect the libraries' objects
    try:
        app(prog_name="smokecal")
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        typer.echo(f"Error: {error}. Nothing stored was lost; correct the cause and run the command again.", err=True)
        sys.exit(1)
