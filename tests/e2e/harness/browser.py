"""Headless Chromium, driven over its DevTools pipe."""

import contextlib
import json
import socket

from .process import PATIENCE, Process, need, wait_until

_KEYS = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowDown": 40}


class Navigated(Exception):
    """The page was replaced before it could answer."""


class Browser:
    """Start it inside the Namespace that it may reach. It accepts any certificate."""

    def __init__(self, folder):
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(PATIENCE)
        self._received, self._serial = b"", 0
        self.events = []
        with theirs:
            fd = theirs.fileno()
            self.process = Process(
                ["bash", "-c", f'exec "$@" 3<&{fd} 4>&{fd}', "bash", need("chromium"), "--headless",
                 "--no-sandbox", "--disable-gpu", "--ignore-certificate-errors",
                 "--remote-debugging-pipe", f"--user-data-dir={folder}/profile", "about:blank"],
                folder / "log", {"HOME": folder}, pass_fds=[fd])

    def call(self, method, session=None, **params):
        self._serial += 1
        order = {"id": self._serial, "method": method, "params": params}
        self._pipe.sendall(json.dumps(order | (session or {})).encode() + b"\0")
        while (message := self._receive()).get("id") != self._serial:
            self.events.append(message)
        if "navigated" in message.get("error", {}).get("message", ""):
            raise Navigated
        assert "result" in message, message
        return message["result"]

    def close(self):
        self.process.stop()
        self._pipe.close()

    def _receive(self):
        while b"\0" not in self._received:
            piece = self._pipe.recv(65536)
            assert piece, f"Chromium has gone:\n{self.process.log}"
            self._received += piece
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)


class Tab:
    """It is used as a person without a mouse would: by reading, and by the keyboard."""

    def __init__(self, browser):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")
        self._session = browser.call("Target.attachToTarget", flatten=True, **self._target)
        for domain in ["Runtime", "Log", "Page"]:
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1200, 900)

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def evaluate(self, expression):
        def attempt():
            with contextlib.suppress(Navigated):
                return self.call("Runtime.evaluate", expression=expression, returnByValue=True)

        result = wait_until(attempt, "the page to stay")
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def open(self, url):
        self.call("Page.navigate", url=url)

    def reload(self):
        loads = len(self._events("Page.loadEventFired"))
        # Page.reload could use the address from before a link that was just followed.
        self.evaluate("location.reload()")
        wait_until(lambda: self.evaluate("true")
                   and len(self._events("Page.loadEventFired")) > loads, "the page to load")

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height,
                  deviceScaleFactor=1, mobile=False)

    def text(self, selector="body"):
        """What is visible there. Any run of white space counts as one space."""
        element = f"document.querySelector({json.dumps(selector)})"
        text = self.evaluate(f"{element}?.checkVisibility() ? {element}.innerText : ''")
        return " ".join(text.split())

    def await_text(self, *parts, within="body"):
        for part in parts:
            wait_until(lambda: part in self.text(within), f"{within} to show {part!r}")

    def press(self, key):
        event = {"key": key, "code": key, "windowsVirtualKeyCode": _KEYS[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def focused(self):
        """The label of the control that has the focus."""
        return self.evaluate("""(e => e === document.body ? ""
            : e.ariaLabel ?? (e.labels?.[0] ?? e).innerText)(document.activeElement)""").strip()

    def tab_to(self, label):
        for _ in range(100):
            if self.focused().startswith(label):
                return
            self.press("Tab")
        raise AssertionError(f"the Tab key does not reach {label!r}")

    def choose(self, label):
        """Follows a link, or presses a button."""
        self.await_text(label)
        self.tab_to(label)
        self.press("Enter")

    def fill(self, label, text):
        self.tab_to(label)
        self._edit("selectAll")
        self.call("Input.insertText", text=text)

    def clipboard(self):
        self.evaluate("""(document.querySelector("dialog[open]") ?? document.body)
            .appendChild(document.createElement("textarea")).focus()""")
        self._edit("paste")
        return self.evaluate("(e => (e.remove(), e.value))(document.querySelector('textarea'))")

    def faults(self):
        """Uncaught exceptions, and whatever the page's policy has blocked."""
        return self._events("Runtime.exceptionThrown") + [
            event for event in self._events("Log.entryAdded")
            if event["entry"]["source"] == "security" and event["entry"]["level"] == "error"]

    def close(self):
        self._browser.call("Target.closeTarget", **self._target)

    def _edit(self, command):
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=[command])

    def _events(self, method):
        return [event["params"] for event in self._browser.events if event.get("method") == method
                and event.get("sessionId") == self._session["sessionId"]]
