import re
import shutil
import subprocess
from dataclasses import replace
from datetime import date
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor
lazy from scipy.interpolate import RegularGridInterpolator

from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.maps import scales
from smokecal.maps.aqi import PALETTES, get_label_colors
from smokecal.maps.images.panel import SHADE_COUNT, MapLayer, load_font, wrap_text
from smokecal.maps.images.pdf import write_pdfs
from smokecal.maps.images.render import CAUTION_COLOR, MapRenderer
from smokecal.maps.issue import Edit
from smokecal.maps.outlook.products import ForecastProducts
from tests.maps.factories import KITTITAS_ID, make_issue, make_settings

STANDARD_COLORS = PALETTES["standard"]


def count_pixels(image, color):
    return sum(count for count, rgb in image.convert("RGB").getcolors() if rgb == ImageColor.getrgb(color))


def extract_text(path, *options):
    if not shutil.which("pdftotext"):
        pytest.skip("needs Poppler's pdftotext")
    result = subprocess.run(["pdftotext", *options, path, "-"], capture_output=True, text=True, check=True)
    return " ".join(result.stdout.split())


def assert_inside_margins(path):
    boxes = re.findall(r'<word xMin="(.*?)" yMin="(.*?)" xMax="(.*?)" yMax="(.*?)"', extract_text(path, "-bbox"))
    left, top, right, bottom = np.array(boxes, float).T
    assert min(left.min(), top.min()) > 28
    assert right.max() < 612 - 34
    assert bottom.max() < 792 - 34


@pytest.fixture(scope="module")
def renderer(published_issue, output_directory):
    return MapRenderer(ForecastProducts(published_issue.issue, published_issue.settings, output_directory))


@pytest.mark.slow
def test_every_image_kind_is_written(published_issue, renderer):
    directory = published_issue.directory / "maps"
    expected = {"hourly": 5, "daily": 3, "daily_probability": 3, "probability": 3, "uncertainty": 3, "difference": 3}
    assert {kind: len(list(directory.glob(f"{kind}_2*.png"))) for kind in expected} == expected
    with Image.open(directory / "animation.gif") as animation:
        assert animation.n_frames == 25
        animation.seek(18)
        expected_frame = next(islice(renderer.render_animation(), 18, None))
        np.testing.assert_array_equal(animation.convert("RGB"), expected_frame.convert("RGB"))
    assert len(re.findall(rb"/Type /Page\b", (directory / "outlook.pdf").read_bytes())) == 1


@pytest.mark.slow
def test_pdf_starts_with_the_worst_air_and_lists_the_largest_cities(published_issue):
    path = published_issue.directory / "maps/outlook.pdf"
    text = extract_text(path, "-raw")
    expected_in_order = [
        "Worst air: Ellensburg, today. Hazardous, AQI 301.",
        "read 600 µg/m³ at Saturday 5 pm",
        "Wind shift <b>tonight</b>, $5 $6",
        "Seattle, Sun 23 Aug: Unhealthy. East wind",
        "Beyond the box has been silent since Sat 22 Aug 2015, 8 am PDT",
        "hrrr, run of 2015-08-23 00Z",
        "AirNow",
        "Thanks, Valley Air.",
    ]
    positions = [text.index(phrase) for phrase in expected_in_order]
    assert positions == sorted(positions)
    for phrase in ("Likely to worsen by Saturday", "Largest cities", "Tacoma", "Everett", "Yakima"):
        assert phrase in text
    spanish = extract_text(path.with_name("outlook.es.pdf"))
    assert "Insalubre para grupos sensibles" in spanish
    assert "traducción automática" in spanish
    assert_inside_margins(path)
    assert_inside_margins(path.with_name("outlook.es.pdf"))


@pytest.mark.slow
def test_pdf_keeps_a_long_note_and_every_reason(renderer, tmp_path, output_directory):
    Image.new("RGB", (900, 200), "navy").save(tmp_path / "logo.jpg")
    note = f"{'WIDE WORDS ' * 150}{'W' * 300} last words"
    settings = make_settings(tmp_path, note=note, agency="W" * 80, logo="logo.jpg", languages=["en"], draws=50)
    places = renderer.products.outlook.rank_areas("place")[:20]
    edits = [
        Edit(place.id, date(2015, 8, 22 + index % 5), "Unhealthy", f"{'Stagnant air. ' * 33}End {index}.", "place")
        for index, place in enumerate(places)
    ]
    issue = replace(make_issue(settings, mode="monitors only", simulated=True), edits=tuple(edits), note=note)
    write_pdfs(MapRenderer(ForecastProducts(issue, settings, output_directory)), tmp_path)
    text = extract_text(tmp_path / "outlook.pdf", "-raw")
    assert text.replace(" ", "").count(note.replace(" ", "")) == 2
    assert [edit.reason for edit in edits if edit.reason not in text] == []
    assert "Tacoma" in extract_text(tmp_path / "outlook.pdf", "-l", "1")
    assert_inside_margins(tmp_path / "outlook.pdf")


@given(st.text("Wil. \n", max_size=80), st.integers(30, 300))
def test_wrap_text_keeps_every_character_within_the_width(text, width):
    lines = wrap_text(text, width, load_font(14).getlength)
    assert "".join("".join(lines).split()) == "".join(text.split())
    assert all(load_font(14).getlength(line) <= width + 1 for line in lines)


