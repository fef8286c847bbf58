"""The public page and the embeddable card in Chromium, opened from a directory."""

import re
import shutil
from dataclasses import replace
from datetime import UTC, date, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
lazy from axe_playwright_python.sync_playwright import Axe
lazy from playwright.sync_api import expect

from smokecal.ingest.common.executors import run_in_threads
from smokecal.maps.front_page import write_front_page
from smokecal.maps.geography.places import load_towns
from smokecal.maps.issue import Edit
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.page.payload import PagePayload
from smokecal.maps.page.rendering import write_page
from tests.maps import factories
from tests.maps.factories import (
    ISSUE_TIME,
    WENATCHEE_ID,
    add_incidents,
    make_issue,
    make_settings,
    set_forecast,
    set_readings,
)

pytestmark = [pytest.mark.browser, pytest.mark.slow]

WASHINGTON = (-124.8, 45.5, -116.9, 49.0)
SPOKANE_COUNTY_ID = "53063"
HOSTILE_NAME = "<script>window.hacked=1</script>"
ONE_HOUR_AFTER_ISSUE = datetime(2015, 8, 23, 1, tzinfo=UTC)
TILED_NOW = datetime(2015, 8, 23, 6, 40, tzinfo=UTC)
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
LAPTOP = {"viewport": {"width": 1366, "height": 768}}
SKILL_COLUMNS = ["count", "correct_count", "persistence_correct_count", "event_count", "missed_count"]


def write_issue_page(issue, settings, directory, output_directory):
    """Write only the page and the card of `issue`, and return its products."""
    directory.mkdir(exist_ok=True)
    products = ForecastProducts(issue, settings, output_directory)
    payload = PagePayload(products, directory)
    run_in_threads(*payload.list_tasks())
    write_page(payload)
    return products


@pytest.fixture(scope="module", autouse=True)
def set_assertion_timeout():
    expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def state_products(tmp_path_factory):
    """Washington on Saturday at 5 pm, forecast to Monday 7 am standard time, with a monitor 3 km from most towns.

    Victoria, in Canada, has the worst air. Omak has smoke with a wide interval. Wenatchee's monitor fell from 104 to 30
    in the last hour.
    """
    root = tmp_path_factory.mktemp("state")
    Image.new("RGB", (120, 60), "teal").save(root / "logo.png")
    links = [{"title": "Shelters <b>", "url": "https://example.org/shelters?a=1&b=2"}]
    branding = {"agency": "Valley Air", "agency_url": "https://example.org/", "logo": "logo.png", "links": links}
    settings = make_settings(root, WASHINGTON, draws=50, **branding)
    towns = load_towns(settings, root).query("name not in ('Victoria', 'Omak', 'Wenatchee', 'Yakima', 'Seattle')")
    sites = towns.assign(
        name=towns.name + " monitor", longitude=towns.longitude + 0.04, **{"class": "reference"}
    ).set_index("site " + towns.id)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(factories, "SITES", pd.concat([factories.SITES, sites[factories.SITES.columns]]))
        issue = make_issue(settings, hours=40)
    for grid in (issue.grid, issue.hindcast):
        set_forecast(grid, 900, lat=slice(48.3, 48.6), lon=slice(-123.6, -123.2))
        set_forecast(grid, 45, sd=1.5, lat=slice(48.3, 48.5), lon=slice(-119.7, -119.3))
    issue = set_readings(issue, "007", ISSUE_TIME, 30)
    edits = (
        Edit(SPOKANE_COUNTY_ID, date(2015, 8, 22), "Unhealthy", "New fire at <i>Deer Park</i>", "zone"),
        Edit(WENATCHEE_ID, date(2015, 8, 23), "Hazardous", "Inversion", "place", aqi=333),
        Edit(WENATCHEE_ID, date(2015, 8, 25), "Moderate", "Cold front", "place"),
    )
    raw_forecasts = {"hrrr": issue.grid.pm25_raw, "rrfs": issue.grid.pm25_raw / 4}
    skill = pd.DataFrame([[600, 480, 420, 50, 7]], ["1-6 h"], SKILL_COLUMNS)
    issue = replace(issue, edits=edits, raw_forecasts=raw_forecasts, skill=skill)
    return write_issue_page(issue, settings, root / "2015082300", root)


