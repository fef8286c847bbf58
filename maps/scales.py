"""Color scales of the map layers, shared by the images, the page and the GIS files."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from smokecal.configs.settings import OutputSettings
from smokecal.maps.aqi import AQI_TABLES, PALETTES, SENSITIVE_CATEGORY
from smokecal.maps.localization import ENGLISH, Language

NO_DATA_COLOR = "#C9CDD2"
HATCHING_FACTOR = 5  # maps are hatched where the 95th percentile is at least this multiple of the median


@dataclass(frozen=True)
class ColorScale:
    """A stepped scale: values in [breaks[i - 1], breaks[i]) have `colors[i]`, labeled `ranges[i]` and `names[i]`."""

    title: str
    breaks: tuple[float, ...]
    colors: tuple[str, ...]
    ranges: tuple[str, ...]
    names: tuple[str, ...] = ()

    def classify(self, values: np.ndarray) -> np.ndarray:
        """Return each value's index into `colors` as uint8, or `len(colors)` where it is NaN."""
        classes = np.isnan(values).view(np.uint8) * np.uint8(len(self.colors))
        for limit in self.breaks:
            classes += (values >= limit).view(np.uint8)
        return classes


def get_sensitive_threshold(output: OutputSettings) -> float:
    """Return the lowest concentration that is Unhealthy for Sensitive Groups, in ug/m3."""
    return AQI_TABLES[output.aqi_table].breakpoints[SENSITIVE_CATEGORY - 1]


def build_aqi_scale(output: OutputSettings, language: Language = ENGLISH) -> ColorScale:
    """Return the AQI scale for log(1 + PM2.5)."""
    table = AQI_TABLES[output.aqi_table]
    ranges = [
        language.format_phrase("range", low=f"{low:g}", high=f"{high - 0.1:g}")
        for low, high in pairwise((0, *table.breakpoints))
    ]
    return ColorScale(
        language.format_phrase("aqi_title", year=table.year),
        tuple(np.log1p(table.breakpoints).tolist()),
        PALETTES[output.palette],
        (*ranges, language.format_phrase("and_up", low=f"{table.breakpoints[-1]:g}")),
        language.categories,
    )


def build_raw_scale(output: OutputSettings, kind: str, language: Language = ENGLISH) -> ColorScale:
    """Return the scale for log(1 + raw PM2.5). A model of `kind` "smoke" omits the background, so nothing is Good."""
    aqi_scale = build_aqi_scale(output, language)
    if kind == "total":
        return aqi_scale
    good_limit = AQI_TABLES[output.aqi_table].breakpoints[0] - 0.1
    light_range = language.format_phrase("range", low=1, high=f"{good_limit:g}")
    return ColorScale(
        language.format_phrase("raw_title"),
        (float(np.log1p(1)), *aqi_scale.breaks),
        ("#F1F3F4", "#E6D9B8", *aqi_scale.colors[1:]),
        (language.format_phrase("under", high=1), light_range, *aqi_scale.ranges[1:]),
        (language.format_phrase("no_smoke"), language.format_phrase("light_smoke"), *aqi_scale.names[1:]),
    )


def build_probability_scale(output: OutputSettings, language: Language = ENGLISH) -> ColorScale:
    """Return the scale for the probability of reaching `get_sensitive_threshold`."""
    threshold = f"{get_sensitive_threshold(output):g}"
    return ColorScale(
        language.format_phrase("chance_title", level=threshold, category=language.categories[SENSITIVE_CATEGORY]),
        (0.1, 0.3, 0.5, 0.7, 0.9),
        ("#F1F3F4", "#D5D4EC", "#AEA9D6", "#857BBD", "#63479F", "#3F1178"),
        _format_ranges(("10%", "30%", "50%", "70%", "90%"), language),
    )


def build_uncertainty_scale(language: Language = ENGLISH) -> ColorScale:
    """Return the scale for the upper spread, log((1 + 95th percentile) / (1 + median))."""
    factors = (1.5, 2, 3, HATCHING_FACTOR, 10)
    return ColorScale(
        language.format_phrase("spread_title"),
        tuple(np.log(factors).tolist()),
        ("#F3FAEC", "#CCEBC5", "#93D5BB", "#56B6CF", "#2586BB", "#0B4F8F"),
        _format_ranges(factors, language),
    )


def build_difference_scale() -> ColorScale:
    """Return the scale for calibrated minus raw PM2.5, in ug/m3."""
    breaks = (-100, -35, -15, -5, 5, 15, 35, 100)
    colors = ("#1B5A9E", "#4393C3", "#92C5DE", "#D1E5F0", "#F1F3F4", "#FDDBC7", "#F4A582", "#D6604D", "#A8152A")
    return ColorScale("Calibrated minus raw PM2.5, in µg/m³", breaks, colors, _format_ranges(breaks, ENGLISH))


def _format_ranges(breaks: tuple[object, ...], language: Language) -> tuple[str, ...]:
    interior = (language.format_phrase("range", low=low, high=high) for low, high in pairwise(breaks))
    return language.format_phrase("under", high=breaks[0]), *interior, language.format_phrase("over", low=breaks[-1])