@pytest.mark.slow
def test_edited_zone_is_colored_on_its_day_only(published_issue):
    today, tomorrow = (Image.open(published_issue.directory / f"maps/daily_2015-08-{day}.png") for day in (22, 23))
    assert count_pixels(today, STANDARD_COLORS[5]) > count_pixels(tomorrow, STANDARD_COLORS[5]) + 30_000


def test_label_colors_have_a_contrast_ratio_of_4_5():
    def compute_luminance(color):
        channels = np.array(ImageColor.getrgb(color)) / 255
        linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722]

    for palette in PALETTES:
        for pair in get_label_colors(palette):
            dark, light = sorted(compute_luminance(color) + 0.05 for color in pair)
            assert light / dark >= 4.5


@pytest.mark.slow
def test_projection_preserves_cell_positions_and_distances(renderer):
    panel = renderer.panel
    grid = renderer.issue.grid
    field = np.zeros(grid.pm25_raw.shape[1:])
    field[20, 7] = 1
    scale = scales.ColorScale("", (0.5,), ("#FFFFFF", "#FF0000"), ("", ""))
    rows, columns = np.nonzero(panel.render(scale, MapLayer(field)) // SHADE_COUNT == 1)
    expected = panel.to_pixels([[grid.lon[7], grid.lat[20]]])[0]
    np.testing.assert_allclose([columns.mean() + 0.5, rows.mean() + 0.5], expected, atol=0.6)
    origin, north, east = panel.to_pixels([[-121, 47], [-121, 48], [-120, 47]])
    assert north[1] < origin[1] and east[0] > origin[0]
    expected_ratio = compute_distance_km(47, -121, 47, -120) / compute_distance_km(47, -121, 48, -121)
    assert np.hypot(*(east - origin)) / np.hypot(*(north - origin)) == pytest.approx(expected_ratio, rel=0.01)


@pytest.mark.slow
def test_pixels_have_the_class_of_the_bilinearly_interpolated_field(renderer):
    grid = renderer.issue.cells
    rng = np.random.default_rng(0)
    field = rng.uniform(0, 6, grid.shape)
    points = rng.uniform([grid.lon[0], grid.lat[0]], [grid.lon[-1], grid.lat[-1]], (2000, 2))
    values = RegularGridInterpolator((grid.lat, grid.lon), field)(points[:, ::-1])
    is_far_from_break = np.abs(values[:, None] - renderer.aqi_scale.breaks).min(axis=1) > 0.3  # a pixel's change
    columns, rows = renderer.panel.to_pixels(points[is_far_from_break]).astype(int).T
    classes = renderer.panel.render(renderer.aqi_scale, MapLayer(field))[rows, columns] // SHADE_COUNT
    np.testing.assert_array_equal(classes, np.digitize(values[is_far_from_break], renderer.aqi_scale.breaks))


@pytest.mark.slow
def test_hourly_maps_show_the_plume_until_it_ends(published_issue):
    directory = published_issue.directory / "maps"
    smoky, clear = (Image.open(directory / f"hourly_{hour}.png") for hour in ("2015082400", "2015082412"))
    assert count_pixels(smoky, STANDARD_COLORS[4]) > count_pixels(clear, STANDARD_COLORS[4]) + 5000
    assert count_pixels(smoky, CAUTION_COLOR) == 0


@pytest.mark.slow
def test_images_show_cautions_hatching_gaps_and_the_palette(output_directory):
    settings = make_settings(output_directory, palette="assist", picture_every=1)
    issue = make_issue(settings, hours=2, simulated=True)
    issue.grid.log_quantile[2, 1] += 1
    issue.grid.pm25_raw[1, 3:] = np.nan
    renderer = MapRenderer(ForecastProducts(issue, settings, output_directory))
    for kind in ("hourly", "daily", "probability", "uncertainty", "difference"):
        assert min(count_pixels(image, CAUTION_COLOR) for _, image in getattr(renderer, f"render_{kind}")()) > 10_000
    (_, narrow), (_, wide) = renderer.render_hourly()
    assert count_pixels(wide, scales.NO_DATA_COLOR) > 300_000
    assert count_pixels(narrow, STANDARD_COLORS[0]) == 0
    right_half = (narrow.width // 2, 0, narrow.width, narrow.height)
    green_counts = [count_pixels(image.crop(right_half), PALETTES["assist"][0]) for image in (narrow, wide)]
    assert 0.5 < green_counts[1] / green_counts[0] < 0.85


@pytest.mark.slow
def test_no_raw_panel_or_difference_map_without_a_raw_forecast(output_directory):
    settings = make_settings(output_directory)
    issue = make_issue(settings, hours=2, mode="monitors only")
    issue.grid.pm25_raw[:] = np.nan
    edit = Edit(KITTITAS_ID, date(2015, 8, 25), "Hazardous", "New fire", "zone")
    renderer = MapRenderer(ForecastProducts(replace(issue, edits=(edit,)), settings, output_directory))
    ((_, hourly),) = renderer.render_hourly()
    assert hourly.width < 1.2 * renderer.panel.width
    assert count_pixels(hourly, scales.NO_DATA_COLOR) < 1000
    assert list(renderer.render_difference()) == []

    daily = dict(renderer.render_daily())
    assert list(daily) == ["daily_2015-08-22", "daily_2015-08-25"]
    assert count_pixels(daily["daily_2015-08-25"], STANDARD_COLORS[5]) > 30_000
    assert count_pixels(daily["daily_2015-08-25"], STANDARD_COLORS[0]) < 4000  # the legend alone
