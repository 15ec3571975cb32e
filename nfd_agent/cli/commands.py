"""Runs each subcommand: it checks the flags, builds the job or the report, and chooses the exit code."""

from __future__ import annotations

import dataclasses
import os
import secrets
import signal
import socket
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import structlog
import uvloop

from kubewire.api.resources import is_dns_subdomain
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import in_pod
from kubewire.client.leader_election import LeaderElection, LeaseTimings
from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from kubewire.runtime import logs
from kubewire.runtime.program import EssentialTasks, release, run_command, run_daemon
from kubewire.server.listener import listen
from nfd_agent.aggregate.job import Aggregate
from nfd_agent.aggregate.planner import LabelPlanner
from nfd_agent.aggregate.settings import Settings
from nfd_agent.aggregate.thresholds import DEFAULT_PREFIX, Thresholds
from nfd_agent.api.fields import prefix_errors
from nfd_agent.cli import cluster_reports, preview_report
from nfd_agent.cli.arguments import build_parser
from nfd_agent.cli.printing import complain, print_json, print_rows
from nfd_agent.clusters.credentials import connect
from nfd_agent.clusters.parent import Parent
from nfd_agent.controller.job import Job
from nfd_agent.controller.management import Management
from nfd_agent.controller.runner import Runner, run_once
from nfd_agent.discover.job import Discover, Sources, Target
from nfd_agent.discover.worker_labels import configured
from nfd_agent.features.machine import read_machine
from nfd_agent.features.model import Machine
from nfd_agent.features.node_feature import as_node_feature, read_node_feature
from nfd_agent.features.worker_config import read_worker_config
from nfd_agent.preview.effects import effects_of
from nfd_agent.preview.snapshot import read_snapshot
from nfd_agent.rules.files import RuleFiles
from nfd_agent.rules.schema import cluster_problems
from nfd_agent.sync_rules.job import SyncRules

log = structlog.get_logger()

FAILED = 1


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("nfd-agent", _dispatch, arguments)


def _dispatch(arguments: Sequence[str]) -> int:
    parsed = build_parser().parse(arguments)
    try:
        code = _COMMANDS[parsed.command](parsed)
        sys.stdout.flush()
    except PEER_ERRORS as error:
        complain(describe(error))
        return FAILED
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


def _aggregate(parsed: Namespace) -> int:
    settings = dataclasses.replace(_settings(parsed), settle_seconds=parsed.removal_delay)
    child, parent = _both_clusters(parsed)
    job = Aggregate(child, parent, settings, LabelPlanner(parsed.removal_delay, parsed.conflict_backoff))
    return _run(job, parsed, _election(parsed, child))


def _settings(parsed: Namespace) -> Settings:
    if parsed.labels_aggregate_prefix == []:
        raise ConfigError("--labels-aggregate-prefix: it is empty")
    prefixes = parsed.labels_aggregate_prefix or [(DEFAULT_PREFIX, None)]
    shares = {prefix: parsed.labels_aggregate_threshold if share is None else share for prefix, share in prefixes}
    combinations = dict(parsed.same_node or ())
    if len(combinations) < len(parsed.same_node or ()):
        raise ConfigError("--same-node: a name is given twice")
    counted, resources = (tuple(dict.fromkeys(each or ())) for each in (parsed.count_nodes, parsed.count_free))
    return Settings(Thresholds(shares), combinations, counted, resources, parsed.pool_duration)


def _sync_rules(parsed: Namespace) -> int:
    child, parent = _both_clusters(parsed)
    return _run(SyncRules(child, parent), parsed, _election(parsed, child))


def _both_clusters(parsed: Namespace) -> tuple[ApiClient, Parent]:
    given = (parsed.parent_kubeconfig, parsed.namespace, parsed.cluster_id)
    if any(given) if parsed.parent_secret else not all(given):
        raise ConfigError("give either --parent-secret, or all of --parent-kubeconfig, --cluster-id and --namespace")
    child = connect(parsed.kubeconfig)
    if parsed.parent_secret:
        return child, Parent.from_secret(child, *parsed.parent_secret)
    return child, Parent(connect(parsed.parent_kubeconfig), parsed.namespace, parsed.cluster_id)


def _election(parsed: Namespace, child: ApiClient) -> LeaderElection | None:
    if not parsed.leader_elect or parsed.dry_run:
        return None
    if parsed.once:
        raise ConfigError("--leader-elect cannot go with --once")
    with prefix_errors("--leader-elect", ConfigError):
        timings = LeaseTimings(
            parsed.leader_elect_lease_duration, parsed.leader_elect_renew_deadline, parsed.leader_elect_retry_period
        )
    name = parsed.leader_elect_resource_name or f"nfd-agent-{parsed.command}"
    identity = f"{socket.gethostname()}_{secrets.token_hex(8)}"
    return LeaderElection(child, parsed.leader_elect_resource_namespace, name, identity, timings)


def _discover(parsed: Namespace) -> int:
    if parsed.features and parsed.host_root:
        raise ConfigError("--features cannot go with --host-root")
    node_name = parsed.node_name or socket.gethostname().lower()
    read = partial(_read_machine, parsed, node_name)
    if parsed.print_features:
        machine = read()
        print_json(as_node_feature(machine, node_name))
        return _conclude(machine.problems, failed=parsed.strict)
    if parsed.prune:
        parsed.once = True
        nothing = Sources(Machine, RuleFiles([]), False, parsed.interval)
        return _run(Discover(nothing, _target(parsed, node_name)), parsed)
    files = RuleFiles(parsed.rules or [])
    cluster_rules = not parsed.rules if parsed.cluster_rules is None else parsed.cluster_rules
    cluster_features = cluster_rules if parsed.cluster_features is None else parsed.cluster_features
    sources = Sources(read, files, cluster_rules, parsed.interval, cluster_features, parsed.nfd_namespace)
    refusals = _refusals(files) if parsed.strict and (parsed.once or parsed.dry_run) else []
    return _run(Discover(sources, _target(parsed, node_name)), parsed, known_problems=refusals)


