"""What `discover` takes over when it cannot be sure that NFD is gone, or that it has all that NFD had."""

from unittest import mock

import pytest

from kubewire.api.resources import PODS
from kubewire.errors import ApiError
from nfd_agent.api.resources import NODE_FEATURES
from nfd_agent.discover import nfd_presence
from nfd_agent.discover.job import Discover, Sources, Target
from nfd_agent.discover.node_patches import Node
from nfd_agent.features.model import Machine
from nfd_agent.rules.model import RuleObject
from tests.support.rules import rule, term

NFD = "feature.node.kubernetes.io/"
WORKER = {"metadata": {"namespace": "nfd", "name": "a"}, "spec": {"containers": [{"command": ["nfd-worker"]}]}}
VENDORS = {"metadata": {"namespace": "nfd", "name": "card"}}


class Apiserver:
    def __init__(self, features, pods=(), is_defined=True):
        self.features, self.pods, self.is_defined = features, pods, is_defined
        self.pod_lists = 0

    async def call(self, method, path, **options):
        if path == PODS.path:
            self.pod_lists += 1
            return {"items": self.pods}
        if path == NODE_FEATURES.path:
            if self.features is None:
                raise ApiError(403, "Forbidden", "nodes may not list it")
            return {"items": self.features}
        if path == f"/apis/{NODE_FEATURES.api_version}" and self.is_defined:
            return {"resources": [{"name": NODE_FEATURES.name}]}
        raise ApiError(404, "NotFound", path)


def discover(apiserver, *more_rules):
    rules = [RuleObject("a", {"rules": [rule(term("pci.device"), labels={"gpu": "true"}), *more_rules]})]
    job = Discover(Sources(Machine, mock.Mock(objects=rules), False, 10), Target("n", apiserver))
    labels, listed = (
        {f"{NFD}gpu": "true", f"{NFD}other": "true"},
        {"nfd.node.kubernetes.io/feature-labels": "gpu,other"},
    )
    job.informers["nodes"].items["n"], job.informers["nodes"].live = Node("1", labels, listed, {}, []), True
    return job


async def removed(job):
    await job.step()
    return sorted(key.removeprefix(NFD) for key in job.status()["changes"].get("labels", ()))


@pytest.mark.parametrize(
    ("apiserver", "rules", "doubt"),
    [
        (Apiserver([]), [], ""),
        (Apiserver(None, is_defined=False), [], ""),
        (Apiserver(None), [], "may not list NodeFeatures"),
        (Apiserver([VENDORS]), [], "--cluster-features"),
        (Apiserver([]), [rule(labelsTemplate='other={{ urlquery "true" }}')], "a rule that is skipped"),
        (Apiserver([]), [rule(labels={"other": "true"}, newField=1)], "a rule that is skipped"),
    ],
)
async def test_in_doubt_only_what_a_rule_explains_is_taken_over(apiserver, rules, doubt):
    job = discover(apiserver, *rules)
    assert await removed(job) == await removed(job) == (["gpu"] if doubt else ["gpu", "other"])
    assert [doubt in each for each in job.problems if f"({NFD}other)" in each] == [True] * bool(doubt)
    assert apiserver.pod_lists == 1


async def test_a_worker_that_may_only_be_restarting_is_not_taken_for_gone(monkeypatch):
    job, seen = discover(apiserver := Apiserver(None, [WORKER])), []
    for time in (0, 60, 240, 300):
        monkeypatch.setattr(nfd_presence, "now", lambda time=time: time)
        seen.append(await removed(job))
        apiserver.pods = []
    assert seen == [[], [], [], ["gpu"]]
