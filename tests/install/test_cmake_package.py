"""`cmake --install`, from the build that the other tests use."""

import re
import subprocess

import pytest
import yaml

import torchd
from tests.install.users import USER, check_use, output_of
from tests.support import toolchain
from tests.support.paths import BIN, ROOT


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after its installation, as a package is."""
    folder = tmp_path_factory.mktemp("install")
    toolchain.cmake("--install", BIN.parent, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "prefix")


def configure(prefix, built, *flags):
    toolchain.cmake(
        *("-S", USER, "-B", built, "-G", "Ninja", *flags),
        f"-DCMAKE_CXX_COMPILER={toolchain.compiler()}",
        f"-DCMAKE_C_COMPILER={toolchain.compiler('C')}",
        f"-DCMAKE_PREFIX_PATH={prefix};{toolchain.setting('CMAKE_PREFIX_PATH')}",
        f"-DTorch_DIR={toolchain.setting('Torch_DIR')}",
    )


def test_programs_build_against_the_core_and_the_client(prefix, tmp_path):
    if toolchain.setting("TORCHD_SANITIZE"):
        pytest.skip("the libraries would need the sanitizer's compiler")
    configure(prefix, tmp_path / "built")
    toolchain.cmake("--build", tmp_path / "built")
    check_use(prefix, tmp_path / "built", tmp_path)
    assert "torch_cpu" not in output_of("ldd", tmp_path / "built/client")


def test_the_client_needs_no_libtorch_and_the_core_says_that_it_does(prefix, tmp_path, capfd):
    without = "-DCMAKE_DISABLE_FIND_PACKAGE_Torch=ON"
    configure(prefix, tmp_path / "client", without, "-DPARTS=client")
    with pytest.raises(subprocess.CalledProcessError):
        configure(prefix, tmp_path / "core", without, "-DPARTS=core")
    assert "torchd::core needs Torch" in capfd.readouterr().err


def test_no_library_is_loaded_from_the_current_folder(prefix, tmp_path):
    for name in ("libc10.so", "libstdc++.so.6"):
        (tmp_path / name).write_bytes(b"no library")
    for folder in (BIN, prefix / "bin"):
        for program in ("torchd", "torchctl"):
            assert torchd.__version__ in output_of(folder / program, "--version", cwd=tmp_path)


def test_the_installed_protos_are_enough_for_a_stock_client(prefix, daemon):
    protos = "-import-path", prefix / "share/torchd/proto", "-proto", "torchd/v1/admin.proto"
    listed = output_of("grpcurl", "-plaintext", *protos, daemon.address, "torchd.v1.Admin/GetFleet")
    assert '"name": "mlp"' in listed


def test_the_recipe_has_the_pins_that_are_tested_and_all_versions_agree():
    recipe = yaml.safe_load((ROOT / "deploy/conda/recipe.yaml").read_text())
    host = {line.replace(".*", "").replace(" >", ">") for line in recipe["requirements"]["host"]}
    tested = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    tools = "cxx-compiler", "cmake", "ninja", "ccache", "gtest"
    assert {re.sub("(?<!>)=", " ", line) for line in tested if not line.startswith(tools)} <= host

    version = output_of(BIN / "torchd", "--version").split()[1]
    assert recipe["package"]["version"] == torchd.__version__ == version
    assert f"newTag: {version}\n" in (ROOT / "deploy/kubernetes/kustomization.yaml").read_text()
    runtime = ROOT / "deploy/kubernetes/kserve/serving-runtime.yaml"
    assert f"/torchd:{version}\n" in runtime.read_text()
