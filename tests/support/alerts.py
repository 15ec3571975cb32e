"""Asks promtool what the shipped alert rules make of a real scrape."""

import json
import re

from lab.processes import run
from tests.support.manual import ROOT
from tests.support.needs import need_program


async def firing(scraped, folder):
    """The names of the alerts that fire once these samples have stood for a quarter of an hour."""
    samples = [line.rsplit(" ", 1) for line in scraped.splitlines() if line.startswith("yurthub_")]
    series = [{"series": name, "values": f"{float(value):f}x20"} for name, value in samples]
    # promtool can only compare. Told to expect nothing, it prints what it finds.
    query = {"expr": 'ALERTS{alertstate="firing"} or vector(7)', "eval_time": "15m", "exp_samples": []}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [query]}
    rules = str(ROOT / "monitoring" / "alerts.yaml")
    (folder / "alerts.json").write_text(json.dumps({"rule_files": [rules], "tests": [test]}))
    outcome = await run(need_program("promtool"), "test", "rules", folder / "alerts.json")
    said = outcome.out + outcome.err
    assert "{} 7E+00" in said, said
    return set(re.findall(r'alertname="(\w+)"', said))
