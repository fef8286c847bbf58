"""The tables that name inputs (`[[forecast]]`, `[[fires]]` and `[[monitors]]`), and the known public sources."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, count, pairwise
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, SecretStr, field_validator, model_validator

from smokecal.configs.base import Box, Duration, Label, Section, TimeZone
from smokecal.configs.timestamps import HOUR

TimestampPosition = Literal["start", "end"]  # the end of its averaging period that a timestamp marks
GridFormat = Literal["bluesky", "airfire-v2", "cdump", "cf", "grib2", "ioapi", "wrfout"]
SourceName = Literal["hrrr", "rrfs", "naqfc", "raqdps", "firesmoke"]
Domain = Literal["main", "alaska", "hawaii"]
ForecastKind = Literal["smoke", "total"]  # fire smoke alone, or all PM2.5

FIRST_FIELD = "*"  # the `variable` that selects a file's first field
ALL_HOURS = tuple(range(24))
SYNOPTIC_HOURS = (0, 6, 12, 18)
FIRMS_KEY_PLACEHOLDER = "MAP_KEY"  # replaced by the key in the request only
FIRMS_KEY_VARIABLE = "FIRMS_MAP_KEY"

_EXAMPLE_TIME = datetime(2000, 1, 1)
_TIME_FIELDS: dict[str, object] = {"init": _EXAMPLE_TIME, "time": _EXAMPLE_TIME}
_RUN_FIELDS = _TIME_FIELDS | {"lead": 0, "valid": _EXAMPLE_TIME, "edition": ""}

MonitorFormat = Literal[
    "airfire", "airnow-obs", "airnow-hourly", "airnow-api", "airnow-tech", "airnow-embassy", "aqs", "aqmis", "envista",
    "airsis", "wrcc", "metone", "campbell", "openaq", "purpleair", "clarity", "naps", "bc-air", "eea", "uk-air", "csv",
]  # fmt: skip
MonitorSource = Literal["purpleair", "openaq"]
DateOrder = Literal["month-first", "day-first"]
Period = Literal["1h", "24h"]
Role = Literal[
    "time", "date", "timezone", "site", "latitude", "longitude", "pm25", "name", "parameter", "duration", "instrument",
    "flag",
]  # fmt: skip
API_KEYS = frozenset({"key_variable", "max_sensors", "points_per_day"})
_API_URLS = {"purpleair": "https://api.purpleair.com/v1", "openaq": "https://api.openaq.org/v3"}
_LOCATION_KEYS = {"airfire": {"meta", "data"}, "airnow-hourly": {"path", "sites"}}
_FIXED_LAYOUT_KEYS = {"columns", "valid", "timezone", "stamp", "date_order", "units", "period"}
_UNSUPPORTED_KEYS = {
    "airfire": {"sites", "columns", "valid", "period"},
    "airnow-obs": {"sites", *_FIXED_LAYOUT_KEYS},
    "airnow-hourly": _FIXED_LAYOUT_KEYS,
}


def is_url(location: str) -> bool:
    """Return whether `location` is an HTTP or HTTPS URL."""
    return location.lower().startswith(("http://", "https://"))


def apply_mirror(location: str, mirror: str | None) -> str:
    """Return `location` with its scheme and host replaced by `mirror`. Local paths are returned unchanged."""
    return re.sub(r"(?i)^https?://[^/]*", lambda _: mirror.rstrip("/"), location) if mirror else location


def _validate_location(location: str, example_fields: dict[str, object], example_template: str) -> str:
    """Validate a path, glob, URL or template. Errors never quote `location`, which may contain a token."""
    if not location.strip() or not location.isprintable():
        raise ValueError("is empty or contains a control character; write Windows paths with / or in 'single quotes'")
    if "://" in location and not is_url(location):
        raise ValueError("must be a local path, or a URL that starts with http:// or https://")
    try:
        for _, name, format_spec, _ in Formatter().parse(location):
            if name is not None and (example_fields[name] is _EXAMPLE_TIME) != ("%" in (format_spec or "")):
                raise ValueError
        location.format(**example_fields)
    except ValueError, LookupError:
        raise ValueError(f"has a broken template; write {{init:%Y%m%d%H}} or {example_template}") from None
    return location


Location = Annotated[
    str, AfterValidator(partial(_validate_location, example_fields=_TIME_FIELDS, example_template="{time:%Y%m%d%H}"))
]
RunLocation = Annotated[
    str, AfterValidator(partial(_validate_location, example_fields=_RUN_FIELDS, example_template="{lead:02d}"))
]


@dataclass(frozen=True)
class EditionSearch:
    """How to resolve the `*` in an edition whose two-digit revision the publisher changes without notice."""

    page_url: str  # links to the current edition
    pattern: str  # captures the revision on that page
    first_revision: int
    last_known_revision: int


@dataclass(frozen=True)
class SourceSpec:
    """A public forecast model, as its publisher documents it."""

    path: str
    hours: tuple[int, ...]  # UTC hours at which runs start
    delay: str
    last_lead: int
    kind: ForecastKind = "smoke"
    variable: str | None = None
    units: str | None = None
    resolution: float | None = None  # degrees, for a grid that is not latitude-longitude
    is_indexed: bool = False  # each file contains many fields and has an .idx
    long_run_hours: tuple[int, ...] | None = None  # runs at other hours stop at `last_short_lead`
    last_short_lead: int = 18
    fallbacks: tuple[str, ...] = ()
    fallback_retention: timedelta = timedelta(days=3)  # older runs are not requested from `fallbacks`
    get_edition: Callable[[datetime], str] | None = None  # the `{edition}` in `path`, given the run's start
    edition_search: EditionSearch | None = None

    def is_short_run(self, init: datetime) -> bool:
        """Return whether the run that starts at `init` stops at `last_short_lead`."""
        return self.long_run_hours is not None and init.hour not in self.long_run_hours

    def list_leads(self, init: datetime) -> range:
        """Return the leads, in hours from 0, of the run that starts at `init`."""
        return range((self.last_short_lead if self.is_short_run(init) else self.last_lead) + 1)


def _get_aqm_version(init: datetime) -> str:
    """Return the version of NAQFC's model that was operational at `init`."""
    if init >= datetime(2024, 5, 14):
        return "AQMv7"
    return "AQMv6" if init >= datetime(2021, 7, 20) else "AQMv5"


