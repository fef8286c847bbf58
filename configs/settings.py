"""The top-level settings, and the tables of the region, the output, exposure estimates and the service."""

import datetime
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, HttpUrl, ValidationInfo, field_validator, model_validator
lazy import fsspec

from smokecal.configs.base import Box, Duration, Section, TimeZone, sanitize_text
from smokecal.configs.feeds import FireSettings, ForecastSettings, MonitorSettings, assign_unique_names
from smokecal.configs.model import ModelSettings
from smokecal.configs.timestamps import UtcDatetime

ImageKind = Literal["hourly", "daily", "probability", "uncertainty", "difference", "animation", "outlook"]
GisFormat = Literal["geotiff", "geojson", "kmz"]

type SmokeDefinition = Literal["no-fire", "plume", "excess"]

ENVIRONMENT_PREFIX = "env:"  # of a `notify` setting that names a variable with Apprise URLs
CATEGORY_NAMES = ("Good", "Moderate", "Unhealthy for Sensitive Groups", "Unhealthy", "Very Unhealthy", "Hazardous")
SENSITIVE_GROUPS_THRESHOLD = 35.5  # ug/m3 at which the third category begins
_CATEGORY_SPELLINGS = {name.lower(): name for name in CATEGORY_NAMES}
_CATEGORY_SPELLINGS |= dict.fromkeys(("usg", "sensitive", "sensitive groups"), CATEGORY_NAMES[2])


def _sort_distinct(values: tuple[float, ...]) -> tuple[float, ...]:
    if not 1 <= len(set(values)) <= 20:
        raise ValueError(f"must list from 1 to 20 numbers, not {len(set(values))}")
    return tuple(sorted(set(values)))


def _validate_web_url(url: str) -> str:
    try:
        return str(HttpUrl(url))
    except ValueError:
        raise ValueError(f"{url!r} is not an http or https URL") from None


Text = Annotated[str, AfterValidator(sanitize_text)]
Percentiles = Annotated[tuple[Annotated[float, Field(ge=1, le=99)], ...], AfterValidator(_sort_distinct)]
Thresholds = Annotated[tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...], AfterValidator(_sort_distinct)]
WebUrl = Annotated[str, AfterValidator(_validate_web_url)]


class RegionSettings(Section):
    """The area of the products, and its local time.

    With `other_timezones`, each location uses the listed zone that matches its local time. Region-wide times, such as
    the issue time, always use `timezone`.
    """

    bbox: Box
    timezone: TimeZone
    other_timezones: tuple[TimeZone, ...] = Field(default=(), max_length=16)
    buffer_km: float = Field(default=150, ge=0, le=2000)
    resolution: float | None = Field(default=None, ge=0.001, le=5)  # degrees

    @property
    def timezones(self) -> tuple[str, ...]:
        """`timezone` and then `other_timezones`, without duplicates."""
        return tuple(dict.fromkeys((self.timezone, *self.other_timezones)))

    @field_validator("bbox", mode="before")
    @classmethod
    def _validate_length(cls, value: object) -> object:
        if not isinstance(value, list | tuple) or len(value) != 4:
            raise ValueError("must be four numbers in square brackets: [west, south, east, north]")
        return value

    @field_validator("bbox")
    @classmethod
    def _validate_edges(cls, box: Box) -> Box:
        west, south, east, north = box
        if not (-180 <= west < east <= 180 and -90 <= south < north <= 90):
            raise ValueError(
                f"{list(box)} is not a box; write [west, south, east, north] in degrees, with west below east "
                "(-180 to 180, negative in the Americas) and south below north (-90 to 90)"
            )
        return box


class Link(Section):
    """A link on the public page."""

    title: Text = Field(min_length=1, max_length=80)
    url: WebUrl


