"""Places, zones and boundary lines of a region. Derived data are cached, so most runs import no GIS library."""

from pathlib import Path

import numpy as np
import pandas as pd

from smokecal.configs.errors import ProductWarning
from smokecal.configs.settings import Settings
from smokecal.maps.captions import load_logo
from smokecal.maps.geography.places import find_home_states, load_gazetteer, load_places
from smokecal.maps.geography.zones import check_zones

MAX_NAMED_PLACES = 5


def check_geography(settings: Settings, output_directory: Path) -> list[ProductWarning]:
    """Raise InputError if a file under `[output]` is unusable, and return a warning about places off the region."""
    check_zones(settings, output_directory)
    load_logo(settings)
    outside = load_places(settings, output_directory).outside if settings.output.places else []
    if not outside:
        return []
    names = ", ".join(outside[:MAX_NAMED_PLACES])
    more = f" and {len(outside) - MAX_NAMED_PLACES} more" if len(outside) > MAX_NAMED_PLACES else ""
    return [ProductWarning(f"These places lie outside the region and get no forecast: {names}{more}.")]


def find_outside_jurisdiction(areas: pd.DataFrame, settings: Settings, output_directory: Path) -> np.ndarray:
    """Return a mask of the built-in towns and counties in `areas` that lie outside `find_home_states`."""
    is_outside = np.zeros(len(areas), bool)
    if states := find_home_states(settings.region.bbox):
        if settings.output.places is None:
            towns = load_gazetteer(settings, output_directory)
            is_outside |= (areas.kind == "place") & areas.id.isin(towns.id[~towns.area.isin(states)])
        if settings.output.zones is None:
            is_outside |= (areas.kind == "zone") & ~areas.name.astype(str).str[-2:].isin(states)
    return np.asarray(is_outside)