def _get_firesmoke_id(init: datetime) -> str:
    """Return the forecast id, which names the weather model's cycle. Revision 01 ended with run 2025032508."""
    revision = "01" if init <= datetime(2025, 3, 25, 8) else "*"
    return f"BSC{(init.hour - 8) % 24:02d}CA12-{revision}"


def _build_naqfc_spec(area: str, grid_number: int, resolution: float) -> SourceSpec:
    return SourceSpec(
        path=f"https://noaa-nws-naqfc-pds.s3.amazonaws.com/{{edition}}/{area}/{{init:%Y%m%d/%H}}/"
        f"aqm.t{{init:%H}}z.ave_1hr_pm25.{{init:%Y%m%d}}.{grid_number}.grib2",
        fallbacks=(
            "https://nomads.ncep.noaa.gov/pub/data/nccf/com/aqm/prod/aqm.{init:%Y%m%d/%H}/"
            f"aqm.t{{init:%H}}z.ave_1hr_pm25.{grid_number}.grib2",
        ),
        hours=(6, 12),
        delay="6h",
        last_lead=72,
        kind="total",
        variable="PMTF",
        resolution=resolution,
        get_edition=_get_aqm_version,
    )


# The store names a source's directory after its `path`, so changing a template orphans the stored runs.
_HRRR_DAY_URL = "https://noaa-hrrr-bdp-pds.s3.amazonaws.com/hrrr.{init:%Y%m%d}"
_HRRR = SourceSpec(
    path=_HRRR_DAY_URL + "/conus/hrrr.t{init:%H}z.wrfsfcf{lead:02d}.grib2",
    hours=ALL_HOURS,
    delay="2h",
    last_lead=48,
    variable="MASSDEN:8 m above ground",
    resolution=0.03,
    is_indexed=True,
    long_run_hours=SYNOPTIC_HOURS,
)
SOURCES: dict[tuple[SourceName, Domain], SourceSpec] = {
    ("hrrr", "main"): _HRRR,
    ("hrrr", "alaska"): replace(
        _HRRR,
        path=_HRRR_DAY_URL + "/alaska/hrrr.t{init:%H}z.wrfsfcf{lead:02d}.ak.grib2",
        hours=ALL_HOURS[::3],
        delay="3h",
        resolution=0.05,
    ),
    ("rrfs", "main"): replace(
        _HRRR,
        path="https://noaa-rrfs-ops-pds.s3.amazonaws.com/rrfs.{init:%Y%m%d/%H}/"
        "rrfs.t{init:%H}z.2dfld.3km.f{lead:03d}.conus.grib2",
        hours=ALL_HOURS[::3],  # the other cycles have no smoke
        delay="4h",  # a long run takes up to 212 minutes
        last_lead=84,
        variable="MASSDEN:8 m above ground:aerosol=Particulate organic matter dry:aerosol_size <2.5e-06",
    ),
    ("naqfc", "main"): _build_naqfc_spec("CS", 227, 0.05),
    ("naqfc", "alaska"): _build_naqfc_spec("AK", 198, 0.06),
    ("naqfc", "hawaii"): _build_naqfc_spec("HI", 196, 0.025),
    ("raqdps", "main"): SourceSpec(
        path="https://dd.weather.gc.ca/{init:%Y%m%d}/WXO-DD/model_raqdps/10km/grib2/{init:%H}/{lead:03d}/"
        "{init:%Y%m%dT%H}Z_MSC_RAQDPS_PM2.5-WildfireSmokePlume_Sfc_RLatLon0.09_PT{lead:03d}H.grib2",
        hours=(0, 12),
        delay="5h",
        last_lead=72,
        variable=FIRST_FIELD,
        units="kg/m3",
        resolution=0.09,
    ),
    ("firesmoke", "main"): SourceSpec(
        path="https://firesmoke.ca/forecasts/{edition}/{init:%Y%m%d%H}/dispersion.nc",
        hours=(2, 8, 14, 20),
        delay="6h",
        last_lead=51,
        get_edition=_get_firesmoke_id,
        edition_search=EditionSearch(
            "https://firesmoke.ca/forecasts/current/", r"BSC\d\dCA12-(\d\d)", first_revision=5, last_known_revision=7
        ),
    ),
}


