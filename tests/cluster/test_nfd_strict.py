"""`--strict` against kubectl and a real apiserver that has NFD's own CRD."""

import asyncio
import json
import os
from collections import Counter

import pytest
import yaml

from lab.cluster import start_cluster
from lab.machines import make_machine, write_tree
from lab.processes import run
from nfd_agent.rules.schema import REFUSED
from tests.support import fleet
from tests.support.rule_files import rule_file
from tests.support.rules import rule, rule_object

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        "YURTHUB_TEST_NFD_DEFINITIONS" not in os.environ, reason="it needs NFD's CRDs in YURTHUB_TEST_NFD_DEFINITIONS"
    ),
]


@pytest.mark.timeout(1800)
async def test_strict_passes_only_what_the_apiserver_accepts_and_foretells_each_refusal(tmp_path):
    root, outcomes, wrong = make_machine(tmp_path / "machine", modules=["dummy"]), Counter(), []
    files = [write_tree(tmp_path / "rules", {f"{seed}.yaml": rule_file(seed)}) / f"{seed}.yaml" for seed in range(500)]
    async with start_cluster(tmp_path / "cluster") as cluster:
        await fleet.prepare(cluster)
        kubectl = await cluster.kubectl_command(cluster.admin_kubeconfig)
        theirs = await run(*kubectl, "create", "--dry-run=server", "-f", tmp_path / "rules", timeout=600)
    refused = [file for file in files if str(file) in theirs.err]
    assert len(refused) + theirs.out.count(" created") == len(files)
    for file in files:
        flags = ("--dry-run", "--strict", "--host-root", root, "--rules", file)
        ours = await asyncio.to_thread(fleet.run_in_process, "discover", *flags)
        # `--strict` also fails a rule that a cluster would store, and that could then never work.
        verdict = "passed" if not ours.code else "refused" if REFUSED in ours.err or ours.code == 2 else "useless"
        if verdict == "refused" and file not in refused and '"timeAdded": [' in file.read_text():
            verdict = "useless"  # the apiserver lets a list pass for a time
        outcomes[verdict] += 1
        if (verdict == "refused") != (file in refused):
            wrong.append((file.name, ours.err, [line for line in theirs.err.splitlines() if str(file) in line]))
    print(dict(outcomes), *wrong, sep="\n")
    assert wrong == []
    assert min(outcomes["passed"], outcomes["refused"]) > 100


async def test_strict_passes_a_file_however_it_was_saved_only_if_kubectl_applies_all_of_it(cluster, tmp_path):
    await fleet.prepare(cluster)
    objects = [rule_object(name, rule(labels={"a": "b"})) for name in ("one", "two")]
    one, two = map(yaml.safe_dump, objects)
    both, listed = f"{one}---\n{two}", {"apiVersion": "v1", "kind": "List", "items": objects}
    saved = {
        "bom": f"\ufeff{both}",
        "crlf": both.replace("\n", "\r\n"),
        "utf-16": both.encode("utf-16"),
        "joined": f"\ufeff{one}\ufeff---\n{two}",
        "ended": f"{one}...\n---\n# nothing\n---\n{two}",
        "on-the-marker": f"--- {json.dumps(objects[0])}\n--- {json.dumps(objects[1])}\n",
        "directive": f"%YAML 1.1\n---\n{both}",
        "tabs": json.dumps(listed, indent="\t"),
        "list": yaml.safe_dump(listed),
        "bare-list": yaml.safe_dump({"kind": "List", "items": objects}),
    }
    root, differing = make_machine(write_tree(tmp_path, saved) / "machine"), {}
    for name in saved:
        flags = ("--dry-run", "--strict", "--host-root", root, "--rules", tmp_path / name)
        ours = await asyncio.to_thread(fleet.run_in_process, "discover", *flags)
        theirs = await cluster.kubectl("create", "--dry-run=server", "-f", tmp_path / name)
        if (not ours.code) != (not theirs.code and theirs.out.count(" created") == 2):
            differing[name] = ours.err, theirs.err
    assert differing == {}
