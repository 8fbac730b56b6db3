"""An OIDC issuer. PyJWT signs its tokens, so they owe nothing to the code that checks them."""

import base64
import functools
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from .wire import Reply, Server

AUDIENCE = "registry.test"


def _number(value, size=None):
    data = value.to_bytes(size or (value.bit_length() + 7) // 8, "big")
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


@functools.cache
class Key:
    """A signing key. The same arguments give the same one, because RSA keys are slow to make."""

    def __init__(self, name, algorithm="ES256", bits=2048):
        self.name, self.algorithm = name, algorithm
        self.private = ec.generate_private_key(ec.SECP256R1()) if algorithm == "ES256" \
            else rsa.generate_private_key(65537, bits)
        public = self.private.public_key().public_numbers()
        self.jwk = {"kid": name, "use": "sig", "alg": algorithm} | (
            {"kty": "EC", "crv": "P-256", "x": _number(public.x, 32), "y": _number(public.y, 32)}
            if algorithm == "ES256" else
            {"kty": "RSA", "n": _number(public.n), "e": _number(public.e)})

    def sign(self, claims, **header):
        """Claims that are None are left out. The token is valid for five minutes."""
        now = int(time.time())
        claims = {"aud": AUDIENCE, "sub": "job", "iat": now, "nbf": now - 5, "exp": now + 300} \
            | claims
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, self.private,
                          self.algorithm, {"kid": self.name} | header)


class Issuer(Server):
    """It publishes `keys`, and counts the requests for them in `fetches`."""

    def __init__(self, tls):
        self.keys, self.fetches, self.discovery = [Key("first")], 0, {}
        super().__init__(tls)

    def settings(self, **settings):
        """This issuer as an item of auth.oidc."""
        return {"name": "ci", "issuer": self.url, "audience": AUDIENCE,
                "ca_file": self.tls.ca} | settings

    def token(self, key=None, **claims):
        return (key or self.keys[0]).sign({"iss": self.url} | claims)

    def answer(self, request):
        if request.path == "/.well-known/openid-configuration":
            return Reply(200, {"issuer": self.url, "jwks_uri": f"{self.url}/keys"} | self.discovery)
        if request.path != "/keys":
            return Reply(404)
        self.fetches += 1
        return Reply(200, {"keys": [key.jwk for key in self.keys]})
