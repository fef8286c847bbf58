"""`smokecal model`: its files, prediction for a new table, and input errors."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner
lazy import arviz

from smokecal.configs.errors import InputError
from smokecal.flows.cli import app

pytestmark = pytest.mark.slow  # the first fit compiles the samplers


@pytest.fixture
def readings():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"time": pd.date_range("2015-08-20", periods=72, freq="h"), "=1+$x^$": rng.random(72)})
    table["site"] = rng.choice(["=A1", "b"], 72)
    table["PM2.5 (ug/m3)"] = rng.normal(10 + 30 * (table.index >= 40) + 20 * table["=1+$x^$"])
    return table.round({"=1+$x^$": 4, "PM2.5 (ug/m3)": 2})


def run_model_command(tmp_path, table, kind, *options, **csv_options):
    table.to_csv(tmp_path / "table.csv", index=False, **csv_options)
    arguments = [kind, str(tmp_path / "table.csv"), "--response", "pm2.5", "--out", str(tmp_path / "out"), *options]
    result = CliRunner().invoke(app, ["model", *arguments, "--draws", "60"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return pd.read_csv(tmp_path / "out/predictions.csv")


@pytest.mark.parametrize(
    "options",
    [["additive", "--interactions"], ["logistic", "--above", "35"], ["quantile", "--quantile", "0.6"], ["hpr"]],
)
def test_each_model_writes_its_results(tmp_path, readings, options):
    predictions = run_model_command(tmp_path, readings, *options)
    assert predictions["line"].tolist() == list(range(2, 74))
    assert predictions["predicted"].corr(predictions["observed"]) > 0.8
    assert "'=1+$x^$" in pd.read_csv(tmp_path / "out/summary.csv").iloc[:, 0].tolist()
    assert arviz.from_netcdf(tmp_path / "out/posterior.nc").posterior.sizes["draw"] == 60
    with Image.open(tmp_path / "out/plot.png") as image:
        assert np.asarray(image.convert("L")).std() > 10


def test_semicolon_and_decimal_comma_give_same_predictions(tmp_path, readings):
    expected = run_model_command(tmp_path, readings, "hpr")
    assert expected.equals(
        run_model_command(tmp_path, readings, "hpr", sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    )
    assert pd.read_csv(tmp_path / "out/jumps.csv")["after"].tolist() == ["2015-08-21T16:00:00Z"]


def predict_new_table(tmp_path, table, new_text, kind, *options):
    (tmp_path / "new.csv").write_text(new_text)
    run_model_command(tmp_path, table, kind, "--predict", str(tmp_path / "new.csv"), *options)
    return pd.read_csv(tmp_path / "out/new_predictions.csv")


@pytest.mark.parametrize("kind", ["additive", "quantile", "hpr"])
def test_new_table_is_predicted_despite_different_format(tmp_path, readings, kind):
    readings = readings.drop(columns="time").rename(columns={"=1+$x^$": "wind"})
    readings["PM2.5 (ug/m3)"] = np.random.default_rng(1).normal(
        20 * readings["wind"] + 9 * (readings["site"] == "b"), 0.5
    )
    new_text = "Plan\n\nSite;note;Wind\nB;x;0,5\n=A1;y;0,25\nelsewhere;z;0,5\nb;w;\n"
    predicted = predict_new_table(tmp_path, readings, new_text, kind)
    assert predicted["line"].tolist() == [4, 5, 6, 7]
    np.testing.assert_allclose(predicted["predicted"], [19, 5, np.nan, np.nan], atol=0.8)
    assert predicted["observed"].isna().all()
    assert "2 of the 4 new rows were predicted" in (tmp_path / "out/summary.txt").read_text()


def test_predicting_training_table_reproduces_predictions(tmp_path, readings):
    predicted = predict_new_table(
        tmp_path, readings, readings.iloc[:, ::-1].to_csv(index=False), "logistic", "--above", "35"
    )
    pd.testing.assert_frame_equal(predicted, pd.read_csv(tmp_path / "out/predictions.csv"))


def test_predicted_counts_scale_with_at_risk(tmp_path):
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"people": rng.integers(1000, 9000, 40), "day": pd.date_range("2015-08-01", periods=40)})
    visits["pm2.5"] = rng.poisson(visits["people"] * np.where(visits.index < 20, 0.01, 0.03))
    new_text = "day,people\n2015-08-05,100000\n2015-09-05,1000\n"
    predicted = predict_new_table(tmp_path, visits, new_text, "hpr", "--family", "poisson", "--at-risk", "People")
    np.testing.assert_allclose(predicted["predicted"], [1000, 30], rtol=0.1)
    with pytest.raises(InputError, match="an offset is a logarithm"):
        run_model_command(tmp_path, visits, "hpr", "--family", "poisson", "--offset", "people")
    with pytest.raises(InputError, match=r"new\.csv: 'people' contains 0"):
        predict_new_table(
            tmp_path, visits, "day,people\n2015-08-05,0\n", "hpr", "--family", "poisson", "--at-risk", "people"
        )


@pytest.mark.parametrize(
    ("new_text", "message"),
    [("time,x\n2015-08-21,1\n", 'new.csv: no column is headed "site"'), ("time,site\nsoon,b\n", "new.csv, line 2")],
)
def test_mismatched_new_table_raises_input_error(tmp_path, readings, new_text, message):
    with pytest.raises(InputError, match=message):
        predict_new_table(tmp_path, readings, new_text, "quantile", "--predictors", "time,site")
    assert not (tmp_path / "out").exists()


def test_coordinates_give_summary_by_site(tmp_path, readings):
    readings = readings.assign(lat=np.tile([45, 46, 47], 24), lon=np.tile([-120, -118, -121], 24))
    run_model_command(tmp_path, readings, "quantile", "--coordinates", "lat,lon", "--ignore", "site")
    assert pd.read_csv(tmp_path / "out/summary.csv").groupby(["latitude", "longitude"]).size().tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["logistic"], r"table.csv: the response .* needs 2 classes"),
        (["hpr", "--prior", "lasso"], "--prior does not apply to the hpr model"),
        (["quantile", "--predictors", "tiem"], 'Did you mean "time"'),
    ],
)
def test_invalid_options_raise_and_write_nothing(tmp_path, readings, options, message):
    with pytest.raises(InputError, match=message):
        run_model_command(tmp_path, readings, *options)
    assert not (tmp_path / "out").exists()


def test_stale_tables_are_deleted(tmp_path, readings):
    predict_new_table(tmp_path, readings, readings.to_csv(index=False), "hpr")
    run_model_command(tmp_path, readings, "quantile")
    assert {path.name for path in (tmp_path / "out").glob("*.csv")} == {"summary.csv", "predictions.csv"}


def test_repeated_options_accumulate(tmp_path, readings):
    run_model_command(
        tmp_path, readings.assign(extra=range(72)), "quantile", "--ignore", "site", "--ignore", "time,extra"
    )
    assert not {"site", "time", "extra"} & set(re.findall(r"\w+", (tmp_path / "out/summary.csv").read_text()))


def test_foreign_file_is_not_overwritten(tmp_path, readings):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/curves.csv").write_text("user file")
    with pytest.raises(InputError, match=r"curves\.csv was not written by smokecal"):
        run_model_command(tmp_path, readings, "quantile")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["user file"]
