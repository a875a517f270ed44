"""A client's token and TLS files."""

import os
import re
from pathlib import Path
from typing import TypedDict

import grpc

from torchd._errors import InvalidArgumentError
from torchd._options import PathLike

_FILES = ("token_file", "server_ca", "client_cert", "client_key")
_TRUE = ("1", "true", "yes", "on", "y", "t")
_FALSE = ("", "0", "false", "no", "off", "n", "f")


class SecurityOptions(TypedDict, total=False):
    token: str | None
    token_file: PathLike | None
    tls: bool | None
    server_ca: PathLike | None
    client_cert: PathLike | None
    client_key: PathLike | None


class Security:
    """An option that is not given comes from torchctl's variable, such as $TORCHD_SERVER_CA."""

    def __init__(self, options: SecurityOptions) -> None:
        files = {name: options.get(name) or _variable(name) for name in _FILES}
        if options.get("token") is not None and options.get("token_file") is not None:
            raise InvalidArgumentError("give token or token_file, not both")
        token = options.get("token")
        if token is None and files["token_file"]:
            token = _read("token_file", files["token_file"]).decode("utf-8-sig", "replace")
        elif token is None:
            token = _variable("token") or None
        self.metadata = () if token is None else (("authorization", f"Bearer {_checked(token)}"),)

        if bool(files["client_cert"]) != bool(files["client_key"]):
            raise InvalidArgumentError("client_cert and client_key go together")
        pems = (
            _pem("server_ca", files["server_ca"], "CERTIFICATE"),
            _pem("client_key", files["client_key"], "PRIVATE KEY"),
            _pem("client_cert", files["client_cert"], "CERTIFICATE"),
        )
        tls = options.get("tls")
        if tls is None:
            tls = any(pems) or _variable_says_tls()
        elif not tls and (options.get("server_ca") or options.get("client_cert")):
            raise InvalidArgumentError("server_ca and client_cert need TLS, but tls is False")
        self.credentials = grpc.ssl_channel_credentials(*pems) if tls else None
        # For a copy in another process, which must not send the token in the clear.
        self.options: SecurityOptions = {**options, "tls": True} if tls else options


def _variable(option: str) -> str:
    return os.environ.get(f"TORCHD_{option.upper()}", "")


def _variable_says_tls() -> bool:
    value = _variable("tls").lower()
    if value not in _TRUE + _FALSE:
        raise InvalidArgumentError(f"$TORCHD_TLS is {value!r}; expected true or false")
    return value in _TRUE


def _checked(token: object) -> str:
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token.strip()):
        raise InvalidArgumentError("a token is one word of printable ASCII")
    return token.strip()


def _read(option: str, file: object) -> bytes:
    """The error does not quote `file`, which may be the secret itself, given by mistake."""
    if not isinstance(file, str | os.PathLike):
        raise InvalidArgumentError(f"{option} must be a file's path")
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {option}: {error.strerror}") from None


def _pem(option: str, file: object, what: str) -> bytes | None:
    if not file:
        return None
    text = _read(option, file)
    if f"{what}-----".encode() not in text or b"ENCRYPTED" in text:
        raise InvalidArgumentError(f"{option} holds no {what} in unencrypted PEM form")
    return text
