"""Following a trainer's output."""

import os
import shutil
import threading
import time

import pytest
import torch
from torch.testing import assert_close

from tests.support.daemon import until
from tests.support.files import saved, write, write_shards
from tests.support.load import under_load
from tests.support.modules import Mlp, save_model


def step_of(daemon, model):
    return int(daemon.ctl("describe", model)["version"]["metadata"].get("step", 0))


def save_step(folder, step):
    return write(
        folder / f"step-{step}/model.safetensors", Mlp(step).state_dict(), {"step": str(step)}
    )


def test_the_newest_complete_checkpoint_serves_and_never_an_older_one(serve, models, x):
    runs = save_model(models / "mlp", Mlp(), "source: runs/step-*/model.safetensors") / "runs"
    for step in (2, 9, 10):
        save_step(runs, step)
    daemon = serve()
    assert (step_of(daemon, "mlp"), list(daemon.versions("mlp"))) == (10, [1])
    with under_load(daemon, "mlp", {1: Mlp(10), 2: Mlp(20), 3: Mlp(100)}):
        whole = save_step(models / ".aside", 100).read_bytes()
        (runs / "step-100").mkdir()
        (runs / "step-100/model.safetensors").write_bytes(whole[:-4])
        save_step(runs, 20)
        until(lambda: step_of(daemon, "mlp") == 20)
        daemon.wait_for_log("passed over 'runs/step-100/model.safetensors' for now.*truncated")
        (runs / "step-100/model.safetensors").write_bytes(whole)
        until(lambda: step_of(daemon, "mlp") == 100)
        shutil.rmtree(runs / "step-100")
        save_step(runs, 30)
        assert daemon.ctl("load", "mlp")["version"] == 3
    daemon.stop()
    daemon = serve()
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(100)(x))
    assert "took 'runs/step-100/model.safetensors'" in daemon.events("mlp")[-1].detail

    save_step(models / "mlp/again", 1)
    (models / "mlp/torchd.yaml").write_text("source: again/step-*")
    until(lambda: step_of(daemon, "mlp") == 1)


@pytest.mark.parametrize(("marker", "name"), [("DONE", "DONE"), ("'*.ok'", "model.safetensors.ok")])
def test_a_checkpoint_waits_for_its_marker(share, models, m, tmp_path, marker, name):
    runs = tmp_path / "runs"
    save_model(models / m, Mlp(), f"source: {{path: {runs}/step-*, marker: {marker}}}")
    daemon = share()
    last = save_step(runs, 2)
    (save_step(runs, 1).parent / name).touch()
    until(lambda: step_of(daemon, m) == 1)
    assert daemon.ctl("load", m)["version"] == 2
    (last.parent / name).touch()
    until(lambda: step_of(daemon, m) == 2)


def test_shards_and_torch_save_files_are_followed(serve, models, x):
    folder = save_model(models / "odd [name]*", Mlp(), "source: out/*")
    daemon = serve()
    write_shards(folder / "out/checkpoint-1", Mlp(1).state_dict())
    until(lambda: daemon.info(folder.name).current_version == 2)
    assert_close(daemon.predict(folder.name, x=x)["output"], Mlp(1)(x))
    (folder / "out/checkpoint-2.pt").write_bytes(saved({"model": Mlp(2).state_dict()}))
    until(lambda: daemon.info(folder.name).current_version == 3)
    assert_close(daemon.predict(folder.name, x=x)["output"], Mlp(2)(x))


def test_a_diverged_checkpoint_is_reported_and_a_hold_only_stages(share, models, m):
    runs = save_model(models / m, Mlp(), "source: runs/step-*") / "runs"
    save_step(runs, 1)
    daemon = share()
    write(
        runs / "step-2/model.safetensors", {k: v * torch.nan for k, v in Mlp().state_dict().items()}
    )
    until(lambda: "NaN" in daemon.info(m).problem)
    save_step(runs, 3)
    until(lambda: step_of(daemon, m) == 3 and not daemon.info(m).problem)
    daemon.ctl("rollback", m)
    save_step(runs, 4)
    until(lambda: 3 in daemon.versions(m))
    assert step_of(daemon, m) == 1
    daemon.ctl("resume", m)
    assert step_of(daemon, m) == 4


def test_a_diverged_checkpoint_keeps_out_neither_an_earlier_one_nor_a_config_edit(share, models, m):
    folder = save_model(models / m, Mlp(), "source: step-*")
    save_step(folder, 10)
    write(
        folder / "step-20/w.safetensors", {k: v * torch.nan for k, v in Mlp().state_dict().items()}
    )
    daemon = share()
    assert step_of(daemon, m) == 10
    (folder / "torchd.yaml").write_text("source: step-*\nmax_queue: 5")
    until(lambda: daemon.info(m).current_version == 2)
    until(
        lambda: daemon.info(m).problem.startswith("step-20: w.safetensors: the checkpoint has NaN")
    )


@pytest.mark.parametrize("config", ["source: later/step-*", 'source: ""'])
def test_leaving_a_source_does_not_bring_back_the_folders_first_weights(share, models, m, config):
    folder = save_model(models / m, Mlp(), "source: step-*")
    write(folder / "model.safetensors", Mlp(1).state_dict(), {"step": "1"})
    save_step(folder, 100)
    daemon = share(poll="0")
    (folder / "torchd.yaml").write_text(config)
    daemon.ctl("load", m)
    assert (daemon.ctl("load", m)["version"], step_of(daemon, m)) == (2, 100)
    write(folder / "model.safetensors", Mlp(2).state_dict(), {"step": "2"})
    daemon.ctl("load", m)
    assert step_of(daemon, m) == 2


