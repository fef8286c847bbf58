"""The page in the system Firefox, which Playwright cannot drive, through its WebDriver BiDi socket."""

import json
import os
import re
import shutil
import subprocess
from itertools import count

import pytest
lazy from websockets.sync.client import connect

pytestmark = [pytest.mark.browser, pytest.mark.slow]

ENTER_KEY = "\ue007"


class FirefoxTab:
    """A minimal WebDriver BiDi client for one tab. `errors` collects the page's logged errors."""

    def __init__(self, socket):
        self.socket = socket
        self.command_ids = count()
        self.errors = []
        self.send_command("session.new", capabilities={})
        self.send_command("session.subscribe", events=["log.entryAdded"])
        self.context = self.send_command("browsingContext.create", type="tab")["context"]

    def send_command(self, method, **parameters):
        command_id = next(self.command_ids)
        self.socket.send(json.dumps({"id": command_id, "method": method, "params": parameters}))
        while (reply := json.loads(self.socket.recv(timeout=120))).get("id") != command_id:
            if reply["params"].get("level") == "error":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def send_tab_command(self, method, **parameters):
        return self.send_command(method, context=self.context, **parameters)

    def evaluate(self, expression):
        target = {"context": self.context}
        reply = self.send_command("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert reply["type"] == "success", reply
        return reply["result"].get("value")

    def wait_until(self, condition):
        self.evaluate(
            f"(async () => {{ while (!({condition})) await new Promise((next) => setTimeout(next, 20)); }})()"
        )

    def wait_for_text(self, selector, text):
        self.wait_until(f"document.querySelector({selector!r}).textContent.includes({text!r})")

    def click(self, selector):
        element = f"document.querySelector({selector!r})"
        self.evaluate(f"{element}.scrollIntoView()")
        x, y = (round(self.evaluate(f"{element}.getBoundingClientRect().{axis}")) + 20 for axis in "xy")
        button_actions = [{"type": action, "button": 0} for action in ("pointerDown", "pointerUp")]
        actions = [{"type": "pointerMove", "x": x, "y": y}, *button_actions]
        self.send_tab_command("input.performActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def type_text(self, text):
        actions = [{"type": action, "value": key} for key in text for action in ("keyDown", "keyUp")]
        self.send_tab_command("input.performActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])


@pytest.fixture
def firefox(tmp_path):
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Firefox is not installed")
    command = [executable, "--headless", "--offline", "--no-remote", "--profile", tmp_path]
    command += ["--remote-debugging-port", "0"]
    environment = os.environ | {"HOME": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"ws://\S+", line)))
            with connect(f"{url}/session", proxy=None, max_size=None, ping_interval=None) as socket:
                yield FirefoxTab(socket)
        finally:
            process.terminate()


def test_search_map_and_address_work_in_firefox(firefox, published_issue):
    url = (published_issue.directory / "index.html").as_uri()
    firefox.send_tab_command("browsingContext.setViewport", viewport={"width": 390, "height": 844})
    firefox.send_tab_command("browsingContext.navigate", url=url, wait="complete")
    firefox.wait_until("document.querySelector('#map[aria-busy=false]')")
    firefox.click("#search")
    firefox.type_text(f"cashmere{ENTER_KEY}")
    firefox.wait_for_text("#name", "Cashmere, WA")
    firefox.wait_until("document.querySelector('#map[aria-busy=false]')")
    color = firefox.evaluate("""import("smokecal/page.js").then(({ map }) => {
        const { x, y } = map.projection.toPixel({ latitude: 47.3, longitude: -120.35 });
        return map.canvas.getContext("2d").getImageData(x, y, 1, 1).data.join();
    })""")
    assert color == "167,104,172,255"  # EPA's purple, #8F3F97, at 78% over the land

    firefox.click("#period-hour")
    firefox.click("#language")
    firefox.wait_for_text("#current", "Muy insalubre")
    firefox.send_tab_command("browsingContext.reload", wait="complete")
    firefox.wait_for_text("#readout", "rango del 90%")
    firefox.click("#map")
    firefox.wait_until("!document.querySelector('#name').textContent.includes('Cashmere')")
    firefox.evaluate("history.back()")
    firefox.wait_for_text("#name", "Cashmere, WA")
    assert firefox.evaluate("document.documentElement.scrollWidth") <= 390
    assert firefox.errors == []
