"""The example files in docs/your-region.md give the results that the page describes."""

import re
from pathlib import Path

import pandas as pd

from smokecal.configs.loading import load_settings
from smokecal.ingest.forecasts.archive import ForecastArchive
from smokecal.ingest.store import MonitorStore
from smokecal.ingest.tables import parse_positions, read_table

DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text("utf-8"), re.DOTALL)


def test_documented_example_files_are_readable(tmp_path, write_bluesky):
    contents = read_code_blocks("your-region.md", "csv") + read_code_blocks("your-region.md", "toml")
    for name, content in zip(("monitors.csv", "places.csv", "config.toml"), contents, strict=True):
        (tmp_path / name).write_text(content)
    write_bluesky(tmp_path / "forecasts/2024081400/smoke_dispersion.nc", "2024-08-14", west=-114.2)
    settings = load_settings(tmp_path / "config.toml")
    start, issue_time = pd.Timestamp("2024-08-14"), pd.Timestamp("2024-08-14 12:00")
    store = MonitorStore(settings, tmp_path / "output")
    store.refresh(start, issue_time)
    assert store.load_observations(issue_time, start).pm25.loc[issue_time].dropna().to_dict() == {"HAM": 58}
    assert [run.init for run in ForecastArchive(settings, tmp_path / "output").list_runs(start, issue_time)] == [start]
    assert list(parse_positions(read_table(settings.resolve(settings.output.places)))[0]) == [46.023, 46.51]
