"""`smokecal status`, and the messages about changes of status."""

import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

from smokecal.configs import timestamps
from smokecal.flows import cycle
from smokecal.flows.status import is_latest, read_status, record_failure, report_outcome
from smokecal.flows.storage.issues import Manifest
from tests.flows.receivers import run_webhook


def read_status_at(simulated_case, time):
    return read_status(simulated_case.settings, simulated_case.output_directory, pd.Timestamp(time))


def test_ages_and_their_limits(shared_issued_case):
    status = read_status_at(shared_issued_case, "2024-08-05T06:45")
    assert not status.stale
    assert status.mode == "normal"
    ages = [status.ages[name].hours for name in ("product", "forecast", "monitors", "fit")]
    assert ages == [0.75, 6.75, 0.75, 6.75]
    assert set(read_status_at(shared_issued_case, "2024-08-05T09:01").problems) == {"product"}
    problems = read_status_at(shared_issued_case, "2024-08-06T03:01").problems
    assert set(problems) == {"product", "forecast", "monitors", "fit"}


def test_new_issue_from_old_inputs_is_stale(issued_case):
    issued_case.get_forecast_path(5).unlink()
    issued_case.run("2024-08-05T07")
    status = read_status_at(issued_case, "2024-08-05T07:45")
    assert (status.mode, set(status.problems)) == ("late forecast", {"forecast"})


def test_failed_run_is_reported_until_one_succeeds(issued_case, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cycle, "write_products", lambda *arguments, **options: 1 / 0)
        issued_case.run("2024-08-05T07")
    assert "division by zero" in read_status_at(issued_case, "2024-08-05T07:45").problems["run"]
    issued_case.run("2024-08-05T08")
    assert not read_status_at(issued_case, "2024-08-05T08:45").stale


def test_exit_status(shared_issued_case, simulated_case, run_cli, monkeypatch):
    exit_status, stdout, _ = run_cli("status", simulated_case.config)
    assert exit_status == 1
    assert "no product" in stdout
    exit_status, stdout, _ = run_cli("status", shared_issued_case.config, "--json")
    assert exit_status == 1
    assert json.loads(stdout)["stale"]
    monkeypatch.setattr(timestamps, "time", SimpleNamespace(time=pd.Timestamp("2024-08-05T07").timestamp))
    exit_status, stdout, _ = run_cli("status", shared_issued_case.config)
    assert (exit_status, stdout.splitlines()[0]) == (0, "Fresh, mode: normal")


def test_earlier_hour_neither_clears_nor_replaces_the_newest_failure(issued_case):
    for hour in ("2024-08-05T08", "2024-08-05T05"):
        with pytest.raises(OSError), record_failure(issued_case.output_directory, pd.Timestamp(hour)):
            raise OSError
    issued_case.run("2024-08-05T07")
    assert "08Z failed" in read_status_at(issued_case, "2024-08-05T08:45").problems["run"]
    hours = pd.date_range("2024-08-05T06", "2024-08-05T08", freq="h")
    assert [is_latest(issued_case.output_directory, hour) for hour in hours] == [False, False, True]


def test_each_model_is_reported(issued_case):
    issued_case.replace_in_config(
        "[forecast]", '[[forecast]]\nname = "absent"\npath = "elsewhere/{init:%Y%m%d%H}.nc"\n[[forecast]]'
    )
    issued_case.run("2024-08-05T07")
    status = read_status_at(issued_case, "2024-08-05T07:30")
    assert (status.ages["model bluesky"].hours, status.ages["model absent"].hours) == (7.5, None)
    assert set(status.problems) == {"model absent"}


def test_configuration_without_forecasts_is_not_stale(issued_case):
    directory = issued_case.get_issue_directory("2024-08-05T06")
    Manifest.read(directory).model_copy(update={"forecast_init": None}).write(directory)
    settings = issued_case.settings.model_copy(update={"forecasts": ()})
    assert not read_status(settings, issued_case.output_directory, pd.Timestamp("2024-08-05T07")).stale


@pytest.mark.parametrize(
    ("days", "retention", "expected"),
    [(400, "", "fine"), (30, "", "warning"), (1, "", "problem"), (30, "14d", "fine"), (10, "14d", "warning")],
)
def test_disk_projection_accounts_for_retention(issued_case, monkeypatch, days, retention, expected):
    files = [
        *issued_case.get_issue_directory("2024-08-05T06").iterdir(),
        *issued_case.output_directory.glob("record/*.parquet"),
    ]
    bytes_per_hour = sum(path.stat().st_size for path in files if path.name != "issue.json")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=days * 24 * bytes_per_hour))
    issued_case.append_to_config(retention and f'keep_products = "{retention}"')
    status = read_status_at(issued_case, "2024-08-05T06:45")
    has_warning = any(f"full in about {days} days" in warning for warning in status.warnings)
    assert ("problem" if "disk" in status.problems else "warning" if has_warning else "fine") == expected


def test_manifest_of_release_0_1_opens(issued_case):
    path = issued_case.get_issue_directory("2024-08-05T06") / "issue.json"
    newer_keys = ("models", "pending_runs", "monitor_notes", "silent_monitors", "decisions")
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in newer_keys})
    )
    assert not read_status_at(issued_case, "2024-08-05T06:45").stale


def test_changes_of_status_are_sent_once_without_a_prefect_server(issued_case, run_cli, monkeypatch):
    assert run_cli("status", issued_case.config, "--notify")[0] == 2
    with run_webhook() as webhook:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SMOKECAL_NOTIFY_URL", webhook.url)
        webhook.failure_count = 1
        for _ in range(3):
            with (
                pytest.raises(OSError),
                report_outcome(issued_case.settings, issued_case.output_directory, pd.Timestamp("2024-08-05T07")),
            ):
                raise OSError("The disk is full")
        issued_case.run("2024-08-05T07")
        assert [run_cli("status", issued_case.config, "--notify")[0] for _ in range(2)] == [1, 1]
    subjects = [subject for subject, _ in webhook.messages]
    assert subjects == [
        "smokecal failed: run",
        "smokecal recovered",
        "smokecal stale: fit, forecast, monitors, product",
    ]
    assert "The disk is full" in webhook.messages[0][1]
