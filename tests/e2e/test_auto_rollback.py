"""A new version that fails loses its traffic, and a client's mistakes do not count."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from torch import Tensor

from tests.support.daemon import until
from tests.support.modules import Mlp, save_model
from tests.support.wire import outputs_of

CONFIG = """
samples: {x: [[-1.0, 0, 0, 0]]}
auto_rollback: {max_failure_rate: 20%, min_requests: 30}
"""
FINE, RAISES, NAN, INFINITY = range(4)
GOOD, BAD = -torch.ones(1, 4), torch.ones(1, 4)


class Faulty(Mlp):
    """Fails on a positive input, in the way that its weights say."""

    def __init__(self):
        super().__init__()
        self.register_buffer("fault", torch.tensor(FINE))

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(torch.tanh(self.first(x.flatten(1))))
        fault = int(self.fault) if x[0, 0] > 0 else 0
        if fault == 1:
            raise ValueError("broken")
        return y if fault == 0 else y * (float("nan") if fault == 2 else float("inf"))


def push(daemon, fault, **fields):
    return daemon.push("m", {"fault": torch.tensor(fault)}, partial=True, **fields).version


def send(daemon, *inputs):
    for x in inputs:
        with contextlib.suppress(grpc.RpcError):
            daemon.predict("m", x=x)


def rollbacks(daemon):
    return daemon.metric("torchd_automatic_rollbacks_total")


@pytest.mark.parametrize(
    ("fault", "extra"), [(RAISES, ""), (NAN, "batching: {}"), (INFINITY, "keep_warm: 0")]
)
def test_a_failing_version_is_rolled_back_and_the_model_held(serve, models, fault, extra):
    save_model(models / "m", Faulty(), CONFIG + extra)
    daemon = serve()
    push(daemon, FINE)
    push(daemon, fault)
    assert daemon.versions("m")[3].on_trial
    send(daemon, *[GOOD, BAD] * 15)
    until(lambda: rollbacks(daemon) == 1)
    response = daemon.call("m", {"x": BAD}).result()
    assert response.version == 2
    assert outputs_of(response)["output"].isfinite().all()
    assert not daemon.versions("m")[2].on_trial
    assert daemon.info("m").held
    event = daemon.events("m")[-1]
    assert (event.action, event.version, event.current_version) == ("auto-rollback", 3, 2)
    assert "15 of 30 requests" in event.detail
    daemon.wait_for_log("WARNING.*withdrew version 3")


def verdict(daemon):
    return next(e.detail for e in daemon.events("m") if e.action == "auto-rollback")


def test_only_the_versions_own_failures_count(serve, models):
    save_model(models / "m", Faulty(), CONFIG)
    daemon = serve()
    push(daemon, RAISES)
    malformed = [torch.ones(1, 5), torch.ones(4), GOOD.long(), GOOD * torch.nan, "text"]
    # Fewer than 32 failures in all, so every request is counted.
    send(daemon, *[GOOD] * 40, *malformed * 4, *[BAD] * 10)
    assert (rollbacks(daemon), daemon.info("m").current_version) == (0, 2)
    send(daemon, BAD)
    until(lambda: rollbacks(daemon) == 1)
    assert "11 of 51 requests" in verdict(daemon)


def test_under_load_a_flood_of_mistakes_neither_causes_a_rollback_nor_hides_one(serve, models):
    save_model(models / "m", Faulty(), CONFIG)
    daemon, done = serve(), threading.Event()

    def client(*inputs):
        while not done.is_set():
            send(daemon, *inputs)

    with ThreadPoolExecutor(3) as pool:
        try:
            pool.submit(client, GOOD, BAD)
            for _ in range(2):
                pool.submit(client, torch.ones(1, 5), GOOD * torch.nan)
            push(daemon, FINE)
            until(lambda: daemon.versions("m")[2].errors > 1000)
            assert rollbacks(daemon) == 0
            push(daemon, RAISES)
            until(lambda: rollbacks(daemon) == 1)
        finally:
            done.set()
    assert daemon.info("m").current_version == 2


@pytest.mark.parametrize("fault", [RAISES, NAN])
def test_a_run_of_bad_versions_goes_back_to_the_last_good_one(serve, models, fault):
    save_model(models / "m", Faulty(), CONFIG + "retention: {max_versions: 1}")
    daemon = serve()
    push(daemon, FINE)
    send(daemon, *[BAD] * 30)
    for _ in range(4):
        push(daemon, fault, labels=["stable"])
    until(lambda: send(daemon, BAD) or rollbacks(daemon) == 1)
    assert (daemon.info("m").current_version, daemon.info("m").labels) == (2, {"stable": 2})
    assert (
        "moved no label"
        in daemon.push("m", Faulty().state_dict(), automatic=True, labels=["stable"]).notes[0]
    )


class Masked(Faulty):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return (x.div_(1 - self.fault) + mask).softmax(-1)


def test_neither_a_mask_nor_a_write_to_the_input_hides_a_failure(serve, models):
    save_model(models / "m", Masked(), "auto_rollback: true")
    daemon = serve()
    push(daemon, 1)
    mask = torch.tensor([0, 0, 0, -torch.inf])
    until(lambda: daemon.predict("m", x=BAD, mask=mask)["output"].isfinite().all())
    assert "withdrew version 2" in verdict(daemon)


class Renamed(Faulty):
    def forward(self, z: Tensor) -> Tensor:
        if z[0, 0] > 0:
            raise ValueError("broken")
        return self.first(z)


def test_a_module_with_new_inputs_is_judged_by_its_samples(serve, models):
    save_model(models / "m", Faulty())
    daemon = serve(poll="0")
    save_model(models / "m", Renamed(), CONFIG.replace("{x:", "{z:"))
    daemon.ctl("load", "m")
    for z in [torch.ones(1, 5)] * 3 + [BAD] * 27 + [GOOD] * 3:
        with contextlib.suppress(grpc.RpcError):
            daemon.predict("m", z=z)
    until(lambda: rollbacks(daemon) == 1)
    assert "27 of 30 requests" in verdict(daemon)


def test_an_infinity_that_the_version_before_gives_too_is_no_failure(serve, models):
    module = Faulty()
    module.fault.fill_(INFINITY)
    save_model(models / "m", module, CONFIG)
    daemon = serve()
    push(daemon, INFINITY)
    send(daemon, *[BAD] * 300)
    assert (rollbacks(daemon), daemon.info("m").current_version) == (0, 2)
    push(daemon, NAN)
    until(lambda: send(daemon, BAD) or rollbacks(daemon) == 1)
    assert daemon.info("m").current_version == 2


def test_a_failing_canary_is_ended_and_the_current_version_stays(serve, models):
    save_model(models / "m", Faulty(), CONFIG)
    daemon = serve()
    push(daemon, FINE)
    daemon.ctl("canary", "m", push(daemon, NAN, stage=True), 50)
    until(lambda: send(daemon, BAD) or rollbacks(daemon) == 1)
    info = daemon.info("m")
    assert (info.current_version, info.HasField("canary"), info.held) == (2, False, False)


def test_a_trial_goes_on_after_a_restart(serve, models):
    save_model(models / "m", Faulty(), CONFIG.replace("30}", "30, period: 1ms}"))
    daemon = serve()
    push(daemon, RAISES)
    daemon.kill()
    daemon = serve()
    until(lambda: send(daemon, BAD) or daemon.info("m").current_version == 1)


def test_a_trial_ends_after_its_period_and_enough_requests(serve, models):
    save_model(models / "m", Faulty(), CONFIG.replace("30}", "30, period: 1ms}"))
    save_model(models / "off", Faulty())
    daemon = serve()
    push(daemon, RAISES)
    send(daemon, *[GOOD] * 29)
    assert daemon.versions("m")[2].on_trial
    send(daemon, GOOD)
    daemon.wait_for_log("version 2 has passed its trial")
    daemon.stop()
    daemon = serve()
    assert not daemon.versions("m")[2].on_trial
    daemon.push("off", Faulty().state_dict())
    assert not daemon.versions("off")[2].on_trial