@pytest.fixture
def open_page(chromium, state_products):
    """Return a function that opens a page. Afterwards, check that no page logged an error or used the network."""
    errors = []
    pages = []

    def open_url(path="index.html", fragment="", now=ONE_HOUR_AFTER_ISSUE, **options):
        page = chromium.new_page(**options)
        pages.append(page)
        page.clock.set_fixed_time(now)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto((state_products.output_directory / "2015082300" / path).as_uri() + fragment)
        if page.locator("#map").count() and options.get("java_script_enabled", True):
            wait_for_map(page)
        return page

    yield open_url
    for page in pages:
        page.close()
    assert errors == []


def wait_for_map(page):
    page.wait_for_selector("#map[aria-busy=false]")


def evaluate_map(page, expression):
    """Return `expression`, in which `map` and `forecast` are the page's objects."""
    wait_for_map(page)
    return page.evaluate(f"import('smokecal/page.js').then(({{ map, forecast }}) => {expression})")


def get_pixel(page, latitude, longitude):
    return evaluate_map(page, f"map.projection.toPixel({{ latitude: {latitude}, longitude: {longitude} }})")


def get_color(page, latitude, longitude):
    pixel = get_pixel(page, latitude, longitude)
    return evaluate_map(page, f"[...map.canvas.getContext('2d').getImageData({pixel['x']}, {pixel['y']}, 1, 1).data]")


def search_place(page, query, expected_name):
    page.fill("#search", query)
    page.press("#search", "Enter")
    expect(page.locator("#name")).to_have_text(expected_name)


def assert_accessible(page):
    results = Axe().run(page)
    assert results.violations_count == 0, results.generate_report()


def test_first_phone_screen_has_aqi_days_advice_and_map_in_order(open_page):
    page = open_page(**PHONE)
    search_place(page, "leavenworth", "Leavenworth, WA")
    boxes = [page.locator(f"#{id}").bounding_box() for id in ("name", "current", "days", "trend", "advice", "map")]
    assert [box["y"] for box in boxes] == sorted(box["y"] for box in boxes)
    assert boxes[-1]["y"] < 844 - 250
    expect(page.locator("#days button")).to_contain_text(["Today", "Tomorrow", "Monday", "Tuesday"])
    expect(page.locator("#summary")).not_to_contain_text("µg/m³", use_inner_text=True)
    for topic, advice in {"Masks": "N95", "Indoor air": "HEPA", "Schools": "indoors", "Outdoor work": "N95"}.items():
        page.get_by_role("button", name=topic).tap()
        expect(page.locator("#topic-advice")).to_contain_text(advice)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    small_targets = """(elements) => elements.filter((element) => {
        const { width, height } = (element.closest("label") ?? element).getBoundingClientRect();
        return element.checkVisibility() && Math.min(width, height) < 44;
    }).map((element) => element.outerHTML)"""
    assert page.eval_on_selector_all("button, input, select, a, summary", small_targets) == []
    assert_accessible(page)


def test_current_aqi_is_the_nowcast_and_concentrations_are_one_tap_away(open_page, state_products):
    page = open_page(fragment=f"#place=place:{WENATCHEE_ID}", **PHONE)
    # With weights 0.5^k, 30 after 11 hours of 104 gives 66.9 ug/m3, or AQI 159. The last hour alone is Moderate.
    expect(page.locator("#current")).to_have_text(re.compile(r"159 AQI\s+Now · measured Unhealthy"))
    page.tap("#current")
    expect(page.locator("#details")).to_contain_text(re.compile(r"66\.9 µg/m³.*Measured at Wenatchee-Fifth St"))
    today = state_products.outlook.get_area("place", WENATCHEE_ID).days[0]
    expect(page.locator("#day-0 b")).to_have_text(str(today.aqi))
    page.tap("#day-0")
    displayed = re.search(r"averaging ([\d.]+) µg/m³, 90% range (\d+)\sto\s(\d+)", page.inner_text("#details")).groups()
    expected = [today.model.pm25, today.model.pm25_p05, today.model.pm25_p95]
    assert list(map(float, displayed)) == pytest.approx(expected, abs=0.51)


