"""The JSON data that the page's scripts render. The scripts compute no AQI, category or sentence themselves.

An outlook table has one row for each location or cell, and is stored by column. Concentrations are log(1 + PM2.5 in
ug/m3), and NaN marks a missing value. Its columns are:

- `current`: `aqi`, `category`, `median` (the NowCast), `isMeasured`, `unconfirmed` (an unresolved high reading),
  `advice` (a category), `trend` (an index into the table's `trends`) and `timezone` (an index into `timezones`).
- each of `days`: the official `aqi` and `category`, `edit` (an index into `edits`), and the model's `modelCategory`,
  `median`, `below` and `above` (the distances to the 5th and 95th percentiles), `chance` (of its category or worse; for
  Good, of worse), `isPartial` and `worstLead`.

Large data are named parts, which a small region's page embeds. A large region's page embeds only a subsampled
overview, and loads its other parts on demand from `tiles/<name>.js`: scripts, because a page that is opened from a
directory cannot fetch. The parts are:

- `towns`: the gazetteer's towns and their outlook table.
- `<tile>`: the outlook table of a tile's cells, the hourly series of its areas, and the outlines of its zones.
- `<tile>-hours-<n>`: the hourly fields of a tile's cells, for HOURS_PER_PART leads.

scripts/forecast.js decodes the output of `encode_arrays` and `encode_json`, and scripts/map.js that of `encode_line`.
"""

import base64
import hashlib
import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy import shapely

from smokecal.calibrate.aggregation import DAILY_EXCEEDANCE, MONITOR_RADIUS_KM
from smokecal.calibrate.data import to_log
from smokecal.calibrate.distribution import Predictive
from smokecal.configs.presets import load_us_states
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.grid import Grid, Window
from smokecal.maps import captions, scales
from smokecal.maps.aqi import AQI_RANGES, PALETTES, get_label_colors
from smokecal.maps.geography.atlas import Arrays, load_boundaries, load_or_build
from smokecal.maps.geography.places import disambiguate_names, find_home_states, load_gazetteer
from smokecal.maps.local_time import localize_settings, split_local_days, to_local_time
from smokecal.maps.localization import LANGUAGES, Language
from smokecal.maps.outlook import AreaOutlook, DayOutlook, OfficialOutlook, TrendEvent
from smokecal.maps.outlook.conditions import format_monitor_notices, get_readings
from smokecal.maps.outlook.official import format_trend
from smokecal.maps.outlook.products import ForecastProducts, PointOutlooks
from smokecal.maps.outlook.tables import get_exceedance_column
from smokecal.maps.scales import ColorScale

MISSING_CODE = -32768
MAX_CODE = 32767
STEPS_PER_DEGREE = 1000
PAST_HOUR_COUNT = 48  # of readings before lead 0, in the chart
NEARBY_RADIUS_KM = 50  # within which a monitor's readings are shown beside a location's forecast
# A page embeds the whole grid within these limits, which keep it to a few MB.
MAX_EMBEDDED_VALUES = 2_500_000  # cells times hours
MAX_EMBEDDED_CELLS = 100_000
MAX_OVERVIEW_CELLS = 30_000
TILE_SIZE = 128  # cells on a side
HOURS_PER_PART = 16
TILE_DIRECTORY = "tiles"
OVERVIEW_NAME = "overview"
OUTLINE_TOLERANCE = 1 / 1500  # of the region's width, for simplifying zones
MAX_OUTLINE_TOLERANCE = 0.006  # degrees
# Quantization steps per unit. Those of a location reproduce a published concentration to 0.1 ug/m3.
LOCATION_STEPS = dict.fromkeys(("median", "below", "above", "unconfirmed", "observed"), 3000) | {"chance": 1000}
SERIES_STEPS = dict.fromkeys(("median", "below", "above", "lower", "upper", "raw"), 500) | {"chance": 100}
CELL_STEPS = {"median": 50, "below": 10, "above": 10, "chance": 20, "raw": 10, "unconfirmed": 3000}
# The opacity of each category on the map. Clean air is pale, so that smoke and the monitors stand out.
CATEGORY_OPACITIES = (0.2, 0.42, 0.62, 0.68, 0.78, 0.88)
CURRENT_COLUMNS = ("aqi", "category", "median", "isMeasured", "unconfirmed", "advice", "trend", "timezone")
SEARCH_COLUMNS = ["fullName", "keywords", "inHomeState"]
DAY_COLUMNS = (
    "aqi",
    "category",
    "edit",
    "modelCategory",
    "median",
    "below",
    "above",
    "chance",
    "isPartial",
    "worstLead",
)

