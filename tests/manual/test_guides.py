"""Each guide, run as it is written."""

import uuid
from pathlib import Path

import pytest

from tests.manual import pages
from tests.manual.reader import shows
from tests.support.modules import Mlp
from tests.support.paths import ROOT
from tests.support.programs import need
from tests.support.s3 import BUCKET, environment
from tests.support.triton import MLP_CONFIG, save_triton

ENSEMBLE = 'platform: "ensemble" ensemble_scheduling { step [{ model_name: "ranker" }] }'


@pytest.fixture(autouse=True)
def _set_up(reader):
    reader.set_up()


def guide(name):
    return pages.read(f"docs/guides/{name}.md")


def test_serve_a_model(reader):
    need("curl")
    text = guide("serve-a-model")
    reader.run_page(text.replace(pages.section(text, "Set up"), ""))


def test_ship_a_checkpoint(reader):
    reader.run_page(guide("ship-a-checkpoint"))


def test_follow_a_trainer(reader):
    reader.run_page(guide("follow-a-trainer"))
    versions = reader.daemons[0].versions("digits")
    assert [versions[number].metadata["step"] for number in (2, 3)] == ["100", "200"]


def test_build_a_search_service(reader):
    need("curl")
    reader.run_page(guide("build-a-search-service"))


def test_classify_images(reader):
    need("curl")
    reader.run_page(guide("classify-images"))


def test_move_from_another_server(reader):
    repository = Path("model_repository").resolve()
    save_triton(repository / "ranker", MLP_CONFIG + "instance_group [{ count: 2 }]", {1: Mlp()})
    (save_triton(repository / "pipeline", ENSEMBLE, {}) / "1").mkdir()
    reader.run_page(guide("move-from-another-server"))


def test_run_a_fleet(s3, reader, monkeypatch):
    for name, value in environment(s3.endpoint).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    reader.replacements["s3://acme"] = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    reader.run_page(guide("run-a-fleet"))


def test_every_guide_has_a_test():
    for path in (ROOT / "docs/guides").iterdir():
        assert f"test_{path.stem.replace('-', '_')}" in globals()


def test_a_transcript_allows_only_what_it_leaves_open():
    assert shows("a  0.996\n...\nz", "a 0.99632\nb\nz\n")
    assert not shows("a 0.996", "a 0.9")
    assert not shows("version 1", "version 12")
    assert not shows("", "an error")
