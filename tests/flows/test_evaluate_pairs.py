"""`evaluate --pairs`: no look-ahead, input errors, and the scores from clean air."""

import importlib.util

import numpy as np
import pandas as pd
import pytest
lazy from distributed import LocalCluster

from smokecal.calibrate.verification.catalog import BASELINES
from smokecal.calibrate.verification.pairs import build_pairs_history, select_fit_times
from smokecal.configs.errors import InputError
from smokecal.flows.evaluation import evaluate_forecasts
from smokecal.ingest.monitors.pairs import read_pairs

KEY_COLUMNS = ["model", "site", "issue_time", "lead"]


@pytest.fixture
def write_table(tmp_path):
    def write(table):
        table.to_csv(tmp_path / "pairs.csv", index=False)
        return tmp_path / "pairs.csv"

    return write


def simulate_pairs(step="3h"):
    """Return 50 times with a gap at three sites, whose names a spreadsheet or a browser could misread."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2023-07-01 02:00", periods=60, freq=step).delete(slice(20, 30))
    index = pd.MultiIndex.from_product([times, ["007", "=1+1", "<script>alert(1)</script>$x$"]], names=["time", "site"])
    table = index.to_frame(index=False).assign(latitude=[46, 46.5, 47] * 50, longitude=-112.0)
    table["forecast"] = rng.gamma(1, 20, len(table)).round(1)
    return table.assign(observed=(4 + table.forecast * rng.uniform(0.5, 1.5, len(table))).round(1))


def assert_same_forecasts(first, second):
    """Assert that the forecasts agree although some of their observations differ."""
    merged = first.merge(second, on=KEY_COLUMNS)
    assert len(merged) == len(first) > 0
    assert (merged.observed_x != merged.observed_y).any()
    np.testing.assert_allclose(merged[["log_mean_x", "q95_x"]], merged[["log_mean_y", "q95_y"]], rtol=0, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["30min", "7D"])
def test_forecast_is_independent_of_its_observation_at_any_step(write_table, step):
    table = simulate_pairs(step)
    start = table.time.iloc[-4]
    rows = evaluate_forecasts(write_table(table), start).predictions
    table.loc[table.time >= start, "observed"] += 50
    table.loc[table.time > start, "forecast"] += 50
    changed = evaluate_forecasts(write_table(table.sample(frac=1, random_state=0)), start).predictions
    assert list(rows.model.unique()) == ["operational", *BASELINES]
    assert set(rows.time_end) == set(table.time[-6:])
    assert (rows.time_end - rows.issue_time == pd.Timedelta(step)).all()
    assert_same_forecasts(rows[rows.time_end == start], changed)


@pytest.mark.slow
def test_returned_tables_equal_the_written_files(write_table, tmp_path):
    path = write_table(simulate_pairs())
    scores, predictions = evaluate_forecasts(str(path), "2023-07-07", models=["linear", "raw"])
    assert list(tmp_path.iterdir()) == [path]
    evaluate_forecasts(path, "2023-07-07", models="linear,raw", out=tmp_path / "out", report=False)
    pd.testing.assert_frame_equal(predictions, pd.read_parquet(tmp_path / "out" / "predictions.parquet"))
    written = pd.read_csv(tmp_path / "out" / "scores.csv")
    pd.testing.assert_frame_equal(scores.select_dtypes("number"), written.select_dtypes("number"), atol=1e-6)
    assert "'=1+1" in set(written.group)


def test_site_names_match_regardless_of_case_and_punctuation(write_table):
    table = simulate_pairs().replace("007", "Butte")
    table.loc[[0, 3], "site"] = "BUTTE", "Butte."
    assert build_pairs_history(read_pairs(write_table(table))).ids.tolist()[1:] == ["=1+1", "Butte"]


def test_missing_value_code_becomes_nan(write_table):
    table = simulate_pairs()
    table.loc[0, ["observed", "forecast"]] = -999
    table.loc[1, "observed"] = -2
    history = build_pairs_history(read_pairs(write_table(pd.concat([table, table[:5]]))))
    first_readings = dict(zip(history.ids, history.observed[1], strict=True))
    assert np.isnan(first_readings["007"])
    assert first_readings["=1+1"] == 0
    assert np.isnan(history.sites.runs[0].forecast[1, 0])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.drop(columns="forecast"), 'no column is headed "forecast"'),
        (lambda table: pd.concat([table, table[:1].assign(observed=1)]), "line 152.*repeats"),
        (lambda table: pd.concat([table, table[:1].assign(time="2023-07-02 03:10:00")]), "line 152.*regular step"),
        (lambda table: pd.concat([table, table[:1].assign(time="1923-07-01 02:00:00")]), "mistyped year"),
        (lambda table: table.assign(latitude=np.nan), "no latitude"),
        (lambda table: table.assign(issue_time=None), "when the row's forecast was known"),
        (lambda table: table.assign(forecast_a=1, Forecast_A=2), "each with its own name"),
        (lambda table: pd.concat([table, table[:1].assign(forecast=1)]), "line 152.*add an issue_time"),
        (lambda table: table[:3], "same time"),
        (lambda table: table[:0], "no rows"),
    ],
)
def test_invalid_table_raises_input_error(write_table, corrupt, message):
    with pytest.raises(InputError, match=f"pairs.csv.*{message}"):
        read_pairs(write_table(corrupt(simulate_pairs())))


@pytest.mark.slow
def test_without_issue_times_forecasts_are_known_only_within_the_horizon(write_table):
    table = simulate_pairs().rename(columns={"forecast": "forecast_good"})
    table["Forecast Noise (ug/m3)"] = table.forecast_good.sample(frac=1, random_state=0).to_numpy()
    start = table.time.iloc[-19]
    options = {"horizon": 3, "every": "9h", "refit_every": "2d", "models": "operational,baselines,without"}
    evaluation = evaluate_forecasts(write_table(table), start, **options)
    rows = evaluation.predictions
    assert "counts as known" in evaluation.description
    assert set(rows.issue_time) == {start, start + pd.Timedelta("9h")}
    assert set(rows.lead) == {1, 2, 3}
    assert list(rows.model.unique())[-3:] == ["raw_Noise", "without_good", "without_Noise"]
    noise = rows[rows.model == "raw_Noise"].merge(table, left_on=["time_end", "site"], right_on=["time", "site"])
    np.testing.assert_allclose(np.expm1(noise.q50), noise["Forecast Noise (ug/m3)"], atol=1e-4)

    table.loc[table.time > start, "observed"] += 50
    table.loc[table.time > start + pd.Timedelta("9h"), "forecast_good"] += 50
    changed = evaluate_forecasts(write_table(table), start, **options).predictions
    assert_same_forecasts(rows[rows.issue_time == start], changed)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "offset"), [("3h", "0h"), ("1D", "6h")])
def test_each_issue_uses_the_newest_available_run(write_table, step, offset):
    """In a daily table, a run issued during a day is available with that day's reading."""
    base = simulate_pairs(step)
    base["time"] -= pd.Timedelta("2h")
    runs = [
        base.assign(issue_time=base.time - lead * pd.Timedelta(step) + pd.Timedelta(offset), forecast=10 * lead)
        for lead in (1, 2, 3)
    ]
    table = pd.concat(runs, ignore_index=True)
    start = base.time.iloc[-10]
    options = {"horizon": 3, "refit_every": 4 * pd.Timedelta(step), "models": "operational,raw,kriging"}
    evaluation = evaluate_forecasts(write_table(table), start, **options)
    rows = evaluation.predictions
    raw = rows[rows.model == "raw"]
    assert "counts as known" not in evaluation.description
    np.testing.assert_allclose(np.expm1(raw.q50), 10 * raw.lead, 1e-5)

    table.loc[table.issue_time >= start, "forecast"] += 50
    table.loc[table.time >= start, "observed"] += 50
    changed = evaluate_forecasts(write_table(table), start, **options).predictions
    assert_same_forecasts(rows[rows.issue_time < start], changed)