@pytest.mark.parametrize("device", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_clicking_each_monitor_selects_it_and_each_label_its_town(open_page, device):
    page = open_page(**device)
    page.click("#zoom [value=reset]")
    markers = evaluate_map(page, "map.targets.markers.map(({ location, x, y }) => [location.name, x, y])")
    hits = evaluate_map(page, "map.targets.markers.map((marker) => map.findLocationAt(marker).name)")
    assert len(markers) > 35
    assert hits == [name for name, *_ in markers]
    for name, x, y in markers[::8]:
        page.click("#map", position={"x": x, "y": y})
        expect(page.locator("#name")).to_have_text(name)
        expect(page.locator("#readout")).to_be_in_viewport()
    for index in range(3):
        label = evaluate_map(page, f"map.targets.labels[{index}]")
        page.click("#map", position={"x": (label["left"] + label["right"]) / 2, "y": label["top"] + 7})
        expect(page.locator("#name")).to_have_text(label["location"]["fullName"])


def test_address_restores_the_view_and_only_places_add_history(open_page):
    page = open_page(**LAPTOP)
    search_place(page, "cashmere", "Cashmere, WA")
    history_length = page.evaluate("history.length")
    page.click("#zoom [value=in]")
    page.click("#zoom [value=in]")
    page.get_by_role("button", name="Hourly").click()
    page.select_option("#layer", "probability")
    for _ in range(5):
        page.press("#lead", "ArrowRight")
    page.wait_for_url(re.compile("hour=2015082305"))
    assert page.evaluate("history.length") == history_length
    view = evaluate_map(page, "map.view")
    assert view["zoom"] == pytest.approx(1.6**2)

    shared_page = open_page(fragment="#" + page.url.partition("#")[2], **LAPTOP)
    page.reload()
    for restored_page in (page, shared_page):
        assert evaluate_map(restored_page, "map.view") == pytest.approx(view, abs=0.01)
        expect(restored_page.locator("#readout")).to_have_text("Cashmere, WA >95% chance of 35.5 µg/m³ or more")
        expect(restored_page.locator("#legend-title")).to_contain_text("Sat 22 Aug, 9 pm to 10 pm PDT")
    search_place(page, "Forks", "Forks, WA")
    page.go_back()
    expect(page.locator("#name")).to_have_text("Cashmere, WA")
    assert evaluate_map(page, "map.view") == pytest.approx(view, abs=0.01)


def test_search_accepts_state_names_and_prefers_towns(open_page):
    page = open_page(**PHONE)
    search_place(page, "Twisp, Washington", "Twisp, WA")
    search_place(page, "mt vernon wa", "Mount Vernon, WA")
    search_place(page, "spokane", "Spokane, WA")
    search_place(page, "spokane county", "Spokane County, WA")
    page.fill("#search", "Nespelem")
    page.press("#search", "Enter")
    expect(page.locator("#search-status")).to_contain_text("Tap the spot on the map")


def test_trend_states_a_clearing_time_or_its_uncertainty(open_page):
    page = open_page()
    search_place(page, "Cashmere", "Cashmere, WA")
    expect(page.locator("#trend")).to_have_text(re.compile(r"^Likely to \w+ by Sunday [56] pm\.$"))
    town_trend = page.inner_text("#trend")
    page.evaluate("location.hash = 'place=point:47.5,-120.48'")  # the cell of Cashmere
    expect(page.locator("#name")).to_contain_text("Near ")
    expect(page.locator("#trend")).to_have_text(town_trend)
    search_place(page, "Omak", "Omak, WA")
    expect(page.locator("#trend")).to_contain_text("too uncertain to say")


def test_invalid_address_falls_back_to_the_default_place_in_the_agency_state(open_page, state_products):
    assert state_products.outlook.rank_areas("place")[0].name == "Victoria"
    page = open_page(fragment="#place=point:NaN,9&view=x,1&day=0&hour=1&layer=constructor&lang=xx")
    expect(page.locator("#name")).to_have_text("Wenatchee, WA")
    expect(page.locator("#table tbody th").first).to_have_text("Wenatchee")


def test_legend_and_focus_are_visible_on_a_laptop(open_page):
    page = open_page(**LAPTOP)
    page.get_by_role("button", name="Hourly").click()
    expected_readouts = {"Raw hrrr": "in the raw model", "Chance": ">95%", "Uncertainty": "1.6 times"}
    for layer, readout in expected_readouts.items():
        page.select_option("#layer", label=layer)
        expect(page.locator("#readout")).to_contain_text(readout)
        for selector in ("#layer", "#legend", "#map", "#symbols"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)

    page.focus("#search")
    page.keyboard.type("spokane")
    page.keyboard.press("ArrowDown")
    second_result = page.inner_text("#results [aria-selected=true]")
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text(re.compile(f"^{second_result.splitlines()[0]}"))
    page.locator("#table tbody button").last.press("Enter")
    expect(page.locator("#name")).to_be_focused()
    expect(page.locator("#name")).to_be_in_viewport()
    expect(page.locator("#name")).to_have_css("outline-style", "solid")
    for key in ("+", "ArrowUp", "ArrowUp", "Enter"):
        page.press("#map", key)
    expect(page.locator("#map")).to_have_css("outline-style", "solid")
    assert page.inner_text("#readout b") == page.inner_text("#name")
    assert_accessible(page)


def test_day_with_seven_hours_has_no_category_and_edit_past_the_horizon_has_one(open_page):
    page = open_page(fragment=f"#place=place:{WENATCHEE_ID}")
    expect(page.locator("#day-2")).to_have_text(re.compile("Monday . No forecast"))
    expect(page.locator("#day-2 .chip")).to_have_class("chip unknown")
    expect(page.locator("#day-3")).to_have_text("Tuesday 75 Moderate")


def test_edits_apply_to_towns_tapped_points_and_the_reader_position(open_page):
    position = {"latitude": 47.43, "longitude": -120.33}
    page = open_page(geolocation=position, permissions=["geolocation"], **LAPTOP)
    county_notice = "The forecaster expects Unhealthy in Spokane County, WA on Sat 22 Aug. New fire at <i>Deer Park</i>"

    def assert_county_edit():
        expect(page.locator("#day-0")).to_have_text("Today 151 Unhealthy")
        expect(page.locator("#card-notices")).to_have_text(county_notice)
        expect(page.locator("#advice-summary")).to_contain_text("Everyone should")
        expect(page.locator("#trend")).to_be_hidden()

    for town in ("Spokane", "Fairfield"):  # one in the outlook's tables, and one only in the gazetteer
        search_place(page, town, f"{town}, WA")
        assert_county_edit()
    page.click("#period-0")
    red, green, *_ = get_color(page, 47.35, -117.6)
    assert red > 2 * green
    page.click("#map", position=get_pixel(page, 47.35, -117.6))
    expect(page.locator("#kind")).to_contain_text("°N")
    assert_county_edit()

    page.get_by_role("button", name="Near me").click()
    expect(page.locator("#name")).to_contain_text("Near Wenatchee")
    expect(page.locator("#day-1")).to_have_text("Tomorrow 333 Hazardous")
    expect(page.locator("#card-notices")).to_contain_text("Hazardous in Wenatchee on Sun 23 Aug. Inversion")
    page.context.set_geolocation({"latitude": 40, "longitude": -100})
    page.get_by_role("button", name="Near me").click()
    expect(page.locator("#search-status")).to_contain_text("could not be located")


def test_hourly_values_chart_and_skill_match_the_issue(open_page, state_products):
    page = open_page(fragment="#place=point:47.26,-120.24&layer=calibrated")
    raw = float(state_products.issue.grid.pm25_raw.sel(lat=47.26, lon=-120.24, time=ISSUE_TIME))
    for layer, expected, tolerance in (("calibrated", 4 + raw, 0.015), ("raw:rrfs", raw / 4, 0.06)):
        page.select_option("#layer", layer)
        expect(page.locator("#readout")).to_contain_text("raw model" if "raw" in layer else "90% range")
        displayed = re.search(r"([\d.]+) µg/m³", page.inner_text("#readout"))[1]
        assert float(displayed) == pytest.approx(expected, rel=tolerance)
    expect(page.locator("#chart circle")).to_have_count(49)
    expect(page.locator("#chart li")).to_contain_text(["Raw hrrr", "Raw rrfs", "Wenatchee-Fifth St, 19 km away"])
    expect(page.locator("#skill")).to_contain_text(re.compile("right category 80%.*70%.*missed 7 of the 50 hours"))
    page.click("#play")
    expect(page.locator("#lead")).not_to_have_value("0")


def test_wheel_and_one_finger_scroll_the_page_and_dragging_pans(open_page):
    page = open_page(**LAPTOP)
    pixel = get_pixel(page, 47.0, -120.0)
    page.hover("#map", position=pixel)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_url(re.compile("view="))
    box = page.locator("#map").bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + pixel["x"] + 20, box["y"] + pixel["y"])
    page.mouse.up()
    assert get_pixel(page, 47.0, -120.0)["x"] == pytest.approx(pixel["x"] + 20, abs=1.5)
    page.mouse.wheel(0, 100)
    page.wait_for_function("() => scrollY > 0")
    assert evaluate_map(page, "map.view.zoom") == 1.25

    page = open_page(**PHONE)
    session = page.context.new_cdp_session(page)
    for step, event_type in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        points = [] if event_type == "touchEnd" else [{"x": 200, "y": 830 - 30 * step}]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    page.wait_for_function("() => scrollY > 80")


