"""What nfd-agent's tests on real clusters share."""

import contextlib
import io
import itertools
import json
import os
from pathlib import Path
from unittest import mock

from kubewire.reflector.metadata import collection_path
from kubewire.runtime import logs
from lab import charts
from lab.fleet import Member, agents_in, define_kinds
from lab.processes import Outcome, eventually
from lab.relay import Relay
from nfd_agent.api.resources import MANAGED_CLUSTERS
from nfd_agent.cli import main

_READS = ("get", "list", "watch")
_numbers = itertools.count(1)


async def prepare(cluster):
    """With the real definitions, if a folder of them is named."""
    if folder := os.environ.get("YURTHUB_TEST_NFD_DEFINITIONS"):
        files = [f"--filename={each}" for name in ("*nfd*", "*clusternet*") for each in Path(folder).glob(name)]
        (await cluster.kubectl("apply", "--server-side", *files)).checked()
    await define_kinds(cluster)


async def make_member(parent):
    """With the chart's accounts for it."""
    member = Member(parent, await parent.create_namespace(f"site-{next(_numbers)}"))
    await member.create()
    await charts.install_in_parent(parent, member.name)
    await wait_for_account(parent, member.name, "sync-rules", "list", "apps.clusternet.io", "subscriptions")
    return member


def run_in_process(*arguments):
    """As `nfd_agent`, without the cost of starting Python. It blocks, so an async test needs a thread for it."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch.object(logs, "configure_logs"):
        code = main([str(each) for each in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


async def add_pod(cluster, name, node, resources):
    """In `default`, bound to the node, and holding those extended resources."""
    container = {"name": "app", "image": "app", "resources": {"limits": resources}}
    await cluster.admin.call("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "default"}})
    pod = {"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [container]}}
    await cluster.admin.write("POST", "/api/v1/namespaces/default/pods", pod)


async def wait_for_account(cluster, namespace, component, verb, group, resource, allowed=True):
    user = f"system:serviceaccount:{namespace}:{charts.RELEASE}-{component}"
    await cluster.wait_for_access(user, [], {"verb": verb, "group": group, "resource": resource}, allowed)


@contextlib.asynccontextmanager
async def checked_agents(folder):
    """They must not have logged a bug or a token by the end."""
    async with agents_in(folder) as agents:
        yield agents
    written = [each.process.log() for each in agents.started]
    print(*written, sep="\n---\n")
    assert not [log for log in written if "Traceback" in log or "eyJhbGci" in log]


@contextlib.asynccontextmanager
async def link_to(cluster):
    link = Relay(cluster.port)
    await link.restore()
    try:
        yield link
    finally:
        await link.cut()


async def status_when(agent, condition, what):
    async def reached():
        status = await agent.status()
        return status if condition(status) else None

    return await eventually(reached, what)


async def problem_with(agent, words):
    return await status_when(agent, lambda status: words in " ".join(status["problems"]), f"the problem {words!r}")


@contextlib.asynccontextmanager
async def looking_again(agent, times=1):
    """After the block, waits until the agent has taken so many steps since before it."""
    wanted = await agent.api.metric("nfd_agent_steps_total") + times
    yield

    async def taken():
        return await agent.api.metric("nfd_agent_steps_total") >= wanted

    await eventually(taken, "the agent to look again")


async def more_steps(agent, times):
    async with looking_again(agent, times):
        pass


def writes(cluster, resource):
    """Who and where, for each attempt of nfd-agent, by the apiserver's own log."""
    # Not `cluster.audited()`: other tests may have left a shared cluster with a long log to parse.
    lines = [line for path in cluster.folder.glob("audit-*.log") for line in path.read_text().split("\n")[:-1]]
    asked = [json.loads(line) for line in lines if '"nfd-agent/' in line and f'"resource":"{resource}"' in line]
    return [(each["user"]["username"], each["requestURI"]) for each in asked if each["verb"] not in _READS]


async def version_of(cluster, path):
    return (await cluster.admin.read(path))["metadata"]["resourceVersion"]


async def values_since(member, version, key):
    """Each value that a label of the ManagedCluster has taken since that version; None where it was gone."""
    values, last = [], await version_of(member.parent, member.path)
    target = f"{collection_path(MANAGED_CLUSTERS, member.name)}?watch=true&resourceVersion={version}"
    async with await member.parent.admin.open("GET", target) as reply:
        while version != last:
            metadata = json.loads(await reply.content.readline())["object"]["metadata"]
            version = metadata["resourceVersion"]
            values.append(metadata["labels"].get(key))
    return [value for value, _ in itertools.groupby(values)]
