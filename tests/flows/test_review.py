"""Edits, notes, decisions about monitors, undo, approval, and what must stay private."""

import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokecal.configs.errors import InputError
from smokecal.configs.settings import CATEGORY_NAMES, Restoration
from smokecal.flows import review as review_module
from smokecal.flows.alerts.tracking import AlertState
from smokecal.flows.publishing import deliver_issue
from smokecal.flows.review import Review
from smokecal.flows.status import read_status
from smokecal.flows.storage.decisions import Decisions, MonitorDecision
from smokecal.flows.storage.issues import Manifest, find_areas, find_newest_issue, list_issue_directories
from smokecal.maps.aqi import CATEGORIES
from smokecal.maps.outlook.official import AreaOutlook, OfficialOutlook

NOW = "2024-08-05T06"
NEXT = "2024-08-05T07"
DAY = "2024-08-05"
SITE = "sim0001"
STORED = Path(__file__).parent / "stored-edits"


def list_edits(simulated_case, issue_time):
    """Return (name, date, category, aqi, reason) of the edited places in an issue's outlook.json."""
    areas = json.loads((simulated_case.get_issue_directory(issue_time) / "outlook.json").read_bytes())["areas"]
    return sorted(
        (area["name"], day["date"], day["category"], day["aqi"], day["edit"]["reason"])
        for area in areas
        for day in area["days"]
        if day["edit"] and area["kind"] == "place"
    )


def create_review(simulated_case):
    return Review(simulated_case.settings, simulated_case.output_directory)


def read_status_at(simulated_case, time):
    return read_status(simulated_case.settings, simulated_case.output_directory, pd.Timestamp(time))


def list_periods(simulated_case):
    return [(period.start, period.end) for period in Decisions.read(simulated_case.output_directory).exclusions]


