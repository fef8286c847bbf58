"""Time an issue's page in Chromium at a phone's size, opened from its directory. Needs Playwright, from the test extra.

python -m benchmarks.speed.page_load OUT/2015082300/index.html
"""

import shutil
import sys
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

OBSERVE_MAP = """new MutationObserver(() => {
    if (document.querySelector("#map[aria-busy=false]")) window.mapDrawn ??= performance.now();
}).observe(document, {subtree: true, attributeFilter: ["aria-busy"]})"""
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "device_scale_factor": 2}
FIRST_PAINT_TIME = "performance.getEntriesByName('first-contentful-paint')[0]?.startTime"


def main():
    path = Path(sys.argv[1]).resolve()
    timings = []
    with sync_playwright() as playwright:
        launch_options = {"executable_path": shutil.which("chromium"), "args": ["--disable-background-networking"]}
        browser = playwright.chromium.launch(**launch_options)
        for _ in range(5):
            page = browser.new_page(**PHONE)
            page.add_init_script(OBSERVE_MAP)
            page.goto(path.as_uri())
            page.wait_for_selector("#map[aria-busy=false]")
            page.wait_for_timeout(200)
            timings.append(page.evaluate(f"[{FIRST_PAINT_TIME}, window.mapDrawn]"))
            page.close()
    paint_seconds, map_seconds = (median(times) / 1000 for times in zip(*timings, strict=True))
    print("| Page | Measured | Target |\n|---|---|---|")
    print(f"| Size | {path.stat().st_size / 1e6:.1f} MB | under 10 MB |")
    print(f"| First paint | {paint_seconds:.2f} s | 1 s |\n| Map drawn | {map_seconds:.2f} s | |")


if __name__ == "__main__":
    main()
