"""Throw-away certificate authorities, made with the openssl program."""

import ipaddress
import subprocess
from typing import NamedTuple

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc")


def openssl(*arguments):
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


def alternative_name(name):
    try:
        return f"IP:{ipaddress.ip_address(name)}"
    except ValueError:
        return f"DNS:{name}"


class Issued(NamedTuple):
    cert: object
    key: object
    ca: object

    def flags(self, prefix="--tls"):
        return tuple(
            part for name, path in self._asdict().items() for part in (f"{prefix}-{name}", path)
        )


class Authority:
    """It makes `folder`, and keeps its files there. Its own certificate is `path`."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.path, self.key, self.count = (
            folder,
            folder / "ca.pem",
            folder / "ca.key",
            0,
        )
        subject = ("-subj", f"/CN={folder.name}")
        openssl("req", "-x509", *NEW_KEY, *subject, "-keyout", self.key, "-out", self.path)

    def issue(self, *names, days=2):
        """For host names and addresses. With days below 0 it has expired."""
        self.count += 1
        cert, key, request = (self.folder / f"{self.count}.{end}" for end in ("pem", "key", "csr"))
        named = ",".join(map(alternative_name, names or ["localhost", "127.0.0.1", "::1"]))
        subject = ("-subj", "/CN=a test", "-addext", f"subjectAltName={named}")
        openssl("req", "-new", *NEW_KEY, *subject, "-keyout", key, "-out", request)
        signer = ("-CA", self.path, "-CAkey", self.key, "-copy_extensions", "copy")
        openssl("x509", "-req", "-in", request, *signer, "-days", days, "-out", cert)
        return Issued(cert, key, self.path)
