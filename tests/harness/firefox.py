"""Debian's Firefox, headless, steered by its Marionette protocol on loopback. It has Chromium's methods."""

import itertools
import json
import socket
import subprocess
import tempfile
from pathlib import Path

from harness.chromium import PAINTED
from harness.processes import wait_until

PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "general.smoothScroll": False,
    "browser.startup.page": 0,
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
# WebDriver's codes.
KEYS = {"Enter": "\ue006", "Escape": "\ue00c"}
KEYS |= {"ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}
PROBLEMS = """return Services.console.getMessageArray()
  .filter((each) => each instanceof Ci.nsIScriptError && each.sourceName.startsWith("file:"))
  .filter((each) => !(each.flags & (each.warningFlag | each.infoFlag))).map(String)"""


class Firefox:
    """It resolves no name, so it opens only files."""

    def __init__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Its children may still be writing.
        folder = Path(self._profile.name)
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
        (folder / "user.js").write_text("".join(lines))
        flags = ["--headless", "--marionette", "--remote-allow-system-access", "--no-remote", "--profile", folder]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(["env", f"HOME={folder}", "firefox-esr", *flags], **quiet)
        self._numbers = itertools.count(1)

    def __enter__(self):
        file = Path(self._profile.name, "MarionetteActivePort")
        try:
            port = wait_until(lambda: file.exists() and file.read_text(), "Firefox to listen", timeout_s=180)
            self._stream = socket.create_connection(("127.0.0.1", int(port)), timeout=180).makefile("rwb")
            self._receive()
            self.call("WebDriver:NewSession")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._process.terminate()
        self._process.wait()
        self._profile.cleanup()

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)) not in (b":", b""):
            length += digit
        if not length:
            raise RuntimeError("firefox-esr has ended")
        return json.loads(self._stream.read(int(length)))

    def call(self, command, **parameters):
        request = json.dumps([0, next(self._numbers), command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(request), request))
        self._stream.flush()
        _, _, error, result = self._receive()
        if error:
            raise RuntimeError(f"{command} failed: {error}")
        return result

    def _in_firefox_itself(self, script):
        self.call("Marionette:SetContext", value="chrome")
        try:
            return self.call("WebDriver:ExecuteScript", script=script, args=[])["value"]
        finally:
            self.call("Marionette:SetContext", value="content")

    def open(self, url, width=1280, height=900):
        self.call("WebDriver:Navigate", url="about:blank")
        more = self.evaluate("[outerWidth - innerWidth, outerHeight - innerHeight]")
        self.call("WebDriver:SetWindowRect", width=width + more[0], height=height + more[1])
        self.prefer("light")
        self._in_firefox_itself("Services.console.reset()")
        self.call("WebDriver:Navigate", url=url)
        self.evaluate(PAINTED)

    def reload(self):
        self.call("WebDriver:Refresh")
        self.evaluate(PAINTED)

    def problems(self):
        """The page's errors since it was opened. Its security policy makes any request one."""
        return self._in_firefox_itself(PROBLEMS)

    def evaluate(self, expression):
        return self.call("WebDriver:ExecuteScript", script=f"return ({expression})", args=[])["value"]

    def prefer(self, scheme):
        value = ["dark", "light"].index(scheme)
        self._in_firefox_itself(
            f'Services.prefs.setIntPref("layout.css.prefers-color-scheme.content-override", {value})'
        )
        wait_until(lambda: self.evaluate(f'matchMedia("(prefers-color-scheme: {scheme})").matches'), "the scheme")
        self.evaluate(PAINTED)

    def _perform(self, device, actions):
        self.call("WebDriver:PerformActions", actions=[{"type": device, "id": device, "actions": actions}])
        self.evaluate(PAINTED)

    def press(self, *keys):
        pairs = itertools.product(keys, ("keyDown", "keyUp"))
        self._perform("key", [{"type": kind, "value": KEYS.get(key, key)} for key, kind in pairs])

    def drag(self, start, end):
        """A click, if the two points are the same."""
        to_start, to_end = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in (start, end))
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._perform("pointer", [to_start, down, to_end, up])

    def wheel(self, point, pixels):
        x, y = map(round, point)
        self._perform("wheel", [{"type": "scroll", "x": x, "y": y, "deltaX": 0, "deltaY": pixels}])