def test_a_trainer_that_is_faster_than_the_poll_is_still_followed(serve, models):
    runs = save_model(models / "mlp", Mlp(), "source: runs/step-*") / "runs"
    daemon, done, steps = serve(poll="100ms"), threading.Event(), []

    def train():
        for step in range(1, 10_000):
            save_step(runs, step)
            if done.wait(0.01):
                return

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        until(lambda: steps.append(step_of(daemon, "mlp")) or len(set(steps)) > 4)
    finally:
        done.set()
        trainer.join()
    assert steps == sorted(steps)


def test_the_checkpoints_age_is_its_files_and_outlasts_a_config_edit(share, models, m):
    folder = save_model(models / m, Mlp(), "source: step-*")
    os.utime(save_step(folder, 1), (time.time() - 5000,) * 2)
    daemon = share()
    (folder / "torchd.yaml").write_text("source: step-*\nmax_queue: 5")
    until(lambda: daemon.info(m).current_version == 2)
    assert 5000 <= daemon.metric("torchd_checkpoint_age_seconds", model=m) < 6000
    daemon.push(m, Mlp(2).state_dict())
    assert daemon.metric("torchd_checkpoint_age_seconds", model=m) < 1000


def test_a_trainers_output_folder_is_followed_to_its_final_weights_and_into_the_next_run(
    share, models, m
):
    output = save_model(models / m, Mlp(), "source: output/") / "output"
    (output / "runs").mkdir(parents=True)
    torch.save({}, output / "training_args.bin")
    daemon = share()
    for step in (9, 10):
        save_step(output, step)
        until(lambda step=step: step_of(daemon, m) == step)
    write(output / "model.safetensors", Mlp(11).state_dict(), {"step": "11"})
    until(lambda: step_of(daemon, m) == 11)
    assert daemon.ctl("load", m)["version"] == 4
    save_step(output, 20)
    until(lambda: step_of(daemon, m) == 20)
    assert daemon.info(m).passed_over == []


@pytest.mark.parametrize("name", ["pretrained", "resnet50-pretrained", "tmp-step-3"])
def test_a_folder_in_a_trainers_output_that_is_no_step_is_only_shown(serve, models, name):
    output = save_model(models / "mlp", Mlp(), "source: output") / "output"
    save_step(output, 1)
    daemon = serve()
    write(output / name / "model.safetensors", Mlp(3).state_dict(), {"step": "3"})
    until(lambda: f"passed over 'output/{name}'" in daemon.run_ctl("list").stdout)
    assert step_of(daemon, "mlp") == 1
    save_step(output, 2)
    until(lambda: step_of(daemon, "mlp") == 2)


def test_a_lone_file_in_a_trainers_output_is_followed_until_there_are_steps(share, models, m):
    output = save_model(models / m, Mlp(), "source: output") / "output"
    daemon = share()
    for step, name in enumerate(["last", "last", "epoch3"], 1):
        write(output / f"{name}.safetensors", Mlp(step).state_dict(), {"step": str(step)})
        until(lambda step=step: step_of(daemon, m) == step)


def test_copying_a_finished_run_does_not_bring_back_one_of_its_steps(share, models, m):
    output = save_model(models / m, Mlp(), "source: output") / "output"
    step = save_step(output, 1)
    daemon = share(poll="0")
    write(output / "model.safetensors", Mlp(2).state_dict(), {"step": "2"})
    assert daemon.ctl("load", m)["version"] == 2
    os.utime(step, (time.time() + 1,) * 2)
    assert daemon.ctl("load", m)["version"] == 2


def test_a_newer_checkpoint_that_comes_earlier_by_name_is_shown(serve, models):
    runs = save_model(models / "mlp", Mlp(), "source: runs/step-*") / "runs"
    for step in (1, 50):
        os.utime(save_step(runs, step), (1e9 + step, 1e9 + step))
    daemon = serve()
    assert daemon.info("mlp").passed_over == []
    save_step(runs, 2)
    until(lambda: "passed over 'runs/step-2'" in daemon.run_ctl("list").stdout)
    assert step_of(daemon, "mlp") == 50


@pytest.mark.parametrize(
    "change", ["module", "glob", "absolute glob", "module, with no checkpoints left"]
)
def test_no_change_brings_back_older_or_untrained_weights(share, models, m, x, change):
    folder = save_model(models / m, Mlp(), "source: runs/step-*")
    for step in (1, 2):
        save_step(folder / "runs", step)
    daemon = share(poll="0")
    shutil.rmtree(folder / ("runs" if "no checkpoints" in change else "runs/step-2"))
    if "glob" in change:
        start = folder.resolve() if "absolute" in change else "."
        (folder / "torchd.yaml").write_text(f"source: {start}/runs/*/model.safetensors")
    else:
        save_model(folder, torch.jit.trace(Mlp(), x))
    assert daemon.ctl("load", m)["version"] == 2
    assert step_of(daemon, m) == 2
    assert_close(daemon.predict(m, x=x)["output"], Mlp(2)(x))


def test_a_step_may_name_weights_in_a_subfolder_and_is_told_why_it_waits(
    share, models, m, tmp_path, x
):
    step = tmp_path / "runs/step-1"
    write(step / "best/net.safetensors", Mlp(1).state_dict())
    (step / "config.json").write_text('{"transformers_weights": "best/net.safetensors"}')
    save_model(models / m, Mlp(), f"source: {{path: {step.parent}, marker: DONE}}")
    daemon = share()
    assert "for now: it has no 'DONE'" in until(lambda: daemon.info(m).passed_over)[0]
    (step / "best/DONE").touch()
    until(lambda: daemon.info(m).current_version == 2)
    assert_close(daemon.predict(m, x=x)["output"], Mlp(1)(x))
