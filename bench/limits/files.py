"""Gives files that are past their limits to the commands that read them."""

from __future__ import annotations

import json
import resource

from bench.limits.trial import HUB_CAP, NFD_CAP, under
from bench.report import Row
from kubewire.limits import DOCUMENT
from lab.processes import run
from lab.rollout import Rollout
from lab.site import Site
from nfd_agent import limits

_MERGES = "a: &a {" + ",".join(f"k{each}: " for each in range(500)) + "}\nb: [" + "{<<: *a}," * 600 + "]"
_ALIASES = "a0: &a0 [lol]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


def _rules(*rules: dict[str, object]) -> str:
    named = [{"name": "a"} | each for each in rules]
    return json.dumps({"kind": "NodeFeatureRule", "metadata": {"name": "a"}, "spec": {"rules": named}})


def _template(text: str) -> str:
    return _rules({"labelsTemplate": text, "matchFeatures": [{"feature": "a.b"}]})


def _pattern(text: str) -> str:
    return _rules({"matchFeatures": [{"feature": "a.b", "matchName": {"op": "InRegexp", "value": [text]}}]})


_CONFIGURATIONS = {
    "A configuration over 1 MiB": ("#" * (DOCUMENT + 1), "larger than"),
    "A configuration a million deep": ("[" * 1_000_000, "nested deeper"),
    "A configuration of merges": (_MERGES, "merge"),
}
_RULES = {
    "Rules whose aliases make a terabyte": (_ALIASES, "aliases"),
    "A regular expression too long": (_pattern("a" * (limits.PATTERN + 1)), "longer than"),
    "One over 1 MiB when compiled": (_pattern(r"\pL{1000}"), "too large"),
    "A template over 64 KiB": (_template("a" * (limits.TEMPLATE + 1)), "limit"),
    "A template 5,000 deep": (_template("{{" + "(" * 5000 + "}}"), "deeper"),
    "A template with endless output": (_template("{{ range 999999999 }}" + "a" * 100 + "{{ end }}"), "262144"),
    "A template with endless work": (_template("{{ range 999999999 }}{{ end }}"), "steps"),
}


async def measure(site: Site, _: Rollout) -> list[Row]:
    file, features = site.folder / "input.yaml", site.folder / "features.yaml"
    machine: dict[str, object] = {"features": {"flags": {"a.b": {"elements": {"c": {}}}}}}
    features.write_text(json.dumps({"kind": "NodeFeature", "metadata": {"name": "a"}, "spec": machine}))
    hub = [*under(HUB_CAP), site.bin / "yurthub", "--config", file]
    agent = [*under(NFD_CAP), site.bin / "nfd-agent", "discover", "--dry-run", "--features", features, "--rules", file]
    rows = [Row("Commands, capped at 512 MiB and for nfd-agent at 256", "")]
    for command, cases in ((hub, _CONFIGURATIONS), (agent, _RULES)):
        file.write_text("[")
        start = (await _cost(command))[0]
        for name, (content, cause) in cases.items():
            file.write_text(content)
            seconds, said = await _cost(command)
            seconds, named = max(seconds - start, 0), cause in said and "Traceback" not in said
            figure = f"{'named' if named else repr(said[-80:])} in {seconds:.2f} s of CPU after the start"
            rows.append(Row(f"  {name}", figure, "named in 1 s", named and seconds <= 1))
    return rows


async def _cost(command: list[object]) -> tuple[float, str]:
    """Runs a command, and returns its CPU time and what it printed."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    outcome = await run(*command)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, outcome.out + outcome.err
