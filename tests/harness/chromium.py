"""Debian's Chromium, headless, steered by the DevTools protocol over its descriptors 3 and 4."""

import base64
import itertools
import json
import os
import subprocess
import tempfile
import threading

TIMEOUT_S = 900
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Chromium:
    """It reaches only `address`, a server on loopback that is also its proxy. With none, it opens only files."""

    def __init__(self, address=None):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Its children may still be writing.
        flags = ["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage"]
        flags += ["--disable-background-networking", f"--user-data-dir={self._profile.name}"]
        if address:
            flags += [f"--proxy-server=http://{address}", f"--proxy-bypass-list=<-loopback>;{address}"]
        else:
            flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        shell = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(shell + flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._deadline = threading.Timer(TIMEOUT_S, self._process.terminate)
        self._deadline.start()
        self._numbers = itertools.count(1)
        self._unread = b""
        self._target = None
        self._session = {}
        self._metrics = {}
        self._events = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._deadline.cancel()
        self._process.terminate()
        self._process.communicate()
        self._profile.cleanup()

    def _receive(self):
        while b"\0" not in self._unread:
            if not (more := self._process.stdout.read1()):
                raise RuntimeError("chromium is missing, ended or timed out")
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message

    def events(self, *methods):
        """The parameters of these events since the page was opened."""
        return [event["params"] for event in self._events if event["method"] in methods]

    def call(self, method, **parameters):
        request = {"id": next(self._numbers), "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        if "error" in reply or "exceptionDetails" in reply["result"]:
            raise RuntimeError(f"{method} failed: {reply}")
        return reply["result"]

    def open(self, url, width=1280, height=900, scale=1, prelude=""):
        """Returns once the page has loaded. `prelude` runs before its scripts."""
        self._session = {}
        if self._target:
            self.call("Target.closeTarget", targetId=self._target)
        self._target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=self._target, flatten=True)
        self._metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **self._metrics)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Page.addScriptToEvaluateOnNewDocument", source=prelude)
        self._events.clear()
        self.call("Page.navigate", url=url)
        while not self.events("Page.loadEventFired"):
            self._receive()
        self.evaluate(PAINTED)

    def reload(self):
        loads = len(self.events("Page.loadEventFired"))
        self.call("Page.reload")
        while len(self.events("Page.loadEventFired")) == loads:
            self._receive()
        self.evaluate(PAINTED)

    def problems(self):
        """Errors, dialogs and requests for anything but a file, since the page was opened."""
        requests = [each["request"]["url"] for each in self.events("Network.requestWillBeSent")]
        errors = self.events("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
        return errors + [url for url in requests if not url.startswith("file:")]

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        return reply["result"].get("value")

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.evaluate(PAINTED)

    def press(self, *keys):
        for key, kind in itertools.product(keys, ("keyDown", "keyUp")):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, text=key if len(key) == 1 else "")
        self.evaluate(PAINTED)

    def drag(self, start, end):
        """A click, if the two points are the same."""
        for kind, (x, y) in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self.evaluate(PAINTED)

    def wheel(self, point, pixels):
        self.call("Input.dispatchMouseEvent", type="mouseWheel", x=point[0], y=point[1], deltaX=0, deltaY=pixels)
        self.evaluate(PAINTED)

    def screenshot(self, whole=False):
        """A PNG of what is in sight, or of the whole page."""
        if whole:
            self._metrics["height"] = self.evaluate("document.documentElement.scrollHeight")
            self.call("Emulation.setDeviceMetricsOverride", **self._metrics)
        self.evaluate(PAINTED)
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
