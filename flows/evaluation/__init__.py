"""`smokecal evaluate`: replay forecasts as they would have been issued, and score them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import pandas as pd
lazy from dask.system import CPU_COUNT

from smokecal.configs.base import parse_duration
from smokecal.configs.errors import InputError, log_warnings
from smokecal.configs.loading import load_settings
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import parse_time_argument
from smokecal.ingest.common.executors import create_executor
from smokecal.ingest.common.files import reserve_output_files

# Lazy, so that the worker processes import their modules while this process imports its own.
lazy from smokecal.flows.evaluation.output import OUTPUT_FILES, Evaluation, score_replay, write_evaluation
lazy from smokecal.flows.evaluation.protocols import (
    ProtocolOptions,
    check_plan,
    plan_pairs,
    plan_rolling_issues,
    plan_single_split,
)
lazy from smokecal.flows.evaluation.replay import FeedSource, replay_forecasts
lazy from smokecal.flows.storage.decisions import read_service_decisions

_REPLAY_MODULES = (
    "smokecal.flows.evaluation.replay",
    "smokecal.calibrate.mcmc.group_regression",
    "smokecal.calibrate.basis",
    "scipy.optimize",
    "dask",
)
_FIGURE_MODULES = ("smokecal.maps.report.figures", "smokecal.maps.effect_plots", "matplotlib.backends.backend_svg")


def evaluate_forecasts(
    config_or_pairs: str | Path | Settings | pd.DataFrame,
    start: str | datetime,
    end: str | datetime | None = None,
    *,
    split: str | datetime | None = None,
    every: str | timedelta | None = None,
    horizon: int | None = None,
    models: str | Sequence[str] | None = None,
    holdout_folds: int | None = None,
    refit_every: str | timedelta | None = None,
    out: str | Path | None = None,
    report: bool = True,
    workers: int | None = 1,
    scheduler: str | None = None,
) -> Evaluation:
    """Replay forecasts as they would have been issued and score them, as `smokecal evaluate` does.

    Parameters
    ----------
    config_or_pairs
        A configuration, as a `.toml` file or loaded settings; or a table of pairs, as any other file or a DataFrame.
    start, end
        The first and last issue times, in UTC unless they have an offset. For pairs, `end` is the last time that is
        scored, by default the table's last.
    split
        Fit once to the hours from `start` to `split`, and predict those up to `end` with no further readings.
    every
        The time between issues, such as "24h". By default 6 hours, or one step of a table.
    horizon
        The last lead. By default 48 hours, or one step of a table.
    models
        Names from docs/evaluate.md. By default the configured preset and the baselines.
    holdout_folds
        Forecast each site without its own readings, in this many folds.
    refit_every
        The time between fits. By default as configured.
    out
        The directory for the scores, predictions, report and caches. By default no file is retained.
    report
        Whether to write `report.html` in `out`.
    workers
        The number of processes. None means the configured cluster, or else one for each core. With more than one, a
        script needs the guard `if __name__ == "__main__":`.
    scheduler
        The address of a dask scheduler, in place of local processes.

    Returns
    -------
    Evaluation
        With the DataFrames `scores` and `predictions`. It also unpacks as that pair.

    Raises
    ------
    InputError
        If an argument or an input file is invalid.
    """
    if scheduler is not None and not scheduler.startswith(("tcp://", "tls://")):
        raise InputError("--scheduler must be the address of a dask scheduler, such as tcp://127.0.0.1:8786.")
    inputs = Path(config_or_pairs) if isinstance(config_or_pairs, str) else config_or_pairs
    if isinstance(inputs, Path) and inputs.suffix.lower() == ".toml":
        inputs = load_settings(inputs)
    if isinstance(inputs, Settings) and not workers:
        scheduler = scheduler or inputs.dask.scheduler
    preload = _REPLAY_MODULES + (_FIGURE_MODULES if report and out else ())
    with ExitStack() as stack:
        executor = stack.enter_context(create_executor(scheduler, workers or CPU_COUNT, preload=preload))
        options = ProtocolOptions(
            start=parse_time_argument(start),
            end=None if end is None else parse_time_argument(end),
            split=None if split is None else parse_time_argument(split),
            every=_parse_interval("--every", every),
            horizon=horizon,
            models=models if models is None or isinstance(models, str) else ",".join(models),
            fold_count=holdout_folds,
            refit_every=_parse_interval("--refit-every", refit_every),
        )
        directory = stack.enter_context(_open_directory(out))
        if isinstance(inputs, Settings):
            # Inside the output directory, where a cluster's workers can reach it.
            fit_directory = Path(stack.enter_context(TemporaryDirectory(prefix=".fits-", dir=directory)))
            source = FeedSource(inputs, directory, fit_directory, read_service_decisions(inputs, directory))
            if split is not None:
                reject_options("--split", {"--every": every, "--horizon": horizon, "--refit-every": refit_every})
            plan = plan_rolling_issues(source, options) if split is None else plan_single_split(source, options)
        else:
            reject_options("--pairs", {"--split": split})
            plan = plan_pairs(inputs, options)
        check_plan(plan)
        replay = replay_forecasts(plan, executor)
        log_warnings(replay.warnings)
        evaluation = score_replay(plan, replay)
        if out is None:
            return evaluation
        # A cluster's workers run several tasks at once, and matplotlib's style is global to a process.
        return write_evaluation(evaluation, directory, map if scheduler else executor, report=report)


def reject_options(protocol: str, options: Mapping[str, object]) -> None:
    """Raise InputError if any of `options`, which do not apply to the option `protocol`, is set."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} has no meaning with {protocol}. Leave one of them out.")


def _parse_interval(name: str, value: str | timedelta | None) -> timedelta | None:
    if value is None:
        return None
    try:
        interval = parse_duration(value)
    except ValueError as error:
        raise InputError(f"{name}: {error}.") from None
    if interval <= timedelta(0):
        raise InputError(f"{name} must be longer than zero, such as 6h or 1d; got {value}.")
    return interval


@contextmanager
def _open_directory(out: str | Path | None) -> Iterator[Path]:
    """Yield `out` with the output files reserved, or a temporary directory if it is None."""
    if out is None:
        with TemporaryDirectory(prefix="smokecal-") as name:
            yield Path(name)
        return
    directory = Path(out).resolve()
    if file := next((path for path in (directory, *directory.parents) if path.is_file()), None):
        raise InputError(f"{file} is a file, so it cannot hold the output. Give a directory as --out.")
    with reserve_output_files(directory, OUTPUT_FILES):
        yield directory