class OutputSettings(Section):
    """The products of an issue. docs/outputs.md describes each key."""

    dir: str = "output"
    agency: Text = Field(default="", max_length=80)
    agency_url: WebUrl | None = None
    logo: str | None = None  # a PNG or JPEG file
    links: tuple[Link, ...] = Field(default=(), max_length=10)
    credit: Text = Field(default="", max_length=200)
    note: Text = Field(default="", max_length=2000)
    note_until: datetime.date | None = None  # the last local day that shows it
    aqi_table: Annotated[Literal["2024", "2012"], BeforeValidator(str)] = "2024"
    palette: Literal["standard", "assist"] = "standard"
    local_day: Literal["standard", "clock"] = "standard"
    percentiles: Percentiles = (5, 25, 75, 95)
    thresholds: Thresholds | None = None  # default: the AQI table's breakpoints
    draws: int = Field(default=400, ge=50, le=2000)
    places: str | None = None  # default: the region's main towns
    zones: str | None = None  # default: its counties
    zone_name: str | None = None
    population: str | None = None  # default: the built-in towns
    zone_weights: Literal["people", "area"] = "people"
    pictures: tuple[ImageKind, ...] = get_args(ImageKind)
    picture_every: int = Field(default=12, ge=1, le=24)  # hours
    languages: tuple[Literal["en", "es"], ...] = Field(default=("en", "es"), min_length=1)
    gis: tuple[GisFormat, ...] = ()


class ExposureSettings(Section):
    """Settings of `smokecal exposure`, and of the season that `smokecal backfill` writes.

    Attributes
    ----------
    smoke_definition
        By default "no-fire" if `no_fire` is set, otherwise "plume" if there is an HMS plume feed, otherwise "excess".
    no_fire
        A model's total PM2.5 from a run without fires, with the keys of `[[forecast]]`.
    """

    smoke_definition: SmokeDefinition | None = None
    no_fire: ForecastSettings | None = None

    @model_validator(mode="after")
    def _check_no_fire_run(self) -> Self:
        if self.smoke_definition == "no-fire" and self.no_fire is None:
            raise ValueError('smoke_definition = "no-fire" needs the table [exposure.no_fire], with at least `path`')
        return self


def parse_category(text: str) -> str:
    """Return EPA's full name of the AQI category in `text`, ignoring case and separators."""
    if name := _CATEGORY_SPELLINGS.get(re.sub(r"[\s_-]+", " ", text).strip().lower()):
        return name
    raise ValueError(f'"{text}" is not an AQI category. Use one of {", ".join(CATEGORY_NAMES)}')


def _check_channel(value: str) -> str:
    if not re.fullmatch(rf"{ENVIRONMENT_PREFIX}[A-Za-z_]\w*|[^/:]+/[^/]+", value):
        raise ValueError(
            f'must name an environment variable with Apprise URLs, such as "{ENVIRONMENT_PREFIX}SMOKE_DESK_URL", '
            'or a Prefect block by type and name, such as "slack-webhook/smoke-desk"'
        )
    return value


Channel = Annotated[str, AfterValidator(_check_channel)]


class OperationsSettings(Section):
    """The `[operations]` table."""

    minute: int = Field(default=40, ge=0, le=59)  # the minute of each hour at which `serve` runs
    timeout: Duration = timedelta(minutes=45)  # for one step of a run
    stale_after: Duration = timedelta(hours=3)  # the tolerated delay of the product, readings, forecasts and fit
    forecast_every: Duration = timedelta(hours=24)  # the interval between runs of a model with no known schedule
    keep_products: Duration | None = None  # the age at which large files are deleted
    notify: Channel | None = None
    review: bool = False  # an issue is a draft until a forecaster approves it
    simulated: bool = False  # labels every product as made from simulated inputs

    @field_validator("timeout", "stale_after", "forecast_every", "keep_products")
    @classmethod
    def _check_positive(cls, value: timedelta | None) -> timedelta | None:
        if value is not None and not value:
            raise ValueError('must be longer than zero, such as "45min" or "14d"')
        return value


