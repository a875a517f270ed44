"""The store in a bucket, when the bucket or the way to it misbehaves."""

import hashlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until, with_any_ports
from tests.support.files import write
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.paths import BIN
from tests.support.s3 import BUCKET, Request, environment, error
from tests.support.servers import free_port


def failure_to_start(endpoint, *arguments, status=1, **variables):
    result = subprocess.run(
        [BIN / "torchd", *with_any_ports(arguments)],
        env=environment(endpoint, **variables),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == status, result.stderr
    return result.stderr


def large(seed):
    """Three parts, of which the last is short."""
    generator = torch.Generator().manual_seed(seed)
    return safetensors.torch.save({"w": torch.randn(5_000_000, generator=generator)})


@pytest.fixture
def holder(models):
    save_holder(models / "m", {"w": torch.ones(5_000_000)}, "retention: {max_versions: 1}")
    return models


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_bucket_that_ignores_a_condition_is_refused(fleet, proxy, header):
    def ignore(request):
        request.headers.pop(header.lower(), None)
        return request.forward()

    proxy.handle = ignore
    why = failure_to_start(proxy.endpoint, "--store", fleet.url)
    assert f"does not honour conditional writes: it ignored {header}." in why
    assert fleet.s3.keys(fleet.prefix + "/") == []


def test_a_start_that_fails_says_why(s3, fleet, seed):
    store = "--store", fleet.url
    assert "no such bucket" in failure_to_start(s3.endpoint, "--store", "s3://absent/prefix")
    why = failure_to_start(s3.endpoint, *store, AWS_SECRET_ACCESS_KEY="not-the-secret")
    assert "403" in why
    assert "check AWS_ACCESS_KEY_ID" in why
    assert "not-the-secret" not in why
    assert "does not answer" in failure_to_start(f"http://127.0.0.1:{free_port()}", *store)
    for arguments, phrase in [
        (("--store", "models/prefix"), "s3://BUCKET/PREFIX"),
        (("--store", "s3://"), "s3://BUCKET/PREFIX"),
        (("--store", "s3://127.0.0.1:9000/models"), "AWS_ENDPOINT_URL"),
        ((*store, "--state-dir", seed), "excludes"),
        ((*store, "--read-only", seed), "excludes"),
        ((*store, "--poll-interval", "0"), "cannot be 0"),
        ((*store, "--replica-name", "a/b"), "no '/'"),
    ]:
        assert phrase in failure_to_start(s3.endpoint, *arguments, status=2)


def test_large_files_go_in_parts_through_a_bucket_that_fails_often(fleet, proxy, holder):
    tried = set()

    def fail_each_once(request):
        what = request.method, request.path, str(request.query), request.headers.get("range")
        if "/files/" not in request.path or what in tried:
            return request.forward()
        tried.add(what)
        return [error(503, "SlowDown"), error(500, "InternalError"), None][len(tried) % 3]

    proxy.handle = fail_each_once
    a = fleet.add(holder, through=proxy)
    data = large(1)
    assert a.push("m", data).version == 2
    digest = hashlib.sha256(data).hexdigest()
    parts = {query.get("partNumber") for _, path, query in proxy.seen if digest in path}
    assert parts == {None, "1", "2", "3"}
    assert fleet.s3.get(f"{fleet.prefix}/files/m/{digest}.2") == data
    b = fleet.add(through=proxy)
    assert b.pull("m") == data
    assert_close(b.predict("m")["w"], safetensors.torch.load(data)["w"])


def test_a_small_change_is_sent_small_to_a_replica_that_only_followed(fleet, holder, tmp_path):
    a, b = fleet.add(holder), fleet.add()
    weights = safetensors.torch.load(large(1))
    a.ctl("push", "m", write(tmp_path / "1.safetensors", weights), "--wait")
    weights["w"][:1000] = 0
    change = b.ctl("push", "m", write(tmp_path / "2.safetensors", weights), "--wait")
    assert change["received_bytes"] < change["reused_bytes"] / 20
    assert_close(a.predict("m")["w"], weights["w"])


def test_listings_are_read_to_their_end_and_any_name_is_a_key(fleet, proxy, models, x):
    names = ["a b+c", "100%", "q?x=1&y#z", "né<w>", "m.json", "m"]
    for seed, name in enumerate(names):
        save_model(models / name, Mlp(seed))
    fleet.add(models)

    def short_pages(request):
        if "list-type" in request.query:
            request.query["max-keys"] = "2"
        return request.forward()

    proxy.handle = short_pages
    b = fleet.add(through=proxy)
    assert any("continuation-token" in query for _, _, query in proxy.seen)
    for seed, name in enumerate(names):
        assert_close(b.predict(name, x=x)["output"], Mlp(seed)(x))
    assert sorted(fleet.keys("manifests")) == sorted(f"{name}.json" for name in names)


@pytest.mark.parametrize("arrives", [True, False])
@pytest.mark.parametrize("is_overtaken", [True, False])
def test_a_commit_whose_answer_is_lost_is_made_once(fleet, proxy, seed, arrives, is_overtaken):
    a, b = fleet.add(seed, through=proxy), fleet.add()

    def lose(request):
        if not request.writes("manifests"):
            return request.forward()
        proxy.handle = Request.forward
        if arrives:
            request.forward()
        if is_overtaken:
            b.push("mlp", Mlp(2).state_dict(), message="theirs")
        return None

    proxy.handle = lose
    version = a.push("mlp", Mlp(1).state_dict(), message="ours").version
    assert version == (3 if is_overtaken and not arrives else 2)
    fleet.until_all_serve("mlp", 2 + is_overtaken)
    messages = [info.message for info in b.versions("mlp").values()]
    assert (messages.count("ours"), messages[version - 1]) == (1, "ours")
    assert fleet.stray_files("mlp") == set()


def test_a_commit_whose_outcome_cannot_be_learnt_says_so(fleet, proxy, seed):
    a = fleet.add(seed, through=proxy)

    def go_dark(request):
        if not request.writes("manifests"):
            return request.forward()
        proxy.handle = lambda _: None
        request.forward()
        return None

    proxy.handle = go_dark
    with refused("UNKNOWN", "may or may not be in the bucket"):
        a.push("mlp", Mlp(1).state_dict(), request_id="once")
    proxy.handle = Request.forward
    until(lambda: a.info("mlp").current_version == 2)
    assert a.push("mlp", Mlp(1).state_dict(), request_id="once").replayed


@pytest.mark.parametrize("held_at", ["manifests", "partNumber"])
def test_a_clean_up_never_takes_a_file_that_another_replica_is_committing(
    fleet, proxy, holder, held_at
):
    """The held push shares, or is uploading, the very bytes that retention removes meanwhile."""
    a, b = fleet.add(holder, through=proxy), fleet.add()
    if held_at == "manifests":
        b.push("m", large(1))
    holding = proxy.holding(lambda r: r.writes(held_at) or r.query.get(held_at) == "3")
    with ThreadPoolExecutor() as pool, holding as held:
        pushing = pool.submit(a.push, "m", large(1))
        assert held.wait(60)
        for seed in (2, 3) if held_at == "manifests" else (1, 2, 3):
            b.push("m", large(seed))
        assert 2 not in b.versions("m")
    assert pushing.result().version == 5
    assert fleet.stray_files("m") == set()
    assert fleet.s3.uploads(fleet.prefix) == []
    assert fleet.add().pull("m") == large(1)


def test_a_sweep_that_is_slow_spares_what_is_uploaded_before_it_lists(fleet, proxy, seed):
    sweeping, uploaded, swept = (threading.Event() for _ in range(3))
    a, b = fleet.add(seed, through=proxy), fleet.add(through=proxy)

    def interleave(request):
        if "/files/" in request.query.get("prefix", "") and not sweeping.is_set():
            sweeping.set()
            uploaded.wait(8)
        elif request.writes("manifests") and sweeping.is_set():
            uploaded.set()
            swept.wait(8)
        return request.forward()

    proxy.handle = interleave
    with ThreadPoolExecutor() as pool:
        first = pool.submit(a.push, "mlp", Mlp(1).state_dict())
        first.add_done_callback(lambda _: swept.set())
        assert sweeping.wait(60)
        assert b.push("mlp", Mlp(2).state_dict()).version == 3
    assert fleet.stray_files("mlp") == set()


def test_what_a_killed_replica_had_uploaded_is_cleared_away(fleet, proxy, holder):
    a, b = fleet.add(holder, through=proxy), fleet.add()

    def kill(request):
        if request.method == "POST" and "uploadId" in request.query:
            a.process.kill()
            return None
        return request.forward()

    proxy.handle = kill
    with refused("UNAVAILABLE"):
        a.push("m", large(1))
    a.kill()
    assert len(fleet.s3.uploads(fleet.prefix)) == 1
    assert b.push("m", large(2)).version == 2
    assert (fleet.s3.uploads(fleet.prefix), fleet.stray_files("m")) == ([], set())


@pytest.mark.parametrize("damage", ["flipped", "short", "gone"])
def test_a_damaged_file_is_never_served(fleet, seed, x, damage):
    a = fleet.add(seed)
    a.push("mlp", Mlp(1).state_dict())
    key = f"{fleet.prefix}/files/mlp/{a.versions('mlp')[2].digest}.2"
    data = fleet.s3.get(key)
    if damage == "gone":
        fleet.s3.remove(key)
    else:
        fleet.s3.put(key, data[:-1] + bytes([data[-1] ^ 1]) * (damage == "flipped"))
    b = fleet.add()
    fleet.until_all_serve("mlp", 1)
    assert_close(b.predict("mlp", x=x)["output"], Mlp(0)(x))
    assert key in b.events("mlp")[-1].detail
    assert b.push("mlp", data).version == 3
    assert fleet.add().pull("mlp", 2) == data


def test_a_lost_manifest_is_not_taken_for_a_new_model_and_a_backup_is_followed(fleet, seed, x):
    a = fleet.add(seed)
    a.push("mlp", Mlp(1).state_dict())
    key = f"{fleet.prefix}/manifests/mlp.json"
    backup = fleet.s3.get(key)
    a.push("mlp", Mlp(2).state_dict())
    files = fleet.keys("files")

    fleet.s3.remove(key)
    until(lambda: "is missing; restore it" in a.info("mlp").problem)
    fleet.add().wait_for_log("found no models in the bucket")
    assert "is missing; restore it" in a.refusal("rollback", "mlp")
    b = fleet.add(seed, ready=False)
    b.wait_for_log("is missing; restore it, or remove")
    newer = json.loads(backup)
    newer["manifest"] |= {"format": 3}
    del newer["manifest"]["sha256"]
    for content, phrase in [(backup[:-9], "damaged"), (json.dumps(newer), "store format 3")]:
        fleet.s3.put(key, content)
        until(lambda phrase=phrase: phrase in a.info("mlp").problem)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))
    assert fleet.keys("files") == files

    fleet.s3.put(key, backup)
    b.wait_for_log("INFO +ready")
    fleet.until_all_serve("mlp", 2)
    assert b.ctl("push", "mlp", write(seed / "w", Mlp(3).state_dict()), "--wait")["version"] == 3
    assert_close(a.predict("mlp", x=x)["output"], Mlp(3)(x))
    assert fleet.stray_files("mlp") == set()


