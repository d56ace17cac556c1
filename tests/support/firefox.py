"""Firefox on loopback, driven over WebDriver BiDi, since Playwright needs a build of its own."""

import contextlib
import itertools
import json
import shutil

import websocket

from tests.support.browser import serving
from tests.support.waiting import eventually

# Firefox adds its own preferences for automation, which turn off updates and telemetry.
QUIET = {
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


class Firefox:
    """One window. `errors` are those that its pages have logged or thrown."""

    def __init__(self, socket):
        self.errors = []
        self._socket, self._numbers = socket, itertools.count()
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._window = self._send("browsingContext.create", type="tab")["context"]
        size = {"width": 1280, "height": 800}
        self._send("browsingContext.setViewport", context=self._window, viewport=size)

    def _send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv())).get("id") != number:
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._window, url=url, wait="complete")

    def evaluate(self, expression):
        """The value of an expression, in which `app` is the document that holds the dashboard."""
        script = f"""((app) => JSON.stringify(({expression}) ?? null))(
            document.querySelector("iframe[src*=gradlog]")?.contentDocument ?? document)"""
        target = {"context": self._window}
        reply = self._send("script.evaluate", expression=script, target=target, awaitPromise=False)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def wait_for(self, selector, text=""):
        shown = f"app.querySelector({json.dumps(selector)})"
        holds = f"{shown}?.checkVisibility() && {shown}.textContent.includes({json.dumps(text)})"
        eventually(lambda: self.evaluate(holds))

    def click(self, selector, share=0.5):
        """Clicks with the mouse, at a share of an element's width."""
        self.wait_for(selector)
        box = self.evaluate(f"app.querySelector({json.dumps(selector)}).getBoundingClientRect()")
        top = self.evaluate("app.defaultView.frameElement?.getBoundingClientRect().top") or 0
        x, y = box["left"] + share * box["width"], top + box["top"] + box["height"] / 2
        self._act(
            "pointer",
            {"type": "pointerMove", "x": round(x), "y": round(y)},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        )

    def press(self, key):
        self._act("key", {"type": "keyDown", "value": key}, {"type": "keyUp", "value": key})

    def _act(self, device, *actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._window, actions=[source])


@contextlib.contextmanager
def firefox(home):
    """The one on PATH, with its profile in the folder `home`."""
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    assert path, "Firefox is not on PATH; `make test` installs it"
    lines = (
        f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in QUIET.items()
    )
    (home / "user.js").write_text("".join(lines))
    command = [path, "--headless", "--no-remote", "--profile", home, "--remote-debugging-port=0"]
    # Without the last, a release build ignores the preference for its settings server.
    environment = {"HOME": str(home), "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
    with serving(command, "ws", environment) as url:
        socket = websocket.create_connection(
            f"{url}/session", timeout=120, suppress_origin=True, http_no_proxy=["127.0.0.1"]
        )
        with contextlib.closing(socket):
            yield Firefox(socket)
