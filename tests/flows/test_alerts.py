"""Alert tracking, advisories, their delivery to real local servers, and the CAP feed."""

import datetime as dt
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import shapely

from smokecal.configs.errors import InputError
from smokecal.flows.alerts.tracking import find_silent_monitors
from smokecal.flows.publishing import deliver_issue
from smokecal.flows.review import Review
from smokecal.flows.status import read_status
from smokecal.flows.storage.decisions import Decisions
from smokecal.flows.storage.issues import Manifest, SilentMonitor, find_newest_issue, get_issue_directory
from smokecal.ingest.observations import Observations
from smokecal.maps.localization import LANGUAGES
from smokecal.maps.outlook.official import (
    AreaOutlook,
    CurrentConditions,
    DayOutlook,
    ModelDay,
    OfficialOutlook,
    write_outlook,
)
from tests.flows.receivers import run_mail_server, run_webhook

START = dt.datetime(2024, 8, 5, 8)  # the local day 2024-08-05 has just begun
DATE = dt.date(2024, 8, 5)
RULE = '[[alerts]]\nnames = ["omak"]\ncategory = "unhealthy"\nchance = 0.6\n'
EVENTS = {"advisory for": "begins", "advisory raised": "worsens", "advisory ended": "ends"}
COUNTY = shapely.box(-120, 48, -119, 49)
OMAK_MONITOR = SilentMonitor(site="m1", name="Omak School", latitude=48.42, longitude=-119.5, category=4)
NAMESPACES = {"": "urn:oasis:names:tc:emergency:cap:1.2", "atom": "http://www.w3.org/2005/Atom"}
# The order of the children in the OASIS schema.
CAP_ORDER = {
    "alert": "identifier sender sent status msgType source scope restriction addresses code note references incidents "
    "info",
    "info": "language category event responseType urgency severity certainty audience eventCode effective onset "
    "expires senderName headline description instruction web contact parameter resource area",
    "area": "areaDesc polygon circle geocode altitude ceiling",
}


class AlertService:
    """Delivers hourly issues with given probabilities, without running the model."""

    def __init__(self, simulated_case, webhook):
        self.case = simulated_case
        self.webhook = webhook
        self.issue_time = START - dt.timedelta(hours=1)
        self.area_fields = {}  # of the first place

    @property
    def review(self):
        return Review(self.case.settings, self.case.output_directory)

    def deliver(self, unhealthy, hazardous=0, *, twisp=0, name="Omak", reporting=(), **manifest_fields):
        """Make the next hour's issue, and return the events of the English messages that the webhook accepted."""
        self.issue_time += dt.timedelta(hours=1)
        settings = self.case.settings
        now = CurrentConditions(category=0, aqi=20, pm25=4, is_measured=True)
        areas = [
            build_area("place", name, 48.41, unhealthy, hazardous, zone_ids=("County",), **self.area_fields),
            build_area("place", "Twisp", 48.0, twisp, 0),
            build_area("zone", "County", 48.5, 0, 0),
            *(build_area("monitor", f"{latitude}", latitude, 0, 0, now=now) for latitude in reporting),
        ]
        decisions = Decisions.read(self.case.output_directory, self.issue_time)
        outlook = OfficialOutlook(
            issue_time=self.issue_time.replace(tzinfo=dt.UTC), timezone="America/Los_Angeles", dates=[DATE], areas=areas
        )
        directory = get_issue_directory(settings, self.case.output_directory, self.issue_time)
        write_outlook(outlook.apply_edits(decisions.edits), {"County": COUNTY.__geo_interface__}, "standard", directory)
        fields = dict.fromkeys(
            ("issue_time", "made_at", "forecast_init", "newest_reading", "fit_time"), self.issue_time
        )
        fields |= dict.fromkeys(("warnings", "fit_warnings", "skill"), ()) | {"feeds": {}, "fit": {"readings": 1}}
        fields |= dict.fromkeys(("version", "settings_key", "inputs_key"), "") | {"refitted": False, "maps": False}
        fields |= {"mode": "normal", "monitors": 1, "decisions": decisions.count, "models": {"bluesky": START}}
        manifest = Manifest(**fields | manifest_fields, files=[path.name for path in directory.iterdir()])
        manifest.write(directory)
        message_count = len(self.webhook.messages)
        deliver_issue(settings, self.case.output_directory, manifest.id)
        subjects = [subject for subject, _ in self.webhook.messages[message_count:]]
        return " ".join(event for subject in subjects for text, event in EVENTS.items() if text in subject)

    def get_status(self):
        return read_status(self.case.settings, self.case.output_directory, self.issue_time)

    def read_cap_messages(self):
        """Return the messages that the Atom feed links to, after checking them against the CAP 1.2 rules."""
        latest = self.case.output_directory / "latest"
        links = ElementTree.parse(latest / "alerts.atom").iterfind("atom:entry/atom:link", NAMESPACES)
        paths = [latest / link.get("href") for link in links]
        assert set(paths) == set(latest.glob("cap/*"))
        messages = [ElementTree.parse(path).getroot() for path in paths]
        for element in (element for message in messages for element in message.iter()):
            tag = element.tag.removeprefix(f"{{{NAMESPACES['']}}}")
            if tag in CAP_ORDER:
                positions = [CAP_ORDER[tag].split().index(child.tag.partition("}")[2]) for child in element]
                assert positions == sorted(positions)
            elif tag in ("sent", "expires"):
                assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d-00:00", element.text)
            elif tag in ("identifier", "sender"):
                assert not re.search(r"[\s,<&]", element.text)
        return messages