def test_one_command_edits_many_areas_and_days_in_later_issues_only(issued_case, run_cli):
    cells = ["--name", "YAKIMA", "--name", "george", "--date", DAY, "--date", "2024-08-09"]
    options = ["--category", "very_unhealthy", "--aqi", "250", "--reason", "=a new fire"]
    assert run_cli("edit", issued_case.config, *cells, *options)[0] == 0
    issued_case.run(NEXT)
    assert list_edits(issued_case, NEXT) == [
        (name, day, "Very Unhealthy", 250, "=a new fire")
        for name in ("George", "Yakima")
        for day in (DAY, "2024-08-09")
    ]
    issued_case.run("2024-08-05T05")
    assert list_edits(issued_case, "2024-08-05T05") == []
    table = pd.read_csv(issued_case.get_issue_directory(NOW) / "outlook.csv")
    model_category = table.query("name == 'Yakima' and date == @DAY")["category"].item()
    stored = Decisions.read(issued_case.output_directory).tabulate_categories().query("name == 'Yakima'")
    assert stored["model_category"].fillna("none").tolist() == [model_category, "none"]
    assert run_cli("edit", issued_case.config, *cells, "--category", "model")[0] == 0
    issued_case.run("2024-08-05T21")
    assert list_edits(issued_case, "2024-08-05T21") == []
    assert len(list((issued_case.output_directory / "edits").iterdir())) == 2


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--name", "Nowhere", "no place or zone named"),
        ("--date", "2024-08-01", "not in the forecast"),
        ("--date", "2025-08-05", "not in the forecast"),
        ("--date", "8/5/24", "not a day"),
        ("--category", "smoky", "not an AQI category"),
        ("--aqi", "51", "from 0 to 50"),
        ("--reason", " \0", "needs a reason"),
        ("--reason", "x" * 501, "limit is 500"),
        ("--note", "both", "or else --note"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_edit_is_explained_and_no_part_is_stored(shared_issued_case, run_cli, option, value, message):
    valid_options = ["--name", "Yakima", "--date", DAY, "--category", "Good", "--reason", "rain"]
    exit_status, _, stderr = run_cli("edit", shared_issued_case.config, *valid_options, option, value)
    assert exit_status == 2
    assert message in stderr
    assert not (shared_issued_case.output_directory / "edits").exists()


def test_undo_reverts_whole_actions_in_reverse_order_and_is_idempotent(issued_case, run_cli):
    def get_categories():
        return {edit.name: edit.category for edit in Decisions.read(issued_case.output_directory).categories}

    review = create_review(issued_case)
    review.set_categories([(None, "Yakima", DAY)], "Moderate", "haze")
    review.set_categories([(None, "Yakima", DAY), ("place", "George", DAY)], "Hazardous", "a fire")
    action = review.get_last_action()
    assert action.description == "Yakima and George on Mon 5 Aug are Hazardous"
    review.undo(action.id)
    assert "already undone" in review.undo(action.id)
    assert get_categories() == {"Yakima": "Moderate"}
    assert run_cli("edit", issued_case.config, "--undo")[0] == 0
    assert get_categories() == {}
    assert review.get_last_action() is None
    assert Decisions.read(issued_case.output_directory).count == 5
    assert run_cli("edit", issued_case.config, "--undo")[0] == 2


def test_areas_are_found_by_id_then_name_and_monitors_last():
    rows = [("place", "-1", "=A"), ("place", "007", "NA"), ("monitor", "NA", "=a"), ("monitor", "m", "Alone, WA")]
    areas = [AreaOutlook(kind=kind, id=id, name=name, latitude=0, longitude=0, days=()) for kind, id, name in rows]
    outlook = OfficialOutlook(issue_time=f"{NOW}:00Z", timezone="UTC", dates=[DAY], areas=areas)
    ids = [[area.id for area in find_areas(outlook, name)] for name in ("=a", "-1", "007", "na", "alone")]
    assert ids == [["-1"], ["-1"], ["007"], ["007"], ["m"]]
    assert CATEGORY_NAMES == CATEGORIES


def test_note_ends_at_local_midnight(issued_case, run_cli):
    assert run_cli("edit", issued_case.config, "--note", "Stay in.", "--date", DAY)[0] == 0
    times = ["2024-08-05T05", NOW, "2024-08-06T06", "2024-08-06T07"]
    notes = [Decisions.read(issued_case.output_directory, pd.Timestamp(time)).note for time in times]
    assert notes == ["", "Stay in.", "Stay in.", ""]
    run_cli("edit", issued_case.config, "--note", "")
    assert Decisions.read(issued_case.output_directory, pd.Timestamp(NEXT)).note == ""


def test_excluded_monitor_is_withheld_until_it_is_restored(issued_case):
    review = create_review(issued_case)
    review.exclude_monitor(SITE, 6, "a barbecue")
    assert "excluded" in {note.site: note.note for note in issued_case.run(NEXT).monitor_notes}[SITE]
    assert SITE in read_status_at(issued_case, NEXT).format_summary()
    review.restore_monitor(SITE)
    assert SITE not in {note.site for note in issued_case.run(NEXT).monitor_notes}


def test_restoring_covers_all_readings_by_default_and_reports_those_still_excluded(issued_case):
    review = create_review(issued_case)
    assert "nothing changed" in review.restore_monitor(SITE)
    review.exclude_monitor(SITE, 72, "a fault")
    confirmation = review.restore_monitor(SITE, hours=24)
    assert "from Thu 1 Aug 2024, 11 pm PDT until Sat 3 Aug 2024, 11 pm PDT stay excluded" in confirmation
    assert list_periods(issued_case) == [(datetime(2024, 8, 2, 6), datetime(2024, 8, 4, 6))]
    assert "stay excluded" not in review.restore_monitor(SITE)
    assert list_periods(issued_case) == []


def test_monitor_under_exclude_is_not_reported_as_restored_or_trusted(issued_case):
    issued_case.append_to_config(f'[[exclude]]\nsite = "{SITE}"')
    review = create_review(issued_case)
    for action in (partial(review.restore_monitor, SITE), partial(review.trust_monitor, SITE, 3, "it is smoke")):
        with pytest.raises(InputError, match=r"unchanged.*\[\[exclude\]\] still excludes"):
            action()
    assert not (issued_case.output_directory / "edits").exists()
    review.exclude_monitor(SITE, 3, "a fault")
    confirmation = review.restore_monitor(SITE)
    assert "stays excluded" in confirmation
    assert "restored" not in confirmation


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["exclude", "trust", "restore"]), st.integers(0, 9))))
def test_each_hour_follows_the_last_decision_that_covers_it(choices):
    hours = [datetime(2024, 8, 5, hour) for hour in range(11)]
    fields = {"made_at": hours[10], "author": "", "issue_time": hours[10], "reason": ""}
    records = [
        MonitorDecision(**fields, site=site, action=action, start=hours[index]) for site, action, index in choices
    ]
    periods = [period for period in Decisions(hours[10], tuple(records)).exclusions if period.site == "a"]
    for hour in hours:
        expected = [record.action for record in records if record.site == "a" and record.start < hour][-1:]
        covering = [period for period in periods if period.start < hour <= (period.end or hour)]
        actions = ["trust" if isinstance(period, Restoration) else "exclude" for period in covering]
        assert (actions or ["restore"]) == (expected or ["restore"])


