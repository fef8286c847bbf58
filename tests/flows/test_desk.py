"""The desk in Chromium, against its real server and a simulated season with two models."""

import re
import subprocess
import sys
import threading
from datetime import UTC, datetime

import httpx
import pandas as pd
import pytest
import uvicorn
lazy from axe_playwright_python.sync_playwright import Axe
lazy from playwright.sync_api import expect

from smokecal.flows.desk.server import DeskServer
from smokecal.flows.review import Review
from smokecal.flows.server import open_listener
from smokecal.flows.storage.decisions import Decisions
from smokecal.flows.storage.issues import find_published_issue

pytestmark = pytest.mark.slow

EVENING_TIME = "2024-08-04T06"  # 11 pm local, so this issue forecasts the draft's yesterday
DRAFT_TIME = "2024-08-05T15"  # 8 am local
NEXT_HOUR = "2024-08-05T16"
HOSTILE_TEXT = '<script>document.title = "ran"</script> & "smoke"'
SECOND_MODEL = """\
[[forecast]]
name = "second"
path = "forecasts/{init:%Y%m%d%H}/smoke_dispersion.nc"
delay = "24h"

[[monitors]]"""
REVIEW_SETTINGS = """\
review = true

[[alerts]]
names = ["Ellensburg"]
category = "Hazardous"
"""


@pytest.fixture(scope="module")
def case_with_draft(base_case, tmp_path_factory):
    """An approved issue from two evenings ago, and this morning's draft."""
    simulated_case = base_case.copy(tmp_path_factory.mktemp("desk") / "case")
    simulated_case.replace_in_config("[forecast]", "[[forecast]]")
    simulated_case.replace_in_config("[[monitors]]", SECOND_MODEL)
    simulated_case.configure_output("pictures = []")
    simulated_case.append_to_config(REVIEW_SETTINGS)
    Review(simulated_case.settings, simulated_case.output_directory).approve(simulated_case.run(EVENING_TIME).id)
    simulated_case.run(DRAFT_TIME, maps=True)
    return simulated_case


@pytest.fixture
def desk_case(case_with_draft, tmp_path):
    return case_with_draft.copy(tmp_path / "case")


@pytest.fixture
def desk_review(desk_case):
    return Review(desk_case.settings, desk_case.output_directory)


@pytest.fixture
def desk_url(desk_case):
    desk = DeskServer(desk_case.config, desk_case.output_directory)
    server = uvicorn.Server(uvicorn.Config(desk.create_app(), log_level="warning", ws="none", lifespan="off"))
    with open_listener(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/{desk.secret}/"
        server.should_exit = True
        thread.join()


@pytest.fixture
def page(chromium, desk_url):
    """The desk at 1366 x 768. Afterwards, check that no script failed."""
    expect.set_options(timeout=60_000)
    errors = []
    with chromium.new_context(viewport={"width": 1366, "height": 768}) as context:
        context.set_default_timeout(120_000)
        context.clock.set_fixed_time(datetime(2024, 8, 5, 15, 45, tzinfo=UTC))
        context.on("weberror", lambda error: errors.append(error.error))
        page = context.new_page()
        page.goto(desk_url)
        page.wait_for_selector("#why table")
        yield page
    assert errors == []


def read_monitor_file(simulated_case):
    """Return the case's readings by site, labeled by the start of each hour in UTC."""
    return pd.read_csv(simulated_case.config.with_name("monitors_data.csv"), index_col=0, parse_dates=True)


def open_section(page, name):
    page.click(f"#sections [value={name}]")


def find_area(page, query, expected_name):
    page.fill("#search", query)
    page.press("#search", "Enter")
    expect(page.locator("#area-heading h2")).to_have_text(expected_name)


def get_row(page, name):
    return page.locator(f'#cells tbody:not([hidden]) tr[data-name="{name}"]')


def submit_form(page, button_selector, expected_message):
    page.click(button_selector)
    expect(page.locator("#message")).to_contain_text(expected_message)


def save_edit(page, category, reason, expected_message):
    page.check(f'#editor [value="{category}"]')
    if reason:
        page.get_by_label("Reason Public").fill(reason)
    submit_form(page, "#save-edit", expected_message)


def click_map(page, panel_index, latitude, longitude):
    page.wait_for_function("() => !document.querySelector('canvas[aria-busy=true]')")
    pixel = page.evaluate(
        """([index, position]) => import(document.querySelector("script[type=module]").src)
            .then(({ comparison }) => comparison.panels[index].map.projection.toPixel(position))""",
        [panel_index, {"latitude": latitude, "longitude": longitude}],
    )
    page.locator("#map-panels canvas").nth(panel_index).click(position=pixel)


def test_command_serves_only_requests_with_the_secret_from_its_own_origin(desk_case):
    command = [sys.executable, "-m", "smokecal.flows", "desk", desk_case.config, "--port", "0", "--no-browser"]
    note = {"text": "Not stored", "last_day": "today"}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        httpx.Client(trust_env=False, timeout=60, follow_redirects=True) as client,
    ):
        try:
            desk_url = [process.stdout.readline() for _ in range(2)][1].strip()
            origin = desk_url.rsplit("/", 2)[0]
            assert origin.startswith("http://127.0.0.1:")
            issue_url = str(client.get(desk_url).raise_for_status().url)
            refused = [
                client.get(f"{origin}/"),
                client.get(f"{origin}/é/scripts/desk/desk.js"),
                client.post(issue_url.replace(desk_url, f"{origin}/wrong/") + "note", data=note),
                client.post(f"{issue_url}note", data=note, headers={"Origin": "https://elsewhere.example"}),
                client.get(desk_url, headers={"Host": "elsewhere.example"}),
            ]
            assert [response.status_code for response in refused] == [403] * 5
            assert client.get(f"{issue_url}files/outlook.csv").status_code == 200
            assert client.get(f"{issue_url}files/..%2F..%2F..%2Fconfig.toml").status_code == 404
            assert "has no place with the id" in client.get(f"{issue_url}area?key=place:nowhere").text
            assert client.post(f"{issue_url}categories", data={"cell": "[1]"}).status_code == 400
        finally:
            process.terminate()
    assert Decisions.read(desk_case.output_directory).count == 0


