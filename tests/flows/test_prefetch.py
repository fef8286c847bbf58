"""Downloading the training window between hourly runs."""

import pandas as pd

from smokecal.flows.storage.issues import Manifest
from smokecal.ingest.forecasts import archive
from tests.publishers import Publishers
lazy from smokecal.flows import orchestration

NOW = pd.Timestamp("2024-08-05T06")


def test_prefetch_downloads_the_training_window_only_before_the_deadline(issued_case, monkeypatch):
    def prefetch_at(minutes):
        monkeypatch.setattr(orchestration, "get_current_time", lambda: NOW + pd.Timedelta(minutes=minutes))
        return orchestration.prefetch_training_window(issued_case.settings, issued_case.output_directory, manifest)

    monkeypatch.setattr(archive, "MAX_DOWNLOADS_PER_CYCLE", 2)
    monkeypatch.setattr(orchestration, "PREFETCH_PAUSE_SECONDS", 0)
    with Publishers(coarsen=20) as server:
        text = issued_case.config.read_text()
        model = text[text.index("[forecast]") : text.index("[[monitors]]")]
        issued_case.replace_in_config(model, f'[forecast]\nsource = "naqfc"\nmirror = "{server.url}"\n')
        monkeypatch.setattr(orchestration, "get_issue_span", lambda *_: pd.Timedelta(days=1))
        manifest = Manifest.read(issued_case.get_issue_directory(NOW)).model_copy(update={"pending_runs": 9})
        assert (prefetch_at(95), server.log) == (9, [])
        assert prefetch_at(45) == 0
    assert len(list(issued_case.output_directory.glob("store/runs/*/*.nc"))) > 4
