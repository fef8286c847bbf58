"""The `model` command: fit a supporting model to a user's table, and write its results."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from smokecal import calibrate
from smokecal.calibrate.models.base import ColumnEncoder
from smokecal.configs.errors import InputError
from smokecal.ingest.common.files import NETCDF_LOCK, reserve_output_files, write_atomically
from smokecal.ingest.tables import (
    convert_numeric_columns,
    find_column,
    normalize_labels,
    parse_numbers,
    parse_times,
    read_table,
    require_column,
    to_text,
)
from smokecal.maps.model_plots import plot_model
from smokecal.maps.writers.tables import write_csv

ESTIMATOR_NAMES = {
    "additive": "AdditiveRegression",
    "logistic": "LogisticRegression",
    "quantile": "QuantileRegression",
    "hpr": "HorseshoeProcess",
}
COLUMN_LIST_OPTIONS = ("terms", "coordinates", "linear_confounders", "spline_confounders")
SINGLE_COLUMN_OPTIONS = ("at_risk", "offset")
TABLE_FILENAMES = ("summary.csv", "predictions.csv", "new_predictions.csv", "curves.csv", "jumps.csv")
OUTPUT_FILENAMES = (*TABLE_FILENAMES, "summary.txt", "posterior.nc", "plot.png")
PREDICTION_COLUMNS = ["predicted", "predicted_lower", "predicted_upper", "new_lower", "new_upper"]
FORMAT_VERSION = 1
DATE_PATTERN = r"(?i)\d{1,4}([-/.])(\d\d?|[a-z]{3})\1\d{1,4}\b|\d\d? [a-z]{3,9},? \d{4}|[a-z]{3,9} \d\d?,? \d{4}"
MIN_DATE_FRACTION = 0.8  # of a column's cells, for it to be parsed as times


def fit_table_model(
    kind: str,
    table: Path,
    response: list[str],
    out: Path,
    predictors: list[str] | None = None,
    ignore: list[str] | None = None,
    above: float | None = None,
    seed: int = 0,
    predict: Path | None = None,
    **options: Any,
) -> str:
    """Fit a model, write its results into the directory `out`, and return the text report.

    The parameters are the options of `smokecal model`. `options` go to the estimator, unless they are None.
    """
    model = getattr(calibrate, ESTIMATOR_NAMES[kind])(random_state=seed)
    options = {name: value for name, value in options.items() if value is not None}
    inapplicable = sorted(options.keys() - model.get_params().keys())
    if above is not None and kind != "logistic":
        inapplicable.append("above")
    if inapplicable:
        raise InputError(f"--{inapplicable[0].replace('_', '-')} does not apply to the {kind} model; omit it")
    for path in filter(None, (table, predict)):
        if path.resolve() in [(out / name).resolve() for name in OUTPUT_FILENAMES]:
            raise InputError(f"{path}: the results would overwrite this table; choose another --out")

    cells = read_table(table)
    new_cells = read_table(predict) if predict else None
    options = {name: _resolve_option(cells, name, value) for name, value in options.items()}
    response_names = _resolve_columns(cells, response)
    excluded_names = response_names + _resolve_columns(cells, ignore)
    X = _parse_predictors(cells[_select_predictor_names(cells, predictors, options, excluded_names)])
    y = _parse_responses(cells, response_names, above)
    with reserve_output_files(out, OUTPUT_FILENAMES):
        # The report states whether the chains converged.
        with _prefix_errors(table), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(**options).fit(X, y.iloc[:, 0] if len(response_names) == 1 else y)
        report = model.report()
        tables = {"predictions.csv": _tabulate_predictions(model, X, y)}
        if predict and new_cells is not None:
            new_X = _parse_new_predictors(new_cells, model.encoders_)
            new_y = _parse_responses(new_cells, response_names, above)
            with _prefix_errors(predict):
                tables["new_predictions.csv"] = _tabulate_predictions(model, new_X, new_y)
            report += f"\n\n{_format_new_row_counts(new_X)}"
        _write_results(model, report, tables, out)
    return f"{report}\n\n{out}"


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _resolve_option(cells: pd.DataFrame, name: str, value: Any) -> Any:
    """Return an option's value as the estimator takes it, with columns spelled as in the table."""
    if name in COLUMN_LIST_OPTIONS:
        return _resolve_columns(cells, value)
    if name in SINGLE_COLUMN_OPTIONS:
        return require_column(cells, value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _resolve_columns(cells: pd.DataFrame, values: list[str] | None) -> list[str]:
    """Return the columns named by `values`, each a comma-separated list or one name that contains a comma."""
    names = []
    for value in filter(None, values or []):
        names += [value] if "," in value and find_column(cells, value) else value.split(",")
    return list(dict.fromkeys(require_column(cells, name.strip()) for name in names))


def _select_predictor_names(
    cells: pd.DataFrame, predictors: list[str] | None, options: dict[str, Any], excluded_names: list[str]
) -> list[str]:
    """Return `predictors`, by default every column, and the columns that `options` name, without `excluded_names`."""
    names = _resolve_columns(cells, predictors) or list(cells.columns)
    names += [name for option in COLUMN_LIST_OPTIONS for name in options.get(option, [])]
    names += [options[option] for option in SINGLE_COLUMN_OPTIONS if option in options]
    return [name for name in dict.fromkeys(names) if name not in excluded_names]


def _parse_predictors(cells: pd.DataFrame) -> pd.DataFrame:
    """Return each column as times, numbers or text, according to most of its cells."""
    time_names = [name for name in cells if _is_time_column(cells[name])]
    predictors = convert_numeric_columns(cells.drop(columns=time_names))
    for name in time_names:
        predictors[name] = _parse_optional_times(cells, name)
    return predictors[cells.columns]


def _is_time_column(cells: pd.Series) -> bool:
    if cells.dtype.kind == "O" and cells.count():
        return bool(to_text(cells).dropna().str.match(DATE_PATTERN).mean() > MIN_DATE_FRACTION)
    return cells.dtype.kind == "M"


def _parse_new_predictors(cells: pd.DataFrame, encoders: Iterable[ColumnEncoder]) -> pd.DataFrame:
    """Return the fitted columns from another table, each with its type in the fit."""
    predictors = pd.DataFrame(index=cells.index)
    for encoder in encoders:
        name = require_column(cells, encoder.name, remedy="The model uses it: add it here, or --ignore it.")
        if encoder.categories:
            predictors[encoder.name] = _match_categories(to_text(cells[name]).dropna(), encoder.categories)
        elif encoder.is_time:
            predictors[encoder.name] = _parse_optional_times(cells, name)
        else:
            predictors[encoder.name] = parse_numbers(cells, name)
    return predictors


def _parse_responses(cells: pd.DataFrame, names: list[str], threshold: float | None) -> pd.DataFrame:
    """Return the responses or, with a `threshold`, 1 where they exceed it and 0 elsewhere; NaN for an absent column."""
    responses = pd.DataFrame(np.nan, cells.index, names)
    for name in names:
        column = find_column(cells, name)
        if not column:
            continue
        if threshold is None:
            responses[name] = convert_numeric_columns(cells[[column]])[column]
        else:
            values = parse_numbers(cells, column)
            responses[name] = np.where(np.isnan(values), np.nan, values > threshold)
    return responses


def _parse_optional_times(cells: pd.DataFrame, name: str) -> pd.Series:
    rows = cells[cells[name].notna()]
    return pd.Series(parse_times(rows, name), rows.index)


def _match_categories(labels: pd.Series, categories: tuple[str, ...]) -> pd.Series:
    """Return `labels` spelled as in `categories`, and missing where they match none."""
    normalized = normalize_labels(pd.Series([*categories, *labels]))
    spellings = dict(zip(normalized, categories, strict=False))
    return normalized[len(categories) :].map(spellings).set_axis(labels.index)


def _format_new_row_counts(X: pd.DataFrame) -> str:
    is_missing = X.isna()
    incomplete_count = is_missing.any(axis=1).sum()
    message = f"{len(X) - incomplete_count} of the {len(X)} new rows were predicted."
    if incomplete_count:
        names = ", ".join(map(repr, X.columns[is_missing.any()]))
        message += f" The others have an empty cell or an unknown category in {names}."
    return message


def _tabulate_predictions(model: Any, X: pd.DataFrame, y: pd.DataFrame) -> pd.DataFrame:
    """Return `line`, `response`, `observed` and `PREDICTION_COLUMNS` for each row and response."""
    if not len(X):
        raise InputError("the table has a header but no rows; add some")
    predicted = model.predict_proba(X)[:, 1] if hasattr(model, "predict_proba") else model.predict(X)
    parts = [predicted[..., None], model.credible_interval(X), model.predict_interval(X)]
    values = np.concatenate(parts, axis=-1).reshape(len(X), y.shape[1], -1)
    tables = []
    for index, name in enumerate(y):
        keys = pd.DataFrame({"line": X.index, "response": name, "observed": y[name].to_numpy()})
        tables.append(keys.join(pd.DataFrame(values[:, index], columns=PREDICTION_COLUMNS)))
    return pd.concat(tables)


def _write_results(model: Any, report: str, tables: dict[str, pd.DataFrame], directory: Path) -> None:
    tables = tables | {"summary.csv": model.summary().reset_index()}
    if hasattr(model, "curves"):
        tables["curves.csv"] = model.curves()
    if hasattr(model, "jumps"):
        tables["jumps.csv"] = model.jumps()
    figure = plot_model(model)
    for name, table in tables.items():
        write_csv(table, directory / name)
    for name in set(TABLE_FILENAMES) - tables.keys():  # stale tables of an earlier model
        (directory / name).unlink(missing_ok=True)
    with write_atomically(directory / "summary.txt") as temporary_path:
        temporary_path.write_text(f"{report}\n", encoding="utf-8")
    with write_atomically(directory / "posterior.nc") as temporary_path, NETCDF_LOCK:
        model.posterior_.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(temporary_path, group="posterior")
    with write_atomically(directory / "plot.png") as temporary_path:
        figure.savefig(temporary_path)
