"""The alert rules and the dashboard name only what real programs export."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from lab.processes import eventually, run
from lab.rollout import SLICES_PATH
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
    return metrics - {"and", "offset", "sum", "max"}, labels


def test_names_are_found_in_an_expression():
    expression = 'sum by (a) (rate(x_total{b=~"c|d"}[5m])) > 1 and on (e) y offset 1d < time()'
    assert names_in(expression) == ({"x_total", "y"}, {"a", "b", "e"})


async def test_each_alert_is_tested_and_explained_and_promtool_agrees():
    tests = yaml.safe_load((MONITORING / "alerts.test.yaml").read_text())["tests"]
    fired = {each["alertname"] for test in tests for each in test["alert_rule_test"] if each.get("exp_alerts")}
    explained = set(
        re.findall(r"^\| `(\w+)` \| (?:critical|warning)", (ROOT / "docs" / "operate.md").read_text(), re.M)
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


async def test_each_metric_and_label_that_they_name_is_exported(site):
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
        for api in (hub.management, coordinator):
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
