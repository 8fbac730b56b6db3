"""One tab of headless Chromium, driven over its DevTools pipe."""

import json
import socket

from .process import PATIENCE, need, wait_until


class Browser:
    """`spawn` is the fixture. What pages write to their console is in `process.log`."""

    def __init__(self, spawn, folder):
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(PATIENCE)
        self._received, self._serial, self._session = b"", 0, {}
        with theirs:
            fd = theirs.fileno()
            self.process = spawn(
                "bash", "-c", f'exec "$@" 3<&{fd} 4>&{fd}', "bash", need("chromium"), "--headless",
                "--no-sandbox", "--disable-gpu", "--enable-logging=stderr",
                "--remote-debugging-pipe", f"--user-data-dir={folder}", "about:blank",
                env={"HOME": folder}, pass_fds=[fd])
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)

    def call(self, method, **params):
        self._serial += 1
        order = {"id": self._serial, "method": method, "params": params} | self._session
        self._pipe.sendall(json.dumps(order).encode() + b"\0")
        while (message := self._receive()).get("id") != self._serial:
            continue
        assert "result" in message, message
        return message["result"]

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def await_text(self, *parts):
        """Waits until the page shows each. Any run of white space counts as one space."""
        for part in parts:
            wait_until(lambda: part in self._text(), f"the page to show {part!r}")

    def close(self):
        self.process.stop()
        self._pipe.close()

    def _text(self):
        return " ".join(self.evaluate("document.body?.innerText ?? ''").split())

    def _receive(self):
        while b"\0" not in self._received:
            piece = self._pipe.recv(65536)
            assert piece, f"Chromium has gone:\n{self.process.log}"
            self._received += piece
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)
