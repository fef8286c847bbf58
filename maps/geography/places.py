"""The places with an outlook or an exposure estimate: the configured ones, or else the region's main towns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from smokecal.configs.base import Box
from smokecal.configs.errors import InputError, ProductWarning, log_warnings
from smokecal.configs.presets import NATIONAL_CODE, load_region_presets, load_us_states
from smokecal.configs.settings import Settings
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.common.grid import expand_box, intersect_boxes, is_inside_box
from smokecal.ingest.places import VERSION, read_places
from smokecal.maps.geography.atlas import Arrays, get_input_signature, load_or_build, read_towns

MAX_PLACES = 10_000
MAX_STUDY_PLACES = 100_000
MAIN_TOWN_COUNT = 40  # in a region that MAX_TOWN_SPACING_KM does not affect
MIN_TOWN_SPACING = 1 / 20  # of the region's diagonal, so that one city's suburbs do not displace rural towns
MAX_TOWN_SPACING_KM = 150  # a larger region gets more main towns, in proportion to its area
MIN_PRESET_OVERLAP = 0.5  # intersection over union of the region and a preset's box
DUPLICATE_POPULATION_RATIO = 0.8  # see `_resolve_district`
_COLUMN_TYPES = {"id": str, "name": str, "latitude": float, "longitude": float}


@dataclass(frozen=True)
class PlaceList:
    """The places inside the region, and the names of those outside it."""

    table: pd.DataFrame  # kind, id, name, latitude, longitude
    outside: list[str]


def load_places(settings: Settings, output_directory: Path) -> PlaceList:
    """Return the places of `[output] places`, cached until that file changes, or else the main towns."""
    if settings.output.places is None:
        return PlaceList(load_towns(settings, output_directory), [])
    path = settings.resolve(settings.output.places)
    box = settings.region.bbox

    def build_arrays() -> Arrays:
        inside, outside = _split_by_region(read_places(path)[0], str(path), box, MAX_PLACES)
        return _to_arrays(inside) | {"outside": outside["name"].to_numpy(str)}

    arrays = load_or_build(
        output_directory, "places", (get_input_signature(path, "places"), box, VERSION), build_arrays
    )
    table = pd.DataFrame({"kind": "place", **{name: arrays[name] for name in _COLUMN_TYPES}})
    return PlaceList(table, arrays["outside"].tolist())


def load_study_places(
    settings: Settings, output_directory: Path, source: Path | pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return the table of `load_places` for past exposure: uncached, and with any `population` and `group`.

    `source`, a file or a table of places, replaces `[output] places`.
    """
    if source is None:
        if settings.output.places is None:
            return load_towns(settings, output_directory)
        source = settings.resolve(settings.output.places)
    if isinstance(source, Path):
        get_input_signature(source, "places")  # raises if the file does not exist
    label = str(source) if isinstance(source, Path) else "places"
    places, warnings = read_places(source, weights=True)
    inside, outside = _split_by_region(places, label, settings.region.bbox, MAX_STUDY_PLACES)
    if len(outside):
        warnings.append(ProductWarning(f"{len(outside)} places of {label} lie outside the region, and are left out."))
    log_warnings(warnings)
    return inside.assign(kind="place").reset_index(drop=True)


def load_town_populations(settings: Settings, output_directory: Path) -> pd.DataFrame:
    """Return the `latitude`, `longitude` and `population` of every town near the region or its monitors."""
    box = expand_box(settings.region.bbox, settings.region.buffer_km + 50)

    def build_arrays() -> Arrays:
        towns = _select_towns(box)
        return {name: towns[name].to_numpy(float) for name in ("latitude", "longitude", "population")}

    return pd.DataFrame(load_or_build(output_directory, "townspeople", box, build_arrays))


def load_gazetteer(settings: Settings, output_directory: Path) -> pd.DataFrame:
    """Return every built-in town of the region, largest first: `id`, `name`, its position, `area` and `main`."""
    box = settings.region.bbox
    return pd.DataFrame(load_or_build(output_directory, "towns", box, lambda: _build_gazetteer(box)))


def load_towns(settings: Settings, output_directory: Path) -> pd.DataFrame:
    """Return the largest towns that are not close to a larger one, largest first.

    A name is followed by its state or country if it is shared, or if the region is the whole country.
    """
    towns = load_gazetteer(settings, output_directory).query("main").reset_index(drop=True)
    is_ambiguous = towns["name"].duplicated(keep=False) | (len(find_home_states(settings.region.bbox)) > 1)
    names = towns["name"].mask(is_ambiguous, towns["name"] + ", " + towns["area"])
    return towns.assign(kind="place", name=names)[["kind", *_COLUMN_TYPES]]