def test_logo_links_and_spanish(open_page):
    page = open_page(**PHONE)
    logo = page.get_by_role("img", name="Valley Air")
    assert logo.evaluate("(image) => [image.naturalWidth / image.naturalHeight, image.parentNode.href]") == [
        2,
        "https://example.org/",
    ]
    expect(page.get_by_role("link", name="Shelters <b>")).to_have_attribute(
        "href", "https://example.org/shelters?a=1&b=2"
    )
    page.tap("#language")
    expect(page.locator("html")).to_have_attribute("lang", "es")
    expect(page.locator("#summary")).to_contain_text(re.compile("Ahora.*Insalubre.*Hoy.*Mañana.*Mascarillas", re.S))
    expect(page.locator("#translated")).to_contain_text("traducción automática")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_embed_code_shows_the_card_in_another_site(open_page, state_products, tmp_path):
    root = state_products.output_directory
    shutil.copytree(root / "2015082300", root / "latest", dirs_exist_ok=True)
    page = open_page()
    search_place(page, "Twisp", "Twisp, WA")
    current = page.text_content("#current")
    (tmp_path / "agency.html").write_text(f"<!doctype html>{page.input_value('#embed-code')}", "utf-8")
    card = open_page(tmp_path / "agency.html").frame_locator("iframe")
    expect(card.locator("#name")).to_have_text("Twisp, WA")
    expect(card.locator("#current")).to_have_text(current)
    expect(card.locator("#full-forecast")).to_be_in_viewport(ratio=1)
    assert (
        card.locator("#full-forecast").evaluate("(link) => link.href").startswith(f"{root.as_uri()}/index.html#place")
    )

    page = open_page("card.html", "#place=Spokane&lang=es", **PHONE)
    expect(page.locator("#day-0")).to_have_text("Hoy 151 Insalubre")
    assert_accessible(page)
    page.evaluate("location.hash = 'place=Atlantis'")
    expect(page.locator("#unknown-place")).to_contain_text("no place named “Atlantis”")
    expect(page.locator("#current")).to_be_hidden()


