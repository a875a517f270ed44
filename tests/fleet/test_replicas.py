"""Replicas that follow one another through a bucket."""

import asyncio
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch.testing import assert_close

import torchd
from tests.e2e.test_auto_rollback import BAD, CONFIG, FINE, GOOD, NAN, Faulty, push, send
from tests.support.checks import refused
from tests.support.credentials import bearer, token_of, write_access
from tests.support.daemon import until
from tests.support.files import write
from tests.support.fleet import Balancer, Fleet
from tests.support.load import under_load
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.paths import BIN
from tests.support.relay import Relay
from tests.support.s3 import S3, Request, error
from tests.support.servers import free_port
from tests.support.triton import MLP_CONFIG, save_triton, save_version
from tests.support.wire import admin_pb, outputs_of


def checkpoint(folder, seed):
    return write(folder / f"{seed}.safetensors", Mlp(seed).state_dict())


def versions_served(replica, model="mlp"):
    return {
        each["name"]: next((m["version"] for m in each["models"] if m["name"] == model), None)
        for each in replica.ctl("fleet")["replicas"]
        if each["live"]
    }


def test_under_load_a_fleet_takes_a_push_a_kill_a_newcomer_an_outage_and_a_rollback(seed, tmp_path):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(4)]
    modules = {version: Mlp(version - 1) for version in range(1, 5)}
    with S3(tmp_path / "s3") as s3, Fleet(s3) as fleet:
        a, b, c = (fleet.add(seed, "--grpc", address) for address in addresses[:3])
        balancer = Balancer(addresses)

        def answered(replica):
            return replica.metric("torchd_requests_total", model="mlp") or 0

        with balancer.channel, under_load(balancer, "mlp", modules) as load:
            until(lambda: all(answered(replica) for replica in (a, b, c)))
            assert b.ctl("push", "mlp", checkpoint(tmp_path, 1), "--wait")["version"] == 2
            assert set(load.wait(50)) == {2}

            assert c.ctl("push", "mlp", checkpoint(tmp_path, 2))["version"] == 3
            c.kill()
            fleet.until_all_serve("mlp", 3)
            assert set(load.wait(50)) == {3}

            d = fleet.add("--grpc", addresses[3])
            assert d.info("mlp").current_version == 3
            until(lambda: answered(d))
            until(lambda: versions_served(a) == {"a": 3, "b": 3, "d": 3})

            s3.kill()
            until(lambda: [r.metric("torchd_store_up") for r in (a, b, d)] == [0, 0, 0])
            assert "while the bucket is down" in a.refusal("rollback", "mlp")
            with refused("UNAVAILABLE", "while the bucket is down", fleet.url):
                d.push("mlp", Mlp(9).state_dict())
            assert set(load.wait(50)) == {3}
            assert [r.get("/v2/health/ready")[0] for r in (a, b, d)] == [200, 200, 200]
            assert list(b.versions("mlp")) == [1, 2, 3]

            s3.start()
            assert d.ctl("rollback", "mlp", "--wait")["version"] == 2
            assert set(load.wait(50)) == {2}
            assert a.ctl("push", "mlp", checkpoint(tmp_path, 3), "--wait")["version"] == 4
            assert set(load.wait(50)) == {4}

        for version in (2, 3, 4):
            assert d.pull("mlp", version) == checkpoint(tmp_path, version - 1).read_bytes()
        actions = [event.action for event in b.events("mlp")]
        assert actions == ["folder", "push", "push", "rollback", "push"]
        assert fleet.stray_files("mlp") == set()


def test_of_racing_pushes_none_is_lost(fleet, seed, x):
    replicas = [fleet.add(seed), fleet.add(), fleet.add()]
    start = Barrier(3)

    def push_four(index):
        made = {}
        for weights in [modules[index * 4 + turn] for turn in range(4)]:
            start.wait(60)
            made[replicas[index].push("mlp", weights.state_dict()).version] = weights
        return made

    modules = [Mlp(seed) for seed in range(1, 13)]
    with ThreadPoolExecutor(3) as pool:
        made = {number: m for each in pool.map(push_four, range(3)) for number, m in each.items()}
    assert sorted(made) == list(range(2, 14))
    for number, module in made.items():
        replicas[0].ctl("activate", "mlp", number, "--wait")
        assert_close(replicas[1 + number % 2].predict("mlp", x=x)["output"], module(x))
    assert fleet.stray_files("mlp") == set()