@pytest.mark.browser
def test_maps_compare_each_raw_model_and_why_sums_to_the_published_value(page, desk_review):
    expect(page.locator("#map-panels figcaption")).to_contain_text(["Calibrated", "Raw bluesky", "Raw second"])
    draft = desk_review.get_newest_issue()
    outlook = draft.read_outlook(desk_review.settings)
    monitor = outlook.rank_areas("monitor")[0]
    click_map(page, 2, monitor.latitude, monitor.longitude)
    expect(page.locator("#area-heading h2")).to_have_text(monitor.name)
    expect(page.locator("#map-panels .callout")).to_contain_text([monitor.name] * 3)
    expect(page.locator("#chart .raw:not(i)")).to_have_count(2)

    page.click("#period-1")
    click_map(page, 0, 46.85, -120.15)
    expect(page.locator("#area-heading h2")).to_have_text("Kittitas County, WA")
    for selector in ("#map-panels", "#chart svg", "#why .total", "#cells .selected"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.95)
    expect(page.locator("#why .part th")).to_have_text(["Background", "bluesky adds", "second adds", "Monitors add"])
    parts = pd.DataFrame([row.locator("td").all_inner_texts() for row in page.locator("#why .part").all()])
    published = pd.read_csv(draft.directory / "zone_outlook.csv").query("name == 'Kittitas County, WA'").pm25.dropna()
    assert parts.astype(float).sum().tolist() == pytest.approx(published.tolist())
    assert list(map(float, page.locator("#why .total td").all_inner_texts())) == published.tolist()
    assert Axe().run(page).violations_count == 0, Axe().run(page).generate_report()


@pytest.mark.browser
def test_yesterday_counts_each_monitor_once_and_all_times_are_local(page, desk_case, desk_review):
    day_readings = read_monitor_file(desk_case).loc["2024-08-04T08":"2024-08-05T07"]
    outlook = desk_review.get_newest_issue().read_outlook(desk_review.settings)
    verified_sites = {area.monitor for area in outlook.areas if area.yesterday}
    open_section(page, "yesterday")
    displayed = sorted(map(float, page.locator("#verification td.number").all_inner_texts()))
    assert len(displayed) > 3
    assert displayed == pytest.approx(sorted(day_readings[list(verified_sites)].mean()), abs=0.11)
    expect(page.locator("#yesterday")).to_contain_text(f"of {len(displayed)} monitors")
    expect(page.locator("#yesterday li").first).to_contain_text("the right category")
    expect(page.locator("#status")).to_contain_text("Mon 5 Aug, 8 am PDT")
    assert not re.search(r"\dZ\b|UTC", page.text_content("main"))