type Columns = dict[str, np.ndarray]
type Trend = tuple[TrendEvent, ...]


def encode_arrays(
    arrays: Mapping[str, ArrayLike], steps_per_unit: Mapping[str, int], scale: ColorScale | None = None
) -> dict[str, Any]:
    """Return `arrays` quantized and compressed, as `{"layout": [[name, length, steps], ...], "base64": text}`.

    Each value becomes the 16-bit code round(value * steps), or MISSING_CODE for NaN. The concatenated codes are
    differenced, zigzag-encoded, split into a low-byte and a high-byte plane, and deflated.

    Parameters
    ----------
    arrays
        Arrays of any shape, which are flattened in C order.
    steps_per_unit
        The resolution of each array, by name. The default is 1, which is exact for integers.
    scale
        If given, the codes of "median" and of the raw forecasts are rounded so that they keep their class.
    """
    layout = []
    codes = []
    for name, array in arrays.items():
        values = np.asarray(array).ravel()
        values = values.astype(np.result_type(values, np.float32), copy=False)
        field = name.partition(":")[0]
        steps = steps_per_unit.get(field, 1)
        rounded = np.rint(values * steps)
        if scale and field in ("median", "raw", "observed"):
            rounded += scale.classify(values).astype(np.int8) - scale.classify(rounded / steps).astype(np.int8)
        clipped = np.clip(rounded, -MAX_CODE, MAX_CODE, out=rounded)
        codes.append(np.fmax(clipped, MISSING_CODE, out=clipped).astype("<i2"))  # fmax replaces NaN
        layout.append([name, len(values), steps])
    differences = np.diff(np.concatenate(codes), prepend=np.int16(0))
    zigzag = differences << 1 ^ differences >> 15
    # Differences of smooth fields are mostly runs, which Z_RLE encodes as well as a full search and ten times faster.
    compressor = zlib.compressobj(memLevel=9, strategy=zlib.Z_RLE)
    planes = np.concatenate([zigzag.astype(np.uint8), (zigzag >> 8).astype(np.uint8)])
    compressed = compressor.compress(planes.tobytes()) + compressor.flush()
    return {"layout": layout, "base64": base64.b64encode(compressed).decode()}


