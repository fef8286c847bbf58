"""Rendering of index.html and card.html, which need no network. Only a tiled page needs other files."""

import base64
from importlib.resources import files
from pathlib import Path

import jinja2

from smokecal.maps.aqi import get_label_colors
from smokecal.maps.captions import load_logo
from smokecal.maps.front_page import FRONT_PAGE_NAMES, find_front_page
from smokecal.maps.localization import LANGUAGES
lazy from smokecal.maps.page.payload import PagePayload

# The version changes with the layout of the data, so that the desk ignores a page that its scripts cannot read.
DATA_START_TAG = '<script id="data" type="application/json" data-version="3">'
STATIC_ROW_COUNT = 100  # in the table for browsers without JavaScript
CARD_SCRIPTS = ("embed.js", "card.js", "dom.js", "forecast.js", "localization.js", "search.js")
_PACKAGE = files("smokecal.maps.page")


def write_page(payload: PagePayload) -> None:
    """Write index.html and card.html. Call this last, because the page links to the files beside it."""
    products = payload.products
    output = products.settings.output
    front_page = find_front_page(products.output_directory)
    logo = load_logo(products.settings)
    page_scripts = sorted(path.name for path in _PACKAGE.joinpath("scripts").iterdir() if path.name.endswith(".js"))
    documents = {
        "index.html": (payload.build_page_data(), page_scripts),
        "card.html": (payload.build_card_data(), list(CARD_SCRIPTS)),
    }
    environment = create_environment()
    for name, (data, scripts) in documents.items():
        html = environment.get_template(name).render(
            data=data,
            is_tiled=payload.is_tiled,
            data_start=DATA_START_TAG,
            import_map={"imports": {f"smokecal/{script}": _inline_script(script) for script in scripts}},
            styles=build_styles(output.palette, "components.css", "page.css"),
            language=LANGUAGES[output.languages[0]],
            text=data["texts"][output.languages[0]],
            output=output,
            logo=logo and _format_data_url("image/png", logo),
            front_page=front_page.name if front_page else FRONT_PAGE_NAMES[-1],
            static_areas=[area for area in products.outlook.areas if area.kind != "monitor"][:STATIC_ROW_COUNT],
            warnings=products.issue.provenance.warnings,
        )
        (payload.directory / name).write_text(html, "utf-8")


def read_page_data(directory: Path) -> str | None:
    """Return the JSON embedded in the page of the issue in `directory`, or None if it has no page of this version."""
    path = directory / "index.html"
    html = path.read_text("utf-8") if path.is_file() else ""
    return html.partition(DATA_START_TAG)[2].partition("</script>")[0] or None


def create_environment(*loaders: jinja2.BaseLoader) -> jinja2.Environment:
    """Return an autoescaping Jinja environment for the templates of `loaders` and of this package."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*loaders, jinja2.PackageLoader("smokecal.maps.page")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}
    return environment


def build_styles(palette: str, *names: str) -> str:
    """Return the style sheets `names`, followed by one class `aqi-<category>` for each color of `palette`."""
    sheets = [_PACKAGE.joinpath("styles", name).read_text("utf-8") for name in names]
    category_rules = [
        f".aqi-{category} {{ background: {background}; color: {foreground}; }}"
        for category, (background, foreground) in enumerate(get_label_colors(palette))
    ]
    return "\n".join([*sheets, *category_rules])


def _inline_script(name: str) -> str:
    """Return the module `name` as a data URL. Such a URL has no base, so its imports go through the import map."""
    source = _PACKAGE.joinpath("scripts", name).read_text("utf-8").replace(' from "./', ' from "smokecal/')
    return _format_data_url("text/javascript", source.encode())


def _format_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