def test_issue_interval_must_be_a_multiple_of_the_step(write_table):
    with pytest.raises(InputError, match="whole number of the table's steps of 3 h"):
        evaluate_forecasts(write_table(simulate_pairs()), "2023-07-08", every="4h")


def test_fit_times_become_sparser_and_do_not_depend_on_later_rows(write_table):
    days = pd.date_range("2021-01-01", periods=600).delete(slice(400, 500))
    table = pd.DataFrame({"time": days, "site": "a", "latitude": 46, "longitude": -112, "observed": 5, "forecast": 1})
    history = build_pairs_history(read_pairs(write_table(table)))
    one_day = pd.Timedelta(days=1)
    times = select_fit_times(history, one_day, require_growth=True)
    assert days[:50].isin(times).all()
    assert days[400] in times
    assert len(times) < 200
    earlier = select_fit_times(history.select_window(days[299], 301 * one_day), one_day, require_growth=True)
    assert earlier.equals(times[times <= days[299]])
    assert days.isin(select_fit_times(history, one_day, require_growth=False)).all()


@pytest.mark.slow
def test_cluster_matches_one_process(write_table):
    options = {"config_or_pairs": write_table(simulate_pairs()), "start": "2023-07-07", "models": "persistence,kriging"}
    with LocalCluster(1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as cluster:
        remote = evaluate_forecasts(scheduler=cluster.scheduler_address, **options).predictions
        assert cluster.scheduler.n_tasks > 1
    pd.testing.assert_frame_equal(remote, evaluate_forecasts(**options).predictions)


@pytest.mark.slow
def test_clean_air_scores_need_neither_persistence_nor_raw_among_the_models(write_table):
    table = simulate_pairs()
    table.loc[120:122, "observed"] = 19.9, 20, np.nan
    table.loc[123:125, "forecast"] = 35.5
    scores, rows = evaluate_forecasts(write_table(table), "2023-07-05", horizon=2, models="linear")
    latest = table.set_index(["time", "site"]).observed.unstack().asfreq("3h").ffill().stack()
    rows = rows.join(latest.rename("latest"), on=["issue_time", "site"]).query("latest < 20")
    rows = rows.merge(table, left_on=["time_end", "site"], right_on=["time", "site"], suffixes=("_log", ""))
    is_event = rows.observed >= 35.5
    is_forecast = rows.forecast >= 35.5

    scores = scores.set_index("group")
    assert scores.loc["clean", "count"] == len(rows)
    assert scores.loc["clean", "brier_skill"] == pytest.approx(
        1 - np.mean((rows.p_exceed - is_event) ** 2) / is_event.var(), rel=1e-5
    )
    assert scores.loc["clean, smoke", ["count", "event_frequency", "p_exceed"]].tolist() == pytest.approx(
        [is_forecast.sum(), is_event[is_forecast].mean(), rows.p_exceed[is_forecast].mean()], rel=1e-5
    )


@pytest.mark.slow
def test_clean_air_scores_match_the_reference_implementation(shared_directory):
    spec = importlib.util.spec_from_file_location("reference", shared_directory / "tools/reference.py")
    reference = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reference)
    options = {"horizon": 24, "every": "24h", "refit_every": "30d", "models": "linear,persistence,raw"}
    path = shared_directory / "data/pairs/midwest_naqfc_hourly_2023.csv.gz"
    scores, predictions = evaluate_forecasts(path, "2023-06-10T12", "2023-07-05", **options)
    by_band, *expected = reference.score_arrivals(predictions.replace({"model": {"linear": "operational"}}))

    scores = scores[scores.model == "linear"].set_index(["by", "group"]).sort_index()
    arrivals = scores.loc["air at issue and raw forecast", "clean, smoke"]
    assert arrivals["count"] > 100
    actual = [scores.loc["air at issue", "clean"].brier_skill, arrivals.event_frequency, arrivals.p_exceed]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(scores.loc["band"].quantile_score, by_band, rtol=1e-5)
