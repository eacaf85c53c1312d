"""The deployment files, through the real tools."""

import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from covidnets.commands.main import build_parser
from tests.models import picture
from tests.servers import free_ports, http, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/covidnets"
EVERYTHING = [
    "autoscaling.enabled=true",
    "tls.secret=pem",
    "tls.mutual=true",
    "checkpoints.claim=weights",
]
SPARE_GPU = "rollingUpdate.maxSurge=1,rollingUpdate.maxUnavailable=0"


def installed(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def tool(name, *arguments):
    return subprocess.check_output([installed(name), *map(str, arguments)], text=True)


def render(settings):
    options = [f"--set={setting}" for setting in settings]
    tool("helm", "lint", "--strict", CHART, *options)
    return {
        (each["kind"], each["metadata"]["name"]): each
        for each in yaml.safe_load_all(tool("helm", "template", "ct", CHART, *options))
    }


@pytest.mark.parametrize("settings", [[], EVERYTHING])
def test_the_chart_runs_commands_that_exist_as_a_user_that_is_not_root(settings):
    pod = render(settings)["Deployment", "ct-covidnets"]["spec"]["template"]["spec"]
    assert pod["securityContext"]["runAsNonRoot"]
    for container in (*pod["initContainers"], *pod["containers"]):
        build_parser().parse_args(container["args"])
        assert container["resources"]["limits"]
        assert {mount["name"] for mount in container["volumeMounts"]} == {
            volume["name"] for volume in pod["volumes"]
        }


@pytest.mark.parametrize(
    ("settings", "sees_gpus", "surge"),
    [
        ([], False, 1),
        ([r"resources.limits.nvidia\.com/gpu=0"], False, 1),
        ([r"resources.limits.nvidia\.com/gpu=1"], True, 0),
        ([r"resources.limits.nvidia\.com/mig-1g\.10gb=1"], True, 0),
        ([r"resources.limits.nvidia\.com/gpu=1", SPARE_GPU], True, 1),
    ],
)
def test_a_pod_sees_only_gpus_it_asked_for_and_upgrades_without_a_spare(settings, sees_gpus, surge):
    deployment = render(settings)["Deployment", "ct-covidnets"]["spec"]
    update = deployment["strategy"]["rollingUpdate"]
    assert update == {"maxSurge": surge, "maxUnavailable": 1 - surge}
    pod, hidden = (
        deployment["template"]["spec"],
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
    )
    for container in (*pod["initContainers"], *pod["containers"]):
        assert container.get("env") == (None if sees_gpus else [hidden])


def test_the_charts_probes_pass_on_a_real_server(server):
    (container,) = render([])["Deployment", "ct-covidnets"]["spec"]["template"]["spec"][
        "containers"
    ]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert http(server.http_port, container[probe]["httpGet"]["path"])[0] == 200


def test_with_tls_the_chart_offers_no_plain_http_and_scales_on_the_adapters_metric():
    objects = render(EVERYTHING)
    assert [port["name"] for port in objects["Service", "ct-covidnets"]["spec"]["ports"]] == [
        "grpc"
    ]
    (metric,) = objects["HorizontalPodAutoscaler", "ct-covidnets"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == adapter_rule()["name"]["as"]


@pytest.mark.parametrize("gpu", [False, True])
def test_compose_publishes_on_loopback_and_shows_a_gpu_only_on_request(gpu):
    files = [f"--file={DEPLOY / name}" for name in ["compose.yaml", "compose.gpu.yaml"][: 1 + gpu]]
    config = tool("docker-compose", *files, "--profile=listener", "config", "--format=json")
    server, listener = (json.loads(config)["services"][name] for name in ("covidnets", "listener"))
    assert {port["host_ip"] for port in (*server["ports"], *listener["ports"])} == {"127.0.0.1"}
    assert int(server["shm_size"]) >= 1 << 30
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).exists()
    assert server.get("environment") == (None if gpu else {"NVIDIA_VISIBLE_DEVICES": "void"})
    assert build_parser().parse_args(listener["command"]).output == Path("/results")


def adapter_rule():
    return yaml.safe_load((DEPLOY / "monitoring/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ][0]


def test_every_query_finds_data_in_a_real_prometheus_that_scrapes_the_real_server(server, tmp_path):
    rules = DEPLOY / "monitoring/rules.yaml"
    target = {
        "targets": [f"127.0.0.1:{server.metrics_port}"],
        "labels": {"namespace": "ct", "pod": "one"},
    }
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "covidnets", "static_configs": [target]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    assert "2 rules found" in tool("promtool", "check", "config", tmp_path / "prometheus.yml")

    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [
        each["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for each in panel["targets"]
    ]
    scaling = (
        adapter_rule()["metricsQuery"]
        .replace("<<.GroupBy>>", "pod")
        .replace("<<.LabelMatchers>>", 'pod="one"')
    )
    queries += [adapter_rule()["seriesQuery"], scaling, "covidnets:uncertain_studies:share"]

    def has_data(query):
        server.verdict(server.classify(picture(0), b"").as_numpy("RECORD")[:, 0])
        status, body = http(port, "/api/v1/query?" + urlencode({"query": query}))
        assert status != 400, body
        return status == 200 and any(
            row["value"][1] != "NaN" for row in json.loads(body)["data"]["result"]
        )

    (port,) = free_ports(1)
    command = [
        installed("prometheus"),
        f"--web.listen-address=127.0.0.1:{port}",
        "--config.file=prometheus.yml",
    ]
    with subprocess.Popen(
        [*command, "--storage.tsdb.path=data"], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as process:
        try:
            for query in queries:
                wait_until(lambda query=query: has_data(query))
        finally:
            process.kill()
