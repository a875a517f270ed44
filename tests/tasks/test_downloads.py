"""`hf download` into a served folder never puts a new tokenizer on the old weights."""

import shutil

import pytest

from tests.support import text_models as tm
from tests.support.daemon import until
from tests.support.hub import download, stalled_download
from tests.tasks.test_assets import cased, check


@pytest.fixture
def old(tmp_path):
    return tm.save_embedder(tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    return cased(tm.save_embedder(tmp_path / "new", seed=1))


def wait_for_all_but_the_weights(published, folder):
    small = [path.relative_to(published) for path in published.rglob("*.json")]
    until(lambda: all((folder / x).read_bytes() == (published / x).read_bytes() for x in small))


def test_a_new_tokenizer_waits_for_the_weights_that_are_still_downloading(
    serve, models, connect, old, new
):
    folder = shutil.copytree(old, models / "m")
    daemon = serve()
    with stalled_download(new, folder):
        wait_for_all_but_the_weights(new, folder)
        until(lambda: "may replace 'model.safetensors'" in daemon.info("m").problem)
        assert ".cache/huggingface/download/" in daemon.info("m").problem
        check(connect(daemon), old)
    until(lambda: daemon.info("m").current_version == 2)
    check(connect(daemon), new)


def test_a_download_that_died_leaves_the_old_version_until_it_is_run_again(
    serve, models, connect, old, new
):
    download(old, folder := models / "m")
    daemon, record = serve(), folder / ".cache/huggingface/download/config.json.metadata"
    before = record.read_text()
    with stalled_download(new, folder) as hf:
        wait_for_all_but_the_weights(new, folder)
        until(lambda: record.read_text() not in (before, ""))
        hf.kill()
    cause = "'model.safetensors' was downloaded from revision"
    until(lambda: cause in daemon.info("m").problem)
    assert cause in daemon.refusal("load", "m")
    check(connect(daemon), old)
    download(new, folder)
    until(lambda: daemon.info("m").current_version == 2)
    check(connect(daemon), new)


def test_weights_can_be_downloaded_alone(serve, models, connect, old, tmp_path):
    download(old, folder := models / "m")
    daemon, tuned = serve(poll="0"), tm.save_embedder(tmp_path / "tuned", seed=1)
    download(tuned, folder, "--include", "model.safetensors")
    daemon.ctl("load", "m")
    check(connect(daemon), tuned)


def test_weights_of_ones_own_can_go_with_any_revisions_tokenizer(serve, models, connect, old, new):
    download(old, folder := models / "m")
    download(new, folder, "--include", "*.json")
    shutil.copy(new / "model.safetensors", folder)
    check(connect(serve()), new)