def build_area(kind, name, latitude, unhealthy, hazardous, **fields):
    probabilities = [max(1 - unhealthy - hazardous, 0), 0, 0, unhealthy, 0, hazardous]
    model = ModelDay(category=0, aqi=20, pm25=4, pm25_p05=1, pm25_p95=400, probabilities=probabilities)
    days = [DayOutlook(date=DATE, model=model)]
    return AreaOutlook(kind=kind, id=name, name=name, latitude=latitude, longitude=-119.5, days=days, **fields)


def get_texts(message, *paths):
    return [message.findtext(path, namespaces=NAMESPACES) for path in paths]


@pytest.fixture
def alert_service(simulated_case, monkeypatch):
    simulated_case.append_to_config(RULE)
    with run_webhook() as webhook:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SMOKECAL_NOTIFY_URL", webhook.url)
        yield AlertService(simulated_case, webhook)


def test_alert_is_announced_once_when_it_begins_worsens_and_ends(alert_service):
    deliver = alert_service.deliver
    assert [deliver(0.59), deliver(0.6), deliver(0.9), deliver(0.3, 0.7), deliver(0.3, 0.7)] == [
        "",
        "begins",
        "",
        "worsens",
        "",
    ]
    assert [deliver(0.9) for _ in range(4)] + [deliver(0, 1)] == ["", "", "", "", "worsens"]
    assert [deliver(0) for _ in range(4)] + [deliver(1)] == ["", "", "ends", "", "begins"]
    assert len(list(alert_service.case.output_directory.glob("alerts/*.en.txt"))) == 5


def test_probability_near_the_limit_does_not_flap(alert_service):
    probabilities = np.random.default_rng(0).normal(0.6, 0.1, 15).round(3)
    assert [event for event in map(alert_service.deliver, [*probabilities, 0, 0.6, 0, 0, 0.5]) if event] == ["begins"]


def test_advisory_is_one_public_text_for_each_language(alert_service):
    alert_service.deliver(0, 0.7)
    (_, english), (_, spanish) = alert_service.webhook.messages
    assert english == (
        "Air quality advisory for fine particles (PM2.5): Omak\nIssued Mon 5 Aug 2024, 1 am PDT\n\n"
        "Simulated data: not a real forecast.\n\n"
        "Omak:\n- Mon 5 Aug: 70% chance that the air will be Hazardous.\n\n"
        f"What to do:\n- Hazardous: {LANGUAGES['en'].advice[5]}"
    )
    assert "70% de probabilidad de que el aire alcance el nivel «Peligroso»." in spanish
    english_path, spanish_path, operator_path = sorted((alert_service.case.output_directory / "alerts").iterdir())
    assert [path.read_text("utf-8").strip() for path in (english_path, spanish_path)] == [english, spanish]
    assert "mode: normal" in operator_path.read_text()


