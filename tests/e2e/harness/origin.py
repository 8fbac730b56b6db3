"""A scripted upstream registry, for the faults that a real one will not show on demand.

Where a method takes `match`, that is content (requests for its digest or tag), a request kind
such as "manifests" or "token", a function of the Request, or None for every request. `times`
limits how often a fault strikes; None is always. A fault can be ended with `remove()`.
"""

import base64
import os
import re
import threading
import time
from urllib.parse import parse_qsl

from .client import basic
from .content import KIB, OCI, Blob, Manifest, make_blob, make_image
from .process import wait_until
from .wire import Hangup, Reply, Server


def _matches(match, request):
    if isinstance(match, Blob):
        tag = getattr(match, "tag", None)
        return request.reference == match.digest or bool(
            tag and request.reference == tag and match.name.endswith(f"/{request.repo}"))
    return match is None or (match(request) if callable(match) else request.kind == match)


class Fault:
    """`hits` counts the times that it struck."""

    def __init__(self, times=None):
        self.hits = 0
        self._times = times
        self._lock = threading.Lock()

    def strike(self):
        with self._lock:
            if self._times is not None and self.hits >= self._times:
                return False
            self.hits += 1
            return True

    def await_hits(self, count=1):
        wait_until(lambda: self.hits >= count, f"{count} request(s) to reach the fault")

    def remove(self):
        self._times = 0


class Gate(Fault):
    """Holds replies until it is opened."""

    def __init__(self, times=None):
        super().__init__(times)
        self._opened = threading.Event()

    def wait(self, *_):
        self._opened.wait()

    def open(self):
        super().remove()
        self._opened.set()

    remove = open


class TokenService:
    """Bearer tokens, bound to their scopes. Its attributes may be changed at any time.

    users       {name: password}; None gives anyone a token
    public      repositories that need no login although there are users
    expires_in  seconds, or None to leave it unsaid
    field       "token" or "access_token"
    service     the challenge's service, or None
    padding     extra characters in each token
    refresh_tokens, issued (the tokens given out), realm
    """

    def __init__(self, realm, users=None, public=(), expires_in=300, field="token",
                 service="origin", padding=0, refresh_tokens=()):
        self.realm, self.users, self.public = realm, users, public
        self.expires_in, self.field, self.service = expires_in, field, service
        self.padding, self.refresh_tokens = padding, refresh_tokens
        self.issued = []
        self._grants = {}

    def revoke(self):
        """Every token given out so far stops working."""
        self._grants = {}

    def issue(self, request):
        pairs = parse_qsl(request.body.decode() or request.target.partition("?")[2])
        known = self._login(request, dict(pairs))
        if known is False:
            return Reply.error(401, "UNAUTHORIZED")
        scopes = " ".join(value for key, value in pairs if key == "scope")
        repos = {repo for repo in re.findall(r"repository:(\S+):\S*pull", scopes)
                 if known or self.users is None or repo in self.public}
        token = "token-" + os.urandom(12).hex() + "x" * self.padding
        self._grants[token] = repos, time.monotonic() + (self.expires_in or 60)
        self.issued.append(token)
        body = {"access_token" if request.method == "POST" else self.field: token}
        return Reply(200, body | ({"expires_in": self.expires_in} if self.expires_in else {}))

    def challenge(self, request):
        """The 401 for a request without a good token, else None."""
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        repos, expiry = self._grants.get(token, ((), 0))
        valid = time.monotonic() < expiry
        if valid and (request.repo is None or request.repo in repos):
            return None
        fields = {
            "realm": self.realm,
            "service": self.service,
            "scope": request.repo and f"repository:{request.repo}:pull",
            "error": "insufficient_scope" if valid else token and "invalid_token",
        }
        header = "Bearer " + ",".join(f'{k}="{v}"' for k, v in fields.items() if v)
        return Reply.error(401, "UNAUTHORIZED", {"WWW-Authenticate": header})

    def _login(self, request, form):
        """True for a right login, False for a wrong one, None for none."""
        scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
        if "refresh_token" in form:
            return form["refresh_token"] in self.refresh_tokens
        if scheme == "Basic":
            user, _, password = base64.b64decode(encoded).decode().partition(":")
        elif "username" in form:
            user, password = form["username"], form.get("password")
        else:
            return None
        return self.users is None or self.users.get(user) == password