def test_no_output_file_contains_a_url_token_and_no_public_file_an_exclusion_reason(issued_case, caplog):
    served_directory = issued_case.config.parent / "served" / "PATHTOKEN123"
    served_directory.mkdir(parents=True)
    for name in ("monitors_meta.csv", "monitors_data.csv"):
        shutil.copy(issued_case.config.parent / name, served_directory)
    handler = partial(SimpleHTTPRequestHandler, directory=served_directory.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/PATHTOKEN123"
        issued_case.replace_in_config('"monitors_meta.csv"', f'"{url}/monitors_meta.csv?key=QUERYTOKEN456"')
        issued_case.replace_in_config('"monitors_data.csv"', f'"{url}/monitors_data.csv?key=QUERYTOKEN456"')
        issued_case.append_to_config(
            f'[[monitors]]\npath = "{url}/missing.csv"\n[[fires]]\nsource = "hms"\npath = "{url}/fires.csv"'
        )
        issued_case.replace_in_config(
            "[forecast]",
            f'[[forecast]]\nname = "absent"\npath = "{url}/{{init:%Y%m%d%H}}.nc"\nhours = [0]\n[[forecast]]',
        )
        issued_case.append_to_config('[[exclude]]\nsite = "sim0002"\nreason = "CONFIGREASON"')
        issued_case.configure_output('gis = ["geojson", "kmz"]')
        create_review(issued_case).exclude_monitor(SITE, 6, "DESKREASON")
        manifest = issued_case.run(NEXT, maps=True)
        server.shutdown()
    assert {SITE, "sim0002"} <= {note.site for note in manifest.monitor_notes if "excluded" in note.note}
    assert any("404" in warning or "127.0.0.1" in warning for warning in manifest.warnings)
    leaks = []
    for path in filter(Path.is_file, issued_case.output_directory.rglob("*")):
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        name = path.relative_to(issued_case.output_directory).as_posix()
        secrets = ["PATHTOKEN123", "QUERYTOKEN456"]
        if name.startswith(("2024", "latest", "index")):
            secrets += ["CONFIGREASON", "DESKREASON"]
        leaks += [(name, secret) for secret in secrets if secret.encode() in content or secret in name]
    assert leaks == []
    assert "TOKEN" not in "".join(record.message for record in caplog.records if "smokecal" in record.name)


def test_version_1_decisions_open():
    decisions = Decisions.read(STORED / "version-1", datetime(2024, 8, 5, 7))
    assert (len(decisions.records), decisions.note, decisions.warnings) == (4, "Stay in.", ())
    assert (decisions.categories[0].category, decisions.exclusions[0].site) == ("Hazardous", "m1")


def test_decision_from_a_newer_version_is_reported(issued_case):
    path = min(STORED.glob("version-1/edits/*"))
    (issued_case.output_directory / "edits").mkdir()
    (issued_case.output_directory / "edits" / path.name).write_text(
        json.dumps(json.loads(path.read_text()) | {"format": 2})
    )
    assert any(path.name in warning for warning in issued_case.run(NEXT).warnings)


@pytest.mark.slow
def test_edits_alerts_and_record_written_by_release_0_2_stay_in_effect(simulated_case):
    shutil.copytree(STORED / "release-0.2" / "output", simulated_case.output_directory)
    simulated_case.append_to_config(
        '[[alerts]]\nnames = "Yakima"\ncategory = "Very Unhealthy"\nnotify = "slack-webhook/desk"'
    )
    simulated_case.append_to_config('[[alerts]]\nnames = "Chelan County, WA"\ncategory = "Moderate"\nchance = 0.5')
    issue = find_newest_issue(simulated_case.output_directory)
    assert Decisions.read(simulated_case.output_directory).is_approved(
        issue.manifest.issue_time, issue.manifest.made_at
    )
    assert not read_status_at(simulated_case, NEXT).stale
    simulated_case.append_to_config('[publish]\nurl = "public"')
    deliver_issue(simulated_case.settings, simulated_case.output_directory, issue.id)
    assert not (simulated_case.config.parent / "public").exists()  # its files contain the reason for an exclusion
    state = AlertState.read(simulated_case.output_directory)
    assert {alert.name: alert.level for alert in state.alerts.values()} == {"Yakima": 5, "Chelan County, WA": 2}
    assert state.send_errors == []
    assert not (simulated_case.output_directory / "alerts").exists()  # nothing is announced again
    assert "Chelan County, WA" in create_review(simulated_case).preview_advisories(issue)[0].text

    manifest = simulated_case.run("2024-08-05T12")
    ((name, day, category, _, reason),) = list_edits(simulated_case, "2024-08-05T12")
    assert (name, day, category, reason) == ("Yakima", DAY, "Hazardous", "A new fire")
    assert (
        find_newest_issue(simulated_case.output_directory).read_outlook(simulated_case.settings).note
        == "Shelters are open."
    )
    assert any(note.site == SITE and "excluded" in note.note for note in manifest.monitor_notes)

    readings = pd.read_csv(simulated_case.config.parent / "monitors_data.csv", index_col=0).drop(columns=SITE)
    readings.index = pd.to_datetime(readings.index).tz_localize(None) + pd.Timedelta(hours=1)
    rows = pd.read_parquet(simulated_case.output_directory / "record" / "2024080507.parquet").query("1 <= lead <= 5")
    rows = rows.join(readings.stack().rename("observed"), on=["time_end", "site"]).dropna(subset="observed")
    forecast, observed = (
        np.digitize(pm25, [9.1, 35.5, 55.5, 125.5, 225.5]) for pm25 in (np.expm1(rows["q50"]), rows["observed"])
    )
    (skill,) = manifest.skill
    assert [skill[key] for key in ("count", "correct_count", "event_count", "missed_count")] == [
        len(rows),
        sum(forecast == observed),
        sum(observed >= 2),
        sum((observed >= 2) & (forecast < 2)),
    ]
    summary = read_status_at(simulated_case, "2024-08-05T12").format_summary()
    assert f"category right in {np.mean(forecast == observed):.0%} of {len(rows)}" in summary
    assert "MSE" not in summary


def test_nothing_is_public_under_review_until_it_is_approved(issued_case, run_cli):
    issued_case.append_to_config("review = true")
    public_paths = [
        issued_case.output_directory / "index.html",
        *issued_case.get_issue_directory(NOW).iterdir(),
        *(issued_case.output_directory / "latest").iterdir(),
    ]
    public_files = {path: path.read_bytes() for path in public_paths}
    for hour in (6, 8, 9, 10):
        draft = issued_case.run(f"2024-08-05T{hour:02d}")
    assert list_issue_directories(issued_case.output_directory) == [issued_case.get_issue_directory(NOW)]
    assert {path: path.read_bytes() for path in public_files} == public_files
    draft_hours = sorted(path.name[-2:] for path in (issued_case.output_directory / "drafts").iterdir())
    assert draft_hours == ["08", "09", "10"]
    assert set(read_status_at(issued_case, "2024-08-05T10:45").problems) == {"review"}
    with pytest.raises(InputError, match="without review"):
        issued_case.backfill(NOW, NOW)

    create_review(issued_case).set_categories([(None, "Yakima", DAY)], "Hazardous", "a new fire")
    exit_status, _, stderr = run_cli("approve", issued_case.config)
    assert exit_status == 2
    assert "lacks the latest edits" in stderr
    remade = issued_case.run(draft.issue_time)
    exit_status, _, stderr = run_cli("approve", issued_case.config, "--draft", draft.id)
    assert exit_status == 2
    assert remade.id in stderr
    assert not issued_case.get_issue_directory(draft.issue_time).exists()
    assert run_cli("approve", issued_case.config, "--draft", remade.id)[0] == 0
    assert Manifest.read(issued_case.get_issue_directory(draft.issue_time)) == remade
    assert len(list_edits(issued_case, draft.issue_time)) == 1
    assert "2024080510" in (issued_case.output_directory / "index.html").read_text()
    assert not any((issued_case.output_directory / "drafts").iterdir())
    assert not read_status_at(issued_case, "2024-08-05T10:45").stale
    exit_status, stdout, _ = run_cli("approve", issued_case.config)
    assert exit_status == 0
    assert "already published" in stdout


def test_approval_ignores_a_draft_that_arrives_while_it_waits_and_tolerates_a_double_click(
    issued_case, run_cli, monkeypatch
):
    issued_case.append_to_config("review = true")
    displayed = issued_case.run(NEXT)
    acquire_lock = review_module.lock_output_directory

    def finish_cycle_and_acquire_lock(*arguments, **options):
        issued_case.run("2024-08-05T08")
        return acquire_lock(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(review_module, "lock_output_directory", finish_cycle_and_acquire_lock)
        exit_status, stdout, _ = run_cli("approve", issued_case.config)
    review = create_review(issued_case)
    newer = review.get_newest_issue()
    assert exit_status == 0
    assert review.get_published_issue().id == displayed.id
    assert newer.is_draft
    assert "A newer draft" in stdout
    assert newer.id in stdout
    with ThreadPoolExecutor(2) as executor:
        confirmations = list(executor.map(review.approve, [newer.id] * 2))
    assert sorted("already published" in confirmation for confirmation in confirmations) == [False, True]