def test_page_without_javascript_has_a_table(open_page):
    page = open_page(java_script_enabled=False)
    expect(page.locator("tr", has_text="Spokane County").locator("td").first).to_have_text("151 Unhealthy")


def test_today_follows_the_reader_clock(open_page):
    page = open_page(fragment=f"#place=place:{WENATCHEE_ID}", now=datetime(2015, 8, 23, 7, 5, tzinfo=UTC))
    expect(page.locator("#days button").first).to_have_text("Today 333 Hazardous")
    expect(page.locator("#advice-summary")).to_contain_text("Everyone should stay indoors")
    expect(page.locator("#stale")).to_contain_text("issued 7 hours ago")
    expect(page.locator("#current")).to_contain_text("At issue")
    page = open_page(now=datetime(2016, 1, 1, tzinfo=UTC))
    expect(page.locator("#days button")).to_contain_text(["Saturday", "Sunday"])


def test_midnight_issue_starts_with_the_new_day(open_page, output_directory, tmp_path):
    settings = make_settings(output_directory, draws=50)
    issue = make_issue(settings, hours=26, issue_time=pd.Timestamp("2015-08-23T07"))  # midnight, daylight time
    write_issue_page(issue, settings, tmp_path, output_directory)
    page = open_page(tmp_path / "index.html", now=datetime(2015, 8, 23, 7, 40, tzinfo=UTC))
    page.locator("#days button", has_text="Today").click()
    expect(page.locator("#details")).to_contain_text("Sun 23 Aug")


