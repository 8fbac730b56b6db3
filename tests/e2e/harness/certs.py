"""A certificate authority for tests, made with the openssl command."""

import ipaddress
import tempfile
from collections import namedtuple
from pathlib import Path

from .process import run

# Paths of PEM files: the certificate, its key, and the certificate of its issuer.
Certificate = namedtuple("Certificate", "cert key ca")

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


def _alt_name(name):
    try:
        return f"IP:{ipaddress.ip_address(name)}"
    except ValueError:
        return f"DNS:{name}"


class Authority:
    """`cert` and `key` are the paths of its own PEM files."""

    def __init__(self, folder, name="Test CA"):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.cert, self.key = self.folder / "ca.crt", self.folder / "ca.key"
        self._issued = {}
        run("openssl", "req", "-x509", *_NEW_KEY, "-keyout", self.key, "-out", self.cert,
            "-subj", f"/CN={name}", "-days", 3650,
            "-addext", "keyUsage=critical,keyCertSign,cRLSign")

    def issue(self, *names, days=90):
        """A Certificate, for a server or a client, for host names and addresses.

        Loopback's names are the default. The same arguments give the same files: do not change
        them. With `days` below zero it has expired.
        """
        names = names or ("localhost", "127.0.0.1", "::1")
        if (names, days) not in self._issued:
            self._issued[names, days] = self._sign(names, days)
        return self._issued[names, days]

    def _sign(self, names, days):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        cert, key = folder / "tls.crt", folder / "tls.key"
        request = run("openssl", "req", "-new", *_NEW_KEY, "-keyout", key,
                      "-subj", f"/CN={names[0]}",
                      "-addext", "subjectAltName=" + ",".join(map(_alt_name, names)),
                      "-addext", "extendedKeyUsage=serverAuth,clientAuth").stdout
        run("openssl", "x509", "-req", "-CA", self.cert, "-CAkey", self.key, "-days", days,
            "-copy_extensions", "copy", "-out", cert, input=request)
        return Certificate(cert, key, self.cert)
