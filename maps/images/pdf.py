"""The printable outlook: one letter page per language, with further pages if the forecaster's text needs them."""

import datetime as dt
import io
from collections.abc import Sequence
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from reportlab import rl_config
from reportlab.lib.units import inch
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.pdfmetrics import registerFont, stringWidth
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas

from smokecal.maps import captions, scales
from smokecal.maps.aqi import AQI_RANGES, get_label_colors
from smokecal.maps.geography.places import load_gazetteer
from smokecal.maps.images.panel import PANEL_SIZE, get_font_path, wrap_text
from smokecal.maps.images.render import CAUTION_COLOR, MapRenderer, list_shapes, to_image
from smokecal.maps.localization import ENGLISH, LANGUAGES, Language, format_percent
from smokecal.maps.outlook import AreaOutlook, DayOutlook
from smokecal.maps.outlook.conditions import format_monitor_notices
from smokecal.maps.outlook.official import format_edits, format_trend
from smokecal.maps.outlook.products import ForecastProducts

# Lengths are in inches, and font sizes in points.
PAGE_WIDTH = 8.5
PAGE_HEIGHT = 11.0
MARGIN = 0.5
TEXT_WIDTH = PAGE_WIDTH - 2 * MARGIN
LINE_HEIGHT_PER_POINT = 1 / 57
LOGO_SIZE = (1.6, 0.5)
MAX_MAP_HEIGHT = 2.2
NAME_WIDTH = 1.05
NOW_WIDTH = 0.45
DAY_WIDTH = 1.25
MIN_ROW_HEIGHT = 0.3
GROUP_HEADING_HEIGHT = 0.2
LEGEND_ROW_HEIGHT = 0.15
NOTE_FONT_SIZE = 8.5
ROW_FONT_SIZE = 6.5
FOOTER_FONT_SIZE = 6.3
BASELINE_OFFSET = 0.28  # from the middle of a line to its baseline, as a fraction of the font size

MAP_COUNT = 2
MAX_TOWN_COUNT = 28  # candidates for the labels of the small maps
TABLE_DAY_COUNT = 3
LARGEST_CITY_COUNT = 5
MAX_FRONT_NOTE_LINES = 7
MAX_MONITOR_NOTICES = 2
TEXT_COLOR = "#161B22"
MUTED_COLOR = "#57606A"
STRIPE_COLOR = "#F1F3F4"
LEGEND_GLYPHS = {"monitor": "○", "place": "□", "edit": "◇", "fire": "▲", "hatching": "///", "missing": "■"}


def write_pdfs(renderer: MapRenderer, directory: Path) -> None:
    """Write outlook.pdf, and outlook.<code>.pdf for each other language of `[output] languages`."""
    products = renderer.products
    panel = renderer.build_panel(PANEL_SIZE, label_size=24, town_count=MAX_TOWN_COUNT)
    layers = {date: renderer.build_daily_layer(panel, date) for date in products.mapped_dates[:MAP_COUNT]}
    maps = {
        date: ImageReader(to_image(panel.render(renderer.aqi_scale, layer), renderer.aqi_scale).convert("RGB"))
        for date, layer in layers.items()
    }
    marker_shapes = list_shapes([marker for layer in layers.values() for marker in layer.markers])
    if any(np.isnan(layer.values).any() for layer in layers.values()):
        marker_shapes.append("missing")
    for language in (LANGUAGES[code] for code in products.settings.output.languages):
        path = directory / ("outlook.pdf" if language is ENGLISH else f"outlook.{language.code}.pdf")
        document = _Document(path, language.format_phrase("outlook_title"), language.code)
        _OutlookPages(products, language, document).draw_pages(maps, marker_shapes)
        document.save()


def find_largest_cities(products: ForecastProducts) -> list[AreaOutlook]:
    """Return the LARGEST_CITY_COUNT most populous places in the jurisdiction, matched to towns by id or by name."""
    towns = load_gazetteer(products.settings, products.output_directory)
    ranks: dict[str, int] = {}
    for rank, (town_id, name) in enumerate(zip(towns.id.tolist(), towns.name.tolist(), strict=True)):
        ranks[town_id] = rank
        ranks.setdefault(name, rank)  # the largest town of that name
    places = [area for area in products.outlook.areas if area.kind == "place" and area.in_jurisdiction]
    cities = [area for area in places if area.id in ranks or area.name in ranks]
    cities.sort(key=lambda area: ranks[area.id if area.id in ranks else area.name])
    return cities[:LARGEST_CITY_COUNT]


