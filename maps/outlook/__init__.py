"""The official outlook of an issue: its types, how it is computed, and how it is stored."""

from smokecal.maps.outlook.official import (
    OUTLOOK_GEOJSON,
    OUTLOOK_JSON,
    OUTLOOK_SCHEMA,
    AppliedEdit,
    AreaOutlook,
    CurrentConditions,
    DayOutlook,
    DayVerification,
    ModelDay,
    OfficialOutlook,
    TrendEvent,
    read_outlook,
)

__all__ = [
    "OUTLOOK_GEOJSON",
    "OUTLOOK_JSON",
    "OUTLOOK_SCHEMA",
    "AppliedEdit",
    "AreaOutlook",
    "CurrentConditions",
    "DayOutlook",
    "DayVerification",
    "ModelDay",
    "OfficialOutlook",
    "TrendEvent",
    "read_outlook",
]