def test_all_clear_is_separate_from_another_areas_advisory(alert_service):
    alert_service.case.replace_in_config('["omak"]', '["omak", "twisp"]')
    assert [alert_service.deliver(1), alert_service.deliver(0), alert_service.deliver(0)] == ["begins", "", ""]
    assert alert_service.deliver(0, twisp=1) == "begins ends"
    advisory, _, all_clear, _ = (body for _, body in alert_service.webhook.messages[-4:])
    assert "Twisp" in advisory
    assert "Omak" not in advisory
    assert "Omak: the advisory has ended" in all_clear
    assert "Twisp" not in all_clear
    assert "What to do" not in all_clear


def test_end_waits_for_every_rule_of_the_area(alert_service, monkeypatch):
    alert_service.case.append_to_config(
        '[[alerts]]\nnames = "Omak"\ncategory = "Hazardous"\nnotify = "env:HOSPITAL_URL"'
    )
    with run_webhook() as hospital:
        monkeypatch.setenv("HOSPITAL_URL", hospital.url)
        assert [alert_service.deliver(0, 1), *(alert_service.deliver(1) for _ in range(5))] == ["begins"] + [""] * 5
        assert len(hospital.messages) == 2
        assert [alert_service.deliver(0) for _ in range(3)] == ["", "", "ends"]
        assert "advisory ended" in hospital.messages[2][0]


@pytest.mark.parametrize(
    "outage",
    [
        {"mode": "no monitors"},
        {"mode": "monitors only", "models": {"bluesky": None}},
        {"silent_monitors": [OMAK_MONITOR], "reporting": [48.6]},
    ],
    ids=["all monitors", "forecast", "one monitor"],
)
@pytest.mark.slow
def test_missing_input_does_not_end_an_alert(alert_service, outage):
    assert alert_service.deliver(1) == "begins"
    assert [alert_service.deliver(0, **outage) for _ in range(6)] == [""] * 6
    assert any("alert for Omak stays active" in warning for warning in alert_service.get_status().warnings)
    assert "current data are missing" in get_texts(alert_service.read_cap_messages()[0], "info/description")[0]
    assert [alert_service.deliver(0) for _ in range(3)] == ["", "", "ends"]


@pytest.mark.parametrize(
    ("changes", "reporting"), [({"category": 1}, []), ({"latitude": 49.0}, []), ({}, [48.41])], ids=str
)
def test_silent_monitor_that_was_clean_distant_or_superseded_does_not_extend_an_alert(
    alert_service, changes, reporting
):
    alert_service.deliver(1)
    outage = {"silent_monitors": [OMAK_MONITOR.model_copy(update=changes)], "reporting": reporting}
    assert [alert_service.deliver(0, **outage) for _ in range(3)] == ["", "", "ends"]


def test_silent_monitors_are_those_that_stopped_above_good_and_are_not_excluded(simulated_case):
    simulated_case.append_to_config('[[exclude]]\nsite = "excluded"')
    sites = pd.DataFrame({"latitude": 48.0, "longitude": -119.0}, ["plume", "clean", "reporting", "excluded", "empty"])
    pm25 = pd.DataFrame(200.0, pd.date_range(START, periods=24, freq="h"), sites.index).assign(clean=4.0, empty=np.nan)
    pm25.loc[pm25.index[12:], ["plume", "clean", "excluded"]] = np.nan
    pm25.loc[pm25.index[11], "plume"] = 0
    observations = Observations.from_tables(sites.assign(name="Name", **{"class": "reference"}), pm25)
    (monitor,) = find_silent_monitors(observations, simulated_case.settings)
    assert (monitor.site, monitor.category) == ("plume", 4)


