"""Tokens and TLS."""

import asyncio
import pickle

import pytest
from torch.testing import assert_close

import torchd
from tests.support.credentials import Authority, token_of, write_access
from tests.support.modules import Mlp, save_model


@pytest.fixture
def secured(serve, models, tmp_path):
    """A daemon, and the TLS options of a client."""
    save_model(models / "mlp", Mlp())
    authority = Authority(tmp_path / "ca")
    server, member = authority.issue("torchd"), authority.issue("member")
    access = write_access(tmp_path / "access", ops={"roles": "admin"}, web={"roles": "predict"})
    tls = "--tls-cert", server.cert, "--tls-key", server.key, "--tls-client-ca", authority.cert
    options = {"server_ca": authority.cert, "client_cert": member.cert, "client_key": member.key}
    return serve(*tls, "--access-file", access), options


def test_every_shape_of_call_carries_the_credentials(secured, connect, x):
    daemon, tls = secured
    client = connect(daemon, token=token_of("ops"), **tls)
    client.push("mlp", Mlp(1).state_dict())
    assert_close(dict(client.pull("mlp")), dict(Mlp(1).state_dict()))
    with client.stream("mlp") as stream:
        assert_close(stream.predict(x=x)["output"], Mlp(1)(x))
    with pickle.loads(pickle.dumps(client)) as copy:
        assert_close(copy.predict("mlp", x=x)["output"], Mlp(1)(x))
    assert "secret" not in repr(client)

    async def roll_back():
        async with torchd.AsyncClient(daemon.address, token=token_of("ops"), **tls) as other:
            await other.rollback("mlp")
            return await other.predict("mlp", x=x)

    assert_close(asyncio.run(roll_back())["output"], Mlp()(x))


def test_torchctls_variables_count_and_refusals_are_typed(secured, connect, monkeypatch, tmp_path):
    daemon, tls = secured
    with pytest.raises(torchd.UnavailableError, match="may need TLS"):
        connect(daemon).describe("mlp")
    with pytest.raises(torchd.UnauthenticatedError, match="client certificate"):
        connect(daemon, server_ca=tls["server_ca"]).describe("mlp")
    (tmp_path / "token").write_text(token_of("web") + "\n")
    for option, file in (tls | {"token_file": tmp_path / "token"}).items():
        monkeypatch.setenv(f"TORCHD_{option.upper()}", str(file))
    with pytest.raises(torchd.PermissionDeniedError, match="which 'web' lacks"):
        connect(daemon).pull("mlp")
    with pytest.raises(torchd.UnauthenticatedError, match="not in the access file"):
        connect(daemon, token="unknown").describe("mlp")
    assert "which 'web' lacks" in daemon.refusal("list")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"token": "secret\nHost: x"}, "one word"),
        ({"token": ""}, "one word"),
        ({"token_file": "secret-0123456789"}, "cannot read token_file"),
        ({"token": "secret", "token_file": __file__}, "not both"),
        ({"client_cert": __file__}, "go together"),
        ({"server_ca": __file__}, "holds no CERTIFICATE"),
        ({"server_ca": b"secret"}, "a file's path"),
    ],
)
def test_bad_options_are_named_and_not_quoted(options, phrase):
    with pytest.raises(torchd.InvalidArgumentError, match=phrase) as caught:
        torchd.Client(**options)
    assert "secret" not in str(caught.value)