def encode_json(value: object) -> str:
    """Return `value` as deflated JSON in base64."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 4)).decode()


def encode_line(line: ArrayLike) -> list[int]:
    """Return (point, 2) longitudes and latitudes as alternating eastward and northward moves, in 0.001 degree."""
    points = np.rint(np.asarray(line) * STEPS_PER_DEGREE).astype(int)
    return np.diff(points, axis=0, prepend=0).ravel().tolist()


class PagePayload:
    """The data of the page and the card of the issue in `directory`. Run `list_tasks` before building either."""

    def __init__(self, products: ForecastProducts, directory: Path) -> None:
        self.products = products
        self.directory = directory
        self.issue = products.issue
        self.settings = products.settings
        self.outlook = products.outlook
        self.aqi_scale = scales.build_aqi_scale(products.settings.output)
        self.raw_models = list(self.issue.raw_forecasts) if products.has_raw_forecast else []
        self._edit_indices = {edit: index for index, edit in enumerate(self.outlook.edits)}
        self._area_indices = {(area.kind, area.id): index for index, area in enumerate(self.outlook.areas)}
        self._format_event = cache(lambda event, code: format_trend([event], LANGUAGES[code]))
        self._parts: dict[str, Any] = {}

        grid = self.issue.cells
        self.is_tiled = grid.size * len(self.issue.times) > MAX_EMBEDDED_VALUES or grid.size > MAX_EMBEDDED_CELLS
        self._tile_size = TILE_SIZE if self.is_tiled else max(grid.shape)
        self._tiles = _split_into_tiles(grid, self._tile_size)
        self._overview = _select_overview(grid)
        self._area_tiles = self._find_area_tiles()
        self._series = self._tabulate_series()
        self._zone_outlines, self._zone_bounds = self._load_zone_outlines()

    def list_tasks(self) -> list[Callable[[], None]]:
        """Return independent tasks that encode the parts. Those of a tiled page write their files."""
        windows = {str(index): window for index, window in enumerate(self._tiles)}
        tasks: list[Callable[[], None]] = [partial(self._encode_tile, index) for index in range(len(self._tiles))]
        if self.is_tiled:
            (self.directory / TILE_DIRECTORY).mkdir(parents=True, exist_ok=True)
            windows[OVERVIEW_NAME] = self._overview
            tasks.append(self._encode_overview)
        return [self._encode_towns, *tasks, *(partial(self._encode_hours, *item) for item in windows.items())]

    def build_card_data(self) -> dict[str, Any]:
        """Return the data of the embeddable card: the outlook of every area and town."""
        texts = {code: self._build_card_text(LANGUAGES[code]) for code in self.settings.output.languages}
        return self._location_data | {"texts": texts, "parts": {"towns": self._parts["towns"]}}

    def build_page_data(self) -> dict[str, Any]:
        """Return the card's data plus the map's. The page links to the downloads that exist in `directory`."""
        data = self.build_card_data()
        for code, text in data["texts"].items():
            text |= self._build_page_text(LANGUAGES[code])
        parts = {name: self._parts[name] for name in ([OVERVIEW_NAME] if self.is_tiled else sorted(self._parts))}
        return data | {"map": self._build_map_data(), "parts": parts}

    def _find_area_tiles(self) -> np.ndarray:
        """Return the index of the tile that contains each area's position."""
        grid = self.issue.cells
        latitude, longitude = (
            np.array([(area.latitude, area.longitude) for area in self.outlook.areas]).reshape(-1, 2).T
        )
        rows, columns = np.unravel_index(grid.find_nearest_cells(latitude, longitude), grid.shape)
        tiles_per_row = math.ceil(len(grid.lon) / self._tile_size)
        return rows // self._tile_size * tiles_per_row + columns // self._tile_size

    def _store_part(self, name: str, part: object) -> None:
        """Write `part` as a script if the page is tiled, and otherwise keep it for embedding."""
        if self.is_tiled:
            script = f"document.currentScript.payload = {json.dumps(part, separators=(',', ':'))};\n"
            (self.directory / TILE_DIRECTORY / f"{name}.js").write_text(script, "ascii")
        else:
            self._parts[name] = part

    @cached_property
    def _towns(self) -> pd.DataFrame:
        """The gazetteer with the columns that searches use, SEARCH_COLUMNS."""
        towns = load_gazetteer(self.settings, self.products.output_directory)
        return towns.assign(
            fullName=disambiguate_names(towns.assign(name=towns.name + ", " + towns.area)),
            keywords=towns.area.map({code: state.name for code, state in load_us_states().items()}).fillna(""),
            inHomeState=towns.area.isin(find_home_states(self.settings.region.bbox)),
        )

    def _encode_towns(self) -> None:
        """Store the part `towns`, which omits the towns that are already areas of the outlook."""
        towns = self._towns
        towns = towns[~towns.id.isin([area.id for area in self.outlook.areas if area.kind == "place"])]
        latitude = towns.latitude.to_numpy(float)
        longitude = towns.longitude.to_numpy(float)
        cells = self.issue.cells.find_nearest_cells(latitude, longitude)
        columns = towns[["id", "name", "latitude", "longitude", *SEARCH_COLUMNS]].round(4).to_dict("list")
        outlooks = self._encode_points(self.products.select_points(latitude, longitude), cells, LOCATION_STEPS)
        self._parts["towns"] = {"columns": encode_json(columns), "outlooks": outlooks}  # the card always embeds it
        self._store_part("towns", self._parts["towns"])

    @cached_property
    def _location_data(self) -> dict[str, Any]:
        """The data that the page and the card share, apart from their texts and parts."""
        output = self.settings.output
        towns = self._towns
        towns = towns[towns.id.isin([area.id for area in self.outlook.areas if area.kind == "place"])]
        search_names = towns.set_index("id")[SEARCH_COLUMNS].to_dict("index")
        state_names = {code: state.name for code, state in load_us_states().items()}
        areas = [
            self._describe_area(area)
            | {"keywords": state_names.get(area.name.rpartition(", ")[2], ""), "tileIndex": tile_index}
            | (search_names.get(area.id, {}) if area.kind == "place" else {})
            for area, tile_index in zip(self.outlook.areas, self._area_tiles.tolist(), strict=True)
        ]
        default_area = self.outlook.default_area
        text_colors = [color for _, color in get_label_colors(output.palette)]
        return {
            "issueTime": self.issue.issue_time.timestamp(),
            "madeAt": self.issue.provenance.made_at.timestamp(),
            "staleAfterHours": self.issue.provenance.stale_after / HOUR,
            "languages": output.languages,
            "bounds": self.issue.cells.bounds,
            "monitorRadiusKm": MONITOR_RADIUS_KM,
            "categoryColors": [
                {"fill": fill, "textColor": color}
                for fill, color in zip(PALETTES[output.palette], text_colors, strict=True)
            ],
            "dates": [date.isoformat() for date in self.outlook.dates],
            "timezones": [
                {"todayIndex": today_index, "days": self._describe_days(timezone)}
                for timezone, today_index in zip(
                    self.settings.region.timezones, self.products.today_indices, strict=True
                )
            ],
            "edits": [{"name": edit.name, "reason": edit.reason} for edit in self.outlook.edits],
            "defaultKey": default_area and f"{default_area.kind}:{default_area.id}",
            "locations": encode_json(areas),
            "locationOutlooks": self._encode_areas(),
        }

    def _describe_area(self, area: AreaOutlook) -> dict[str, Any]:
        description: dict[str, Any] = {"kind": area.kind, "id": area.id, "name": area.name}
        description |= {"latitude": round(area.latitude, 4), "longitude": round(area.longitude, 4)}
        if area.monitor:
            description["monitorIndex"] = self._area_indices["monitor", area.monitor]
        if area.kind == "monitor":
            description["isWithheld"] = area.monitor_status in ("withheld", "unresolved")
            description["isWarning"] = area.monitor_status in ("full scale", "unresolved")
        return description

    def _describe_days(self, timezone: str) -> list[dict[str, Any]]:
        """Return each day's `end` by the clock in epoch seconds, and its half-open range of `leads`."""
        local_days = split_local_days(self.issue.times, localize_settings(self.settings, timezone))
        leads = {day.date.date(): (max(day.hours.start, 1), day.hours.stop) for day in local_days}
        ends = pd.DatetimeIndex(self.outlook.dates) + pd.Timedelta(days=1)
        ends = ends.tz_localize(timezone, ambiguous=np.ones(len(ends), bool), nonexistent="shift_forward")
        return [
            {"end": end.timestamp(), "leads": leads.get(date, (0, 0))}
            for date, end in zip(self.outlook.dates, ends, strict=True)
        ]

    def _encode_areas(self) -> dict[str, Any]:
        """Return the outlook table of the areas."""
        areas = self.outlook.areas
        timezones = self.settings.region.timezones
        trend_indices: dict[Trend, int] = {}
        current_rows = [
            {
                "advice": area.advice_category,
                "trend": trend_indices.setdefault(area.trend, len(trend_indices)),
                "timezone": timezones.index(area.timezone or timezones[0]),
                **_tabulate_current(area),
            }
            for area in areas
        ]
        tables = [pd.DataFrame(current_rows, columns=CURRENT_COLUMNS, dtype=float)]
        for index in range(len(self.outlook.dates)):
            day_rows = [self._tabulate_day(area.days[index]) for area in areas]
            tables.append(pd.DataFrame(day_rows, columns=DAY_COLUMNS, dtype=float))
        columns = [{str(name): column.to_numpy() for name, column in table.items()} for table in tables]
        return self._encode_table(columns, list(trend_indices), LOCATION_STEPS)

    def _tabulate_day(self, day: DayOutlook) -> dict[str, Any]:
        """Return an area's row of DAY_COLUMNS, without the model's columns if it does not cover the day."""
        row = {"aqi": day.aqi, "category": day.category, "edit": day.edit and self._edit_indices[day.edit]}
        if (model := day.model) is None:
            return row
        return row | {
            **_split_interval(*np.log1p([model.pm25_p05, model.pm25, model.pm25_p95])),
            "modelCategory": model.category,
            "chance": sum(model.probabilities[max(model.category, 1) :]),
            "isPartial": model.part_day,
            "worstLead": model.worst_hour and (model.worst_hour - self.outlook.issue_time) / HOUR + 1,
        }

    def _encode_points(self, points: PointOutlooks, cells: np.ndarray, steps: Mapping[str, int]) -> dict[str, Any]:
        """Return the outlook table of `points`, which lie in the grid cells `cells`."""
        low, high = self.products.select_daily("pm25_daily_percentile", cells)
        exceedance = self.products.select_daily(DAILY_EXCEEDANCE, cells)
        edit_indices = np.array([*(self._edit_indices[edit] for edit in points.edits), np.nan])
        current = {
            "aqi": _mask_negative(points.now_aqi),
            "category": _mask_negative(points.now_category),
            "median": np.log1p(points.now_pm25),
            "isMeasured": points.now_is_measured,
            "unconfirmed": np.log1p(points.unconfirmed_pm25),
            "advice": _mask_negative(points.advice_category),
            "trend": points.trend_index,
            "timezone": points.timezone_indices,
        }
        days = {
            "aqi": _mask_negative(points.aqi),
            "category": _mask_negative(points.category),
            "edit": edit_indices[points.edit_index],
            "modelCategory": _mask_negative(points.model_category),
            **_split_interval(np.log1p(low), np.log1p(points.model_pm25), np.log1p(high)),
            "chance": np.take_along_axis(exceedance, np.maximum(points.model_category, 1)[None] - 1, axis=0)[0],
            "isPartial": self.products.select_daily("cell_part_day", cells),
            "worstLead": np.full(points.aqi.shape, np.nan),
        }
        day_tables = ({name: values[index] for name, values in days.items()} for index in range(len(low)))
        return self._encode_table([current, *day_tables], points.trends, steps)

    def _encode_table(self, tables: list[Columns], trends: Sequence[Trend], steps: Mapping[str, int]) -> dict[str, Any]:
        """Return an outlook table. Its trends omit the edits, because the card states those with their reasons."""
        current, *days = (encode_arrays(table, steps, self.aqi_scale) for table in tables)
        sentences = {
            code: [
                " ".join(self._format_event(event, code) for event in trend if event.type != "edit") for trend in trends
            ]
            for code in self.settings.output.languages
        }
        return {"current": current, "days": days, "trends": encode_json(sentences)}

    def _encode_cells(self, window: Window) -> dict[str, Any]:
        """Return the outlook table of the cells in `window`, in row-major order."""
        cells = self.issue.cells.list_cells(window).ravel()
        return self._encode_points(self.products.select_cells(cells), cells, CELL_STEPS)

    def _encode_overview(self) -> None:
        self._parts[OVERVIEW_NAME] = {"outlooks": self._encode_cells(self._overview)}

    def _encode_tile(self, tile_index: int) -> None:
        window = self._tiles[tile_index]
        area_indices = np.flatnonzero(self._area_tiles == tile_index)
        series = {name: values[area_indices] for name, values in self._series.items()}
        first_zone = len(self.products.points)  # the zones follow the points in `outlook.areas`
        outlines = [(first_zone + zone, self._zone_outlines[zone]) for zone in self._find_nearby_zones(window)]
        part = {
            "outlooks": self._encode_cells(window),
            "areaIndices": area_indices.tolist(),
            "series": encode_arrays(series, SERIES_STEPS, self.aqi_scale),
            "zoneOutlines": outlines,
        }
        self._store_part(str(tile_index), part)

    def _find_nearby_zones(self, window: Window) -> list[int]:
        """Return the indices of the zones whose bounding boxes come within one cell of the centers in `window`."""
        grid = self.issue.cells
        rows, columns = window
        latitude_step, longitude_step = grid.spacing
        west, south, east, north = self._zone_bounds.T
        is_near = (south <= grid.lat[rows][-1] + latitude_step) & (north >= grid.lat[rows][0] - latitude_step)
        is_near &= (west <= grid.lon[columns][-1] + longitude_step) & (east >= grid.lon[columns][0] - longitude_step)
        return np.flatnonzero(is_near).tolist()

    def _encode_hours(self, tile_name: str, window: Window) -> None:
        threshold = scales.get_sensitive_threshold(self.settings.output)
        for part_index, start in enumerate(range(0, len(self.issue.times), HOURS_PER_PART)):
            dataset = self.products.grid.read(slice(start, start + HOURS_PER_PART), *window)
            predictive = Predictive(dataset.log_quantile)
            fields = {
                **_split_interval(*(predictive.log_quantile_at(level).to_numpy() for level in (0.05, 0.5, 0.95))),
                "chance": predictive.exceedance(threshold).to_numpy(),
                **{f"raw:{model}": np.log1p(dataset.raw_forecast.sel(model=model).data) for model in self.raw_models},
            }
            hours = [
                encode_arrays({name: values[hour] for name, values in fields.items()}, CELL_STEPS, self.aqi_scale)
                for hour in range(dataset.sizes["time"])
            ]
            self._store_part(f"{tile_name}-hours-{part_index}", hours)

    def _describe_grid(self, window: Window) -> dict[str, Any]:
        grid = self.issue.cells
        rows, columns = window
        return {
            "south": grid.lat[rows][0],
            "west": grid.lon[columns][0],
            "rowCount": len(grid.lat[rows]),
            "columnCount": len(grid.lon[columns]),
            "latitudeStep": grid.spacing[0] * (rows.step or 1),
            "longitudeStep": grid.spacing[1] * (columns.step or 1),
        }

    def _build_map_data(self) -> dict[str, Any]:
        issue = self.issue
        monitors = pd.DataFrame({"monitor": [area.id for area in self.outlook.areas if area.kind == "monitor"]})
        past_hours = pd.date_range(end=issue.issue_time, periods=PAST_HOUR_COUNT + 1, freq="h")
        readings = to_log(get_readings(issue, monitors, past_hours)).T
        boundaries = vars(load_boundaries(self.products.output_directory, issue.cells.bounds))
        return {
            "leadCount": len(issue.times),
            "pastHourCount": PAST_HOUR_COUNT,
            "nearbyRadiusKm": NEARBY_RADIUS_KM,
            "warningLevel": scales.get_sensitive_threshold(self.settings.output),
            "hatchedFactor": scales.HATCHING_FACTOR,
            "rawLayers": [f"raw:{model}" for model in self.raw_models],
            "rankings": {
                kind: [self._area_indices[area.kind, area.id] for area in areas]
                for kind, areas in rank_areas_by_kind(self.outlook).items()
            },
            "boundaries": {layer: [encode_line(line) for line in lines] for layer, lines in boundaries.items()},
            "fires": self._list_fires(),
            "plumes": [{"density": plume.density, "outline": encode_line(plume.outline)} for plume in issue.plumes],
            "grid": self._describe_grid((slice(None), slice(None))),
            "overviewGrid": self._describe_grid(self._overview) if self.is_tiled else None,
            "tileSize": self._tile_size,
            "hoursPerPart": HOURS_PER_PART,
            "readings": encode_arrays({"observed": readings}, LOCATION_STEPS, self.aqi_scale),
        }

    def _tabulate_series(self) -> Columns:
        """Return the hourly fields of every area, each on (area, lead)."""
        chance_column = get_exceedance_column(scales.get_sensitive_threshold(self.settings.output))
        columns = ["pm25_p05", "pm25", "pm25_p95", "pm25_p25", "pm25_p75", chance_column]
        table = self.products.hourly.reindex(columns=columns).to_numpy(float)
        *concentrations, chance = table.T.reshape(len(columns), -1, len(self.issue.times))
        low, median, high, lower, upper = np.log1p(concentrations)
        series = {**_split_interval(low, median, high), "lower": lower, "upper": upper, "chance": chance}
        points = self.products.points
        grid = self.products.grid
        at_cells = grid.select_cells(self.issue.cells.find_nearest_cells(points.latitude, points.longitude))
        is_outside = ~self.issue.cells.covers(points.latitude, points.longitude)
        for model in self.raw_models:
            at_points = np.where(is_outside, np.nan, at_cells.raw_forecast.sel(model=model))
            series[f"raw:{model}"] = np.log1p(np.hstack([at_points, grid.zone_raw.sel(model=model)]).T)
        return series

    def _load_zone_outlines(self) -> tuple[list[list[list[int]]], np.ndarray]:
        """Return the simplified rings of each zone as `encode_line` gives them, and the (zone, 4) bounding boxes."""
        west, _, east, _ = self.issue.cells.bounds
        tolerance = min((east - west) * OUTLINE_TOLERANCE, MAX_OUTLINE_TOLERANCE)
        zones = self.products.zones

        def build_arrays() -> Arrays:
            shapes = np.array([shapely.geometry.shape(geometry) for geometry in zones.outlines.values()], object)
            rings = (shapely.get_rings(shapely.get_parts(shape)) for shape in shapely.simplify(shapes, tolerance))
            outlines = [[encode_line(shapely.get_coordinates(ring)) for ring in zone_rings] for zone_rings in rings]
            return {"json": np.frombuffer(json.dumps(outlines).encode(), np.uint8), "bounds": shapely.bounds(shapes)}

        key = (hashlib.sha256(zones.outline_geojson).hexdigest(), tolerance)
        arrays = load_or_build(self.products.output_directory, "outlines", key, build_arrays)
        return json.loads(arrays["json"].tobytes()), arrays["bounds"]

    def _list_fires(self) -> list[list[float]]:
        if (fires := self.issue.fires) is None:
            return []
        inside = fires[self.issue.cells.covers(fires.latitude, fires.longitude)]
        return inside[["longitude", "latitude"]].round(2).drop_duplicates().to_numpy().tolist()

    def _build_card_text(self, language: Language) -> dict[str, Any]:
        issue = self.issue
        notices = format_monitor_notices(self.products.monitor_status, issue.issue_time, self.settings, language)
        return {
            "phrases": {key: phrase for key, phrase in language.phrases.items() if not isinstance(phrase, dict)},
            "categories": language.categories,
            "advice": language.advice,
            "issued": captions.format_issue_line(issue, self.settings, language),
            "cautions": captions.list_cautions(issue.provenance, language),
            "note": self.outlook.note,
            "days": [
                {"date": language.format_date(date), "weekday": language.format_weekday(date).capitalize()}
                for date in self.outlook.dates
            ],
            "hourStarts": [
                [language.format_time(start) for start in to_local_time(issue.times - HOUR, timezone)]
                for timezone in self.settings.region.timezones
            ],
            "monitorNotices": [[self._area_indices["monitor", site], notice] for site, notice in notices.items()],
        }

    def _build_page_text(self, language: Language) -> dict[str, Any]:
        issue = self.issue
        timezones = self.settings.region.timezones
        format_phrase = language.format_phrase
        file_names = {path.relative_to(self.directory).as_posix() for path in self.directory.rglob("*")}
        downloads = [(name, title) for name, title in language.phrases["downloads"].items() if name in file_names]
        leads = range(-PAST_HOUR_COUNT, len(issue.times))
        hour_starts = pd.date_range(end=issue.times[-1] - HOUR, periods=len(leads), freq="h")
        small_print = [
            format_phrase("hourly_caveat"),
            format_phrase("made", time=language.format_timestamp(issue.provenance.made_at, timezones[0])),
            captions.format_footer(issue, self.settings, language),
        ]
        layers = {layer: format_phrase(f"layer_{layer}") for layer in ("calibrated", "probability", "uncertainty")}
        return {
            "hours": [[language.format_hour_range(time, timezone) for time in issue.times] for timezone in timezones],
            "dayTicks": [
                [
                    (lead, f"{language.format_weekday(start)[:3]} {start.day}")
                    for lead, start in zip(leads, to_local_time(hour_starts, timezone), strict=True)
                    if start.hour == 0
                ]
                for timezone in timezones
            ],
            "layers": layers | {f"raw:{model}": format_phrase("layer_raw", model=model) for model in self.raw_models},
            "scales": self._describe_scales(language),
            "verifications": {
                index: format_phrase(
                    "yesterday_result",
                    forecast=language.categories[area.yesterday.category],
                    observed=language.categories[area.yesterday.observed_category],
                    aqi=area.yesterday.observed_aqi,
                )
                for index, area in enumerate(self.outlook.areas)
                if area.yesterday
            },
            "skill": format_skill(issue.skill, language) or [format_phrase("skill_unknown")],
            "downloads": downloads + [(name, name) for name in sorted(file_names) if name.startswith("gis/")],
            "tableNote": f"{format_phrase('table_note')} {captions.format_day_definition(self.settings, language)}",
            "smallPrint": " ".join(filter(None, small_print)),
        }

    def _describe_scales(self, language: Language) -> dict[str, dict[str, Any]]:
        """Return the color scale of each hourly layer, and those of the official outlook, "now" and "day"."""
        output = self.settings.output
        short_names = dict(zip(language.categories, language.phrases["short_categories"], strict=True))
        opacities = dict(zip(PALETTES[output.palette], CATEGORY_OPACITIES, strict=True))
        total_models = {feed.name for feed in self.settings.forecasts if feed.kind == "total"}
        layer_scales = {
            "calibrated": scales.build_aqi_scale(output, language),
            "probability": scales.build_probability_scale(output, language),
            "uncertainty": scales.build_uncertainty_scale(language),
        }
        for model in self.raw_models:
            kind = "total" if model in total_models else "smoke"
            layer_scales[f"raw:{model}"] = scales.build_raw_scale(output, kind, language)
        descriptions = {
            layer: {
                "title": scale.title,
                "breaks": scale.breaks,
                "colors": scale.colors,
                "opacities": [opacities.get(color, 0.85) for color in scale.colors],
                "ranges": scale.ranges,
                "names": [short_names.get(name, name) for name in scale.names],
            }
            for layer, scale in layer_scales.items()
        }
        aqi_ranges = [*(f"{low}\N{EN DASH}{high}" for low, high in AQI_RANGES[:-1]), f"{AQI_RANGES[-1][0]}+"]
        return descriptions | {
            period: descriptions["calibrated"]
            | {"title": language.format_phrase(f"legend_{period}"), "ranges": aqi_ranges}
            for period in ("now", "day")
        }