class GridOptions(Section):
    """The keys that control how one grid file is parsed."""

    format: GridFormat | None = None
    variable: str | None = None
    units: str | None = None
    stamp: TimestampPosition | None = None


def _validate_model_name(name: str) -> str:
    """Return `name` if it can be a part of column headings and NetCDF attributes, or raise ValueError."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ._-]{0,59}", name):
        raise ValueError(
            f"{name!r} is not a model's name; write up to 60 unaccented letters, digits, spaces, dots, hyphens and "
            "underscores, starting with a letter or digit"
        )
    return name


class _Wildcard:
    """Formats as `*` under any format specification."""

    def __format__(self, _format_spec: str) -> str:
        return "*"


class ForecastSettings(GridOptions):
    """One `[[forecast]]` table."""

    name: Annotated[str, AfterValidator(_validate_model_name)] = "forecast"
    source: SourceName | None = None
    domain: Domain = "main"
    kind: ForecastKind = "smoke"
    path: RunLocation
    fallbacks: tuple[RunLocation, ...] = ()
    mirror: Location | None = None
    hours: tuple[Annotated[int, Field(ge=0, le=23)], ...] = Field(default=ALL_HOURS, min_length=1)
    delay: Duration = timedelta(hours=6)

    @model_validator(mode="before")
    @classmethod
    def _apply_source_defaults(cls, keys: Any) -> Any:
        """Return `keys` with the defaults that their `source` or `format` implies."""
        if not isinstance(keys, dict):
            return keys
        source = keys.get("source")
        domain = keys.get("domain", "main")
        domains = [source_domain for name, source_domain in SOURCES if name == source]
        if not domains:
            is_chemistry_model = keys.get("format") in ("ioapi", "wrfout")
            return ({"kind": "total"} | keys) if is_chemistry_model else keys
        if domain not in domains:
            raise ValueError(f'source "{source}" has no domain {domain!r}; use {" or ".join(map(repr, domains))}')
        spec = SOURCES[keys["source"], domain]
        location_keys = () if "path" in keys else ("path", "fallbacks")
        default_keys = (*location_keys, "hours", "delay", "kind", "variable", "units")
        return {key: getattr(spec, key) for key in default_keys} | keys

    @model_validator(mode="after")
    def _reject_ineffective_keys(self) -> Self:
        spec = self.source_spec
        if self.domain != "main" and spec is None:
            raise ValueError(f'domain = "{self.domain}" has no effect without a source; set source, or remove domain')
        if self.mirror and not any(map(is_url, self.locations)):
            raise ValueError("mirror has no effect, because neither path nor fallbacks is a URL; remove mirror")
        if any("{edition" in location for location in self.locations) and not (spec and spec.get_edition):
            raise ValueError('{edition} has a value only with source "naqfc" or "firesmoke"; write it out in the path')
        if spec and self.path == spec.path and not set(self.hours) <= set(spec.hours):
            raise ValueError(
                f'hours = {list(self.hours)} includes hours at which source "{self.source}" has no run; '
                f"choose from {list(spec.hours)}"
            )
        return self

    @property
    def source_spec(self) -> SourceSpec | None:
        """The specification of the public model that `source` names."""
        return SOURCES[self.source, self.domain] if self.source else None

    @property
    def locations(self) -> tuple[str, ...]:
        """`path` and then `fallbacks`, before `mirror` is applied."""
        return self.path, *self.fallbacks

    @property
    def options(self) -> GridOptions:
        """The keys that the file readers use."""
        return GridOptions(**self.model_dump(include=set(GridOptions.model_fields)))

    @property
    def run_interval(self) -> timedelta | None:
        """The longest time between two full-length runs, or None if the model's cycles are unknown."""
        if self.source is None and self.hours == ALL_HOURS:
            return None
        hours = sorted(hour for hour in self.hours if not self.is_short_run(datetime.min.replace(hour=hour)))
        return max(next_hour - hour for hour, next_hour in pairwise([*hours, hours[0] + 24])) * HOUR

    def is_short_run(self, init: datetime) -> bool:
        """Return whether a run is used only while it is the newest. Setting `hours` makes every run count in full."""
        spec = self.source_spec
        return spec is not None and self.hours == spec.hours and spec.is_short_run(init)

    def format_location(
        self, template: str, init: datetime, lead: int | None = None, revision: int | None = None
    ) -> str:
        """Return the location of a run, or of one lead. A `lead` or edition `revision` that is None becomes `*`."""
        spec = self.source_spec
        edition = spec.get_edition(init) if spec and spec.get_edition else ""
        return template.format(
            init=init,
            time=init,
            lead=_Wildcard() if lead is None else lead,
            valid=_Wildcard() if lead is None else init + lead * HOUR,
            edition=edition if revision is None else edition.replace("*", f"{revision:02d}"),
        )


