"""A fleet sends, stores and fetches only what a version adds."""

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
