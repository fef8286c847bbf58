"""The verification report in a browser, at a phone's width and on paper."""

import re
import subprocess

import numpy as np
import pandas as pd
import pytest

from smokecal.flows.evaluation import evaluate_forecasts

pytestmark = [pytest.mark.browser, pytest.mark.slow]

MARKUP = "<script>alert(1)</script>$x$"
ISSUE_TIME = "2024-08-04T06"


@pytest.fixture
def page(chromium):
    page = chromium.new_page(viewport={"width": 390, "height": 800})
    yield page
    page.close()


@pytest.fixture
def open_report(page, tmp_path):
    """Evaluate, load the report in `page`, and return the scores indexed by model, grouping and group."""

    def evaluate_and_open(config_or_pairs, start, end=None, **options):
        evaluation = evaluate_forecasts(config_or_pairs, start, end, out=tmp_path / "out", **options)
        page.goto((tmp_path / "out" / "report.html").as_uri())
        return evaluation.scores.set_index(["model", "by", "group"]).sort_index()

    return evaluate_and_open


def read_table_rows(page, title):
    """Return the first line of each cell of the table whose title starts with `title`."""
    table = page.locator(f"div[aria-label^='{title}']").first
    return [[cell.split("\n")[0] for cell in row.split("\t")] for row in table.locator("tbody tr").all_inner_texts()]


def write_pairs(directory, times, sites):
    """Write an accurate forecast, and one reading of 900 ug/m3 near the end."""
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([times, sites], names=["time", "site"]).to_frame(index=False)
    table["forecast"] = rng.gamma(1, 20, len(table)).round(1)
    table["observed"] = (4 + table.forecast * rng.uniform(0.8, 1.2, len(table))).round(1)
    table.loc[len(table) - 3, "observed"] = 900
    path = directory / "pairs.csv"
    table.assign(latitude=46 + table.index % len(sites) / 50, longitude=-112).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("preset", ["operational", "thesis"])
def test_hourly_report_matches_the_scores_and_is_self_contained(page, open_report, simulated_case, preset):
    simulated_case.append_to_config("\n[model.thesis]\nchains = 2\nwarmup = 40\ndraws = 20\nmax_draws = 0")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    scores = open_report(simulated_case.config, ISSUE_TIME, ISSUE_TIME, models=f"{preset},persistence")
    main, persistence = (scores.loc[model, "all", "all"] for model in (preset, "persistence"))

    verdict = page.locator("#verdict").inner_text()
    assert f"off by {main.mae:.1f} µg/m³ on average, against {persistence.mae:.1f} for persistence" in verdict
    assert f"right AQI category in {main.daily_hits:.0%} (persistence {persistence.daily_hits:.0%}" in verdict
    assert "too little to say" in verdict
    assert not page.locator(".better, .worse").count()
    assert "simulated" in page.locator("#protocol").inner_text()
    band = scores.loc[preset, "band", "7-24"]
    counts = next(row for row in read_table_rows(page, "Single hours") if row[1] == "7-24 hours ahead")
    assert [int(cell.split()[0]) for cell in counts[2:4]] == [band["events_35.5"], band["hits_35.5"]]

    names = pd.read_csv(simulated_case.config.with_name("monitors_meta.csv"), index_col=0, dtype=str).locationName
    worst_first = scores.loc[preset, "site"].mae.sort_values(ascending=False).index
    assert page.locator(".chart h3").all_text_contents() == [f"{names[site]} ({site})" for site in worst_first]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert len([url for url in urls if not url.startswith("data:")]) == 1


@pytest.mark.parametrize("models", ["linear,kriging", "linear,baselines"])
def test_verdict_compares_with_persistence_and_raw_whether_or_not_they_are_scored(page, open_report, tmp_path, models):
    path = write_pairs(tmp_path, pd.date_range("2023-07-01", periods=70), range(6))
    scores = open_report(path, "2023-08-01", refit_every="40d", models=models)
    table = pd.read_csv(path)
    table = table.assign(persistence=table.groupby("site")["observed"].shift()).query("time >= '2023-08-01'")
    errors = [(table[name] - table.observed).abs().mean() for name in ("persistence", "forecast")]
    events = table[table.observed >= 35.5]
    missed = [(events[name] < 35.5).sum() for name in ("persistence", "forecast")]
    overall = scores.loc["linear", "all", "all"]

    verdict = page.locator("#verdict").inner_text()
    assert re.search(rf"{errors[0]:.1f} for persistence \(.*\) and {errors[1]:.1f} for the raw model", verdict)
    assert "better than persistence" in verdict
    assert f"right AQI category in {overall.category_hits:.0%}" in verdict
    assert f"Of the {len(events)} that needed a warning" in verdict
    assert (
        f"missed {len(events) - overall['hits_35.5']} (persistence {missed[0]}, the raw model {missed[1]})" in verdict
    )
    definitions = {row[0]: row[1] for row in read_table_rows(page, "The models that were scored")}
    assert set(definitions) == set(scores.index.get_level_values("model"))
    assert "latest errors, interpolated" in definitions["kriging"]

    arrivals = table.query("persistence < 20 and forecast >= 35.5")
    frequency = f"{(arrivals.observed >= 35.5).mean():.1%}"
    assert read_table_rows(page, "Where the raw model")[0][:3] == ["linear", str(len(arrivals)), frequency]
    assert page.get_by_alt_text("issued in clean air").evaluate("image => image.naturalWidth") > 0


