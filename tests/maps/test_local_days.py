import re

import pandas as pd
import pytest

from smokecal.maps.local_time import get_hindcast_hours, get_local_dates, split_local_days
from smokecal.maps.localization import ENGLISH, LANGUAGES, format_percent
from tests.maps.factories import make_settings


@pytest.mark.parametrize(("local_day", "last_hour_end"), [("standard", "2015-08-23T08"), ("clock", "2015-08-23T07")])
def test_hour_ending_at_midnight_belongs_to_the_previous_day(local_day, last_hour_end):
    dates = get_local_dates(pd.date_range(last_hour_end, periods=2, freq="h"), "America/Los_Angeles", local_day)
    assert dates.tolist() == [pd.Timestamp("2015-08-22"), pd.Timestamp("2015-08-23")]


@pytest.mark.parametrize(
    ("local_day", "date", "hour_count"),
    [("standard", "2015-11-01", 24), ("clock", "2015-11-01", 25), ("clock", "2015-03-08", 23)],
)
def test_day_length_at_daylight_saving_transitions(tmp_path, local_day, date, hour_count):
    days = split_local_days(pd.date_range(date, periods=48, freq="h"), make_settings(tmp_path, local_day=local_day))
    assert (days[1].date, days[1].hour_count, days[1].full_hour_count) == (pd.Timestamp(date), hour_count, hour_count)
    assert days[0].hour_count < days[0].full_hour_count


@pytest.mark.parametrize(
    ("issue_time", "expected"), [("2015-08-23T00", 15), ("2015-08-23T06", 21), ("2015-08-23T07", 11)]
)
def test_hindcast_covers_today_and_the_nowcast_window(tmp_path, issue_time, expected):
    assert len(get_hindcast_hours(pd.Timestamp(issue_time), make_settings(tmp_path))) == expected


def test_hours_are_shown_in_clock_time():
    assert (
        ENGLISH.format_hour_range(pd.Timestamp("2015-08-23T00"), "America/Los_Angeles")
        == "Sat 22 Aug, 4 pm to 5 pm PDT"
    )
    assert (
        ENGLISH.format_hour_range(pd.Timestamp("2015-11-01T09"), "America/Los_Angeles")
        == "Sun 1 Nov, 1 am PDT to 1 am PST"
    )
    assert (
        ENGLISH.format_hour_range(pd.Timestamp("2015-08-23T00"), "America/St_Johns")
        == "Sat 22 Aug, 8:30 pm to 9:30 pm NDT"
    )


def test_midnight_and_noon_are_unambiguous():
    assert (
        ENGLISH.format_hour_range(pd.Timestamp("2015-08-25T07"), "America/Los_Angeles")
        == "Mon 24 Aug, 11 pm to midnight PDT"
    )
    assert (
        ENGLISH.format_timestamp(pd.Timestamp("2015-08-25T07"), "America/Los_Angeles")
        == "midnight PDT at the start of Tue 25 Aug 2015"
    )
    assert [ENGLISH.format_weekday_time(pd.Timestamp(f"2015-08-25T{hour}")) for hour in ("00", "12")] == [
        "the end of Monday",
        "Tuesday noon",
    ]
    assert LANGUAGES["es"].format_weekday_time(pd.Timestamp("2015-08-25T15")) == "el martes, 3 p.m."


@pytest.mark.parametrize(
    ("probability", "expected"), [(0, "<5%"), (0.33, "35%"), (0.97, "95%"), (0.975, ">95%"), (1, ">95%")]
)
def test_percent_is_rounded_and_never_0_or_100(probability, expected):
    assert format_percent(probability) == expected


def test_every_language_has_every_phrase_with_the_same_fields():
    def get_placeholders(phrase):
        if isinstance(phrase, dict):
            return {key: get_placeholders(value) for key, value in phrase.items()}
        return sorted(re.findall(r"{\w+}", phrase)) if isinstance(phrase, str) else len(phrase)

    assert get_placeholders(LANGUAGES["es"].phrases) == get_placeholders(ENGLISH.phrases)
