"""The alert rules and the dashboard name only what real programs export."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from lab.cluster import start_cluster
from lab.manager import install_chart, start_manager
from lab.processes import eventually, run
from lab.rollout import SLICES_PATH
from lab.simulated_hubs import add_simulated_hub, hub_status, stopped_status
from poolapi.fleet import POOLS
from poolapi.pool_settings import MOST_BYTES
from tests.support.kubeadm import daemon_set
from tests.support.managed import when_there
from tests.support.manual import shown
from tests.support.needs import need_program

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "monitoring"
RULES = [
    rule for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"] for rule in group["rules"]
]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel.get("targets", [])]
FROM_PROMETHEUS = {"job", "instance"}


def names_in(expression):
    """Its metrics, and the labels that it selects or groups by."""
    expression = re.sub(r'"[^"]*"|\[[^]]*\]', "", expression)
    label_lists = r"\{[^}]*\}|\b(?:by|on) \([^)]*\)"
    labels = set(re.findall(r"\w+", " ".join(re.findall(label_lists, expression)))) - {"by", "on"}
    metrics = set(re.findall(r"\b[a-z]\w*\b(?! *\()", re.sub(label_lists, ",", expression)))
    return metrics - {"and", "or", "unless", "offset", "sum", "max", "count"}, labels


def test_names_are_found_in_an_expression():
    expression = 'sum by (a) (rate(x_total{b=~"c|d"}[5m])) > 1 and on (e) y offset 1d < time()'
    assert names_in(expression) == ({"x_total", "y"}, {"a", "b", "e"})


async def test_each_alert_is_tested_and_explained_and_promtool_agrees():
    tests = yaml.safe_load((MONITORING / "alerts.test.yaml").read_text())["tests"]
    fired = {each["alertname"] for test in tests for each in test["alert_rule_test"] if each.get("exp_alerts")}
    explained = set(
        re.findall(r"^\| `(\w+)` \| (?:critical|warning)", (ROOT / "docs" / "monitoring.md").read_text(), re.M)
    )
    assert {rule["alert"] for rule in RULES} == fired == explained
    (await run(need_program("promtool"), "test", "rules", MONITORING / "alerts.test.yaml")).checked()


async def test_the_dashboards_queries_are_promql(tmp_path):
    rules = [
        {"record": f"panel_{number}", "expr": each["expr"].replace("$__rate_interval", "5m")}
        for number, each in enumerate(TARGETS)
    ]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    checked = (await run(need_program("promtool"), "check", "rules", tmp_path / "rules.json")).checked()
    assert f"{len(TARGETS)} rules found" in checked


@pytest.fixture(scope="module")
async def managed(tmp_path_factory):
    """A manager that has one site for each thing that can be wrong."""
    async with start_cluster(tmp_path_factory.mktemp("monitoring")) as cluster:
        await install_chart(cluster)
        cluster.manager = await start_manager(cluster)
        faults = {
            "well": hub_status("well", month_bytes=10**9),
            "stopped": stopped_status("stopped"),
            "stray": hub_status("elsewhere", problems=("it is in another pool",)),
            "unready": hub_status("unready", offline_ready=False),
            "full": hub_status("full", problems=("the disk is full",)),
            "old": hub_status("old", release="0.0.1"),
            "bare": None,
        }
        for pool, status in faults.items():
            await (await add_simulated_hub(cluster, f"{pool}-a", pool)).report()
            hub = await add_simulated_hub(cluster, f"{pool}-b", pool)
            if status:
                await hub.apply(status)
        for name in ("cut-a", "cut-b"):
            await (hub := await add_simulated_hub(cluster, name, "cut")).report()
            await hub.set_ready("Unknown")
        await when_there(cluster, f"{POOLS}/old")
        await cluster.admin.write("PATCH", f"{POOLS}/old", {"spec": {"settings": {"lb-mode": "x" * MOST_BYTES}}})

        wrong = daemon_set("stock", "default", {"containers": [{"name": "stock", "image": "stock"}]})
        wrong["metadata"]["annotations"] = {"apps.openyurt.io/update-strategy": "Sometimes"}
        await cluster.admin.write("POST", "/apis/apps/v1/namespaces/default/daemonsets", wrong)

        async def is_all_seen():
            metric = cluster.manager.api.metric
            counts = [await metric(f"yurthub_fleet_{each}") for each in ("hubs", "hub_online", "hub_not_reporting")]
            return counts == [16, 13, 1] and await metric("yurthub_fleet_pool_settings", reason="TooLarge")

        await eventually(is_all_seen, "the manager to see every fault")
        yield cluster


async def test_a_real_scrape_fires_each_faults_alert_and_fills_the_dashboard(managed, tmp_path):
    """The scrape is given twice, as from two managers just after a failover."""
    lines = (await managed.manager.api.get("/metrics")).body.decode().splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if line.startswith("yurthub_fleet_") and "{" in line]
    samples.append(["yurthub_fleet_hubs{}", "16"])
    series = [
        {"series": name.replace("{", f'{{instance="{instance}",', 1), "values": f"{value}x20"}
        for name, value in samples
        for instance in "ab"
    ]

    def query(expression, expected):
        results = [{"labels": labels, "value": value} for labels, value in expected.items()]
        return {"expr": expression.replace("$pool", ".*"), "eval_time": "15m", "exp_samples": results}

    firing = {
        "YurthubSiteOffline": ["cut"],
        "YurthubHubOffline": ["stopped"],
        "YurthubHubDegraded": ["full", "stray"],
        "YurthubHubInWrongPool": ["stray"],
        "YurthubNotOfflineReady": ["unready"],
        "YurthubSettingsStopped": ["old"],
    }
    alerts = {f'{{alertname="{name}",pool="{pool}"}}': 1 for name, pools in firing.items() for pool in pools}
    panels = {
        "Sites": {"{}": 8},
        "Sites offline": {"{}": 1},
        "Sites not ready for an outage": {"{}": 1},
        "Sites on an old release": {"{}": 2},
        "Link bytes this month": {"{}": 10**9 + 14 * 50_000_000},
        "Offline": {'{pool="cut"}': 2},
        "On an old release, or not reporting": {'{pool="old"}': 1, '{pool="bare"}': 1},
        "Hubs that are offline or degraded": {
            f'{{pool="{pool}",hub="{pool}-b"}}': int(pool != "stopped") for pool in ("stopped", "stray", "full")
        },
    }
    of_fleet = {it["title"]: it["targets"][0]["expr"] for it in PANELS if "yurthub_fleet_" in str(it)}
    assert PANELS[1]["title"] in of_fleet
    queries = [
        query('count by (alertname, pool) (ALERTS{alertstate="firing"})', alerts),
        query(shown("monitoring", "promql")[0], {"{}": 13}),
        *(query(of_fleet[title], expected) for title, expected in panels.items()),
        *(query(f"count({each}) > bool 0", {"{}": 1}) for each in of_fleet.values()),
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": queries}
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]}))
    (await run(need_program("promtool"), "test", "rules", tmp_path / "test.json")).checked()


async def test_the_manuals_scrape_configurations_are_valid_and_name_the_charts_service(managed, tmp_path):
    cloud, in_site = shown("monitoring", "yaml")
    for text in (cloud, in_site):
        (tmp_path / "prometheus.yaml").write_text(text)
        (
            await run(need_program("promtool"), "check", "config", "--syntax-only", tmp_path / "prometheus.yaml")
        ).checked()
    (discovery,) = yaml.safe_load(cloud)["scrape_configs"][0]["dns_sd_configs"]
    name, namespace, *_ = discovery["names"][0].split(".")
    service = await managed.admin.read(f"/api/v1/namespaces/{namespace}/services/{name}")
    pod = (await managed.admin.read(f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}"))["spec"]["template"]
    (port,) = pod["spec"]["containers"][0]["ports"]
    assert (service["spec"]["clusterIP"], service["spec"]["selector"]) == ("None", pod["metadata"]["labels"])
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    assert discovery["port"] == port["containerPort"] == int(service["metadata"]["annotations"]["prometheus.io/port"])


async def test_each_metric_and_label_that_they_name_is_exported(site, managed):
    (hub,) = await site.start_pool("a")
    await hub.api.read(SLICES_PATH)
    coordinator, exported = site.coordinator_client(), {"up": set()}
    # nfd-agent's own tests scrape it.
    exported |= {
        name: set()
        for name in re.findall(r'"(nfd_agent_\w+)"', (ROOT / "nfd_agent/controller/management.py").read_text())
    }
    used = [(each["expr"], each.get("legendFormat", "")) for each in TARGETS]
    used += [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES]
    wanted = {metric for expression, _ in used for metric in names_in(expression)[0]}
    assert len(wanted) > 15

    async def lacking():
        for api in (hub.management, coordinator, managed.manager.api):
            for family in text_string_to_metric_families((await api.get("/metrics")).body.decode()):
                exported.update({sample.name: set(sample.labels) for sample in family.samples})
        return wanted - set(exported)

    async def all_there():
        return not await lacking()

    try:
        await eventually(all_there, "each metric to have a sample", timeout=30)
    finally:
        print("never exported:", await lacking())
    for expression, text in used:
        metrics, labels = names_in(expression)
        labels |= set(re.findall(r"\{\{(?: \$labels\.)?(\w+)", text))
        assert labels <= FROM_PROMETHEUS.union(*(exported[each] for each in metrics)), expression