def find_home_states(bbox: Box) -> tuple[str, ...]:
    """Return the postal codes of the US states that a region serves: none, one, or all of them.

    They are those of the `init --region` preset whose box overlaps `bbox` most, by at least MIN_PRESET_OVERLAP.
    """

    def compute_area(box: Box) -> float:
        west, south, east, north = box
        return max(east - west, 0) * max(north - south, 0)

    overlaps = {}
    for code, preset in load_region_presets().items():
        intersection = compute_area(intersect_boxes(bbox, preset.box))
        overlaps[code] = intersection / (compute_area(bbox) + compute_area(preset.box) - intersection)
    best_code = max(overlaps, key=overlaps.__getitem__)
    if overlaps[best_code] < MIN_PRESET_OVERLAP:
        return ()
    return tuple(load_us_states()) if best_code == NATIONAL_CODE else (best_code,)


def disambiguate_names(places: pd.DataFrame) -> pd.Series:
    """Return the places' names, with the position appended to those that several share."""
    positions = [
        f" ({abs(latitude):.2f}°{'NS'[latitude < 0]} {abs(longitude):.2f}°{'EW'[longitude < 0]})"
        for latitude, longitude in zip(places["latitude"].tolist(), places["longitude"].tolist(), strict=True)
    ]
    return places["name"].mask(places["name"].duplicated(keep=False), places["name"] + pd.array(positions, str))


def _to_arrays(places: pd.DataFrame) -> Arrays:
    return {name: places[name].to_numpy(dtype) for name, dtype in _COLUMN_TYPES.items()}


def _select_towns(box: Box) -> pd.DataFrame:
    towns = read_towns()
    return towns[is_inside_box(box, towns["latitude"], towns["longitude"])]


def _build_gazetteer(box: Box) -> Arrays:
    """Return the columns of `load_gazetteer`. The main towns are chosen greedily by size, with a minimum spacing."""
    west, south, east, north = box
    spacing_km = compute_distance_km(south, west, north, east) * MIN_TOWN_SPACING
    max_count = MAIN_TOWN_COUNT * max(spacing_km / MAX_TOWN_SPACING_KM, 1) ** 2
    spacing_km = min(spacing_km, MAX_TOWN_SPACING_KM)
    towns = _select_towns(box)
    home_states = find_home_states(box)
    # On a national map, a city across the border would displace its neighbor, as Tijuana would San Diego.
    candidates = towns[towns["area"].isin(home_states)] if len(home_states) > 1 else towns
    main_indices: list[int] = []
    while len(candidates) and len(main_indices) < max_count:
        largest = candidates.iloc[0]
        distance_km = compute_distance_km(
            largest.latitude, largest.longitude, candidates.latitude, candidates.longitude
        )
        main_indices.append(_resolve_district(candidates[distance_km <= spacing_km]))
        candidates = candidates[distance_km > spacing_km]
    arrays = _to_arrays(towns.assign(id=towns["geonameid"].map("geonames-{}".format)))
    return arrays | {"area": towns["area"].to_numpy(str), "main": towns.index.isin(main_indices)}


def _resolve_district(neighbors: pd.DataFrame) -> int:
    """Return the index label of the largest of `neighbors`, which is the first, or of the city that it is part of.

    GeoNames gives some districts the population of their whole city, as it does "New South Memphis". Such a city has
    at least DUPLICATE_POPULATION_RATIO times the district's population, and the district's name ends with its name.
    """
    largest = neighbors.iloc[0]
    similar = neighbors[neighbors["population"] >= DUPLICATE_POPULATION_RATIO * largest["population"]]
    is_city = [largest["name"].endswith(f" {name}") for name in similar["name"]]
    return similar.index[np.argmax(is_city)]


def _split_by_region(places: pd.DataFrame, label: str, box: Box, max_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the places inside `box`, of which there must be 1 to `max_count`, and those outside it."""
    is_inside = is_inside_box(box, places["latitude"], places["longitude"])
    if not is_inside.any():
        raise InputError(
            f"{label} has no place inside the region. Check [region] bbox; western longitudes are negative."
        )
    count = is_inside.sum()
    if count > max_count:
        raise InputError(f"{label} has {count:,} places in the region; the limit is {max_count:,}. List fewer.")
    return places[is_inside], places[~is_inside]
