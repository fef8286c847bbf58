"""Fire detections and smoke plumes, from real files and a loopback server."""

import logging
import zipfile
from datetime import date, datetime

import geopandas
import pytest
import shapely

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import FireSettings
from smokecal.ingest.fires import FireFeeds, read_detections, read_plumes

HMS = "/pub/FIRE/web/HMS"
POINTS = "        Lon,        Lat, YearDay, Time,       Satellite,           Method, Ecosystem,        FRP\n"
FIRMS = "latitude,longitude,acq_date,acq_time,satellite,confidence,frp\n"
NOON = datetime(2023, 8, 20, 12)


@pytest.fixture
def create_feeds(make_settings, file_server, tmp_path):
    def create_feeds(**keys):
        fires = (FireSettings(mirror=file_server.url, **keys),)
        return FireFeeds(make_settings().model_copy(update={"fires": fires}), tmp_path / "out")

    return create_feeds


def format_hms_points(*rows):
    return POINTS + "".join(
        f"{lon:11.6f},  47.500000, {timestamp},   GOES-EAST,   FDC,  22,  -999.000\n" for lon, timestamp in rows
    )


def test_real_hms_and_firms_files_are_parsed(shared_directory):
    hms = read_detections(shared_directory / "data/formats/hms_fire20230820.txt.gz")
    assert hms.iloc[0].tolist() == [datetime(2023, 8, 20, 6), 41.35022, -123.52593]
    firms = read_detections(shared_directory / "data/formats/firms_viirs.csv")
    assert firms.iloc[0].tolist() == [datetime(2023, 1, 1, 6, 2), 6.55069, 100.24585]
    plumes = read_plumes(shared_directory / "data/formats/hms_smoke20220611.shp")
    assert plumes.iloc[0, :3].tolist() == [datetime(2022, 6, 11, 11, 50), datetime(2022, 6, 11, 14, 50), "light"]
    with pytest.raises(InputError, match="not a file of HMS plumes"):
        read_plumes(shared_directory / "data/formats/firms_viirs.csv")


def test_detections_are_filtered_by_issue_time_and_region(create_feeds, file_server):
    day = HMS + "/Fire_Points/Text/2023/08/hms_fire202308{}.txt"
    file_server.files[day.format(19)] = format_hms_points(
        (-120, "2023231, 0900"), (-121, "2023231, 0901"), (-100, "2023231, 2000")
    )
    fires = create_feeds(source="hms").load_recent(NOON)
    assert (fires.detections["longitude"].tolist(), fires.plumes, fires.warnings) == ([-121], None, ())
    file_server.files[day.format(20)] = format_hms_points((-122, "2023232, 0900"), (-123, "2023232, 0901"))
    assert create_feeds(source="hms").load_recent(NOON).detections["longitude"].tolist() == [-121, -122]


def test_a_failed_feed_gives_none_and_a_warning(create_feeds):
    fires = create_feeds(source="hms").load_recent(NOON)
    assert fires.detections is None
    assert "HTTP 404" in str(fires.warnings[0])


def test_plumes_are_filtered_by_time_and_region(create_feeds, file_server, tmp_path):
    table = {"Start": ["2023232 1500", "2023232 2200"], "End": ["2023232 1800", "2023233 0100"]}
    shapes = [
        shapely.box(-121, 46, -119, 48),
        shapely.MultiPolygon([shapely.box(x, 46, x + 1, 47) for x in (-120, -90)]),
    ]
    geopandas.GeoDataFrame(table | {"Density": ["Heavy", "16.000"]}, geometry=shapes, crs=4326).to_file(
        tmp_path / "a.shp"
    )
    with zipfile.ZipFile(tmp_path / "day.zip", "w") as archive:
        for part in tmp_path.glob("a.*"):
            archive.write(part, part.name)
    file_server.files[HMS + "/Smoke_Polygons/Shapefile/2023/08/hms_smoke20230820.zip"] = tmp_path / "day.zip"
    plumes = create_feeds(source="hms-plumes")
    times = datetime(2023, 8, 20, 20), datetime(2023, 8, 20, 21), datetime(2023, 8, 22, 3)
    assert [plumes.load_recent(time).plumes["density"].tolist() for time in times] == [[], ["heavy"], ["medium"]]
    assert shapely.area(plumes.read_daily_plumes(date(2023, 8, 20))["polygon"]).tolist() == [4, 1]
    assert plumes.read_daily_plumes(date(2023, 8, 21)) is None


def test_firms_key_is_sent_but_never_logged_or_stored(create_feeds, file_server, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.delenv("FIRMS_MAP_KEY", raising=False)
    assert "needs a key" in str(create_feeds(source="firms").load_recent(NOON).warnings[0])
    monkeypatch.setenv("FIRMS_MAP_KEY", "0a1b2csecret")
    day = "/api/area/csv/0a1b2csecret/VIIRS_NOAA20_NRT/-126.856,44.151,-114.844,50.349/1/2023-08-{}"
    file_server.files = {day.format(19): "Invalid MAP_KEY 0a1b2csecret.\n", day.format(20): FIRMS}
    rejected = create_feeds(source="firms").load_recent(NOON)
    assert "FIRMS's key" in str(rejected.warnings[0])
    assert rejected.detections.empty
    file_server.files[day.format(19)] = FIRMS + "47.1,-120.2,2023-08-19,902,N20,n,3.5\n"
    fires = create_feeds(source="firms").load_recent(NOON)
    assert (fires.detections["time"].tolist(), fires.warnings) == ([datetime(2023, 8, 19, 9, 2)], ())
    written = [f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file()]
    settings_repr = repr(FireSettings(source="firms", key="0a1b2csecret"))
    assert "0a1b2c" not in " ".join([*map(str, rejected.warnings), caplog.text, settings_repr, *written])


@pytest.mark.parametrize(
    "keys",
    [
        {"source": "hms", "key": "0a1b2csecret"},
        {"source": "hms", "product": "MODIS_NRT"},
        {"source": "firms", "path": "fires.csv", "product": "MODIS_NRT"},
        {"source": "hms", "path": "fires.txt", "mirror": "copies"},
    ],
)
def test_an_ineffective_fires_key_is_an_error(keys):
    with pytest.raises(ValueError, match="effect"):
        FireSettings(**keys)
