"""The manifests, before a real API server, and their settings on the real daemon."""

import base64
import copy
import json
import re
import shutil
import subprocess

import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from torch.testing import assert_close

from tests.support.daemon import Daemon, until
from tests.support.fleet import Fleet
from tests.support.modules import Mlp, save_model
from tests.support.paths import ROOT
from tests.support.programs import need
from tests.support.prometheus import Prometheus
from tests.support.s3 import KEY, SECRET, environment
from tests.support.servers import Server, free_port
from tests.support.triton import Triton

pytestmark = pytest.mark.kubernetes

KUBERNETES = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)

    def run(*arguments, **options):
        flags = f"--server=https://127.0.0.1:{port}", "--token=test-token"
        flags += (f"--certificate-authority={folder}/apiserver.crt",)
        return subprocess.run(
            [need("kubectl"), *flags, *map(str, arguments)],
            env={"HOME": str(folder)},
            capture_output=True,
            text=True,
            check=False,
            **options,
        )

    etcd = (
        need("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    )
    api = (
        need("kube-apiserver"),
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={folder}/accounts.key",
        f"--service-account-signing-key-file={folder}/accounts.key",
        "--service-account-issuer=https://127.0.0.1",
        "--service-cluster-ip-range=10.0.0.0/24",
    )
    with (
        Server(*etcd, is_up=lambda: True),
        Server(*api, is_up=lambda: run("get", "--raw=/readyz").returncode == 0),
    ):
        run.for_prometheus = {
            "api_server": f"https://127.0.0.1:{port}",
            "authorization": {"credentials": "test-token"},
            "tls_config": {"ca_file": f"{folder}/apiserver.crt"},
        }
        yield run


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    """A copy, with the secrets that the manual's commands make."""
    root = tmp_path_factory.mktemp("checkout")
    folder = shutil.copytree(
        KUBERNETES, root / "deploy/kubernetes", ignore=shutil.ignore_patterns("secrets")
    )
    manual = (ROOT / "docs/reference/operations.md").read_text()
    commands = re.search(r"```sh\n(cd deploy/kubernetes.*?)kubectl", manual, re.S)[1]
    env = {"PATH": "/usr/bin:/bin", "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    subprocess.run(["bash", "-ec", commands], cwd=root, env=env, check=True)
    return folder


@pytest.fixture(scope="module")
def applied(kubectl, manifests):
    """Each object as the server has it, by kind, in a namespace that allows the least."""
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "serving"}}
    namespace["metadata"]["labels"] = labels
    assert kubectl("create", "-f-", input=json.dumps(namespace)).returncode == 0
    flags = "--validate=strict", "--warnings-as-errors", "--namespace=serving", "--output=json"
    result = kubectl("apply", "-k", manifests, *flags)
    assert result.returncode == 0, result.stderr
    objects = {}
    for each in json.loads(result.stdout)["items"]:
        objects.setdefault(each["kind"], []).append(each)
    return objects


def test_the_api_server_takes_every_object_and_they_refer_to_one_another(applied, kubectl):
    (deployment,) = applied["Deployment"]
    template = deployment["spec"]["template"]
    selectors = [service["spec"]["selector"] for service in applied["Service"]]
    selectors.append(applied["PodDisruptionBudget"][0]["spec"]["selector"]["matchLabels"])
    selectors.append(applied["NetworkPolicy"][0]["spec"]["podSelector"]["matchLabels"])
    assert selectors == [template["metadata"]["labels"]] * 4
    target = applied["HorizontalPodAutoscaler"][0]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"]
    ports = {port["name"] for port in template["spec"]["containers"][0]["ports"]}
    rules = applied["NetworkPolicy"][0]["spec"]["ingress"]
    assert {port["port"] for rule in rules for port in rule["ports"]} == ports
    assert {p["targetPort"] for each in applied["Service"] for p in each["spec"]["ports"]} < ports

    deployment = copy.deepcopy(deployment)
    deployment["spec"]["template"]["spec"]["containers"][0]["readinesProbe"] = {}
    mistyped = kubectl("replace", "--validate=strict", "-f-", input=json.dumps(deployment))
    assert "unknown field" in mistyped.stderr


def test_a_pods_settings_serve_from_a_bucket_and_drain_in_time(applied, s3, models, tmp_path, x):
    pod = applied["Deployment"][0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    data = {each["metadata"]["name"]: each["data"] for each in applied["ConfigMap"]}
    for secret in applied["Secret"]:
        decoded = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        data[secret["metadata"]["name"]] = decoded
    variables = {}
    for source in container["envFrom"]:
        variables |= data[next(iter(source.values()))["name"]]
    for name, text in data[pod["volumes"][0]["secret"]["secretName"]].items():
        (tmp_path / name).write_text(text)
    mount = container["volumeMounts"][0]["mountPath"]
    arguments = [each.replace(mount, str(tmp_path)) for each in container["args"]]
    seconds = re.findall(r"--drain-\w+=(\d+)s", " ".join(arguments))
    assert len(seconds) == 2
    assert sum(map(int, seconds)) + 3 + 10 < pod["terminationGracePeriodSeconds"]

    with Fleet(s3) as fleet:
        fleet.add(save_model(models / "mlp", Mlp())).stop()
        variables |= {"TORCHD_STORE": fleet.url, container["env"][0]["name"]: "pod-1"}
        env = environment(s3.endpoint, **variables | {"TORCHD_LOG_FORMAT": "text"})
        fleet.replicas.append(daemon := Daemon(*arguments, env=env))
        health = health_pb2_grpc.HealthStub(daemon.channel)

        def passes(probe):
            request = health_pb2.HealthCheckRequest(service=container[probe]["grpc"]["service"])
            return health.Check(request).status == health_pb2.HealthCheckResponse.SERVING

        assert all(map(passes, ["startupProbe", "livenessProbe", "readinessProbe"]))
        assert "token" in daemon.refusal("fleet")
        listed = daemon.ctl("--token-file", tmp_path / "ops.token", "fleet")
        assert [replica["name"] for replica in listed["replicas"]] == ["pod-1"]
        daemon.process.terminate()
        until(lambda: not passes("readinessProbe"))
        assert passes("livenessProbe")
        assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))
        daemon.channel.close()
        assert daemon.process.wait(pod["terminationGracePeriodSeconds"]) == 0