@pytest.mark.browser
def test_block_of_cells_is_edited_in_place_and_undone(page, desk_case):
    rows = page.locator("#cells tbody:not([hidden]) tr")
    original = rows.all_inner_texts()
    rows.nth(0).locator("input").nth(1).click()
    rows.nth(2).locator("input").nth(4).click(modifiers=["Shift"])
    expect(page.locator("#save-edit")).to_have_text("Save 12 cells")
    save_edit(page, "Very Unhealthy", " ", "needs a reason")
    page.get_by_label("AQI optional").fill("250")
    page.get_by_label("Reason Public").fill(HOSTILE_TEXT)
    assert Axe().run(page).violations_count == 0, Axe().run(page).generate_report()
    page.dblclick("#save-edit")
    expect(page.locator("#message")).to_contain_text("are Very Unhealthy (AQI 250)")
    expect(rows.nth(2).locator(".chip").nth(4)).to_have_text("250")
    edits = Decisions.read(desk_case.output_directory).records[1:]
    assert [(edit.aqi, edit.reason) for edit in edits] == [(250, HOSTILE_TEXT)] * 12
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)

    rows.nth(0).locator("input").nth(0).focus()
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_label("Reason Public")).to_have_value(HOSTILE_TEXT)
    save_edit(page, "model", "", "the model's again")
    expect(rows.locator(".edit-mark")).to_have_count(11)
    page.keyboard.press("Control+z")
    expect(rows.locator(".edit-mark")).to_have_count(12)
    submit_form(page, "#undo", "are Very Unhealthy")
    assert rows.all_inner_texts() == original
    expect(page.locator("#undo")).to_be_disabled()
    assert page.title() == "Smoke desk"


@pytest.mark.browser
def test_advisory_and_changes_follow_an_edit_and_its_reversal(page):
    find_area(page, "Kittitas County, Washington", "Kittitas County, WA")
    expect(get_row(page, "Kittitas County, WA")).to_be_in_viewport()
    page.click("#edit-area")
    save_edit(page, "Hazardous", "New fire", "are Hazardous")
    expect(page.locator("#advisory")).to_contain_text(re.compile("Ellensburg.*Hazardous.*New fire", re.S))
    expect(page.locator("#changes h2")).to_have_text(["Since the last approved issue"])
    expect(page.locator("#changes tr", has_text="Ellensburg").first.locator(".aqi-5 .edit-mark")).to_have_count(1)
    page.click("#edit-area")
    save_edit(page, "model", "", "the model's again")
    expect(page.locator("#advisory")).to_have_text("No alert is in force with the current edits.")


@pytest.mark.browser
def test_changes_without_review_compare_with_the_last_morning(page, desk_case, desk_url):
    desk_case.replace_in_config("review = true", "review = false")
    for issue_time in (DRAFT_TIME, "2024-08-05T20", "2024-08-05T21"):
        desk_case.run(issue_time)
    page.goto(desk_url)
    expect(page.locator("#state")).to_have_text("Published")
    expect(page.locator("#changes h2")).to_have_text(["Since the last morning"])
    expect(page.locator("#changes p").last).to_contain_text("issue of Mon 5 Aug, 8 am PDT")
    expect(page.locator("#no-map")).to_be_visible()
    expect(page.locator("#why .total")).to_be_visible()


