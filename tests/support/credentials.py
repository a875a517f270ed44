"""Certificates from the openssl program, and access files."""

import json
import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

import grpc


def token_of(name):
    return f"secret-of-{name}-0123456789"


def bearer(name):
    return (("authorization", f"Bearer {token_of(name)}"),)


def write_access(file, **entries):
    """Each entry has its name's token, unless it says otherwise."""
    own = {"token_file", "token_sha256", "certificate", "anyone"}
    for name, entry in entries.items():
        if not own & entry.keys():
            entry["token"] = token_of(name)
    file.write_text(json.dumps(entries, indent=1))
    return file


class Identity(NamedTuple):
    cert: Path
    key: Path


class Authority:
    def __init__(self, folder, parent=None):
        folder.mkdir()
        self.folder = folder
        signer = ("-CA", parent.cert, "-CAkey", parent.key) if parent else ()
        self.cert, self.key = self._make(f"{folder.name}-authority", *signer)

    def _make(self, name, *options):
        made = Identity(self.folder / f"{name}.pem", self.folder / f"{name}.key")
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-noenc", "-subj", f"/CN={name}"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-out", made.cert, "-keyout", made.key]
        subprocess.run([*command, *options], check=True, capture_output=True)
        return made

    def issue(self, name, *options, names="IP:127.0.0.1"):
        extensions = "-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"
        return self._make(name, "-CA", self.cert, "-CAkey", self.key, *extensions, *options)

    def channel(self, daemon, identity=None):
        """A new connection that trusts this authority."""
        own = (identity.key.read_bytes(), identity.cert.read_bytes()) if identity else ()
        credentials = grpc.ssl_channel_credentials(self.cert.read_bytes(), *own)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(daemon.address, credentials, options)

    def context(self, identity=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.cert)
        if identity:
            context.load_cert_chain(*identity)
        return context