@cache
def _register_font(bold: bool) -> str:
    """Make DejaVu Sans available to ReportLab, and return its name."""
    path = get_font_path(bold)
    registerFont(TTFont(path.stem, path))
    return path.stem


def _wrap_lines(text: str, size: float, width: float = TEXT_WIDTH, bold: bool = False) -> list[str]:
    return wrap_text(text, 0.98 * width * inch, partial(stringWidth, fontName=_register_font(bold), fontSize=size))


class _Document:
    """Letter pages whose origin is the top left corner. `y` is the vertical middle of a line or box."""

    def __init__(self, path: Path, title: str, language_code: str) -> None:
        rl_config.useA85 = False  # ASCII85 encoding is slow, and makes the maps a quarter larger
        self._canvas = Canvas(
            str(path),
            (PAGE_WIDTH * inch, PAGE_HEIGHT * inch),
            invariant=True,
            initialFontName=_register_font(False),
            lang=language_code,
        )
        self._canvas.setTitle(title)
        for clear_field in (self._canvas.setAuthor, self._canvas.setSubject, self._canvas.setCreator):
            clear_field("")

    def start_page(self) -> None:
        self._canvas.showPage()

    def save(self) -> None:
        self._canvas.save()

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        size: float,
        color: str = TEXT_COLOR,
        *,
        bold: bool = False,
        align: Literal["left", "center", "right"] = "left",
    ) -> None:
        canvas = self._canvas
        canvas.setFont(_register_font(bold), size)
        canvas.setFillColor(color)
        draw = {"left": canvas.drawString, "center": canvas.drawCentredString, "right": canvas.drawRightString}[align]
        draw(x * inch, (PAGE_HEIGHT - y) * inch - BASELINE_OFFSET * size, text)

    def draw_lines(self, x: float, y: float, lines: Sequence[str], size: float, **style: Any) -> float:
        """Draw `lines` downward from `y`, and return the position of the next line."""
        for index, line in enumerate(lines):
            self.draw_text(x, y + index * size * LINE_HEIGHT_PER_POINT, line, size, **style)
        return y + len(lines) * size * LINE_HEIGHT_PER_POINT

    def draw_centered_lines(self, x: float, y: float, lines: Sequence[str], size: float, **style: Any) -> None:
        self.draw_lines(x, y - (len(lines) - 1) * size * LINE_HEIGHT_PER_POINT / 2, lines, size, **style)

    def draw_box(self, x: float, y: float, width: float, height: float, color: str) -> None:
        self._canvas.setFillColor(color)
        self._canvas.rect(
            x * inch, (PAGE_HEIGHT - y - height / 2) * inch, width * inch, height * inch, stroke=0, fill=1
        )

    def draw_banner(self, top: float, text: str, size: float, background: str, color: str = TEXT_COLOR) -> float:
        """Draw bold text on a full-width box that starts at `top`, and return the position below it."""
        lines = _wrap_lines(text, size, TEXT_WIDTH - 0.16, bold=True)
        height = len(lines) * size * LINE_HEIGHT_PER_POINT + 0.1
        self.draw_box(MARGIN, top + height / 2, TEXT_WIDTH, height, background)
        self.draw_centered_lines(MARGIN + 0.08, top + height / 2, lines, size, color=color, bold=True)
        return top + height + 0.04

    def draw_image(
        self, image: ImageReader, x: float, top: float, max_size: tuple[float, float], align: float
    ) -> float:
        """Draw `image` scaled to fit `max_size`, with the fraction `align` of it left of `x`. Return its height."""
        column_count, row_count = image.getSize()
        inches_per_pixel = min(max_size[0] / column_count, max_size[1] / row_count)
        width = column_count * inches_per_pixel
        height = row_count * inches_per_pixel
        box = (x - align * width, PAGE_HEIGHT - top - height, width, height)
        self._canvas.drawImage(image, *(length * inch for length in box), mask="auto")
        return height


