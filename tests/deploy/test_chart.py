"""The Helm chart, against a real API server on loopback. No pod runs: there is no kubelet."""

import base64
import contextlib
import json
import subprocess

import pytest
import yaml
from programs import ROOT, Process, Server, free_port, get, issue, run

CHART = ROOT / "deploy/helm/quantd"
EVERYTHING = [
    "tls.secretName=tls",
    "tls.clientCaSecretName=authority",
    "auth.tokens={one,two}",
    "autoscaling.enabled=true",
    "monitoring.serviceMonitor=true",
    "monitoring.alerts=true",
    "monitoring.dashboard=true",
    "monitoring.labels.release=prometheus",
]
VARIANTS = {"default": [], "cpu": ["backend=cpu"], "everything": EVERYTHING}


def flags(settings):
    return [f"--set={setting}" for setting in settings]


def render(settings):
    objects = yaml.safe_load_all(run("helm", "template", "quantd", CHART, *flags(settings)))
    return {one["kind"]: one for one in objects if one}


def definition(kind):
    """Stands in for one of the Prometheus Operator's, and so does not check the spec."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The option for kubectl and helm. Its namespace enforces the restricted profile."""
    folder = tmp_path_factory.mktemp("cluster")
    issue(folder, "api", "ca")
    (folder / "tokens").write_text("admin,admin,1,system:masters\n")
    store, peer, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": "ca.crt",
        "tls-server-name": "localhost",
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "admin"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    option = f"--kubeconfig={folder}/config"
    etcd = f"""etcd --data-dir={folder}/data --initial-cluster=default={peer}
        --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"""
    api = f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir={folder}
        --tls-cert-file={folder}/api.crt --tls-private-key-file={folder}/api.key
        --service-account-key-file={folder}/api.crt --service-account-issuer=https://localhost
        --service-account-signing-key-file={folder}/api.key --token-auth-file={folder}/tokens
        --service-cluster-ip-range=10.0.0.0/24"""
    with contextlib.ExitStack() as stack:
        stack.enter_context(Process(*etcd.split()))
        probe = ["kubectl", option, "get", "namespace/default", "--request-timeout=5s"]
        stack.enter_context(Process(*api.split())).wait_for(
            lambda: subprocess.run(probe, capture_output=True).returncode == 0
        )
        run(
            "kubectl",
            option,
            "label",
            "namespace/default",
            "pod-security.kubernetes.io/enforce=restricted",
        )
        run("kubectl", option, "create", "serviceaccount", "default")
        for kind in ("ServiceMonitor", "PrometheusRule"):
            run("kubectl", option, "create", "-f-", input=json.dumps(definition(kind)))
        run("kubectl", option, "wait", "crd", "--all", "--for=condition=established")
        yield option


@pytest.mark.parametrize("name", VARIANTS)
def test_it_installs_and_its_pod_meets_the_restricted_profile(cluster, name):
    run("helm", "lint", "--strict", CHART, *flags(VARIANTS[name]))
    notes = run("helm", cluster, "install", name, CHART, *flags(VARIANTS[name]))
    assert f"{name}-quantd-headless.default.svc:50051" in notes
    manifest = run("helm", "template", name, CHART, *flags(VARIANTS[name]))
    run(
        "kubectl",
        cluster,
        "replace",
        "--validate=strict",
        "--dry-run=server",
        "-f-",
        input=manifest,
    )

    deployment = json.loads(run("kubectl", cluster, "get", f"deployment/{name}-quantd", "-ojson"))
    spec = deployment["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    run("kubectl", cluster, "create", "-f-", input=json.dumps(pod))
    del spec["containers"][0]["securityContext"]
    assert "violates PodSecurity" in run(
        "kubectl", cluster, "create", "-f-", input=json.dumps(pod), code=1
    )


def test_the_sidecar_example_is_admitted_and_its_arguments_work(cluster, tmp_path):
    path = ROOT / "deploy/sidecar.yaml"
    run("kubectl", cluster, "create", "--validate=strict", "-f", path)
    stored = json.loads(run("kubectl", cluster, "get", "pod/quantd-sidecar", "-ojson"))["spec"]
    for container in stored["initContainers"] + stored["containers"]:
        assert container["resources"]["claims"] == [{"name": "gpu"}]
    _, pod = yaml.safe_load_all(path.read_text().replace("/run/quantd", str(tmp_path)))
    spec = pod["spec"]
    local = ["--backend=cpu", "--metrics_listen="]
    with Process(ROOT / "build/bin/quantd", *spec["initContainers"][0]["args"], *local) as server:
        server.wait_for(lambda: "listening on" in server.log())
        program, *arguments = spec["containers"][0]["command"]
        assert "matmul" in run(
            ROOT / "build/bin" / program, *arguments, "--mib=1", "--seconds=0.01"
        )


def test_resources_follow_the_backend_and_cover_the_pool():
    gpu, cpu = (
        render([f"backend={backend}", "memory.pool=1024"])["Deployment"]["spec"]["template"]["spec"]
        for backend in ("cuda", "cpu")
    )
    assert gpu["containers"][0]["resources"]["limits"] == {"memory": "5632Mi", "nvidia.com/gpu": 1}
    assert cpu["containers"][0]["resources"]["limits"] == {"memory": "9728Mi"}
    assert gpu["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert "tolerations" not in cpu
    assert cpu["containers"][0]["image"] == "quantd:0.1.0-cpu"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["backend=tpu"], "backend"),
        (["memory.pol=1"], "pol"),
        (["tls.clientCaSecretName=a"], "needs tls.secretName"),
        (["auth.secretName=a", "auth.tokens={b}"], "not both"),
    ],
)
def test_bad_values_are_named(settings, cause):
    assert cause in run("helm", "template", CHART, *flags(settings), code=1)


def test_quantd_starts_with_the_rendered_arguments_and_its_probes_work_with_tls(certificates):
    ports = [f"ports.grpc={free_port()}", f"ports.metrics={free_port()}"]
    objects = render(
        [*EVERYTHING, "backend=cpu", "listenHost=127.0.0.1", "memory.weights=7", *ports]
    )
    spec = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    file = {path.name: path.read_bytes() for path in certificates.iterdir()}
    secrets = {
        "tls": {"tls.crt": file["server.crt"], "tls.key": file["server.key"]},
        "authority": {"ca.crt": file["ca.crt"]},
        "quantd-tokens": {
            key: base64.b64decode(data) for key, data in objects["Secret"]["data"].items()
        },
    }
    for volume, mount in zip(spec["volumes"], container["volumeMounts"], strict=True):
        folder = certificates / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True)
        for key, data in secrets[volume["secret"]["secretName"]].items():
            (folder / key).write_bytes(data)
    with Server(*(one.replace("=/", f"={certificates}/") for one in container["args"])) as server:
        numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
        for kind in ("startup", "readiness", "liveness"):
            probe = container[f"{kind}Probe"]["httpGet"]
            assert get(f"http://127.0.0.1:{numbers[probe['port']]}{probe['path']}")[0] == 200
        assert server.total("quantd_weights_limit_bytes") == 7 << 20
        identity = (
            "--tls-ca=ca.crt --tls-cert=client.crt --tls-key=client.key --tls-server-name=localhost"
        )
        token = "--token-file=etc/quantd/auth/tokens"
        assert "256.0 MiB" in server.quantctl(*identity.split(), token, "info", cwd=certificates)
        assert "bearer token" in server.quantctl(
            *identity.split(), "info", cwd=certificates, code=1
        )