def test_prometheus_finds_a_running_pods_metrics_port(applied, kubectl, daemon, tmp_path):
    template = copy.deepcopy(applied["Deployment"][0]["spec"]["template"])
    (port,) = (p for p in template["spec"]["containers"][0]["ports"] if p["name"] == "metrics")
    port["containerPort"] = int(daemon.metrics_address.split(":")[1])
    assert kubectl("create", "-nserving", "serviceaccount", "default").returncode == 0
    for phase in ("Running", "Failed"):
        name = template["metadata"]["name"] = phase.lower()
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod"} | template)
        assert kubectl("create", "-nserving", "-f-", input=pod).returncode == 0
        status = json.dumps({"status": {"phase": phase, "podIP": "127.0.0.1"}})  # as a kubelet
        patched = kubectl("patch", "-nserving", "pod", name, "--subresource=status", "-p", status)
        assert patched.returncode == 0, patched.stderr

    def aim(job):
        job["kubernetes_sd_configs"][0] |= kubectl.for_prometheus

    with Prometheus(tmp_path / "prometheus", "prometheus-kubernetes.yml", aim, 1) as prometheus:
        targets = [each["labels"] for each in prometheus.get("targets")["activeTargets"]]
        assert targets == [{"job": "torchd", "namespace": "serving", "instance": "running"}]


def test_the_serving_runtimes_container_is_valid_and_serves_the_protocol(kubectl, models):
    runtime = yaml.safe_load((KUBERNETES / "kserve/serving-runtime.yaml").read_text())
    (container,) = runtime["spec"]["containers"]
    template = {"spec": {"containers": [container]}}
    pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "runtime"}}
    flags = "--dry-run=server", "--validate=strict", "-f-"
    result = kubectl("create", *flags, input=json.dumps(pod | {"template": template}))
    assert result.returncode == 0, result.stderr

    save_model(models / "mlp", Mlp())
    words = [word for each in container["args"] for word in each.split("=")]
    words = [re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", word) for word in words]
    daemon = Daemon(*(models if word == "/mnt/models" else word for word in words))
    try:
        assert daemon.get(container["readinessProbe"]["httpGet"]["path"])[0] == 200
        client = Triton(daemon)
        assert client.is_model_ready("mlp")
        client.close()
    finally:
        daemon.stop()
