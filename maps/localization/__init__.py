"""Translated phrases and date formats. A language has a TOML file of shared phrases and one for the page."""

import datetime as dt
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import pandas as pd

from smokecal.configs.timestamps import HOUR


@dataclass(frozen=True)
class Language:
    """The phrases of one language. A time is naive UTC in methods that take `timezone`, and local in the others."""

    code: str
    phrases: dict[str, Any]

    @property
    def categories(self) -> tuple[str, ...]:
        """EPA's category names, from Good to Hazardous."""
        return tuple(self.phrases["categories"])

    @property
    def advice(self) -> tuple[str, ...]:
        """One sentence of health advice for each category."""
        return tuple(self.phrases["advice"])

    def format_phrase(self, key: str, /, **values: object) -> str:
        """Return the phrase `key` with its placeholders replaced by `values`."""
        return self.phrases[key].format(**values)

    def translate_reason(self, reason: str) -> str:
        """Return the translation of a quality-control reason. A feed's own flag is returned unchanged."""
        return self.phrases["reasons"].get(reason, reason)

    def format_weekday(self, date: dt.date) -> str:
        """Return a text such as "Sunday"."""
        return self.phrases["weekdays"][date.weekday()]

    def format_date(self, date: dt.date) -> str:
        """Return a text such as "Sun 23 Aug"."""
        return f"{self.format_weekday(date)[:3]} {date.day} {self.phrases['months'][date.month - 1]}"

    def format_time(self, time: dt.datetime) -> str:
        """Return a text such as "5 pm", "5:40 pm" or "noon"."""
        if time.hour % 12 == 0 and not time.minute:
            return self.format_phrase("noon" if time.hour else "midnight")
        minutes = f":{time.minute:02d}" if time.minute else ""
        return self.format_phrase("am" if time.hour < 12 else "pm", time=f"{(time.hour - 1) % 12 + 1}{minutes}")

    def format_weekday_time(self, time: dt.datetime) -> str:
        """Return a text such as "Monday 5 pm". Midnight is written as the end of the previous day."""
        if time.time() == dt.time.min:
            return self.format_phrase("end_of_day", weekday=self.format_weekday(time - HOUR))
        return self.format_phrase("moment", weekday=self.format_weekday(time), time=self.format_time(time))

    def format_timestamp(self, time: pd.Timestamp, timezone: str) -> str:
        """Return a text such as "Sat 22 Aug 2015, 5 pm PDT". `time` may also be aware."""
        local_time = pd.to_datetime(time, utc=True).tz_convert(timezone)
        return self.format_phrase(
            "instant_at_midnight" if local_time.time() == dt.time.min else "instant",
            date=f"{self.format_date(local_time)} {local_time.year}",
            time=self.format_time(local_time),
            zone=f"{local_time:%Z}",
        )

    def format_hour_range(self, hour_end: pd.Timestamp, timezone: str) -> str:
        """Return a text such as "Sat 22 Aug, 4 pm to 5 pm PDT"."""
        end = hour_end.tz_localize("UTC").tz_convert(timezone)
        start = end - HOUR
        start_text = self.format_time(start) + (f" {start:%Z}" if start.tzname() != end.tzname() else "")
        hour_range = self.format_phrase("range", low=start_text, high=self.format_time(end))
        return f"{self.format_date(start)}, {hour_range} {end:%Z}"


def format_percent(probability: float) -> str:
    """Return `probability` to the nearest 5%, which is about its sampling error, from "<5%" to ">95%"."""
    percent = 5 * int(probability * 20 + 0.5)
    return {0: "<5%", 100: ">95%"}.get(percent, f"{percent}%")


def _load_language(code: str) -> Language:
    tables = (files(__name__).joinpath(name).read_text("utf-8") for name in (f"{code}.toml", f"page.{code}.toml"))
    return Language(code, {key: phrase for table in tables for key, phrase in tomllib.loads(table).items()})


LANGUAGES = {code: _load_language(code) for code in ("en", "es")}
ENGLISH = LANGUAGES["en"]