def test_a_failing_bucket_leaves_the_roster_and_what_serves_readable(fleet, proxy, holder):
    a, b = fleet.add(holder), fleet.add(through=proxy)
    a.push("m", large(1), stage=True, labels=["next"])
    until(lambda: 2 in b.versions("m"))
    a.ctl("activate", "m", 2, "--wait")
    proxy.handle = lambda r: error(403, "AccessDenied") if r.method == "PUT" else r.forward()
    b.wait_for_log("cannot write .*replicas/b")
    assert [each["name"] for each in b.ctl("fleet")["replicas"]] == ["a", "b"]
    proxy.handle = lambda _: error(503, "SlowDown")
    until(lambda: b.metric("torchd_store_up") == 0)
    assert b.pull("m") == large(1)


def test_a_bucket_that_hangs_holds_up_no_request_and_no_stop(fleet, proxy, seed, x):
    a = fleet.add(seed, "--drain-timeout", "20s", through=proxy)
    over = threading.Event()

    def hang(_):
        over.wait(120)

    proxy.handle = hang
    try:
        until(lambda: a.metric("torchd_store_up") == 0)
        assert_close(a.predict("mlp", x=x)["output"], Mlp(0)(x))
        assert a.ctl("describe", "mlp")["version"]["version"] == 1
        a.stop()
    finally:
        over.set()


def test_a_replica_writes_nothing_to_its_own_disk(fleet, seed, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    places = dict.fromkeys(["HOME", "XDG_STATE_HOME", "TMPDIR"], str(home))
    a = fleet.add(seed, env=places)
    a.push("mlp", Mlp(1).state_dict())
    assert list(home.iterdir()) == []
    assert f"store: s3://{BUCKET}/{fleet.prefix}/" in a.log()