def rank_areas_by_kind(outlook: OfficialOutlook) -> dict[str, list[AreaOutlook]]:
    """Return the areas of each kind that `outlook` has: those in the agency's jurisdiction first, then by worst air."""
    rankings = {kind: outlook.rank_areas(kind) for kind in ("place", "zone", "monitor")}
    return {kind: sorted(areas, key=lambda area: not area.in_jurisdiction) for kind, areas in rankings.items() if areas}


def format_skill(skill: pd.DataFrame | None, language: Language) -> list[str]:
    """Return a sentence for each lead band of `skill` on the categories that were right and the warnings missed.

    `skill` is `Issue.skill`. One stored by release 0.2 has no counts of categories, and gives no sentences.
    """
    if skill is None or "correct_count" not in skill:
        return []
    sentences = []
    for band, row in skill[skill["count"] > 0].iterrows():
        sentence = language.format_phrase(
            "skill_categories",
            band=str(band).removesuffix("h").strip(),
            percent=round(100 * row["correct_count"] / row["count"]),
            persistence=round(100 * row["persistence_correct_count"] / row["count"]),
        )
        if row["event_count"]:
            counts = {"missed": f"{row['missed_count']:.0f}", "count": f"{row['event_count']:.0f}"}
            sentence += " " + language.format_phrase("skill_warnings", **counts)
        sentences.append(sentence)
    return sentences