def assign_unique_names(models: tuple[ForecastSettings, ...]) -> tuple[ForecastSettings, ...]:
    """Return `models` with each unnamed one named after its source or format, numbered if that name is in use."""
    used_names = [model.name.lower() for model in models if "name" in model.model_fields_set]
    if duplicate := next((name for name in used_names if used_names.count(name) > 1), None):
        raise ValueError(f'two models are named "{duplicate}"; give each a unique name')
    named_models = []
    for model in models:
        name = model.name
        if "name" not in model.model_fields_set:
            stem = model.source or model.format or model.name
            candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
            name = next(candidate for candidate in candidates if candidate not in used_names)
            used_names.append(name)
        named_models.append(model.model_copy(update={"name": name}))
    return tuple(named_models)


_HMS_URL = "https://satepsanone.nesdis.noaa.gov/pub/FIRE/web/HMS"
_HMS_PATHS = {
    "hms": _HMS_URL + "/Fire_Points/Text/{time:%Y/%m}/hms_fire{time:%Y%m%d}.txt",
    "hms-plumes": _HMS_URL + "/Smoke_Polygons/Shapefile/{time:%Y/%m}/hms_smoke{time:%Y%m%d}.zip",
}
_FIRMS_URL = "https://firms.modaps.eosdis.nasa.gov/api/area/csv"


class FireSettings(Section):
    """One `[[fires]]` table: satellite detections or plumes, which are drawn on the maps."""

    source: Literal["hms", "hms-plumes", "firms"]
    path: Location | None = None
    mirror: Location | None = None
    delay: Duration = timedelta(hours=3)
    key: SecretStr | None = None
    product: Literal["VIIRS_NOAA20_NRT", "VIIRS_NOAA21_NRT", "MODIS_NRT", "VIIRS_NOAA20_SP", "MODIS_SP"] = (
        "VIIRS_NOAA20_NRT"
    )

    @model_validator(mode="after")
    def _reject_ineffective_keys(self) -> Self:
        is_default_firms = self.source == "firms" and self.path is None
        if self.key and not is_default_firms and FIRMS_KEY_PLACEHOLDER not in (self.path or ""):
            raise ValueError(f"key has no effect, because the path has no {FIRMS_KEY_PLACEHOLDER}; remove key")
        if self.product != FireSettings.model_fields["product"].default and not is_default_firms:
            raise ValueError('product has an effect only with source "firms" and no path; remove product')
        if self.mirror and self.path and not is_url(self.path):
            raise ValueError("mirror has no effect, because path is not a URL; remove mirror")
        return self

    @property
    def api_key(self) -> str | None:
        """The FIRMS key, from `key` or else the environment."""
        return (self.key.get_secret_value() if self.key else os.environ.get(FIRMS_KEY_VARIABLE, "")).strip() or None

    def get_location(self, box: Box) -> str:
        """Return the template of the feed's daily files for the area `box`."""
        area = ",".join(f"{edge:g}" for edge in box)
        firms_path = f"{_FIRMS_URL}/{FIRMS_KEY_PLACEHOLDER}/{self.product}/{area}/1/{{time:%Y-%m-%d}}"
        return apply_mirror(self.path or _HMS_PATHS.get(self.source, firms_path), self.mirror)