class Origin(Server):
    """`name` is the host that Stowage's config knows it by; other options are Server's.

    Switches: `ranges` (False ignores Range), `chunked` (True leaves out Content-Length) and
    `rate` (body bytes per second on each connection). `log` holds every Request.
    """

    def __init__(self, name="origin.test", **options):
        self.name = name
        self.ranges, self.chunked, self.rate = True, False, None
        self.log = []
        self._content = {}
        self._tags = {}
        self._hooks, self._edits, self._body_faults, self._faults = [], [], [], []
        self._guard = lambda request: None
        super().__init__(**options)

    def upstream(self, **settings):
        """Its entry in `upstreams`."""
        return {"url": self.url} | ({"ca_file": self.tls.ca} if self.tls else {}) | settings

    # Content. What these return is placed at NAME/REPO, ready to be pulled through Stowage.

    def add(self, repo, content, tag=None):
        if not isinstance(content, Manifest):
            self._content[repo, "blobs", content.digest] = content
            return content.at(f"{self.name}/{repo}")
        for part in content.walk():
            self._content[repo, part.route, part.digest] = part
        if tag:
            self._tags[repo, tag] = content.digest
        return content.at(f"{self.name}/{repo}", tag)

    def add_blob(self, repo, size=KIB, **options):
        return self.add(repo, make_blob(size, **options))

    def add_image(self, repo, tag="latest", **options):
        """Takes make_image's options. Moves the tag if it exists."""
        return self.add(repo, make_image(**options), tag)

    def remove_tag(self, repo, tag):
        del self._tags[repo, tag]

    def remove(self, repo, content):
        del self._content[repo, content.route, content.digest]

    # What happened.

    def requests(self, match=None, method=None):
        return [request for request in list(self.log)
                if _matches(match, request) and method in (None, request.method)]

    def bytes_sent(self, match=None):
        """Body bytes of successful replies."""
        return sum(r.sent for r in self.requests(match) if r.status in (200, 206))

    # Faults before a reply.

    def hook(self, function, match=None, times=None):
        """Calls `function(request)` first. A Reply from it is sent; None goes on as usual.

        It may block, raise Hangup, or change the usual reply, which is `origin.serve(request)`.
        """
        return self._add(self._hooks, Fault(times), match, function)

    def fail(self, status, match=None, times=None, headers=None, body=None):
        if body is None:
            body = {"errors": [{"code": "UNKNOWN", "message": f"scripted {status}"}]}
        return self.hook(lambda _: Reply(status, body, headers), match, times)

    def hang(self, match=None, times=None):
        """Reads the request and never answers."""
        return self.hook(lambda request: request.await_hangup(), match, times)

    def pause(self, match=None, times=None):
        """Returns a Gate that holds replies before their headers."""
        gate = Gate(times)
        return self._add(self._hooks, gate, match, gate.wait)

    def limit_rate(self, interval, match=None, headers=None):
        """Answers 429 to a request that comes within `interval` seconds of the last allowed one."""
        lock, allowed_at = threading.Lock(), 0

        def limit(_):
            nonlocal allowed_at
            with lock:
                if time.monotonic() - allowed_at < interval:
                    return Reply.error(429, "TOOMANYREQUESTS", headers)
                allowed_at = time.monotonic()

        return self.hook(limit, match)

    def set_headers(self, headers, match=None, times=None):
        """Adds or replaces reply headers; None as a value removes one."""
        return self._add(self._edits, Fault(times), match, headers)

    # Faults in a body. Offsets count from the start of the blob, whatever range was asked for.

    def pause_at(self, blob, offset):
        """Returns a Gate that holds every byte from `offset` on, on all connections."""
        return self._add(self._body_faults, Gate(), blob, ("pause", offset))

    def cut_at(self, blob, offset, times=1, reset=False):
        return self._add(self._body_faults, Fault(times), blob,
                         ("reset" if reset else "cut", offset))

    def stall_at(self, blob, offset, times=1):
        """The connection that gets there goes silent for good."""
        return self._add(self._body_faults, Fault(times), blob, ("stall", offset))

    def flip_at(self, blob, offset, times=1):
        return self._add(self._body_faults, Fault(times), blob, ("flip", offset))

    def clear_faults(self):
        """Removes every hook and fault, and opens every gate."""
        for fault in self._faults:
            fault.remove()

    # Logins and redirects.

    def require_basic(self, user, password):
        def guard(request):
            if request.headers.get("Authorization") != basic(user, password)["Authorization"]:
                return Reply.error(401, "UNAUTHORIZED", {"WWW-Authenticate": 'Basic realm="test"'})

        self._guard = guard

    def require_token(self, users=None, issuer=None, **options):
        """Returns the TokenService, which answers at /token here or on the origin `issuer`."""
        issuer = issuer or self
        tokens = TokenService(f"{issuer.url}/token", users, **options)
        issuer.tokens, self._guard = tokens, tokens.challenge
        return tokens

    def redirect_to(self, other, match="blobs", status=307, base=None, times=None):
        """Sends authorized requests to the origin `other`, which shares this one's content.

        `base` stands in for its URL. Each Location has a new `signature` in its query.
        """
        other._content, other._tags = self._content, self._tags

        def redirect(request):
            location = f"{base or other.url}{request.path}?signature={os.urandom(6).hex()}%2F%3d"
            return self._guard(request) or Reply(status, headers={"Location": location})

        return self.hook(redirect, match, times)

    # Answering.

    tokens = None

    def answer(self, request):
        self.log.append(request)
        replies = (function(request) for function in self._striking(self._hooks, request))
        reply = next(filter(None, replies), None) or self.serve(request)
        for headers in self._striking(self._edits, request):
            reply.headers |= headers
        return reply

    def serve(self, request):
        """What a sound registry would answer, but for the faults in bodies."""
        if request.kind == "token" and self.tokens:
            return self.tokens.issue(request)
        if refusal := self._guard(request):
            return refusal
        if request.method not in ("GET", "HEAD"):
            return Reply.error(405, "UNSUPPORTED")
        if request.kind == "ping":
            return Reply(200, {})
        if request.kind == "tags":
            return self._list_tags(request)
        if request.kind == "referrers":
            return self._list_referrers(request)
        digest = self._tags.get((request.repo, request.reference), request.reference)
        if content := self._content.get((request.repo, request.kind, digest)):
            return self._send_content(request, content)
        return Reply.error(404, "BLOB_UNKNOWN" if request.kind == "blobs" else "MANIFEST_UNKNOWN")

    def _add(self, faults, fault, match, action):
        self._faults.append(fault)
        faults.append((fault, match, action))
        return fault

    def _striking(self, faults, request):
        return (action for fault, match, action in list(faults)
                if _matches(match, request) and fault.strike())

    def _list_tags(self, request):
        tags = sorted(tag for repo, tag in list(self._tags) if repo == request.repo)
        if not tags:
            return Reply.error(404, "NAME_UNKNOWN")
        tags = [tag for tag in tags if tag > request.query.get("last", "")]
        page = tags[:int(request.query.get("n", len(tags)))]
        more = 0 < len(page) < len(tags)
        link = f'<{request.path}?n={len(page)}&last={page[-1]}>; rel="next"' if more else None
        return Reply(200, {"name": request.repo, "tags": page}, {"Link": link})

    def _list_referrers(self, request):
        entries = []
        for (repo, route, _), item in list(self._content.items()):
            document = item.document if (repo, route) == (request.repo, "manifests") else {}
            if document.get("subject", {}).get("digest") == request.reference:
                extra = {k: document[k] for k in ("artifactType", "annotations") if k in document}
                entries.append(item.descriptor() | extra)
        return Reply(200, {"schemaVersion": 2, "mediaType": OCI.index, "manifests": entries},
                     {"Content-Type": OCI.index})

    def _send_content(self, request, content):
        status, start, end = 200, 0, content.size
        headers = {"Docker-Content-Digest": content.digest, "Content-Type": content.media_type}
        if request.kind == "blobs":
            headers["Content-Type"] = "application/octet-stream"
            headers["Accept-Ranges"] = "bytes" if self.ranges else None
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if asked and self.ranges and request.kind == "blobs":
            status, start, end = 206, int(asked[1]), min(end, int(asked[2] or end) + 1)
            if start >= end:
                return Reply(416, headers={"Content-Range": f"bytes */{content.size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{content.size}"
        reply = Reply(status, self._body(request, content, start, end), headers, end - start)
        reply.chunked = self.chunked
        return reply

    def _body(self, request, content, start, end):
        due = [(max(offset, start), kind, fault)
               for fault, blob, (kind, offset) in list(self._body_faults)
               if blob.digest == content.digest and offset < end
               and (offset >= start or kind == "pause")]
        for offset, kind, fault in sorted(due, key=lambda item: item[0]):
            yield from self._paced(content, start, offset)
            start = max(start, offset)
            if not fault.strike():
                continue
            if kind == "pause":
                fault.wait()
            elif kind == "stall":
                request.await_hangup()
            elif kind == "flip":
                yield bytes([content.read(start, start + 1)[0] ^ 1])
                start += 1
            else:
                raise Hangup(reset=kind == "reset")
        yield from self._paced(content, start, end)

    def _paced(self, content, start, end):
        while start < end and (rate := self.rate):
            step = min(end - start, max(1, rate // 50))
            time.sleep(step / rate)
            yield content.read(start, start + step)
            start += step
        yield from content.chunks(start, end)