def test_every_kind_of_change_reaches_the_others(fleet, seed, x):
    a, b = fleet.add(seed), fleet.add()
    watch = b.admin.WatchEvents(admin_pb.WatchEventsRequest(model="mlp", history=1), timeout=120)
    assert next(watch).event.action == "folder"
    a.push("mlp", Mlp(1).state_dict(), stage=True, message="try this")
    a.ctl("canary", "mlp", 2, 50, "--wait")
    assert {b.call("mlp", {"x": x}).result().version for _ in range(4)} == {1, 2}
    b.ctl("label", "mlp", "next", 2, "--wait")
    assert_close(outputs_of(a.call("mlp", {"x": x}, label="next").result())["output"], Mlp(1)(x))
    a.ctl("shadow", "mlp", 2, "--wait")
    assert b.info("mlp").shadow.version == 2
    a.ctl("activate", "mlp", 2)
    b.ctl("rollback", "mlp", "--wait")
    assert (a.info("mlp").current_version, a.info("mlp").held) == (1, True)
    assert a.push("mlp", Mlp(2).state_dict(), automatic=True).staged
    a.ctl("unload", "mlp", "--wait")
    with refused("FAILED_PRECONDITION", "unloaded"):
        b.predict("mlp", x=x)
    b.ctl("load", "mlp")
    b.ctl("resume", "mlp", "--wait")
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))
    stored = a.events("mlp")[1:]
    assert [next(watch).event for _ in stored] == stored
    assert (stored[0].message, stored[0].author) == ("try this", a.events("mlp")[2].author)
    watch.cancel()

    b.ctl("delete", "mlp", "--wait")
    assert (a.info("mlp"), fleet.keys("files")) == (None, [])
    assert fleet.add(seed).info("mlp") is None
    assert a.ctl("load", "mlp", "--wait")["version"] == 4
    assert_close(b.predict("mlp", x=x)["output"], Mlp(0)(x))


def test_a_replica_that_has_not_polled_yet_changes_the_true_state(fleet, tmp_path, x):
    a = fleet.add("--allow-module-upload")
    b = fleet.add(poll="1h")
    a.ctl("push", "--create", "mlp", save_model(tmp_path / "mlp", Mlp()))
    assert b.push("mlp", Mlp(1).state_dict(), request_id="first").version == 2
    assert a.push("mlp", Mlp(2).state_dict(), request_id="second").version == 3
    with refused("ABORTED", "version 3 is current"):
        b.push("mlp", Mlp(3).state_dict(), if_current=2)
    again = b.push("mlp", Mlp(2).state_dict(), request_id="second")
    assert (again.version, again.replayed) == (3, True)
    assert_close(b.predict("mlp", x=x)["output"], Mlp(2)(x))


def test_one_replicas_automatic_rollback_is_everyones(fleet, models):
    save_model(models / "m", Faulty(), CONFIG)
    a, b = fleet.add(models), fleet.add()
    push(a, NAN)
    fleet.until_all_serve("m", 2)
    until(lambda: send(b, BAD) or b.info("m").current_version == 1)
    fleet.until_all_serve("m", 1)
    assert a.info("m").held


def test_a_trial_outlasts_an_outage(fleet, proxy, models):
    module = Faulty()
    module.register_buffer("pad", torch.zeros(200_000))  # so that no copy of its file is kept
    save_model(models / "m", module, CONFIG + "keep_warm: 0")
    a = fleet.add(models, through=proxy)
    for fault in (FINE, NAN):
        a.push(
            "m", module.state_dict() | {"fault": torch.tensor(fault), "pad": torch.randn(200_000)}
        )
    proxy.handle = lambda _: error(503, "SlowDown")
    until(lambda: a.metric("torchd_store_up") == 0)
    until(lambda: send(a, BAD) or "its trial has to wait" in a.log())
    proxy.handle = Request.forward
    until(lambda: send(a, GOOD) or a.info("m").current_version == 2)


def test_a_cancelled_push_that_loses_its_race_undoes_no_rollback(fleet, proxy, seed, tmp_path):
    a, b = fleet.add(seed, through=proxy), fleet.add()
    b.push("mlp", Mlp(1).state_dict())
    command = BIN / "torchctl", "--server", a.address, "push", "mlp", checkpoint(tmp_path, 2)
    with proxy.holding(lambda request: request.writes("files")) as held:
        with subprocess.Popen(command) as pushing:
            assert held.wait(60)
            pushing.kill()
        b.ctl("rollback", "mlp")
    a.wait_for_log("the call ended, and another change came first")
    assert (list(b.versions("mlp")), b.info("mlp").held) == ([1, 2], True)


