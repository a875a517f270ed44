"""A fleet sends, stores and fetches only what a version adds."""

import concurrent.futures
import hashlib

import torch
from torch import nn
from torch.testing import assert_close

from tests.support.adapters import save_adapter, with_adapter
from tests.support.daemon import until
from tests.support.modules import Deep

X = torch.linspace(-1, 1, Deep.WIDTH)[None]
LAYER = 4 * Deep.WIDTH**2
SIZE = Deep.DEPTH * LAYER


def check(fleet, version, module):
    fleet.until_all_serve("m", version)
    for member in fleet.running():
        assert_close(member.predict("m", x=X)["output"], module(X), rtol=1e-4, atol=1e-5)


def stored_bytes(fleet):
    return sum(fleet.s3.sizes(f"{fleet.prefix}/files/").values())


def test_only_the_changed_bytes_cross_to_and_from_the_bucket(fleet, proxy, models, tmp_path):
    (module := Deep()).save(models / "m")
    members = [fleet.add(models, through=proxy), fleet.add(through=proxy), fleet.add(through=proxy)]
    check(fleet, 1, module)
    for index, member in enumerate(members):
        before = proxy.file_bytes
        name = f"layers.{index}.weight"
        nn.init.orthogonal_(module.get_parameter(name))
        sent = {name: module.get_parameter(name)} if index == 1 else module.state_dict()
        check(fleet, member.push("m", sent, partial=index == 1).version, module)
        assert 3 * LAYER <= proxy.file_bytes - before < 3 * 1.3 * LAYER

    before = proxy.file_bytes
    adapter = save_adapter(module, tmp_path / "a", size=0.05, target_modules=["3"])
    members[0].ctl("push", "m", adapter)
    check(fleet, 5, with_adapter(module, adapter))
    assert proxy.file_bytes - before < LAYER
    fleet.add()
    check(fleet, 5, with_adapter(module, adapter))


def test_a_bucket_is_compacted_while_its_members_serve(fleet, models):
    Deep().save(models / "m", "keep_warm: 0\nretention: {max_versions: 2}")
    members = [fleet.add(models), fleet.add()]
    members[0].push("m", (module := Deep(1)).state_dict())
    for index in range(1, Deep.DEPTH):
        weight = nn.init.orthogonal_(module.layers[index].weight)
        last = (
            members[index % 2].push("m", {f"layers.{index}.weight": weight}, partial=True).version
        )
    until(lambda: stored_bytes(fleet) < 2.6 * SIZE)
    fleet.add()
    check(fleet, last, module)
    assert len({member.pull("m") for member in fleet.running()}) == 1
    until(lambda: not fleet.stray_files("m"))


def change(member, module, *indexes):
    names = {f"layers.{index}.weight" for index in indexes}
    weights = {name: nn.init.orthogonal_(module.get_parameter(name)) for name in names}
    return member.push("m", weights, partial=True).version


def has_compacted(fleet):
    return fleet.envelope("m")["manifest"]["moves"]


def test_a_member_does_not_fetch_its_own_bytes_again_after_a_compaction(fleet, proxy, models):
    Deep().save(models / "m", "retention: {max_versions: 2}")
    writer, _ = fleet.add(models), fleet.add(through=proxy)
    check(fleet, writer.push("m", (module := Deep(1)).state_dict()).version, module)
    before = proxy.file_bytes
    check(fleet, change(writer, module, *range(12)), module)
    check(fleet, change(writer, module, 0), module)
    until(lambda: has_compacted(fleet))
    check(fleet, change(writer, module, 1), module)
    assert proxy.file_bytes - before < 15 * LAYER


def test_a_number_that_is_reused_after_a_restore_keeps_its_own_bytes(fleet, models):
    Deep().save(models / "m")
    member, s3 = fleet.add(models, poll="1h"), fleet.s3
    member.push("m", (module := Deep(1)).state_dict())
    keys = (key for part in ("files", "manifests") for key in s3.keys(f"{fleet.prefix}/{part}/"))
    backup = {key: s3.get(key) for key in keys}

    def change_and_tidy(*indexes):
        """Working out the digest is the last of the tidying."""
        version = change(member, module, *indexes)
        digest = hashlib.sha256(member.pull("m")).hexdigest()
        until(
            lambda: member.metric(
                "torchd_model_info", model="m", version=str(version), digest=digest
            )
        )

    change_and_tidy(0)
    for key, content in backup.items():
        s3.put(key, content)
    assert change(member, module, *range(4, 12)) == 3
    third = member.pull("m", 3)
    change_and_tidy(*range(4, 11))
    assert fleet.add().pull("m", 3) == third


def test_a_push_is_redone_if_the_winners_remove_its_base(fleet, proxy, models):
    Deep().save(models / "m", "retention: {max_versions: 2}")
    slow, quick = fleet.add(models, through=proxy, poll="1h"), fleet.add()
    quick.push("m", Deep(1).state_dict())
    module = Deep(3)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with proxy.holding(lambda asked: asked.method == "GET" and "/files/" in asked.path) as held:
            pushed = pool.submit(change, slow, module, 0)
            held.wait(60)
            for seed in (2, 3):
                quick.push("m", Deep(seed).state_dict())
        check(fleet, pushed.result(), module)
