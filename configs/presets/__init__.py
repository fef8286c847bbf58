"""The commented configuration files that `smokecal init` writes."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from string import Template

from smokecal.configs.errors import InputError

_PRESET_DIRECTORY = Path(__file__).parent
PRESETS = sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.toml"))
DEFAULT_PRESET = "own-files"
NATIONAL_CODE = "US"
_ALIASES = {"washingtondc": "DC", "usa": NATIONAL_CODE, "conus": NATIONAL_CODE, "unitedstates": NATIONAL_CODE}


@dataclass(frozen=True)
class RegionPreset:
    """The settings that `smokecal init --region` writes for one state, or for the contiguous United States."""

    name: str
    bbox: list[float]
    timezone: str
    other_timezones: tuple[str, ...] = ()
    sources: tuple[str, ...] = ("hrrr", "naqfc")
    domain: str = ""
    resolution: float | None = None
    keep_products: str = ""
    caveat: str = ""  # what the models or the box do not cover

    @property
    def box(self) -> tuple[float, float, float, float]:
        """`bbox` as west, south, east and north."""
        west, south, east, north = self.bbox
        return west, south, east, north


@cache
def load_region_presets() -> Mapping[str, RegionPreset]:
    """Return the preset of each state by postal code, and that of the contiguous United States as NATIONAL_CODE."""
    entries = tomllib.loads(_read_preset_file("states/states.toml"))
    return {code: RegionPreset(**entry) for code, entry in entries.items()}


def load_us_states() -> dict[str, RegionPreset]:
    """Return the 50 states and the District of Columbia, by postal code."""
    return {code: preset for code, preset in load_region_presets().items() if code != NATIONAL_CODE}


def find_region_preset(name: str) -> RegionPreset:
    """Return the preset with this name or code, ignoring case, spaces and punctuation."""
    presets = load_region_presets()
    codes = {_normalize_name(text): code for code, preset in presets.items() for text in (code, preset.name)} | _ALIASES
    key = _normalize_name(name)
    if key in codes:
        return presets[codes[key]]
    matches = get_close_matches(key, [other for other in codes if len(other) > 2], 1)
    hint = f'Did you mean "{presets[codes[matches[0]]].name}"? ' if matches else ""
    raise InputError(
        f'"{name}" is not a US state, nor "{NATIONAL_CODE}". {hint}'
        "For any other region, run `smokecal init` and edit its box."
    )


def write_preset(name: str, directory: Path) -> Path:
    """Write the preset `name` as `config.toml` in `directory`, and return its path."""
    if name not in PRESETS:
        raise InputError(f'There is no preset "{name}". Use one of {", ".join(PRESETS)}, or --region for a US state.')
    return _create_config(_read_preset_file(f"{name}.toml"), directory)


def write_region_config(preset: RegionPreset, directory: Path) -> Path:
    """Write a live configuration for `preset` as `config.toml` in `directory`, and return its path."""
    domain = f'domain = "{preset.domain}"\n' if preset.domain else ""
    timezones = "".join(f'    "{timezone}",\n' for timezone in preset.other_timezones)
    timezone_lines = f"# Each place's days follow its own zone.\nother_timezones = [\n{timezones}]\n"
    retention_line = f'keep_products = "{preset.keep_products}"' if preset.keep_products else '# keep_products = "14d"'
    text = Template(_read_preset_file("states/template.toml")).substitute(
        vars(preset),
        caveat="".join(f"# {line}\n" for line in preset.caveat.splitlines()),
        other_timezones=timezone_lines if timezones else "",
        resolution=f"resolution = {preset.resolution}  # degrees\n" if preset.resolution else "",
        forecasts="".join(f'\n[[forecast]]\nsource = "{source}"\n{domain}' for source in preset.sources),
        keep_products=retention_line,
    )
    return _create_config(text, directory)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _read_preset_file(name: str) -> str:
    return (_PRESET_DIRECTORY / name).read_text("utf-8")


def _create_config(text: str, directory: Path) -> Path:
    path = directory / "config.toml"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError as error:
        raise InputError(f"{error.filename} exists already. Move it, or name another directory with --out.") from None
    return path
