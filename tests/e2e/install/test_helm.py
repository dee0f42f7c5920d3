"""The chart, as helm renders it. tests/deploy installs it on an API server."""

import json

import pytest
import yaml
from harness.product import DEPS, ROOT

CHART = ROOT / "deploy/kubernetes/chart"


def helm(product, *arguments):
    return product.spawn([DEPS / "helm/bin/helm", *arguments], {"HOME": product.scratch, "KUBECONFIG": None})


def template(product, namespace="ndtrace", **values):
    path = product.new_path("values", ".json")
    path.write_text(json.dumps(values))
    return helm(product, "template", "ndtrace", CHART, "--namespace", namespace, "--values", path)


def by_kind(text):
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each and each["kind"] != "Namespace"}


def test_by_default_it_is_the_plain_manifest_of_this_version(product):
    helm(product, "lint", "--strict", CHART).succeed()
    assert by_kind(template(product).succeed().stdout) == by_kind((CHART.parent / "ndtraced.yaml").read_text())
    version = product.cli("--version").stdout.split()[-1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert yaml.safe_load((CHART / "values.yaml").read_text())["image"] == f"ndtrace:{version}"


def test_values_reach_the_pod_as_they_are(product):
    awkward = '--on-event=echo "a: b" # {{ c }}\nhostNetwork: true'
    placement = {"nodeSelector": {"gpu": "true"}, "priorityClassName": "007", "imagePullSecrets": [{"name": "pull"}]}
    placement["runtimeClassName"] = "nvidia"
    others = {"image": "site/ndtrace:1", "peerAdmins": False, "extraArgs": [awkward], "certificatesSecret": "no"}
    rendered = template(product, "tools", networkPolicy={"enabled": False}, **placement, **others)
    objects = by_kind(rendered.succeed().stdout)
    assert {kind: each["metadata"]["namespace"] for kind, each in objects.items()} == {
        "Service": "tools",
        "DaemonSet": "tools",
    }
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert {field: pod[field] for field in placement} == placement
    assert (container["image"], container["args"][-1]) == ("site/ndtrace:1", awkward)
    assert "--peers=peers.tools.svc" in container["args"] and "--peer-admins" not in container["args"]
    assert [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume] == ["no"]


@pytest.mark.parametrize("name, value", [("imgae", "x"), ("extraArgs", "--lead=1s"), ("image", "")])
def test_a_wrong_value_is_refused_by_name(product, name, value):
    refused = template(product, **{name: value})
    assert refused.wait() != 0 and name in refused.stderr
