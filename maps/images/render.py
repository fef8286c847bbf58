"""The PNG maps and the animation of an issue, and their layout: heading, notes, maps, legend and footer."""

import datetime as dt
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from smokecal.calibrate.aggregation import DAILY_EXCEEDANCE
from smokecal.calibrate.data import to_log
from smokecal.calibrate.distribution import Predictive
from smokecal.maps import captions, scales
from smokecal.maps.aqi import NO_CATEGORY
from smokecal.maps.geography.places import load_towns
from smokecal.maps.images.panel import (
    LARGE_PANEL_SIZE,
    MAX_LABEL_COUNT,
    PANEL_SIZE,
    SHADE_COUNT,
    MapLayer,
    MapPanel,
    Marker,
    OverlayLayer,
    build_circle,
    build_palette,
    draw_markers,
    measure_text,
    wrap_text,
)
from smokecal.maps.localization import ENGLISH
from smokecal.maps.outlook.conditions import get_readings
from smokecal.maps.outlook.official import NO_EDIT, format_edits
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.scales import HATCHING_FACTOR, NO_DATA_COLOR, ColorScale

# Lengths are in pixels.
MARGIN = 28
HEADING_HEIGHT = 94
MIN_WIDTH = 986
MAX_FIXED_HEIGHT = 900  # of everything but the maps and the notes
NOTE_FONT_SIZE = 16
BACKGROUND_COLOR = "#FFFFFF"
CAUTION_COLOR = "#FFE9A8"
PNG_COMPRESSION_LEVEL = 2  # twice as fast as 5, for files a fifth larger
FRAME_DURATION_MS = 250
TRANSPARENT_INDEX = 255  # the last palette index, through which a GIF shows its previous frame
MAX_EDIT_NOTES = 6  # per daily image; the PDF has all of them
FIRE_SPACING = 6  # pixels within which detections share a marker
NamedImages = Iterator[tuple[str, Image.Image]]  # each with its file name, without the suffix


@dataclass(frozen=True)
class FigureCaption:
    """The text that all frames of a layout share."""

    issue_line: str
    cautions: list[str]
    notes: list[str]
    footer: str