def test_a_version_that_is_rolled_back_while_it_loads_never_serves(fleet, proxy, seed):
    a, b = fleet.add(seed), fleet.add(through=proxy)
    with proxy.holding(lambda request: "/files/" in request.path) as held:
        a.push("mlp", Mlp(1).state_dict())
        assert held.wait(60)
        a.ctl("rollback", "mlp")
    until(lambda: b.info("mlp").held)
    assert b.metric("torchd_swaps_total", result="success") == 0


def test_a_broken_folder_does_not_keep_the_seeding_open(fleet, models):
    config = MLP_CONFIG + "version_policy { all {} }"
    folder = save_triton(models / "m", config, {1: Mlp(1), 2: Mlp(2)})
    (folder / "2/model.pt").write_bytes(b"no module")
    a = fleet.add(models, ready=False)
    until(lambda: a.info("m").current_version == 1)
    assert a.push("m", Mlp(3).state_dict()).version == 3
    save_version(folder, 9, Mlp(9))
    a.wait_for_log("its folder here is not in use")
    a.ctl("load", "m")
    assert list(a.versions("m")) == [1, 3]


def test_folders_only_seed(fleet, tmp_path, x):
    folders = [tmp_path / name for name in "abc"]
    for index, folder in enumerate(folders):
        save_model(folder / "mlp", Mlp(index))
        versions = {index + 1: Mlp(index), 7: Mlp(index + 10)}
        save_triton(folder / "numbered", MLP_CONFIG + "version_policy { all {} }", versions)
    save_model(folders[2] / "own", Mlp(5))
    replicas = [fleet.add(folder, ready=False) for folder in folders]
    for replica in replicas:
        replica.wait_for_log("INFO +ready")
    fleet.until_all_serve("own", 1)
    answer = replicas[0].predict("mlp", x=x)["output"]
    (winner,) = (index for index in range(3) if torch.allclose(answer, Mlp(index)(x)))
    listed = list(replicas[0].versions("numbered"))
    assert listed in ([1, 7], [2, 7], [3, 7])
    for replica in replicas:
        assert_close(replica.predict("mlp", x=x)["output"], answer)
        assert list(replica.versions("mlp")) == [1]
        assert list(replica.versions("numbered")) == listed
        outputs = replica.predict("numbered", INPUT__0=x)
        assert_close(next(iter(outputs.values())), Mlp(listed[0] + 9)(x))

    generation = fleet.envelope("mlp")["manifest"]["generation"]
    assert replicas[winner].ctl("describe", "mlp")["warnings"] == []
    write(folders[winner] / "mlp/model.safetensors", Mlp(8).state_dict())
    replicas[winner].wait_for_log("'mlp': its folder here is not in use")
    shutil.rmtree(folders[2] / "own")
    replicas[winner].ctl("load", "mlp")
    assert fleet.envelope("mlp")["manifest"]["generation"] == generation
    assert_close(replicas[2].predict("own", x=x)["output"], Mlp(5)(x))


def test_a_newcomer_is_ready_only_with_what_is_current_by_then(fleet, proxy, seed):
    a = fleet.add(seed)
    with proxy.holding(lambda request: "/files/" in request.path) as held:
        b = fleet.add(through=proxy, ready=False)
        assert held.wait(60)
        assert b.get("/v2/health/ready")[0] != 200
        a.push("mlp", Mlp(1).state_dict())
    until(lambda: b.get("/v2/health/ready")[0] == 200)
    assert b.info("mlp").current_version == 2


def test_a_replica_that_cannot_follow_keeps_serving_and_is_named(fleet, proxy, seed, tmp_path, x):
    a, b = fleet.add(seed), fleet.add(through=proxy)
    proxy.handle = lambda r: error(403, "AccessDenied") if "/files/" in r.path else r.forward()
    why = a.refusal("push", "mlp", checkpoint(tmp_path, 1), "--wait")
    assert "is stored, but has not reached 1 of 2 live members" in why
    assert "\n  b serves version 1; version 2: cannot read" in why
    assert_close(b.predict("mlp", x=x)["output"], Mlp(0)(x))
    assert "this member is behind" in b.info("mlp").problem
    assert (b.metric("torchd_model_behind"), a.metric("torchd_model_behind")) == (1, 0)
    rows = [line.split() for line in a.run_ctl("fleet").stdout.splitlines()]
    assert rows[1][:5] == ["a", "ready", "mlp", "serving", "2"]
    assert rows[2][:6] == ["b", "ready", "mlp", "serving,", "behind", "1"]

    # What it cannot load, it can still roll back.
    assert b.ctl("rollback", "mlp", "--wait")["previous_version"] == 2
    assert "\n  b serves version 1; " in a.refusal("canary", "mlp", 2, 10, "--wait")
    a.ctl("activate", "mlp", 2)
    proxy.handle = Request.forward
    until(lambda: b.info("mlp").current_version == 2)
    assert (b.info("mlp").problem, b.metric("torchd_model_behind")) == ("", 0)


