"""Feed locations: paths, globs and URLs, any of which may be a template over time. Also URL redaction."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import ALL_HOURS, is_url
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR

MAX_LEAD_HOURS = 384
REDACTED = "***"
# Publishers that take no token in a path. For any other host, each segment of the path may be one.
PUBLIC_HOSTS = frozenset(
    {
        "airfire-data-exports.s3.us-west-2.amazonaws.com",
        "api.openaq.org",
        "api.purpleair.com",
        "aqs.epa.gov",
        "dd.weather.gc.ca",
        "files.airnowtech.org",
        "firesmoke.ca",
        "haze.airfire.org",
        "noaa-hrrr-bdp-pds.s3.amazonaws.com",
        "noaa-nws-naqfc-pds.s3.amazonaws.com",
        "noaa-rrfs-ops-pds.s3.amazonaws.com",
        "nomads.ncep.noaa.gov",
        "satepsanone.nesdis.noaa.gov",
    }
)
_URL_PARTS = re.compile(r"(?P<scheme>\w+://)(?P<authority>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.DOTALL)
_DATA_SUFFIXES = re.compile(r"(?i)(\.(csv|dat|txt|json|xlsx|parquet|nc|grib2|zip|gz|bz2|xz))*$")
_SECRET_PREFIX_LENGTH = 6  # a message may quote only the start of a secret
_ECHO_SEARCH_BYTES = 2**16


def is_template(location: str) -> bool:
    """Return whether `location` has a field to fill in."""
    return "{" in location


def has_lead_field(location: str) -> bool:
    """Return whether `location` names one file for each lead of a run."""
    return "{lead" in location or "{valid" in location


def is_single_file(location: str) -> bool:
    """Return whether `location` is neither a template nor a glob."""
    return not is_template(location) and (is_url(location) or not re.search(r"[*?]|\[.*]", location))


def fill_template(template: str, time: datetime) -> str:
    """Return `template` with its `init` and `time` fields set to `time`."""
    return template.format(init=time, time=time)


def expand_template(
    template: str,
    start: datetime,
    end: datetime,
    hours: Collection[int] = ALL_HOURS,
    fill: Callable[[str, datetime], str] = fill_template,
) -> dict[str, datetime]:
    """Map each location that `template` names from `start` to `end` to the last hour that names it, oldest first."""
    if not is_template(template):
        return {template: datetime(end.year, end.month, end.day, end.hour)}
    first_hour = datetime(start.year, start.month, start.day, start.hour)
    times = (first_hour + step * HOUR for step in range((end - first_hour) // HOUR + 1))
    return {fill(template, time): time for time in times if time.hour in hours}


def find_local_files(location: str, settings: Settings) -> list[Path]:
    """Return the existing files that a path or glob names, sorted. `**` matches subdirectories."""
    # Most names from a template match no file, and building a Path for each would dominate a listing's time.
    if os.path.isfile(os.path.join(settings.directory, os.path.expanduser(location))):  # noqa: PTH111, PTH113, PTH118
        return [settings.resolve(location)]
    if is_single_file(location):
        return []
    matches = glob.glob(str(Path(location).expanduser()), root_dir=settings.directory, recursive=True)  # noqa: PTH207
    return [path for match in sorted(matches) if (path := settings.resolve(match)).is_file()]


def redact_url(location: str) -> str:
    """Return `location` in a form that is safe to log, store or publish.

    A URL loses its user information, query and fragment. Unless its host is in PUBLIC_HOSTS, it also loses all of its
    path but the file type, as in `https://example.org/***.csv`. A local path is returned unchanged.
    """
    if not (is_url(location) and (parts := _URL_PARTS.fullmatch(location))):
        return location
    if "@" in parts["path"] + parts["query"]:  # an unescaped / ? or # in a password makes the host ambiguous
        return parts["scheme"] + REDACTED
    host = parts["authority"].rpartition("@")[2]
    if host.lower() in PUBLIC_HOSTS or not parts["path"].strip("/"):
        return parts["scheme"] + host + parts["path"]
    suffixes = _DATA_SUFFIXES.search(parts["path"])
    return f"{parts['scheme']}{host}/{REDACTED}{suffixes[0] if suffixes else ''}"


def strip_credentials(location: str) -> str:
    """Return `location` without user information and query, so that it is unchanged when a key is rotated.

    The result identifies a feed in a hash. It may contain a token in its path, so never show or store it.
    """
    return re.sub(r"(?<=://).*@", "", re.split(r"[?#]", location)[0]) if is_url(location) else location


@contextmanager
def redact_errors(url: str, download_path: Path) -> Iterator[None]:
    """Re-raise an InputError about the file downloaded from `url` without its temporary name or any secret.

    A reader's error may quote the response, and a server that rejects a token may echo it in the response.
    """
    try:
        yield
    except InputError as error:
        message = str(error).removeprefix(str(download_path)).lstrip(":, ")
        raise InputError(_redact_secrets(message, _find_echoed_secrets(url, download_path))) from None


def _find_echoed_secrets(url: str, download_path: Path) -> list[str]:
    """Return the prefix of each component of `url` that the start of the response repeats."""
    if not download_path.exists():
        return []
    with download_path.open("rb") as file:
        response = file.read(_ECHO_SEARCH_BYTES).decode("latin-1").lower()
    components = re.split(r"[/?#&=:@;]", url)
    prefixes = {text[:_SECRET_PREFIX_LENGTH].lower() for part in components for text in (part, unquote(part))}
    return [prefix for prefix in prefixes if len(prefix) == _SECRET_PREFIX_LENGTH and prefix in response]


def _redact_secrets(message: str, prefixes: Iterable[str]) -> str:
    for prefix in prefixes:
        message = re.sub(rf"(?i){re.escape(prefix)}\S*", REDACTED, message)
    return message