def test_alert_outlasts_a_monitor_that_loses_power_in_a_plume(issued_case):
    def add_plume(readings):
        readings.loc["2024-08-04T16":] = 4.0
        readings.loc["2024-08-04T16":"2024-08-05T06", "sim0003"] = 190.0 + np.arange(15) % 4 * 7
        readings.loc["2024-08-05T07":, "sim0003"] = np.nan
        readings.loc["2024-08-04T16":] += np.random.default_rng(0).uniform(0, 3, readings.loc["2024-08-04T16":].shape)

    issued_case.change_readings(add_plume)
    issued_case.append_to_config('[[alerts]]\nnames = "sim0003"\ncategory = "Very Unhealthy"\nchance = 0.99')
    for issue_time in ("2024-08-05T06", "2024-08-06T12"):
        issued_case.run(issue_time)
    (summary_path,) = issued_case.output_directory.glob("alerts/*[0-9a-f].txt")
    assert "begins" in summary_path.read_text()
    status = read_status(issued_case.settings, issued_case.output_directory, pd.Timestamp("2024-08-06T12"))
    assert any("no data from the monitor Simulated 3" in warning for warning in status.warnings)


def test_missing_area_is_reported_and_keeps_its_alert(alert_service):
    assert [alert_service.deliver(1), *(alert_service.deliver(0, name="Omack") for _ in range(4))] == [
        "begins",
        "",
        "",
        "",
        "",
    ]
    assert 'Did you mean "Omack"' in alert_service.get_status().problems["alerts"]
    assert alert_service.deliver(1) == ""


def test_forecasters_category_is_certain_and_applies_immediately(alert_service):
    alert_service.deliver(0)
    alert_service.review.set_categories([("zone", "County", DATE)], "Very Unhealthy", "A new fire.")
    assert alert_service.deliver(0) == "begins"
    assert "the forecaster expects the air to be Very Unhealthy. A new fire." in alert_service.webhook.messages[0][1]
    alert_service.review.undo()
    assert alert_service.review.preview_advisories(find_newest_issue(alert_service.case.output_directory)) == []
    assert [alert_service.deliver(0), alert_service.deliver(1)] == ["ends", "begins"]
    alert_service.review.set_categories([(None, "Omak", DATE)], "Moderate", "Rain.")
    assert alert_service.deliver(1, silent_monitors=[OMAK_MONITOR]) == "ends"


def test_failed_recipient_gets_the_current_state_and_others_get_no_duplicate(alert_service, monkeypatch, caplog):
    with run_mail_server() as mail_server:
        monkeypatch.setenv("SMOKECAL_NOTIFY_URL", f"{alert_service.webhook.url} {mail_server.url}")
        alert_service.webhook.failure_count = 2
        assert alert_service.deliver(1) == ""
        problem = alert_service.get_status().problems["alerts"]
        assert "has not been sent" in problem
        assert "secret-token" not in problem + caplog.text
        assert [alert_service.deliver(0, 1), alert_service.deliver(0, 1), alert_service.deliver(0, 1)] == [
            "",
            "begins",
            "",
        ]
    assert "Hazardous" in alert_service.webhook.messages[0][1]
    assert "alerts" not in alert_service.get_status().problems
    assert [message["Subject"].rpartition(":")[0] for message in mail_server.messages] == [
        "Air quality advisory for fine particles (PM2.5)",
        "Aviso de calidad del aire por partículas finas (PM2.5)",
        "Air quality advisory raised",
        "Se eleva el aviso de calidad del aire",
    ]
    assert "nivel «Peligroso»" in mail_server.messages[3].get_body(["plain"]).get_content()


def test_users_text_stays_text_in_email_and_cap(alert_service, monkeypatch):
    alert_service.deliver(0)
    alert_service.review.set_categories([(None, "Omak", DATE)], "Hazardous", "<b>Fire</b> & wind\nBcc: x@example.org")
    with run_mail_server() as mail_server:
        monkeypatch.setenv("SMOKECAL_NOTIFY_URL", mail_server.url)
        alert_service.deliver(0)
    assert mail_server.messages[0].get_content_type() == "text/plain"
    assert "Bcc" not in mail_server.messages[0]
    assert "<b>Fire</b> & wind Bcc" in get_texts(alert_service.read_cap_messages()[0], "info/description")[0]


def test_unset_variable_is_reported(alert_service):
    alert_service.case.append_to_config('notify = "env:UNSET_SMOKE_URL"')
    alert_service.deliver(1)
    assert "UNSET_SMOKE_URL is not set" in alert_service.get_status().problems["alerts"]


