from pathlib import Path
from typing import NamedTuple

import pytest

from smokecal.configs.settings import Settings
from smokecal.maps.issue import Issue
from smokecal.maps.products import write_products
from tests.maps.factories import ISSUE_TIME, add_incidents, make_issue, make_settings

PREVIOUS_OUTLOOK_CSV = (
    "kind,id,name,latitude,longitude,date,category,aqi,pm25,pm25_p05,pm25_p95,"
    "p_good,p_moderate,p_sensitive,p_unhealthy,p_very_unhealthy,p_hazardous\n"
    "monitor,007,Wenatchee-Fifth St,47.42,-120.32,2015-08-21,Moderate,72,20.5,10,30,0,1,0,0,0,0\n"
)


class PublishedIssue(NamedTuple):
    settings: Settings
    issue: Issue
    directory: Path


@pytest.fixture(scope="session")
def output_directory(tmp_path_factory):
    """An output directory that tests share, so that the geography is derived once."""
    return tmp_path_factory.mktemp("output")


@pytest.fixture(scope="session")
def published_issue(output_directory):
    """An issue with `add_incidents`, and all of its products."""
    settings = make_settings(
        output_directory,
        note="Wind shift <b>tonight</b>, $5 $6",
        credit="Thanks, Valley Air.",
        gis=["geotiff", "geojson", "kmz"],
        draws=100,
    )
    issue = add_incidents(make_issue(settings, models={"hrrr": ISSUE_TIME}))
    (output_directory / "2015082100").mkdir()
    (output_directory / "2015082100/outlook.csv").write_text(PREVIOUS_OUTLOOK_CSV)
    write_products(issue, settings, output_directory / "2015082300", maps=True)
    return PublishedIssue(settings, issue, output_directory / "2015082300")
