"""Environment variables, logs, files as people type them, and shell completion."""

import contextlib
import json
import os
import pty
import re
import subprocess
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.daemon import HTTP, Daemon, until
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN
from tests.support.programs import need
from tests.support.wire import predict_request


def run(program, *arguments, **variables):
    return subprocess.run(
        [BIN / program, *arguments], capture_output=True, text=True, env=os.environ | variables
    )


def flags_in(help_text):
    """Each flag, with all the text about it."""
    entries = re.split(
        r"^ +(?:-\w, +)?(?=--\w)",
        help_text.split("OPTIONS:")[1].split("SUBCOMMANDS:")[0],
        flags=re.M,
    )[1:]
    return {re.match(r"--([\w-]+)", entry)[1]: entry for entry in entries}


def test_every_flag_has_a_variable_and_words_in_its_help():
    overview = run("torchctl", "--help").stdout
    commands = re.findall(r"^  (\w+)  ", overview.split("SUBCOMMANDS:")[1], re.M)
    assert {"push", "memory", "completion"} <= set(commands)
    pages = {"TORCHD": run("torchd", "--help").stdout, "torchd": overview}
    pages |= {f"TORCHD_{name}": run("torchctl", name, "--help").stdout for name in commands}
    common = flags_in(overview).keys() - {"version"}
    for prefix, page in pages.items():
        for flag, entry in flags_in(page).items():
            if flag == "help" or "program version" in entry:
                assert "Env:" not in entry
                continue
            owner = "TORCHD" if flag in common else prefix
            variable = f"{owner}_{flag}".upper().replace("-", "_")
            assert re.search(rf"\(Env:{variable}\).*\n +\w", entry), entry


def test_variables_stand_for_flags_and_flags_win(tmp_path, state, x):
    paths = [save_model(tmp_path / name, Mlp()) for name in ("one", "two")]
    variables = {
        "TORCHD_PATH": ":".join(map(str, paths)),
        "TORCHD_STATE_DIR": str(state),
        "TORCHD_WORKERS": "3",
        "TORCHD_THREADS": "5",
        "TORCHD_GRPC": "not an address",
        "TORCHD_READY_WHEN": "ALL",
        "TORCHD_MAX_MESSAGE_SIZE": "2 kB",
        "TORCHD_ALLOW_MODULE_UPLOAD": "false",
        "TORCHD_DRAIN_DELAY": "",
    }
    daemon = Daemon("--threads", 1, env=os.environ | variables)
    try:
        assert "workers: 3, threads each: 1" in daemon.log()
        assert f"state folder: {state}" in daemon.log()
        assert "vs. 2000" in daemon.call("two", {"x": torch.ones(200, 4)}).exception().details()
        assert "--allow-module-upload" in daemon.refusal("push", "new", paths[0], "--create")
        listed = run("torchctl", "list", TORCHD_SERVER=daemon.address, TORCHD_JSON="1")
        assert [model["name"] for model in json.loads(listed.stdout)["models"]] == ["one", "two"]
        run("torchctl", "unload", "one", TORCHD_SERVER=daemon.address, TORCHD_UNLOAD_MESSAGE="why")
        assert daemon.events("one")[-1].message == "why"
        result = run(
            "torchctl",
            "label",
            "two",
            "a",
            "1",
            TORCHD_SERVER=daemon.address,
            TORCHD_LABEL_REMOVE="0",
        )
        assert (result.stderr, daemon.info("two").labels) == ("", {"a": 1})
    finally:
        daemon.stop()