class PublishSettings(Section):
    """The `[publish]` table."""

    url: str | None = Field(default=None, min_length=1, repr=False)  # a directory or an fsspec URL

    @field_validator("url")
    @classmethod
    def _check_protocol(cls, value: str | None) -> str | None:
        protocol, separator, _ = (value or "").partition("://")
        if separator and (protocol in ("http", "https") or protocol not in fsspec.available_protocols()):
            raise ValueError(
                f'has the protocol "{protocol}", which fsspec cannot write. '
                'Give a directory, or a URL such as "s3://bucket/smoke"'
            )
        return value


class AlertRule(Section):
    """An `[[alerts]]` table: met where a day's probability of `category` or worse is at least `chance`."""

    names: Annotated[
        tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field(min_length=1)
    category: str = CATEGORY_NAMES[2]
    chance: float = Field(default=0.3, gt=0, le=1)
    notify: Channel | None = None  # overrides [operations] notify

    @field_validator("category")
    @classmethod
    def _check_category(cls, value: str) -> str:
        name = parse_category(value)
        if name == CATEGORY_NAMES[0]:
            raise ValueError(f'must be worse than "{name}", which every day meets')
        return name


class Exclusion(Section):
    """An `[[exclude]]` table: a monitor whose hours between `start` and `end` are withheld. `reason` is private."""

    site: str = Field(min_length=1, coerce_numbers_to_str=True)
    start: UtcDatetime | None = None
    end: UtcDatetime | None = None
    reason: str = ""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.start and self.end and self.start >= self.end:
            raise ValueError("end must come after start; a bare date means 00:00 UTC")
        return self


class Restoration(Exclusion):
    """A monitor that a forecaster exempts from automatic quality control between `start` and `end`."""


class DaskSettings(Section):
    """The `[dask]` table."""

    scheduler: str | None = None  # the address of a dask.distributed cluster

    @field_validator("scheduler")
    @classmethod
    def _check_address(cls, value: str | None) -> str | None:
        if value is not None and not value.startswith(("tcp://", "tls://")):
            raise ValueError('must be an address such as "tcp://127.0.0.1:8786"; leave it out to work on this machine')
        return value


class Settings(Section):
    """The validated content of a configuration file, with one attribute for each top-level table."""

    directory: Path  # the file's directory, from which relative paths start; not a key in the file
    region: RegionSettings
    forecasts: Annotated[tuple[ForecastSettings, ...], AfterValidator(assign_unique_names)] = Field(
        (), alias="forecast"
    )
    monitors: tuple[MonitorSettings, ...] = Field(min_length=1)
    fires: tuple[FireSettings, ...] = ()
    exclude: tuple[Exclusion, ...] = ()
    model: ModelSettings = ModelSettings()
    exposure: ExposureSettings = ExposureSettings()
    output: OutputSettings = OutputSettings()
    operations: OperationsSettings = OperationsSettings()
    publish: PublishSettings = PublishSettings()
    alerts: tuple[AlertRule, ...] = ()
    dask: DaskSettings = DaskSettings()

    @field_validator("forecasts", "monitors", "fires", "exclude", "alerts", mode="before")
    @classmethod
    def _wrap_single_table(cls, value: object) -> object:
        return [value] if isinstance(value, dict) else value

    @field_validator("model", mode="before")
    @classmethod
    def _resolve_model_files(cls, table: object, info: ValidationInfo) -> object:
        if not isinstance(table, dict):
            return table
        path_keys = [key for key in ("hyperparameters", "shape") if isinstance(table.get(key), str)]
        return table | {key: info.data["directory"] / Path(table[key]).expanduser() for key in path_keys}

    @property
    def resolution(self) -> float | None:
        """The output's cell size in degrees, if it is known before any run is read."""
        source = self.forecasts[0].source_spec if self.forecasts else None
        return self.region.resolution or (source.resolution if source else None)

    def resolve(self, path: str | Path) -> Path:
        """Return a local path from the configuration as an absolute path."""
        return self.directory / Path(path).expanduser()
