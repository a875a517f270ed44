"""Activation, rollback, holds, retries and restarts."""

import json

import pytest
import safetensors.torch
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Mlp
from tests.support.wire import admin_pb, model_pb, outputs_of


@pytest.fixture
def serving(x):
    """Checks that "mlp" answers as this version, with the weights of this seed."""

    def check(daemon, version, seed, ask=0):
        response = daemon.call("mlp", {"x": x}, version=ask).result()
        assert response.version == version
        assert_close(outputs_of(response)["output"], Mlp(seed)(x))

    return check


def states(daemon):
    versions = daemon.ctl("versions", "mlp")["versions"]
    return [version["state"].removeprefix("VERSION_STATE_").lower() for version in versions]


def test_rollback_pops_activations_and_makes_no_version(daemon, serving):
    daemon.push("mlp", Mlp(1).state_dict())
    daemon.push("mlp", Mlp(2).state_dict())
    daemon.ctl("activate", "mlp", 1)
    serving(daemon, 1, seed=0)
    for version in (3, 2, 1):
        assert daemon.ctl("versions", "mlp")["rollback_version"] == version
        assert daemon.ctl("rollback", "mlp")["version"] == version
        serving(daemon, version, seed=version - 1)
    with refused("FAILED_PRECONDITION", "nothing to roll back to"):
        daemon.admin.Rollback(admin_pb.RollbackRequest(model="mlp"))
    assert daemon.push("mlp", Mlp(3).state_dict()).version == 4
    assert daemon.ctl("rollback", "mlp")["version"] == 1


def test_only_the_current_and_warm_versions_answer(daemon, serving):
    daemon.push("mlp", Mlp(1).state_dict())
    daemon.push("mlp", Mlp(2).state_dict())
    assert states(daemon) == ["stored", "warm", "current"]
    serving(daemon, 2, seed=1, ask=2)
    serving(daemon, 3, seed=2, ask=3)
    with refused("FAILED_PRECONDITION", "version 1 is stored but not in memory"):
        serving(daemon, 1, seed=0, ask=1)
    with refused("NOT_FOUND", "no version 9", "from 1 to 3"):
        daemon.admin.SetRouting(admin_pb.SetRoutingRequest(model="mlp", activate=9))


@pytest.mark.parametrize(
    ("release", "version", "seed"), [(["resume"], 4, 3), (["activate", 2], 2, 1), (["push"], 5, 4)]
)
def test_a_hold_stages_automatic_changes_until_a_person_acts(
    daemon, serve, models, tmp_path, serving, release, version, seed
):
    daemon.push("mlp", Mlp(1).state_dict())
    daemon.ctl("rollback", "mlp")
    assert daemon.push("mlp", Mlp(2).state_dict(), automatic=True).staged
    safetensors.torch.save_file(Mlp(3).state_dict(), models / "mlp/model.safetensors")
    until(lambda: len(states(daemon)) == 4)
    daemon.stop()

    daemon = serve()
    assert daemon.info("mlp").held
    assert states(daemon) == ["current", "warm", "stored", "staged"]
    serving(daemon, 1, seed=0)
    safetensors.torch.save_file(Mlp(4).state_dict(), tmp_path / "file")
    daemon.ctl(
        release[0], "mlp", *release[1:], *([tmp_path / "file"] if release == ["push"] else [])
    )
    serving(daemon, version, seed)
    assert not daemon.push("mlp", Mlp(5).state_dict(), automatic=True).staged


def test_a_retry_is_recognised_by_its_id_and_never_by_its_digest(daemon, serve, serving):
    weights = Mlp(1).state_dict()
    assert [daemon.push("mlp", weights, request_id=name).version for name in "aabb"] == [2, 2, 3, 3]
    assert daemon.ctl("rollback", "mlp", "--request-id", "c")["version"] == 2
    daemon.kill()
    daemon = serve()
    again = daemon.ctl("rollback", "mlp", "--request-id", "c")
    assert (again["version"], again["replayed"]) == (2, True)
    serving(daemon, 2, seed=1)
    with refused("INVALID_ARGUMENT", "'c' was already used"):
        daemon.push("mlp", weights, request_id="c")


def test_if_current_makes_a_change_conditional(daemon):
    assert daemon.push("mlp", Mlp(1).state_dict(), if_current=1).version == 2
    with refused("ABORTED", "version 2 is current, not version 1"):
        daemon.push("mlp", Mlp(2).state_dict(), if_current=1)
    for command in (["rollback"], ["activate", 1], ["unload"], ["load"], ["resume"]):
        result = daemon.run_ctl("--json", command[0], "mlp", *command[1:], "--if-current", 1)
        assert json.loads(result.stdout)["code"] == "ABORTED"
    result = daemon.run_ctl("rollback", "mlp", "--if-current", "stable")
    assert result.returncode == 2
    assert "'stable' is not a version's number" in result.stderr


def test_a_restart_after_a_kill_serves_what_was_being_served(daemon, serve, serving):
    for seed in (1, 2, 3):
        daemon.push("mlp", Mlp(seed).state_dict())
    daemon.ctl("rollback", "mlp")
    before = daemon.ctl("versions", "mlp")
    daemon.kill()
    daemon = serve()
    assert daemon.ctl("versions", "mlp") == before
    serving(daemon, 3, seed=2)
    serving(daemon, 4, seed=3, ask=4)
    assert daemon.ctl("rollback", "mlp")["version"] == 2
    assert daemon.push("mlp", Mlp(4).state_dict()).version == 5


def test_unload_and_load_keep_the_versions_across_a_restart(daemon, serve, serving):
    daemon.push("mlp", Mlp(1).state_dict())
    daemon.ctl("unload", "mlp")
    daemon.stop()
    daemon = serve()
    with refused("FAILED_PRECONDITION", "unloaded", "torchctl load"):
        serving(daemon, 2, seed=1)
    with refused("FAILED_PRECONDITION", "unloaded"):
        daemon.push("mlp", Mlp(2).state_dict())
    assert daemon.ctl("load", "mlp")["version"] == 2
    serving(daemon, 2, seed=1)


def test_load_with_a_config_makes_a_version_that_a_restart_keeps(daemon, serve, x):
    daemon.push("mlp", Mlp(1).state_dict())
    config = model_pb.ModelConfig(outputs={"output": {"rename": "logits"}})
    assert (
        daemon.admin.LoadModel(admin_pb.LoadModelRequest(model="mlp", config=config)).change.version
        == 3
    )
    with refused("INVALID_ARGUMENT", "max_queue must be at least 1"):
        daemon.admin.LoadModel(admin_pb.LoadModelRequest(model="mlp", config={"max_queue": 0}))
    daemon.stop()
    assert_close(serve().predict("mlp", x=x), {"logits": Mlp(1)(x)})