@pytest.mark.parametrize(
    ("program", "variable", "value"),
    [
        ("torchd", "TORCHD_WORKERS", "0"),
        ("torchd", "TORCHD_WORKERS", "many"),
        ("torchd", "TORCHD_MAX_POOL_SIZE", "64XB"),
        ("torchd", "TORCHD_LOG_FORMAT", "xml"),
        ("torchd", "TORCHD_INSECURE_ADMIN", "maybe"),
        ("torchctl", "TORCHD_TIMEOUT", "5"),
        ("torchctl", "TORCHD_ROLLBACK_IF_CURRENT", "-1"),
    ],
)
def test_a_bad_variable_is_named_and_never_passed_over(models, program, variable, value):
    arguments = (
        ["--check", models]
        if program == "torchd"
        else ["--server", f"unix:{models}/none", "rollback", "m"]
    )
    result = run(program, *arguments, **{variable: value})
    assert (result.returncode, f"${variable}" in result.stderr) == (2, True), result.stderr


class Warns(Mlp):
    def forward(self, x):
        warnings.warn("mind the gap", stacklevel=2)
        return self.first(x)


class JsonDaemon(Daemon):
    def entries(self):
        *lines, _unfinished = super().log().split("\n")
        return [json.loads(line) for line in lines]

    def log(self):
        return "".join(f"{entry['level'].upper()} {entry['message']}\n" for entry in self.entries())


def test_a_json_log_has_each_requests_id_whichever_way_it_came(models, state, x):
    save_model(models / "mlp", Warns())
    daemon = JsonDaemon(
        models, "--state-dir", state, "--log-format", "json", "--log-requests", "all"
    )
    odd = 'two\nlines "\x1b ü'
    try:
        daemon.push("mlp", Mlp(1).state_dict(), request_id="push")
        daemon.call("mlp", {"x": x}, request_id=odd).result()
        daemon.inference.Predict(
            predict_request("mlp", {"x": x}), metadata=[("x-request-id", "header")]
        )
        daemon.refusal("predict", "mlp", "y=[1]", "--request-id", "ctl")
        body = {
            "id": "rest",
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [4], "data": [1] * 4}],
        }
        HTTP.open(
            f"http://{daemon.http_address}/v2/models/mlp/infer", json.dumps(body).encode()
        ).close()
    finally:
        daemon.stop()
    by_id = {entry["request_id"]: entry for entry in daemon.entries() if "request_id" in entry}
    assert {key: (entry["action"], entry.get("code")) for key, entry in by_id.items()} == {
        "push": ("push", None),
        odd: ("predict", "OK"),
        "header": ("predict", "OK"),
        "ctl": ("predict", "INVALID_ARGUMENT"),
        "rest": ("predict", "OK"),
    }
    assert {(entry["model"], entry["version"]) for entry in by_id.values()} == {("mlp", 2)}
    assert by_id["ctl"]["level"] == "warning"
    assert "WARNING LibTorch: mind the gap" in daemon.log()


def test_by_default_failed_requests_are_logged_but_cannot_flood_the_log(daemon, x):
    daemon.call("mlp", {"x": x}, request_id="good").result()
    assert daemon.call("mlp", {"y": x}, request_id="bad\n").exception()
    line = daemon.wait_for_log(r".*request 'bad.*")[0]
    assert re.search(
        r"WARNING model 'mlp' version 1: INVALID_ARGUMENT in .* ms: there is no input 'y'", line
    )
    while "came too fast to be logged" not in daemon.log():
        assert all(call.exception() for call in [daemon.call("absent", {}) for _ in range(100)])
    assert daemon.log().count("NOT_FOUND") < daemon.metric(
        "torchd_requests_total", code="NOT_FOUND"
    )
    assert "request 'good'" not in daemon.log()


