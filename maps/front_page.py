"""The page at the top of the output directory, whose address always shows the newest issue."""

import logging
import re
from html import escape
from pathlib import Path
from urllib.parse import quote

from smokecal.ingest.common.files import write_atomically

FRONT_PAGE_NAMES = ("index.html", "smokecal.html")  # the second is used if the user has their own index.html
SIGNATURE = "<!-- smokecal replaces this file with each issue -->\n"
_MAX_UNSIGNED_LENGTH = 100_000
_LISTING_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Smoke forecast</title>
"""
# Release 0.1 wrote no signature, so its redirect and its file listing are recognized by their whole text.
_UNSIGNED_PAGE = re.compile(
    re.escape(_LISTING_HEAD) + r'(<meta http-equiv="refresh" content="0; url=\d{10}/index\.html">\n'
    r'<a href="\d{10}/index\.html">Open the newest smoke forecast</a>\n'
    r"|<p>The newest smoke forecast, \d{10} UTC, has data files only:</p>\n"
    r'(<p><a href="\d{10}/[^"]+">[^<]+</a></p>\n)*)'
)

logger = logging.getLogger(__name__)


def find_front_page(output_directory: Path) -> Path | None:
    """Return the path of the front page, which may not exist yet, or None if user files have every candidate name."""
    candidates = (output_directory / name for name in FRONT_PAGE_NAMES)
    return next(filter(_is_replaceable, candidates), None)


def write_front_page(output_directory: Path, issue_name: str) -> Path | None:
    """Write the front page for the issue in the subdirectory `issue_name`.

    The front page is a copy of the issue's page and not a redirect, so that a bookmark follows the newest issue. For
    an issue without a page, it lists the data files.

    Returns
    -------
    The path written, or None if `find_front_page` finds none.
    """
    path = find_front_page(output_directory)
    default_path = output_directory / FRONT_PAGE_NAMES[0]
    if path != default_path:
        outcome = f"{path.name} shows the newest issue" if path else "no page there shows the newest issue"
        logger.warning("%s was not written by smokecal and is left unchanged, so %s.", default_path, outcome)
    if path is None:
        return None
    directory = output_directory / issue_name
    base_url = f"{quote(issue_name)}/"
    if (directory / "index.html").exists():
        html = (directory / "index.html").read_text("utf-8").replace("<head>", f'<head>\n<base href="{base_url}">', 1)
    else:
        html = f"{_LISTING_HEAD}<p>The newest smoke forecast, {escape(issue_name)} UTC, has data files only:</p>\n"
        for file in sorted([*directory.glob("*.nc"), *directory.glob("*.csv")]):
            html += f'<p><a href="{base_url}{quote(file.name)}">{escape(file.name)}</a></p>\n'
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(SIGNATURE + html, "utf-8")
    return path


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is absent or is a front page that smokecal wrote."""
    if not path.exists(follow_symlinks=False):
        return True
    if not path.is_file(follow_symlinks=False):
        return False
    with path.open(encoding="latin-1") as file:
        prefix = file.read(_MAX_UNSIGNED_LENGTH)
    return prefix.startswith(SIGNATURE) or bool(_UNSIGNED_PAGE.fullmatch(prefix))