def _refusals(files: RuleFiles) -> list[str]:
    return [problem for path in files.paths for problem in cluster_problems(path)]


def _read_machine(parsed: Namespace, node_name: str) -> Machine:
    """Reads the worker's configuration each time too, so that a change of it needs no restart."""
    config = read_worker_config(parsed.worker_config) if parsed.worker_config else None
    if parsed.features:
        machine = read_node_feature(parsed.features, parsed.nfd_namespace)
    else:
        machine = read_machine(parsed.host_root or Path("/"), node_name, config)
    builtin = bool(parsed.worker_config) if parsed.builtin_labels is None else parsed.builtin_labels
    with prefix_errors("--worker-config", ConfigError):
        return configured(machine, config, with_builtin_labels=builtin)


def _target(parsed: Namespace, node_name: str) -> Target:
    enable_taints = bool(parsed.enable_taints)
    if parsed.dry_run and not parsed.kubeconfig:
        if parsed.cluster_rules or parsed.cluster_features or parsed.prune:
            raise ConfigError("--cluster-rules, --cluster-features and --prune need --kubeconfig, in a dry run too")
        return Target(node_name, None, None, enable_taints)
    if not is_dns_subdomain(node_name):
        raise ConfigError(f"the host name {node_name!r} cannot be a Node's; give --node-name")
    client, taint_client = connect(parsed.kubeconfig), None
    if parsed.taint_kubeconfig:
        taint_client = connect(parsed.taint_kubeconfig)
    elif enable_taints:
        taint_client = connect(None) if in_pod(os.environ) else client
    publish_in = "" if parsed.prune else parsed.publish_features or ""
    return Target(node_name, client, taint_client, enable_taints, publish_in, bool(parsed.prune))


def _run(
    job: Job, parsed: Namespace, election: LeaderElection | None = None, known_problems: Sequence[str] = ()
) -> int:
    logs.configure_logs(parsed.log_level, parsed.log_format)
    if not (parsed.once or parsed.dry_run):
        return run_daemon(partial(_serve, Runner(job, election), parsed))
    uvloop.run(run_once(job, dry=bool(parsed.dry_run)))
    problems = [*job.problems, *known_problems]
    if parsed.output == "json":
        print_json(job.status() | {"problems": problems})
    elif not job.blocked:
        print_rows(job.report())
    for note in job.notes:
        complain(note)
    return _conclude(problems, failed=job.blocked or parsed.strict)


def _conclude(problems: Sequence[str], *, failed: bool) -> int:
    """Prints the problems and returns the exit code. `failed` says whether a problem makes the run fail."""
    sys.stdout.flush()
    for problem in problems:
        complain(problem)
    return FAILED if problems and failed else 0


@asynccontextmanager
async def _serve(runner: Runner, parsed: Namespace, essentials: EssentialTasks) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        if parsed.serve_port:
            handle = Management(runner).handle
            await stack.enter_async_context(listen(handle, parsed.bind_address, parsed.serve_port, flag="--serve-port"))
        await stack.enter_async_context(runner.running(essentials))
        log.info("started", command=parsed.command, release=release())
        yield


def _preview(parsed: Namespace) -> int:
    files, settings = RuleFiles(parsed.filename), _settings(parsed)
    if any((parsed.parent_kubeconfig, parsed.namespace, parsed.cluster_id, parsed.parent_secret)):
        child, parent = _both_clusters(parsed)
    else:
        child, parent = connect(parsed.kubeconfig), None
    snapshot = uvloop.run(read_snapshot(child, parent, settings))
    effects = effects_of(files.objects, snapshot, settings, parsed.nfd_namespace, time.time())
    effects.problems += _refusals(files)
    _answer(parsed, preview_report.as_json(effects, snapshot.cluster), preview_report.table)
    return _conclude(effects.problems, failed=parsed.strict)


def _match(parsed: Namespace) -> int:
    subscription = cluster_reports.read_subscription(parsed.filename, parsed.name)
    result = cluster_reports.match(*subscription, _list_clusters(parsed), time.time())
    _answer(parsed, result, cluster_reports.match_table)
    return _conclude(result["warnings"], failed=False)


def _clusters(parsed: Namespace) -> int:
    result = cluster_reports.hardware(_list_clusters(parsed), parsed.selector or (), time.time())
    return _answer(parsed, result, cluster_reports.hardware_table)


def _answer(parsed: Namespace, result: Object, table: Callable[[Object], list[Sequence[object]]]) -> int:
    if parsed.output == "json":
        print_json(result)
    else:
        print_rows(table(result))
    return 0


def _list_clusters(parsed: Namespace) -> cluster_reports.Listed:
    return uvloop.run(cluster_reports.list_clusters(connect(parsed.parent_kubeconfig), parsed.namespace))


_COMMANDS = {
    "aggregate": _aggregate,
    "discover": _discover,
    "sync-rules": _sync_rules,
    "preview": _preview,
    "match": _match,
    "clusters": _clusters,
}