def test_forecast_from_monitors_alone_states_its_limits(open_page, output_directory, tmp_path):
    settings = make_settings(output_directory, draws=50)
    issue = make_issue(settings, hours=3, mode="monitors only", simulated=True)
    issue.grid.pm25_raw[:] = np.nan
    write_issue_page(issue, settings, tmp_path, output_directory)
    page = open_page(tmp_path / "index.html", "#layer=calibrated&place=Tacoma")
    expect(page.locator("#name")).to_have_text("Tacoma, WA")
    expect(page.locator("#cautions p")).to_contain_text(["Simulated", "cannot foresee new smoke"])
    expect(page.locator("#trend")).to_have_text(re.compile("^Based on monitors alone"))
    expect(page.locator("#layer option")).to_have_text(["Forecast", "Chance", "Uncertainty"])
    expect(page.locator("#chart .raw")).to_have_count(0)
    red, green, blue, _ = get_color(page, 47.3, -120.35)  # the plume is purple
    assert min(red, blue) > green + 40


def test_unconfirmed_readings_and_user_text_are_displayed_as_text(open_page, published_issue):
    page = open_page(published_issue.directory / "index.html", **PHONE)
    search_place(page, "Yakima", "Yakima, WA")
    expect(page.locator("#current")).to_contain_text(re.compile("600 µg/m³ Unconfirmed high reading"))
    expect(page.locator("#card-notices")).to_contain_text("read 600 µg/m³ at Saturday 5 pm")
    expect(page.locator("#advice-summary")).to_contain_text("stay indoors")
    expect(page.locator("#monitor-notices")).to_contain_text("Beyond the box has been silent")
    expect(page.locator("#symbols")).to_contain_text(re.compile("Reading withheld.*Fire seen by satellite"))
    search_place(page, "Wenatchee", "Wenatchee, WA")
    expect(page.locator("#yesterday")).to_contain_text("forecast Moderate, measured Unhealthy (AQI 185)")
    page.get_by_role("button", name="Monitors").click()
    page.get_by_role("button", name=HOSTILE_NAME).click()
    expect(page.locator("#name")).to_have_text(HOSTILE_NAME)
    expect(page.locator("#note")).to_contain_text("<b>tonight</b>")
    assert page.evaluate("window.hacked") is None
    page.fill("#search", "e")
    assert_accessible(page)


