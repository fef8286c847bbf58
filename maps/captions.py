"""Text that all products share: the issue line, cautions, the forecaster's note, the logo and credits."""

import io

lazy from PIL import Image, ImageOps

from smokecal.configs.base import sanitize_text
from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings
from smokecal.maps.issue import Issue, Provenance
from smokecal.maps.local_time import get_today
from smokecal.maps.localization import ENGLISH, Language

MAX_LOGO_SIZE = (480, 160)

# Maps a keyword in a monitor feed's format or location to the credit phrases that its publisher requires.
_CREDIT_PHRASES = {
    "airnow": ("credit_airnow",),
    "airfire": ("credit_airnow", "credit_airfire"),
    "purpleair": ("credit_purpleair",),
    "openaq": ("credit_openaq",),
}


def list_cautions(provenance: Provenance, language: Language = ENGLISH) -> list[str]:
    """Return the warnings that a product is simulated or was made in a degraded mode."""
    cautions = [language.format_phrase("simulated")] if provenance.simulated else []
    if provenance.mode != "normal":
        default = language.format_phrase("degraded", mode=provenance.mode)
        cautions.append(language.phrases["modes"].get(provenance.mode, default))
    return cautions


def format_issue_line(issue: Issue, settings: Settings, language: Language = ENGLISH) -> str:
    """Return "Issued <local time>", with the agency if one is configured."""
    time = language.format_timestamp(issue.issue_time, settings.region.timezone)
    agency = settings.output.agency
    return language.format_phrase("issued_by" if agency else "issued", time=time, agency=agency)


def format_day_definition(settings: Settings, language: Language = ENGLISH) -> str:
    """Return the sentences that say when a day starts and ends."""
    keys = [f"days_{settings.output.local_day}"]
    if len(settings.region.timezones) > 1:
        keys.append("days_local")
    return " ".join(map(language.format_phrase, keys))


def get_forecaster_note(issue: Issue, settings: Settings) -> str:
    """Return the desk's note and the unexpired `[output] note`, one to a line."""
    output = settings.output
    today = get_today(issue.issue_time, settings).date()
    configured_note = output.note if output.note_until is None or today <= output.note_until else ""
    return "\n".join(filter(None, (sanitize_text(issue.note), configured_note)))


def format_data_credits(provenance: Provenance, settings: Settings | None = None, language: Language = ENGLISH) -> str:
    """Return the credits for the monitor feeds, followed by `[output] credit`. Simulated feeds credit no publisher."""
    feeds = [f"{feed.format} {feed.name} {feed.readings_location}" for feed in settings.monitors] if settings else []
    sources = "" if provenance.simulated else " ".join([provenance.details.get("monitor_formats", ""), *feeds])
    keys = [key for keyword, required in _CREDIT_PHRASES.items() if keyword in sources.casefold() for key in required]
    sentences = [language.format_phrase(key) for key in dict.fromkeys(keys)]
    return " ".join([*sentences, settings.output.credit if settings else ""]).strip()


def truncate_list(sentences: list[str], max_count: int, language: Language) -> list[str]:
    """Return the first `max_count` of `sentences`, followed by the number of the others if there are any."""
    omitted_count = len(sentences) - max_count
    if omitted_count <= 0:
        return sentences
    return [*sentences[:max_count], language.format_phrase("more", count=omitted_count)]


def load_logo(settings: Settings) -> bytes | None:
    """Return `[output] logo` as a PNG of at most MAX_LOGO_SIZE pixels, or None if no logo is configured."""
    if settings.output.logo is None:
        return None
    path = settings.resolve(settings.output.logo)
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as image:
            logo = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read ({error}). Set [output] logo to a local PNG or JPEG file.") from error
    logo.thumbnail(MAX_LOGO_SIZE)
    buffer = io.BytesIO()
    logo.save(buffer, "PNG")
    return buffer.getvalue()


def format_footer(issue: Issue, settings: Settings, language: Language = ENGLISH) -> str:
    """Return the footer of a product with a map: the model runs, the data disclaimer and all credits."""
    runs = [
        language.format_phrase("model_run", name=sanitize_text(name), time=f"{init_time:%Y-%m-%d %H}Z")
        for name, init_time in issue.provenance.models.items()
    ]
    sentences = (
        language.format_phrase("models", models="; ".join(runs)) if runs else "",
        language.format_phrase("preliminary"),
        format_data_credits(issue.provenance, settings, language),
        language.format_phrase("credit_fires") if issue.fires is not None or issue.plumes else "",
        language.format_phrase("credit_geography"),
        language.format_phrase("translated"),
    )
    return " ".join(filter(None, sentences))