def test_cap_messages_form_a_chain_of_drafts_without_review(alert_service):
    alert_service.deliver(0)
    assert alert_service.read_cap_messages() == []
    alert_service.deliver(0.7)
    (alert,) = alert_service.read_cap_messages()
    paths = "status", "msgType", "scope", "info/severity", "info/certainty", "info/expires", "info/area/circle"
    expected = ["Draft", "Alert", "Public", "Moderate", "Likely", "2024-08-06T08:00:00-00:00", "48.4100,-119.5000 5"]
    assert get_texts(alert, *paths) == expected
    assert [element.text for element in alert.iterfind("info/language", NAMESPACES)] == ["en-US", "es-US"]
    alert_service.deliver(0.9)
    assert get_texts(alert_service.read_cap_messages()[0], "identifier") == get_texts(alert, "identifier")
    alert_service.deliver(0, 1)
    (update,) = alert_service.read_cap_messages()
    reference = ",".join(get_texts(alert, "sender", "identifier", "sent"))
    assert get_texts(update, "msgType", "references", "info/severity") == ["Update", reference, "Extreme"]
    for _ in range(4):
        alert_service.deliver(0)
    (cancel,) = alert_service.read_cap_messages()
    reference = ",".join(get_texts(update, "sender", "identifier", "sent"))
    assert get_texts(cancel, "msgType", "references", "info/responseType") == ["Cancel", reference, "AllClear"]


def test_alert_uses_the_days_of_the_areas_time_zone(alert_service):
    alert_service.area_fields = {"timezone": "America/New_York", "today": DATE + dt.timedelta(days=1)}
    assert alert_service.deliver(1) == ""  # the day has ended there
    alert_service.area_fields["today"] = DATE
    assert alert_service.deliver(1) == "begins"
    assert get_texts(alert_service.read_cap_messages()[0], "info/expires") == ["2024-08-06T05:00:00-00:00"]


@pytest.mark.parametrize(("simulated", "expected_status"), [("false", "Actual"), ("true", "Exercise")])
def test_cap_feed_follows_only_approved_issues_under_review(alert_service, simulated, expected_status):
    alert_service.case.replace_in_config("simulated = true", f"simulated = {simulated}\nreview = true")
    alert_service.case.replace_in_config("omak", "county")
    alert_service.deliver(0)
    alert_service.review.approve(alert_service.review.get_newest_issue().id)
    alert_service.review.set_categories([("zone", "County", DATE)], "Hazardous", "A new fire.")
    assert alert_service.deliver(0) == "begins"
    assert alert_service.webhook.messages[0][0].startswith("DRAFT: ")
    assert alert_service.read_cap_messages() == []
    alert_service.review.approve(alert_service.review.get_newest_issue().id)
    status, polygon = get_texts(alert_service.read_cap_messages()[0], "status", "info/area/polygon")
    points = [tuple(map(float, pair.split(",")))[::-1] for pair in polygon.split()]
    assert status == expected_status
    assert points[0] == points[-1]
    assert shapely.Polygon(points).equals(COUNTY)


def test_repeated_and_earlier_cycles_write_no_second_advisory(issued_case):
    issued_case.append_to_config('[[alerts]]\nnames = "Chelan County"\ncategory = "Hazardous"')
    review = Review(issued_case.settings, issued_case.output_directory)
    review.set_categories([("zone", "Chelan County", DATE)], "Hazardous", "A new fire")
    for issue_time in ("2024-08-05T07", "2024-08-05T07", "2024-08-05T02"):
        issued_case.run(issue_time)
    (path,) = issued_case.output_directory.glob("alerts/*.en.txt")
    assert "Chelan County, WA" in path.read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.6", "60"), ("unhealthy", "good"), ('["omak"]', "[]"), ("0.6", '0.6\nnotify = "slack-webhook"')],
)
def test_invalid_rule_is_an_input_error(simulated_case, old, new):
    simulated_case.append_to_config(RULE.replace(old, new))
    with pytest.raises(InputError, match=r"\[\[alerts\]\]"):
        _ = simulated_case.settings
