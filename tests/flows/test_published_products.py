"""Products of a real cycle, with the model's sampler and the fire feeds."""

from unittest import mock

import numpy as np
import pandas as pd
import shapely
from scipy import stats
lazy import geopandas

from smokecal.flows import cycle
from smokecal.ingest.health_check import check_feeds
from smokecal.maps.aqi import AQI_TABLES, CATEGORIES
from smokecal.maps.outlook.products import ForecastProducts


def test_tables_agree_with_maps_and_draws_are_distinct(issued_case):
    with mock.patch.object(cycle, "write_products", wraps=cycle.write_products) as writer:
        issued_case.run("2024-08-05T07")
    issue, settings, _ = writer.call_args.args
    products = ForecastProducts(issue, settings, issued_case.output_directory)
    for joint in (False, True):
        ranks = products.grid.paths.sample_ranks(np.array([0, 50]), 400, joint=joint).to_numpy()
        assert len(np.unique(ranks[:, :, 0].round(4), axis=1).T) == 400
        assert stats.kstest(ranks[-1, :, 1], "norm").statistic < 0.1

    outlook = pd.read_csv(issued_case.output_directory / "2024080507/outlook.csv").query(
        "kind == 'place' and hours_observed == 0"
    )
    assert outlook.category.tolist() == [CATEGORIES[category] for category in AQI_TABLES["2024"].classify(outlook.pm25)]
    days = products.daily_grid.pm25_daily
    mapped = [
        float(days.sel(day=row.date).sel(lat=row.latitude, lon=row.longitude, method="nearest"))
        for row in outlook.itertuples()
    ]
    assert len(mapped) > 10
    np.testing.assert_allclose(outlook.pm25, mapped, rtol=0.08, atol=0.2)


def test_issue_has_only_the_fires_and_plumes_before_its_time(issued_case):
    west, south, east, north = box = issued_case.settings.region.bbox
    rows = [f"{(south + north) / 2},{(west + east) / 2},2024-08-05,{time}" for time in ("0200", "0600")]
    (issued_case.directory / "firms.csv").write_text("\n".join(["latitude,longitude,acq_date,acq_time", *rows]))
    plume = {"Start": ["2024217 2000"], "End": ["2024217 2300"], "Density": ["Heavy"]}
    geopandas.GeoDataFrame(plume, geometry=[shapely.box(*box)], crs=4326).to_file(issued_case.directory / "plumes.shp")
    for source, path in (("firms", "firms.csv"), ("hms-plumes", "plumes.shp"), ("hms", "absent.txt")):
        issued_case.append_to_config(f'[[fires]]\nsource = "{source}"\npath = "{path}"')
    with mock.patch.object(cycle, "write_products", wraps=cycle.write_products) as writer:
        manifest = issued_case.run("2024-08-05T07")
    issue = writer.call_args.args[0]
    assert issue.fires["time"].tolist() == [pd.Timestamp("2024-08-05 02:00")]
    assert [(plume.density, plume.outline.shape) for plume in issue.plumes] == [("heavy", (5, 2))]
    assert manifest.mode == "normal"
    assert any("absent.txt" in warning for warning in manifest.warnings)
    feed_statuses = check_feeds(issued_case.settings, pd.Timestamp("2024-08-05T07")).feeds[-3:]
    assert [(feed.summary[:8], len(feed.problems)) for feed in feed_statuses] == [
        ("1 detect", 0),
        ("1 plumes", 0),
        ("nothing", 1),
    ]
