import contextlib
import hashlib

import grpc
import pytest


@contextlib.contextmanager
def refused(code, *phrases):
    """The block must fail with this gRPC code, and with each phrase but no backtrace."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    message = caught.value.details()
    assert caught.value.code().name == code, message
    for phrase in phrases:
        assert phrase in message
    for noise in ("frame #", "Traceback", "Exception raised from"):
        assert noise not in message


def contents_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
