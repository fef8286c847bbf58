"""Loading and validation of `config.toml`, with errors that name the key and the remedy."""

import tomllib
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from smokecal.configs.base import Section
from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings

type KeyPath = tuple[str, ...]

_REPEATED_TABLES = {("monitors",), ("fires",), ("exclude",), ("alerts",)}


def load_settings(path: str | Path) -> Settings:
    """Read and validate a configuration file.

    Parameters
    ----------
    path
        A TOML file. Relative paths in it are resolved against its directory.

    Returns
    -------
    The immutable settings, with one attribute for each top-level table.

    Raises
    ------
    InputError
        If the file cannot be read, or a key is unknown, missing or invalid.
    """
    path = Path(path)
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a config file, or write one with `smokecal init`.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: this is not valid TOML: {error}. {_format_syntax_remedy(error)}") from None
    if "directory" in tables:
        raise InputError(f"{path}: {_format_unknown_key_error(('directory',))}.")
    try:
        return Settings.model_validate({**tables, "directory": path.absolute().parent})
    except ValidationError as error:
        raise InputError(f"{path}: {_format_error(_select_root_error(error))}") from None


def parse_keys[S: Section](section: type[S], table: str, keys: dict[str, Any], path: Path) -> S:
    """Return keyword arguments validated as `section`. An InputError names `path` and the configuration `table`."""
    try:
        return section.model_validate(keys)
    except ValidationError as error:
        details = _select_root_error(error)
        details["loc"] = (table, *details["loc"])
        raise InputError(f"{path}: {_format_error(details)}") from None


def _format_syntax_remedy(error: tomllib.TOMLDecodeError) -> str:
    """Return the remedy for a syntax error. The line is never quoted, because it may contain a key."""
    character = error.doc[error.pos : error.pos + 1]
    if character.isascii():
        return 'Put text in straight "quotes", write each key once, and use / in paths.'
    name = unicodedata.name(character, "character").lower()
    return f'Replace the {name} (U+{ord(character):04X}) there: use plain spaces, and put text in straight "quotes".'


def _select_root_error(error: ValidationError) -> ErrorDetails:
    """Return the error to report. A misspelled key also leaves a required one missing, and is the root cause."""
    return min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")


def iter_known_keys(section: type[Section] = Settings, table: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path of every table and key that `section`, at the path `table`, accepts."""
    for attribute, field in section.model_fields.items():
        name = field.alias or attribute
        if (*table, name) != ("directory",):
            yield (*table, name)
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, Section):
                yield from iter_known_keys(annotation, (*table, name))


def _format_error(details: ErrorDetails) -> str:
    """Return a pydantic error as a message with the key and the remedy."""
    key = tuple(part for part in details["loc"] if isinstance(part, str) and part != "[key]")
    location = _format_key(key)
    entry_index = next((part for part in details["loc"][1:2] if isinstance(part, int)), None)
    may_be_single_table = entry_index == 0 and key[0] == "forecast"
    if entry_index is not None and not may_be_single_table:
        location += f" (entry {entry_index + 1})"
    context: dict[str, Any] = details.get("ctx", {})
    match details["type"]:
        case "extra_forbidden":
            return f"{_format_unknown_key_error(key)}."
        case "missing":
            return f"{location} is missing. Add it; `smokecal init` writes a complete example."
        case "value_error":
            return f"{location}: {context['error']}."
        case "literal_error":
            return f"{location}: {details['input']!r} is not a choice. Use {context['expected']}."
        case "model_type":
            return f"{location} must be a table. Write its keys under a heading in square brackets."
        case "tuple_type":
            return f"{location} must be a list. Put the values in square brackets."
        case _:
            return f"{location}: {details['msg'].replace('Input should', 'the value should')}. Correct it."


def _format_unknown_key_error(key: KeyPath) -> str:
    """Return a message that suggests a similar key of the same table, or the same key in another table."""
    valid_keys = list(iter_known_keys())
    siblings = [other[-1] for other in valid_keys if other[:-1] == key[:-1]]
    other_locations = [_format_key(other) for other in valid_keys if other[-1] == key[-1]]
    similar = get_close_matches(key[-1].lower(), siblings, n=1, cutoff=0.75 if other_locations else 0.5)
    if similar:
        return f'unknown key {_format_key(key)}. Did you mean "{similar[0]}"? Correct or remove it'
    if other_locations:
        return f"unknown key {_format_key(key)}. Did you mean {' or '.join(other_locations)}? Move it there"
    return f"unknown key {_format_key(key)}. Remove it, or use one of {', '.join(siblings)}"


def _format_key(key: KeyPath) -> str:
    """Return a key as the documentation writes it, such as "[region] bbox"."""
    tables = {other[:-1] for other in iter_known_keys()}
    table, name = (key, "") if key in tables else (key[:-1], key[-1])
    heading = f"[[{table[0]}]]" if table in _REPEATED_TABLES else f"[{'.'.join(table)}]"
    return f"{heading} {name}".strip() if table else f'"{name}"'