class _OutlookPages:
    """The outlook in one language. A `_draw` method that takes `y` returns the position below what it drew."""

    def __init__(self, products: ForecastProducts, language: Language, document: _Document) -> None:
        self.products = products
        self.outlook = products.outlook
        self.language = language
        self.label_colors = get_label_colors(products.settings.output.palette)
        self.dates = self.outlook.dates[:TABLE_DAY_COUNT]
        self.trend_left = MARGIN + NAME_WIDTH + NOW_WIDTH + DAY_WIDTH * len(self.dates) + 0.06
        self.document = document

    def draw_pages(self, maps: dict[dt.date, ImageReader], marker_shapes: list[str]) -> None:
        """Draw the front page, and then the note and edits in full if they exceed MAX_FRONT_NOTE_LINES."""
        language = self.language
        notes = [f"{language.format_phrase('note')} {self.outlook.note}"] if self.outlook.note else []
        notes += [f"• {text}" for text in format_edits(self.outlook.list_edits(), language)]
        paragraphs = [_wrap_lines(note, NOTE_FONT_SIZE) for note in notes]
        lines = [line for paragraph in paragraphs for line in paragraph]
        is_overflowing = len(lines) > MAX_FRONT_NOTE_LINES

        status = self.products.monitor_status
        urgent_notices = self._list_monitor_notices(status[status.status == "unresolved"])
        other_notices = self._list_monitor_notices(status[status.status != "unresolved"])

        y = self._draw_headline(self._draw_heading())
        if urgent_notices:
            y = self.document.draw_banner(y, " ".join(urgent_notices), 7, CAUTION_COLOR)
        front_lines = lines[: MAX_FRONT_NOTE_LINES - 1] if is_overflowing else lines
        y = self.document.draw_lines(MARGIN, y + 0.1, front_lines, NOTE_FONT_SIZE)
        if is_overflowing:
            y = self.document.draw_lines(MARGIN, y, [language.format_phrase("continued")], NOTE_FONT_SIZE, bold=True)
        y = self._draw_maps(y + 0.08, maps)
        self._draw_table(y, bottom=self._draw_footer(other_notices, marker_shapes))
        if is_overflowing:
            self._draw_note_pages(paragraphs)

    def _list_monitor_notices(self, status: pd.DataFrame) -> list[str]:
        """Return the first MAX_MONITOR_NOTICES sentences on the monitors in `status`, and a count of the others."""
        notices = format_monitor_notices(status, self.products.issue.issue_time, self.products.settings, self.language)
        return captions.truncate_list(list(notices.values()), MAX_MONITOR_NOTICES, self.language)

    def _draw_note_pages(self, paragraphs: list[list[str]]) -> None:
        """Add pages with all of `paragraphs`. One is split only if it is longer than a page."""
        line_height = NOTE_FONT_SIZE * LINE_HEIGHT_PER_POINT
        self.document.start_page()
        top = self._draw_heading() + 0.1
        y = top
        lines_per_page = int((PAGE_HEIGHT - MARGIN - top) / line_height)
        for paragraph in paragraphs:
            for lines in batched(paragraph, lines_per_page, strict=False):
                if y + len(lines) * line_height > PAGE_HEIGHT - MARGIN:
                    self.document.start_page()
                    self._draw_heading()
                    y = top
                y = self.document.draw_lines(MARGIN, y, lines, NOTE_FONT_SIZE) + line_height / 2

    def _draw_heading(self) -> float:
        issue = self.products.issue
        settings = self.products.settings
        self.document.draw_text(MARGIN, 0.6, self.language.format_phrase("outlook_title"), 20, bold=True)
        width = TEXT_WIDTH
        if logo := captions.load_logo(settings):
            self.document.draw_image(ImageReader(io.BytesIO(logo)), PAGE_WIDTH - MARGIN, MARGIN, LOGO_SIZE, align=1)
            width -= LOGO_SIZE[0]
        issue_lines = _wrap_lines(captions.format_issue_line(issue, settings, self.language), 9.5, width)
        y = self.document.draw_lines(MARGIN, 0.92, issue_lines, 9.5, color=MUTED_COLOR) - 0.04
        for caution in captions.list_cautions(issue.provenance, self.language):
            y = self.document.draw_banner(y, caution, 8, CAUTION_COLOR)
        return y

    def _draw_headline(self, y: float) -> float:
        """Draw a banner with the area and the period that have the highest AQI."""
        area = next(iter(self._rank_areas()), None)
        if area is None:
            return y
        periods = zip(("now", "today", "tomorrow"), (area.now, *area.current_days), strict=False)
        for phrase, period in periods:
            if period and period.category is not None and period.aqi == area.severity:
                text = self.language.format_phrase(
                    "headline",
                    name=area.name,
                    period=self.language.format_phrase(phrase).lower(),
                    category=self.language.categories[period.category],
                    aqi=period.aqi,
                )
                return self.document.draw_banner(y, text, 11, *self.label_colors[period.category])
        return y

    def _draw_maps(self, y: float, maps: dict[dt.date, ImageReader]) -> float:
        height = 0.0
        for index, (date, image) in enumerate(maps.items()):
            center = MARGIN + TEXT_WIDTH * (index + 0.5) / len(maps)
            fields = self.products.get_daily_fields(date)
            title = self._format_day_heading(date) + ("*" if fields is not None and fields.part_day else "")
            self.document.draw_text(center, y, title, 10.5, bold=True, align="center")
            max_size = (TEXT_WIDTH / MAP_COUNT - 0.06, MAX_MAP_HEIGHT)
            height = self.document.draw_image(image, center, y + 0.12, max_size, align=0.5)
        return y + height + 0.28

    def _draw_table(self, y: float, bottom: float) -> None:
        """Draw the areas with the worst air, as many as fit above `bottom` beside the largest cities."""
        language = self.language
        cities = find_largest_cities(self.products)
        free_height = bottom - y - 2 * GROUP_HEADING_HEIGHT - sum(map(self._get_row_height, cities))
        worst_areas: list[AreaOutlook] = []
        for area in self._rank_areas():
            free_height -= 0 if area in cities else self._get_row_height(area)
            if free_height < 0:
                break
            worst_areas.append(area)
        style: dict[str, Any] = {"size": 8.5, "bold": True, "align": "center"}
        self.document.draw_text(MARGIN + NAME_WIDTH + NOW_WIDTH / 2, y, language.format_phrase("now"), **style)
        for index, date in enumerate(self.dates):
            self.document.draw_text(self._get_day_left(index) + DAY_WIDTH / 2, y, language.format_date(date), **style)
        self.document.draw_text(self.trend_left, y, language.format_phrase("expect"), 8.5, bold=True)
        y -= GROUP_HEADING_HEIGHT / 2
        groups = {"worst_air": worst_areas, "largest_cities": [city for city in cities if city not in worst_areas]}
        for phrase, areas in groups.items():
            if areas:
                self.document.draw_text(
                    MARGIN, y + GROUP_HEADING_HEIGHT / 2, language.format_phrase(phrase), 8.5, bold=True
                )
                y += GROUP_HEADING_HEIGHT
            for index, area in enumerate(areas):
                y = self._draw_row(y, area, is_striped=index % 2 == 0)

    def _draw_row(self, y: float, area: AreaOutlook, *, is_striped: bool) -> float:
        height = self._get_row_height(area)
        middle = y + height / 2
        if is_striped:
            self.document.draw_box(MARGIN, middle, TEXT_WIDTH, height, STRIPE_COLOR)
        name_lines, trend_lines = self._wrap_row_text(area)
        self.document.draw_centered_lines(MARGIN + 0.03, middle, name_lines, ROW_FONT_SIZE + 1)
        self.document.draw_centered_lines(self.trend_left, middle, trend_lines, ROW_FONT_SIZE)
        now_left = MARGIN + NAME_WIDTH
        if area.now and area.now.unconfirmed_pm25 is None:
            self._draw_aqi_cell(now_left, middle, (NOW_WIDTH, height), area.now.category, area.now.aqi)
        else:
            self.document.draw_text(now_left + NOW_WIDTH / 2, middle, "?", 9, bold=True, align="center")
        for index, day in enumerate(area.days[: len(self.dates)]):
            self._draw_day_cell(self._get_day_left(index), middle, height, day)
        return y + height

    def _draw_day_cell(self, left: float, middle: float, height: float, day: DayOutlook) -> None:
        if day.category is None or day.aqi is None:
            text = self.language.format_phrase("no_forecast")
            self.document.draw_text(left + DAY_WIDTH / 2, middle, text, 6, MUTED_COLOR, align="center")
            return
        self._draw_aqi_cell(left, middle, (DAY_WIDTH, height), day.category, day.aqi)
        category_lines = _wrap_lines(self.language.categories[day.category], 5.5, DAY_WIDTH - NOW_WIDTH)
        lines = [*category_lines, self._format_basis(day)]
        _, color = self.label_colors[day.category]
        self.document.draw_centered_lines(left + NOW_WIDTH - 0.04, middle, lines, 5.5, color=color)

    def _draw_aqi_cell(self, left: float, middle: float, size: tuple[float, float], category: int, aqi: int) -> None:
        background, color = self.label_colors[category]
        self.document.draw_box(left + 0.01, middle, size[0] - 0.02, size[1] - 0.015, background)
        self.document.draw_text(left + NOW_WIDTH / 2, middle, str(aqi), 9, color, bold=True, align="center")

    def _draw_footer(self, notices: list[str], marker_shapes: list[str]) -> float:
        """Draw the monitor notices, the legend and the credits upward from the bottom margin, and return their top."""
        language = self.language
        issue = self.products.issue
        settings = self.products.settings
        scale = scales.build_aqi_scale(settings.output, language)
        sentences = [
            *notices,
            language.format_phrase("sheet_method"),
            f"* {language.format_phrase('part_day').capitalize()}.",
            *(
                f"{LEGEND_GLYPHS[key]} {language.format_phrase(f'key_{key}', factor=scales.HATCHING_FACTOR)}."
                for key in ("monitor", *marker_shapes, "hatching")
            ),
            captions.format_day_definition(settings, language),
            f"{scale.title}.",
            captions.format_footer(issue, settings, language),
            settings.output.agency_url or "",
        ]
        lines = _wrap_lines(" ".join(sentences), FOOTER_FONT_SIZE)
        y = PAGE_HEIGHT - MARGIN - (len(lines) - 0.5) * FOOTER_FONT_SIZE * LINE_HEIGHT_PER_POINT
        self.document.draw_lines(MARGIN, y, lines, FOOTER_FONT_SIZE, color=MUTED_COLOR)
        legend_top = y - LEGEND_ROW_HEIGHT * len(scale.colors)
        self._draw_legend(legend_top, scale)
        return legend_top - LEGEND_ROW_HEIGHT

    def _draw_legend(self, top: float, scale: scales.ColorScale) -> None:
        """Draw a row for each category, with its AQI range, name, concentrations and advice."""
        for category, advice in enumerate(self.language.advice):
            y = top + LEGEND_ROW_HEIGHT * category
            background, color = self.label_colors[category]
            low, high = AQI_RANGES[category]
            aqi_range = f"{low}+" if category == len(AQI_RANGES) - 1 else f"{low}-{high}"
            self.document.draw_box(MARGIN, y, 3.0, 0.135, background)
            self.document.draw_text(MARGIN + 0.04, y, f"AQI {aqi_range}", FOOTER_FONT_SIZE, color, bold=True)
            self.document.draw_text(MARGIN + 0.78, y, scale.names[category], FOOTER_FONT_SIZE, color)
            self.document.draw_text(MARGIN + 2.97, y, scale.ranges[category], FOOTER_FONT_SIZE, color, align="right")
            self.document.draw_text(MARGIN + 3.06, y, advice, FOOTER_FONT_SIZE)

    def _rank_areas(self) -> list[AreaOutlook]:
        """Return the areas of the table, worst air first: the jurisdiction's places and every edited area."""
        default_area = self.outlook.default_area
        edited = {(edit.kind, edit.id) for edit in self.outlook.edits}
        areas = [
            area
            for area in self.outlook.areas
            if (default_area and area.kind == default_area.kind and area.in_jurisdiction)
            or (area.kind, area.id) in edited
        ]
        return sorted(areas, key=lambda area: -area.severity)

    def _get_day_left(self, index: int) -> float:
        return MARGIN + NAME_WIDTH + NOW_WIDTH + DAY_WIDTH * index

    def _wrap_row_text(self, area: AreaOutlook) -> tuple[list[str], list[str]]:
        """Return the lines of the name and of the trend. Edits of the table's own days are not repeated."""
        events = [event for event in area.trend if event.date not in self.dates] or area.trend[:1]
        trend = format_trend(events, self.language)
        return (
            _wrap_lines(area.name, ROW_FONT_SIZE + 1, NAME_WIDTH - 0.05),
            _wrap_lines(trend, ROW_FONT_SIZE, PAGE_WIDTH - MARGIN - self.trend_left),
        )

    def _get_row_height(self, area: AreaOutlook) -> float:
        name_lines, trend_lines = self._wrap_row_text(area)
        points = max(len(name_lines) * (ROW_FONT_SIZE + 1), len(trend_lines) * ROW_FONT_SIZE)
        return max(points * LINE_HEIGHT_PER_POINT + 0.02, MIN_ROW_HEIGHT)

    def _format_day_heading(self, date: dt.date) -> str:
        offset = (date - self.outlook.dates[0]).days
        names = [self.language.format_phrase(phrase) for phrase in ("today", "tomorrow")[offset : offset + 1]]
        return ", ".join([*names, self.language.format_date(date)])

    def _format_basis(self, day: DayOutlook) -> str:
        """Return the probability of the day's category or worse (for Good, of worse), or that it was edited."""
        if day.edit or not day.model:
            return self.language.format_phrase("sheet_edited")
        percent = format_percent(day.get_probability_at_least(max(day.model.category, 1)) or 0)
        text = self.language.format_phrase("sheet_or_worse" if day.category else "sheet_worse", chance=percent)
        return text + "*" * day.model.part_day