@pytest.mark.browser
def test_restore_returns_every_reading_and_cannot_override_a_configured_exclusion(page, desk_case, desk_review):
    first, second, *_ = desk_review.get_newest_issue().read_outlook(desk_review.settings).rank_areas("monitor")
    find_area(page, first.name, first.name)
    page.get_by_label("Readings from").select_option("72")
    page.get_by_label("Reason Private: never published").fill("A barbecue")
    submit_form(page, "#exclude", "is excluded")
    last_day = read_monitor_file(desk_case).loc["2024-08-04T15":"2024-08-05T14", first.id]
    expect(page.locator("#readings .withheld")).to_have_count(int(last_day.count()))
    expect(page.locator("#monitors")).to_contain_text("Excluded from Fri 2 Aug, 8 am PDT (A barbecue)")
    submit_form(page, "#restore", "is restored")
    assert Decisions.read(desk_case.output_directory).exclusions == []
    expect(page.locator("#monitor")).not_to_contain_text(re.compile("excluded", re.I))

    desk_case.append_to_config(f'[[exclude]]\nsite = "{second.id}"\nreason = "Moved"')
    page.reload()
    open_section(page, "monitors")
    page.locator("#monitors button", has_text=second.name).click()
    expect(page.locator("#monitor")).to_contain_text("only the configuration file can change")
    expect(page.locator("#restore")).to_have_count(0)


@pytest.mark.browser
def test_approval_publishes_the_displayed_draft_after_a_newer_one_arrives(page, desk_case, desk_review):
    displayed = desk_review.get_newest_issue()
    displayed_url = page.url
    open_section(page, "note")
    page.get_by_label("Text Public").fill("Not saved yet")
    newer_id = desk_case.run(NEXT_HOUR, maps=True).id
    expect(page.locator("#newer")).to_contain_text("A newer draft has arrived, of Mon 5 Aug, 9 am PDT")
    expect(page.get_by_label("Text Public")).to_have_value("Not saved yet")

    with page.expect_popup() as popup:
        page.get_by_role("link", name="Preview").click()
    expect(popup.value.locator("#issued")).to_contain_text("8 am")
    popup.value.click("#newest")
    expect(popup.value.locator("#issued")).to_contain_text("9 am")
    popup.value.close()
    page.get_by_role("link", name="Open the newer one").click()
    expect(page.locator("#issue b")).to_have_text("Mon 5 Aug, 9 am PDT")
    page.go_back()
    second_tab = page.context.new_page()
    second_tab.goto(displayed_url)
    for tab in (page, second_tab):
        expect(tab.locator("#issue b")).to_have_text("Mon 5 Aug, 8 am PDT")
        expect(tab.locator("#newer")).to_be_visible()

    page.get_by_role("button", name="Approve").dblclick()
    expect(page.locator("#message")).to_contain_text(re.compile("is published.*A newer draft.*is not published"))
    expect(page.locator("#state")).to_have_text("Published")
    assert page.request.post(displayed_url.partition("#")[0] + "approve", form={"repeat": 1}).status == 200
    assert find_published_issue(desk_case.output_directory).id == displayed.id
    assert desk_review.get_issue(newer_id).is_draft


@pytest.mark.browser
def test_new_draft_includes_the_changes_and_the_replaced_draft_shows_an_error(page, desk_case, desk_review):
    replaced_url = page.url
    open_section(page, "note")
    page.get_by_label("Text Public").fill(HOSTILE_TEXT)
    page.get_by_label("Show it to the end of").select_option("2024-08-06")
    submit_form(page, "#save-note", "to the end of Tue 6 Aug")
    expect(page.get_by_label("Show it to the end of")).to_have_value("2024-08-06")
    open_section(page, "outlook")
    find_area(page, "Ellensburg", "Ellensburg")
    get_row(page, "Ellensburg").locator("input").last.click()
    save_edit(page, "Hazardous", "New fire", "is Hazardous")

    page.get_by_role("button", name="Make a new draft").click()
    page.get_by_role("button", name="Approve").click(timeout=600_000)
    expect(page.locator("#state")).to_have_text("Published")
    outlook = find_published_issue(desk_case.output_directory).read_outlook(desk_review.settings)
    assert outlook.note == HOSTILE_TEXT
    assert [(edit.name, f"{edit.date}", edit.reason) for edit in outlook.edits] == [
        ("Ellensburg", "2024-08-09", "New fire")
    ]
    page.goto(replaced_url)
    expect(page.locator("#message")).to_contain_text("was made again or replaced")
    expect(page.get_by_role("button")).to_have_count(0)


def test_failed_request_for_the_map_or_an_area_is_reported(page):
    for pattern in ("**/map.json", "**/area?*"):
        page.route(pattern, lambda route: route.abort())
        page.reload()
        expect(page.locator("#message")).to_contain_text("The desk does not answer")
        page.unroute(pattern)