def test_front_page_bookmark_follows_the_newest_issue(open_page, published_issue, output_directory, tmp_path):
    shutil.copytree(published_issue.directory, tmp_path / "2015082300")
    page = open_page(write_front_page(tmp_path, "2015082300"))
    search_place(page, "Quincy", "Quincy, WA")
    downloads = page.eval_on_selector_all("#downloads a", "(links) => links.map((link) => link.pathname)")
    assert len(downloads) > 10
    assert all(Path(download).exists() for download in downloads)
    settings = make_settings(output_directory, draws=50)
    issue = add_incidents(make_issue(settings, hours=2, issue_time=ISSUE_TIME + pd.Timedelta(hours=1)))
    write_issue_page(issue, settings, tmp_path / "2015082301", output_directory)
    write_front_page(tmp_path, "2015082301")
    page.reload()
    expect(page.locator("#issued")).to_contain_text("6 pm")
    expect(page.locator("#name")).to_have_text("Quincy, WA")
    expect(page.locator("#newest")).to_be_hidden()
    page.goto((tmp_path / "2015082300/index.html").as_uri())
    page.click("#newest")
    expect(page.locator("#issued")).to_contain_text("6 pm")


def test_five_day_buttons_do_not_touch_in_any_language(open_page, output_directory, tmp_path):
    settings = make_settings(output_directory, draws=50)
    edits = tuple(Edit(WENATCHEE_ID, date(2015, 8, day), "Very Unhealthy", "Fire", "place") for day in range(24, 28))
    issue = make_issue(settings, hours=2, issue_time=ISSUE_TIME + pd.Timedelta(days=1))
    write_issue_page(replace(issue, edits=edits), settings, tmp_path, output_directory)
    now = datetime(2015, 8, 24, 1, tzinfo=UTC)
    page = open_page(tmp_path / "index.html", f"#place=place:{WENATCHEE_ID}", now, **LAPTOP)
    for today in ("Today", "Hoy"):
        expect(page.locator("#day-0")).to_contain_text(today)
        for viewport in (PHONE["viewport"], LAPTOP["viewport"]):
            page.set_viewport_size(viewport)
            boxes = [chip.bounding_box() for chip in page.locator("#days .chip").all()]
            assert len(boxes) == 5
            assert min(right["x"] - left["x"] - left["width"] for left, right in pairwise(boxes)) >= 2
        assert page.eval_on_selector("#days", "(days) => days.scrollWidth - days.clientWidth") <= 0
        page.click("#language")


@pytest.fixture(scope="module")
def tiled_products(tmp_path_factory):
    """An issue at 11 pm Pacific time on the Oregon and Idaho border, in 42 tiles. One cell at 45.2N 116.9W is smoky.

    South of it, the hour that ends at 08Z on 24 August has 100 ug/m3. All other values are 4 ug/m3.
    """
    root = tmp_path_factory.mktemp("tiled")
    settings = make_settings(root, (-119.0, 43.0, -115.0, 46.0), other_timezones=["America/Denver"], draws=50)
    issue = make_issue(settings, hours=40, step=0.1, sd=1e-3, issue_time=pd.Timestamp("2015-08-23T06"))
    for grid in (issue.grid, issue.hindcast):
        set_forecast(grid, 4, sd=1e-3)
        set_forecast(grid, 300, sd=1e-3, lat=45.2, lon=-116.9)
    set_forecast(issue.grid, 100, sd=1e-3, time="2015-08-24T08", lat=slice(None, 44.9))
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in {"MAX_EMBEDDED_CELLS": 1000, "MAX_OVERVIEW_CELLS": 100, "TILE_SIZE": 6}.items():
            monkeypatch.setattr(f"smokecal.maps.page.payload.{name}", value)
        return write_issue_page(issue, settings, root / "2015082306", root)