def test_daily_report_escapes_site_names_and_prints_every_column(page, open_report, tmp_path):
    sites = [MARKUP, *(f"site {index}" for index in range(5))]
    path = write_pairs(tmp_path, pd.date_range("2023-07-01", periods=70), sites)
    open_report(path, "2023-08-22", refit_every="50d", models="operational,persistence")
    text = page.locator("main").inner_text()
    assert MARKUP in page.locator(".chart h3").all_text_contents()
    assert not page.locator("script").count()
    assert not re.search(r"\bhours?\b|mean_20|Selected", text)
    assert float(re.search(r"by a factor of ([\d.]+\d)", text)[1]) > 1.5
    assert "better than persistence" in text

    page.set_viewport_size({"width": 700, "height": 800})  # A4 within its margins
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    printed = subprocess.run(["pdftotext", tmp_path / "report.pdf", "-"], capture_output=True, text=True).stdout
    assert {"Pinball", "99th", "other"} <= set(printed.split())


@pytest.mark.parametrize(("hour_count", "site_count"), [(2000, 2), (30, 90)])
def test_charts_keep_every_site_and_the_peak(page, open_report, tmp_path, hour_count, site_count):
    times = pd.date_range("2023-07-01", periods=hour_count, freq="h")
    path = write_pairs(tmp_path, times, range(site_count))
    open_report(path, times[5], models="linear", horizon=500, every="500h", refit_every="300d")
    assert page.locator(".chart h3").count() == len(read_table_rows(page, "Scores of")) == site_count
    points = page.locator("path.observed").first.get_attribute("d")
    assert min(map(int, re.findall(r",(\d+)h0", points))) == round(130 * (1 - 1 / 1.05))
    assert "300" in page.locator("svg").first.text_content()


def test_held_out_report_shows_lead_zero_and_a_fit_to_every_monitor(page, open_report, simulated_case):
    scores = open_report(
        simulated_case.config, ISSUE_TIME, ISSUE_TIME, models="operational,kriging", horizon=3, holdout_folds=2
    )
    text = page.locator("main").inner_text()
    kriging = scores.loc["kriging", "band", "0"]
    assert f"against {kriging.mae:.1f} for kriging" in text.partition("At lead 0")[2]
    assert f"{kriging.mse:.3f}\n{kriging.mse_diff:+.3f}" in text
    assert f"readings at {len(scores.loc['kriging', 'site'])} sites. It was made from every monitor" in text


def test_edits_are_scored_against_the_model(page, open_report, issued_case, run_cli):
    outlook = pd.read_csv(issued_case.get_issue_directory("2024-08-05T06") / "zone_outlook.csv", dtype=str)
    model_categories = outlook.query("date == '2024-08-05'").set_index("name").category[:4].to_dict()
    for name in model_categories:
        options = ("--name", name, "--date", "2024-08-05", "--category", "Unhealthy", "--reason", MARKUP)
        assert run_cli("edit", issued_case.config, *options)[0] == 0

    def add_smoke(table):
        table.loc["2024-08-05T07":] = np.random.default_rng(0).uniform(70, 90, table.loc["2024-08-05T07":].shape)

    issued_case.change_readings(add_smoke)
    open_report(issued_case.config, "2024-08-05T06", "2024-08-05T06", models="persistence")
    rows = {row[0]: row[2:] for row in read_table_rows(page, "Against the model")}
    assert {name: row[1] for name, row in rows.items()} == model_categories
    verified = [row for row in rows.values() if row[2]]
    assert verified
    for edited, model, observed, outcome, reason in verified:
        assert (edited, observed, reason) == ("Unhealthy", "Unhealthy", MARKUP)
        assert outcome == ("equally close" if model == "Unhealthy" else "forecaster closer")
    assert f"Edited days: {len(rows)}, of which {len(verified)} had a monitor" in page.locator("dl").inner_text()


def test_contributions_separate_a_useful_model_from_noise(page, open_report, tmp_path):
    path = write_pairs(tmp_path, pd.date_range("2023-07-01", periods=45), range(6))
    table = pd.read_csv(path).rename(columns={"forecast": "forecast_good"})
    table["forecast_noise"] = np.random.default_rng(1).gamma(1, 20, len(table))
    table.to_csv(path, index=False)
    open_report(path, "2023-08-08", refit_every="35d", models="operational,without")
    rows = [[float(cell.strip("%")) for cell in row[2:]] for row in read_table_rows(page, "Each forecast model")]
    good, noise = pd.DataFrame(rows, columns=["correlation", "effect", "mse_change"]).itertuples()
    correlations = np.log1p(table.query("time >= '2023-08-08'").filter(regex="observed|forecast")).corr().observed
    assert [good.correlation, noise.correlation] == correlations[["forecast_good", "forecast_noise"]].round(2).tolist()
    assert good.effect > 3 * noise.effect
    assert good.mse_change > 20 > abs(noise.mse_change)


@pytest.mark.parametrize("models", ["operational,baselines", "quantile"])
def test_report_without_forecasts_mentions_no_raw_model(page, open_report, simulated_case, models):
    simulated_case.config.write_text(re.sub(r"(?s)\[+forecast\]+.*?\n(?=\[)", "", simulated_case.config.read_text()))
    open_report(simulated_case.config, "2024-08-02T06", "2024-08-02T06", horizon=3, models=models)
    assert not re.search(r"raw (forecast|model)|Each forecast model|\bnan\b", page.locator("main").inner_text())
    assert len(read_table_rows(page, "Scores of")) > 1