class FigureLayout:
    """The static parts of an image, drawn once. `render_frame` adds the heading and the maps.

    Parameters
    ----------
    panel
        The projected map.
    scale
        The colors of the maps and the legend.
    caption
        The shared text.
    map_titles
        One title for each map, from left to right.
    legend_keys
        The symbols in the legend, named as the language's `key_` phrases.
    """

    def __init__(
        self,
        panel: MapPanel,
        scale: ColorScale,
        caption: FigureCaption,
        map_titles: Sequence[str] = ("",),
        *,
        legend_keys: Sequence[str],
    ) -> None:
        self.panel = panel
        self.scale = scale
        self.caption = caption
        self._background_class = len(scale.colors) + 1
        maps_width = len(map_titles) * (panel.width + MARGIN) - MARGIN
        self.width = max(maps_width + 2 * MARGIN, MIN_WIDTH)
        note_line_count = sum(len(_wrap_lines(note, NOTE_FONT_SIZE, self.width - 2 * MARGIN)) for note in caption.notes)
        canvas_size = (self.width, panel.height + MAX_FIXED_HEIGHT + 2 * NOTE_FONT_SIZE * note_line_count)
        self._overlay = OverlayLayer(*canvas_size)
        self._classes = Image.new("L", canvas_size, self._background_class)
        self._markers: list[Marker] = []

        y = self._draw_notices(HEADING_HEIGHT)
        first_left = (self.width - maps_width) // 2
        self._map_lefts = [first_left + (panel.width + MARGIN) * index for index in range(len(map_titles))]
        for left, title in zip(self._map_lefts, map_titles, strict=True):
            self._overlay.draw_text((left + panel.width / 2, y + 4), title, 19, bold=True, anchor="ma")
        self._map_top = y + (34 if any(map_titles) else 6)
        y = self._draw_color_scale(self._map_top + panel.height + 16)
        y = self._draw_legend_keys(y, legend_keys)
        height = self._draw_paragraph(caption.footer, y, 13, opacity=200) + 16
        template = np.asarray(self._classes)[:height] * np.uint8(SHADE_COUNT) + self._overlay.to_shades(height)
        self._template = draw_markers(template, self._markers, self._background_class)

    def render_frame(self, title: str, subtitle: str, *layers: MapLayer) -> Image.Image:
        """Return a paletted image with one of `layers` in each map."""
        pixels = self._template.copy()
        heading = OverlayLayer(self.width, HEADING_HEIGHT)
        # Words recur from frame to frame, so drawing them one by one reuses their cached masks.
        heading.draw_words((MARGIN, 20), title.split(" "), 27, bold=True)
        words = [*subtitle.split(" "), f" ·  {self.caption.issue_line}"]
        line_width = sum(measure_text(word, 17) + measure_text(" ", 17) for word in words)
        heading.draw_words((MARGIN, 59), words, min(17, int(17 * (self.width - 2 * MARGIN) / line_width)), opacity=215)
        pixels[:HEADING_HEIGHT] += heading.to_shades()
        for left, layer in zip(self._map_lefts, layers, strict=True):
            window = np.s_[self._map_top : self._map_top + self.panel.height, left : left + self.panel.width]
            pixels[window] = self.panel.render(self.scale, layer)
        return to_image(pixels, self.scale)

    def _fill_box(self, box: tuple[float, float, float, float], color_class: int) -> None:
        ImageDraw.Draw(self._classes).rectangle(box, color_class)

    # Each method below that takes `top` draws from that row, and returns the next free row.

    def _draw_paragraph(
        self, text: str, top: int, size: int, *, inset: int = 0, bold: bool = False, opacity: int = 255
    ) -> int:
        for line in _wrap_lines(text, size, self.width - 2 * (MARGIN + inset), bold):
            self._overlay.draw_text((MARGIN + inset, top), line, size, bold=bold, opacity=opacity)
            top += round(size * 1.4)
        return top

    def _draw_notices(self, top: int) -> int:
        if self.caption.cautions:
            bottom = self._draw_paragraph(" ".join(self.caption.cautions), top + 7, 17, inset=12, bold=True) + 3
            self._fill_box((MARGIN, top, self.width - MARGIN, bottom), self._background_class + 1)
            top = bottom + 10
        for note in self.caption.notes:
            top = self._draw_paragraph(note, top, NOTE_FONT_SIZE) + 6
        return top

    def _draw_color_scale(self, top: int) -> int:
        scale = self.scale
        swatch_width = min((self.width - 2 * MARGIN) // len(scale.colors), 190)
        first_left = (self.width - swatch_width * len(scale.colors)) // 2
        self._overlay.draw_text((self.width / 2, top), scale.title, 16, anchor="ma")
        names = [_wrap_lines(name, 14, swatch_width - 6, bold=True) for name in scale.names or [""] * len(scale.colors)]
        for color_class, (name_lines, value_range) in enumerate(zip(names, scale.ranges, strict=True)):
            left = first_left + color_class * swatch_width
            self._fill_box((left + 1, top + 28, left + swatch_width - 2, top + 46), color_class)
            for index, text in enumerate([value_range, *name_lines]):
                position = (left + swatch_width / 2, top + 52 + 18 * index)
                self._overlay.draw_text(position, text, 14, bold=index > 0, anchor="ma")
        return top + 84 + 18 * max(map(len, names))

    def _draw_legend_keys(self, top: int, keys: Sequence[str]) -> int:
        labels = [ENGLISH.format_phrase(f"key_{key}", factor=HATCHING_FACTOR) for key in keys]
        widths = [round(measure_text(label, 14)) + 64 for label in labels]
        first_left = max((self.width - sum(widths) + 22) // 2, MARGIN)
        left = first_left
        for key, label, width in zip(keys, labels, widths, strict=True):
            if left + width - 22 > self.width - MARGIN:
                left = first_left
                top += 26
            self._draw_swatch(key, left, top)
            self._overlay.draw_text((left + 42, top + 9), label, 14, anchor="lm")
            left += width
        return top + 34

    def _draw_swatch(self, key: str, left: int, top: int) -> None:
        swatch = OverlayLayer.create_hatching(34, 18) if key == "hatching" else OverlayLayer(34, 18)
        center = np.array([left + 26, top + 9])
        if key in ("hatching", "missing"):
            self._fill_box((left, top, left + 33, top + 17), len(self.scale.colors))
        elif key in ("monitor", "reading", "no_reading"):
            swatch.draw_lines([build_circle(26, 9, 5.5)], 1.4, 255)
            if key == "reading":
                ImageDraw.Draw(self._classes).circle(tuple(center - 0.5), 5, len(self.scale.colors) - 4)
        else:
            position = center + np.array([[-24, 0], [8, 0]]) if key == "plume" else center
            self._markers.append(Marker(key, position, self._background_class))
        self._overlay.paste(swatch, (left, top))


def to_image(pixels: np.ndarray, scale: ColorScale) -> Image.Image:
    """Return `pixels` as a paletted image. Its classes are those of `scale`, then no data, background and caution."""
    image = Image.fromarray(pixels)
    image.putpalette(build_palette(*scale.colors, NO_DATA_COLOR, BACKGROUND_COLOR, CAUTION_COLOR))
    return image


class ForecastHour(NamedTuple):
    """One hour of the grid, with the text of its images."""

    lead: int
    file_label: str
    title: str
    subtitle: str


class MapRenderer:
    """Renders the images of one issue."""

    def __init__(self, products: ForecastProducts) -> None:
        self.products = products
        self.issue = products.issue
        self.settings = products.settings
        self.aqi_scale = scales.build_aqi_scale(self.settings.output)
        self._cell_outlooks = products.cell_outlooks  # computed here, before threads would each compute it
        is_large = any(np.greater(self.issue.cells.shape[::-1], PANEL_SIZE))
        self.panel = self.build_panel(LARGE_PANEL_SIZE if is_large else PANEL_SIZE, label_size=14)

    def build_panel(self, max_size: tuple[int, int], label_size: int, town_count: int | None = None) -> MapPanel:
        """Return a map that labels the listed places first, and then the region's other main towns.

        Only the first `town_count` of them are considered, if it is given.
        """
        grid = self.issue.cells
        points = self.products.points
        places = points[points.kind == "place"]
        towns = load_towns(self.settings, self.products.output_directory)
        labels = pd.concat([places, towns[~towns.name.isin(places.name)]])[:town_count].copy()
        if self.settings.output.places is None:
            labels["name"] = [name.partition(", ")[0] for name in labels.name]  # the map shows the state
        monitors = points[points.kind == "monitor"]
        output_directory = self.products.output_directory
        return MapPanel(grid, labels, monitors, output_directory, max_size=max_size, label_size=label_size)

    def list_tasks(self, directory: Path) -> list[Callable[[], None]]:
        """Return independent tasks that write the PNG files and the animation of `[output] pictures`, longest first."""

        def write_pngs(render: Callable[[], NamedImages]) -> None:
            for name, image in render():
                image.save(directory / f"{name}.png", compress_level=PNG_COMPRESSION_LEVEL)

        def write_animation() -> None:
            frames = _mask_unchanged_pixels(self.render_animation())
            options: dict[str, Any] = {"duration": FRAME_DURATION_MS, "loop": 0, "optimize": False, "disposal": 1}
            next(frames).save(
                directory / "animation.gif",
                save_all=True,
                append_images=frames,
                transparency=TRANSPARENT_INDEX,
                **options,
            )

        tasks: dict[str, Callable[[], None]] = {
            "animation": write_animation,
            "hourly": partial(write_pngs, self.render_hourly),
            "daily": partial(write_pngs, self.render_daily),
            "probability": partial(write_pngs, self.render_probability),
            "uncertainty": partial(write_pngs, self.render_uncertainty),
            "difference": partial(write_pngs, self.render_difference),
        }
        directory.mkdir(parents=True, exist_ok=True)
        return [task for kind, task in tasks.items() if kind in self.settings.output.pictures]

    def render_hourly(self) -> NamedImages:
        """Yield the calibrated map, beside the raw one where there is one. Lead 0 shows readings and fires."""
        markers = self._build_observation_markers()
        readings = to_log(get_readings(self.issue, self.panel.monitors, self.issue.times[:1]))[0]
        comparison_scale, good_class = self._build_comparison_scale()

        @cache
        def build_layout(is_lead_zero: bool, has_raw: bool) -> FigureLayout:
            keys = ["reading", "no_reading", *list_shapes(markers)] if is_lead_zero else ["monitor"]
            keys.append("hatching")
            caption = self._build_caption(is_hourly=True)
            if not has_raw:
                return FigureLayout(self.panel, self.aqi_scale, caption, legend_keys=keys)
            is_prior = self.issue.provenance.mode == "prior"
            titles = (
                f"Raw model: {self.settings.forecasts[0].name}" if self.settings.forecasts else "Raw model",
                "With background added, not calibrated" if is_prior else "Calibrated with monitors",
            )
            return FigureLayout(self.panel, comparison_scale, caption, titles, legend_keys=keys + self._missing_keys)

        for hour in self._iter_hours(self.settings.output.picture_every):
            calibrated = MapLayer(*self._read_median_and_spread(hour.lead))
            raw = self._read_raw(hour.lead)
            layers = [calibrated]
            if raw is not None:
                layers = [MapLayer(np.log1p(raw)), replace(calibrated, min_class=good_class)]
            if hour.lead == 0:
                layers = [replace(layer, readings=readings, markers=markers) for layer in layers]
            layout = build_layout(hour.lead == 0, raw is not None)
            yield f"hourly_{hour.file_label}", layout.render_frame(f"PM2.5, {hour.title}", hour.subtitle, *layers)

    def render_animation(self) -> Iterator[Image.Image]:
        """Yield frames of the calibrated map."""
        caption = self._build_caption(is_hourly=True)
        layout = FigureLayout(self.panel, self.aqi_scale, caption, legend_keys=["monitor", "hatching"])
        for hour in self._iter_hours(min(self.settings.output.picture_every, 2)):
            yield layout.render_frame(
                f"PM2.5, {hour.title}", hour.subtitle, MapLayer(*self._read_median_and_spread(hour.lead))
            )

    def render_daily(self) -> NamedImages:
        """Yield the official map of each day that the model or an edit covers."""
        caption = self._build_caption()
        for date in self.products.mapped_dates:
            layer = self.build_daily_layer(self.panel, date)
            edits = [edit for edit in self.products.outlook.list_edits() if edit.date == date]
            edit_notes = format_edits(edits, ENGLISH)
            notes = [*caption.notes, *captions.truncate_list(edit_notes, MAX_EDIT_NOTES, ENGLISH)]
            keys = ["monitor", *list_shapes(layer.markers)]
            if layer.spread is not None:
                keys.append("hatching")
            if np.isnan(layer.values).any():
                keys.append("missing")
            layout = FigureLayout(self.panel, self.aqi_scale, replace(caption, notes=notes), legend_keys=keys)
            title = f"Daily air quality, {ENGLISH.format_date(date)}"
            yield f"daily_{date}", layout.render_frame(title, self._format_day_subtitle(date), layer)

    def render_probability(self) -> NamedImages:
        """Yield the model's probability of Unhealthy for Sensitive Groups or worse, by hour and by day."""
        scale = scales.build_probability_scale(self.settings.output)
        layout = FigureLayout(self.panel, scale, self._build_caption(is_model_only=True), legend_keys=["monitor"])
        threshold = scales.get_sensitive_threshold(self.settings.output)
        for hour in self._iter_hours(self._diagnostic_interval):
            predictive = Predictive(self.products.grid.read(hour.lead).log_quantile)
            layer = MapLayer(predictive.exceedance(threshold).to_numpy())
            title = f"Chance of smoky air, {hour.title}"
            yield f"probability_{hour.file_label}", layout.render_frame(title, hour.subtitle, layer)
        probabilities = self.products.daily_grid[DAILY_EXCEEDANCE].sel(threshold=threshold)
        for date, field in zip(probabilities.indexes["day"].date, probabilities.values, strict=True):
            title = f"Chance of a smoky day, {ENGLISH.format_date(date)}"
            subtitle = self._format_day_subtitle(date)
            yield f"daily_probability_{date}", layout.render_frame(title, subtitle, MapLayer(field))

    def render_uncertainty(self) -> NamedImages:
        """Yield the ratio of the 95th percentile to the median."""
        caption = self._build_caption(is_model_only=True)
        layout = FigureLayout(self.panel, scales.build_uncertainty_scale(), caption, legend_keys=["monitor"])
        for hour in self._iter_hours(self._diagnostic_interval):
            _, spread = self._read_median_and_spread(hour.lead)
            layer = MapLayer(spread)
            title = f"Uncertainty, {hour.title}"
            yield f"uncertainty_{hour.file_label}", layout.render_frame(title, hour.subtitle, layer)

    def render_difference(self) -> NamedImages:
        """Yield the calibrated median minus the raw forecast, for the hours that have a raw forecast."""
        caption = self._build_caption(is_model_only=True)
        keys = ["monitor", *self._missing_keys]
        layout = FigureLayout(self.panel, scales.build_difference_scale(), caption, legend_keys=keys)
        for hour in self._iter_hours(self._diagnostic_interval):
            if (raw := self._read_raw(hour.lead)) is not None:
                log_median, _ = self._read_median_and_spread(hour.lead)
                layer = MapLayer(np.expm1(log_median) - raw)
                title = f"Calibrated minus raw, {hour.title}"
                yield f"difference_{hour.file_label}", layout.render_frame(title, hour.subtitle, layer)

    def build_daily_layer(self, panel: MapPanel, date: dt.date) -> MapLayer:
        """Return the official map of `date`, with markers for fires, the first places and the edited areas."""
        date_index = self.products.outlook.dates.index(date)
        shape = self.issue.cells.shape
        cells = self._cell_outlooks
        log_median = np.log1p(cells.model_pm25[date_index]).reshape(shape)
        edited_class = np.where(cells.edit_index[date_index] == NO_EDIT, NO_CATEGORY, cells.category[date_index])
        spread = None
        if (model_day := self.products.get_daily_fields(date)) is not None:
            spread = np.log1p(model_day.pm25_daily_percentile.sel(percentile=95).values) - log_median
        markers = [*self._build_fire_markers(panel), *self._build_area_markers(panel, date_index)]
        return MapLayer(log_median, spread, edited_class=edited_class.reshape(shape), markers=markers)

    @property
    def _diagnostic_interval(self) -> int:
        """The hours between the maps of probability, uncertainty and difference."""
        return max(2 * self.settings.output.picture_every, 3)

    @cached_property
    def _missing_keys(self) -> list[str]:
        """The legend key for gaps, if a raw map that is drawn has any."""
        coverage = self.products.grid.raw_coverage[:1]
        return ["missing"] if ((coverage > 0) & (coverage < 1)).any() else []

    def _build_observation_markers(self) -> list[Marker]:
        """Return the markers of lead 0: plumes, fires, and the monitors whose latest reading is withheld."""
        panel = self.panel
        status = self.products.monitor_status.status[panel.monitors.id]
        withheld = panel.monitors[status.isin(["withheld", "unresolved"]).to_numpy()]
        return [
            *(Marker("plume", panel.to_pixels(plume.outline)) for plume in self.issue.plumes),
            *self._build_fire_markers(panel),
            *(Marker("withheld", position) for position in panel.to_pixels(withheld[["longitude", "latitude"]])),
        ]

    def _build_fire_markers(self, panel: MapPanel) -> list[Marker]:
        """Return one marker for each square of FIRE_SPACING pixels that has a detection."""
        fires = self.issue.fires
        if fires is None:
            return []
        inside = fires[self.issue.cells.covers(fires.latitude, fires.longitude)]
        squares = np.unique(np.rint(panel.to_pixels(inside[["longitude", "latitude"]]) / FIRE_SPACING), axis=0)
        return [Marker("fire", square * FIRE_SPACING) for square in squares]

    def _build_area_markers(self, panel: MapPanel, date_index: int) -> list[Marker]:
        """Return the markers of the first places, largest on top, and then of the areas that are edited that day."""
        place_markers = []
        edit_markers = []
        for index, area in enumerate(self.products.outlook.areas):
            day = area.days[date_index]
            is_edited = day.edit is not None and (day.edit.kind, day.edit.id) == (area.kind, area.id)
            is_marked_place = area.kind == "place" and index < 2 * MAX_LABEL_COUNT
            if day.category is None or not (is_edited or is_marked_place):
                continue
            position = panel.to_pixels([[area.longitude, area.latitude]])[0]
            if is_edited:
                edit_markers.append(Marker("edit", position, day.category))
            else:
                place_markers.append(Marker("place", position, day.category))
        return [*reversed(place_markers), *edit_markers]

    def _build_comparison_scale(self) -> tuple[ColorScale, int]:
        """Return one scale for the raw and the calibrated map, and the index of its Good class."""
        aqi = self.aqi_scale
        forecasts = self.settings.forecasts
        raw = scales.build_raw_scale(self.settings.output, forecasts[0].kind if forecasts else "smoke")
        if raw == aqi:
            return aqi, 0
        extra_count = 2  # "No smoke" and "Light smoke", which replace Good in a map of smoke alone
        scale = ColorScale(
            aqi.title,
            raw.breaks[:extra_count] + aqi.breaks,
            raw.colors[:extra_count] + aqi.colors,
            raw.ranges[:extra_count] + aqi.ranges,
            (*(f"{name}, in the raw model" for name in raw.names[:extra_count]), *aqi.names),
        )
        return scale, extra_count

    def _iter_hours(self, interval: int) -> Iterator[ForecastHour]:
        for lead, time in list(enumerate(self.issue.times))[::interval]:
            yield ForecastHour(
                lead,
                f"{time:%Y%m%d%H}",
                ENGLISH.format_hour_range(time, self.settings.region.timezone),
                ENGLISH.format_phrase("ahead" if lead else "latest_hour", hours=lead),
            )

    def _read_median_and_spread(self, lead: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `values` and the `spread` of the calibrated `MapLayer` at `lead`."""
        median, upper = self.products.grid.read_log_quantiles([0.5, 0.95], slice(lead, lead + 1))[:, 0]
        return median, upper - median

    def _read_raw(self, lead: int) -> np.ndarray | None:
        """Return the first model's forecast in ug/m3 on (lat, lon), or None if it does not cover `lead`."""
        raw = self.products.grid.read_raw(lead)
        return None if np.isnan(raw).all() else raw

    def _format_day_subtitle(self, date: dt.date) -> str:
        if (day := self.products.get_daily_fields(date)) is None:
            return "Forecaster's categories only"
        if day.part_day and not day.cell_part_day.where(day.pm25_daily.notnull(), True).all():
            return "Daily mean; part day only in some time zones"
        return f"{'Part day only: ' if day.part_day else ''}{int(day.hours_in_day)}-hour mean"

    def _build_caption(self, *, is_hourly: bool = False, is_model_only: bool = False) -> FigureCaption:
        """Return the shared text. Hourly and model-only images have a note if they omit the issue's edits."""
        issue = self.issue
        outlook = self.products.outlook
        notes = [f"{ENGLISH.format_phrase('note')} {outlook.note}"] if outlook.note else []
        if outlook.edits and (is_hourly or is_model_only):
            notes.append(ENGLISH.format_phrase("edits_not_shown"))
        caveat = ENGLISH.format_phrase("hourly_caveat") if is_hourly else captions.format_day_definition(self.settings)
        return FigureCaption(
            captions.format_issue_line(issue, self.settings),
            captions.list_cautions(issue.provenance),
            notes,
            f"{caveat} {captions.format_footer(issue, self.settings)}",
        )


def list_shapes(markers: Sequence[Marker]) -> list[str]:
    """Return the distinct shapes of `markers`, for a legend."""
    return sorted({marker.shape for marker in markers})


def _wrap_lines(text: str, size: int, width: float, bold: bool = False) -> list[str]:
    return wrap_text(text, width, partial(measure_text, size=size, bold=bold))


def _mask_unchanged_pixels(frames: Iterator[Image.Image]) -> Iterator[Image.Image]:
    """Yield `frames` with the pixels that equal the previous frame's made transparent, which shrinks the GIF."""
    previous = None
    for frame in frames:
        pixels = np.asarray(frame)
        is_unchanged = False if previous is None else pixels == previous
        image = Image.fromarray(np.maximum(pixels, is_unchanged * np.uint8(TRANSPARENT_INDEX)))  # faster than `where`
        image.putpalette(bytes(frame.getpalette() or []).ljust(3 * 256, b"\x01"))
        previous = pixels
        yield image