class TableOptions(Section):
    """The keys that control how one file of readings is parsed."""

    model_config = ConfigDict(populate_by_name=True)

    format: MonitorFormat | None = None
    period: Period = "1h"
    timezone: TimeZone | None = None
    stamp: TimestampPosition | None = None
    date_order: DateOrder | None = None
    units: str | None = None
    columns: dict[Role, str] = Field(default_factory=dict)
    valid: tuple[str | int, ...] = ()
    class_: Literal["reference", "sensor"] | None = Field(default=None, alias="class")

    @model_validator(mode="after")
    def _check_class(self) -> Self:
        if self.is_daily and self.class_ == "sensor":
            raise ValueError('period = "24h" is for reference samplers; remove class = "sensor"')
        return self

    @property
    def is_daily(self) -> bool:
        """Whether the file contains 24-hour samples."""
        return self.period == "24h"


class MonitorSettings(TableOptions):
    """One `[[monitors]]` table: the location of a feed's files, and how they are parsed."""

    name: Label | None = None
    path: Location | None = None
    sites: Location | None = None
    meta: Location | None = None
    data: Location | None = None
    delay: Duration = timedelta(0)
    source: MonitorSource | None = None
    key_variable: str | None = None
    max_sensors: int = Field(default=100, ge=1, le=400)
    points_per_day: int = Field(default=50_000, ge=0)

    @field_validator("key_variable")
    @classmethod
    def _check_key_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z][A-Z0-9_]{0,30}", name):
            raise ValueError('must name an environment variable, such as "PURPLEAIR_KEY"; never write the key itself')
        return name

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        """Reject missing keys, and keys that cannot affect any file. The reader checks the others against each file."""
        explicit_keys = {key for key, value in self if value and value != MonitorSettings.model_fields[key].default}
        file_format = self._resolve_format()
        if self.source:
            subject = f'source "{self.source}"'
            required = set()
            unsupported = explicit_keys - {"source", "name", "path", "delay", "class_", *API_KEYS}
            if not is_url(self.readings_location):
                raise ValueError(f"with a source, path is the API's address; for downloaded files, remove {subject}")
        else:
            subject = f'format "{file_format}"' if file_format else "a feed without a source"
            required = _LOCATION_KEYS.get(file_format or "", {"path"})
            unsupported = {"meta", "data", "path", *API_KEYS, *_UNSUPPORTED_KEYS.get(file_format or "", ())} - required
        if file_format == "purpleair" and self.class_ == "reference":
            raise ValueError("PurpleAir sensors are never reference monitors; remove class")
        if not required <= explicit_keys:
            missing_keys = " and ".join(sorted(required - explicit_keys))
            raise ValueError(f"{subject} needs {' and '.join(sorted(required))}; add {missing_keys}")
        if unused_keys := unsupported & explicit_keys:
            raise ValueError(f"{subject} does not use {' or '.join(sorted(unused_keys))}; remove it")
        if self.is_daily and (hourly_keys := explicit_keys & {"delay", "stamp", "timezone"}):
            keys = " or ".join(sorted(hourly_keys))
            raise ValueError(f'period = "24h" takes local dates, and does not use {keys}; remove it')
        return self

    def _resolve_format(self) -> MonitorFormat | None:
        return self.source or self.format or ("airfire" if self.meta or self.data else None)

    @property
    def options(self) -> TableOptions:
        """The keys for the reader, with the format and class that the feed's other keys imply."""
        keys = self.model_dump(include=set(TableOptions.model_fields))
        keys["format"] = self._resolve_format()
        if keys["format"] == "purpleair":
            keys["class_"] = "sensor"
        return TableOptions.model_construct(**keys)

    @property
    def api_key_variable(self) -> str:
        """The environment variable that contains the key for `source`."""
        return self.key_variable or f"{self.source}_API_KEY".upper()

    @property
    def readings_location(self) -> str:
        """The path, URL or template of the readings."""
        return self.data or self.path or _API_URLS.get(self.source or "", "")

    @property
    def sites_location(self) -> str | None:
        """The path, URL or template of the station list, if the feed has one."""
        return self.meta or self.sites