def test_a_wait_names_the_slow_and_passes_over_the_dead(fleet, seed, tmp_path):
    a, _, c = fleet.add(seed), fleet.add(poll="1h"), fleet.add()
    until(lambda: versions_served(a) == {"a": 1, "b": 1, "c": 1})
    why = a.refusal("push", "mlp", checkpoint(tmp_path, 1), "--wait", "--wait-timeout", "1s")
    assert "b serves version 1, and has yet to catch up" in why
    fleet.replicas[1].stop()
    assert "b" not in fleet.keys("replicas")

    c.process.send_signal(signal.SIGSTOP)
    try:
        result = a.run_ctl("push", "mlp", checkpoint(tmp_path, 2), "--wait")
        assert result.stdout.endswith("it has reached 1 live member; silent: 'c'\n"), result.stderr
        assert "silent for" in a.run_ctl("fleet").stdout
    finally:
        c.process.send_signal(signal.SIGCONT)
    until(lambda: versions_served(a) == {"a": 3, "c": 3})


def test_a_wait_fails_if_its_version_is_rolled_back_but_not_if_it_is_superseded(fleet, seed):
    with torchd.Client(fleet.add(seed).address) as client:
        first, staged = client.push("mlp", Mlp(1)), client.push("mlp", Mlp(2), stage=True)
        last = client.push("mlp", Mlp(3))
        client.rollback("mlp")
        assert len(client.wait(first)) == len(client.wait(staged)) == 1
        with pytest.raises(torchd.AbortedError, match="version 4 has been rolled back since"):
            client.wait(last)
        client.activate("mlp", 3)
        client.rollback("mlp")
        canary = client.canary("mlp", 3, 10)
        client.rollback("mlp")
        with pytest.raises(torchd.AbortedError, match="version 3 has been rolled back since"):
            client.wait(canary)


def test_the_python_client_waits_too(fleet, seed):
    a, b = fleet.add(seed), fleet.add()

    async def roll_back():
        async with torchd.AsyncClient(b.address) as client:
            return await client.wait(await client.rollback("mlp"))

    with torchd.Client(a.address, timeout=60) as client:
        replicas = client.wait(client.push("mlp", Mlp(1)))
        assert [(each.name, each.models[0].version) for each in replicas] == [("a", 2), ("b", 2)]
        assert [each.models[0].version for each in asyncio.run(roll_back())] == [1, 1]
        c = fleet.add(poll="1h")  # so its heartbeat lasts while it is stopped
        c.process.send_signal(signal.SIGSTOP)
        try:
            assert [each.name for each in client.fleet()] == ["a", "b", "c"]
            with pytest.raises(torchd.FailedPreconditionError, match=r"has not reached .*'c'$"):
                client.wait(client.push("mlp", Mlp(2)), 0.5)
        finally:
            c.process.send_signal(signal.SIGCONT)


def test_an_old_connection_is_renewed_and_no_call_fails_for_it(serve, seed, x):
    daemon = serve("--max-connection-age", "200ms")
    with (
        Relay(daemon.address) as relay,
        torchd.Client(relay.address) as client,
        client.stream("mlp") as stream,
    ):
        stream.predict(x=x)
        until(lambda: client.predict("mlp", x=x) and relay.connections > 3)
        assert_close(stream.predict(x=x)["output"], Mlp()(x))


def test_without_a_bucket_a_daemon_is_a_fleet_of_one(serve, models, tmp_path):
    save_model(models / "mlp", Mlp())
    save_holder(models / "ours", {"w": torch.ones(1)})
    entries = {"root": {"roles": "admin"}, "team": {"roles": "push", "models": ["mlp"]}}
    daemon = serve("--access-file", write_access(tmp_path / "access.yaml", **entries))
    (alone,) = daemon.admin.GetFleet(admin_pb.GetFleetRequest(), metadata=bearer("team")).replicas
    assert alone.name.endswith(daemon.address.removeprefix("127.0.0.1"))
    assert [model.name for model in alone.models] == ["mlp"]
    with torchd.Client(daemon.address, token=token_of("team")) as client:
        assert client.wait(client.push("mlp", Mlp(1)))[0].models[0].version == 2