def _split_into_tiles(grid: Grid, size: int) -> list[Window]:
    """Return the windows of at most `size` by `size` cells that cover `grid`, in row-major order."""
    row_count, column_count = grid.shape
    return [
        (slice(row, row + size), slice(column, column + size))
        for row in range(0, row_count, size)
        for column in range(0, column_count, size)
    ]


def _select_overview(grid: Grid) -> Window:
    """Return the centered, strided window that reduces `grid` to about MAX_OVERVIEW_CELLS."""
    stride = math.ceil(math.sqrt(grid.size / MAX_OVERVIEW_CELLS))
    rows, columns = (slice((length - 1) % stride // 2, None, stride) for length in grid.shape)
    return rows, columns


def _tabulate_current(area: AreaOutlook) -> dict[str, Any]:
    """Return the NowCast's part of an area's row of `current`."""
    if (now := area.now) is None:
        return {}
    median, unconfirmed = np.log1p(np.array([now.pm25, now.unconfirmed_pm25], float))
    row = {"aqi": now.aqi, "category": now.category, "isMeasured": now.is_measured}
    return row | {"median": median, "unconfirmed": unconfirmed}


def _split_interval(low: np.ndarray, median: np.ndarray, high: np.ndarray) -> Columns:
    """Return an interval as its median and two half-widths, which compress better than its ends."""
    return {"median": median, "below": median - low, "above": high - median}


def _mask_negative(values: np.ndarray) -> np.ndarray:
    return np.where(values < 0, np.nan, values)