@pytest.mark.parametrize(
    ("encoding", "newline", "size", "limit"),
    [
        ("utf-8-sig", "\r\n", "1kb", 1000),
        ("utf-16", "\r\n", "1 KiB", 1024),
        ("utf-8", "\r", "0.001MB", 1000),
    ],
)
def test_a_config_as_people_type_it(share, models, m, encoding, newline, size, limit):
    text = f"""# Größe
inputs:
  x: {{dtype: Float32, shape: [-1, 4]}}
device: CPU
batching:
  max_wait: 5MS
max_request_size: {size}
retention: {{max_age: 2 Days}}
checkpoint: {{allow_narrowing: Yes}}
"""
    (save_model(models / m, Mlp()) / "torchd.yaml").write_text(text, encoding, newline=newline)
    daemon = share()
    assert daemon.ctl("describe", m)["max_batch_size"] == 8
    daemon.predict(m, x=torch.ones(limit // 16, 4))
    refusal = daemon.call(m, {"x": torch.ones(limit // 16 + 1, 4)}).exception()
    assert (refusal.code().name, f"max_request_size is {limit}" in refusal.details()) == (
        "RESOURCE_EXHAUSTED",
        True,
    )


def test_npy_integers_stand_for_floats_only_where_nothing_is_lost(share, models, m, tmp_path):
    save_model(models / m, Mlp(), "inputs: {x: {dtype: F32}}")
    daemon = share()
    whole = np.arange(-4, 4).reshape(2, 4)
    for array in (
        whole,
        np.asfortranarray(whole.astype(">i4")),
        np.asfortranarray(whole.astype(">f4")),
    ):
        np.save(tmp_path / "x.npy", array)
        output = daemon.ctl("predict", m, f"x={tmp_path}/x.npy")["outputs"]["output"]
        assert_close(torch.tensor(output["data"]), Mlp()(torch.tensor(whole).float()).flatten())
    np.save(tmp_path / "x.npy", whole + 2**24 + 1)
    assert "is I64[2,4]" in daemon.refusal("predict", m, f"x={tmp_path}/x.npy")


SHELLS = {
    "bash": (["--norc", "-i"], "source <(torchctl completion bash)"),
    "zsh": (
        ["-f", "-i"],
        "autoload -U compinit; compinit -u -D; source <(torchctl completion zsh)",
    ),
    "fish": (["--no-config", "-i"], "torchctl completion fish | source"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(serve, models, tmp_path, shell):
    save_model(models / "my model", Mlp())
    daemon = serve()
    daemon.ctl("label", "my model", "stable", 1)
    (tmp_path / "weights.safetensors").touch()
    server = f"--server {daemon.address}"
    lines = {
        f"{server} ver\t my\t": ["versions", "my model"],
        f"{server} push my\t wei\t --dry\t": [
            "push",
            "my model",
            "weights.safetensors",
            "--dry-run",
        ],
        f"{server} activate my\t st\t": ["activate", "my model", "stable"],
        f"{server} predict my\t \t": ["predict", "my model", "x="],
    }
    # A stand-in records the lines that are entered, and passes the shell's own calls on.
    recorder = tmp_path / "bin/torchctl"
    recorder.parent.mkdir()
    recorder.write_text(f"""#!/bin/sh
case $1 in completion | __complete) exec {BIN}/torchctl "$@" ;; esac
shift 2; (IFS='|'; echo "$*" >>{tmp_path}/entered)""")
    recorder.chmod(0o755)
    (tmp_path / "entered").touch()

    options, setup = SHELLS[shell]
    env = {"PATH": f"{recorder.parent}:/usr/bin:/bin", "HOME": str(tmp_path), "TERM": "xterm"}
    keyboard, terminal = pty.openpty()
    os.set_blocking(keyboard, False)
    process = subprocess.Popen(
        ["setsid", "--ctty", need(shell), *options],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        cwd=tmp_path,
        env=env,
    )
    screen = bytearray()

    def entered():
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(keyboard, 65536))
        return [line.split("|") for line in (tmp_path / "entered").read_text().splitlines()]

    try:
        os.write(keyboard, f"{setup}; torchctl - - ready\n".encode())
        until(entered)
        for count, line in enumerate(lines, 2):
            os.write(keyboard, f"torchctl {line}\n".encode())
            until(lambda count=count: len(entered()) == count)
        assert entered()[1:] == list(lines.values()), screen
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