def test_days_follow_the_time_zone_of_each_area_and_cell(open_page, tiled_products):
    boise, baker = (
        next(area for area in tiled_products.outlook.areas if area.name == name) for name in ("Boise", "Baker City")
    )
    assert (boise.timezone, boise.today) == ("America/Denver", date(2015, 8, 23))
    assert (baker.timezone, baker.today) == ("America/Los_Angeles", date(2015, 8, 22))
    # The smoky hour is midnight to 1 am MST on the 24th, and 11 pm to midnight PST on the 23rd.
    for area, expected in ((boise, [4, (100 + 13 * 4) / 14]), (baker, [(100 + 23 * 4) / 24, 4])):
        assert [day.model.pm25 for day in area.days[1:]] == pytest.approx(expected, abs=0.15)
        cell = tiled_products.daily_grid.pm25_daily.sel(lat=area.latitude, lon=area.longitude, method="nearest")
        np.testing.assert_allclose(cell[1:], expected, atol=0.05)
    assert boise.days[0].model is None
    assert boise.advice_category == 0

    page = open_page(tiled_products.output_directory / "2015082306/index.html", "#layer=calibrated", TILED_NOW)
    for name, today, hour in (
        ("Meridian, ID", "Sun 23", "11 pm to midnight MDT"),
        ("Baker City, OR", "Sat 22", "10 pm to 11 pm PDT"),
    ):
        evaluate_map(page, "forecast.loadTowns()")
        search_place(page, name, name)
        expect(page.locator("#legend-title")).to_contain_text(hour)
        page.locator("#days button", has_text="Today").click()
        expect(page.locator("#details")).to_contain_text(today)
        page.get_by_role("button", name="Hourly").click()


def test_tiled_page_loads_full_resolution_only_where_the_reader_zooms(open_page, tiled_products):
    root = tiled_products.output_directory
    page = open_page(write_front_page(root, "2015082306"), now=TILED_NOW, **LAPTOP)
    loaded_tiles = "forecast.tiles.filter((tile) => tile.outlooks).length"
    assert evaluate_map(page, loaded_tiles) <= 1  # that of the default place's chart
    clean_color = get_color(page, 45.2, -116.9)
    for layer in ("", "&layer=calibrated&hour=2015082402"):
        page.evaluate(f"location.hash = 'view=45.2,-116.9,5{layer}'")
        expect(page.locator("#hour-controls")).to_be_visible(visible=bool(layer))
        page.wait_for_function("() => import('smokecal/page.js').then(({ map }) => map.detail)")
        assert get_color(page, 45.2, -116.9)[1] < 100 < clean_color[1]
        assert get_color(page, 45.3, -117.1) == clean_color
    assert evaluate_map(page, loaded_tiles) < 15
    page.click("#map", position=get_pixel(page, 45.2, -116.9))
    expect(page.locator("#current")).to_contain_text("Hazardous")
    expect(page.locator("#readout")).to_contain_text(re.compile(r"(29\d|30\d) µg/m³"))
    expect(page.locator("#chart path.median")).to_have_count(1)
    expect(page.locator("#load-error")).to_be_hidden()


def test_tiled_page_without_its_tiles_shows_the_overview_and_an_error(chromium, tiled_products, tmp_path):
    with chromium.new_page() as page:
        page.goto(Path(shutil.copy(tiled_products.output_directory / "2015082306/index.html", tmp_path)).as_uri())
        expect(page.locator("#load-error")).to_contain_text("could not be loaded")
        wait_for_map(page)
        expect(page.locator("#current")).to_contain_text("Good")
